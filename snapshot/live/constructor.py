"""What `__init__` has made of a setting. It cannot be run again, so its source is read."""

import ast
import collections
import functools
import inspect
import textwrap
from collections.abc import Collection, Iterator, Mapping
from types import CellType
from typing import Any, Literal

import attrs
import torch

from snapshot.interface import hyperparameters_of
from snapshot.live.attribute import Attribute, is_config, numbers_in

Origin = Literal["copy", "arithmetic"]
_LIBRARIES = ("builtins", "facades", "lightning", "lightning_fabric", "pytorch_lightning", "torch")
_DEEPEST_CALL = 2  # of helpers, from a constructor
_HOLDERS = ("dict", "partial", "Namespace", "SimpleNamespace")  # their keywords stay within reach


def used_up(setting: Attribute, callbacks: Collection[object], but: Collection[str] = ()) -> list[str]:
    """The paths of the numbers that `__init__` has made from the setting, and that the model or a callback reads.

    They would keep their old values if the setting changed. Those in `but` and those that `setup` assigns would not.
    """
    owners = [each for each in (setting.model, setting.datamodule) if each is not None]
    readers = (cls for each in (*owners, *callbacks) for cls in _own_classes(type(each)))
    read, paths = {name for cls in readers for name in _names_read_by(cls)}, []
    but = (*but, *saved_as(setting))
    for owner in owners:
        classes = _own_classes(type(owner))
        renewed = {_bare(target) for cls in classes for target, _ in _assignments(cls, "setup")}
        for target, origin in collections.ChainMap(*(_origins(cls, setting.name) for cls in classes)).items():
            path = _bare(target)
            is_left = {path, path.partition(".")[0]}.isdisjoint({setting.name, *but, *renewed})
            if target.startswith("self.") and is_left and path.partition(".")[0] in read:
                made = Attribute(path, owner)  # type: ignore[arg-type]
                value = made.value() if made.exists else None
                numbers = _numbers_of(value)
                paths += [f"{type(owner).__name__}.{path}{each}" for each in _copies_in(value, setting)]
                # Without arithmetic, as in `val_size or batch_size`, only the value shows which branch was taken.
                is_a_switch = isinstance(value, bool) and setting.read() == 0  # as `num_workers > 0` is
                if is_a_switch or (numbers and (origin == "arithmetic" or setting.read() in numbers)):
                    paths.append(f"{type(owner).__name__}.{path}")
        closures = (name for name, each in vars(owner).items() if _closes_over(each, setting))
        paths += [f"{type(owner).__name__}.{name}" for name in closures if name in read and name not in renewed]
    return list(dict.fromkeys([*paths, *_used_up_by_its_config(setting, read)]))


def _copies_in(layers: object, setting: Attribute) -> Iterator[str]:
    """Where the layers that were built with the setting keep it for themselves, as a Dropout or a loss may."""
    value = setting.read()
    for place, layer in layers.named_modules() if isinstance(layers, torch.nn.Module) and value else ():
        classes = _own_classes(type(layer))
        for name, each in vars(layer).items():
            is_alike = type(each) is type(value) and each == value and (name == setting.key or type(value) is float)
            if is_alike and (not classes or any(name in _names_read_by(cls) for cls in classes)):
                yield f".{place}.{name}" if place else f".{name}"


def _used_up_by_its_config(setting: Attribute, read: set[str]) -> Iterator[str]:
    prefix = setting.name.removesuffix(setting.key)
    for label, config in setting.holders() if prefix else ():
        for cls in _own_classes(type(config)):
            for target, origin in _origins(cls, setting.key).items():
                if origin == "arithmetic" and target.startswith("self.") and _bare(target) in read:
                    yield f"{label}.{prefix}{_bare(target)}"


def is_handed_on(setting: Attribute) -> bool:
    """Whether the model's `__init__` has built another attribute with the setting, such as a list of groups."""
    targets = (target for cls in _own_classes(type(setting.model)) for target in _origins(cls, setting.name))
    return any(each.startswith("self.") and _bare(each) != setting.name for each in targets)


