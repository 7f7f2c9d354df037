"""Compare a start's baseline with the last one's: what has the script edited, and is it still the same run?"""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
from torch.utils._pytree import tree_leaves

from snapshot import Snapshot
from snapshot.blobs import reading
from snapshot.errors import without_passwords
from snapshot.objects.added_tokens import AddedTokensSlot
from snapshot.objects.large import FEW
from snapshot.objects.nodes import Node, Ref, Value, reachable
from snapshot.objects.undo import item_step
from snapshot.objects.withheld import Digests, Edge, Slot, digest_of, holding, is_mark, mark, slots_of, with_marks
from snapshot.restart.baseline import Baseline, Owner, Seen, readable, roots_in
from snapshot.trainer.record import contents_of
from snapshot.trainer.secrets import telling

_ABSENT = Ref(-1)
_GONE = "gone#"  # for the digest of a layer that the script no longer has
_A_RATE = re.compile(r"(lr|eta_min)$")
_OF_A_RUN = re.compile(r"[._](k?fold|seed|random_state)(_(id|idx|index|no|num|number))?$", re.IGNORECASE)
_OF_PRETRAINED = re.compile(r"^model\..*(config\._?name_or_path|pretrained_cfg\.(tag|hf_hub_id|file))$")
_OF_THE_MACHINE = re.compile(r"[._](workers|prefetch_factor|pin_memory)$")
_MOST_LISTED, _MOST_READ, _END_BYTES = 2000, 100, 1 << 18  # files of a folder, and bytes at each end of one


class Change(NamedTuple):
    """One value that this start has otherwise than the last."""

    path: str
    old: str | None  # its digest
    new: Seen
    is_used: bool  # otherwise the run keeps its own
    secrets: Collection[str] = ()  # which a key in its path may hold

    def __str__(self) -> str:
        name = readable(self.path)
        for secret in telling(self.secrets):
            name = name.replace(secret, "***")
        if self.new.is_argument:  # the user knows it as the constructor does
            name = re.sub(r"\._(\w+)$", r".\1", name)
        if self.old is None or self.new.digest == _GONE:
            return f"{name} is {'new' if self.old is None else 'gone'}"
        return name if "#" in self.old + self.new.digest else f"{name} from {self.old} to {self.new.digest}"


