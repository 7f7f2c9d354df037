"""Notice that a run has diverged, and take it back.

A high loss alone proves nothing: the batch may be hard, or a term may have been switched on. So a rewind needs weights
that are not finite, or a high loss together with an update that has jolted the weights. A gradient that looks harmful
has the state copied just before its update, so that a bad batch costs only itself.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import attrs
import torch

from snapshot import Error, Snapshot
from snapshot.interface import Ranks, Trainer, Transient, warn
from snapshot.live.run_state import length_of_run
from snapshot.recovery.fallback import Point, cut_rates, load_weights, set_scale
from snapshot.recovery.health import Health, are_lost, steps_done
from snapshot.recovery.spikes import LASTING, NOT_FINITE, SUDDEN, SUSTAINED, History, Peaks

SHARE = 0.003  # of the run's time, for the copies
FEWEST_COPIES = 20  # in a run, however short
PROBATION = 10  # batches that a state must survive before it takes the place of the one before
CALM = 200  # batches after which a run counts as recovered, however it diverges next
READ_EVERY = 4  # updates between two readings of the weights, while nothing is unusual
PATIENCE = 50  # bad batches in a row, after which the weights are suspected however calm they have been
LONGEST_SHARD = 1000  # bad batches more than good ones, and at most an epoch of them
JOLT = 3  # times the largest earlier update
STEEP = 10  # times the largest earlier gradient or update: it may do harm
POISON = 100  # likewise: it does, if only to an optimizer's running means
RUINED = "has led to an update that has ruined the model"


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
    healthy: int = 0  # batches since the last rewind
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


@attrs.frozen
class _Steep:
    """The state before the update of a steep gradient."""

    point: Point
    statistics: Sequence[torch.Tensor]
    was_calm: bool  # nothing had jolted the weights, so any harm is that batch's


class _Batch(NamedTuple):
    """How a batch went, as means over the ranks. A flag holds if it does on any."""

    loss: float
    has_loss: bool
    is_ruined: bool
    is_time_to_copy: bool
    is_last: bool  # of the run
    update: float
    gradient: float


class Owner(Protocol):
    """What the guard needs of the DivergenceRecovery callback."""

    every_n_steps: int | None
    max_retries: int
    lr_factor: float
    events: list[Rewind]
    _course: Course


class Stored(Protocol):
    """What the guard needs of AutoResume, whose snapshots are the last resort."""

    def note_sound_step(self) -> None: ...
    def earlier_snapshot(self) -> Snapshot | None: ...


class Guard(Transient):
    """One fit under DivergenceRecovery. Every rank goes by the same sums, and so makes the same decisions."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer, "callbacks")
        self._every, self._next_time = math.inf, 0.0
        self._trusted: Point | None = None
        self._pending: Point | None = None  # on probation
        self._steep: _Steep | None = None
        self._layout: object = None
        self._loss: float | None = None
        self._losses: list[torch.Tensor] = []  # of this batch's backward passes, until they are read
        self._early_norms: list[float] = []  # of the weights before this batch's update, if they have been read
        self._scaler, self._world_size = trainer.scaler, trainer.world_size
        self._bad_in_a_row = self._surplus = 0  # batches, and how many more have lately been bad than good
        self._has_new_level = False  # a high loss has been taken for usual since the trusted state
        self._is_level_harmful = False
        self._unread = 0  # updates since the weights were read
        self._is_due, self._on_probation, self._since_steep = True, 0, 0
        self._is_proven = False  # whether a step from the first state has gone well

    @property
    def _course(self) -> Course:
        return self._owner._course

    def before_batch(self, owner: Owner, searches: int) -> None:
        """Copy the state if that is due. `configure_callbacks` may have replaced the owner since the set-up."""
        self._owner, trainer = owner, self._trainer
        self._step, self._loss, self._gradient = steps_done(trainer), None, 0.0
        self._losses, self._early_norms = [], []
        # A state from before these changed would undo an unfreeze or a tuned value.
        layout = [(id(each), len(each.param_groups)) for each in trainer.optimizers], searches
        newest = self._pending or self._trusted
        if layout != self._layout or (newest and newest.step > self._step):  # a restore has gone back
            self._start_afresh(layout)
        if self._is_due and not (self._bad_in_a_row and self._trusted):
            self._keep_state()

    def _start_afresh(self, layout: object) -> None:
        if self._trusted is not None:  # otherwise they are from before a restart, and may show a jolt
            self._course.norms = ()
        self._layout, self._is_due = layout, True
        self._trusted = self._pending = self._steep = None
        self._health = Health(self._trainer.lightning_module)
        self._is_automatic = self._trainer.lightning_module.automatic_optimization
        by_length = max(PROBATION, length_of_run(self._trainer).steps // FEWEST_COPIES)
        self._every = self._owner.every_n_steps or min(self._ranks.gather(by_length))

    def _keep_state(self) -> None:
        began = time.perf_counter()
        self._health.look_again()
        norms = self._health.weight_norms()
        self._course.updates = self._course.updates.after(self._update_to(norms))
        self._note_sound_state(norms)
        point = self._point(self._step)
        now = time.perf_counter()
        self._next_time = now + (now - began) / SHARE
        if self._trusted is None:
            self._trusted = point
        else:
            self._pending = point
        self._is_due, self._on_probation = False, 0

    def _point(self, step: int) -> Point:
        course = self._course
        return Point.now(self._trainer, step, course.history, course.gradients, course.updates)

    def _note_sound_state(self, norms: list[float]) -> None:
        statistics = self._health.statistics
        self._statistics = torch._foreach_add(statistics, 0) if statistics else ()
        self._course.norms, self._unread = (norms, 1) if norms else (self._course.norms, self._unread + 1)

    def note_loss(self, loss: torch.Tensor) -> None:
        """Keep the loss of a backward pass, to be read together with the gradient."""
        own = loss.detach().sum() if loss.dim() else loss.detach()
        self._losses.append(own if self._scaler is None else own / self._scaler.scale(torch.ones_like(own)))

    def before_update(self) -> None:
        """Copy the state if the gradient is steep enough to do harm, so that this update alone can be undone.

        In an ordinary step, this is the one wait for the device.
        """
        if self._trusted is None:
            return
        loss, gradient, norms = self._health.read(self._losses, gradients=True, weights=self._unread >= READ_EVERY)
        self._losses, self._early_norms = [], norms or self._early_norms
        if loss is not None:  # a closure that is called again replaces its loss, and a second optimizer's adds to it
            self._loss = loss if self._is_automatic else loss + (self._loss or 0.0)
        if not math.isfinite(gradient) and self._scaler is not None:  # which passes over the update
            return
        self._gradient = max(self._gradient, gradient) if math.isfinite(gradient) else math.inf
        if not self._is_steep(self._gradient):
            return
        if self._steep is not None and (self._steep.point.step == self._step or self._is_jolted):
            return  # of several in a row, the first has done the harm
        if are_lost(norms := norms or self._health.weight_norms()):
            return
        updates, moved = self._course.updates, self._update_to(norms)
        was_calm = not (self._is_jolted or updates.is_rising_by(JOLT) or updates.is_passed_by(moved, JOLT))
        self._steep, self._since_steep = _Steep(self._point(self._step), self._statistics, was_calm), 0

    def _is_steep(self, gradient: float) -> bool:
        return gradient == math.inf or self._course.gradients.is_passed_by(gradient, STEEP)

    @property
    def _is_jolted(self) -> bool:
        updates = self._course.updates
        return updates.is_passed_by(max(updates.latest, default=0), JOLT)

    def _update_to(self, norms: list[float]) -> float:
        """How far the weights have moved since they were last read."""
        before = self._course.norms
        return math.dist(norms, before) if len(norms) == len(before) else 0.0

    def after_batch(self, returned: object, stored: Stored | None) -> None:
        """Judge the batch, and take the run back if it has diverged."""
        if self._trusted is None:  # a resumed run may wake between the two hooks
            return
        course, step, norms = self._course, steps_done(self._trainer), self._early_norms
        has_stepped = step != self._step
        if self._loss is None:  # no update has gone through Lightning
            losses = [returned.detach().float().mean()] if isinstance(returned, torch.Tensor) else self._losses
            self._loss, _, norms = self._health.read(losses, weights=has_stepped)
        batch = self._on_all_ranks(norms)
        if self._is_unusual(batch):
            norms = self._health.weight_norms() if has_stepped else norms
            batch = self._on_all_ranks(norms, has_looked=True)
            if fault := self._fault(batch):
                self._recover(batch, fault, are_lost(norms), stored)
                return
        self._note_healthy(batch.loss, batch.update if has_stepped else None, batch.gradient)
        if has_stepped:
            self._note_sound_state(norms)
            is_old = step - self._trusted.step >= min(self._every, course.eager)
            self._is_due = self._pending is None and (batch.is_time_to_copy or is_old)
        if stored is not None and not course.retries and not self._is_jolted:
            stored.note_sound_step()

    def _is_unusual(self, batch: _Batch) -> bool:
        """Whether the weights must be read after this update. Otherwise the next loss will show any harm."""
        course = self._course
        if batch.is_ruined or batch.is_last or not math.isfinite(batch.loss) or self._is_steep(batch.gradient):
            return True
        return course.healthy < PROBATION or course.history.fault(batch.loss, is_wary=True) is not None

    def _on_all_ranks(self, norms: list[float], *, has_looked: bool = False) -> _Batch:
        trainer, loss, ranks = self._trainer, self._loss or 0.0, self._world_size
        is_suspect = has_looked and not math.isfinite(loss)
        is_ruined = are_lost(norms) or (is_suspect and self._health.has_ruined_batch(trainer))
        is_time = self._owner.every_n_steps is None and time.perf_counter() >= self._next_time
        ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        is_last = ends_last_epoch or self._step + 1 == trainer.max_steps
        own = loss, self._loss is not None, is_ruined, is_time, is_last, self._update_to(norms), self._gradient
        total, losses, ruined, due, last, update, gradient = self._ranks.totals(*own)
        mean = total / losses if losses else math.nan
        return _Batch(mean, bool(losses), bool(ruined), bool(due), bool(last), update / ranks, gradient / ranks)

    def _fault(self, batch: _Batch) -> str | None:
        """How the run has diverged, or None if it has not."""
        course, loss, gradient = self._course, batch.loss, batch.gradient
        is_lost = batch.has_loss and not math.isfinite(loss)
        self._bad_in_a_row += is_lost
        if batch.is_ruined:
            return NOT_FINITE if is_lost else RUINED
        largest = max(batch.update, *course.updates.latest, 0)
        is_poison = course.gradients.is_passed_by(gradient, POISON) and not self._trainer.gradient_clip_val
        if not math.isfinite(loss):  # as for a batch with no labels, unless it has done harm
            is_harmful = course.updates.is_passed_by(largest, POISON) or (is_poison and gradient < math.inf)
            is_lasting = is_lost and self._bad_in_a_row >= (PATIENCE if self._scaler is None else LASTING)
            return NOT_FINITE if is_harmful or is_lasting else None
        is_wary = course.updates.is_passed_by(largest, STEEP) or (course.retries > 1 and course.healthy < PROBATION)
        fault = course.history.fault(loss, is_wary=is_wary)
        if fault is None:
            return None
        is_back_at_once = not course.healthy and course.last_fault in (SUDDEN, SUSTAINED)
        if is_back_at_once and course.retries >= max(1, min(2, self._owner.max_retries)) and not self._is_level_harmful:
            # The weights are good ones, so the loss itself has changed. If that proves harmful, it is a bad shard.
            self._has_new_level = True
            course.forget()
            course.retries = 0
            return None
        is_jolted = course.updates.is_passed_by(largest, JOLT)
        return fault if is_jolted or (is_poison and fault == SUDDEN) else None

    def _note_healthy(self, loss: float, update: float | None, gradient: float) -> None:
        course = self._course
        if math.isfinite(loss):
            course.history = course.history.after(loss)
            self._bad_in_a_row, self._surplus, self._is_level_harmful = 0, max(0, self._surplus - 1), False
        if update is not None:
            course.updates, course.gradients = course.updates.after(update), course.gradients.after(gradient)
        course.healthy += 1
        self._on_probation += not self._bad_in_a_row
        self._since_steep += 1
        if self._since_steep > 2 * LASTING:
            self._steep = None
        if course.healthy % CALM == 0:
            course.retries, course.eager = 0, course.eager * 2
        if self._pending is not None and self._on_probation >= min(PROBATION, course.eager, self._every):
            if not self._is_jolted and not self._is_worse():
                self._trusted, self._is_proven, self._has_new_level = self._pending, True, False
            self._pending = None

    def _is_worse(self) -> bool:
        """Whether the loss is above the trusted state's since a rewind. Such a state must not replace that one."""
        course = self._course
        assert self._trusted is not None
        if not course.retries or not course.history.recent:
            return False
        good = self._trusted.history.level if self._trusted.history.recent else course.history.first[0]
        return max(course.history.recent[-self._on_probation :]) > good

    def _recover(self, batch: _Batch, fault: str, has_lost_weights: bool, stored: Stored | None) -> None:
        owner, course, trainer, loss = self._owner, self._course, self._trainer, batch.loss
        verdicts = self._ranks.gather(self._blame(fault, has_lost_weights))
        can_undo, is_by_itself = all(each[0] for each in verdicts), all(each[1] for each in verdicts)
        self._surplus += 1
        if can_undo and self._is_in_a_bad_shard(batch, fault):
            self._pass_over(loss, fault)
            return
        can_undo = can_undo and self._bad_in_a_row != PATIENCE and not self._has_new_level
        self._is_level_harmful, self._has_new_level = self._is_level_harmful or self._has_new_level, False
        # A bad batch in each epoch is not one divergence that keeps coming back, unless most batches are bad.
        if is_by_itself and course.healthy >= course.retries:
            course.retries = 0
        is_undone = can_undo and course.retries < max(1, owner.max_retries - 1)
        to_step = self._undo_batch() if is_undone else self._rewind(stored)
        # The first loss after a rewind comes from good weights, so the rate cannot have raised it.
        may_be_the_rate = course.healthy > 0 or fault == RUINED
        course.healthy, course.last_fault = 0, fault
        self._steep = None
        self._note_sound_state(self._health.weight_norms())
        step = steps_done(trainer)
        if course.retries >= owner.max_retries:
            raise Diverged(
                f"At step {step} the loss {fault} ({loss:.4g}), and max_retries={owner.max_retries} rewinds in a row "
                f"have not helped. The model has its state of step {to_step}. Check the data and the loss, lower the "
                "learning rate, or raise `max_retries`."
            )
        is_cut = course.retries and may_be_the_rate and not is_undone and course.cuts < owner.max_retries - 1
        factor = owner.lr_factor if is_cut else 1.0
        course.retries += 1
        if factor != 1:
            course.cuts += 1
            cut_rates(trainer, factor)
        owner.events.append(Rewind(step, to_step, loss, fault, factor))
        if trainer.is_global_zero:
            warn(str(owner.events[-1]))

    def _is_in_a_bad_shard(self, batch: _Batch, fault: str) -> bool:
        """Whether good weights have met another batch that is bad by itself, right after the last."""
        is_the_data = fault == NOT_FINITE or batch.gradient == math.inf or (fault == SUDDEN and self._is_level_harmful)
        is_next = self._course.last_fault is not None and not self._course.healthy
        return is_the_data and is_next and not self._is_jolted and self._bad_in_a_row != PATIENCE

    def _pass_over(self, loss: float, fault: str) -> None:
        """Undo one more batch of a bad shard. That is no new rewind, so it has no warning and costs no retry."""
        to_step = self._undo_batch()
        self._steep = None
        self._note_sound_state(self._health.weight_norms())
        if self._surplus > min(self._trainer.num_training_batches, LONGEST_SHARD):
            raise Diverged(
                f"At step {steps_done(self._trainer)} the loss {fault} ({loss:.4g}), as it has for most batches of "
                f"late, so rewinds do not help. The model has its state of step {to_step}. Check the data and the loss."
            )

    def _blame(self, fault: str, has_lost_weights: bool) -> tuple[bool, bool]:
        """Whether undoing a batch may be enough, and whether that batch has nothing to do with the last fault."""
        steep, healthy = self._steep, self._course.healthy
        if steep is None:
            # A loss that stays NaN from the first steps on has no ordinary updates behind it to clear the weights.
            is_early = healthy > 0 and self._bad_in_a_row >= LASTING >= len(self._course.history.recent)
            is_calm = not (self._is_jolted or is_early)
            has_only_statistics = fault == NOT_FINITE and not has_lost_weights and is_calm
            return has_only_statistics, has_only_statistics and healthy > 0
        is_this_batch = steep.point.step == self._step
        can_undo = steep.was_calm or (is_this_batch and fault in (RUINED, NOT_FINITE))
        return can_undo, can_undo and healthy >= (1 if is_this_batch else PROBATION)

    def _go_back_to(self, point: Point) -> None:
        point.put_back(self._trainer)
        self._course.history = point.history
        self._course.gradients, self._course.updates = point.peaks

    def _undo_batch(self) -> int:
        """Go back to just before the harmful batch. Return the step that the state is from."""
        statistics: Sequence[torch.Tensor]
        step, statistics = self._step, self._statistics
        if (steep := self._steep) is not None:
            self._go_back_to(steep.point)
            step, statistics = steep.point.step, steep.statistics
        elif self._trusted is not None:  # a scaler has halved its scale for each batch that it has passed over
            set_scale(self._trainer, (self._pending or self._trusted).scale)
        self._trainer.lightning_module.zero_grad()
        for live, sound in zip(self._health.statistics, statistics, strict=False):
            live.copy_(sound)
        if self._pending is not None and self._pending.step > step:
            self._pending = None
        return step

    def _rewind(self, stored: Stored | None) -> int:
        """Go back to the trusted state, or to a stored one if that has failed too. Return its step."""
        course, trainer = self._course, self._trainer
        assert self._trusted is not None
        self._go_back_to(self._trusted)
        if stored is not None and course.retries and not self._is_proven and self._trusted.step:
            self._is_proven, earlier = True, stored.earlier_snapshot()
            if earlier is not None and load_weights(trainer, earlier):
                course.forget()
                self._trusted = self._point(cast(int, earlier.loops.global_step))
        course.eager = max(1, course.healthy // 8)  # or a fault in every epoch could undo all that the epoch has learnt
        self._pending, self._is_due = None, False
        return self._trusted.step
