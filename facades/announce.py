"""Say what was chosen, why and where it went: in one line, and in the Trainer's loggers."""

from typing import Any

from finders.common.finder import Applied
from finders.common.report import Report, answer_of, figure_of, has_matplotlib, summary_of
from snapshot.interface import generators_kept, hyperparameters_of, is_a, warn
from snapshot.live.request import Request
from snapshot.live.run_state import logger_for


def say(request: Request, result: Report, applied: Applied) -> None:
    trainer = request.trainer
    if trainer.is_global_zero:
        where = f"Written to {', '.join(applied.places)}." if applied.places else ""
        logger_for(trainer).info("%s", " ".join(filter(None, (summary_of(result), where, applied.advice))))
    if applied.warning:
        warn(applied.warning)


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
