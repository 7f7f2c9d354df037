"""One start of a script, which may fit several times, and the snapshot that each of its fits goes on from.

The last snapshot of each fit of a Trainer is kept for as long as later fits store theirs. At a restart, each earlier
fit then ends with the state that it had ended with, so the code between the fits does again what it did.
"""

import json
from typing import Any

import attrs

from snapshot import Snapshot, StorageError, UsageError
from snapshot.interface import Ranks, Series, Trainer, Transient, call_off_replay, is_replaying
from snapshot.restart.baseline import Baseline
from snapshot.restart.files import best_checkpoints
from snapshot.restart.settings import ScriptSettings, Values


def stored_state(snapshot: Snapshot | None) -> tuple[Values, dict[str, Values]]:
    """The attributes of the snapshot's AutoResume, and those of all its callbacks."""
    states = snapshot.callbacks.states() if snapshot else {}
    return next((state for state in states.values() if "_tuned" in (state or ())), {}), states


def notes_of(snapshot: Snapshot | None) -> Values:
    return json.loads(stored_state(snapshot)[0].get("_notes") or "{}")


@attrs.define(eq=False)
class Script(Transient):
    """What this start of the script has done before the fit that is next.

    Attributes:
        untuned: The attributes that searches have replaced, as they were before.
        signals: A cluster's warnings that came during a search.
        ends: For each earlier fit of this Trainer, the number of the snapshot that it ended with, if any.
        checkpoints: The best ones of those fits, which the code between the fits may load again at a restart.
        is_passing: Whether the fit at hand only ends as it did before, as the store has snapshots of a later one.
        settings, baseline: What the fit at hand has begun with.
    """

    untuned: dict[str, Any] = attrs.Factory(dict)
    signals: set[int] = attrs.Factory(set)
    ends: list[int | None] = attrs.Factory(list)
    checkpoints: set[str] = attrs.Factory(set)
    is_passing: bool = False
    settings: ScriptSettings = attrs.field(init=False)
    baseline: Baseline = attrs.field(init=False)
    _trainer: object = None
    _is_in_a_fit: bool = False  # or the last one has failed
    _model: object = None

    @property
    def has_fitted(self) -> bool:
        return self._trainer is not None

    def snapshot_to_continue(self, trainer: Trainer, series: Series, ranks: Ranks) -> Snapshot | None:
        """None if the fit is to start from the live objects. All ranks must call this."""
        has_fitted, self.is_passing = self.has_fitted, False
        if trainer is not self._trainer:
            self._trainer, self.ends = trainer, []
        if is_replaying(trainer) and has_fitted and (self._is_in_a_fit or not self.ends):  # restored by hand
            return None
        newest = series.newest(ranks, trainer.global_rank, trainer.world_size)
        if newest is None and series.damaged:
            raise StorageError(
                f"No snapshot in {series.folder.url} is whole. To start afresh, remove them or name another place."
            )
        stored_ends = notes_of(newest).get("ends", [])
        if newest is None or len(stored_ends) < len(self.ends):  # it would undo what the script has done since
            return None
        if is_replaying(trainer) and not has_fitted:
            raise UsageError(
                f"This Trainer is set to continue a run, and AutoResume has another in {series.folder.url}. Restore "
                "only while `snapshot.latest(url)` is None."
            )
        if len(stored_ends) > len(self.ends):
            if (number := stored_ends[len(self.ends)]) is None:
                return None
            with ranks.together(StorageError):
                own = series.read(number, trainer.global_rank, trainer.world_size)
            limits = notes_of(own)["declared"]["trainer"]
            self.is_passing = all(limits[name] == getattr(trainer, name) for name in ("max_epochs", "max_steps"))
            newest = own if self.is_passing else newest
        call_off_replay(trainer)  # of `keep_optimizers`
        return newest

    def begin_fit(self, trainer: Trainer, salt: str | None) -> None:
        """Read what the script begins with. A later fit goes by the model as it was before the first changed it."""
        is_same_model = self._model is trainer.lightning_module
        if not is_same_model:
            self.baseline = Baseline(salt)
        settings = ScriptSettings.of(trainer, self.untuned, self.baseline)
        if is_same_model:
            last = self.settings
            settings.attributes, settings.numbers, settings.origin = last.attributes, last.numbers, last.origin
            settings.built = last.built if self._is_in_a_fit else {}  # another attempt goes by what the first built
        self.settings, self._model, self._is_in_a_fit = settings, trainer.lightning_module, True

    def end_fit(self, trainer: Trainer, last_snapshot: int | None) -> None:
        self.checkpoints.update(best_checkpoints(trainer))
        self.ends, self._is_in_a_fit = [*self.ends, last_snapshot], False
