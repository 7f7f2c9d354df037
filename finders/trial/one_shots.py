"""Paired trials need the same batches, and a one-shot source gives each only once."""

from collections.abc import Callable, Iterator
from typing import Any

from snapshot.interface import Loader, Transient


class Replays:
    """Stands a recording in for each one-shot loader, the same in every trial."""

    def __init__(self, is_one_shot: Callable[[Any], bool]) -> None:
        self._is_one_shot = is_one_shot
        self._recordings: dict[tuple[str, int], _Recording] = {}

    def __call__(self, stage: str, number: int, loader: Loader) -> Any:
        if (stage, number) not in self._recordings and self._is_one_shot(loader):
            self._recordings[stage, number] = _Recording(loader)
        return self._recordings.get((stage, number), loader)


class _Recording(Transient):
    def __init__(self, loader: Loader) -> None:
        self._source, self._seen = iter(loader), list[Any]()

    def __iter__(self) -> Iterator[Any]:
        yield from self._seen[:]
        for batch in self._source:
            self._seen.append(batch)
            yield batch
