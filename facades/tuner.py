"""`Tuner`, as in Lightning 2.x, and `tune`, as in 1.x."""

import weakref
from typing import Any

from facades.tuning import advice_on, is_skipped, run_searches, search_for, searches_for
from finders.batch_size.find import SIZE_DEFAULTS, SizeOptions
from finders.candidates import Candidates
from finders.comparison import CompareOptions, Comparison
from finders.learning_rate.find import RATE_DEFAULTS, RateOptions
from finders.learning_rate.result import LearningRateResult
from finders.num_workers.find import WORKER_DEFAULTS, WorkerOptions
from finders.search import Aims, Options, TimeLimit, in_seconds
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, check_trainer
from snapshot.live.run_state import request_for, tell
from snapshot.live.side_effects import is_trial_or_replay

# By Trainer. On the Trainer itself, results would travel with it to spawned ranks, which a user's own rule may not.
_found = weakref.WeakKeyDictionary[object, dict[str, Any]]()


class Tuner:
    """Lightning's Tuner, with the same arguments and return types.

    >>> import pytorch_lightning as pl, torch
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> class Model(BoringModel):
    ...     lr = 1e-3
    ...     def configure_optimizers(self):
    ...         return torch.optim.SGD(self.parameters(), lr=self.lr)
    >>> model, trainer = Model(), pl.Trainer(max_steps=100, logger=False, enable_progress_bar=False)
    >>> Tuner(trainer).lr_find(model, num_training=20).suggestion() == model.lr
    True

    Attributes:
        results: The latest result of each finder, under "scale_batch_size", "lr_find", "compare" and "num_workers".
    """

    _updates_by_default = True

    def __init__(self, trainer: AnyTrainer) -> None:
        check_trainer(trainer)
        self._trainer = trainer
        self.results: dict[str, Any] = {}

    def scale_batch_size(
        self,
        model: AnyModule,
        train_dataloaders: Loaders | AnyDataModule | None = None,
        val_dataloaders: Loaders | None = None,
        dataloaders: Loaders | AnyDataModule | None = None,
        datamodule: AnyDataModule | None = None,
        method: str | None = "fit",
        mode: str = SIZE_DEFAULTS.mode,
        steps_per_trial: int = SIZE_DEFAULTS.steps_per_trial,
        init_val: int = SIZE_DEFAULTS.init_val,
        max_trials: int = SIZE_DEFAULTS.max_trials,
        batch_arg_name: str = SIZE_DEFAULTS.batch_arg_name,
        margin: float = SIZE_DEFAULTS.margin,
        max_val: int = SIZE_DEFAULTS.max_val,
        **more: Any,
    ) -> int | None:
        """Find a batch size, apply it and return it. It takes all the arguments of `finders.scale_batch_size`."""
        arguments = SizeOptions.among(locals()) | more
        data = train_dataloaders, val_dataloaders, dataloaders, datamodule
        result = self._run(SizeOptions, arguments, model, data, method)
        return None if result is None else result.suggestion()

    def lr_find(
        self,
        model: AnyModule,
        train_dataloaders: Loaders | AnyDataModule | None = None,
        val_dataloaders: Loaders | None = None,
        dataloaders: Loaders | AnyDataModule | None = None,
        datamodule: AnyDataModule | None = None,
        method: str = "fit",
        min_lr: float | None = None,
        max_lr: float | None = None,
        num_training: int = RATE_DEFAULTS.num_training,
        mode: str = RATE_DEFAULTS.mode,
        early_stop_threshold: float | None = RATE_DEFAULTS.early_stop_threshold,
        update_attr: bool | None = None,
        attr_name: str = RATE_DEFAULTS.attr_name,
        **more: Any,
    ) -> LearningRateResult | None:
        """Find a learning rate and, unless `update_attr` is False, apply it. See `finders.lr_find` for the rest."""
        arguments = RateOptions.among(locals()) | more
        data = train_dataloaders, val_dataloaders, dataloaders, datamodule
        arguments["update_attr"] = self._updates_by_default if update_attr is None else update_attr
        return self._run(RateOptions, arguments, model, data, method)

    def find_num_workers(
        self,
        model: AnyModule,
        train_dataloaders: Loaders | AnyDataModule | None = None,
        *,
        datamodule: AnyDataModule | None = None,
        attr_name: str = WORKER_DEFAULTS.attr_name,
        max_workers: int | None = None,
        time_limit: TimeLimit = None,
        **more: Any,
    ) -> int | None:
        """Find the training loader's number of workers, apply it and return it. See `finders.find_num_workers`."""
        arguments = WorkerOptions.among(locals()) | more
        result = self._run(WorkerOptions, arguments, model, (train_dataloaders, None, None, datamodule), "fit")
        return None if result is None else result.suggestion()

    def compare(
        self,
        model: AnyModule,
        candidates: Candidates,
        train_dataloaders: Loaders | AnyDataModule | None = None,
        val_dataloaders: Loaders | None = None,
        *,
        datamodule: AnyDataModule | None = None,
        monitor: str | None = None,
        maximize: bool | None = None,
        budget: float | None = None,
        time_limit: TimeLimit = None,
        **more: Any,
    ) -> Comparison | None:
        """Race some settings against the current ones, and apply the best. See `finders.compare`."""
        arguments = CompareOptions.among(locals()) | more
        return self._run(
            CompareOptions, arguments, model, (train_dataloaders, val_dataloaders, None, datamodule), "fit"
        )

    def _run(self, kind: type[Options], arguments: object, model: AnyModule, data: Any, method: str | None) -> Any:
        search = search_for(kind, arguments, kind.name, method)
        if is_skipped(self._trainer, kind):
            return None
        train, val, others, datamodule = data
        request = request_for(self._trainer, model, train, val, others, datamodule, method)
        self.results |= run_searches(request, [search])
        return self.results[kind.name]


