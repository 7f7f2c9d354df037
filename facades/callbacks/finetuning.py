"""`Finetuning`: freeze, unfreeze, and tune again whenever the set of trainable parameters changes."""

from collections.abc import Callable
from typing import Any, TypeVar

import pytorch_lightning

from facades.callbacks.searching import Finder, Record, Searching, search_where_due
from facades.signatures import arguments_checked, shown_as
from facades.tuning import Search
from finders.batch_size.find import SIZE_DEFAULTS, SizeOptions
from finders.learning_rate.find import RATE_DEFAULTS, RateOptions
from finders.search import OwnOptions
from snapshot import UsageError
from snapshot.interface import AnyModule, AnyTrainer, Trainer, before_every, check_namespace, is_a, require_strategy
from snapshot.live.freezing import (
    Freezing,
    finetuning_mended,
    follow_layout,
    freeze_backbone,
    layout_of,
    modules_to_freeze,
    parse_strategy,
    thaw_as_in,
    unfreeze,
)
from snapshot.live.rates import follow_new_groups
from snapshot.live.run_state import is_resuming
from snapshot.live.side_effects import is_trial_or_replay


class Unfreezing(Searching):
    """Follows a strategy or a wrapped BaseFinetuning. Both searches fall due when what trains has changed."""

    _turn = 1
    _rate_options: RateOptions | None  # None: that search is switched off
    _sizing: SizeOptions | None

    def __init__(self, strategy: Any, modules: Any, train_bn: bool) -> None:
        self.strategy, self._modules, self._train_bn = strategy, modules, train_bn
        self._wrapped = strategy if is_a(strategy, "BaseFinetuning") else None
        if self._wrapped is not None and modules is not None:
            raise UsageError(f"{type(strategy).__name__} chooses its own modules. Leave out `modules=`.")
        self._freezing = Freezing(False) if self._wrapped is not None else parse_strategy(strategy)
        self._rates, self._sizes = Record(), Record()
        self._thawed, self._epoch = 0, -1
        self._layout: dict[str, Any] = {}
        self._watched: list[tuple[Any, bool]] = []
        self._is_size_due = self._is_rate_due = False

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        super().setup(trainer, pl_module, stage)
        check_namespace(trainer, self._wrapped)
        self._forward("setup", trainer, pl_module, stage)
        if stage != "fit":
            return
        require_strategy(
            trainer, "Finetuning", ("single", "ddp"), "Freeze in `configure_model`, and use LearningRateFinder."
        )
        if self._freezing.freezes:
            freeze_backbone(trainer, self._modules, self._train_bn)
        self._thawed, self._epoch, self._layout = 0, -1, {}
        for when in ("fetch", "step"):
            before_every(trainer, when, _look_for_changes)

    def on_fit_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        from_checkpoint = dict(self._layout)
        self._forward("on_fit_start", trainer, pl_module)
        if from_checkpoint:
            thaw_as_in(trainer, from_checkpoint)
        self._note_layout(trainer)
        if not from_checkpoint and not is_trial_or_replay(trainer):
            self._is_size_due = self._is_rate_due = True
            self._search_if_due(SizeOptions, trainer)
            if not is_resuming(trainer):  # or it waits for the checkpoint's optimizers
                self._search_if_due(RateOptions, trainer)
            self._note_layout(trainer)

    def on_train_epoch_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        self._epoch = trainer.current_epoch
        self._forward("on_train_epoch_start", trainer, pl_module)
        for thaw in self._freezing.thaws[self._thawed :]:
            if thaw.epoch <= trainer.current_epoch:
                self._thawed += 1
                unfreeze(trainer, modules_to_freeze(pl_module, self._modules), thaw)
        follow_new_groups(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "thawed": self._thawed,
            "epoch": self._epoch,
            "layout": self._layout,
            "wrapped": {} if self._wrapped is None else self._wrapped.state_dict(),
            **{finder.name: record.state_dict() for finder, record in self._applied().items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._thawed, self._epoch, self._layout = (state_dict[key] for key in ("thawed", "epoch", "layout"))
        for finder, record in self._applied().items():
            record.load_state_dict(state_dict.get(finder.name, {}), finder)
        if self._wrapped is not None and state_dict["wrapped"]:
            self._wrapped.load_state_dict(state_dict["wrapped"])

    def on_load_checkpoint(self, trainer: AnyTrainer, pl_module: AnyModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._forward("on_load_checkpoint", trainer, pl_module, checkpoint)

    def _prepare_epoch(self, trainer: Trainer) -> None:
        if self._epoch != trainer.current_epoch:  # after some checkpoints, Lightning leaves this hook out
            self.on_train_epoch_start(trainer, trainer.lightning_module)
        before = self._layout
        self._note_layout(trainer)
        follow_layout(trainer, before, self._layout)
        if self._layout["trainable"] != before.get("trainable"):
            self._is_size_due = self._is_rate_due = True

    def _search_if_due(self, finder: Finder, trainer: Trainer) -> None:
        """Run a search that is due. It stays due after SIGTERM, and a size does while it cannot be applied."""
        model = trainer.lightning_module
        if finder is RateOptions:
            if self._is_rate_due and self._rate_options is not None:
                self._search(finder, trainer, model)
            self._is_rate_due = False
        elif self._is_size_due and self._sizing is not None and not self._sizing.must_wait(trainer):
            self._search(finder, trainer, model)
            self._is_size_due = False

    def _note_layout(self, trainer: Trainer) -> None:
        self._watched = [(parameter, parameter.requires_grad) for parameter in trainer.lightning_module.parameters()]
        self._layout = layout_of(trainer)

    def _forward(self, hook: str, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._wrapped is not None:
            vars(self._wrapped).update({name: vars(self)[name] for name in ("log", "log_dict") if name in vars(self)})
            with finetuning_mended(trainer, train_bn=self._train_bn):
                getattr(self._wrapped, hook)(trainer, *args, **kwargs)

    def _records(self) -> dict[Finder, Record]:
        return {SizeOptions: self._sizes, RateOptions: self._rates}


def _look_for_changes(trainer: Trainer) -> None:
    """Search again if what trains has changed: a wrapped callback, or any other code, may unfreeze in mid-epoch."""
    if is_trial_or_replay(trainer):
        return
    for callback in trainer.callbacks:
        if isinstance(callback, Unfreezing) and any(each.requires_grad != was for each, was in callback._watched):
            search_where_due(trainer, [callback])


Class = TypeVar("Class", bound=type)


class FinetuningBase(Unfreezing):
    """Finetune by a strategy, and search for the batch size and then the rate each time more of the model trains.

    Args:
        strategy: "no_freeze", "freeze", ("freeze_unfreeze", epoch), ("unfreeze_milestones", ((first, second),
            layers)), or a Lightning BaseFinetuning callback to wrap.
        modules: What to freeze: modules, or their names. By default `modules_to_freeze()`, or else `backbone`.
        train_bn: Keep BatchNorm layers training while the rest is frozen.
        lr_find: Whether to tune the rate, or the arguments of that search.
        scale_batch_size: Whether to tune the batch size, or the arguments of that search.
    """

    @arguments_checked
    def __init__(
        self,
        strategy: Any,
        *,
        modules: Any = None,
        train_bn: bool = True,
        lr_find: bool | dict[str, Any] = True,
        scale_batch_size: bool | dict[str, Any] = False,
    ) -> None:
        super().__init__(strategy, modules, train_bn)
        self._updates_rate = True
        if isinstance(lr_find, dict):
            lr_find = {"num_training" if key == "num_training_steps" else key: each for key, each in lr_find.items()}
            self._updates_rate = lr_find.pop("update_attr", True)
        self._rate_options = _options(RateOptions, lr_find, "lr_find")
        self._sizing = _options(SizeOptions, scale_batch_size, "scale_batch_size")

    @property
    def results(self) -> dict[int, dict[str, Any]]:
        """By epoch, the results of the searches made in it, under "scale_batch_size" and "lr_find"."""
        found: dict[int, dict[str, Any]] = {}
        for finder, record in self._records().items():
            for epoch, result in record.results.items():
                found.setdefault(epoch, {})[finder.name] = result
        return dict(sorted(found.items()))

    @property
    def _applied_finders(self) -> list[str]:
        return [each.name for each in (self._sizing, self._rate_options if self._updates_rate else None) if each]

    def _search_of(self, finder: Finder) -> Search:
        if finder is RateOptions:
            return Search(self._rate_options or RATE_DEFAULTS, self._updates_rate)
        return Search(self._sizing or SIZE_DEFAULTS)


def wrapping(base_finetuning: type) -> Callable[[Class], Class]:
    """Declare the class that `strategy` may have in one of Lightning's namespaces. A YAML parser builds only those."""

    def declare(cls: Any) -> Any:
        def __init__(self: FinetuningBase, *args: Any, **kwargs: Any) -> None:
            FinetuningBase.__init__(self, *args, **kwargs)

        cls.__init__ = shown_as(FinetuningBase.__init__, __init__, {"strategy": base_finetuning | str | list | tuple})
        return cls

    return declare


def _forwarder(hook: str) -> Any:
    def forward(self: FinetuningBase, trainer: AnyTrainer, *args: Any, **kwargs: Any) -> None:
        self._forward(hook, trainer, *args, **kwargs)

    return forward


for _hook in vars(pytorch_lightning.Callback):
    if (_hook.startswith("on_") or _hook == "teardown") and _hook not in vars(Unfreezing):
        setattr(FinetuningBase, _hook, _forwarder(_hook))


def _options(cls: type[OwnOptions], given: object, name: str) -> OwnOptions | None:
    if given is False or given is None:
        return None
    return cls.of({} if given is True else given, name)
