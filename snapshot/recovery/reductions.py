"""How a step has reduced its samples to lone numbers, and so how to weigh several pieces of a batch.

Forward passes on a small batch and on its halves tell a mean from a sum. What a mean divides by, such as the number of
tokens that are no padding, is read off the last nodes of the loss's graph.
"""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from snapshot.recovery.outputs import numbers_in

ROUNDS, _MOST_ROUNDS = 12, 240  # of forward passes. A step that draws random numbers may need many to show a sum
DIVISOR = "the divisor of term"  # begins the name that one has among the numbers of a step
MOVE = "the change in "  # likewise, of an attribute of the module
_MEAN = 1  # ATen's number for `reduction="mean"`


class Reduction(NamedTuple):
    """The value of a number for a batch and for its two halves, as means over rounds, and the noise that is left."""

    whole: float
    first: float
    second: float
    noise: float

    @classmethod
    def of(cls, values: list[float]) -> "Reduction":
        series = values[0::3], values[1::3], values[2::3]
        whole, first, second = map(statistics.fmean, series)
        return cls(whole, first, second, math.hypot(*map(statistics.pstdev, series)) / math.sqrt(len(series[0])))

    @property
    def off_sum(self) -> float:
        return abs(self.whole - self.first - self.second)

    @property
    def off_mean(self) -> float:
        """A mean lies between the halves' values, however it is weighted."""
        return max(0.0, min(self.first, self.second) - self.whole, self.whole - max(self.first, self.second))

    def is_neither(self, rounding: float) -> bool:
        allowed = 8 * self.noise + rounding * max(abs(self.whole), 0.1)  # wide, as a refusal by chance would end a run
        return min(self.off_sum, self.off_mean) > allowed


def is_too_noisy(passes: list[dict[str, torch.Tensor]]) -> bool:
    """Whether more rounds are needed to tell if the loss is a sum or a mean."""
    losses = [each["loss"].item() if "loss" in each else math.nan for each in passes]
    if not math.isfinite(sum(losses)) or len(passes) >= 3 * _MOST_ROUNDS:
        return False
    found = Reduction.of(losses)
    return 10 * found.noise > abs(found.first + found.second) / 2


def alternates(losses: list[float]) -> bool:
    """Whether every second loss lies apart from the others, by far more than noise, a drift or rounding."""
    even, odd = losses[0::2], losses[1::2]
    gap, spread = abs(even[0] - odd[0]), max(even) - min(even) + max(odd) - min(odd)
    return math.isfinite(sum(losses)) and gap > 10 * spread + 1e-4 * abs(even[0])


class Term(NamedTuple):
    """A part of a loss that reduces a tensor to one number, and all that its sum is divided by on the way."""

    node: Any  # of the graph
    divisor: float


def terms_of(loss: torch.Tensor | None) -> dict[str, Term]:
    """The terms of a loss. Two losses share their names only if they are made of the same kinds of terms."""
    divisors: dict[Any, float] = {} if loss is None or loss.grad_fn is None or loss.ndim else {loss.grad_fn: 1.0}
    queue, terms = list(divisors), []
    for node in queue:
        inputs = _inputs_of(node)
        divisor = divisors[node] * _divisor_of(node, max(map(math.prod, inputs.values()), default=1))
        if any(shape and not _is_a_stack_of_numbers(each) for each, shape in inputs.items()):
            terms.append(Term(node, divisor))
            continue
        for each in (each for each in inputs if each not in divisors):
            divisors[each] = divisor
            queue.append(each)
    form = hash(tuple(term.node.name() for term in terms))
    return {f"{DIVISOR} {place} of {form}": term for place, term in enumerate(terms)}


def _inputs_of(node: Any) -> dict[Any, Sequence[int]]:
    """The nodes that lead to this one, with the shapes that they give it."""
    return {each: each._input_metadata[number].shape for each, number in node.next_functions if each is not None}


def _is_a_stack_of_numbers(node: Any) -> bool:
    return node.name().startswith("Stack") and len(node._input_metadata[0].shape) == 1


