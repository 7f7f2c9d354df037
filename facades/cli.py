"""A LightningCLI with a `tune` subcommand, and the config files that it reads and writes."""

import contextlib
import functools
import inspect
import operator
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet
import fsspec
import yaml
from fsspec.implementations.local import LocalFileSystem

from facades.trainer import TrainerBase, complete
from facades.tuner import TrainersOwnTuner
from facades.tuning import FLAGS, advice_on, is_skipped, run_searches, searches_for
from finders.search import Aims, in_seconds
from snapshot import UsageError
from snapshot.interface import SETTINGS, AnyDataModule, AnyModule, AnyTrainer, module_for
from snapshot.live.attribute import Attribute, numbers_held
from snapshot.live.optimizers import ready_made_optimizers
from snapshot.live.run_state import Request, request_for

_TUNE_ONLY = {*inspect.signature(TrainerBase.tune).parameters, "output"} - {"model"}
_FROM_FIT = {"ckpt_path": str, "weights_only": bool, "keep_optimizers": bool}
MOST_BYTES = 16 << 20
MOST_DEPTH = 100
_WRAPPERS = ("init_args", "dict_kwargs")  # where the arguments are, if a class is chosen by `class_path`
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]  # as `docs/cli.md` promises
Places = list[tuple[dict[str, Any], str, str]]


class ParserBase:
    """Reads a config file in whatever encoding it was saved."""

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        parser: Any = self
        file = Path(os.fspath(path))
        if not file.is_file():
            return super().parse_path(path, *args, **kwargs)  # type: ignore[misc]
        with file.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
        try:
            text = decoded(data)
            check_depth(text)
        except ValueError as error:
            parser.error(f"The config file {file} cannot be read: {error}. Save it as plain YAML, in UTF-8.")
        if data == text.encode("ascii", "replace"):  # the parser reads it right in any locale
            return super().parse_path(path, *args, **kwargs)  # type: ignore[misc]
        with contextlib.ExitStack() as stack:  # paths in a config are relative to it
            stack.callback(os.chdir, os.getcwd())
            os.chdir(file.parent)
            return parser.parse_string(text, file.name, *args, **kwargs)


class TunerCLIBase:
    """A LightningCLI whose `tune` subcommand takes the usual config, and writes it again with the tuned values."""

    _trainer_class: Any
    config: Any
    trainer: AnyTrainer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        initialise: Any = super().__init__
        bound = inspect.signature(initialise).bind(*args, **kwargs)
        bound.arguments["trainer_class"] = _with_tune(bound.arguments.get("trainer_class", self._trainer_class))
        initialise(*bound.args, **bound.kwargs)

    def init_parser(self, **kwargs: Any) -> Any:
        parser = super().init_parser(**kwargs)  # type: ignore[misc]
        plain: type = type(parser)
        parser.__class__ = _with_decoding(plain)
        return parser

    def subcommands(self) -> dict[str, set[str]]:
        given = {"model", "train_dataloaders", "val_dataloaders", "datamodule", "dataloaders"}
        return {**super().subcommands(), "tune": given}  # type: ignore[misc]

    def _prepare_subcommand_parser(self, klass: Any, subcommand: str, **kwargs: Any) -> Any:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)  # type: ignore[misc]
        if subcommand == "tune":
            where = "Where to write the tuned config. By default tuned.yaml, in the Trainer's root folder."
            parser.add_argument("--output", type=str | None, default=None, help=where)
            # So that the config of a fit is a config for `tune` as it stands.
            for name, kind in _FROM_FIT.items():
                parser.add_argument(f"--{name}", type=kind | None, default=None, help="Accepted from a fit's config.")
        return parser

    def tune(self, model: AnyModule, datamodule: AnyDataModule | None = None, **arguments: Any) -> None:
        trainer, given, method = self.trainer, self.config["tune"], arguments["method"]
        if given.get("ckpt_path"):
            raise UsageError(
                f"ckpt_path={given['ckpt_path']!r} would overwrite tuned values when the fit resumes. Tune without it, "
                "or add LearningRateFinder or BatchSizeFinder to the callbacks of that fit."
            )
        searches, seconds = searches_for(trainer, arguments, method), in_seconds(arguments["time_limit"])
        aims = Aims(arguments["budget"], arguments["monitor"], arguments["maximize"])
        if is_skipped(trainer):
            return
        parser = self._parser("tune")  # type: ignore[attr-defined]
        config = yaml.safe_load(parser.dump(given, format="yaml", skip_none=False))
        request = request_for(trainer, model, datamodule=datamodule, method=method)
        in_config = frozenset(name for name in numbers_held(model, datamodule) if _places_for(config, name))
        names = {value: name for each in searches for value, name in each.options.attributes(request).items()}
        for value, name in names.items():
            # A bare `tune` looks for another attribute that is in the config, and leaves a size that has none.
            if not searches[0].is_bare or (value == "lr" and Attribute(name, model, datamodule).exists):
                _places(config, request, value, name)
        output = given["output"] or os.path.join(trainer.default_root_dir, "tuned.yaml")
        if os.path.isdir(output):
            raise UsageError(f"--output={output} is a folder. Name the file to write.")
        results = run_searches(request, searches, seconds, aims, in_config)
        TrainersOwnTuner(trainer).results.update(results)
        if not trainer.is_global_zero:
            return
        if advice := advice_on(searches, method):
            print(advice)
        for result in results.values():
            answer, before = result._answer(), result._before()
            for value in (each for each in answer if each in names):
                name = getattr(result, "attr_name", None) or names[value]
                is_left = searches[0].is_bare and answer[value] == (before.get(value) or 0)
                for holder, key, path in [] if is_left else _places(config, request, value, name, answer[value]):
                    holder[key] = answer[value]
                    print(f"  {path}: {answer[value]}")
        _write(_for_a_run(config), output, [*(given.get("config") or ()), *(self.config.get("config") or ())])
        print(f"Wrote {output}. Run it with: {method} --config {output}")