class TrainersOwnTuner(Tuner):
    """`trainer.tuner`, whose `lr_find` applies nothing unless asked, as in Lightning 1.x."""

    _updates_by_default = False

    def __init__(self, trainer: AnyTrainer) -> None:
        super().__init__(trainer)
        self.results = _found.setdefault(trainer, {})


def tune(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    datamodule: AnyDataModule | None = None,
    *,
    dataloaders: Loaders | AnyDataModule | None = None,
    scale_batch_size_kwargs: dict[str, Any] | None = None,
    lr_find_kwargs: dict[str, Any] | None = None,
    method: str = "fit",
    time_limit: TimeLimit = None,
    num_workers_kwargs: dict[str, Any] | None = None,
    budget: float | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    compare_kwargs: dict[str, Any] | None = None,
    attr_name: str | None = None,
    batch_arg_name: str | None = None,
    max_batch_size: int | None = None,
) -> dict[str, Any] | None:
    """Find the batch size and the learning rate, and apply both. If any search fails, nothing is applied.

    With no flag on the Trainer and no kwargs, short trials propose both, and whole runs decide between them and the
    current values. What cannot be changed safely is left as it is. Otherwise, a finder runs if its flag is set or its
    kwargs are given. `Trainer.tune` describes each argument.

    >>> import pytorch_lightning as pl, torch
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> loader = torch.utils.data.DataLoader(torch.zeros(100, 32))
    >>> trainer = pl.Trainer(logger=False, enable_progress_bar=False)
    >>> tune(trainer, BoringModel(), loader, scale_batch_size_kwargs={"max_val": 16})
    {'scale_batch_size': 16}

    Returns:
        For the finders that ran: the size under "scale_batch_size", the LearningRateResult under "lr_find", the
        Comparison under "compare", and the number under "num_workers".
    """
    check_trainer(trainer)
    searches = searches_for(trainer, locals(), method)  # it reads the arguments by their names
    seconds = in_seconds(time_limit)
    aims = Aims(budget, monitor, maximize)
    if is_skipped(trainer):
        return None
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, dataloaders, datamodule, method)
    results = run_searches(request, searches, seconds, aims)
    if not is_trial_or_replay(trainer):
        _found.setdefault(trainer, {}).update(results)
        if advice := advice_on(searches, method):
            tell(trainer, advice)
    numbers = SizeOptions.name, WorkerOptions.name
    return {name: each.suggestion() if name in numbers else each for name, each in results.items()}