def is_empty(node: Any) -> bool:
    """Whether a term has no samples. Its divisor need not show that, as it may be clamped to 1."""
    if node.name().startswith("NllLoss"):
        return not node._saved_total_weight
    inputs = _inputs_of(node)
    if any(0 in shape for shape in inputs.values()):
        return True
    for product in (each for each in inputs if each.name() == "MulBackward0"):
        (first, _), (second, _) = product.next_functions
        if first is None or second is None:
            return not (product._saved_self if first is None else product._saved_other).any()
    return False


def _divisor_of(node: Any, elements: int) -> float:
    if node.name().startswith("DivBackward"):
        return abs(torch.as_tensor(node._saved_other).item())
    if getattr(node, "_saved_reduction", None) == _MEAN:
        return node._saved_total_weight.item() if node.name().startswith("NllLoss") else elements
    return elements if node.name().startswith("MeanBackward") else 1


class Piece(NamedTuple):
    """The forward pass of some samples of a batch."""

    size: int
    result: Any  # Lightning's, with the `loss` and the `extra` outputs
    logged: dict[str, tuple[Any, int]]  # by key, the value and the batch size that `self.log` was given
    divisors: dict[str, float]  # of the terms of its loss
    empty: list[str]  # the terms that have no samples, and yet a divisor
    moved: dict[str, tuple[float, float]]  # by attribute of the module, its number before the pass and after it

    def numbers(self) -> dict[str, torch.Tensor]:
        """Its lone numbers, of which each may be a mean or a sum: what it has returned, logged and counted."""
        values = self.result.asdict() | {key: value for key, (value, _) in self.logged.items()}
        values |= {MOVE + name: new - old for name, (old, new) in self.moved.items()}
        return dict(pair for name, value in values.items() for pair in numbers_in(name, value))

    def has_loss(self, value: object, accumulation: int) -> bool:
        """Whether a value is its loss, which Lightning has divided by the accumulation."""
        loss = self.result.loss
        value = torch.tensor(value) if isinstance(value, float) else value
        if loss is None or not isinstance(value, torch.Tensor) or value.numel() != 1:
            return False
        return torch.allclose(value.to(loss) / accumulation, loss, rtol=1e-3, equal_nan=True)


class Weights:
    """Weighs the pieces of a batch in those terms of a mean loss that divide by a count, such as of tokens."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}  # the counts of the whole batch

    def learn_from(self, pieces: Sequence[Piece], is_sum: Mapping[str, bool]) -> bool:
        """Add up the counts over a whole batch. Return whether any goes by something else than its samples."""
        having, self._totals = [each for each in pieces if each.divisors], {}
        for name in having[0].divisors if having else ():
            if name in is_sum and all(name in each.divisors for each in having):
                counts = [each.divisors.get(name, 0.0) for each in pieces]  # a step may return None for no samples
                for_a_sample = [count / each.size for count, each in zip(counts, pieces, strict=True)]
                varies = len({each.divisors[name] for each in having}) > 1  # those that were measured may have had none
                if (is_sum[name] or varies) and not math.isclose(min(for_a_sample), max(for_a_sample), rel_tol=1e-6):
                    self._totals[name] = sum(counts)
        return bool(self._totals)

    def correct(self, loss: torch.Tensor | None, share: float) -> None:
        """Have the backward pass of a piece weigh its terms by their counts, where it weighs the loss by `share`."""
        terms = terms_of(loss) if self._totals else {}
        for name in terms.keys() & self._totals.keys():
            node, count = terms[name]
            node.register_hook(functools.partial(_scaled, count / self._totals[name] / share))

    def of_loss(self, piece: Piece) -> float:
        """What a piece's loss counts for. One with a term that has no samples counts for nothing, as it is NaN."""
        counts = [count for name, count in piece.divisors.items() if name in self._totals]
        if not counts:
            return piece.size
        return counts[0] if all(counts) else 0.0


def _scaled(factor: float, gradients: Sequence[torch.Tensor | None], _: object) -> tuple[torch.Tensor | None, ...]:
    """A term with no samples has divided by zero, so its gradient is dropped and not multiplied."""
    return tuple(each if each is None else each * factor if factor else torch.zeros_like(each) for each in gradients)
