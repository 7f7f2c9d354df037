"""Which hook a run is in. Only the call stack knows which callbacks have already run it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from snapshot.adapter.classes import LightningModule, Trainer, is_a
from snapshot.adapter.interpreter import callers

_CALLERS = (
    "_call_callback_hooks",
    "_call_lightning_module_hook",
    "_call_lightning_datamodule_hook",
    "_call_strategy_hook",
    "between_hooks",
)
SET_UP = ("configure_callbacks", "prepare_data", "setup", "configure_model", "on_load_checkpoint")
START = {
    "fit": ("configure_optimizers", "on_fit_start", "sanity check", "on_train_start", "on_train_epoch_start"),
    "validate": ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start"),
    "test": ("on_test_model_eval", "on_test_start", "on_test_epoch_start"),
    "predict": ("on_predict_model_eval", "on_predict_start", "on_predict_epoch_start"),
}
BETWEEN_BATCHES, BETWEEN_VALIDATION_BATCHES = "between batches", "between validation batches"
# By the file in which Lightning has raised for SIGTERM. A finished epoch is like a finished fit that may go on.
_STOPS = {
    "training_epoch_loop.py": BETWEEN_BATCHES,
    "evaluation_loop.py": BETWEEN_VALIDATION_BATCHES,
    "fit_loop.py": "on_train_end",
}
_ALIASES = {"load_state_dict": "on_load_checkpoint"}


@attrs.frozen
class HookPosition:
    """Where a run is: its current hook, and who has run that so far."""

    method: str | None = None  # None: outside a run
    hook: str = ""  # the one that Lightning's loop called; "" if the caller is in none
    inner_hook: str = ""  # the one that the caller is in, which may have been called by `hook`
    called: tuple[object, ...] = ()  # the callbacks and modules that have run `hook`, or are running it
    arguments: tuple[Any, ...] = ()
    in_training_step: bool = False
    in_sanity_check: bool = False
    ckpt_path: Any = None

    @property
    def is_winding_up(self) -> bool:
        """Whether the strategy has been torn down, so that what follows is a new run."""
        return self.hook in ("on_fit_end", "teardown")

    @property
    def has_started(self) -> bool:
        """Whether the run is past the last of its start hooks."""
        return self.method is not None and not self.is_ahead(START[self.method][-1])

    @property
    def place(self) -> str:
        return "the sanity check" if self.in_sanity_check else self.hook

    def is_ahead(self, hook: str, owner: Any = None) -> bool:
        """Whether the run has yet to get to a hook of its set-up or start, or to this owner's turn in it."""
        if self.method is None:
            return True
        order = (*SET_UP, *START[self.method])
        now = "sanity check" if self.in_sanity_check else _ALIASES.get(self.hook, self.hook)
        if now not in order:
            return False
        if now != hook:
            return order.index(hook) > order.index(now)
        return owner is None or not any(owner is other for other in self.called)


def hook_position(trainer: Trainer) -> HookPosition:
    if trainer.state.status != "running" or trainer.state.fn is None:
        return HookPosition()
    calls, ckpt_path = [], None
    for name, variables in callers("_run", *_CALLERS):
        if name == "_run" and variables.get("self") is trainer:
            ckpt_path = variables.get("ckpt_path")
            break
        if name != "_run" and variables.get("trainer") is trainer:
            calls.append((name, variables))
    method = trainer.state.fn.value
    if not calls:
        return HookPosition(method)
    caller, variables = calls[-1]
    hook = variables["hook_name"]
    order = call_order(trainer, hook)
    owner = {
        "_call_callback_hooks": variables.get("callback"),
        "_call_lightning_datamodule_hook": trainer.datamodule,
    }.get(caller, order[-1] if caller == "between_hooks" else trainer.lightning_module)
    turn = next((index for index, other in enumerate(order) if other is owner), len(order))
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    is_in_batch = method == "fit" and trainer.training and batches.started > batches.processed
    return HookPosition(
        method,
        hook,
        calls[0][1]["hook_name"],
        tuple(order[: turn + 1]),
        tuple(variables.get("args", ())),
        in_training_step=is_in_batch and not HookPosition(method, hook).is_ahead("on_train_epoch_start"),
        in_sanity_check=trainer.sanity_checking,
        ckpt_path=ckpt_path,
    )


def call_order(trainer: Trainer, hook: str) -> list[Any]:
    """The owners of a hook, in the order in which Lightning calls them."""
    callbacks, model = list(trainer.callbacks), trainer.lightning_module
    if hook == "on_train_epoch_end":
        last = [callback for callback in callbacks if is_a(callback, "EarlyStopping", "Checkpoint")]
        return [
            *(callback for callback in callbacks if not is_a(callback, "EarlyStopping", "Checkpoint")),
            model,
            *last,
        ]
    owners = [trainer.datamodule, *callbacks, model]
    return [owner for owner in owners if owner is not None and hasattr(owner, hook)] or [model]


def between_hooks(trainer: Trainer, hook_name: str, action: Callable[[], object]) -> None:
    """Run an action once all callbacks and the module have run a hook. `hook_position` finds this frame."""
    try:
        action()
    except SystemExit as stop:
        # A search gave way, and left no trace.
        if is_a(stop, "SIGTERMException") and hook_name == "on_train_epoch_start":
            vars(stop)["position"] = hook_position(trainer)
        raise


def interruption_of(trainer: Trainer) -> BaseException | None:
    """The exception that has ended a fit, for a caller in its `on_exception`."""
    if trainer.state.status != "interrupted" or trainer.state.fn != "fit":
        return None
    return next((found["exception"] for _, found in callers("_interrupt") if found.get("trainer") is trainer), None)


def position_of_stop(trainer: Trainer, exception: BaseException) -> HookPosition | None:
    """Where a fit stands that SIGTERM has ended. After any other exception, a step may be half done."""
    if not is_a(exception, "SIGTERMException") or trainer.sanity_checking:
        return None
    file = Path(traceback.extract_tb(exception.__traceback__)[-1].filename)
    hook = _STOPS.get(file.name) if file.parent.name == "loops" else None
    return vars(exception).get("position") if hook is None else HookPosition("fit", hook)


@contextmanager
def hook_name_kept(model: LightningModule) -> Iterator[None]:
    """Keep the name of the current hook across a rewind to another, as `self.log` goes by it."""
    name = model._current_fx_name
    yield
    model._current_fx_name = name
