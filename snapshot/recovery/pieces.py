"""Survive a training step that runs out of memory: undo it, and run its batch again in pieces. The idea is toma's."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import attrs
import torch
from torch.autograd.graph import saved_tensors_hooks

from snapshot import UsageError
from snapshot.interface import (
    LightningModule,
    RunPatch,
    Trainer,
    Unwalked,
    add_note,
    batch_size_of,
    do_nothing,
    module_for,
    patched,
    require_strategy,
    warn,
)
from snapshot.live.run_state import loaders_of
from snapshot.live.side_effects import in_trial
from snapshot.recovery.measuring import NEITHER, Measurer
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of, release_memory
from snapshot.recovery.outputs import joined
from snapshot.recovery.reductions import (
    DIVISOR,
    MOVE,
    ROUNDS,
    Piece,
    Reduction,
    Weights,
    is_empty,
    is_too_noisy,
    terms_of,
)
from snapshot.recovery.splitting import Splitter, copy_of
from snapshot.recovery.step_undo import BatchUndo, StepUndo, Watch

Pass = Callable[[Any, int, list[torch.Tensor]], Piece]
_CHECKED = (1, 2, 16, 128, 1024, 8192)  # of an epoch's batches in pieces. A teacher begins equal to its student
_REMEDY = "Use BatchSizeFinder, with a `margin`."
_IN_A_PIECE = (
    "This happened in a piece of a batch that had run out of memory. If the step cannot take such a piece, give "
    "OutOfMemoryRecovery a `split` function, or have BatchSizeFinder find a size that fits."
)


def check_can_recover(trainer: Trainer, model: LightningModule) -> None:
    """Refuse a fit whose steps cannot be run again."""
    reason = "The other ranks would wait for the one that retries."
    require_strategy(trainer, "OutOfMemoryRecovery", ("single",), f"{reason} {_REMEDY}")
    has_argument = module_for(trainer, "utilities.signature_utils").is_param_in_hook_signature
    if not model.automatic_optimization or has_argument(model.training_step, "dataloader_iter", True):
        raise UsageError(
            f"OutOfMemoryRecovery cannot run a step of {type(model).__name__} again: under manual optimization, or "
            f"with `dataloader_iter`, the step may already have updated weights or taken data. {_REMEDY}"
        )


class CuttingCallback:
    """What is needed of the OutOfMemoryRecovery callback, and the class by which a search knows it."""

    piece_size: int | None
    _has_warned: bool


class StepInPieces(Unwalked):
    """Stands in for the closure of one training step, and runs it whole, or in pieces if it runs out of memory."""

    def __init__(self, epoch: "PiecewiseEpoch", closure: Any, kwargs: collections.OrderedDict[str, Any]) -> None:
        self._closure, self._kwargs, self._trainer, self._watch = closure, kwargs, epoch.trainer, epoch.watch
        self._splitter, self._owner, self._is_sum = epoch.splitter, epoch.callback, epoch.is_sum
        self._epoch, self._weights = epoch, Weights()
        self._metrics: dict[str, Any] = {}  # the torchmetrics objects that the step logs, by key

    def consume_result(self) -> Any:
        return self._closure.consume_result()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        owner, closure, batch = self._owner, self._closure, self._kwargs.get("batch")
        has_share: list[torch.Tensor] = []
        zeroings = self._zeroings()
        length = self._splitter.count(batch) if owner.piece_size is not None else None
        if length is None or length <= (owner.piece_size or 0):
            undo = StepUndo(self._watch, keeps_gradients=closure._zero_grad_fn is None)
            kept, writes = BatchUndo(batch), self._epoch.writes_into_batches
            try:
                if writes is not False:
                    kept.copy_tensors(to_host=writes is None)
                loss = closure()
            except Exception as error:
                kept.undo_containers()
                length = self._count_samples(batch)
                has_share = self._after_failure(error, undo, length)
                kept.undo_tensors()
            else:
                self._epoch.writes_into_batches = writes or kept.is_written_into
                return loss
        assert length is not None
        with self._zeroing(has_called_hook=self._zeroings() > zeroings) as zero_grad:
            pieces = self._train(batch, length, has_share, zero_grad)
            self._move_once(pieces)
            numbers = [pair for piece in pieces for pair in piece.numbers().items()]
            self._measure(batch, length, {name for name, each in numbers if name not in self._is_sum and each.item()})
            self._check_if_due(batch, length)
            self._warn_once()
            self._log(pieces)
        closure._result = self._join(pieces)
        return closure._result.loss

    def _count_samples(self, batch: Any) -> int | None:
        """The first time, the loader's batch size shows whether the samples are where they are taken to be."""
        is_checked = self._owner.piece_size is None and not self._trainer.is_last_batch
        return self._splitter.count(batch, batch_size_of(loaders_of(self._trainer, "train")) if is_checked else None)

    def _check_if_due(self, batch: Any, length: int) -> None:
        self._epoch.batches_cut += 1
        if self._epoch.batches_cut not in _CHECKED:
            return
        measurer, size = self._measurer(), self._owner.piece_size or 1
        if not self._epoch.is_weighted:  # terms with counts of their own need not lie between their halves
            measurer.check_loss_is_by_sample(batch, length, size)
        measurer.check_pieces_are_independent(batch, length, size)

    def _measurer(self) -> Measurer:
        forward = functools.partial(self._look_at, size=0, has_share=[])
        return Measurer(self._trainer.lightning_module, forward, self._watch, self._splitter)

    def _warn_once(self) -> None:
        if not (self._owner._has_warned or in_trial()):
            self._owner._has_warned = True
            warn(
                f"A training step ran out of memory. From step {self._trainer.global_step} on, batches run in pieces "
                f"of at most {self._owner.piece_size} samples. As under gradient accumulation, whatever goes by a "
                "batch's statistics, such as BatchNorm or a Dice loss, then sees each piece alone."
            )

    def _zeroings(self) -> int:
        """How often `on_before_zero_grad` has run."""
        optimization = self._trainer.fit_loop.epoch_loop.automatic_optimization
        return optimization.optim_progress.optimizer.zero_grad.total.completed

    @contextmanager
    def _zeroing(self, *, has_called_hook: bool) -> Iterator[Callable[[], object]]:
        """Give the block the function that clears the gradients, and have `on_before_zero_grad` run once.

        Lightning calls that hook after the forward pass, with the last update's gradients. So the pieces collect
        theirs apart, and add them once it has run. That takes memory, and is done only if there is such a hook.
        """
        zero_grad = self._closure._zero_grad_fn
        if zero_grad is None or not _has_zero_grad_hook(self._trainer):
            yield zero_grad or do_nothing
            return
        (optimizer,) = self._trainer.optimizers
        parameters = [each for group in optimizer.param_groups for each in group["params"]]

        def clear() -> None:
            for parameter in parameters:
                parameter.grad = None

        if has_called_hook:  # the whole batch has failed in its backward pass
            yield clear
            return
        earlier = [each.grad for each in parameters]
        yield clear
        collected = [each.grad for each in parameters]
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient
        zero_grad()
        for parameter, gradient in zip(parameters, collected, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def _forward(self, batch: Any, size: int) -> Piece:
        """Run `training_step`. What it logs is held back, to be logged once for the whole batch.

        A `size` of 0 marks a pass that only measures. Its graph may have no masks to read.
        """
        results, logged, attributes = self._watch.logged, {}, vars(self._trainer.lightning_module)
        before = {name: each for name, each in attributes.items() if type(each) in (int, float)}
        results.batch, results.batch_size = batch, None  # `self.log` weighs its means by this

        def hold_back(key: str, value: Any, count: int) -> None:
            if not isinstance(value, torch.Tensor):  # a metric, which keeps only its last call's value
                self._metrics[key], value = value, value._forward_cache
            logged[key] = value, count

        with patched(results, "update_metrics", hold_back):
            optimization = self._trainer.fit_loop.epoch_loop.automatic_optimization
            try:
                result = optimization._training_step(self._kwargs | {"batch": copy_of(batch)})
            except Exception as error:
                add_note(error, _IN_A_PIECE)
                raise
        terms = terms_of(result.closure_loss)
        empty = [name for name, term in terms.items() if size and term.divisor and is_empty(term.node)]
        now = {name: each for name, each in attributes.items() if name in before and type(each) in (int, float)}
        moved = {name: (before[name], each) for name, each in now.items() if each != before[name]}
        return Piece(size, result, logged, {name: term.divisor for name, term in terms.items()}, empty, moved)

    def _train(
        self, batch: Any, length: int, has_share: list[torch.Tensor], zero_grad: Callable[[], object]
    ) -> list[Piece]:
        """Run forward and backward on each piece. A weighted mean needs a pass before that, for its counts."""
        zero_grad()
        self._measure(batch, length, {"loss"})
        train = functools.partial(self._train_on, length)
        if not self._is_sum.get("loss"):
            # A first pass that trains saves the second, but could not be taken back from gradients that wait.
            looks_ahead = self._epoch.is_weighted or zero_grad is do_nothing
            undo = StepUndo(self._watch)
            pieces = list(self._in_pieces(self._look_at if looks_ahead else train, batch, length, has_share))
            self._epoch.is_weighted |= self._weights.learn_from(pieces, self._is_sum)
            if not (looks_ahead or self._epoch.is_weighted):
                return pieces
            undo.undo()
            if not looks_ahead:
                zero_grad()
        return list(self._in_pieces(train, batch, length, has_share))

    def _in_pieces(self, run: Pass, batch: Any, length: int, has_share: list[torch.Tensor]) -> Iterator[Piece]:
        """Run each piece, in halves if it fails. `has_share` already have their gradient, from a failed pass."""
        for part, size in self._splitter.pieces(batch, length, self._owner.piece_size or 1):
            reached: list[torch.Tensor] = []
            if size <= (self._owner.piece_size or 1):
                undo = StepUndo(self._watch)
                try:
                    piece = run(part, size, has_share)
                except Exception as error:
                    reached = self._after_failure(error, undo, size)
                else:
                    guards = [name for name in piece.empty if self._is_a_guard(name, part, size)]
                    piece.divisors.update(dict.fromkeys(guards, 0.0))
                    vars(self._trainer.lightning_module).update(self._moved_once_a_batch(piece))
                    yield piece
                    continue
            yield from self._in_pieces(run, part, size, [*has_share, *reached])

    def _moved_once_a_batch(self, piece: Piece) -> dict[str, float]:
        """The old values of the module's numbers that move alike for any number of samples, as a step counter does."""
        return {name: old for name, (old, _) in piece.moved.items() if self._is_sum.get(MOVE + name) is False}

    def _move_once(self, pieces: list[Piece]) -> None:
        """Each piece has begun from those old values."""
        for name, old in collections.ChainMap(*map(self._moved_once_a_batch, pieces)).items():
            values = [each.moved.get(name, (old, old))[1] for each in pieces]
            setattr(self._trainer.lightning_module, name, self._joined(MOVE + name, values, pieces))

    def _is_a_guard(self, name: str, part: Any, size: int) -> bool:
        """Whether the divisor of a term with no samples is a count that is kept from zero. A size would halve."""
        trios = self._splitter.wholes_and_halves(part, size, max(2, size))
        if name not in self._epoch.is_a_guard and (trio := next(trios, None)):
            undo = StepUndo(self._watch)
            with _without_activations():
                whole, half = self._measurer().steady_passes(trio[:2])
            undo.undo()
            self._epoch.is_a_guard[name] = whole.divisors.get(name) == half.divisors.get(name)
        return self._epoch.is_a_guard.get(name, True)

    @torch.enable_grad()
    def _look_at(self, batch: Any, size: int, has_share: list[torch.Tensor]) -> Piece:
        piece = self._forward(batch, size)
        piece.result.closure_loss = None
        return piece

    @torch.enable_grad()
    def _train_on(self, total: int, batch: Any, size: int, has_share: list[torch.Tensor]) -> Piece:
        with ExitStack() as hooks:
            for parameter in has_share:
                hooks.callback(parameter.register_hook(torch.zeros_like).remove)
            piece = self._forward(batch, size)
            loss, share = piece.result.closure_loss, 1.0 if self._is_sum.get("loss") else size / total
            self._weights.correct(loss, share)
            if loss is not None and self._closure._backward_fn is not None:
                self._closure._backward_fn(loss * share)
        piece.result.closure_loss = None
        return piece

    def _joined(self, name: str, values: Sequence[Any], pieces: list[Piece]) -> Any:
        """Join the pieces' values of one number. One that is the loss under another name is weighted as that is."""
        sizes, weights = [each.size for each in pieces], [self._weights.of_loss(each) for each in pieces]
        factor = 1 if name == "loss" else self._trainer.accumulate_grad_batches
        is_the_loss = weights != sizes and all(map(Piece.has_loss, pieces, values, itertools.repeat(factor)))
        return joined(name, values, weights if is_the_loss else sizes, self._is_sum)

    def _log(self, pieces: list[Piece]) -> None:
        """Log what the step would have logged for the whole batch."""
        results = self._watch.logged
        results.batch, results.batch_size = self._kwargs["batch"], None
        for key in dict.fromkeys(key for piece in pieces for key in piece.logged):
            having = [each for each in pieces if key in each.logged]
            values, counts = zip(*(each.logged[key] for each in having), strict=True)
            is_sum, meta = self._is_sum.get(key, False), results[key].meta
            if results[key].is_tensor and (meta.is_max_reduction or meta.is_min_reduction) and not is_sum:
                value = meta.reduce_fx(torch.stack(values))
            else:
                value = self._joined(key, values, having)
            if key in self._metrics:
                self._metrics[key]._forward_cache = value
            results.update_metrics(key, self._metrics.get(key, value), sum(counts))

    def _join(self, pieces: list[Piece]) -> Any:
        """Lightning's result for the whole batch. A piece whose step has returned None has no part in it."""
        having, outputs = [each for each in pieces if each.result.loss is not None], {}
        try:
            for name in having[0].result.asdict() if having else ():
                values = [each.result.asdict().get(name) for each in having]
                outputs[name] = self._joined(name, values, having)
        except RuntimeError as error:
            _advise(error, "OutOfMemoryRecovery cannot join what the pieces returned. Return less, or on the CPU.")
            raise
        return type(pieces[0].result)(outputs.pop("loss", None), extra=outputs)

    def _measure(self, batch: Any, length: int, names: set[str]) -> None:
        """Find out which of these numbers are sums, and refuse a loss that pieces cannot make up."""
        if names <= self._is_sum.keys():
            return
        size = self._owner.piece_size or 1
        for trio in self._splitter.wholes_and_halves(batch, length, max(2, size)):
            undo = StepUndo(self._watch)
            try:
                with nullcontext() if size > 1 else _without_activations():
                    passes = self._measurer().numbers_of(trio * ROUNDS)
                    while is_too_noisy(passes):
                        passes += self._measurer().numbers_of(trio * ROUNDS)
                    if any(name.startswith(MOVE) for name in passes[1].keys() - self._is_sum.keys()):
                        self._is_sum |= dict.fromkeys(self._measurer().settled_by_one_pass(trio[1]), True)
            except Exception as error:
                if size == 1:
                    raise self._why_unmeasured(error, trio[1]) from error
                self._after_failure(error, undo, size)
                self._measure(batch, length, names)
                return
            undo.undo()
            self._note_reductions(passes)
            if names <= self._is_sum.keys():
                return
        self._is_sum |= {name: name.startswith(MOVE) for name in names - self._is_sum.keys() - {"loss"}}

    def _note_reductions(self, passes: list[dict[str, torch.Tensor]]) -> None:
        for name in set(passes[0]).intersection(*passes) - self._is_sum.keys():
            values, sample = [each[name].item() for each in passes], passes[0][name]
            if name.startswith(DIVISOR) and not any(values):
                self._is_sum[name] = True  # only a count can be zero
            if not any(values) or not math.isfinite(sum(values)):
                continue  # other samples may tell
            precision = torch.finfo(sample.dtype).eps if sample.is_floating_point() else 0.0
            found = Reduction.of(values)
            if name == "loss" and found.is_neither(max(2 * precision, 1e-4 if sample.is_cpu else 1e-3)):
                raise UsageError(NEITHER)
            self._is_sum[name] = found.off_sum < found.off_mean

    def _why_unmeasured(self, error: Exception, sample: Any) -> Exception:
        """The error for a step that has failed on two samples without activations, unless it fails on one too."""
        let_go_of(error)
        undo = StepUndo(self._watch)
        try:
            self._train_on(1, sample, 1, [])
        except Exception as alone:
            self._after_failure(alone, undo, 1)
        return UsageError(
            "A training step ran out of memory, and OutOfMemoryRecovery cannot run two samples at once to see whether "
            "the loss is their mean or their sum. Use a batch size of 1, with `accumulate_grad_batches`."
        )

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
        self._owner.piece_size = (length + 1) // 2
        return reached


def _without_activations() -> AbstractContextManager[None]:
    """Keep a graph with only its lone numbers. Where one sample is all that fits, two still may that way."""
    return saved_tensors_hooks(lambda saved: None if saved.ndim else saved.detach(), lambda kept: kept)


def _has_zero_grad_hook(trainer: Trainer) -> bool:
    lightning = module_for(trainer)
    empty = lightning.LightningModule.on_before_zero_grad, lightning.Callback.on_before_zero_grad
    hooks = [trainer.lightning_module.on_before_zero_grad, *(each.on_before_zero_grad for each in trainer.callbacks)]
    return any(getattr(hook, "__func__", hook) not in empty for hook in hooks)


def _advise(error: Exception, advice: str) -> None:
    error.args = (f"{error.args[0] if error.args else ''}\n{advice}", *error.args[1:])


@attrs.define(eq=False)
class PiecewiseEpoch(RunPatch):
    """Gives each training step a closure that can run it in pieces. Each epoch has a new one, which measures anew."""

    splitter: Splitter
    callback: CuttingCallback
    watch: Watch
    is_sum: dict[str, bool] = attrs.Factory(dict)  # by the name of a number that the step returns or logs
    is_a_guard: dict[str, bool] = attrs.Factory(dict)  # by the name of a divisor, where its term has no samples
    is_weighted: bool = False  # whether the loss has been seen to be a weighted mean
    batches_cut: int = 0
    writes_into_batches: bool | None = None  # whether a step of this fit has changed a tensor of its batch in place

    def __call__(self, kwargs: collections.OrderedDict[str, Any], *args: object) -> StepInPieces:
        return StepInPieces(self, self.original(kwargs, *args), kwargs)

    @classmethod
    def begin(cls, trainer: Trainer, splitter: Splitter, callback: CuttingCallback, *, is_new_epoch: bool) -> None:
        optimization = trainer.fit_loop.epoch_loop.automatic_optimization
        last = cls.on(optimization, "_make_closure")
        if is_new_epoch or last is None:
            epoch = cls(trainer, optimization, "_make_closure", splitter, callback, Watch.of(trainer))
            epoch.writes_into_batches = last.writes_into_batches if last else None
            epoch.install()
