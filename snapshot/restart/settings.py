"""The script's settings whose edits need more than a new value: the Trainer's, the rates and the sizes.

A snapshot has them as plain values, beside the digests of the `Baseline`.
"""

import math
from typing import Any

import attrs
import torch
from torch.optim.lr_scheduler import LambdaLR

from snapshot.interface import Trainer, batch_size_of, length_of, stored_callbacks
from snapshot.live.attribute import Attribute, numbers_held
from snapshot.live.rates import USUAL_NAMES, factors_of, nominal_rates, schedulers_of
from snapshot.live.run_state import loaders_of, settings_of
from snapshot.objects.withheld import digest_of
from snapshot.restart.baseline import Baseline, callbacks_by_key
from snapshot.restart.split import Split
from snapshot.trainer.capture import parameters_of

Values = dict[str, Any]
_RATE_AND_SIZE = (*USUAL_NAMES, "batch_size")


@attrs.define
class ScriptSettings:
    attributes: Values  # that a search may replace, by the paths that `Attribute` takes
    trainer: Values
    callbacks: dict[str, Values]  # by key: its `name` in a snapshot, its `state_key`, and its numeric `arguments`
    # What the fit has built, before a checkpoint or a snapshot is written over it.
    rates: Values = attrs.Factory(dict)
    configured: Values = attrs.Factory(dict)  # the rates as `configure_optimizers` gave them, before any search
    sizes: Values = attrs.Factory(dict)
    built: Values = attrs.Factory(dict)  # what a run cannot change to
    lengths: Values = attrs.Factory(dict)  # of the data
    factors: Values = attrs.Factory(dict)  # of each LambdaLR at some steps, which show whether its function is new
    origin: Values = attrs.Factory(dict)  # the seed and the first weights, of a script that is seeded
    edited: list[str] = attrs.Factory(list)  # the attributes whose edits replace the answers of a search
    numbers: Values = attrs.Factory(dict)  # all that a callback's search may replace, by the digests of their paths
    split: Values = attrs.Factory(dict)  # which shows another fold
    postponed: Values = attrs.Factory(dict)  # by field: the old values, for as long as an edit has to wait

    @classmethod
    def of(cls, trainer: Trainer, untuned: Values, baseline: Baseline) -> "ScriptSettings":
        """Read the settings as the fit sets up. `untuned` has the values that a search has replaced since."""
        settings = {name: _plain(value) for name, value in settings_of(trainer).items()}
        names = {id(callback): name for name, callback in stored_callbacks(trainer).items()}
        callbacks = {
            key: {"name": names[id(each)], "state_key": str(each.state_key), "arguments": _numeric_arguments(each)}
            for key, each in callbacks_by_key(trainer).items()
        }
        usual = {name: Attribute(name, trainer.lightning_module, trainer.datamodule).read() for name in _RATE_AND_SIZE}
        own = {name: value for name, value in usual.items() if value is not None} | untuned
        attributes = {name: _plain(value) for name, value in own.items()}
        held = numbers_held(trainer.lightning_module, trainer.datamodule)
        numbers = {baseline.key_of(name): _plain(value) for name, value in held.items()}
        return cls(attributes, settings | {"precision": trainer.precision}, callbacks, numbers=numbers)

    def notes(self) -> Values:
        """What the next start compares its own with. It is to see a postponed edit again."""
        return attrs.asdict(self, filter=attrs.filters.exclude("postponed")) | self.postponed

    @property
    def names_of_callbacks(self) -> dict[str, str]:
        return {key: each["name"] for key, each in self.callbacks.items()}

    def read_model(self, trainer: Trainer, *, is_seeded: bool) -> None:
        """A later fit of the same model keeps what its first has read, as the run has changed the model since."""
        weights = list(trainer.lightning_module.parameters())
        self.built.setdefault("the number of frozen parameters", sum(not each.requires_grad for each in weights))
        if is_seeded and not self.origin:
            dense = [each for each in weights if type(each) is torch.nn.Parameter and not each.is_meta]
            sample = [
                each.detach().flatten()[:8].tolist() for each in dense[:: len(dense) // 16 + 1] if not each.is_sparse
            ]
            self.origin |= {"the seed": torch.initial_seed(), "the first weights": digest_of(repr(sample), "")}

    def read_optimizers(self, trainer: Trainer, *, has_checkpoint: bool) -> None:
        for number, optimizer in enumerate(trainer.optimizers):
            name = f"optimizer {number}" if trainer.optimizers[1:] else "the optimizer"
            self.built.setdefault(f"the class of {name}", type(optimizer).__name__)
            schedule = [type(each).__name__ for each in schedulers_of(trainer, optimizer)]
            self.built.setdefault(f"the schedule of {name}", schedule)
            if not has_checkpoint:  # from which finetuning callbacks have added groups by now
                groups = [len(each["params"]) for each in optimizer.param_groups]
                self.built.setdefault(f"the parameters in each group of {name}", groups)
        self.rates = rates_of(trainer)
        self.built.setdefault("the number of optimizers", len(trainer.optimizers))

    def read_loaders(self, trainer: Trainer, baseline: Baseline) -> None:
        self.split = split_of(trainer, baseline).notes()
        for stage in ("train", "val"):
            if stage not in self.sizes and (loaders := loaders_of(trainer, stage)) is not None:
                self.lengths[stage] = [_plain(length_of(getattr(each, "dataset", each))) for each in loaders]
                self.sizes[stage] = batch_size_of(loaders)
        for number, config in enumerate(trainer.lr_scheduler_configs):
            if isinstance(config.scheduler, LambdaLR) and loaders_of(trainer, "train") is not None:
                end = trainer.estimated_stepping_batches if config.interval == "step" else trainer.max_epochs or 0
                steps = (2**power for power in range(40) if 2**power < end < math.inf)
                self.factors.setdefault(str(number), factors_of(config.scheduler, steps))


def rates_of(trainer: Trainer) -> Values:
    """By the numbers of the optimizer and of the group."""
    rates = [nominal_rates(trainer, each) for each in trainer.optimizers]
    return {f"{number} {index}": _plain(rate) for number, own in enumerate(rates) for index, rate in enumerate(own)}


def split_of(trainer: Trainer, baseline: Baseline) -> Split:
    """That of the first loaders. A run that reloads its data may move samples between them itself, and so has none."""
    is_fixed = not getattr(trainer, "reload_dataloaders_every_n_epochs", 0)
    train, val = (next(iter((is_fixed and loaders_of(trainer, stage)) or ()), None) for stage in ("train", "val"))
    return Split.of(train, val, baseline.salt)


def _plain(value: Any) -> Any:
    """A setting as JSON takes it, the same in every process."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or type(value) in (bool, int, str):
        return value
    return f"a {type(value).__name__}" if " at 0x" in str(value) else str(value)


def _numeric_arguments(callback: object) -> Values:
    names, left_out = parameters_of(callback), getattr(callback, "_process_local", ())
    own = {name.lstrip("_"): value for name, value in vars(callback).items() if name not in left_out}
    return {
        name: _plain(value) for name, value in own.items() if name in names and isinstance(value, int | float | None)
    }
