"""Take a snapshot: read each kind of state, walk what it holds, leave out the secrets and store the bytes."""

import collections
import functools
import inspect
import re
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs

from snapshot.adapter.classes import hyperparameters_of
from snapshot.adapter.distributed import Ranks, is_connected
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.job import Job, rng_kept
from snapshot.adapter.loops import fetcher_of, live_iterators, logged_results, on_host, weakly
from snapshot.adapter.patches import patched
from snapshot.blobs import Source, copy_to_memory
from snapshot.errors import without_passwords
from snapshot.objects.nodes import Node, Numbering, Ref, reachable
from snapshot.objects.shapes import Unwalked
from snapshot.objects.undo import hold_weakly, plain_torch
from snapshot.objects.withheld import BLANK, Edge, digest_of, mark, slots_of, with_marks
from snapshot.storage import Folder, fresh_id
from snapshot.trainer.archive import write_archive
from snapshot.trainer.record import Contents, Live, Snapshot, contents_of, live_of
from snapshot.trainer.savepoint import walk_job, warn_of_one_shots
from snapshot.trainer.state import KINDS

KEPT_BY_TRAINER = 4  # stored snapshots whose live half outlasts their record, for `restore(url, ...)`

in_process: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()

_TELLING = 12  # characters, from which a string is taken for the secret wherever it turns up, as in a header
# A restart cannot do without these, which name only files, callbacks and the Trainer's settings.
_NEEDED = ("_notes", "best_model_path", "kth_best_model_path", "last_model_path")
# A name and its value. A tokenizer's tokens come in brackets, and the key of a column or a config is short, or words.
_CREDENTIAL = re.compile(
    r"(token|passwords?|passwd|secret(s|_value)?|credentials?|auth|authorization|(api|access|secret)[-_]?key(s|_id)?)"
    r"=[^<\[]|key=(?!(?-i:[a-z_]{20}))\S{20}",
    re.IGNORECASE,
)


def take(job: Job, position: HookPosition, folder: Folder | None) -> Snapshot:
    """Take a snapshot and store it: in the stored format if a folder is given, and otherwise in memory."""
    trainer = job.trainer
    # The list is there before the walk, or a restore would take it off the Trainer again.
    recent = vars(trainer).setdefault("_snapshots", _Recent()) if folder else None
    with taking(job, position, folder) as (snapshot, sources):
        if recent is None:  # the stored format is of use only to another process, and costs more than the copy
            copy_to_memory(sources)
        else:
            write_archive(snapshot, without_secrets, sources, Ranks(trainer), trainer)
            recent.add(snapshot)
    in_process[contents_of(snapshot).id] = snapshot
    return snapshot


@contextmanager
def taking(
    job: Job, position: HookPosition, folder: Folder | None, *, checks: bool = True
) -> Iterator[tuple[Snapshot, list[Source]]]:
    """Capture the job, and yield the snapshot and the sources of its bytes, which the block must store."""
    trainer = job.trainer
    numbering = Numbering()
    snapshot_id = fresh_id()
    device = trainer.strategy.root_device
    arguments = tuple(on_host(position.arguments, device)) if "_batch_" in position.hook else ()
    position = attrs.evolve(position, arguments=arguments)
    with ExitStack() as stack:
        holders = logged_results(trainer) if device.type != "cpu" else []
        for holder in holders:
            stack.enter_context(patched(holder, "batch", None))
        values, walk = walk_job(job, position, for_readers=True, checks=checks)
    for holder in holders:
        walk.log.let_go(holder, "batch", functools.partial(getattr, holder, "batch"))
    records: dict[str, Any] = {
        kind.name: kind(**{name: numbering.value(each) for name, each in values[kind.name].items()}) for kind in KINDS
    }
    iterators = list(map(weakly, live_iterators(trainer)))
    contents = Contents(
        snapshot_id,
        folder or Folder.at(f"memory://snaptune/{snapshot_id}"),
        [blob for blob, _ in walk.sources],
        trainer.world_size,
        trainer.global_rank if is_connected(trainer) else 0,
        live=Live(job, position, walk.log, numbering, iterators, fetcher_of(trainer)),
    )
    snapshot = Snapshot(**records, contents=contents)
    with rng_kept(), plain_torch():
        yield snapshot, walk.sources
    if device.type != "cpu":
        numbering.replace(hold_weakly(walk.log))
    warn_of_one_shots(walk.log)


class _Recent(Unwalked):
    """A Trainer's last few stored snapshots. It is kept on the Trainer, as a global would keep the Trainer alive."""

    def __init__(self) -> None:
        self._snapshots: collections.deque[Snapshot] = collections.deque(maxlen=KEPT_BY_TRAINER)

    def add(self, snapshot: Snapshot) -> None:
        others = [old for old in self._snapshots if old.url != snapshot.url and not contents_of(old).discarded]
        self._snapshots = collections.deque([*others, snapshot], maxlen=KEPT_BY_TRAINER)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recent, ()


