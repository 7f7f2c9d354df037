"""The moments at which a snapshot can be taken for a later fit to continue from."""

import threading

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.interpreter import in_signal_handler
from snapshot.adapter.moments import SET_UP, Moment, interruption_of, moment_of, moment_of_stop
from snapshot.adapter.ranks import Ranks
from snapshot.adapter.usage import UsageError
from snapshot.errors import warn
from snapshot.resume import replay
from snapshot.trainer.record import Snapshot

_WAIT_FOR_RANKS = 10  # seconds
_STARTS_AFRESH = (*SET_UP, "configure_optimizers")
_CAPTURE_INSTEAD = "Capture in a hook of the loop, such as on_train_batch_end or on_train_epoch_end."


def moment_to_capture(trainer: Trainer, stored_at: str | None) -> Moment:
    """The moment now. Refuse one that cannot be resumed for a stored snapshot: at the restore it is too late."""
    moment, place = moment_of(trainer), None
    if (exception := interruption_of(trainer)) is not None:
        moment = moment_of_stop(trainer, exception) or Moment(None, "on_exception")
        place = (
            None if moment.method else f"on_exception, as the {type(exception).__name__} may have cut a step in half"
        )
    if moment.method == "fit" and in_signal_handler():
        place = "a signal handler, which may have cut a step in half"
    elif moment.method == "fit" and not moment.hook and threading.current_thread() is not threading.main_thread():
        place = "another thread than the fit's, which goes on meanwhile"
    if stored_at is not None and place is not None:
        raise UsageError(
            f"No fit could continue from a snapshot taken in {place}, so nothing was written to {stored_at}. "
            f"{_CAPTURE_INSTEAD} A signal handler can set a flag for that hook. on_exception works after SIGTERM."
        )
    stop = f"{trainer.global_step} {moment.hook}"
    if stored_at is not None and exception is not None and not Ranks(trainer).are_all_at(stop, _WAIT_FOR_RANKS):
        raise UsageError(
            f"Not all ranks have stopped at step {trainer.global_step}, so nothing was written to {stored_at}. "
            f"Send SIGTERM to all of them. {_CAPTURE_INSTEAD}"
        )
    hook = moment.place
    if stored_at is not None and moment.method == "fit" and hook not in ("", *_STARTS_AFRESH, *replay.RESUMABLE):
        warn(f"No fit can continue from the snapshot at {stored_at}, as it is taken inside {hook}. {_CAPTURE_INSTEAD}")
    return moment


def is_resumable(snapshot: Snapshot, trainer: Trainer) -> bool:
    """Whether a fit continues from the snapshot, rather than starting afresh. Raises if neither would be right."""
    hook = snapshot.loops.hook
    if hook == "on_exception" and interruption_of(trainer) is None:
        warn(
            f"The snapshot at {snapshot.url} was taken in on_exception, where a step may be half done. Its state is "
            f"restored, but a fit from it is not the run that was interrupted. {_CAPTURE_INSTEAD}"
        )
    if hook in (None, "on_exception", *_STARTS_AFRESH):
        return False
    if hook not in replay.RESUMABLE:
        raise UsageError(
            f"The snapshot at {snapshot.url} was taken inside {hook}, and no fit can continue from the middle of that. "
            f"{_CAPTURE_INSTEAD}"
        )
    return True
