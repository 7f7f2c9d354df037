"""A LightningCLI with a `tune` subcommand."""

import contextlib
import functools
import inspect
import os
from pathlib import Path
from typing import Any

import fsspec
import yaml

from facades.apply import ready_made_optimizers
from facades.config import MOST_BYTES, check_depth, decoded, places_of
from facades.doors import is_skipped
from facades.trainer import FLAGS, TrainerBase, complete
from facades.tuner import TuningPlan, plan_tuning, run_tuning
from finders.lr.options import rate_attribute
from finders.report import summary_of
from finders.request import Request, request_for
from snapshot import UsageError
from snapshot._lightning.names import module_for

_TUNE_ONLY = ("scale_batch_size_kwargs", "lr_find_kwargs", "method", "time_limit", "output")
_FROM_FIT = {"ckpt_path": str, "weights_only": bool, "keep_optimizers": bool}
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
        if data.isascii() and text == data.decode().replace("\r\n", "\n"):
            return super().parse_path(path, *args, **kwargs)  # type: ignore[misc]
        with contextlib.ExitStack() as stack:  # paths in a config are relative to it
            stack.callback(os.chdir, os.getcwd())
            os.chdir(file.parent)
            return parser.parse_string(text, file.name, *args, **kwargs)


class TunerCLIBase:
    """A LightningCLI whose `tune` subcommand takes the usual config, and writes it again with the tuned values."""

    _trainer_class: Any
    config: Any
    trainer: Any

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

    def tune(self, model: Any, datamodule: Any = None, **arguments: Any) -> None:
        trainer, given, method = self.trainer, self.config["tune"], arguments["method"]
        if given.get("ckpt_path"):
            raise UsageError(
                f"ckpt_path={given['ckpt_path']!r} would overwrite tuned values when the fit resumes. Tune without it, "
                "or add LearningRateFinder or BatchSizeFinder to the callbacks of that fit."
            )
        plan = plan_tuning(
            trainer, arguments["scale_batch_size_kwargs"], arguments["lr_find_kwargs"], method, arguments["time_limit"]
        )
        if is_skipped(trainer, "tuning"):
            return
        parser = self._parser("tune")  # type: ignore[attr-defined]
        config = yaml.safe_load(parser.dump(given, format="yaml", skip_none=False))
        request = request_for(trainer, model, datamodule=datamodule, method=method)
        places = _places(config, request, plan)
        output = given["output"] or os.path.join(trainer.default_root_dir, "tuned.yaml")
        if os.path.isdir(output):
            raise UsageError(f"--output={output} is a folder. Name the file to write.")
        results = run_tuning(request, plan)
        if not trainer.is_global_zero:
            return
        size, rate = results.get("scale_batch_size"), results.get("lr_find")
        values = {"lr": rate and rate.suggestion(), "batch_size": size and size.suggestion()}
        values |= {name: getattr(size, name, None) for name in ("val_batch_size", "accumulate_grad_batches")}
        for result in results.values():
            print(summary_of(result))
        if plan.advice:
            print(plan.advice)
        for name, found in places.items():
            for holder, key, path in found:
                holder[key] = values[name]
                print(f"  {path}: {values[name]}")
        _write(_for_a_run(config), output)
        print(f"Wrote {output}. Run it with: {method} --config {output}")


def _places(config: dict[str, Any], request: Request, plan: TuningPlan) -> dict[str, Places]:
    """Where each answer will go in the config. Raises, before any step, if one has no place."""
    wanted: dict[str, tuple[str, tuple[str, ...]]] = {}
    if plan.size is not None:
        wanted["batch_size"] = plan.size.batch_arg_name, ("model", "data")
        if plan.size.val_batch_arg_name:
            wanted["val_batch_size"] = plan.size.val_batch_arg_name, ("model", "data")
        if plan.size.effective_batch_size:
            wanted["accumulate_grad_batches"] = "accumulate_grad_batches", ("trainer",)
    if plan.rate is not None:
        attribute = rate_attribute(request, plan.rate.attr_name)
        wanted["lr"] = attribute.name if attribute else "lr", ("model", "data")
    places = {answer: places_of(config, *where) for answer, where in wanted.items()}
    if plan.rate is not None and config.get("optimizer") and ready_made_optimizers(request).optimizers:
        # A one-cycle schedule takes no notice of the optimizer's own rate.
        places["lr"] += places_of(config, "max_lr", ("lr_scheduler",)) or places_of(config, "lr", ("optimizer",))
    for answer, found in places.items():
        if not found:
            raise UsageError(
                f"The config has no `{wanted[answer][0]}` under `model` or `data`, so the tuned value could not be "
                "written to it. Make it an argument of that name in the constructor."
            )
    return places


def _for_a_run(config: dict[str, Any]) -> dict[str, Any]:
    """Without what only `tune` knows, so that a plain LightningCLI takes it too."""
    trainer = {name: value for name, value in config["trainer"].items() if name not in FLAGS}
    rest = {name: value for name, value in config.items() if name not in (*_TUNE_ONLY, *_FROM_FIT)}
    return rest | {"trainer": trainer}


def _write(config: dict[str, Any], output: str) -> None:
    text = yaml.safe_dump(config, sort_keys=False)
    fs, path = fsspec.core.url_to_fs(output)
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    with fs.transaction, fs.open(path, "wb") as stream:  # the file may be the config that was read
        stream.write(text.encode())


@functools.cache
def _with_decoding(parser_class: type) -> type:
    return type(parser_class.__name__, (ParserBase, parser_class), {"__reduce__": _reduce_parser})


def _reduce_parser(parser: Any) -> tuple[Any, ...]:
    """SaveConfigCallback holds the parser, and is pickled to spawn ranks. They read no files."""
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
