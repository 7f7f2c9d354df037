"""The forward and backward pass of a training step, as parts that can be run again on other batches."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from snapshot.graph.shapes import Unwalked


@attrs.define
class Step:
    trainer: Any
    _closure: Any
    _kwargs: dict[str, Any]

    @property
    def batch(self) -> Any:
        return self._kwargs.get("batch")

    @property
    def clears_gradients(self) -> bool:
        """Whether this is the first batch of an optimizer step."""
        return self._closure._zero_grad_fn is not None

    def run_whole(self) -> Any:
        return type(self._closure).closure(self._closure)

    def clear_gradients(self) -> None:
        self._closure._zero_grad_fn()

    @torch.enable_grad()
    def run_piece(self, piece: Any, weight: float) -> Any:
        results = self.trainer._results
        results.batch, results.batch_size = piece, None  # `self.log` weighs its means by this
        result = self.trainer.fit_loop.epoch_loop.automatic_optimization._training_step(self._kwargs | {"batch": piece})
        if result.closure_loss is not None and self._closure._backward_fn is not None:
            self._closure._backward_fn(result.closure_loss * weight)
        result.closure_loss = None
        return result

    def merged(self, results: list[Any], loss: torch.Tensor | None, extra: dict[str, Any]) -> Any:
        self.trainer._results.batch, self.trainer._results.batch_size = self.batch, None
        return type(results[0])(loss, extra=extra)


@attrs.define(eq=False)
class _MakeClosure(Unwalked):
    loop: Any
    run: Callable[[Step], Any]

    def __call__(self, kwargs: dict[str, Any], *args: Any) -> Any:
        closure = type(self.loop)._make_closure(self.loop, kwargs, *args)
        # Not an attribute of the closure itself: that cycle would keep each batch alive until a collection.
        return _Wrapped(Step(self.loop.trainer, closure, kwargs), self.run)


@attrs.define
class _Wrapped:
    _step: Step
    _run: Callable[[Step], Any]
    _result: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._result = self._run(self._step)
        return self._result.loss

    def consume_result(self) -> Any:
        closure = self._step._closure
        closure._result, self._result = self._result, None
        return closure.consume_result()


def run_steps_through(trainer: Any, run: Callable[[Step], Any] | None) -> None:
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    vars(loop).pop("_make_closure", None)
    if run is not None:
        vars(loop)["_make_closure"] = _MakeClosure(loop, run)


def steps_are_wrapped(trainer: Any) -> bool:
    return "_make_closure" in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


def logged_values(trainer: Any) -> dict[str, Any]:
    """The running sums behind `self.log`, by key."""
    results: dict[str, Any] = trainer.fit_loop.epoch_loop._results
    return results
