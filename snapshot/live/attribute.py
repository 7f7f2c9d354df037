"""A setting, such as `lr` or `cfg.data.batch_size`: the objects that hold it, and what `__init__` has made of it."""

import ast
import collections
import functools
import inspect
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Collection, Container, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import CellType, SimpleNamespace
from typing import Any, Literal

import attrs
import torch

from snapshot import UsageError
from snapshot.interface import LightningDataModule, LightningModule, did_you_mean, hyperparameters_of
from snapshot.objects.shapes import read_attributes, shape_of

_DEEPEST = 8  # levels of a nested config that are searched for a holder
_WIDEST = 1000  # items of a config among which a number is looked for
_CONFIG = re.compile("(cfg|config|settings|args|arguments|params|parameters|options)$", re.IGNORECASE)  # a class's name


class MissingSetting(UsageError, AttributeError):
    """There is no attribute to put an answer in. Lightning raises AttributeError for this."""


@attrs.frozen(eq=False)
class Attribute:
    """A setting by its name. Its holders are looked up at each use, as `setup` or a restore may change them."""

    name: str
    model: LightningModule
    datamodule: LightningDataModule | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not all(self.name.split(".")):
            raise UsageError(f"{self.name!r} cannot name an attribute. Give a name, or a path such as 'cfg.optim.lr'.")

    @property
    def exists(self) -> bool:
        return bool(self.holders())

    def read(self) -> Any:
        """The value if it is a number, and else None. The datamodule's comes first, as loaders use that one."""
        values = [_get(holder, self.key) for _, holder in reversed(self.holders())]
        return next((value for value in values if isinstance(value, int | float) and not isinstance(value, bool)), None)

    def value(self) -> Any:
        """The value, whatever its type. Unlike `read`, it is only for an attribute that exists."""
        values = [_get(holder, self.key) for _, holder in reversed(self.holders())]
        return next((value for value in values if value is not None), None)

    @property
    def read_only_on(self) -> list[str]:
        return [label for label, holder in self.holders() if _is_read_only(holder)]

    def check_writable(self) -> None:
        for label in self.read_only_on:
            raise UsageError(f"{label}.{self.name} is read-only, so no answer can be applied. Make it writable.")

    def check_within(self, held: Container[int]) -> None:
        """Refuse a holder whose `id` is not among those that a snapshot has."""
        for label in (label for label, holder in self.holders() if id(holder) not in held):
            raise UsageError(
                f"{label}.{self.name} is in a class, a module or another object that a search cannot put back. Give "
                f"{label} a config of its own, as in `self.cfg = CFG()`, or copy the value to an attribute."
            )

    def write(self, value: object, *, force: bool = False) -> list[str]:
        """Return the places that now have the value. `force` writes to a read-only config too, as a trial must."""
        holders = self.holders()
        for label, holder in holders:
            try:
                (_force if force else _set)(holder, self.key, value)
            except Exception as error:  # a frozen dataclass and a read-only config each have an error of their own
                raise UsageError(
                    f"{label}.{self.name} cannot be set to {value!r}: {error}. Make it writable, or name another."
                ) from None
            for owner in (self.model, self.datamodule):
                # Loggers get a copy that was made when the hyperparameters were saved.
                for twin in _twins(*hyperparameters_of(owner), holder, _DEEPEST):
                    if _has(twin, self.key):
                        _force(twin, self.key, value)
        return [f"{label}.{self.name}" for label, _ in holders]

    def missing(self, argument: str) -> MissingSetting:
        return _missing(f"`{self.name}`", self.model, argument)

    def unknown(self) -> MissingSetting:
        """The error for a name that leads nowhere, with the nearest one that does."""
        parts, known = self.name.split("."), dict[str, None]()
        for depth in reversed(range(len(parts))):
            for _, holder in self._at(parts[:depth]):
                names = (name for name in _names_in(holder) if not name.startswith("_"))
                known |= dict.fromkeys(".".join([*parts[:depth], name, *parts[depth + 1 :]]) for name in names)
            if known:
                break
        owners = f"{type(self.model).__name__}, its hparams or the datamodule"
        return MissingSetting(
            f"`{self.name}` is no attribute of {owners} that can be set. {did_you_mean(self.name, known)}"
        )

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]

    def holders(self) -> list[tuple[str, Any]]:
        found: dict[int, tuple[str, Any]] = {}
        for label, holder in self._at(self.name.split(".")[:-1]):
            if _has(holder, self.key) and not _is_derived(holder, self.key):
                found.setdefault(id(holder), (label, holder))
        return list(found.values())

    def _at(self, path: list[str]) -> Iterator[tuple[str, Any]]:
        """What a path leads to from each owner and its hparams."""
        for owner in (self.model, self.datamodule):
            name = type(owner).__name__
            for label, holder in ((name, owner), (f"{name}.hparams", hyperparameters_of(owner)[0])):
                for part in path:
                    holder = _get(holder, part) if _has(holder, part) else None
                if holder is not None:
                    yield label, holder