def _places_for(config: dict[str, Any], name: str) -> Places:
    return places_of(config, name.replace(".keywords.", "."), ("trainer",) if name in SETTINGS else ("model", "data"))


def _places(config: dict[str, Any], request: Request, value: str, name: str, answer: object = None) -> Places:
    """Where an answer goes in the config. It must have a place."""
    places = _places_for(config, name)
    if value == "lr" and config.get("optimizer") and ready_made_optimizers(request).optimizers:
        # A one-cycle schedule takes no notice of the optimizer's own rate.
        places += places_of(config, "max_lr", ("lr_scheduler",)) or places_of(config, "lr", ("optimizer",))
    if not places:
        tuned = f"the tuned value, {answer}," if answer else "the tuned value"
        raise UsageError(
            f"The config has no `{name}` under `model` or `data`, so {tuned} could not be written to it. Make it an "
            "argument of that name in the constructor."
        )
    return places


def _for_a_run(config: dict[str, Any]) -> dict[str, Any]:
    """The config without what only `tune` knows, so that a plain LightningCLI takes it too."""
    trainer = {name: value for name, value in config["trainer"].items() if name not in FLAGS}
    rest = {name: value for name, value in config.items() if name not in (*_TUNE_ONLY, *_FROM_FIT)}
    return rest | {"trainer": trainer}


def _write(config: dict[str, Any], output: str, sources: Sequence[Any]) -> None:
    """Write the config. A local file is no more open to others than any of the files that it copies."""
    text = yaml.safe_dump(config, sort_keys=False)
    fs, path = fsspec.core.url_to_fs(output)
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    if not isinstance(fs, LocalFileSystem):
        with fs.transaction, fs.open(path, "wb") as stream:
            stream.write(text.encode())
        return
    files = [os.fspath(each) for each in (*sources, path) if each is not None and os.path.isfile(each)]
    mode = functools.reduce(operator.and_, (os.stat(each).st_mode for each in files), 0o666) | 0o600
    staged = f"{path}.{uuid.uuid4().hex}.tmp"  # the file may be the config that was read
    try:
        with open(staged, "xb", opener=functools.partial(os.open, mode=mode)) as stream:
            stream.write(text.encode())
        os.replace(staged, path)
    finally:
        Path(staged).unlink(missing_ok=True)


@functools.cache
def _with_decoding(parser_class: type) -> type:
    return type(parser_class.__name__, (ParserBase, parser_class), {"__reduce__": _reduce_parser})


def _reduce_parser(parser: Any) -> tuple[Any, ...]:
    """Pickle the parser as a plain one. SaveConfigCallback holds it, and spawned ranks read no files."""
    return object.__new__, (type(parser).__mro__[2],), vars(parser)


def _with_tune(trainer_class: Any) -> Any:
    if not isinstance(trainer_class, type):
        raise UsageError(f"trainer_class={trainer_class!r} is not a class. Give TunerCLI a subclass of a Trainer.")
    if issubclass(trainer_class, TrainerBase):
        return trainer_class
    return complete(type(trainer_class.__name__, (TrainerBase, trainer_class), {"__doc__": trainer_class.__doc__}))


@functools.cache
def cli_for(trainer_class: type, module: str) -> type:
    """The TunerCLI of the Lightning that a Trainer class is from."""
    base = module_for(object.__new__(trainer_class), "cli").LightningCLI
    attributes = {"_trainer_class": trainer_class, "__doc__": TunerCLIBase.__doc__, "__module__": module}
    return type("TunerCLI", (TunerCLIBase, base), attributes)


def decoded(data: bytes) -> str:
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES} bytes")
    encoding = chardet.detect(data.rstrip(b"\x1a"), max_bytes=MOST_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not text in any of the encodings that are read")
    return data.decode(encoding).rstrip("\x1a")  # DOS ends a file with Ctrl-Z


def check_depth(text: str) -> None:
    depth = 0
    try:
        for event in yaml.parse(text):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise ValueError(f"it is nested deeper than the limit of {MOST_DEPTH} levels")
    except yaml.YAMLError:
        return  # the parser proper reports this, or reads it as another format


def places_of(config: dict[str, Any], name: str, sections: tuple[str, ...]) -> list[tuple[dict[str, Any], str, str]]:
    """Where a setting is in a config: the dict, the key and the path. A key at the top may be linked to a section's."""
    parts = name.removeprefix("hparams.").split(".")
    found = [place for section in sections for place in _find(config.get(section), parts, section)]
    if "model" in sections and parts[-1] in config:
        found.append((config, parts[-1], parts[-1]))
    return found


def _find(node: Any, parts: list[str], path: str) -> Iterator[tuple[dict[str, Any], str, str]]:
    if not isinstance(node, dict):
        return
    for wrapper in _WRAPPERS:
        yield from _find(node.get(wrapper), parts, f"{path}.{wrapper}")
    if parts[0] in node and len(parts) == 1:
        yield node, parts[0], f"{path}.{parts[0]}"
    elif parts[0] in node:
        yield from _find(node[parts[0]], parts[1:], f"{path}.{parts[0]}")
