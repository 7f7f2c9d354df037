"""What a start of a script begins with, as a digest for each path. What the run never changes of it is the script's.

A snapshot leaves such values out, and a restart takes them from the script. Only what may have been drawn at random as
the script started is stored although it never changes, as no later start could make it again.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from snapshot import Snapshot
from snapshot.blobs import Source
from snapshot.interface import LIGHTNING_RULES, Trainer, Transient, module_for
from snapshot.objects.large import LargeData
from snapshot.objects.nodes import Node, Numbering, Ref, Value, describe
from snapshot.objects.shapes import shape_of
from snapshot.objects.undo import plain_torch
from snapshot.objects.walk import Walk
from snapshot.objects.withheld import Digests, Edge, digest_of, mark, slots_of, with_marks
from snapshot.restart.whose import LOADERS, OPTIMIZERS, Listed, Place, Seen, Sorting, Whose, is_seeded
from snapshot.trainer.capture import copies_of, left_out_strings, marks_for
from snapshot.trainer.record import contents_of


class Baseline(Transient):
    """The values that this start has begun with, by path. Each root is read where every start can read it alike."""

    def __init__(self, salt: str | None) -> None:
        self.salt = salt or os.urandom(16).hex()
        self.seen: dict[str, Seen] = {}
        self.lists: dict[str, Listed] = {}
        self.secrets: set[str] = set()
        self.is_seeded: bool | None = None
        self._large: dict[int, LargeData] = {}  # by `id`, so that large data is read once

    def forget(self, *roots: str) -> None:
        self.seen = {path: each for path, each in self.seen.items() if not path.startswith(roots)}
        self.lists = {path: each for path, each in self.lists.items() if path in self.seen}
        self._large.clear()

    def read(self, trainer: Trainer, roots: Mapping[str, Any]) -> None:
        """Add the roots that are new. What has changed in the others is stored from now on, whatever it holds then.

        A restart's hooks change it again before the snapshot is written over it, so the script's value is not at hand.
        """
        if self.is_seeded is None:
            self.is_seeded = is_seeded()
            self.secrets = {text for each in roots.values() for text in left_out_strings(each).values()}
        now = self._look_at(trainer, roots)
        known = {path: each for path, each in self.seen.items() if path.startswith(tuple(roots))}
        changed = {path for path, old in known.items() if path not in now or now[path].digest != old.digest}
        aliases = {now[path].digest for path in changed & now.keys()}
        new_roots = tuple(name for name in roots if name not in self.seen)
        new = {path: each for path, each in now.items() if path.startswith(new_roots) and path not in self.seen}
        self.seen |= new
        for path in changed | {path for path, each in new.items() if each.digest in aliases}:
            self.seen[path] = attrs.evolve(self.seen[path], whose=max(self.seen[path].whose, Whose.SCRIPT_BUT_STORED))

    def _look_at(self, trainer: Trainer, roots: Mapping[str, Any]) -> dict[str, Seen]:
        walk = Walk(roots, rules=LIGHTNING_RULES, stop_at=(module_for(trainer).Trainer,), checks=False)
        numbering, shape = Numbering(), functools.cache(functools.partial(shape_of, rules=LIGHTNING_RULES))
        values = {name: numbering.value(each) for name, each in roots.items()}
        with plain_torch():
            for entry in walk.log.data:
                if id(entry.obj) not in self._large:
                    self._large[id(entry.obj)] = LargeData(entry.obj, shape, keeps_copies=False)
                entry.large = self._large[id(entry.obj)]
            nodes = describe(walk.log, numbering)
            sorting = Sorting(nodes, numbering.objects, Digests.lent(nodes, walk.sources, self.salt), self.is_seeded)
            for name, value in values.items():
                sorting.visit(value, Place(name, is_data=name in LOADERS))
        self.lists |= {path: each for path, each in sorting.lists.items() if path not in self.seen}
        return sorting.seen

    def key_of(self, path: str) -> str:
        """A path as it is stored. The keys of a dict may be as private as its values."""
        return digest_of(path, self.salt)

    def notes(self) -> dict[str, Any]:
        """What the next start compares its own with."""
        digests = {self.key_of(path): each.digest for path, each in self.seen.items()}
        orders = {self.key_of(path): each.order for path, each in self.lists.items()}
        return {"salt": self.salt, "digests": digests, "orders": orders}

    def withholding(self, callbacks: dict[str, str]) -> Callable[[Snapshot, list[Source]], list[Node]]:
        """A function for another thread, which gives a snapshot's nodes without what belongs to the script."""
        seen = dict(self.seen)

        def nodes_of(snapshot: Snapshot, sources: list[Source]) -> list[Node]:
            nodes = contents_of(snapshot).nodes
            digests, marks = (
                Digests.lent(nodes, sources, self.salt),
                marks_for(copies_of(self.secrets, nodes), self.salt),
            )
            roots = roots_in(snapshot, callbacks)
            queue = [(path, roots[path]) for path in roots if path in seen and path not in OPTIMIZERS]
            for holder, value in queue:
                for edge, path, held in parts_in(nodes, value, seen[holder]):
                    if (
                        seen[path].whose is Whose.SCRIPT
                        and _tells(nodes, held)
                        and digests.of(held) == seen[path].digest
                    ):
                        marks[edge] = mark(seen[path].digest)
                    elif seen[path].parts:
                        queue.append((path, held))
            return with_marks(nodes, marks)

        return nodes_of


def roots_in(snapshot: Snapshot, callbacks: dict[str, str]) -> dict[str, Value]:
    """A snapshot's values by the names of a baseline's roots. `callbacks` has their names there, by their keys."""
    held = snapshot.callbacks.callbacks
    by_name = dict(slots_of(contents_of(snapshot).nodes[held.index])) if isinstance(held, Ref) else {}
    return {
        "datamodule": snapshot.data.datamodule,
        "model": snapshot.model.module,
        **{key: by_name.get((False, name)) for key, name in callbacks.items()},
        **{name: getattr(snapshot.data, name) for name in LOADERS},
        **{name: getattr(snapshot.optimizers, name) for name in OPTIMIZERS},
    }


def parts_in(nodes: Sequence[Node], value: Value, seen: Seen) -> Iterator[tuple[Edge, str, Value]]:
    """The parts of `seen` that a stored value has too: where each is, its path, and what it holds."""
    if isinstance(value, Ref) and seen.parts:
        slots = dict(slots_of(nodes[value.index]))
        yield from (((value.index, slot), path, slots[slot]) for slot, path in seen.parts.items() if slot in slots)


def _tells(nodes: Sequence[Node], value: Value) -> bool:
    """Whether a value is worth withholding. A lone number is not, and a reader of `states()` counts on it."""
    if not isinstance(value, Ref):
        return isinstance(value, str) and bool(value)
    node = nodes[value.index]
    return node.items != [] and node.detail.get("codec") != "float"
