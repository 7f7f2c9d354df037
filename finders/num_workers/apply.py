"""Put a number of workers where the run will use it."""

from finders.common.finder import Applied, Applier
from finders.num_workers.options import WorkerOptions, current_count, workers_attribute
from finders.num_workers.result import NumWorkersResult
from snapshot.interface import LightningDataModule, LightningModule
from snapshot.live.attribute import Attribute
from snapshot.live.loaders import (
    drawing_nothing,
    is_inside_epoch,
    renew_between_epochs,
    renew_validation_loaders,
    uses_its_first_iterator,
)
from snapshot.live.request import Request


class WorkersApplier(Applier[WorkerOptions, NumWorkersResult]):
    def targets(self, request: Request, options: WorkerOptions) -> dict[str, str]:
        return {"num_workers": options.attr_name}

    def write(
        self,
        options: WorkerOptions,
        result: NumWorkersResult,
        model: LightningModule,
        datamodule: LightningDataModule | None,
    ) -> list[str]:
        return Attribute(options.attr_name, model, datamodule).write(result.suggestion())

    def apply(self, request: Request, options: WorkerOptions, result: NumWorkersResult) -> Applied:
        is_new = current_count(request, workers_attribute(request, options)) != result.suggestion()
        places = self.write(options, result, request.model, request.datamodule)
        if is_new and request.has_ready_made_loaders:
            advice = f"The loaders that were passed are unchanged: build them with num_workers={result.suggestion()}."
            return Applied(request, places, advice)
        if not is_new or request.moment.method != "fit":
            return Applied(request, places)
        has_drawn = uses_its_first_iterator(request.trainer, request.moment)
        with drawing_nothing(request.trainer):
            renew_between_epochs(request.trainer, request.moment)
            renew_validation_loaders(request.trainer)
        warning = (
            "The train loader had drawn its seeds already, so this run shuffles differently from one that is given "
            f"num_workers={result.suggestion()} by hand. For that very run, tune before `fit`."
        )
        advice = "It holds from the next epoch." if is_inside_epoch(request.moment) else ""
        return Applied(request, [*places, "the loaders"], advice, warning if has_drawn else "")
