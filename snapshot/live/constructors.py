"""What `__init__` has made of a setting. It cannot be run again, so its source is read."""

import ast
import collections
import functools
import inspect
import textwrap
from collections.abc import Collection, Iterator
from typing import Any, Literal

from snapshot.interface import hyperparameters_of
from snapshot.live.attribute import Attribute

Origin = Literal["copy", "arithmetic"]
_LIBRARIES = ("builtins", "lightning", "lightning_fabric", "pytorch_lightning", "torch")
_HOLDERS = ("dict", "partial", "Namespace", "SimpleNamespace")  # their keywords stay within reach


def used_up(setting: Attribute, but: Collection[str] = ()) -> list[str]:
    """The paths of the numbers that `__init__` has made from the setting, and that the run reads.

    They would keep their old values if the setting changed. Those in `but` and those that `setup` assigns would not.
    """
    owners = [each for each in (setting.model, setting.datamodule) if each is not None]
    read = {name for owner in owners for cls in _own_classes(type(owner)) for name in _names_read_by(cls)}
    paths = []
    for owner in owners:
        classes = _own_classes(type(owner))
        renewed = {_bare(target) for cls in classes for target, _ in _assignments(cls, "setup")}
        for target, origin in collections.ChainMap(*(_origins(cls, setting.name) for cls in classes)).items():
            path = _bare(target)
            is_left = {path, path.partition(".")[0]}.isdisjoint({setting.name, *but, *renewed})
            if target.startswith("self.") and is_left and path.partition(".")[0] in read:
                made = Attribute(path, owner)  # type: ignore[arg-type]
                numbers = _numbers_in(made.value()) if made.exists else []
                # Without arithmetic, as in `val_size or batch_size`, only the value shows which branch was taken.
                if numbers and (origin == "arithmetic" or setting.read() in numbers):
                    paths.append(f"{type(owner).__name__}.{path}")
    return list(dict.fromkeys(paths))


def saved_as(setting: Attribute) -> list[str]:
    """The hyperparameters of another name of which `__init__` has made the setting a plain copy."""
    names = []
    for owner in (each for each in (setting.model, setting.datamodule) if each is not None):
        saved = hyperparameters_of(owner)[0] or {}
        for target, value in (pair for cls in _own_classes(type(owner)) for pair in _assignments(cls, "__init__")):
            source = _bare(_path_of(value) or "")
            if target == f"self.{setting.name}" and source != setting.name and source in saved:
                names.append(source)
    return names


def _numbers_in(value: Any) -> list[float]:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [each for each in parts if type(each) in (int, float)]


def _own_classes(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if each.__module__.partition(".")[0] not in _LIBRARIES]


def _names_read_by(cls: type) -> Iterator[str]:
    """The names in a class's methods and properties, the constructor apart."""
    for name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else member
        if name == "__init__" or not inspect.isfunction(function):
            continue
        codes = [getattr(inspect.unwrap(function), "__code__", None)]  # it may wrap a builtin
        for code in filter(None, codes):
            codes += filter(inspect.iscode, code.co_consts)
            yield from (*code.co_names, *(each for each in code.co_consts if isinstance(each, str)))


def _origins(cls: type, setting: str) -> dict[str, Origin]:
    """For each path that the constructor assigns from the setting, how it comes from it."""
    pairs = _assignments(cls, "__init__")
    copies = [f"{holder}{setting}" for holder in ("", "self.", "hparams.", "self.hparams.")]
    copies += filter(None, (_path_of(value) for target, value in pairs if target == f"self.{setting}"))
    origins: dict[str, Origin] = dict.fromkeys(copies, "copy")
    for target, value in pairs:
        parts = list(ast.walk(value))
        used = {origins[path] for path in map(_path_of, parts) if path in origins}
        if used and target not in origins:
            is_arithmetic = "arithmetic" in used or any(isinstance(each, ast.BinOp) for each in parts)
            origins[target] = "arithmetic" if is_arithmetic else "copy"
    return origins


@functools.lru_cache(maxsize=256)
def _assignments(cls: type, method: str) -> list[tuple[str, ast.expr]]:
    """The paths that a method assigns, each with its expression, in the order of the source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(vars(cls)[method])))
    except (KeyError, OSError, TypeError, SyntaxError):  # it has no such method, or the source is not at hand
        return []
    own = next((each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)), "self")
    for name in (each for each in ast.walk(tree) if isinstance(each, ast.Name) and each.id == own):
        name.id = "self"
    statements = (each for each in ast.walk(tree) if isinstance(each, ast.Assign | ast.AnnAssign))
    return [
        pair
        for statement in sorted(statements, key=lambda each: each.lineno)
        for target in (statement.targets if isinstance(statement, ast.Assign) else [statement.target])
        if statement.value is not None
        for pair in _unpacked(target, statement.value)
    ]


def _unpacked(target: ast.expr | str, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Take apart an assignment of a tuple, of a dict or of keywords, so that each number has a path of its own."""
    path = target if isinstance(target, str) else _path_of(target)
    called = (_path_of(value.func) or "").rpartition(".")[2] if isinstance(value, ast.Call) else ""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _unpacked(*pair)
    elif path and isinstance(value, ast.Dict) and all(map(_text_of, value.keys)):
        for key, item in zip(value.keys, value.values, strict=True):
            yield from _unpacked(f"{path}.{_text_of(key)}", item)
    elif path and isinstance(value, ast.Call) and called in _HOLDERS:
        for keyword in (each for each in value.keywords if each.arg):
            yield from _unpacked(f"{path}{'.keywords' * (called == 'partial')}.{keyword.arg}", keyword.value)
    elif path:
        yield path, value


def _path_of(node: ast.AST) -> str | None:
    """A name, an attribute or an item under a text as one dotted path."""
    if isinstance(node, ast.Name):
        return node.id
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return None
    start, last = _path_of(node.value), node.attr if isinstance(node, ast.Attribute) else _text_of(node.slice)
    return f"{start}.{last}" if start and last else None


def _text_of(node: ast.AST | None) -> str | None:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and "." not in node.value
    return str(node.value) if isinstance(node, ast.Constant) and is_text else None


def _bare(path: str) -> str:
    return path.removeprefix("self.").removeprefix("hparams.")