def parameters_of(obj: object) -> frozenset[str]:
    """The names of the arguments of an object's constructor, and of those of its bases."""
    cls: Any = type(obj)
    return _parameters(cls)


@functools.lru_cache(256)
def _parameters(cls: type) -> frozenset[str]:
    constructors = [vars(base)["__init__"] for base in cls.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    return frozenset(name for each in constructors for name in inspect.signature(each).parameters)


def left_out(owner: object) -> dict[str, Any]:
    """By attribute, the arguments that a module or datamodule was built with, and has not saved as hyperparameters."""
    saved = hyperparameters_of(owner)[1]
    if saved is None or "_hparams_name" not in vars(owner):
        return {}
    names = {name for name in parameters_of(owner) if name not in saved}
    return {name: value for name, value in vars(owner).items() if name.lstrip("_") in names}


def is_credential(name: str, text: str) -> bool:
    return any(found.start() < len(name) for found in _CREDENTIAL.finditer(f"{name}={text[:20]}"))


def named_texts(nodes: Sequence[Node], indices: Iterable[int]) -> Iterator[tuple[Edge, str, str]]:
    """The strings that these nodes hold, each with its place and its name there.

    The items of a list or a tuple that is named as a credential, as in `auth = (user, key)`, go by that name too.
    """
    for index in indices:
        for slot, held in slots_of(nodes[index]):
            if type(held) is str:
                yield (index, slot), str(slot[1]), held
            elif isinstance(held, Ref) and nodes[held.index].kind in ("list", "tuple"):
                name = str(slot[1])
                items = slots_of(nodes[held.index]) if is_credential(name, "any") else ()
                yield from (((held.index, place), name, text) for place, text in items if type(text) is str)


def without_secrets(snapshot: Snapshot) -> list[Node]:
    """The nodes of a snapshot that has just been taken, with a salted digest in place of each secret.

    Those are the strings among the arguments that are left out, and the credentials inside any other of them.
    """
    contents, job = contents_of(snapshot), live_of(snapshot).job
    nodes, found = contents.nodes, dict[Edge, str]()
    for root, owner in ((snapshot.model.module, job.model), (snapshot.data.datamodule, job.datamodule)):
        if isinstance(root, Ref):
            held = {name: nodes[root.index].attributes.get(name) for name in left_out(owner)}
            found |= {(root.index, (True, name)): text for name, text in held.items() if type(text) is str and text}
            inside = named_texts(nodes, reachable(nodes, held.values()))
            found |= {edge: text for edge, name, text in inside if is_credential(name, text)}
    marks = marks_for_copies(found.values(), texts_left_out(job.model, job.datamodule), nodes, contents.id)
    marks |= {edge: mark(digest_of(text, contents.id), salt=contents.id) for edge, text in found.items()}
    return without_url_passwords(with_marks(nodes, marks))


def without_url_passwords(nodes: list[Node]) -> list[Node]:
    """Put stars for the password in each ModelCheckpoint's URLs. A restore takes it from the callback's `dirpath`."""

    def starred(value: Any) -> Any:
        return without_passwords(value) if isinstance(value, str) and "://" in value else value

    for index, node in enumerate(nodes):
        if isinstance(scores := node.attributes.get("best_k_models"), Ref):
            nodes[index] = attrs.evolve(node, attributes={key: starred(each) for key, each in node.attributes.items()})
            if paths := nodes[scores.index].keys:
                nodes[scores.index] = attrs.evolve(nodes[scores.index], keys=list(map(starred, paths)))
    return nodes


def marks_for_copies(
    secrets: Collection[str], arguments: dict[str, str], nodes: Sequence[Node], salt: str
) -> dict[Edge, Node]:
    """A mark for each string in the nodes that holds one of the secrets.

    If those are all among the `arguments`, as a folder in a path may be, the mark says how to make the string again.
    """
    telling = [each for each in secrets if len(each) >= _TELLING]
    blanks = {text: blank for blank, text in arguments.items() if len(text) >= _TELLING}
    marks = {}
    for edge, name, text in named_texts(nodes, range(len(nodes) if telling else 0)):
        if name not in _NEEDED and (held := {each for each in telling if each in text}):
            template = text
            for each in sorted(held & blanks.keys(), key=len, reverse=True):
                template = template.replace(each, blanks[each])
            is_safe = held <= blanks.keys() and without_passwords(text) == text
            marks[edge] = mark(digest_of(text, salt), salt=salt, **{"template": template} if is_safe else {})
    return marks


def texts_left_out(model: object, datamodule: object) -> dict[str, str]:
    """The strings among the arguments that are left out, by the blanks that stand for them in a template."""
    owners = {"model": model, "datamodule": datamodule}
    held = ((f"{root}.{name}", each) for root, owner in owners.items() for name, each in left_out(owner).items())
    return {f"{BLANK}{path}{BLANK}": text for path, text in held if type(text) is str}
