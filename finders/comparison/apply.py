"""Put the settings that won where the run will use them."""

from typing import Any

from finders.common.finder import Applied, Applier
from finders.common.report import portable
from finders.comparison.options import CompareOptions
from finders.comparison.result import Comparison, drift_in
from snapshot.interface import LightningDataModule, LightningModule
from snapshot.live.aside import make_optimizers
from snapshot.live.attribute import Attribute
from snapshot.live.loaders import drawing_nothing, renew_between_epochs, renew_validation_loaders, update_progress_bar
from snapshot.live.optimizers import rebuild_optimizers
from snapshot.live.request import Request


class SettingsApplier(Applier[CompareOptions, Comparison]):
    is_in_checkpoints = True

    def targets(self, request: Request, options: CompareOptions) -> dict[str, str]:
        return {name: name for name in options.names}

    def write(
        self,
        options: CompareOptions,
        result: Comparison,
        model: LightningModule,
        datamodule: LightningDataModule | None,
    ) -> list[str]:
        places = []
        for name, value in result.changes.items():
            places += Attribute(name, model, datamodule).write(_as_given(options, name, value))
        return places

    def apply(self, request: Request, options: CompareOptions, result: Comparison) -> Applied:
        trainer, moment, drift = request.trainer, request.moment, drift_in(result)
        places = self.write(options, result, request.model, request.datamodule)
        if not places or moment.is_ahead("configure_optimizers"):
            return Applied(request, places)
        with drawing_nothing(trainer):
            renew_between_epochs(trainer, moment)
            renew_validation_loaders(trainer)
            if drift is None:
                make_optimizers(trainer)
            else:
                rebuild_optimizers(trainer, drift)
        update_progress_bar(trainer)
        return Applied(request, [*places, "the optimizers and the loaders"])


def _as_given(options: CompareOptions, name: str, value: Any) -> Any:
    """Return the value as the user gave it. A stored result has a list for a tuple, and text for a class."""
    given = (each[name] for each in options.candidates if name in each)
    return next((each for each in given if portable(each) == portable(value)), value)
