"""Which samples a start trains on and which it holds out, to tell another fold, or a leak into validation."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, SubsetRandomSampler

from snapshot.interface import length_of
from snapshot.objects.large import FEW
from snapshot.objects.withheld import digest_of

_COLUMNS = ("list", "Tensor", "ndarray", "memmap", "DataFrame")
_MOST_NOTED = 256  # samples of each side of a split, by which another split is known


@attrs.frozen
class Split:
    """The samples that a start trains on, and those that it holds out. Each are given as columns, such as indices."""

    _trained: list[Any]
    _held_out: list[Any]
    _salt: str
    _validates: bool = True  # on the samples that it holds out
    _pool: list[Any] = attrs.Factory(list)  # the columns that indices choose from, whose rows may have moved

    @classmethod
    def of(cls, train_loader: Any, val_loader: Any, salt: str) -> "Split":
        trained, held_out = _indices_of(train_loader), _indices_of(val_loader)
        if trained is None:
            train_set, val_set = (getattr(each, "dataset", None) for each in (train_loader, val_loader))
            return cls(_columns_of(train_set), _columns_of(val_set), salt)
        pool = length_of(_pool_of(train_loader))
        if held_out is not None and length_of(_pool_of(val_loader)) == pool:
            return cls([trained], [held_out], salt, pool=_columns_of(_pool_of(train_loader)))
        taken = set(trained)  # it holds out what the indices leave out
        left_out = [each for each in range(min(pool, 2 * len(taken))) if each not in taken]
        return cls([trained], [left_out], salt, validates=False)

    def notes(self) -> dict[str, Any]:
        sizes = [len(columns[0]) if columns else 0 for columns in (self._trained, self._held_out)]
        held_out = list(itertools.islice(self._keys(self._held_out), _MOST_NOTED))
        step = sizes[0] // _MOST_NOTED + 1
        trained, rows = list(self._keys(self._trained, step)), list(self._rows(self._trained, step))
        return {"held_out": held_out, "trained": trained, "rows": rows, "sizes": sizes}

    def validates_on_trained(self, earlier: dict[str, Any]) -> bool:
        """Whether a sample that an earlier start trained on has moved to this one's validation."""
        for name, keys in (("trained", self._keys), ("rows", self._rows)) if self._validates else ():
            moved = set(earlier.get(name, ())).intersection(keys(self._held_out))
            if moved and moved.difference(keys(self._trained)):
                return True
        return False

    def is_another_fold(self, earlier: dict[str, Any], *, is_seeded: bool) -> bool:
        """Whether this start trains on all that an earlier one held out, as a split that is drawn anew seldom would."""
        now, samples, (trained, held_out) = self.notes(), earlier["held_out"], earlier["sizes"]
        has_more_data = now["sizes"][0] > trained + held_out / 2
        if not samples or not now["held_out"] or has_more_data or not set(samples).isdisjoint(now["held_out"]):
            return False
        wanted = set(samples)
        found = [key for key in self._keys(self._trained) if key in wanted]
        is_in_order = found == samples and len(samples) > 4
        is_unlikely = (trained / (trained + held_out)) ** len(samples) < 1e-3
        return set(found) == wanted and (is_seeded or is_in_order or is_unlikely)

    def _keys(self, columns: list[Any], step: int = 1) -> Iterator[str]:
        return self._digests(columns, range(0, len(columns[0]) if columns else 0, step))

    def _rows(self, indices: list[Any], step: int = 1) -> Iterator[str]:
        return self._digests(self._pool, indices[0][::step] if self._pool else ())

    def _digests(self, columns: list[Any], numbers: Iterable[int]) -> Iterator[str]:
        columns = [each.to_numpy() if hasattr(each, "to_numpy") else each for each in columns]
        for number in numbers:
            yield digest_of(repr([_thinned(column[number]) for column in columns]), self._salt)


def _thinned(value: Any) -> Any:
    """A few of an array's numbers, which tell it from other samples."""
    if hasattr(value, "to_pylist"):  # a row of an Arrow table
        return value.to_pylist()
    if not hasattr(value, "reshape") or getattr(value, "layout", torch.strided) is not torch.strided:
        return value
    numbers = value.reshape(-1)
    return numbers[:: len(numbers) // FEW + 1].tolist()


def _indices_of(loader: Any) -> list[int] | None:
    """Those of a SubsetRandomSampler or a Subset."""
    for holder in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
        if isinstance(holder, Subset | SubsetRandomSampler):
            return holder.indices.tolist() if hasattr(holder.indices, "tolist") else list(holder.indices)
    return None


def _pool_of(loader: Any) -> Any:
    """The data set that a loader's indices choose from."""
    return getattr(loader.dataset, "dataset", loader.dataset)


def _columns_of(dataset: Any) -> list[Any]:
    """The lists, arrays and tables in a data set that have one item for each sample."""
    length = math.inf if isinstance(dataset, IterableDataset) else length_of(dataset)
    queue: list[Any] = [dataset] if length < math.inf else []
    columns = []
    for each in itertools.islice(queue, 1000):  # data sets may hold each other
        is_dense = getattr(each, "layout", torch.strided) is torch.strided and getattr(each, "ndim", 1) != 0
        if isinstance(each, Subset) and len(each) == length:  # inside a data set that transforms its samples
            columns.append(each.indices)
        elif isinstance(each, Dataset) and not isinstance(each, IterableDataset) and length_of(each) == length:
            queue += getattr(each, "__dict__", {}).values()
        elif type(each).__name__ in _COLUMNS and is_dense and len(each) == length:
            columns.append(each)
        elif type(each).__module__ == "datasets.arrow_dataset" and len(each) == length:
            columns.append(each.with_format("arrow"))  # which neither decodes nor transforms a row
        elif type(each) is tuple:  # of a TensorDataset
            queue += each[:FEW]
    return columns
