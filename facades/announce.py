"""Say what was chosen, why and where it went: in a small table, and in the Trainer's loggers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from finders.records import shown
from finders.results import (
    Report,
    aligned,
    answer_of,
    before_of,
    deciding_runs_of,
    figure_of,
    has_matplotlib,
    portable,
    summary_of,
)
from snapshot.interface import Trainer, generators_kept, hyperparameters_of, is_a, warn
from snapshot.live.apply import Applied
from snapshot.live.request import Request
from snapshot.live.run_state import logger_for

_TITLES = {
    "lr": "learning rate",
    "batch_size": "batch size",
    "val_batch_size": "validation batch size",
    "accumulate_grad_batches": "accumulation",
}


class Outcome(NamedTuple):
    result: Report
    applied: Applied
    is_applied: bool


def say(trainer: Trainer, outcomes: Sequence[Outcome]) -> None:
    """Give the settings as a table, then the scores of the runs that decided, and then the reasons."""
    settings = [("setting", "yours", "new", "written to"), *(row for each in outcomes for row in _rows_of(each))]
    tables = [settings, *filter(None, (deciding_runs_of(each.result) for each in outcomes))]
    reasons = [" ".join(filter(None, (summary_of(each.result), each.applied.advice))) for each in outcomes]
    if trainer.is_global_zero:
        logger_for(trainer).info("%s", "\n\n".join([*map(aligned, tables), "\n".join(reasons)]))
    for warning in filter(None, (each.applied.warning for each in outcomes)):
        warn(warning)


def _rows_of(outcome: Outcome) -> list[tuple[str, ...]]:
    before, answer = before_of(outcome.result), answer_of(outcome.result)
    changed = [name for name, value in answer.items() if portable(value) != portable(before.get(name))]
    changed = [name for name in changed if name != "batch_size" or answer[name]]  # 0 is a size that cannot be told
    places: dict[str, list[str]] = {name: [] for name in changed}
    for place in outcome.applied.places if changed else ():
        places[next((name for name in changed if place.endswith(f".{name}")), changed[0])].append(place)
    rows: list[tuple[str, ...]] = []
    for name in (name for name in answer if name in changed or before.get(name) is not None):
        own = "-" if before.get(name) is None else shown(before[name])
        new = (shown(answer[name]), ", ".join(places[name]) or "nowhere") if name in changed else ("unchanged", "")
        rows.append((_TITLES.get(name, name), own, *new))
    return rows


def log_answer(request: Request, result: Report) -> None:
    """Send an answer and its plot to the loggers. One that fails must not cost the user the answer, or the run."""
    trainer = request.trainer
    if not trainer.is_global_zero:
        return
    values = answer_of(result)
    name = next(iter(values))
    metrics = {f"tuned/{key}": float(value) for key, value in values.items() if isinstance(value, int | float)}
    with generators_kept():
        for logger in trainer.loggers:
            try:
                logger.log_metrics(metrics, step=trainer.global_step)
                if has_matplotlib():
                    _log_figure(logger, f"tuned/{name}", result, trainer.global_step)
                if not request.moment.is_ahead("on_fit_start") and request.method == "fit":
                    _log_hyperparameters(request, logger)
                if not is_a(logger, "TensorBoardLogger"):  # which would write its hparams file, once and for all
                    logger.save()
            except Exception as error:
                warn(f"{type(logger).__name__} could not log the tuned {name}: {type(error).__name__}: {error}")


def _log_figure(logger: Any, tag: str, result: Report, step: int) -> None:
    if is_a(logger, "MLFlowLogger"):
        logger.experiment.log_figure(logger.run_id, figure_of(result), f"{tag}-{step}.png")
    elif is_a(logger, "CometLogger"):
        logger.experiment.log_figure(tag, figure_of(result), step=step)
    elif hasattr(type(logger), "log_image"):
        logger.log_image(tag, [figure_of(result)])
    elif hasattr(experiment := getattr(logger, "experiment", None), "add_figure"):
        experiment.add_figure(tag, figure_of(result), step)  # type: ignore[union-attr]


def _log_hyperparameters(request: Request, logger: Any) -> None:
    """Log the hyperparameters again: those that Lightning logged as the fit began are out of date."""
    if is_a(logger, "MLFlowLogger") or not getattr(request.trainer, "enable_autolog_hparams", True):
        return  # MLflow refuses a second value for a parameter
    merged: dict[str, Any] = {}
    for owner in (request.model, request.datamodule):
        if getattr(owner, "_log_hyperparams", False):
            merged |= hyperparameters_of(owner)[1] or {}
    merged.pop("_class_path", None)
    if merged:
        logger.log_hyperparams(merged)
