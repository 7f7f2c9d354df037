"""Find the secrets among a snapshot's nodes, and the copies that the run has made of them, and put marks there."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import attrs

from snapshot.adapter.classes import hyperparameters_of
from snapshot.errors import without_passwords
from snapshot.objects.nodes import Node, Ref, Value, reachable
from snapshot.objects.undo import REGISTRIES
from snapshot.objects.withheld import BLANK, Edge, blank_for, digest_of, mark, slots_of, with_marks
from snapshot.trainer.record import Snapshot, contents_of, live_of

_TELLING = 12  # characters
# A restart cannot do without these, which name only files, callbacks and the Trainer's settings.
_NEEDED = ("_notes", "best_model_path", "kth_best_model_path", "last_model_path")
_NEEDED_KEYS = (*REGISTRIES, "best_k_models", "_metadata")  # a checkpoint has them too. The last is a state dict's
A_WORD = re.compile(r"[a-z][a-z_]*\d{0,3}[a-z_]*")  # which no path, token or time stamp is
# A name and its value. A tokenizer's tokens come in brackets, and the key of a column or a config is short, or words.
_CREDENTIAL = re.compile(
    r"(token|passwords?|passwd|secret(s|_value)?|credentials?|auth|authorization|(api|access|secret)[-_]?key(s|_id)?)"
    r"=[^<\[]|key=(?!(?-i:[a-z_]{20}))\S{20}",
    re.IGNORECASE,
)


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


def _decoded(node: Node) -> str | None:
    """The text that a node of bytes spells, as a key does once it is made ready to sign with."""
    with suppress(UnicodeDecodeError):
        return node.detail["text"].decode() if node.detail.get("codec") == "bytes" else None
    return None


def _text_of(nodes: Sequence[Node], value: Value) -> str | None:
    if isinstance(value, Ref):
        return _decoded(nodes[value.index])
    return value if type(value) is str else None


def named_texts(nodes: Sequence[Node], indices: Iterable[int]) -> Iterator[tuple[Edge, str, str]]:
    """The strings that these nodes hold, each with its place and its name there.

    The items of a list or a tuple that is named as a credential, as in `auth = (user, key)`, go by that name too.
    """
    for index in indices:
        for slot, held in slots_of(nodes[index]):
            if text := _text_of(nodes, held):
                yield (index, slot), str(slot[1]), text
            elif isinstance(held, Ref) and nodes[held.index].kind in ("list", "tuple"):
                name = str(slot[1])
                items = slots_of(nodes[held.index]) if is_credential(name, "any") else ()
                texts = ((place, _text_of(nodes, item)) for place, item in items)
                yield from (((held.index, place), name, text) for place, text in texts if text)


def without_secrets(snapshot: Snapshot) -> list[Node]:
    """The nodes of a snapshot that has just been taken, with a salted digest in place of each secret.

    Those are the strings among the arguments that are left out, and the credentials inside any other of them.
    """
    contents, job = contents_of(snapshot), live_of(snapshot).job
    nodes, found = contents.nodes, dict[Edge, str]()
    for root, owner in ((snapshot.model.module, job.model), (snapshot.data.datamodule, job.datamodule)):
        if isinstance(root, Ref):
            held = {name: nodes[root.index].attributes.get(name) for name in left_out(owner)}
            texts = {name: _text_of(nodes, each) for name, each in held.items()}
            found |= {(root.index, (True, name)): text for name, text in texts.items() if text}
            inside = named_texts(nodes, reachable(nodes, held.values()))
            found |= {edge: text for edge, name, text in inside if is_credential(name, text)}
    marks = {edge: mark(digest_of(text, contents.id), salt=contents.id) for edge, text in found.items()}
    arguments = texts_left_out(job.model, job.datamodule)
    return without_url_passwords(without_copies(with_marks(nodes, marks), found.values(), arguments, contents.id))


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


def telling(secrets: Iterable[str]) -> list[str]:
    """Those that are too long to turn up in another string by chance."""
    return [each for each in secrets if len(each) >= _TELLING]


def without_copies(nodes: list[Node], secrets: Collection[str], arguments: dict[str, str], salt: str) -> list[Node]:
    """The nodes with a mark for each string that holds one of the secrets, also as bytes or as a key of a dict.

    If those are all among the `arguments`, as a folder in a path may be, the mark says how to make the string again.
    """
    if not (sought := telling(secrets)):
        return nodes
    blanks = {text: blank_for(name) for name, text in arguments.items()}

    def mark_for(text: object, sought: list[str] = sought, **more: object) -> Node | None:
        if type(text) is not str or not (held := {each for each in sought if each in text}):
            return None
        template = text
        for each in sorted(held & blanks.keys(), key=len, reverse=True):
            template = template.replace(each, blanks[each])
        rest = "".join(template.split(BLANK)[::2])
        is_safe = held <= blanks.keys() and without_passwords(rest) == rest
        return mark(digest_of(text, salt), salt=salt, **{"template": template, **more} if is_safe else {})

    nodes = [mark_for(_decoded(node), is_bytes=True) or node for node in nodes]
    texts = ((edge, text) for edge, name, text in named_texts(nodes, range(len(nodes))) if name not in _NEEDED)
    nodes = with_marks(nodes, {edge: found for edge, text in texts if (found := mark_for(text))})
    # A word such as a column's name is a key by chance, and its dict would be lost if the argument were edited.
    words = {text for name, text in arguments.items() if A_WORD.fullmatch(text) and not is_credential(name, text)}
    return _with_marked_keys(nodes, functools.partial(mark_for, sought=[each for each in sought if each not in words]))


def _with_marked_keys(nodes: list[Node], mark_for: Callable[[Value], Node | None]) -> list[Node]:
    needed = {node.attributes.get(name) for node in nodes for name in _NEEDED_KEYS}
    needed |= {Ref(index) for index, node in enumerate(nodes) if "_metadata" in node.attributes}
    changed = list(nodes)
    for index, node in enumerate(nodes):
        keys = list(node.keys or ()) if Ref(index) not in needed else []
        for position, key in enumerate(keys):
            if found := mark_for(key):
                keys[position] = Ref(len(changed))
                changed.append(found)
                changed[index] = attrs.evolve(node, keys=keys)
    return changed


def texts_left_out(model: object, datamodule: object) -> dict[str, str]:
    """The strings among the arguments that are left out, by names such as `model.out_dir`."""
    owners = {"model": model, "datamodule": datamodule}
    held = ((f"{root}.{name}", each) for root, owner in owners.items() for name, each in left_out(owner).items())
    return {path: text for path, text in held if type(text) is str}
