"""Say what was chosen, why and where it went: in one line, and in the Trainer's loggers."""

from typing import Any

from finders.report import Report, figure_of, has_matplotlib, summary_of
from finders.request import Request
from finders.trial.session import logger_for
from snapshot._lightning.names import hyperparameters_of, is_a
from snapshot.errors import warn
from snapshot.kinds.generators import generators_kept


def say(request: Request, result: Report, places: list[str], otherwise: str) -> None:
    trainer = request.job.trainer
    if trainer.is_global_zero:
        where = f"Written to {', '.join(places)}." if places else ""
        logger_for(trainer).info("%s", " ".join(filter(None, (summary_of(result), where, otherwise))))


def record(request: Request, name: str, result: Report, values: dict[str, Any]) -> None:
    """A logger that fails must not cost the user the answer, or the run."""
    trainer = request.job.trainer
    metrics = {f"tuned/{key}": float(value) for key, value in values.items() if value is not None}
    with generators_kept(trainer):
        for logger in trainer.loggers if trainer.is_global_zero else ():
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
    """Lightning has logged them already, as the fit began."""
    if is_a(logger, "MLFlowLogger") or not getattr(request.job.trainer, "enable_autolog_hparams", True):
        return  # MLflow refuses a second value for a parameter
    merged: dict[str, Any] = {}
    for owner in (request.job.model, request.datamodule):
        if getattr(owner, "_log_hyperparams", False):
            merged |= hyperparameters_of(owner)[1] or {}
    merged.pop("_class_path", None)
    if merged:
        logger.log_hyperparams(merged)
