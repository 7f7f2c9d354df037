"""`OutOfMemoryRecovery`."""

from collections.abc import Callable
from typing import Any

from snapshot import UsageError
from snapshot.interface import AnyModule, AnyTrainer, check_namespace
from snapshot.live.side_effects import MEASURING_MEMORY, running_finder
from snapshot.recovery.pieces import CuttingCallback, PiecewiseEpoch, check_can_recover
from snapshot.recovery.splitting import Splitter


class OutOfMemoryRecoveryBase(CuttingCallback):
    """When a training step runs out of memory, undo it and run the same batch in smaller pieces.

    The loss and each logged number may be a mean or a sum over the samples: a few forward passes in each epoch tell
    which. A mean may be weighted, as by padding. Where they show that the loss is neither, it raises a `UsageError`.
    So it does for a step that updates a queue or a momentum encoder, which each piece would see anew.
    Some losses across samples pass for a mean, and see each piece alone as under gradient accumulation.

    It takes back the batch, logged values, metrics, small buffers, torch's generators and the LightningModule's own
    attributes, lists and dicts, but no deeper state. With accumulation, a shared weight under reentrant checkpointing
    may miss part of a gradient.

    Args:
        split: For batches that are not tensors in tuples, lists, dicts or dataclasses: a function from a batch and
            a size to pieces of at most that many samples.
        count: With `split`, a function from a batch to its number of samples. By default that is the length that
            the batch's tensors share, or else `len(batch)`.

    Attributes:
        piece_size: The size that worked, which later batches are cut to at once. None until a step has failed.
    """

    def __init__(
        self, split: Callable[[Any, int], Any] | None = None, count: Callable[[Any], int] | None = None
    ) -> None:
        for name, function in (("split", split), ("count", count)):
            if function is not None and not callable(function):
                raise UsageError(f"{name}={function!r} cannot be called. Give a function that takes a batch.")
        self._split, self._length = split, count
        self.piece_size: int | None = None
        self._has_warned = False

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if stage == "fit":
            check_can_recover(trainer, pl_module)

    def on_train_batch_start(self, trainer: AnyTrainer, pl_module: AnyModule, batch: Any, batch_idx: int) -> None:
        if running_finder() != MEASURING_MEMORY:
            PiecewiseEpoch.begin(trainer, Splitter(self._split, self._length), self, is_new_epoch=batch_idx == 0)

    def teardown(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        """The patches lift themselves. This is here for subclasses that call it with no `stage`."""

    def state_dict(self) -> dict[str, Any]:
        return {} if self.piece_size is None else {"piece_size": self.piece_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.piece_size = state_dict["piece_size"]
