"""Freeze, unfreeze, and tune again whenever the set of trainable parameters changes."""

from typing import Any

import pytorch_lightning
from torch.nn.modules.batchnorm import _BatchNorm

from facades.agenda import Record, Searching, is_resuming
from facades.apply import watch_first_loaders
from facades.doors import options_from
from facades.freezing import Freezing, modules_to_freeze, parameters_compared_by_identity, parse_strategy
from facades.schedules import follow_new_groups
from finders.batch.options import SizeOptions
from finders.lr.options import RateOptions
from finders.trial.marker import is_echo
from snapshot import UsageError
from snapshot._lightning import live, strategies
from snapshot._lightning.moments import moment_of
from snapshot._lightning.names import is_a, module_for
from snapshot.job import check_namespace


class FinetuningBase(Searching):
    """Finetune by a strategy, and search for the batch size and then the rate each time more of the model trains.

    Args:
        strategy: "no_freeze", "freeze", ("freeze_unfreeze", epoch), ("unfreeze_milestones", ((first, second),
            layers)), or a Lightning BaseFinetuning callback to wrap.
        modules: What to freeze: modules, or their names. By default `modules_to_freeze()`, or else `backbone`.
        train_bn: Keep BatchNorm layers training while the rest is frozen.
        lr_find: Whether to tune the rate, or the arguments of that search.
        scale_batch_size: Whether to tune the batch size, or the arguments of that search.
    """

    _turn = 1

    def __init__(
        self,
        strategy: Any,
        *,
        modules: Any = None,
        train_bn: bool = True,
        lr_find: bool | dict[str, Any] = True,
        scale_batch_size: bool | dict[str, Any] = False,
    ) -> None:
        self.strategy, self._modules, self._train_bn = strategy, modules, train_bn
        self._wrapped = strategy if is_a(strategy, "BaseFinetuning") else None
        if self._wrapped is not None and modules is not None:
            raise UsageError(f"{type(strategy).__name__} chooses its own modules. Leave out `modules=`.")
        self._freezing = Freezing(False) if self._wrapped is not None else parse_strategy(strategy)
        self._updates_rate = True
        if isinstance(lr_find, dict):
            lr_find = {"num_training" if key == "num_training_steps" else key: each for key, each in lr_find.items()}
            self._updates_rate = lr_find.pop("update_attr", True)
        self._rate_options = _options(RateOptions, lr_find, "lr_find")
        self._sizing = _options(SizeOptions, scale_batch_size, "scale_batch_size")
        self._rates, self._sizes = Record(), Record()
        self._thawed, self._epoch = 0, -1
        self._layout: dict[str, Any] = {}  # the trainable parameters and the optimizers' groups, by name
        self._watched: list[tuple[Any, bool]] = []
        self._is_size_due = self._is_rate_due = False

    @property
    def results(self) -> dict[int, dict[str, Any]]:
        """By epoch, the results of the searches made in it, under "scale_batch_size" and "lr_find"."""
        found: dict[int, dict[str, Any]] = {}
        for name, record in self._records_to_share().items():
            for epoch, result in record.results.items():
                found.setdefault(epoch, {})[name] = result
        return dict(sorted(found.items()))

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        super().setup(trainer, pl_module, stage)
        check_namespace(trainer, self._wrapped)
        self._forward("setup", trainer, pl_module, stage)
        if stage != "fit":
            return
        strategies.require_strategy(
            trainer, "Finetuning", ("single", "ddp"), "Freeze in `configure_model`, and use LearningRateFinder."
        )
        if self._freezing.freezes:
            _base(trainer).freeze(modules_to_freeze(pl_module, self._modules), train_bn=self._train_bn)
        self._thawed, self._epoch, self._layout = 0, -1, {}
        watch_first_loaders(trainer, pl_module)
        for when in ("fetch", "step"):
            live.before_every(trainer, when, _look_for_changes)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        from_checkpoint = dict(self._layout)
        self._forward("on_fit_start", trainer, pl_module)
        if from_checkpoint:
            _rebuild(trainer, from_checkpoint)
        self._note_layout(trainer)
        if not from_checkpoint and not is_echo(trainer):
            self._is_size_due = self._is_rate_due = True
            self._find_size_if_due(trainer)
            if not is_resuming(trainer):  # or it waits for the checkpoint's optimizers
                self._find_rate_if_due(trainer)
            self._note_layout(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._epoch = trainer.current_epoch
        self._forward("on_train_epoch_start", trainer, pl_module)
        for thaw in self._freezing.thaws[self._thawed :]:
            if thaw.epoch <= trainer.current_epoch:
                self._thawed += 1
                base = _base(trainer)
                layers = base.flatten_modules(modules_to_freeze(pl_module, self._modules))[thaw.start : thaw.end]
                with parameters_compared_by_identity(base):
                    base.unfreeze_and_add_param_group(layers, trainer.optimizers[0])
        follow_new_groups(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "thawed": self._thawed,
            "epoch": self._epoch,
            "layout": self._layout,
            "wrapped": {} if self._wrapped is None else self._wrapped.state_dict(),
            **{name: record.state_dict() for name, record in self._records().items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._thawed, self._epoch, self._layout = (state_dict[key] for key in ("thawed", "epoch", "layout"))
        for name, record in self._records().items():
            record.load_state_dict(state_dict.get(name, {}))
        if self._wrapped is not None and state_dict["wrapped"]:
            self._wrapped.load_state_dict(state_dict["wrapped"])

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._forward("on_load_checkpoint", trainer, pl_module, checkpoint)

    def _prepare_epoch(self, trainer: Any) -> None:
        if self._epoch != trainer.current_epoch:  # after some checkpoints, Lightning leaves this hook out
            self.on_train_epoch_start(trainer, trainer.lightning_module)
        before = self._layout
        self._note_layout(trainer)
        if self._layout["groups"] != before.get("groups"):
            follow_new_groups(trainer)
        if self._layout["trainable"] != before.get("trainable"):
            strategies.rewrap(trainer)
            self._is_size_due = self._is_rate_due = True

    def _find_size_if_due(self, trainer: Any) -> None:
        if not self._is_size_due or self._sizing is None:
            return
        is_half_done = live.is_inside_epoch(moment_of(trainer))
        if is_half_done and (self._sizing.effective_batch_size or not live.can_rebatch(trainer)):
            return  # it stays due, for the start of the next epoch
        self._is_size_due = False
        self._search_size(trainer, trainer.lightning_module, self._sizes)

    def _find_rate_if_due(self, trainer: Any) -> None:
        is_due, self._is_rate_due = self._is_rate_due, False
        if is_due and self._rate_options is not None:
            model = trainer.lightning_module
            self._search_rate(trainer, model, self._rates, self._rate_options, update=self._updates_rate)

    def _note_layout(self, trainer: Any) -> None:
        model = trainer.lightning_module
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        norms = ((name, module) for name, module in model.named_modules() if isinstance(module, _BatchNorm))
        self._watched = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        self._layout = {
            "trainable": [names[id(parameter)] for parameter, is_trainable in self._watched if is_trainable],
            "tracking": {name: module.track_running_stats for name, module in norms},
            "groups": [
                [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
                for optimizer in trainer.optimizers
            ],
        }

    def _forward(self, hook: str, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._wrapped is not None:
            vars(self._wrapped).update({name: vars(self)[name] for name in ("log", "log_dict") if name in vars(self)})
            with parameters_compared_by_identity(_base(trainer)):
                getattr(self._wrapped, hook)(trainer, *args, **kwargs)

    def _size_options(self) -> SizeOptions:
        return self._sizing or SizeOptions()

    def _records(self) -> dict[str, Record]:
        return self._records_to_share() if self._updates_rate else {"scale_batch_size": self._sizes}

    def _records_to_share(self) -> dict[str, Record]:
        return {"scale_batch_size": self._sizes, "lr_find": self._rates}


def _forwarder(hook: str) -> Any:
    def forward(self: FinetuningBase, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if hook in vars(Searching):
            getattr(Searching, hook)(self, trainer, *args, **kwargs)
        self._forward(hook, trainer, *args, **kwargs)

    return forward


for _hook in vars(pytorch_lightning.Callback):
    if (_hook.startswith("on_") or _hook == "teardown") and _hook not in vars(FinetuningBase):
        setattr(FinetuningBase, _hook, _forwarder(_hook))


def _look_for_changes(trainer: Any) -> None:
    """A wrapped callback, or any other code, may unfreeze in mid-epoch."""
    for callback in () if is_echo(trainer) else trainer.callbacks:
        if isinstance(callback, FinetuningBase) and any(each.requires_grad != was for each, was in callback._watched):
            callback._prepare_epoch(trainer)
            callback._find_size_if_due(trainer)
            callback._find_rate_if_due(trainer)


def _rebuild(trainer: Any, layout: dict[str, Any]) -> None:
    """`setup` has frozen the model again. Thaw it as it was, so that the checkpoint's optimizer state fits."""
    model = trainer.lightning_module
    parameters, trainable = dict(model.named_parameters()), set(layout["trainable"])
    for name, parameter in parameters.items():
        parameter.requires_grad = name in trainable
    for name, is_tracking in layout["tracking"].items():
        model.get_submodule(name).track_running_stats = is_tracking
    for optimizer, groups in zip(trainer.optimizers, layout["groups"], strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [parameters[name] for name in names]})
    follow_new_groups(trainer)
    strategies.rewrap(trainer)


def _options(cls: Any, given: Any, name: str) -> Any:
    return None if given is False or given is None else options_from(cls, {} if given is True else given, name)


def _base(trainer: Any) -> Any:
    return module_for(trainer, "callbacks").BaseFinetuning
