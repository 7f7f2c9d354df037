"""Edits of a run in which StochasticWeightAveraging has begun, and so has taken over the schedule."""

from typing import Any, cast

from snapshot import Snapshot, UsageError
from snapshot.interface import Stage, Trainer
from snapshot.live.run_state import change_setting
from snapshot.restart.length import ACCUMULATION
from snapshot.restart.script import Values


class Averaging:
    """The stored states of such callbacks, each with the callback that this start has for it, or None."""

    def __init__(self, snapshot: Snapshot, states: dict[str, Values], by_stored_name: dict[str, Any]) -> None:
        self._epoch = cast(int, snapshot.loops.current_epoch)
        pairs = [(states.get(name) or {}, callback) for name, callback in by_stored_name.items()]
        self._begun = [(state, each) for state, each in pairs if "_swa_epoch_start" in state and state["_initialized"]]

    def check(self, url: str) -> None:
        for state, callback in self._begun:
            if callback is None or callback.swa_start > self._epoch:
                raise UsageError(
                    f"The run in {url} cannot go on with these edits: StochasticWeightAveraging has begun, and would "
                    f"now be gone or begin later. Keep it, with swa_epoch_start={state['_swa_epoch_start']}, or give "
                    "AutoResume another `url` for a new run."
                )

    def follow(self, trainer: Trainer) -> None:
        """Undo what it has set up for its epoch for BatchNorm, if that is no longer the last. Only its end would."""
        for state, callback in self._begun:
            own = state.get("_accumulate_grad_batches", trainer.accumulate_grad_batches)
            is_set_up = self._epoch >= state["_max_epochs"] and own != trainer.accumulate_grad_batches
            if is_set_up and callback._max_epochs != state["_max_epochs"]:
                change_setting(trainer, ACCUMULATION, own)
                trainer.fit_loop._skip_backward = False
                Stage(trainer, "train").recount()
                callback.reset_momenta()
