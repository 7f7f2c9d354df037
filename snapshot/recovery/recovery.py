"""Survive a training step that runs out of memory, by running its batch again in pieces. The idea is toma's."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from snapshot import UsageError
from snapshot.adapter import module_for, patched
from snapshot.interface import LightningModule, Trainer, Unwalked, require_strategy, warn
from snapshot.live.side_effects import in_trial
from snapshot.recovery.closures import Step
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of, release_memory
from snapshot.recovery.splitting import Splitter, joined
from snapshot.recovery.step_undo import StepUndo, Watch

_PARTS = 4  # whose losses show whether the loss of the whole is their sum
_STEADIED = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


class Outcome(Protocol):
    """What lasts from one epoch to the next, and goes into checkpoints."""

    piece_size: int | None
    _is_summed: bool | None  # the loss, over the samples. None until that has been measured
    _has_warned: bool


def check_can_recover(trainer: Trainer, model: LightningModule) -> None:
    """Refuse a fit whose steps cannot be run again."""
    require_strategy(
        trainer,
        "OutOfMemoryRecovery",
        ("single",),
        "The other ranks would wait for the one that retries. Use BatchSizeFinder, with a `margin`.",
    )
    has_argument = module_for(trainer, "utilities.signature_utils").is_param_in_hook_signature
    if not model.automatic_optimization or has_argument(model.training_step, "dataloader_iter", True):
        raise UsageError(
            f"OutOfMemoryRecovery cannot run a step of {type(model).__name__} again: under manual "
            "optimization, or with `dataloader_iter`, the step may already have updated weights or taken data. "
            "Use BatchSizeFinder, with a `margin`."
        )


class Recovery(Unwalked):
    """Runs each training step whole, or in pieces if it runs out of memory."""

    def __init__(self, trainer: Trainer, splitter: Splitter, outcome: Outcome) -> None:
        self._trainer, self._splitter, self._outcome = trainer, splitter, outcome
        self._watch = Watch.of(trainer)

    def __call__(self, step: Step) -> Any:
        outcome = self._outcome
        has_share: list[torch.Tensor] = []
        length = self._splitter.count(step.batch) if outcome.piece_size is not None else None
        if length is None or length <= (outcome.piece_size or 0):
            undo = StepUndo(self._watch, keeps_gradients=not step.clears_gradients)
            try:
                return step.run_whole()
            except Exception as error:
                length = self._splitter.count(step.batch)
                has_share = self._after_failure(error, undo, length)
        assert length is not None
        if step.clears_gradients:
            step.clear_gradients()
        results, lengths = zip(*self._in_pieces(step, step.batch, length, length, has_share), strict=True)
        pairs = zip(results, lengths, strict=True)
        losses = [each.loss * self._weight(count, length) for each, count in pairs if each.loss is not None]
        try:
            extra = joined([each.extra for each in results], list(lengths))
        except RuntimeError as error:
            _advise(error, "OutOfMemoryRecovery cannot join what the pieces returned. Return less, or on the CPU.")
            raise
        if not outcome._has_warned and not in_trial():
            outcome._has_warned = True
            warn(
                f"A training step ran out of memory. From step {self._trainer.global_step} on, batches run in pieces "
                f"of at most {outcome.piece_size} samples. BatchNorm, and losses across samples, see the pieces."
            )
        return step.merged(list(results), torch.stack(losses).sum(0) if losses else None, extra)

    def _in_pieces(
        self, step: Step, batch: Any, length: int, total: int, has_share: list[torch.Tensor]
    ) -> Iterator[tuple[Any, int]]:
        """Yield each piece's result and size. `has_share` already have their gradient, from a failed pass."""
        outcome = self._outcome
        if outcome._is_summed is None and outcome.piece_size == 1:
            self._measure_without_gradients(step, *self._splitter.pieces(batch, length, 2)[-1])
        for piece, count in self._splitter.pieces(batch, length, outcome.piece_size or 1):
            reached: list[torch.Tensor] = []
            if count <= (outcome.piece_size or 1):
                undo = StepUndo(self._watch, keeps_gradients=True)
                try:
                    if outcome._is_summed is None and count > 1:
                        with torch.enable_grad():
                            self._measure_reduction(step, piece, count)
                    with ExitStack() as hooks:
                        for parameter in has_share:
                            hooks.callback(parameter.register_hook(torch.zeros_like).remove)
                        result = step.run_piece(piece, self._weight(count, total))
                except Exception as error:
                    reached = self._after_failure(error, undo, count)
                else:
                    yield result, count
                    continue
            yield from self._in_pieces(step, piece, count, total, [*has_share, *reached])

    def _weight(self, count: int, total: int) -> float:
        return 1.0 if self._outcome._is_summed else count / total

    def _measure_reduction(self, step: Step, batch: Any, length: int) -> None:
        """Tell a sum from a mean, by the losses of a batch and of its parts. It is a mean unless it clearly adds up."""
        losses = []
        for piece, _ in [(batch, length), *self._splitter.pieces(batch, length, math.ceil(length / _PARTS))]:
            with ExitStack() as stack:
                stack.callback(StepUndo(self._watch, keeps_gradients=True).undo)
                for module in (
                    each for each in self._trainer.lightning_module.modules() if isinstance(each, _STEADIED)
                ):
                    stack.enter_context(patched(module, "training", False))
                loss = step.forward(piece).loss
            losses.append(math.nan if loss is None else loss.sum().item())
        whole, added, mean = losses[0], sum(losses[1:]), sum(losses[1:]) / len(losses[1:])
        if math.isfinite(added) and added:  # or else the next piece may tell
            self._outcome._is_summed = abs(whole - added) < abs(whole - mean) / 8

    def _measure_without_gradients(self, step: Step, batch: Any, length: int) -> None:
        """Where one sample is all that fits, two still may if no graph is kept."""
        self._outcome._is_summed = False
        try:
            with torch.no_grad():
                self._measure_reduction(step, batch, length)
        except RuntimeError as error:  # they do not, or the step takes gradients itself
            let_go_of(error)
            warn("OutOfMemoryRecovery cannot run two samples at once, so it takes the loss for a mean over them.")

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
            _advise(error, advice)
            raise error
        let_go_of(error)
        reached = undo.undo()
        release_memory(self._trainer.strategy.root_device)
        self._outcome.piece_size = (length + 1) // 2
        return reached


def _advise(error: Exception, advice: str) -> None:
    error.args = (f"{error.args[0] if error.args else ''}\n{advice}", *error.args[1:])