def missing_rate(model: LightningModule) -> MissingSetting:
    return _missing("`lr` or `learning_rate`", model, "attr_name")


def _missing(names: str, model: LightningModule, argument: str) -> MissingSetting:
    owners = f"{type(model).__name__}, its hparams nor the datamodule"
    return MissingSetting(f"{names} is on neither {owners}. Add it, or pass `{argument}=`.")


def numbers_held(model: LightningModule, datamodule: LightningDataModule | None) -> dict[str, float]:
    """By the paths that `Attribute` takes: the numbers on the two, in their hparams and in their configs."""
    owners = [holder for owner in (model, datamodule) for holder in (owner, hyperparameters_of(owner)[0])]
    return {path: value for owner in owners for path, value in _numbers_in(owner, _DEEPEST // 2)}


def _numbers_in(holder: Any, depth: int) -> Iterator[tuple[str, float]]:
    for name in _names_in(holder)[:_WIDEST]:
        if "." in name:  # no path leads there
            continue
        with suppress(Exception):  # a config's value may not resolve
            value = _get(holder, name)
            if isinstance(value, int | float) and not isinstance(value, bool):
                yield name, value
            elif depth and isinstance(value, functools.partial):
                yield from ((f"{name}.keywords.{path}", each) for path, each in _numbers_in(value.keywords, depth - 1))
            elif depth and _is_config(value) and not name.startswith("_"):
                yield from ((f"{name}.{path}", number) for path, number in _numbers_in(value, depth - 1))


def _is_config(value: Any) -> bool:
    cls = type(value)
    is_a_record = is_dataclass(cls) or attrs.has(cls) or _is_pydantics(value)
    return is_a_record or isinstance(value, Mapping | Namespace | SimpleNamespace) or bool(_CONFIG.search(cls.__name__))


def _names_in(holder: Any) -> list[str]:
    if isinstance(holder, Mapping):
        return list(map(str, holder.keys()))
    own = [*read_attributes(holder, shape_of(type(holder))), *getattr(holder, "_modules", ())]
    return own + [name for name, value in vars(type(holder)).items() if isinstance(value, int | float | str)]


def _has(holder: Any, key: str) -> bool:
    if isinstance(holder, Mapping):
        return key in holder.keys()  # noqa: SIM118 - OmegaConf's `in` denies a key whose value is still "???"
    return holder is not None and hasattr(holder, key)


def _get(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key)


def _set(holder: Any, key: str, value: object) -> None:
    if isinstance(holder, MutableMapping):
        holder[key] = value
    else:
        setattr(holder, key, value)


def _is_read_only(holder: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and isinstance(holder, omegaconf.Container):
        return bool(omegaconf.OmegaConf.is_readonly(holder))
    if _is_pydantics(holder):
        return bool(type(holder).model_config.get("frozen"))
    return bool(getattr(getattr(type(holder), "__dataclass_params__", None), "frozen", False))


def _is_pydantics(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def _force(holder: Any, key: str, value: object) -> None:
    if not (_is_read_only(holder) or _is_pydantics(holder)):  # a trial's value may be beyond a field's bounds
        _set(holder, key, value)
    elif isinstance(holder, Mapping):
        with sys.modules["omegaconf"].read_write(holder):
            _set(holder, key, value)
    else:
        object.__setattr__(holder, key, value)


def _is_derived(holder: Any, key: str) -> bool:
    found = inspect.getattr_static(type(holder), key, None)
    return (isinstance(found, property) and found.fset is None) or inspect.isfunction(found)


def _twins(current: Any, initial: Any, holder: Any, depth: int) -> Iterator[Any]:
    """What stands in the initial hyperparameters where the holder stands in the current ones."""
    if current is None or initial is None or not depth:
        return
    if current is holder:
        yield initial
        return
    keys = current.keys() if isinstance(current, Mapping) else getattr(current, "__dict__", ())
    for key in ["keywords"] if isinstance(current, functools.partial) else list(keys):
        if isinstance(key, str) and not key.startswith("_") and _has(initial, key):
            try:
                pair = _get(current, key), _get(initial, key)
            except Exception:  # an interpolation that cannot be resolved yet holds no settings
                continue
            yield from _twins(*pair, holder, depth - 1)


Origin = Literal["copy", "arithmetic"]
_LIBRARIES = ("builtins", "facades", "lightning", "lightning_fabric", "pytorch_lightning", "torch")
_HOLDERS = ("dict", "partial", "Namespace", "SimpleNamespace")  # their keywords stay within reach


def used_up(setting: Attribute, callbacks: Collection[object], but: Collection[str] = ()) -> list[str]:
    """The paths of the numbers that `__init__` has made from the setting, and that the model or a callback reads.

    They would keep their old values if the setting changed. Those in `but` and those that `setup` assigns would not.
    `__init__` cannot be run again, so its source is read.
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
                numbers = _numbers_of(made.value()) if made.exists else []
                paths += [f"{type(owner).__name__}.{path}{each}" for each in _copies_in(made, setting)]
                # Without arithmetic, as in `val_size or batch_size`, only the value shows which branch was taken.
                if numbers and (origin == "arithmetic" or setting.read() in numbers):
                    paths.append(f"{type(owner).__name__}.{path}")
        closures = (name for name, each in vars(owner).items() if _closes_over(each, setting))
        paths += [f"{type(owner).__name__}.{name}" for name in closures if name in read and name not in renewed]
    return list(dict.fromkeys([*paths, *_used_up_by_its_config(setting, read)]))


def _copies_in(made: Attribute, setting: Attribute) -> Iterator[str]:
    """Where the layers that were built with the setting keep it for themselves, as a Dropout or a loss may."""
    layers, value = made.value() if made.exists else None, setting.read()
    for place, layer in layers.named_modules() if isinstance(layers, torch.nn.Module) and value else ():
        classes = _own_classes(type(layer))
        read = {name for cls in classes for name in _names_read_by(cls)}
        for name, each in vars(layer).items():
            is_alike = type(each) is type(value) and each == value and (name == setting.key or type(value) is float)
            if is_alike and (name in read or not classes):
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
            source = _bare(_path_of(value) or "")
            is_kept = source in saved or (setting.name.endswith(f".{source}") and _is_own_copy(setting, source))
            if target == f"self.{setting.name}" and source != setting.name and is_kept:
                names.append(source)
        names += [setting.key] if any(_is_spread_over(config, saved) for _, config in setting.holders()) else []
    return [name for name in names if name != setting.name]


def _is_spread_over(config: Any, saved: Mapping[str, Any]) -> bool:
    """Whether the hyperparameters have copies of a config's numbers, as after `save_hyperparameters(args)`."""
    is_saved_whole = any(config is each for each in (saved, *saved.values()))
    numbers = dict(_numbers_in(config, 0)) if _is_config(config) and not is_saved_whole else {}
    return bool(numbers) and numbers.items() <= dict(_numbers_in(saved, 0)).items()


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
def _assignments(cls: type, method: str, depth: int = 3) -> list[tuple[str, ast.expr]]:
    """The paths that a method and its helpers assign, each with its expression, in the order in which they run.

    What a helper returns counts as assigned to its name.
    """
    if not depth or (tree := _source_of(cls, method)) is None:
        return []
    pairs: list[tuple[str, ast.expr]] = []
    nodes = [each for each in ast.walk(tree) if isinstance(each, ast.Assign | ast.AnnAssign | ast.Return | ast.Call)]
    for node in sorted(nodes, key=lambda each: (each.end_lineno, not isinstance(each, ast.Call))):
        if isinstance(node, ast.Call):
            owner, _, name = (_path_of(node.func) or "").partition(".")
            if owner == "self" and (helper := _source_of(cls, name)):
                pairs += zip((each.arg for each in helper.args.args[1:]), node.args, strict=False)
                pairs += [(each.arg, each.value) for each in node.keywords if each.arg]
                pairs += _assignments(cls, name, depth - 1)
        elif node.value is not None:
            targets = getattr(node, "targets", None) or [getattr(node, "target", f"self.{method}")]
            pairs += [pair for target in targets for pair in _unpacked(target, node.value)]
    return pairs


def _source_of(cls: type, method: str) -> ast.FunctionDef | None:
    """A method of the user's, with its first argument called `self`. None if there is none, or no source at hand."""
    function = next((vars(each)[method] for each in _own_classes(cls) if method in vars(each)), None)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef):
        return None
    if isinstance(function, staticmethod):
        tree.args.args.insert(0, ast.arg("self"))
    own = next((each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)), "self")
    for name in (each for each in ast.walk(tree) if isinstance(each, ast.Name) and each.id == own):
        name.id = "self"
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
