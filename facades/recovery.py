"""Survive a training step that runs out of memory, by running its batch again in pieces. The idea is toma's."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from facades.splitting import joined, length_of_batch, piece_of
from facades.step_undo import StepUndo, Watch
from finders.out_of_memory import is_out_of_memory, let_go_of, release_memory
from finders.trial.marker import in_trial, running_finder
from snapshot import UsageError
from snapshot._lightning import closures, strategies
from snapshot._lightning.closures import Step
from snapshot._lightning.names import module_for
from snapshot.errors import warn
from snapshot.graph.shapes import Unwalked
from snapshot.job import check_namespace


class OutOfMemoryRecoveryBase:
    """When a training step runs out of memory, undo it and run the same batch in smaller pieces.

    The pieces' gradients are weighted by their share of the samples, so the loss must be a mean over the batch.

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

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if stage != "fit":
            return
        strategies.require_strategy(
            trainer,
            "OutOfMemoryRecovery",
            ("single",),
            "The other ranks would wait for the one that retries. Use BatchSizeFinder, with a `margin`.",
        )
        has_argument = module_for(trainer, "utilities.signature_utils").is_param_in_hook_signature
        if not pl_module.automatic_optimization or has_argument(pl_module.training_step, "dataloader_iter", True):
            raise UsageError(
                f"OutOfMemoryRecovery cannot run a step of {type(pl_module).__name__} again: under manual "
                "optimization, or with `dataloader_iter`, the step may already have updated weights or taken data. "
                "Use BatchSizeFinder, with a `margin`."
            )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # A search for the batch size must see the failures.
        if running_finder() != "scale_batch_size" and (batch_idx == 0 or not closures.steps_are_wrapped(trainer)):
            closures.run_steps_through(trainer, _Recovery(self, trainer))

    def teardown(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        closures.run_steps_through(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        closures.run_steps_through(trainer, None)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.piece_size is None else {"piece_size": self.piece_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.piece_size = state_dict["piece_size"]

    def _count(self, batch: Any) -> int | None:
        if self._length is not None:
            return self._length(batch)
        length = length_of_batch(batch)
        return len(batch) if length is None and self._split is not None and hasattr(batch, "__len__") else length

    def _pieces(self, batch: Any, length: int, size: int) -> list[tuple[Any, int]]:
        """As even as they can be: a remainder of one sample would break BatchNorm."""
        number = -(-length // size)
        if self._split is None:
            bounds = itertools.pairwise(length * index // number for index in range(number + 1))
            return [(piece_of(batch, length, start, stop), stop - start) for start, stop in bounds]
        pieces = [(piece, self._count(piece) or 0) for piece in self._split(batch, -(-length // number))]
        counts = [count for _, count in pieces]
        if sum(counts) != length or max(counts) >= length:
            raise UsageError(
                f"`split` cut a batch of {length} samples into pieces of {counts}, when asked for at most {size} each. "
                "It must return smaller batches that hold every sample once; `count=` says how to count them."
            )
        return [(piece, count) for piece, count in pieces if count]


class _Recovery(Unwalked):
    def __init__(self, callback: OutOfMemoryRecoveryBase, trainer: Any) -> None:
        self._callback, self._trainer = callback, trainer
        self._watch = Watch.of(trainer)

    def __call__(self, step: Step) -> Any:
        callback, has_share = self._callback, list[torch.Tensor]()
        length = callback._count(step.batch) if callback.piece_size is not None else None
        if length is None or length <= (callback.piece_size or 0):
            undo = StepUndo(self._watch, keeps_gradients=not step.clears_gradients)
            try:
                return step.run_whole()
            except Exception as error:
                length = callback._count(step.batch)
                has_share = self._after_failure(error, undo, length)
        assert length is not None
        if step.clears_gradients:
            step.clear_gradients()
        results, lengths = zip(*self._in_pieces(step, step.batch, length, length, has_share), strict=True)
        losses = [
            each.loss * (count / length) for each, count in zip(results, lengths, strict=True) if each.loss is not None
        ]
        extra = joined([each.extra for each in results], list(lengths))
        if not callback._has_warned and not in_trial():
            callback._has_warned = True
            warn(
                f"A training step ran out of memory. From step {self._trainer.global_step} on, batches run in pieces "
                f"of at most {callback.piece_size} samples. BatchNorm, and losses across samples, see the pieces."
            )
        return step.merged(list(results), torch.stack(losses).sum(0) if losses else None, extra)

    def _in_pieces(
        self, step: Step, batch: Any, length: int, total: int, has_share: list[torch.Tensor]
    ) -> Iterator[tuple[Any, int]]:
        """`has_share`: parameters that a failed backward pass had reached, and so has given this batch's gradient."""
        callback = self._callback
        for piece, count in callback._pieces(batch, length, callback.piece_size or 1):
            reached: list[torch.Tensor] = []
            if count <= (callback.piece_size or 1):
                undo = StepUndo(self._watch, keeps_gradients=True)
                try:
                    with ExitStack() as hooks:
                        for parameter in has_share:
                            hooks.callback(parameter.register_hook(torch.zeros_like).remove)
                        result = step.run_piece(piece, count / total)
                except Exception as error:
                    reached = self._after_failure(error, undo, count)
                else:
                    yield result, count
                    continue
            yield from self._in_pieces(step, piece, count, total, [*has_share, *reached])

    def _after_failure(self, error: Exception, undo: StepUndo, length: int | None) -> list[torch.Tensor]:
        """Get ready to run in halves, or raise the error again."""
        if not is_out_of_memory(error, smaller_has_run=True):
            raise error
        if length is None or length < 2:
            advice = (
                "OutOfMemoryRecovery cannot tell the samples of this batch apart. Give it a `split` function."
                if length is None
                else "OutOfMemoryRecovery: not even one sample fits. Use shorter samples or a smaller model."
            )
            error.args = (f"{error.args[0] if error.args else ''}\n{advice}", *error.args[1:])
            raise error
        let_go_of(error)
        reached = undo.undo()
        release_memory(self._trainer.strategy.root_device)
        self._callback.piece_size = (length + 1) // 2
        return reached
