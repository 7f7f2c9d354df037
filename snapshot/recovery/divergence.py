"""Notice that a run has diverged, and take it back. Under accumulation, all batches of an update count as one.

A high loss alone proves nothing: the batch may be hard, or a term may have been switched on. So a rewind needs weights
that are not finite, or a high loss together with an unusually large update. An ordinary update costs only
the reading of its loss. The norms are read now and then, and whenever the loss is unusual. A gradient that looks
harmful then has the state copied just before its update, so that a bad batch costs only itself.
"""

import enum
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import attrs
import torch

from snapshot import Error, Snapshot
from snapshot.interface import Ranks, RunPatch, Trainer, Transient, warn
from snapshot.live.run_state import is_accumulating, length_of_run, logged_sums
from snapshot.live.side_effects import is_trial_or_replay
from snapshot.recovery.copies import StateCopy, cut_rates, load_weights, mend_logged_means
from snapshot.recovery.health import (
    LAG,
    LASTING,
    NOT_FINITE,
    RUINED,
    SUDDEN,
    WARY,
    Health,
    History,
    Peaks,
    Reading,
    are_lost,
    distance,
    steps_done,
)

SHARE = 0.003  # of the run's time, for the copies
FEWEST_COPIES = 10  # in a run, however short
PROBATION = 10  # updates that a copy must survive before it takes the place of the one before
CALM = 200  # updates after which a run counts as recovered, however it diverges next
READ_EVERY = 50  # updates between two readings of the norms, while nothing is unusual
PATIENCE = 53  # bad updates in a row, after which calm weights are suspected. Few shards end at so odd a number
SPIKES = 3  # in a row, after which either the weights are to blame or the loss itself has changed
LONGEST_SHARD = 1000  # bad updates more than good ones, and at most an epoch of them
UNUSUAL = 3  # times the largest earlier update
STEEP = 10  # times the largest earlier gradient or update: it may do harm
POISON = 100  # likewise: it does, if only to an optimizer's running means
SOARING = 2  # times the norm of all weights. Only growth can move them so far, and no pruning or averaging
_UNREAD = Reading()


class Diverged(Error, RuntimeError):
    """The run has diverged more often in a row than it may."""


@attrs.frozen
class Rewind:
    """One recovery. `lr_factor` is what it multiplied the rates by."""

    step: int
    to_step: int
    loss: float
    reason: str
    lr_factor: float

    def __str__(self) -> str:
        rates = "" if self.lr_factor == 1 else f", at {self.lr_factor:g} times the learning rate"
        return (
            f"At step {self.step} the loss {self.reason} ({self.loss:.4g}). The model and its optimizers have gone "
            f"back to step {self.to_step}, and training goes on with the next batch{rates}."
        )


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

    def forget(self) -> None:
        """Drop what has been learnt of the usual losses, gradients and updates."""
        self.history, self.gradients, self.updates = History(), Peaks(), Peaks()


@attrs.define
class Streak:
    """The bad updates since the last healthy one."""

    length: int = 0
    to_try: tuple[float, str] | None = None  # a loss and its fault, while the trusted copy is to try the next batch
    has_rewound: bool = False  # so the weights are those of the trusted copy
    is_shard: bool = False  # its high loss was taken for usual, and that did harm


class Standing(enum.Enum):
    """What is known of the trusted copy. The first of a fit has served no probation."""

    LEAPT = enum.auto()  # it was taken just after a leap, which no losses have cleared yet
    RESUMED = enum.auto()  # nothing speaks against it, but an earlier snapshot may be better
    GOOD = enum.auto()


class Owner(Protocol):
    """What is needed of the DivergenceRecovery callback."""

    every_n_steps: int | None
    max_retries: int
    lr_factor: float
    events: list[Rewind]
    _course: Course


class ResumableRun(Protocol):
    """What is needed of a fit under AutoResume, whose snapshots are the last resort."""

    check_weights: Callable[[], None]

    def note_sound_step(self) -> None: ...
    def earlier_snapshot(self) -> Snapshot | None: ...


@attrs.define(eq=False)
class _CheckFirst(RunPatch):
    check: Callable[[], None]

    def __call__(self, *args: object, **kwargs: object) -> Any:
        self.check()
        return self.original(*args, **kwargs)


