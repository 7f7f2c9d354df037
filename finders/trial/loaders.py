"""The same batches for every trial: by seeds, by recordings, and from workers that start once for a whole search.

Each trial builds its own loaders. The order and the size of the batches are decided in this process, so the workers of
an earlier loader can load them. Each task carries its seed, so that trials see the same augmentations.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from snapshot.interface import (
    Loader,
    TorchGenerator,
    Trainer,
    Transient,
    Unwalked,
    do_nothing,
    global_rngs,
    host_rngs,
    hyperparameters_of,
    is_a,
    length_of,
)

Collate = Callable[[Any], Any]
Step = Callable[[Collate, Any], Any]  # given the user's collator and the samples

_GET_ITERATOR = DataLoader._get_iterator
_step: Step | None = None  # in a worker: that of the task at hand


@attrs.frozen
class Around:
    """A collator that does something around the user's own. Unlike that one, `step` may change between tasks."""

    step: Step
    collate: Collate

    def __call__(self, samples: Any) -> Any:
        return self.step(self.collate, samples)


class Wrapper:
    """Stands in for a loader or a sampler, with its length and its public attributes, but not its `state_dict`."""

    _wrapped: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "state_dict" in name:
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __len__(self) -> int:
        return len(self._wrapped)


class Workers(Unwalked):
    """The workers of one of the job's loaders."""

    def __init__(self) -> None:
        self._loader: DataLoader | None = None
        self._tasks = _Tasks()
        self._traits: object = None
        self.is_busy = False

    def serve(self, loader: Loader) -> None:
        """Have these workers load for a trial's own copy of a loader, unless it has an iterator of its own."""
        self.is_busy = False
        if isinstance(loader, DataLoader) and loader.num_workers and type(loader)._get_iterator is _GET_ITERATOR:
            own = weakref.ref(loader)
            vars(loader).update(persistent_workers=False, _get_iterator=_Served(self, own, own, _sizes_in(loader)))

    def close(self) -> None:
        iterator, self._loader = getattr(self._loader, "_iterator", None), None
        stop_workers(iterator)

    def batches(self, home: DataLoader, asked: DataLoader, seed: int, sizes: object) -> Iterator[Any]:
        if self.is_busy:  # a hook is going through the loader in the middle of an epoch
            yield from _GET_ITERATOR(asked)
            return
        around = asked.collate_fn if isinstance(asked.collate_fn, Around) else None
        drops_last = is_stream(asked) and asked.drop_last
        traits = sizes, drops_last, asked.num_workers, asked.batch_sampler is None
        if self._loader is None or traits != self._traits:
            self.close()
            self._loader = self._for_tasks(home, around.collate if around else asked.collate_fn, drops_last)
        self._traits, self.is_busy = traits, True
        self._tasks.begin(asked.sampler if asked.batch_sampler is None else asked.batch_sampler, seed, around)
        try:
            yield from self._loader
        except GeneratorExit:
            raise
        except BaseException:  # a worker may have died, or been left half way through a message
            self.close()
            raise
        finally:
            self.is_busy = False

    def _for_tasks(self, home: DataLoader, collate: Collate, drops_last: bool) -> DataLoader:
        loader = object.__new__(DataLoader)
        vars(loader).update(
            {name: value for name, value in vars(home).items() if name != "_get_iterator"},
            **{"sampler" if home.batch_sampler is None else "batch_sampler": self._tasks},
            collate_fn=functools.partial(_collate, collate),
            drop_last=drops_last,
            generator=torch.Generator().manual_seed(0),  # or the first trial alone would draw the workers' seed
            persistent_workers=True,
            _iterator=None,
            _IterableDataset_len_called=None,
        )
        return loader


def share_workers(home: Any, loader: DataLoader) -> DataLoader:
    """Have the workers of `home` load for another loader of the same data, in a trial that trains nothing."""
    if isinstance(served := vars(home).get("_get_iterator"), _Served):
        served.workers.is_busy = False  # Lightning may have loaded a batch ahead
        vars(loader)["_get_iterator"] = attrs.evolve(served, asked=weakref.ref(loader))
    return loader


