"""What a start of a script asks of its fit, as plain values: the Trainer's settings, the rates and the sizes.

An edit of these needs more than a new value in an attribute, so they are kept beside the baseline's digests.
"""

import collections
import math
from typing import Any

import attrs
import torch
from torch.optim.lr_scheduler import LambdaLR

from snapshot.interface import Trainer, batch_size_of, is_a, length_of, stored_callbacks
from snapshot.live.attribute import Attribute
from snapshot.live.rates import USUAL_NAMES, factors_of, nominal_rates, schedulers_of
from snapshot.live.run_state import loaders_of, settings_of
from snapshot.objects.withheld import digest_of
from snapshot.trainer.capture import parameters_of

Values = dict[str, Any]
RATE_AND_SIZE = (*USUAL_NAMES, "batch_size")


@attrs.define
class Declared:
    attributes: Values  # that a search may replace, by the paths that `Attribute` takes
    trainer: Values
    callbacks: dict[str, Values]  # by key: its `name` in a snapshot, its `state_key`, and its numeric `arguments`
    # What the fit has built, before a checkpoint or a snapshot is written over it.
    rates: Values = attrs.Factory(dict)
    sizes: Values = attrs.Factory(dict)
    built: Values = attrs.Factory(dict)  # what a run cannot change to
    lengths: Values = attrs.Factory(dict)  # of the data
    factors: Values = attrs.Factory(dict)  # of each LambdaLR at some steps, which show whether its function is new
    origin: Values = attrs.Factory(dict)  # the seed and the first weights, of a script that is seeded
    edited: Values = attrs.Factory(dict)  # the attributes whose edits replace the answers of a search

    @classmethod
    def of(cls, trainer: Trainer, untuned: Values) -> "Declared":
        """Read the settings as the fit sets up. `untuned` has the values that a search has replaced since."""
        settings = {name: plain(value) for name, value in settings_of(trainer).items()}
        names = {id(callback): name for name, callback in stored_callbacks(trainer).items()}
        callbacks = {
            key: {"name": names[id(each)], "state_key": str(each.state_key), "arguments": _numeric_arguments(each)}
            for key, each in callbacks_by_key(trainer).items()
        }
        usual = {name: Attribute(name, trainer.lightning_module, trainer.datamodule).read() for name in RATE_AND_SIZE}
        attributes = {name: plain(value) for name, value in usual.items() if value is not None} | untuned
        return cls(attributes, settings | {"precision": trainer.precision}, callbacks)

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
            for index, rate in enumerate(nominal_rates(trainer, optimizer)):
                self.rates[f"{number} {index}"] = plain(rate)
        self.built.setdefault("the number of optimizers", len(trainer.optimizers))

    def read_loaders(self, trainer: Trainer) -> None:
        for stage in ("train", "val"):
            if stage not in self.sizes and (loaders := loaders_of(trainer, stage)) is not None:
                self.lengths[stage] = [plain(length_of(getattr(each, "dataset", each))) for each in loaders]
                self.sizes[stage] = batch_size_of(loaders)
        for number, config in enumerate(trainer.lr_scheduler_configs):
            if isinstance(config.scheduler, LambdaLR) and loaders_of(trainer, "train") is not None:
                end = trainer.estimated_stepping_batches if config.interval == "step" else trainer.max_epochs or 0
                steps = (2**power for power in range(40) if 2**power < end < math.inf)
                self.factors.setdefault(str(number), factors_of(config.scheduler, steps))


def callbacks_by_key(trainer: Trainer) -> dict[str, Any]:
    """The callbacks by `state_key`, numbered where they share one. Those that only display are left out."""
    counts, found = collections.Counter[str](), {}
    for callback in stored_callbacks(trainer).values():
        if not is_a(callback, "ModelSummary"):
            key = str(callback.state_key).partition(", 'epochs': ")[0]  # a finder's are an argument like any other
            key += "}" * (key.count("{") - key.count("}"))
            counts[key] += 1
            found[key if counts[key] == 1 else f"{key} {counts[key]}"] = callback
    return found


def plain(value: Any) -> Any:
    """A setting as JSON takes it, the same in every process."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if value is None or type(value) in (bool, int, str):
        return value
    return f"a {type(value).__name__}" if " at 0x" in str(value) else str(value)


def _numeric_arguments(callback: object) -> Values:
    names, left_out = parameters_of(callback), getattr(callback, "_process_local", ())
    own = {name.lstrip("_"): value for name, value in vars(callback).items() if name not in left_out}
    return {
        name: plain(value) for name, value in own.items() if name in names and isinstance(value, int | float | None)
    }