def saved_as(setting: Attribute) -> list[str]:
    """The constructor's argument of which the setting is a plain copy, if that is kept under its own name too."""
    names = []
    for owner in (each for each in (setting.model, setting.datamodule) if each is not None):
        saved = hyperparameters_of(owner)[0] or {}
        for target, value in (pair for cls in _own_classes(type(owner)) for pair in _assignments(cls, "__init__")):
            # A config of any class may have got it by a keyword, as in `TrainingArguments(learning_rate=lr)`.
            given = {f"{target}.{each.arg}": each.value for each in getattr(value, "keywords", ())} | {target: value}
            source = _bare(_path_of(given.get(f"self.{setting.name}")) or "")
            is_kept = source in saved or (setting.name.endswith(f".{source}") and _is_own_copy(setting, source))
            if source != setting.name and is_kept:
                names.append(source)
        names += [setting.key] if any(_is_spread_over(config, saved) for _, config in setting.holders()) else []
    return [name for name in names if name != setting.name]


def _is_spread_over(config: Any, saved: Mapping[str, Any]) -> bool:
    """Whether the hyperparameters have copies of a config's numbers, as after `save_hyperparameters(args)`."""
    is_saved_whole = any(config is each for each in (saved, *saved.values()))
    numbers = dict(numbers_in(config, 0)) if is_config(config) and not is_saved_whole else {}
    return bool(numbers) and numbers.items() <= dict(numbers_in(saved, 0)).items()


def _is_own_copy(setting: Attribute, name: str) -> bool:
    """Whether an attribute of this name has the setting's value, as `self.lr` beside `self.options = {"lr": lr}`."""
    return setting.read() is not None and attrs.evolve(setting, name=name).read() == setting.read()


def _closes_over(function: object, setting: Attribute) -> bool:
    """Whether this is a function that holds the constructor's own argument, as a lambda for a schedule may."""
    if not inspect.isfunction(function) or setting.read() is None:
        return False
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells.get(setting.name) == CellType(setting.read())


def _numbers_of(value: Any) -> list[float]:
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
    pairs = _assignments(cls, "__init__") + _assignments(cls, "__post_init__")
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
def _assignments(cls: type, method: str, depth: int = 0) -> list[tuple[str, ast.expr]]:
    """The paths that a method and its helpers assign, each with its expression, in the order in which they run.

    What a helper returns counts as assigned to its name.
    """
    if depth > _DEEPEST_CALL or (tree := _source_of(cls, method, is_a_helper=depth > 0)) is None:
        return []
    pairs: list[tuple[str, ast.expr]] = []
    nodes = [each for each in ast.walk(tree) if isinstance(each, ast.Assign | ast.AnnAssign | ast.Return | ast.Call)]
    for node in sorted(nodes, key=lambda each: (each.end_lineno, not isinstance(each, ast.Call))):
        if isinstance(node, ast.Call):
            owner, _, name = (_path_of(node.func) or "").partition(".")
            if owner == "self" and (helper := _source_of(cls, name, is_a_helper=True)):
                pairs += zip((each.arg for each in helper.args.args[1:]), node.args, strict=False)
                pairs += [(f"{name}:{each.arg}", each.value) for each in node.keywords]
                pairs += _assignments(cls, name, depth + 1)
        elif node.value is not None:
            targets = getattr(node, "targets", None) or [getattr(node, "target", f"self.{method}")]
            pairs += [pair for target in targets for pair in _unpacked(target, node.value)]
    return pairs


def _source_of(cls: type, method: str, *, is_a_helper: bool) -> ast.FunctionDef | None:
    """A method of the user's, if its source is at hand. Its first argument is called `self`.

    A helper's own variables get its name before theirs, so that none is taken for the constructor's.
    """
    function = next((vars(each)[method] for each in _own_classes(cls) if method in vars(each)), None)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):
        return None
    if isinstance(function, staticmethod):
        tree.args.args.insert(0, ast.arg("self"))
    arguments = [each for each in ast.walk(tree) if isinstance(each, ast.arg)]
    names = [each for each in ast.walk(tree) if isinstance(each, ast.Name)]
    local = [*(each.arg for each in arguments), *(each.id for each in names if isinstance(each.ctx, ast.Store))]
    renamed = {name: f"{method}:{name}" for name in local if is_a_helper} | {each.arg: "self" for each in arguments[:1]}
    for argument in arguments:
        argument.arg = renamed.get(argument.arg, argument.arg)
    for name in names:
        name.id = renamed.get(name.id, name.id)
    return tree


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
            yield from _unpacked(f"{path}{'.keywords' if called == 'partial' else ''}.{keyword.arg}", keyword.value)
    elif path:
        yield path, value


def _path_of(node: ast.AST | None) -> str | None:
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