class BaselineDiff:
    """Finds the changes. Nothing is altered until `leave_to_the_script`."""

    def __init__(
        self,
        snapshot: Snapshot,
        notes: dict[str, Any],
        now: Baseline,
        callbacks: dict[str, str],
        *,
        is_longer: bool,
        is_seen_to: Callable[[str], bool],
        has_its_seed: bool,
        is_planned_anew: bool,
    ) -> None:
        """`is_longer` says that the run has another number of steps. `is_seen_to` tells the paths that are no change
        here: the course of a schedule that is made anew for that number, and a copy of a group's rate.

        `has_its_seed` says that the script is seeded as it was at the last start, and `is_planned_anew` that it
        has passed a loader of another size, which no hook can build again from the run's plan of batches.
        """
        self._has_its_seed, self._meanings = has_its_seed, notes.get("meanings", {})
        self._snapshot, self._now, self._is_longer, self._is_planned_anew = snapshot, now, is_longer, is_planned_anew
        self._is_seen_to = is_seen_to
        self._nodes: Sequence[Node] = contents_of(snapshot).nodes
        self._stored_digests: dict[str, str] = notes.get("digests", {})
        self._earlier = {path: self._stored_digests.get(now.key_of(path)) for path in now.seen}
        self._known_to_differ: dict[str, bool] = {}
        self._dealt = self._dealt_anew(notes.get("orders", {}))
        self._dealt_digests = {now.seen[path].digest for path in self._dealt}  # which their aliases have too
        self._secrets = {f"#{digest_of(each, now.salt)}" for each in now.secrets}
        self._has_new_arguments = any(
            each.is_argument and not each.parts and self._differs(path) and each.digest not in self._secrets
            for path, each in now.seen.items()
            if each.owner < Owner.DRAWN
        )
        # The parts of a split stay or go together, or they would overlap. A draw moves samples, and adds none.
        growth = [self._growth(path) for path, each in now.seen.items() if each.is_data and each.owner is Owner.DRAWN]
        self._has_new_lengths = any(growth)
        self._may_be_split_anew = not (sum(growth) or has_its_seed or self._has_new_arguments)
        self._marks: dict[Edge, Node] = {}
        self._layouts: dict[int, list[Slot]] = {}  # by node: the layers or buffers of a module, in their order
        self._kept: list[str] = []
        self.changes: list[Change] = []
        with contents_of(snapshot).folder.errors("read"), reading() as reader:
            self._digests = Digests(self._nodes, reader.read, now.salt)
            for path, value in roots_in(snapshot, callbacks).items():
                if self._earlier.get(path) and self._differs(path):
                    self._compare_parts(path, value, is_used=False)
        # An earlier snaptune took no digest of a tokenizer's added tokens.
        self.changes = [each for each in self.changes if each.old or not each.path.endswith(AddedTokensSlot.name)]

    def replaces_the_data(self) -> bool:
        """Whether the run is to go on with edited data, split as the script now splits it."""
        of_data = [each for each in self.changes if each.new.is_data]
        keeps_a_draw = any(not each.is_used and each.new.owner is Owner.DRAWN for each in of_data)
        return any(each.is_used for each in of_data) and not (keeps_a_draw or self._dealt)

    def of_other_numbers(self) -> list[Change]:
        """The edits that a script would show if it had encoded something with another vocabulary."""
        edits = [each for each in self.changes if each.is_used and each.old is not None]
        return [each for each in edits if not each.new.is_number and each.new.text is None]

    def of_another_fold_or_seed(self) -> list[Change]:
        """The edits of arguments that name one run of several."""
        edits = [each for each in self.changes if each.is_used and each.old is not None and each.new.is_argument]
        return [each for each in edits if _OF_A_RUN.search(readable(each.path))]

    def renames_the_pretrained_model(self) -> bool:
        """Whether transformers or timm has noted another name for it, as also for a folder that has only moved."""
        return any(each.old is not None and _OF_PRETRAINED.search(readable(each.path)) for each in self.changes)

    def of_another_run(self) -> list[Change]:
        """The changes that a start of the same script would not show, even with its data moved or a token renewed."""
        return [each for each in self.changes if not self._is_incidental(each)]

    def _is_incidental(self, change: Change) -> bool:
        new, meaning = change.new, self._meanings.get(self._now.key_of(change.path))
        if meaning and new.text is not None and meaning == _meaning_of(new.text, self._now):
            return True
        if _OF_THE_MACHINE.search(readable(change.path)):
            return True
        if new.owner is Owner.DRAWN and not change.is_used:
            is_chosen = new.indices == sorted(new.indices) if new.indices else new.is_data
            return new.is_number or not (self._now.is_seeded or is_chosen)
        return not (change.is_used or change.path in self._dealt) or _is_own_text(new) or new.digest in self._secrets

    def leave_to_the_script(self) -> None:
        contents_of(self._snapshot).described = nodes = with_marks(self._nodes, self._marks)
        for index, layout in self._layouts.items():
            held = dict(slots_of(nodes[index]))
            nodes[index] = holding(nodes[index], {slot: held[slot] for slot in layout if slot in held})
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
        lists = {path: each for path, each in now.lists.items() if self._differs(path)}
        dealt = {path: orders.get(now.key_of(path), []) for path in lists}
        old = {key for order in dealt.values() for key in order}
        new = {key for each in lists.values() for key in each.order}
        shown = {now.seen[path].digest for path in dealt}
        others = [each for path, each in now.seen.items() if each.is_data and not each.parts and self._differs(path)]
        # Labels beside the records must go back with them, and can only if they are stored.
        is_whole = all(each.digest in shown or each.owner > Owner.SCRIPT or not _rows(each.digest) for each in others)
        return dealt if old == new and is_whole else {}

    def _differs(self, path: str) -> bool:
        """Its own digest may not show that a part does: in a cycle, as a config's parents make, it stops short."""
        if path not in self._known_to_differ:
            seen = self._now.seen[path]
            has_new_digest = self._earlier[path] != seen.digest
            self._known_to_differ[path] = has_new_digest or any(map(self._differs, seen.parts.values()))
        return self._known_to_differ[path]

    def _growth(self, path: str) -> int:
        """How many rows a value has gained. An alias counts for none."""
        old, new = self._earlier[path], self._now.seen[path]
        return _rows(new.digest) - _rows(old) if old and new.first_path == path else 0

    def _compare_parts(self, holder: str, value: Value, *, is_used: bool) -> bool:
        """Note the changes inside a value. Return whether any was found, if only as the alias of another."""
        has_found = False
        node = self._nodes[value.index] if isinstance(value, Ref) and value != _ABSENT else None
        slots = dict(slots_of(node)) if node else {}
        for slot, path in self._now.seen[holder].parts.items():
            if not self._differs(path) or self._is_seen_to(path):
                continue
            old, new, held = self._earlier[path], self._now.seen[path], slots.get(slot, _ABSENT)
            is_given = is_used or self._is_scripts(holder, path, held)
            is_scripts = is_given and new.digest not in self._dealt_digests
            has_room = node is not None and (slot in slots or (node.keys is not None and not slot[0]))
            if is_scripts and not is_used and has_room and isinstance(value, Ref):
                self._marks[value.index, slot] = mark(new.digest)
            count, is_alike = len(self.changes), old is not None and _form(old) == _form(new.digest)
            is_explained = is_alike and self._compare_parts(path, held, is_used=is_scripts)
            is_an_alias = new.first_path != path and new.first_path in self._earlier and self._differs(new.first_path)
            if not (is_explained or is_an_alias) and (new.owner is not Owner.RUN or is_scripts):
                self.changes.append(Change(path, old, new, is_scripts, self._now.secrets))
            has_found |= is_explained or is_an_alias or len(self.changes) > count
            kept = [each for each in self.changes[count:] if not each.is_used and each.new.owner is not Owner.DRAWN]
            if kept or (is_an_alias and new.first_path in self._kept):
                self._kept.append(path)
        if isinstance(value, Ref) and slots and not is_used and holder.endswith(("._modules", "._buffers")):
            has_found |= self._follow_layout(holder, value.index, slots)
        return has_found

    def _follow_layout(self, holder: str, index: int, slots: dict[Slot, Value]) -> bool:
        """Drop the layers that the script has removed, and take its order. Return whether any was dropped."""
        seen, gone = self._now.seen[holder], []
        for slot in (slot for slot in slots if slot not in seen.parts):
            path, inside = holder + item_step(slot[1]), reachable(self._nodes, [slots[slot]])
            old = self._stored_digests.get(self._now.key_of(path))
            if old and not any(self._nodes[each].detail.get("parameter") for each in inside):
                gone.append(slot)
                self.changes.append(Change(path, old, attrs.evolve(seen, digest=_GONE), True))
        left = [slot for slot in {**slots, **seen.parts} if slot not in gone]
        self._layouts[index] = left if len(left) > len(seen.parts) else list(seen.parts)  # the run may have added some
        return bool(gone)

    def _is_scripts(self, holder: str, path: str, held: Value) -> bool:
        if held == _ABSENT:
            return self._earlier[path] is None
        if isinstance(held, Ref) and is_mark(self._nodes[held.index]):
            return "same_as" not in self._nodes[held.index].detail or self._digests.of(held) == self._earlier[path]
        if self._is_planned_anew and holder.endswith(".batch_sampler") and self._growth(path):
            return True
        owner = self._now.seen[path].owner
        if owner is not Owner.RUN and path.startswith("schedulers") and _A_RATE.search(path):
            return True  # a search may have moved it, and an edit replaces that
        if owner is Owner.RUN or (owner is Owner.DRAWN and self._may_be_drawn(holder, path)):
            return False
        return self._digests.of(held) == self._earlier[path]

    def _may_be_drawn(self, holder: str, path: str) -> bool:
        """Whether a value may differ by chance. Labels do not, beside inputs that are as they were."""
        new = self._now.seen[path]
        if new.is_number:  # it may have been worked out from an argument or the run's length
            return not (self._has_new_arguments or (self._is_longer and path in (self._now.from_hooks or ())))
        if new.is_data and self._has_new_lengths:
            return self._may_be_split_anew
        if _form(self._earlier[path] or "") != _form(new.digest):
            return False
        others = [each for each in self._now.seen[holder].parts.values() if each != path]
        beside = [each for each in others if _rows(self._now.seen[each].digest) == _rows(new.digest)]
        if new.indices:  # a column of ids must go with the rows that it names
            edited = (each for each in beside if self._differs(each) and each not in self._dealt)
            return not any(self._now.seen[each].owner < Owner.DRAWN for each in edited)
        is_short, is_a_vector = _rows(new.digest) <= FEW, "," not in _form(new.digest)
        # The same seed would draw alike, so this is worked out, as class weights or a diffusion's schedule are.
        if self._has_its_seed and is_a_vector and not new.is_data and (is_short or self._has_new_arguments):
            return False
        if is_short and not new.is_data:
            return True
        drawn = [each for each in beside if each in self._dealt or self._now.seen[each].owner is Owner.DRAWN]
        return drawn == beside and all(map(self._differs, beside))


