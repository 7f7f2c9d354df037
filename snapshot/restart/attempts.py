"""For another attempt at a fit in the same process: take back what the failed one did to the script's values.

A snapshot leaves out what the run had not changed by then, and a restart finds that as the script has made it. Live
objects have gone on since, as when a hook has halved a loss's weight in a dict.
"""

import enum
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from snapshot.interface import LIGHTNING_RULES, Trainer, look_at
from snapshot.objects.shapes import (
    CONTAINERS,
    Shape,
    read_attributes,
    read_items,
    write_attributes,
    write_items,
)

_MOST_ITEMS, _DEEPEST = 1000, 4
_PLAIN = (str, int, float, enum.Enum, os.PathLike)


class _Held(NamedTuple):
    """An attribute, or with no `name` the keys and the items of a container."""

    holder: Callable[[], Any]
    shape: Shape
    name: str | None

    def read(self) -> list[Any]:
        if (holder := self.holder()) is None:
            return []
        if self.name is not None:
            return [read_attributes(holder, self.shape).get(self.name)]
        keys, items = read_items(holder, self.shape.kind)
        return [*(keys or ()), *items]

    def write(self, values: list[Any]) -> None:
        holder, half = self.holder(), len(values) // 2
        if self.name is not None:
            write_attributes(holder, self.shape, read_attributes(holder, self.shape) | {self.name: values[0]})
        elif isinstance(holder, dict):
            write_items(holder, self.shape.kind, values[:half], values[half:])
        else:
            write_items(holder, self.shape.kind, None, values)

    def has(self, values: list[Any]) -> bool:
        return len(now := self.read()) == len(values) and all(map(_is_same, now, values))


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, _PLAIN) and first == second)


class SmallValues:
    """The numbers, strings and containers of those that some objects hold now. It does not keep the objects alive."""

    def __init__(self, trainer: Trainer, owners: Mapping[str, Any]) -> None:
        self._first = [(each, each.read()) for each in _places_in(trainer, owners)]
        self._last: list[list[Any]] | None = None
        self._changed_by: dict[int, set[int]] = {}  # the `id`s of places, by the number of a snapshot

    def note_snapshot(self, number: int) -> None:
        """What has changed by now must not be taken back. The snapshot may lack it, as it does a token or a file."""
        self._changed_by[number] = {id(each) for each, first in self._first if not each.has(first)}

    def note_changes(self) -> None:
        """As the fit ends. If the next attempt fails before it takes them back, what has changed is still the same."""
        if self._last is None:
            self._first = [(each, first) for each, first in self._first if not each.has(first)]
            self._last = [each.read() for each, _ in self._first]

    def take_back(self, number: int) -> bool:
        """Return whether a fit had ended. What the script has set since stays, as it is an edit."""
        for (each, first), last in zip(self._first, self._last or (), strict=False):
            if each.holder() is not None and each.has(last) and id(each) not in self._changed_by.get(number, ()):
                each.write(first)
        return self._last is not None


def _places_in(trainer: Trainer, owners: Mapping[str, Any]) -> Iterator[_Held]:
    in_bulk = set()
    for entry in look_at(trainer, *owners.values()).entries.values():
        if entry.holder in in_bulk or len(entry.items or ()) > _MOST_ITEMS:
            in_bulk.add(entry)
        elif entry.shape.kind in CONTAINERS and _is_small(entry.obj):
            yield _Held(_weakly(entry.obj), entry.shape, None)
        elif entry.shape.kind == "object":
            local = LIGHTNING_RULES.process_local(entry.cls)
            names = (name for name, value in (entry.attributes or {}).items() if name not in local and _is_small(value))
            yield from (_Held(_weakly(entry.obj), entry.shape, name) for name in names)


def _weakly(obj: object) -> Callable[[], Any]:
    return weakref.ref(obj) if type(obj).__weakrefoffset__ else lambda: obj


def _is_small(value: Any, depth: int = _DEEPEST) -> bool:
    """None and an empty container are stored, and what the run has put in their place may be impossible to store."""
    if not (depth and isinstance(value, tuple(CONTAINERS.values()))):
        return isinstance(value, _PLAIN)
    items: Any = dict.values(value) if isinstance(value, dict) else value
    return len(items) <= _MOST_ITEMS and any(_is_small(each, depth - 1) for each in items)
