"""Forward passes that only measure a training step, and the checks that pieces can make up its update."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import torch

from snapshot import UsageError
from snapshot.interface import LightningModule, patched
from snapshot.live.run_state import schedulers_in
from snapshot.recovery.out_of_memory import is_out_of_memory
from snapshot.recovery.reductions import MOVE, ROUNDS, Piece, Reduction, alternates
from snapshot.recovery.splitting import Splitter
from snapshot.recovery.step_undo import StepUndo, Watch, is_small_tensor

_STEADIED = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)
_TURNS = (3, 15)  # for a suspicion, and then so many that a loss that tosses a coin cannot follow them by chance
_FAR_OFF = 0.1  # of the loss. Less is borne, as under gradient accumulation
NEITHER = (
    "A training step ran out of memory, and OutOfMemoryRecovery cannot make up its update from pieces: the loss is "
    "neither a mean nor a sum over the samples. That is so for a sum with a penalty added, for a contrastive loss, and "
    "for one over the statistics of a batch. Make the loss a mean, or have BatchSizeFinder find a size that fits."
)


@attrs.frozen
class Measurer:
    """Runs the forward pass of a step on parts of a batch, and takes each pass back."""

    _model: LightningModule
    _forward: Callable[[Any], Piece]
    _watch: Watch
    _splitter: Splitter

    def steady_passes(self, batches: Iterable[Any]) -> Iterator[Piece]:
        """Run forward on each, steadied. Only the generators go on between passes."""
        watch = attrs.evolve(self._watch, generators=[])
        with _steadied(self._model):
            for batch in batches:
                undo = StepUndo(watch)
                yield self._forward(batch)
                undo.undo()

    def numbers_of(self, batches: Iterable[Any]) -> list[dict[str, torch.Tensor]]:
        passes = []
        for piece in self.steady_passes(batches):
            divisors = piece.divisors if piece.result.loss else {}  # a count of no samples may be clamped to 1
            passes.append(piece.numbers() | {name: torch.tensor(each) for name, each in divisors.items()})
        return passes

    def settled_by_one_pass(self, batch: Any) -> list[str]:
        """The names of the module's numbers that a second pass leaves, as it does a maximum. Pieces may set them."""
        with _steadied(self._model):
            first, second = self._forward(batch), self._forward(batch)
        return [MOVE + name for name in first.moved.keys() - second.moved.keys()]

    def check_loss_is_by_sample(self, batch: Any, length: int, piece_size: int) -> None:
        """Refuse a loss over the statistics of a batch, which a batch with the same samples twice does not show."""
        whole, size = self._splitter.pieces(batch, length, piece_size)[-1]
        halves = self._splitter.halves(whole, size)
        if halves is None:
            return

        def is_far_off(rounds: int) -> bool:
            losses = [each.get("loss", math.nan) for each in self.numbers_of([whole, *halves] * rounds)]
            return math.isfinite(sum(losses)) and Reduction.of(list(map(float, losses))).is_neither(_FAR_OFF)

        with self._if_it_fits():
            if is_far_off(1) and is_far_off(ROUNDS):
                raise UsageError(NEITHER)

    def check_pieces_are_independent(self, batch: Any, length: int, piece_size: int) -> None:
        """Refuse a step that leaves the next piece something to read, which the whole batch would not have had.

        Some samples follow one of two others in turn. Those are equally many, so a counter moves alike after either.
        """
        parts = self._splitter.pieces(batch, length, max(1, piece_size // 2))
        pairs = ((one, other) for (one, size), (other, count) in itertools.combinations(parts, 2) if size == count)
        if (pair := next(pairs, None)) is None:
            return
        model = self._model

        def follows_the_others(turns: int) -> bool:
            return alternates([self._loss_after(earlier, pair[0]) for earlier in pair * turns])

        with _steadied(model):
            self._loss_after(pair[1], pair[0])  # a first pass may set things up, or leave what no undo reaches
            before = _beyond_undo(model)
            reads_earlier_samples = all(map(follows_the_others, _TURNS))
        moved = [name for name, values in _beyond_undo(model).items() if values != before.get(name, values)]
        if moved:
            what = f"changes `{moved[0]}` each time that it runs, as it would a momentum encoder or a schedule"
        elif reads_earlier_samples:
            what = "has a loss that depends on the samples of earlier steps, as through a queue or a running centre"
        else:
            return
        raise UsageError(
            f"A training step ran out of memory, and OutOfMemoryRecovery cannot make up its update from pieces: "
            f"{type(model).__name__}.training_step {what}. Change that state in `on_train_batch_end`, or have "
            "BatchSizeFinder find a size that fits."
        )

    def _loss_after(self, earlier: Any, batch: Any) -> float:
        """The loss of a batch that follows another, always with the same random draws. NaN if there is none."""
        loss, draws = None, [each.get_state() for each in self._watch.generators]
        with self._if_it_fits():
            self._forward(earlier)
            for generator, state in zip(self._watch.generators, draws, strict=True):
                generator.set_state(state)
            loss = self._forward(batch).result.loss
        return math.nan if loss is None else loss.item()

    @contextmanager
    def _if_it_fits(self) -> Iterator[None]:
        """Around the passes of a check, which are taken back. One that runs out of memory is left to a later batch."""
        undo = StepUndo(self._watch)
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error, smaller_has_run=True):
                raise
        undo.undo()


@contextmanager
def _steadied(model: LightningModule) -> Iterator[None]:
    """Run without dropout or a batch's statistics."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, _STEADIED):
                stack.enter_context(patched(module, "training", False))
        yield


def _beyond_undo(model: LightningModule) -> dict[str, str]:
    """The schedulers' places, and the first values of the large buffers and of the parameters with no gradient.

    They are text, in which NaN equals NaN.
    """
    trainer: Any = model.trainer
    places = {type(each).__name__: str(getattr(each, "last_epoch", "")) for each in schedulers_in(trainer)}
    large = {name: each for name, each in model.named_buffers() if not is_small_tensor(each)}
    untrained = {name: each for name, each in model.named_parameters() if each.grad is None}
    return places | {
        name: str(each.flatten()[:64].tolist())
        for name, each in (large | untrained).items()
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout is torch.strided and not each.is_meta
    }
