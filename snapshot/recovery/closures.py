"""The forward and backward pass of a training step, as parts that can be run again on other batches."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import torch

from snapshot.interface import RunPatch, Trainer

if TYPE_CHECKING:
    from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultCollection


@attrs.define
class Step:
    """The forward and backward pass of one batch, which can be run whole or on pieces of the batch."""

    trainer: Trainer
    _closure: Any
    _kwargs: collections.OrderedDict[str, Any]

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

    def forward(self, piece: Any) -> Any:
        results = logged_values(self.trainer)
        results.batch, results.batch_size = piece, None  # `self.log` weighs its means by this
        return self.trainer.fit_loop.epoch_loop.automatic_optimization._training_step(self._kwargs | {"batch": piece})

    @torch.enable_grad()
    def run_piece(self, piece: Any, weight: float) -> Any:
        result = self.forward(piece)
        if result.closure_loss is not None and self._closure._backward_fn is not None:
            self._closure._backward_fn(result.closure_loss * weight)
        result.closure_loss = None
        return result

    def merged(self, results: list[Any], loss: torch.Tensor | None, extra: dict[str, Any]) -> Any:
        logged = logged_values(self.trainer)
        logged.batch, logged.batch_size = self.batch, None
        return type(results[0])(loss, extra=extra)


@attrs.define(eq=False)
class _MakeClosure(RunPatch):
    run: Callable[[Step], Any]

    def __call__(self, kwargs: collections.OrderedDict[str, Any], *args: object) -> "_Wrapped":
        # Not an attribute of the closure itself: that cycle would keep each batch alive until a collection.
        return _Wrapped(Step(self.trainer, self.original(kwargs, *args), kwargs), self.run)


@attrs.define
class _Wrapped:
    _step: Step
    _run: Callable[[Step], Any]
    _result: Any = None

    def __call__(self, *args: object, **kwargs: object) -> Any:
        self._result = self._run(self._step)
        return self._result.loss

    def consume_result(self) -> Any:
        closure = self._step._closure
        closure._result, self._result = self._result, None
        return closure.consume_result()


def run_steps_through(trainer: Trainer, run: Callable[[Step], Any]) -> None:
    _MakeClosure(trainer, trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", run).install()


def steps_are_wrapped(trainer: Trainer) -> bool:
    return "_make_closure" in vars(trainer.fit_loop.epoch_loop.automatic_optimization)


def logged_values(trainer: Trainer) -> "_ResultCollection":
    """The running sums behind `self.log`, by key."""
    return trainer.fit_loop.epoch_loop._results
