"""Keep the strings that `save_hyperparameters` leaves out of checkpoints, such as a token, out of snapshots too."""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from snapshot.adapter.names import hyperparameters_of
from snapshot.errors import without_passwords
from snapshot.objects.nodes import Node, Ref
from snapshot.objects.withheld import Edge, digest_of, mark, slots_of, with_marks
from snapshot.trainer.record import Snapshot, contents_of, live_of

_TELLING = 12  # characters, from which a string is taken for the secret wherever it turns up, as in a header


def parameters_of(obj: object) -> frozenset[str]:
    """The names of the arguments of an object's constructor, and of those of its bases."""
    cls: Any = type(obj)
    return _parameters(cls)


@functools.lru_cache(256)
def _parameters(cls: type) -> frozenset[str]:
    constructors = [vars(base)["__init__"] for base in cls.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    return frozenset(name for each in constructors for name in inspect.signature(each).parameters)


def left_out_strings(owner: object) -> dict[str, str]:
    """By attribute, the strings that a module or datamodule was built with, and has not saved as hyperparameters."""
    saved = hyperparameters_of(owner)[1]
    if saved is None or "_hparams_name" not in vars(owner):
        return {}
    names = {name for name in parameters_of(owner) if name not in saved}
    return {name: value for name, value in vars(owner).items() if name.lstrip("_") in names and type(value) is str}


def without_secrets(snapshot: Snapshot) -> list[Node]:
    """The nodes of a snapshot that has just been taken, with a salted digest in place of each such string."""
    contents, job = contents_of(snapshot), live_of(snapshot).job
    found: dict[Edge, str] = {}
    for root, owner in ((snapshot.model.module, job.model), (snapshot.data.datamodule, job.datamodule)):
        if isinstance(root, Ref):
            found |= {(root.index, (True, name)): text for name, text in left_out_strings(owner).items() if text}
    marks = marks_for(found | copies_of(found.values(), contents.nodes), contents.id)
    return without_url_passwords(with_marks(contents.nodes, marks))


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


def copies_of(secrets: Iterable[str], nodes: Sequence[Node]) -> dict[Edge, str]:
    """The strings in the nodes that hold one of the secrets."""
    telling = [each for each in secrets if len(each) >= _TELLING]
    return {
        (index, slot): text
        for index, node in enumerate(nodes if telling else ())
        for slot, text in slots_of(node)
        if type(text) is str and any(each in text for each in telling)
    }


def marks_for(texts: dict[Edge, str], salt: str) -> dict[Edge, Node]:
    return {edge: mark(digest_of(text, salt), salt=salt) for edge, text in texts.items()}
