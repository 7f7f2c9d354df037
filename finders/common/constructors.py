"""Numbers that `__init__` has worked out from a setting. It cannot be run again, so its source is read."""

import ast
import collections
import inspect
import textwrap
from collections.abc import Collection, Iterator
from typing import Literal

from snapshot.live.attribute import Attribute

Origin = Literal["copy", "arithmetic"] | None
_READS = (ast.Name, ast.Attribute, ast.Subscript)
_LIBRARIES = ("builtins", "lightning", "lightning_fabric", "pytorch_lightning", "torch")


def left_behind(setting: Attribute, before: object, but: Collection[str]) -> list[str]:
    """The paths of the numbers that `__init__` made from the setting's value `before`, and that the run reads."""
    if setting.read() == before:
        return []
    owners = [each for each in (setting.model, setting.datamodule) if each is not None]
    classes = [cls for owner in owners for cls in _own_classes(owner)]
    read = {name for cls in classes for name in _names_read_by(cls)}.difference(but)
    paths = []
    for owner in owners:
        origins = collections.ChainMap(*(_origins(cls, setting.name) for cls in _own_classes(owner)))
        for name, value in vars(owner).items():
            if name not in read or type(value) not in (int, float):
                continue
            origin = origins.get(f"self.{name}")
            # Without arithmetic, as in `val_size or batch_size`, only the value shows which branch was taken.
            if origin == "arithmetic" or (origin == "copy" and value == before):
                paths.append(f"{type(owner).__name__}.{name}")
    return paths


def _own_classes(owner: object) -> list[type]:
    return [cls for cls in type(owner).__mro__ if cls.__module__.partition(".")[0] not in _LIBRARIES]


def _names_read_by(cls: type) -> Iterator[str]:
    """The names in a class's methods and properties, the constructor apart."""
    for name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else member
        if name == "__init__" or not inspect.isfunction(function):
            continue
        code = getattr(inspect.unwrap(function), "__code__", None)  # it may wrap a builtin
        if code is not None:
            yield from (*code.co_names, *(each for each in code.co_consts if isinstance(each, str)))


def _origins(cls: type, setting: str) -> dict[str, Origin]:
    """For each name that the constructor assigns, how it comes from the setting."""
    pairs = list(_assignments(cls))
    copies = [f"{holder}{setting}" for holder in ("", "self.", "hparams.", "self.hparams.")]
    copies += [ast.unparse(value) for target, value in pairs if target == f"self.{setting}"]
    origins: dict[str, Origin] = dict.fromkeys(copies, "copy")
    for target, value in pairs:
        parts = list(ast.walk(value))
        used = {origins.get(ast.unparse(each)) for each in parts if isinstance(each, _READS)} - {None}
        is_arithmetic = "arithmetic" in used or any(isinstance(each, ast.BinOp) for each in parts)
        if origins.get(target):
            continue
        kind: Origin = "arithmetic" if is_arithmetic else "copy"
        origins[target] = kind if used else None
    return origins


def _assignments(cls: type) -> Iterator[tuple[str, ast.expr]]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(vars(cls)["__init__"])))
    except (KeyError, OSError, TypeError, SyntaxError):  # it has no constructor, or the source is not at hand
        return
    statements = (each for each in ast.walk(tree) if isinstance(each, ast.Assign | ast.AnnAssign))
    for statement in sorted(statements, key=lambda each: each.lineno):
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
                yield from zip(map(ast.unparse, target.elts), statement.value.elts, strict=False)
            elif statement.value is not None:
                yield ast.unparse(target), statement.value
