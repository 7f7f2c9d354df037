"""Compare a start's baseline with the last one's, and take out of the snapshot what the script has edited."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from snapshot import Snapshot
from snapshot.blobs import reading
from snapshot.live.rates import LENGTHS
from snapshot.objects.digests import Digests
from snapshot.objects.large import FEW
from snapshot.objects.nodes import Node, Ref, Value
from snapshot.objects.withheld import Edge, digest_of, is_mark, mark, slots_of, with_marks
from snapshot.restart.baseline import Baseline, roots_in
from snapshot.restart.whose import Seen, Whose
from snapshot.trainer.record import contents_of

_ABSENT = Ref(-1)
_OF_THE_LENGTH = (*LENGTHS, "_schedule_phases", "_milestones")
_NOISE = re.compile(r"\{.*\}|\._(content|val|modules|buffers)\b")  # a callback's key, and the insides of holders


class Change(NamedTuple):
    """One value that this start has otherwise than the last."""

    path: str
    old: str | None  # its digest
    new: Seen
    is_used: bool  # otherwise the run keeps its own

    def __str__(self) -> str:
        name = re.sub(r"\['(\w+)'\]", r".\1", _NOISE.sub("", self.path))
        if self.old is None:
            return f"{name} is new"
        return name if "#" in self.old + self.new.digest else f"{name} from {self.old} to {self.new.digest}"


class Comparison:
    """Finds the changes. Nothing is altered until `leave_to_the_script`."""

    def __init__(
        self,
        snapshot: Snapshot,
        notes: dict[str, Any],
        now: Baseline,
        callbacks: dict[str, str],
        *,
        is_longer: bool,
        has_its_seed: bool,
    ) -> None:
        """With `is_longer`, the lengths of schedules stay the run's, to be stretched from where they stand.

        `has_its_seed` says that the script is seeded as it was at the last start.
        """
        self._has_its_seed = has_its_seed
        self._snapshot, self._now, self._is_longer = snapshot, now, is_longer
        self._nodes: Sequence[Node] = contents_of(snapshot).nodes
        self._earlier = {path: notes.get("digests", {}).get(now.key_of(path)) for path in now.seen}
        self._dealt = self._dealt_anew(notes.get("orders", {}))
        self._dealt_digests = {now.seen[path].digest for path in self._dealt}  # which their aliases have too
        self._secrets = {f"#{digest_of(each, now.salt)}" for each in now.secrets}
        self._has_new_arguments = any(
            each.is_argument and not each.parts and self._differs(path) and not self.is_secret(each)
            for path, each in now.seen.items()
            if each.whose < Whose.DRAWN
        )
        self._marks: dict[Edge, Node] = {}
        self._kept: list[str] = []
        self.changes: list[Change] = []
        with contents_of(snapshot).folder.errors("read"), reading() as reader:
            self._digests = Digests(self._nodes, reader.read, now.salt)
            for path, value in roots_in(snapshot, callbacks).items():
                if self._earlier.get(path) and self._differs(path):
                    self._compare_parts(path, value, is_used=False)

    def of_another_run(self) -> list[Change]:
        """The changes that a start of the very same script would not show."""
        return [each for each in self.changes if not self._is_incidental(each)]

    def _is_incidental(self, change: Change) -> bool:
        new = change.new
        if new.whose is Whose.DRAWN and not change.is_used:
            is_chosen = new.indices == sorted(new.indices) if new.indices else new.is_data
            return "#" not in new.digest or not (self._now.is_seeded or is_chosen)
        is_own_text = new.digest.startswith("#") and not (new.is_argument or new.is_data)  # such as a name for the run
        return not (change.is_used or change.path in self._dealt) or is_own_text or self.is_secret(new)

    def is_secret(self, seen: Seen) -> bool:
        return seen.digest in self._secrets

    def leave_to_the_script(self) -> None:
        contents_of(self._snapshot).described = with_marks(self._nodes, self._marks)
        lists, seen = self._now.lists, self._now.seen
        records = {key: each for path in self._dealt for each, key in zip(*lists[path], strict=True)}
        for path, order in self._dealt.items():
            lists[path].live[:], lists[path].order[:] = map(records.__getitem__, order), order
        # What the run keeps is not what this script begins with, as when it is given a model that has trained already.
        for path in self._kept:
            seen[path] = attrs.evolve(seen[path], digest=self._earlier[path] or "#")

    def _dealt_anew(self, orders: dict[str, list[str]]) -> dict[str, list[str]]:
        """The run's order for each list, if the script has only shuffled or split the same records otherwise."""
        now = self._now
        dealt = {path: orders.get(now.key_of(path), []) for path in now.lists if self._differs(path)}
        old = {key for order in dealt.values() for key in order}
        new = {key for path in dealt for key in now.lists[path].order}
        shown = {now.seen[path].digest for path in dealt}
        others = [each for path, each in now.seen.items() if each.is_data and not each.parts and self._differs(path)]
        # Labels beside the records must go back with them, and can only if they are stored.
        is_whole = all(each.digest in shown or each.whose > Whose.SCRIPT or not _rows(each) for each in others)
        return dealt if old == new and is_whole else {}

    def _differs(self, path: str) -> bool:
        return self._earlier[path] != self._now.seen[path].digest

    def _compare_parts(self, holder: str, value: Value, *, is_used: bool) -> None:
        node = self._nodes[value.index] if isinstance(value, Ref) and value != _ABSENT else None
        slots = dict(slots_of(node)) if node else {}
        for slot, path in self._now.seen[holder].parts.items():
            if not self._differs(path) or (self._is_longer and path.endswith(_OF_THE_LENGTH)):
                continue
            old, new, held = self._earlier[path], self._now.seen[path], slots.get(slot, _ABSENT)
            is_scripts = new.digest not in self._dealt_digests and (is_used or self._is_scripts(holder, path, held))
            has_room = node is not None and (slot in slots or (node.keys is not None and not slot[0]))
            if is_scripts and not is_used and has_room and isinstance(value, Ref):
                self._marks[value.index, slot] = mark(new.digest)
            count = len(self.changes)
            is_alike = old is not None and old.rpartition("#")[0] == new.form
            if is_alike:
                self._compare_parts(path, held, is_used=is_scripts)
            is_a_copy = "__pl_saved" in path  # Lightning's note of how a loader was built
            if len(self.changes) == count and (new.whose is not Whose.RUN or is_scripts) and not is_a_copy:
                self.changes.append(Change(path, old, new, is_scripts))
            if any(not each.is_used and each.new.whose is not Whose.DRAWN for each in self.changes[count:]):
                self._kept.append(path)

    def _is_scripts(self, holder: str, path: str, held: Value) -> bool:
        if held == _ABSENT:
            return self._earlier[path] is None
        if isinstance(held, Ref) and is_mark(self._nodes[held.index]):
            return "same_as" not in self._nodes[held.index].detail or self._digests.of(held) == self._earlier[path]
        whose = self._now.seen[path].whose
        if whose is Whose.RUN or (whose is Whose.DRAWN and self._may_be_drawn(holder, path)):
            return False
        return self._digests.of(held) == self._earlier[path]

    def _may_be_drawn(self, holder: str, path: str) -> bool:
        """Whether a value may differ by chance. Labels do not, beside inputs that are as they were."""
        new = self._now.seen[path]
        if "#" not in new.digest:  # a number, which may have been worked out from an argument
            return not self._has_new_arguments
        if str(self._earlier[path]).rpartition("#")[0] != new.form:
            return False
        others = [each for each in self._now.seen[holder].parts.values() if each != path]
        beside = [each for each in others if _rows(self._now.seen[each]) == _rows(new)]
        if new.indices:  # a column of ids must go with the rows that it names
            edited = (each for each in beside if self._differs(each) and each not in self._dealt)
            return not any(self._now.seen[each].whose < Whose.DRAWN for each in edited)
        if not (new.is_data or _rows(new) > FEW):  # such as class weights, which the same seed would draw alike
            return not (self._has_its_seed and "," not in new.form)
        drawn = [each for each in beside if each in self._dealt or self._now.seen[each].whose is Whose.DRAWN]
        return drawn == beside and all(map(self._differs, beside))


def _rows(seen: Seen) -> int:
    found = re.search(r"\[(\d+)", seen.form)
    return int(found[1]) if found else 0