def seed_rngs(trainer: Trainer, offset: int) -> None:
    """Seed every generator from the step, so that an answer does not depend on what was drawn before the search."""
    seed = ((trainer.global_step + offset) * trainer.world_size + trainer.global_rank) % 2**32
    if is_a(trainer.strategy, "ModelParallelStrategy"):  # ranks that split a tensor must draw alike
        seed = (trainer.global_step + offset) % 2**32
    _seed(global_rngs(trainer), seed)


def seed_host(seed: int) -> None:
    """Seed the generators of Python, NumPy and the CPU. A loader's worker must not touch the device."""
    _seed(host_rngs(), seed % 2**32)


def _seed(generators: dict[str, Any], seed: int) -> None:
    for generator in generators.values():
        (generator.manual_seed if isinstance(generator, TorchGenerator) else generator.seed)(seed)


def is_stream(loader: object) -> bool:
    return isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)


def is_shuffling(sampler: object) -> bool:
    kinds = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
    return isinstance(sampler, kinds) or bool(getattr(sampler, "shuffle", False))


def stop_workers(iterator: object) -> None:
    """End an iterator's workers now: an error's traceback may keep the iterator alive."""
    getattr(iterator, "_shutdown_workers", do_nothing)()


@attrs.frozen(eq=False)
class _Served(Transient):
    """Stands in for a loader's `_get_iterator`. No worker starts until a batch is asked for."""

    workers: Workers
    home: Callable[[], Any]
    asked: Callable[[], Any]
    sizes: object

    def __call__(self) -> Iterator[Any]:
        asked = self.asked()
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=asked.generator))  # torch's own draw
        return _Batches(self.workers.batches(self.home(), asked, seed, self.sizes))


@attrs.frozen(eq=False)
class _Batches(Transient):
    """Hides a generator, which in a Trainer's loop would keep the Trainer from being pickled."""

    _batches: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)


class _Tasks:
    """Stands in for the sampler."""

    def begin(self, indices: Any, seed: int, around: Around | None) -> None:
        self._indices, self._seed, self._step = indices, seed, around.step if around else None

    def __iter__(self) -> Iterator["_Task"]:
        for number, index in enumerate(self._indices):
            yield _Task(index, self._seed + number, self._step)


@attrs.frozen
class _Task:
    index: Any
    seed: int
    step: Step | None

    def __reduce__(self) -> tuple[Any, ...]:
        """Seed the worker as it unpickles the task. It runs no other code of ours before it loads."""
        return _arrive, (self.index, self.seed, self.step)


def _arrive(index: Any, seed: int, step: Step | None) -> Any:
    global _step
    _step = step
    seed_host(seed)
    return index


def _collate(collate: Collate, samples: Any) -> Any:
    batch = collate(samples) if _step is None else _step(collate, samples)
    if isinstance(getattr(torch.utils.data.get_worker_info(), "dataset", None), IterableDataset):
        seed_host(torch.utils.data.get_worker_info().seed)  # type: ignore[union-attr]  # for its next `__iter__`
    return batch


def _sizes_in(loader: DataLoader) -> object:
    """The whole numbers in the data set and the collator. If one changes, the workers' copies will not do."""
    collate = loader.collate_fn.collate if isinstance(loader.collate_fn, Around) else loader.collate_fn
    held = [loader.dataset, collate, getattr(collate, "__self__", None)]
    held += [*getattr(collate, "args", ()), *getattr(collate, "keywords", {}).values()]
    held += [cell.cell_contents for cell in getattr(collate, "__closure__", None) or ()]
    tables = [table for each in held for table in (getattr(each, "__dict__", {}), hyperparameters_of(each)[0])]
    values = [*held, *(value for table in tables if isinstance(table, dict) for value in table.values())]
    return type(loader.dataset), length_of(loader.dataset), [value for value in values if type(value) is int]


class Recording(Transient):
    """Stands in for a loader that gives each batch only once, and gives the same batches in every trial."""

    def __init__(self, loader: Loader) -> None:
        self._source, self._seen = iter(loader), list[Any]()

    def __iter__(self) -> Iterator[Any]:
        yield from self._seen[:]
        for batch in self._source:
            self._seen.append(batch)
            yield batch