class Rewinder(Transient):
    """One fit under DivergenceRecovery. Every rank goes by the same sums, and so makes the same decisions."""

    def __init__(
        self, trainer: Trainer, searches: Callable[[], int], stored: Callable[[], ResumableRun | None]
    ) -> None:
        """`searches` counts those that callbacks have made, and `stored` finds AutoResume's part in this fit."""
        self._trainer, self._ranks = trainer, Ranks(trainer, "callbacks")
        self._count_searches, self._find_stored, self._scaler = searches, stored, trainer.scaler
        self._trusted: StateCopy | None = None
        self._pending: StateCopy | None = None  # on probation
        self._suspect: StateCopy | None = None  # set aside while the trusted one is tried
        self._layout: tuple[object, ...] = ((),)
        self._next_batch, self._is_copy_due, self._next_time, self._on_probation = 0, True, 0.0, 0
        self._usual: list[float] = []  # the losses since the norms were read
        self._ceiling, self._until_reading = -math.inf, 0
        self._reads_every_gradient = self._ranks.is_shared  # as another rank's loss may be unusual
        self._streak = Streak()
        self._surplus = 0  # how many more updates have lately been bad than good
        self._has_new_level = False  # a high loss has been taken for usual since the trusted copy
        self._logged = logged_sums(trainer)
        self._logged_before: dict[str, dict[str, Any]] = {}  # this update
        self._begin_update()
        _CheckFirst(trainer, trainer, "save_checkpoint", self.check_weights).install()

    @property
    def _course(self) -> Course:
        return self._owner._course

    def _begin_update(self) -> None:
        self._losses: list[torch.Tensor] = []  # of the backward passes, until they are read
        self._loss: float | None = None
        self._reading: Reading | None = None  # from just before the update
        self._undo: StateCopy | None = None  # likewise

    def before_batch(self, owner: Owner, batch_idx: int) -> None:
        """Copy the state if that is due. `configure_callbacks` may have replaced the owner since the set-up."""
        trainer, is_in_turn = self._trainer, batch_idx == self._next_batch
        self._owner, self._next_batch = owner, batch_idx + 1
        if self._logged and not self._losses:  # Lightning replaces the tensors of these sums, so none needs a copy
            self._logged_before = {key: vars(each).copy() for key, each in self._logged.items()}
        groups = [(id(each), len(each.param_groups)) for each in trainer.optimizers]
        if is_in_turn and groups == self._layout[0] and not (self._is_copy_due or self._streak.to_try):
            return
        # A copy from before these changed would undo an unfreeze or a tuned value.
        layout, newest = (groups, self._count_searches()), self._pending or self._trusted
        if layout != self._layout or (newest and newest.step > steps_done(trainer)):  # a restore has gone back
            self._start_afresh(layout)
        if self._streak.to_try and self._trusted and self._suspect is None:
            self._suspect = self._copy()
            self._go_back_to(self._trusted)
        if self._is_copy_due and not (self._streak.length and self._trusted):
            began = time.perf_counter()
            self._health.look_again()
            self._note_statistics()
            self._trusted, self._pending = (self._trusted, self._copy()) if self._trusted else (self._copy(), None)
            self._next_time = began + (time.perf_counter() - began) / SHARE
            self._is_copy_due, self._on_probation = False, -len(self._usual)
            self._plan_next_reading()

    def _start_afresh(self, layout: tuple[object, ...]) -> None:
        trainer, course = self._trainer, self._course
        self._health, self._stored = Health(trainer.lightning_module), self._find_stored()
        if self._stored is not None:
            self._stored.check_weights = partial(self.check_weights, is_for_restart=True)
        self._read_at = steps_done(trainer)
        # The norms from before a restart may show a leap.
        (moved,) = self._ranks.totals(self._move_to(self._health.read().norms, steps=READ_EVERY))
        course.updates = course.updates.after(moved / trainer.world_size) if moved else course.updates
        is_resumed = self._trusted is None and self._stored is not None and self._read_at
        self._standing = Standing.RESUMED if is_resumed else Standing.GOOD
        if course.updates.has_leapt(STEEP):
            self._standing = Standing.LEAPT
        self._layout, self._is_copy_due, self._calm_norms = layout, True, course.norms
        self._trusted = self._pending = self._suspect = self._streak.to_try = None
        by_length = max(PROBATION, length_of_run(trainer).steps // FEWEST_COPIES)
        self._every = self._owner.every_n_steps or min(self._ranks.gather(by_length))
        self._note_statistics()
        self._begin_update()

    def _copy(self, step: int | None = None) -> StateCopy:
        course, step = self._course, steps_done(self._trainer) if step is None else step
        return StateCopy.now(self._trainer, step, course.history.after(*self._usual), course.gradients, course.updates)

    def _note_statistics(self) -> None:
        """Copy BatchNorm's running statistics, which a bad batch ruins before its loss can be seen."""
        statistics = self._health.running_statistics
        self._statistics = torch._foreach_add(statistics, 0) if statistics else ()

    def _plan_next_reading(self) -> None:
        """Read the norms at least when a copy falls due or ends its probation, and always after a start or a fault."""
        assert self._trusted is not None
        trainer, course = self._trainer, self._course
        interval = min(self._every, course.eager)
        if self._pending is None:
            left = interval - (steps_done(trainer) - self._trusted.step)
        else:
            left = min(PROBATION, interval) - self._on_probation
        # The last update of an epoch is read, or `check_weights` would wait for the device a second time.
        batches = trainer.num_training_batches
        of_epoch = (batches - self._next_batch or batches) / trainer.accumulate_grad_batches
        self._until_reading = int(min(READ_EVERY, left, of_epoch)) if course.healthy >= PROBATION else 0
        self._ceiling = course.history.ceiling

    def note_loss(self, loss: torch.Tensor) -> None:
        """Keep the loss of a backward pass. It is read just before the update, with the one wait for the device."""
        own = loss.detach().sum() if loss.dim() else loss.detach()
        self._losses.append(own if self._scaler is None else own / self._scaler.scale(torch.ones_like(own)))

    def before_update(self) -> None:
        """Read the loss. If it is unusual and its gradient steep, copy the state, so that this update can be undone."""
        if self._trusted is None:
            return
        is_due = self._until_reading <= 1
        if is_due or self._reads_every_gradient or len(self._losses) != 1:
            reading = self._health.read(self._losses, gradients=is_due or self._reads_every_gradient, weights=is_due)
            losses = reading.losses
        else:  # as nearly always, so this must be quick
            reading, losses = _UNREAD, [self._losses[0].item()]
        if losses:  # a closure that is called again replaces its loss, and a second optimizer's adds to it
            is_first = self._loss is None or self._trainer.lightning_module.automatic_optimization
            self._loss, self._losses = sum(losses, 0.0 if is_first else self._loss or 0.0), []
        is_usual = self._is_usual(self._loss) and not (reading.gradient and self._is_steep(reading.gradient))
        if is_usual and not (is_due or self._reads_every_gradient):
            return
        if not is_usual and not is_due:
            reading = self._health.read(gradients=True)
        if self._reading is None or not reading.gradient <= self._reading.gradient:
            self._reading = reading
        stands_out = not is_usual and self._course.history.fault(self._loss or 0.0, is_wary=True)
        if self._undo is None and (stands_out or self._is_steep(reading.gradient)) and not are_lost(reading.norms):
            self._undo = self._copy()

    def _is_usual(self, loss: float | None) -> bool:
        return loss is not None and -math.inf < loss <= self._ceiling

    def _is_steep(self, gradient: float) -> bool:
        return not math.isfinite(gradient) or self._course.gradients.is_passed_by(gradient, STEEP)

    def after_batch(self, returned: object) -> None:
        """Judge the update, and take the run back if it has diverged."""
        if self._trusted is None:  # a resumed run may wake between the two hooks
            return
        if self._loss is None:  # no update has gone through Lightning
            if is_accumulating(self._trainer):
                return
            losses = [returned.detach().float().mean()] if isinstance(returned, torch.Tensor) else self._losses
            reading = self._health.read(losses, weights=self._until_reading <= 1)
            self._loss = sum(reading.losses) if losses else None
            self._reading = self._reading or (reading if reading.norms or self._ranks.is_shared else None)
        self._until_reading -= 1
        if self._reading is None and self._loss is not None and self._is_usual(self._loss):
            self._usual.append(self._loss)
        else:
            self._judge()
        if self._statistics and self._suspect is None:
            self._note_statistics()
        self._begin_update()

    def check_weights(self, *, is_for_restart: bool = False) -> None:
        """Before they are validated or saved, see that they are the run's, and that no unread gradient ruined them."""
        if self._trusted is None or is_trial_or_replay(self._trainer) or self._loss is not None:
            return
        with torch.inference_mode(False):
            if self._streak.to_try and self._streak.length == 1:  # they have leapt, and failed at once
                self._rewind(*self._streak.to_try)
            elif self._suspect is not None:  # in the midst of an accumulation. The next batch begins the try anew
                self._undo_update()
            elif is_for_restart and any(self._ranks.gather(self._have_soared(self._health.read().norms))):
                # The next losses would tell, but by then the good copy may have ended with the process.
                self._rewind((math.nan, *self._course.history.recent, *self._usual)[-1], RUINED)
            elif self._ranks.is_shared:  # they have read every gradient
                return
            elif self._usual and are_lost(self._health.read().norms):
                self._rewind(self._usual[-1], RUINED)
            elif self._losses and self._health.has_ruined_batch(self._trainer):  # in the midst of an accumulation
                self._pass_over(math.nan, NOT_FINITE)

    def _judge(self) -> None:
        """Take in the usual losses since the last reading, and then this update's loss and norms."""
        trainer, course, reading = self._trainer, self._course, self._reading or _UNREAD
        usual, self._usual = self._usual, []
        self._note_healthy(usual)
        moved = self._move_to(reading.norms, steps=steps_done(trainer) - self._read_at)
        is_time = self._owner.every_n_steps is None and time.perf_counter() >= self._next_time
        own = self._loss or 0.0, self._loss is not None, reading.gradient, moved, self._have_soared(reading.norms)
        total, losses, gradient, moved, have_soared, is_time_on_any = self._ranks.totals(*own, is_time)
        loss, gradient = total / losses if losses else None, gradient / trainer.world_size
        course.updates = course.updates.after(moved / trainer.world_size, len(usual))
        # Usual losses clear a move, but not a huge one: that may have come last, and one loss can be low by chance.
        if len(usual) >= LASTING and self._is_usual(loss) and not have_soared:
            course.updates = course.updates.after(0.0, LAG)
        is_unusual = not self._is_usual(loss) or self._is_steep(gradient) or are_lost(reading.norms)
        if is_unusual and self._recover_from_harm(loss, gradient):
            return
        if self._streak.to_try:  # the trusted weights do well where the others had failed
            self._rewind(*self._streak.to_try)
            return
        course.gradients = course.gradients.after(gradient, len(usual))
        self._note_healthy([loss] if loss is not None and math.isfinite(loss) else [])
        if reading.norms:
            self._renew_copies(is_time=bool(is_time_on_any))

    def _recover_from_harm(self, loss: float | None, gradient: float) -> bool:
        """Read the weights after an unusual update. Return whether it has done harm, which is then taken back."""
        trainer, course, number = self._trainer, self._course, math.nan if loss is None else loss
        was_calm, has_leapt = not course.updates.has_leapt(UNUSUAL), course.updates.has_leapt(STEEP)
        norms = self._health.read().norms
        is_ruined = not math.isfinite(number + gradient) and self._health.has_ruined_batch(trainer)
        own = are_lost(norms), is_ruined, self._move_to(norms), self._undo is None
        lost, ruined, update, without_copy = self._ranks.totals(*own)
        course.updates = course.updates.after(update / trainer.world_size)
        is_not_finite = loss is not None and not math.isfinite(loss)
        fault = self._fault(loss, gradient, is_ruined=bool(lost or ruined))
        self._streak.length += bool(fault) or is_not_finite
        if fault is not None:
            has_good_weights = not without_copy or (fault == NOT_FINITE and not lost)
            can_undo = has_good_weights and (was_calm or fault in (NOT_FINITE, RUINED))
            self._recover(number, fault, can_undo=can_undo, has_leapt=has_leapt)
        return fault is not None

    def _move_to(self, norms: Sequence[float], steps: int = 1) -> float:
        """How far the weights have moved since they were read so many steps ago. These norms are then the last."""
        before = self._course.norms
        self._course.norms = norms or before
        # The weights wander, so their move grows with the root of the steps. Take it over a few.
        return distance(norms, before) / math.sqrt(max(1, steps / LASTING))

    def _have_soared(self, norms: Sequence[float]) -> bool:
        """Whether the weights have grown to several times their size since they were calm, far faster than ever."""
        moved, size = distance(norms, self._calm_norms), max(math.hypot(*self._calm_norms), 1.0)
        return moved > SOARING * size and self._course.updates.is_passed_by(moved, POISON)

    def _fault(self, loss: float | None, gradient: float, *, is_ruined: bool) -> str | None:
        """How the run has diverged, or None if it has not."""
        course = self._course
        is_poison = course.gradients.is_passed_by(gradient, POISON) and not self._trainer.gradient_clip_val
        if loss is not None and not math.isfinite(loss):  # as for a batch with no labels, unless it has done harm
            is_harmful = is_ruined or is_poison or not math.isfinite(gradient) or course.updates.has_leapt(POISON)
            return NOT_FINITE if is_harmful or self._suspect or self._streak.length + 1 >= PATIENCE else None
        if is_ruined or loss is None:
            return RUINED if is_ruined else None
        if self._streak.to_try:  # do the trusted weights fail as the others did?
            return SUDDEN if loss > self._streak.to_try[0] / WARY and not self._is_usual(loss) else None
        is_wary = course.updates.has_leapt(STEEP) or (course.retries > 1 and course.healthy < PROBATION)
        fault = course.history.fault(loss, is_wary=is_wary)
        return fault if course.updates.has_leapt(UNUSUAL) or (is_poison and fault == SUDDEN) else None

    def _note_healthy(self, losses: list[float]) -> None:
        course = self._course
        if losses:
            self._streak = Streak()
        course.history, self._surplus = course.history.after(*losses), max(0, self._surplus - len(losses))
        if (course.healthy + len(losses)) // CALM > course.healthy // CALM:
            course.retries, course.eager = 0, course.eager * 2
        course.healthy += len(losses)
        self._on_probation += len(losses)

    def _renew_copies(self, *, is_time: bool) -> None:
        """After a healthy update whose weights were read, end the newest copy's probation, and see if one is due."""
        assert self._trusted is not None
        course = self._course
        interval, is_calm = min(self._every, course.eager), not course.updates.has_leapt(UNUSUAL)
        if self._stored is not None and is_calm and not course.retries:
            self._stored.note_sound_step()
        if is_calm:
            self._calm_norms = course.norms
            self._standing = Standing.RESUMED if self._standing is Standing.LEAPT else self._standing
        if self._pending is not None and self._on_probation >= min(PROBATION, interval):
            # Since a rewind, a copy with a higher loss than the trusted one's must not replace that.
            good = max(self._trusted.history.recent[-PROBATION:] or course.history.first[:1])
            if is_calm and not (course.retries and max(course.history.recent[-self._on_probation :]) > good):
                self._trusted, self._standing, self._has_new_level = self._pending, Standing.GOOD, False
            self._pending = None
        is_old = steps_done(self._trainer) - self._trusted.step >= interval
        self._is_copy_due = self._pending is None and (is_time or is_old)
        self._read_at = steps_done(self._trainer)
        self._plan_next_reading()

    def _recover(self, loss: float, fault: str, *, can_undo: bool, has_leapt: bool) -> None:
        """Undo the update if its batch is to blame, and otherwise rewind. Where that is in doubt, try it out."""
        course, streak = self._course, self._streak
        is_spike = fault not in (NOT_FINITE, RUINED)
        keeps_spiking = is_spike and streak.length >= SPIKES and not streak.is_shard
        is_from_good_weights = (streak.has_rewound or self._suspect) and self._standing is not Standing.LEAPT
        # A spike right after a rewind to the state that a restart began with puts that state in doubt.
        is_in_doubt = is_spike and course.retries and not course.healthy and self._standing is not Standing.GOOD
        if keeps_spiking and is_from_good_weights:
            self._accept_level(loss)
        elif not can_undo or is_in_doubt or self._has_new_level or not self._owner.max_retries:
            self._rewind(loss, fault)
        elif self._suspect is None and (keeps_spiking or streak.length == (1 if has_leapt else PATIENCE)):
            self._undo_update()
            streak.to_try = loss, fault
        else:
            self._pass_over(loss, fault)

    def _accept_level(self, loss: float) -> None:
        """Take the loss itself to have changed, as good weights have it too. If that does harm, it is a bad shard."""
        if self._suspect is not None:
            self._undo_update()
        self._pending, self._has_new_level, self._streak = None, True, Streak()
        self._course.forget()
        self._course.retries = 0
        self._plan_next_reading()
        if self._trainer.is_global_zero:
            warn(
                f"At step {steps_done(self._trainer)} the loss is high ({loss:.4g}) with earlier, good weights too. "
                "So it counts as usual from now on, and training goes on. If no change was meant, check the data."
            )

    def _go_back_to(self, copy: StateCopy) -> None:
        course = self._course
        copy.put_back(self._trainer)
        course.history, (course.gradients, course.updates) = copy.history, copy.peaks
        course.norms, self._usual = self._health.read().norms, []
        self._read_at, self._until_reading = steps_done(self._trainer), 0

    def _undo_update(self) -> None:
        """Go back to just before it, with the running statistics from before its forward passes."""
        if copy := self._suspect or self._undo:
            self._go_back_to(copy)
        self._suspect, self._losses = None, []
        self._trainer.lightning_module.zero_grad()
        mend_logged_means(self._logged, self._logged_before)
        for live, sound in zip(self._health.running_statistics, self._statistics, strict=False):
            live.copy_(sound)

    def _pass_over(self, loss: float, fault: str) -> None:
        """Undo a bad batch. A shard of them is one event, and costs no retry."""
        trainer, course = self._trainer, self._course
        to_step = self._undo.step if self._undo else steps_done(trainer)
        self._undo_update()
        self._streak.to_try, self._surplus = None, self._surplus + 1
        if course.healthy or course.last_fault is None:
            self._record(loss, fault, to_step, 1.0)
        if self._surplus > min(trainer.num_training_batches / trainer.accumulate_grad_batches, LONGEST_SHARD):
            raise Diverged(
                f"At step {steps_done(trainer)} the loss {fault} ({loss:.4g}), as it has for most batches of late, so "
                "rewinds do not help. The model has its state from before them. Check the data and the loss."
            )

    def _rewind(self, loss: float, fault: str) -> None:
        """Go back to the trusted copy, or to a stored snapshot if that has failed too."""
        assert self._trusted is not None
        owner, course, trainer = self._owner, self._course, self._trainer
        # The first loss after a rewind comes from good weights, so the rate cannot have raised it.
        may_be_the_rate = course.healthy or fault == RUINED or self._streak.to_try
        self._go_back_to(self._trusted)
        if course.retries and self._standing is not Standing.GOOD:
            earlier = self._stored.earlier_snapshot() if self._stored else None
            if earlier is not None and load_weights(trainer, earlier):
                course.forget()
                course.norms = self._health.read().norms  # or the way back would count as an ordinary update
                self._trusted, self._standing = self._copy(cast(int, earlier.loops.global_step)), Standing.GOOD
            elif self._standing is Standing.RESUMED:  # there is no better one
                self._standing = Standing.GOOD
        self._note_statistics()
        mend_logged_means(self._logged, self._logged_before)
        course.eager = max(1, course.healthy // 8)  # or a fault in every epoch could undo all that the epoch has learnt
        self._pending, self._suspect, self._is_copy_due = None, None, False
        is_shard, self._has_new_level = self._streak.is_shard or self._has_new_level, False
        self._streak = Streak(self._streak.length, has_rewound=True, is_shard=is_shard)
        self._reads_every_gradient = True  # so that the next bad gradient costs only its own update
        if course.retries >= owner.max_retries:
            raise Diverged(
                f"At step {steps_done(trainer)} the loss {fault} ({loss:.4g}), and max_retries={owner.max_retries} "
                f"rewinds in a row have not helped. The model has its state of step {self._trusted.step}. Check the "
                "data and the loss, lower the learning rate, or raise `max_retries`."
            )
        factor = owner.lr_factor if course.retries and may_be_the_rate and course.cuts < owner.max_retries - 1 else 1.0
        course.retries += 1
        if factor != 1:
            course.cuts += 1
            cut_rates(trainer, factor)
        self._record(loss, fault, self._trusted.step, factor)

    def _record(self, loss: float, fault: str, to_step: int, factor: float) -> None:
        self._course.healthy, self._course.last_fault = 0, fault
        self._owner.events.append(Rewind(steps_done(self._trainer), to_step, loss, fault, factor))
        if self._trainer.is_global_zero:
            warn(str(self._owner.events[-1]))
