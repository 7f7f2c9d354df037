"""Watch a run's updates for harm. Under accumulation, all batches of an update count as one.

A high loss alone proves nothing: the batch may be hard, or a term may have been switched on. So a fault needs weights
that are not finite, or a high loss together with an unusually large update. An ordinary update costs only the reading
of its loss. The norms are read now and then, and whenever the loss is unusual.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch

from snapshot.interface import Ranks, Trainer, do_nothing
from snapshot.recovery.health import (
    LAG,
    LASTING,
    NOT_FINITE,
    RUINED,
    SUDDEN,
    Health,
    History,
    Peaks,
    Reading,
    are_lost,
    distance,
    steps_done,
)

PROBATION = 10  # updates for which a new copy, or a run that has just gone back, is in doubt
READ_EVERY = 50  # updates between two readings of the norms, while nothing is unusual
UNUSUAL = 3  # times the largest earlier update
STEEP = 10  # times the largest earlier gradient or update: it may do harm
POISON = 100  # likewise: it does, if only to an optimizer's running means
SOARING = 2  # times the norm of all weights. Only growth can move them so far, and no pruning or averaging
_UNREAD = Reading()


@attrs.define
class Course:
    """How the run has gone so far. Unlike the states to go back to, it is stored with the run."""

    history: History = History()
    healthy: int = 0  # updates since the last rewind
    retries: int = 0  # rewinds in a row
    last_fault: str | None = None
    eager: float = math.inf  # a shorter interval between states, while the run keeps diverging
    gradients: Peaks = Peaks()
    updates: Peaks = Peaks()  # how far each has changed the norms of the weights
    cuts: int = 0  # of the rates
    norms: Sequence[float] = ()  # of the weights, as they were last read

    @property
    def is_calm(self) -> bool:
        return not self.updates.has_leapt(UNUSUAL)

    def forget(self) -> None:
        """Drop what has been learnt of the usual losses, gradients and updates."""
        self.history, self.gradients, self.updates = History(), Peaks(), Peaks()

    def move_to(self, norms: Sequence[float], steps: int = 1) -> float:
        """How far the weights have moved since they were read so many steps ago. These norms are then the last."""
        before, self.norms = self.norms, norms or self.norms
        # The weights wander, so their move grows with the root of the steps. Take it over a few.
        return distance(norms, before) / math.sqrt(max(1, steps / LASTING))


class Update(NamedTuple):
    """An update that has been looked at, as all ranks have it together. The last four are read if it is unusual."""

    loss: float | None
    gradient: float
    has_norms: bool
    is_time: bool  # for a new copy, on any rank
    is_unusual: bool
    was_calm: bool  # the updates before it
    had_leapt: bool  # likewise
    has_lost_weights: bool = False
    is_ruined: bool = False  # the weights, the running statistics or an optimizer's state
    has_copy: bool = False  # from just before it, on every rank


class Watcher:
    """Reads the updates of one fit, as seldom as it can. Every rank gets the same sums, and so decides alike.

    Attributes:
        usual: The ordinary losses since the last update that was looked at.
        losses: Those of the backward passes of the update under way, until they are read.
        loss: Their sum, once they have been.
        reads_every_gradient: Whether it does, and not only those under an unusual loss.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks, course: Callable[[], Course]) -> None:
        """`course` finds the run's present one, which a restore may replace."""
        self._trainer, self._ranks, self._course, self._scaler = trainer, ranks, course, trainer.scaler
        self.usual: list[float] = []
        self.reads_every_gradient = ranks.is_shared  # as another rank's loss may be unusual
        self._ceiling, self._until_reading = -math.inf, 0
        self._wait_for_losses: Callable[[], object] = do_nothing
        self.begin_update()

    def start(self) -> None:
        """Begin with the model as it is now. The norms from before a restart may show a leap."""
        trainer, course = self._trainer, self._course()
        self.health, self._read_at = Health(trainer.lightning_module), steps_done(trainer)
        (moved,) = self._ranks.totals(course.move_to(self.health.read().norms, steps=READ_EVERY))
        if moved:
            course.updates = course.updates.after(moved / trainer.world_size)
        self._calm_norms = course.norms
        self.begin_update()

    def begin_update(self) -> None:
        self.losses: list[torch.Tensor] = []
        self.loss: float | None = None
        self._reading: Reading | None = None  # from just before the update

    def read_within(self, updates: float) -> None:
        """Plan the next reading of the norms. After a start or a fault, every update is read for a while."""
        course = self._course()
        self._until_reading = int(min(READ_EVERY, updates)) if course.healthy >= PROBATION else 0
        self._ceiling = course.history.ceiling

    def note_sound_weights(self) -> None:
        """Measure from the weights that have just been read and found healthy."""
        course, self._read_at = self._course(), steps_done(self._trainer)
        if course.is_calm:
            self._calm_norms = course.norms

    def note_earlier_weights(self) -> None:
        """Measure from the weights that the model has gone back to, or the way back would count as an update."""
        self._course().norms, self.usual = self.health.read().norms, []
        self._read_at, self._until_reading = steps_done(self._trainer), 0

    def note_loss(self, loss: torch.Tensor) -> None:
        """Keep the loss of a backward pass. It is read just before the update, with the one wait for the device."""
        own = loss.detach().sum() if loss.dim() else loss.detach()
        own = own if self._scaler is None else own / self._scaler.scale(torch.ones_like(own))
        if own.is_cuda:  # sent now, it can be read while the backward pass runs, and the device never stands idle
            own, stream = own.to("cpu", non_blocking=True), torch.cuda.current_stream(own.device)
            self._wait_for_losses = stream.record_event().synchronize
        self.losses.append(own)

    def foresees_harm(self) -> bool:
        """Read the loss just before the update. Return whether that may harm weights that are still good."""
        self._wait_for_losses()
        is_due = self._until_reading <= 1
        reads_gradient = is_due or self.reads_every_gradient
        if reads_gradient or len(self.losses) != 1:
            reading = self.health.read(self.losses, gradients=reads_gradient, weights=is_due)
            losses = reading.losses
        else:  # as nearly always, so this must be quick
            reading, losses = _UNREAD, [self.losses[0].item()]
        if losses:  # a closure that is called again replaces its loss, and a second optimizer's adds to it
            is_first = self.loss is None or self._trainer.lightning_module.automatic_optimization
            self.loss, self.losses = sum(losses, 0.0 if is_first else self.loss or 0.0), []
        is_usual = self.is_usual(self.loss) and not (reading.gradient and self._is_steep(reading.gradient))
        if is_usual and not reads_gradient:
            return False
        if not is_usual and not is_due:
            reading = self.health.read(gradients=True)
        if self._reading is None or not reading.gradient <= self._reading.gradient:
            self._reading = reading
        stands_out = not is_usual and self._course().history.fault(self.loss or 0.0, is_wary=True)
        return bool(stands_out or self._is_steep(reading.gradient)) and not are_lost(reading.norms)

    def passes(self, returned: object) -> bool:
        """After an update, return whether it is so ordinary that it needs no look. Its step has `returned` a loss."""
        if self.loss is None:  # no update has gone through Lightning
            self._wait_for_losses()
            losses = [returned.detach().float().mean()] if isinstance(returned, torch.Tensor) else self.losses
            reading = self.health.read(losses, weights=self._until_reading <= 1)
            self.loss = sum(reading.losses) if losses else None
            self._reading = self._reading or (reading if reading.norms or self._ranks.is_shared else None)
        self._until_reading -= 1
        if self._reading is None and self.loss is not None and self.is_usual(self.loss):
            self.usual.append(self.loss)
            return True
        return False

    def look(self, *, is_time: bool, has_copy: bool) -> Update:
        """Join the ranks' readings of an update. The arguments go with them, which saves the ranks another exchange."""
        trainer, course, reading = self._trainer, self._course(), self._reading or _UNREAD
        unread, self.usual = len(self.usual), []
        moved = course.move_to(reading.norms, steps=steps_done(trainer) - self._read_at)
        own = self.loss or 0.0, self.loss is not None, reading.gradient, moved, self.have_soared(reading.norms)
        total, losses, gradient, moved, have_soared, is_time_on_any = self._ranks.totals(*own, is_time)
        loss, gradient = total / losses if losses else None, gradient / trainer.world_size
        course.updates = course.updates.after(moved / trainer.world_size, unread)
        # Usual losses clear a move, but not a huge one: that may have come last, and one loss can be low by chance.
        if unread >= LASTING and self.is_usual(loss) and not have_soared:
            course.updates = course.updates.after(0.0, LAG)
        is_unusual = not self.is_usual(loss) or self._is_steep(gradient) or are_lost(reading.norms)
        before = course.is_calm, course.updates.has_leapt(STEEP)
        update = Update(loss, gradient, bool(reading.norms), bool(is_time_on_any), is_unusual, *before)
        return self._with_its_harm(update, has_copy) if is_unusual else update

    def _with_its_harm(self, update: Update, has_copy: bool) -> Update:
        trainer, course, norms = self._trainer, self._course(), self.health.read().norms
        is_finite = update.loss is not None and math.isfinite(update.loss + update.gradient)
        is_ruined = not is_finite and self.health.has_ruined_batch(trainer)
        own = are_lost(norms), is_ruined, course.move_to(norms), not has_copy
        lost, ruined, moved, no_copy = self._ranks.totals(*own)
        course.updates = course.updates.after(moved / trainer.world_size)
        return update._replace(has_lost_weights=bool(lost), is_ruined=bool(lost or ruined), has_copy=not no_copy)

    def fault_of(self, update: Update) -> str | None:
        """How an unusual update has harmed the run, or None if it has not."""
        course, loss = self._course(), update.loss
        is_poison = course.gradients.is_passed_by(update.gradient, POISON) and not self._trainer.gradient_clip_val
        if loss is not None and not math.isfinite(loss):  # as for a batch with no labels, unless it has done harm
            has_bad_gradient = is_poison or not math.isfinite(update.gradient)
            return NOT_FINITE if update.is_ruined or has_bad_gradient or course.updates.has_leapt(POISON) else None
        if update.is_ruined or loss is None:
            return RUINED if update.is_ruined else None
        is_wary = course.updates.has_leapt(STEEP) or (course.retries > 1 and course.healthy < PROBATION)
        fault = course.history.fault(loss, is_wary=is_wary)
        return fault if not course.is_calm or (is_poison and fault == SUDDEN) else None

    def have_soared(self, norms: Sequence[float]) -> bool:
        """Whether the weights have grown to several times their size since they were calm, far faster than ever."""
        moved, size = distance(norms, self._calm_norms), max(math.hypot(*self._calm_norms), 1.0)
        return moved > SOARING * size and self._course().updates.is_passed_by(moved, POISON)

    def has_just_leapt(self) -> bool:
        """Whether the last updates, on any rank, have moved the weights so far that the next losses may show harm."""
        course = self._course()
        moved = distance(self.health.read().norms, course.norms)
        return any(self._ranks.gather(course.updates.has_leapt(STEEP) or course.updates.is_passed_by(moved, STEEP)))

    def is_usual(self, loss: float | None) -> bool:
        return loss is not None and -math.inf < loss <= self._ceiling

    def _is_steep(self, gradient: float) -> bool:
        return not math.isfinite(gradient) or self._course().gradients.is_passed_by(gradient, STEEP)