def _is_own_text(seen: Seen) -> bool:
    """Whether this is a string that the script has made up, such as a name for the run."""
    return seen.digest.startswith("#") and not (seen.is_argument or seen.is_data)


def _form(digest: str) -> str:
    """The class and the shape that a digest begins with."""
    return digest.rpartition("#")[0]


def _rows(digest: str) -> int:
    found = re.search(r"\[(\d+)", _form(digest))
    return int(found[1]) if found else 0


def meanings_of(baseline: Baseline) -> dict[str, str]:
    """For the last snapshot of a run: what its strings and paths stand for."""
    given = {path: each for path, each in baseline.seen.items() if not _is_own_text(each)}
    texts = {path: each.text for path, each in given.items() if each.text is not None}
    by_id = {id(text): text for text in texts.values()}  # so that a folder is read once, however many hold its path
    meanings = {key: _meaning_of(text, baseline) for key, text in by_id.items()}
    return {baseline.key_of(path): meanings[id(text)] for path, text in texts.items()}


def _meaning_of(value: Any, baseline: Baseline) -> str:
    """A digest that leaves out secrets, and has a path's files in place of the path."""
    parts = []
    for number, leaf in enumerate(tree_leaves(value)):
        text = without_passwords(os.fspath(leaf) if isinstance(leaf, str | os.PathLike) else repr(leaf))
        is_path = number < _MOST_READ and text.strip("./") and os.path.exists(text)  # and no separator
        files = list(itertools.islice(_files_at(text), _MOST_LISTED)) if is_path else []
        for secret in filter(None, baseline.secrets):
            text = text.replace(secret, "")
        parts.append(files or (text if number < _MOST_READ else os.path.basename(text)))
    return digest_of(repr(parts), baseline.salt)


def _files_at(place: str) -> Iterator[tuple[str, int, str]]:
    """The name and size of each file, and a digest of the ends of the first few."""
    count = 0
    for folder, folders, names in [("", [], [place])] if os.path.isfile(place) else os.walk(place):
        folders.sort()
        for path in (os.path.join(folder, name) for name in sorted(names)):
            count += 1
            try:
                yield os.path.relpath(path, place), os.path.getsize(path), _ends_of(path) if count <= _MOST_READ else ""
            except OSError as error:  # so the folder equals no other, and a run that has moved it is refused by name
                yield path, 0, str(error)


def _ends_of(path: str) -> str:
    if not os.path.isfile(path):  # a pipe would never end
        return ""
    with open(path, "rb") as file:
        first = file.read(_END_BYTES)
        file.seek(max(0, os.path.getsize(path) - _END_BYTES))
        return digest_of(first + file.read(_END_BYTES), "")
