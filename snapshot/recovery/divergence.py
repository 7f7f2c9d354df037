"""Take a run back after a harmful update: by that one update if its batch is to blame, and otherwise to a good copy.

An update that looks harmful has the state copied just before it, so that a bad batch costs only itself. Where it is in
doubt whether the batches or the weights are to blame, the good copy tries the next batch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import attrs
import torch
from torch.nn.parameter import is_lazy

from snapshot import Error, Snapshot
from snapshot.interface import Ranks, RunPatch, Trainer, Transient, warn
from snapshot.live.run_state import is_accumulating, length_of_run
from snapshot.live.side_effects import is_trial_or_replay
from snapshot.recovery.copies import Copies, SetBetweenEpochs, Standing, StateCopy, cut_rates, layers_of, load_weights
from snapshot.recovery.forward_undo import ForwardUndo
from snapshot.recovery.health import NOT_FINITE, RUINED, SUDDEN, WARY, Peaks, are_lost, steps_done
from snapshot.recovery.numerical_errors import is_for_a_nan
from snapshot.recovery.out_of_memory import first_line_of
from snapshot.recovery.updates import POISON, PROBATION, STEEP, Course, Update, Watcher

FEWEST_COPIES = 10  # in a run, however short
CALM = 200  # updates after which a run counts as recovered, however it diverges next
PATIENCE = 53  # bad updates in a row, after which calm weights are suspected. Few shards end at so odd a number
SPIKES = 3  # in a row, after which either the weights are to blame or the loss itself has changed
# The bad updates may outnumber the good ones by an epoch's length, within these bounds.
LEAST_SURPLUS, MOST_SURPLUS = 20, 1000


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
class Streak:
    """The bad updates since the last healthy one."""

    length: int = 0
    to_try: tuple[float, str] | None = None  # a loss and its fault, while the trusted copy is to try the next batch
    has_rewound: bool = False  # so the weights are those of the trusted copy
    is_shard: bool = False  # its high loss was taken for usual, and that did harm


class RewindingCallback:
    """What is needed of the DivergenceRecovery callback, and the class by which a search knows it."""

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


@attrs.define(eq=False)
class _NanForError(RunPatch):
    """Where other code gives NaN, torch's distributions and `BCELoss` raise. Such a step gets a NaN loss too."""

    has_had_a_loss: Callable[[], bool]
    has_warned: bool = False

    def __call__(self, *args: object, **kwargs: object) -> Any:
        try:
            return self.original(*args, **kwargs)
        except Exception as error:
            trainer, model = self.trainer, self.trainer.lightning_module
            can_go_on = model.automatic_optimization and self.has_had_a_loss() and not is_trial_or_replay(trainer)
            if not (can_go_on and is_for_a_nan(error, model)):
                raise
            if not self.has_warned:
                warn(f"At step {trainer.global_step}, this error counts as a NaN loss: {first_line_of(error)}")
            self.has_warned = True
        trained = (each for group in trainer.optimizers[0].param_groups for each in group["params"])
        return [each for each in trained if each.requires_grad][-1].sum() * math.nan


class Rewinder(Transient):
    """One fit under DivergenceRecovery. It decides what to do about the faults that its `Watcher` sees."""

    def __init__(
        self, trainer: Trainer, searches: Callable[[], int], stored: Callable[[], ResumableRun | None]
    ) -> None:
        """`searches` counts those that callbacks have made, and `stored` finds AutoResume's part in this fit."""
        self._trainer, self._ranks = trainer, Ranks(trainer, "callbacks")
        self._count_searches, self._find_stored = searches, stored
        self._watcher = Watcher(trainer, self._ranks, lambda: self._course)
        self._has_begun = self._has_had_backward = self._was_lazy = False
        self._undo: StateCopy | None = None  # from just before the update under way
        self._suspect: StateCopy | None = None  # set aside while the trusted one is tried
        self._layout: tuple[object, ...] = ((),)
        self._next_batch, self._streak = 0, Streak()
        self._between_epochs = SetBetweenEpochs()
        self._surplus = 0  # how many more updates have lately been bad than good
        _CheckFirst(trainer, trainer, "save_checkpoint", self.check_weights).install()
        if not self._ranks.is_shared:  # the others would wait for this one's gradients
            _NanForError(trainer, trainer.strategy, "training_step", self._has_had_a_loss).install()

    def _has_had_a_loss(self) -> bool:
        return self._has_begun and bool(self._course.history.recent or self._owner.events)

    @property
    def _course(self) -> Course:
        return self._owner._course

    @property
    def _most_surplus(self) -> int:
        epoch = self._trainer.num_training_batches / self._trainer.accumulate_grad_batches
        return int(min(max(epoch, LEAST_SURPLUS), MOST_SURPLUS))

    @property
    def _patience(self) -> int:
        """The weights are suspected before the run is given up."""
        return min(PATIENCE, self._most_surplus - 1)

    def before_batch(self, owner: RewindingCallback, batch_idx: int) -> None:
        """Copy the state if that is due. `configure_callbacks` may have replaced the owner since the set-up."""
        trainer, is_in_turn = self._trainer, batch_idx == self._next_batch
        self._owner, self._next_batch, self._has_had_backward = owner, batch_idx + 1, False
        if self._has_begun:
            self._forward.finish()
        if self._between_epochs.is_under_way:
            self._between_epochs.end(steps_done(trainer))
        groups = [(id(each), len(each.param_groups)) for each in trainer.optimizers]
        may_have_changed = not is_in_turn or groups != self._layout[0] or self._was_lazy
        if may_have_changed or self._copies.is_due or self._streak.to_try:
            self._was_lazy = False
            layers = self._ranks.gather(layers_of(trainer.lightning_module))
            self._keep_up_copies((groups, self._count_searches(), layers))
        if self._suspect is None and not self._watcher.losses:
            self._forward.note()
        if self._suspect is None and self._streak.to_try:
            self._suspect = self._copy()
            self._go_back_to(self._copies.trusted)

    def _keep_up_copies(self, layout: tuple[object, ...]) -> None:
        """A copy from before a change of the `layout` would undo an unfreeze, a tuned value or a new layer.

        The last is the lesser loss while the weights are in doubt.
        """
        is_new = layout[:2] != self._layout[:2] or (layout != self._layout and not self._watcher.has_just_leapt())
        if is_new or self._copies.newest.step > steps_done(self._trainer):  # a restore has gone back
            self._start_afresh(layout)
        elif self._copies.is_due and not self._streak.length:
            self._watcher.health.look_again()
            self._copies.add(unread=len(self._watcher.usual))
        else:
            return
        self._forward = ForwardUndo(self._trainer, self._watcher.health)  # the model may have other layers by now
        self._plan_next_reading()

    def _start_afresh(self, layout: tuple[object, ...]) -> None:
        trainer, self._stored = self._trainer, self._find_stored()
        if self._has_begun and self._has_ruined_weights():
            raise Diverged(
                f"At step {steps_done(trainer)} the weights are not finite, and no copy can be put back, as an "
                "unfreeze, a search or a new layer has just changed the run. Check the hooks that change the weights."
            )
        if self._stored is not None:
            self._stored.check_weights = partial(self.check_weights, is_for_restart=True)
        self._watcher.start()
        if self._has_begun and layout[1:] != self._layout[1:]:  # a search may have raised the rate on purpose
            self._course.updates = Peaks()
        self._own_nans = self._watcher.health.with_nans()  # which may stand for a value that is not set
        is_resumed = not self._has_begun and self._stored is not None and steps_done(trainer)
        standing = Standing.RESUMED if is_resumed else Standing.GOOD
        if self._course.updates.has_leapt(STEEP):
            standing = Standing.LEAPT
        by_length = max(PROBATION, length_of_run(trainer).steps // FEWEST_COPIES)
        every = self._owner.every_n_steps or min(self._ranks.gather(by_length))
        self._copies = Copies(self._copy, every, standing)
        self._layout, self._has_begun = layout, True
        self._was_lazy = any(self._ranks.gather(any(map(is_lazy, trainer.lightning_module.parameters()))))
        self._undo = self._suspect = self._streak.to_try = None

    def _copy(self, step: int | None = None) -> StateCopy:
        course, step = self._course, steps_done(self._trainer) if step is None else step
        history = course.history.after(*self._watcher.usual)
        return StateCopy.now(self._trainer, step, history, course.gradients, course.updates)

    def _plan_next_reading(self) -> None:
        trainer, batches = self._trainer, self._trainer.num_training_batches
        # The last update of an epoch is read, so that a bad gradient there costs no rewind before the validation.
        of_epoch = (batches - self._next_batch or batches) / trainer.accumulate_grad_batches
        self._watcher.read_within(min(self._copies.updates_left(self._course, steps_done(trainer)), of_epoch))

    def note_loss(self, loss: torch.Tensor) -> None:
        self._has_had_backward = True
        self._watcher.note_loss(loss)

    def before_update(self) -> None:
        """If the update looks harmful, copy the state, so that it can be undone."""
        if self._has_begun and self._watcher.foresees_harm() and self._undo is None:
            self._undo = self._copy()

    def after_batch(self, returned: object) -> None:
        """Judge the update, and take the run back if it has diverged."""
        if not self._has_begun:  # a resumed run may wake between the two hooks
            return
        if not self._has_had_backward and self._trainer.lightning_module.automatic_optimization:
            returned = torch.tensor(math.nan) if self._mend_statistics() else None
        if self._watcher.loss is None and is_accumulating(self._trainer):
            return
        if not self._watcher.passes(returned):
            self._judge()
        self._watcher.begin_update()
        self._undo = None

    def _mend_statistics(self) -> bool:
        """Undo a batch with no backward pass, if it has ruined the running statistics. Return whether it has.

        No loss of an update would show that. Such are a batch whose step returns None, and those of SWA's last epoch.
        """
        is_ruined = self._forward.has_statistics and any(self._ranks.gather(self._forward.has_been_ruined()))
        if is_ruined:
            self._forward.undo()
        if self._has_lasting_harm():
            self._rewind(math.nan, NOT_FINITE)
            return True
        if is_ruined:
            self._record_bad_batch(math.nan, NOT_FINITE, steps_done(self._trainer))
        return is_ruined

    def _has_lasting_harm(self) -> bool:
        """Whether a batch that has been undone has left a NaN, as it may in a tensor that is too large to copy."""
        return any(self._ranks.gather(bool(self._watcher.health.with_nans() - self._own_nans)))

    def leave_the_batches(self) -> None:
        """Before the hooks of a validation, or of the end of an epoch."""
        self.check_weights()
        if self._has_begun and not is_trial_or_replay(self._trainer):
            self._between_epochs.begin(self._trainer.lightning_module)

    def check_weights(self, *, is_for_restart: bool = False) -> None:
        """Before they are validated or saved, see that they are the run's, and that no gradient or hook ruined them."""
        watcher = self._watcher
        if not self._has_begun or is_trial_or_replay(self._trainer) or watcher.loss is not None:
            return
        with torch.inference_mode(False):
            self._forward.finish()
            if self._streak.to_try and self._streak.length < SPIKES:  # they have leapt, and failed at once
                self._rewind(*self._streak.to_try)
            elif self._suspect is not None:  # in the midst of an accumulation. The next batch begins the try anew
                self._undo_update()
            elif self._has_ruined_weights(is_for_restart=is_for_restart):
                self._rewind((math.nan, *self._course.history.recent, *watcher.usual)[-1], RUINED)
            elif self._ranks.is_shared:  # they read every gradient before its update
                return
            elif watcher.losses and watcher.health.has_ruined_batch(self._trainer):  # in the midst of an accumulation
                self._pass_over(math.nan, NOT_FINITE)
            self._forward.finish()

    def _has_ruined_weights(self, *, is_for_restart: bool = False) -> bool:
        """Whether any rank's are lost. For a restart, weights that have soared count too.

        The next losses would tell of those, but by then the good copy may have ended with the process.
        """
        norms = self._watcher.health.read().norms
        return any(self._ranks.gather(are_lost(norms) or (is_for_restart and self._watcher.have_soared(norms))))

    def _judge(self) -> None:
        """Take in the usual losses since the last reading, and then this update's loss and norms."""
        course, usual = self._course, self._watcher.usual
        self._note_healthy(usual)
        is_time = self._owner.every_n_steps is None and self._copies.is_time
        update = self._watcher.look(is_time=is_time, has_copy=self._undo is not None)
        losses = [] if update.loss is None else [update.loss]
        fault = self._fault_of(update) if update.is_unusual else None
        self._streak.length += bool(fault) or not math.isfinite(sum(losses))
        if fault is not None:
            self._recover(update, fault)
        elif self._streak.to_try:  # the trusted weights do well where the others had failed
            self._rewind(*self._streak.to_try)
        else:
            course.gradients = course.gradients.after(update.gradient, len(usual))
            self._note_healthy(list(filter(math.isfinite, losses)))
            if update.has_norms:
                self._note_sound_weights(is_time=update.is_time)

    def _fault_of(self, update: Update) -> str | None:
        """What the watcher makes of an unusual update, unless the bad ones before it tell more."""
        loss, streak = update.loss, self._streak
        if loss is not None and not math.isfinite(loss):
            if self._suspect or streak.length + 1 >= self._patience:
                return NOT_FINITE
        elif loss is not None and streak.to_try and not update.is_ruined:  # do the trusted weights fail as well?
            return SUDDEN if loss > streak.to_try[0] / WARY and not self._watcher.is_usual(loss) else None
        return self._watcher.fault_of(update)

    def _note_healthy(self, losses: list[float]) -> None:
        course = self._course
        if losses:
            self._streak = Streak()
        course.history, self._surplus = course.history.after(*losses), max(0, self._surplus - len(losses))
        if (course.healthy + len(losses)) // CALM > course.healthy // CALM:
            course.retries, course.eager = 0, course.eager * 2
        course.healthy += len(losses)
        self._copies.on_probation += len(losses)

    def _note_sound_weights(self, *, is_time: bool) -> None:
        course = self._course
        if self._stored is not None and course.is_calm and not course.retries:
            self._stored.note_sound_step()
        self._watcher.note_sound_weights()
        self._copies.renew(course, steps_done(self._trainer), is_time=is_time)
        self._plan_next_reading()

    def _recover(self, update: Update, fault: str) -> None:
        """Undo the update if its batch is to blame, and otherwise rewind. Where that is in doubt, try it out."""
        course, streak, standing = self._course, self._streak, self._copies.standing
        loss, is_spike = math.nan if update.loss is None else update.loss, fault not in (NOT_FINITE, RUINED)
        has_good_weights = update.has_copy or (fault == NOT_FINITE and not update.has_lost_weights)
        can_undo = has_good_weights and (update.was_calm or not is_spike)
        keeps_spiking = is_spike and streak.length >= SPIKES and not streak.is_shard
        is_from_good_weights = (streak.has_rewound or self._suspect) and standing is not Standing.LEAPT
        # A spike right after a rewind to the state that a restart began with puts that state in doubt.
        is_in_doubt = is_spike and course.retries and not course.healthy and standing is not Standing.GOOD
        if keeps_spiking and is_from_good_weights:
            self._accept_level(loss)
        elif not can_undo or is_in_doubt or self._copies.has_new_level or not self._owner.max_retries:
            self._rewind(loss, fault)
        elif self._suspect is None and (keeps_spiking or streak.length == self._patience_after(update)):
            self._undo_update()
            streak.to_try = loss, fault
        else:
            self._pass_over(loss, fault)

    def _patience_after(self, update: Update) -> int:
        """A healthy run's updates may grow tenfold as it gets going, so only a far larger leap is suspected at once."""
        if not update.had_leapt:
            return self._patience
        return 1 if self._course.updates.has_leapt(POISON) else 2

    def _accept_level(self, loss: float) -> None:
        """Take the loss itself to have changed, as good weights have it too. If that does harm, it is a bad shard."""
        if self._suspect is not None:
            self._undo_update()
        self._copies.pending, self._copies.has_new_level, self._streak = None, True, Streak()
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
        copy.put_back(self._trainer, self._between_epochs)
        course.history, (course.gradients, course.updates) = copy.history, copy.peaks
        self._watcher.note_earlier_weights()

    def _undo_update(self) -> None:
        """Go back to just before it, and to before its forward passes."""
        if copy := self._suspect or self._undo:
            self._go_back_to(copy)
        self._suspect, self._watcher.losses = None, []
        self._trainer.lightning_module.zero_grad()
        self._forward.undo()

    def _pass_over(self, loss: float, fault: str) -> None:
        """Undo a bad batch, which costs no retry."""
        trainer = self._trainer
        to_step = self._undo.step if self._undo else steps_done(trainer)
        self._undo_update()
        if self._has_lasting_harm():
            self._rewind(loss, fault)
            return
        self._streak.to_try, self._surplus = None, self._surplus + 1
        self._record_bad_batch(loss, fault, to_step)
        if self._surplus > self._most_surplus:
            raise Diverged(
                f"At step {steps_done(trainer)} the loss {fault} ({loss:.4g}), as it has for most batches of late, so "
                "rewinds do not help. The model has its state from before them. Check the data and the loss."
            )

    def _rewind(self, loss: float, fault: str) -> None:
        """Go back to the trusted copy, or to a stored snapshot if that has failed too."""
        owner, course, trainer, copies = self._owner, self._course, self._trainer, self._copies
        # The first loss after a rewind comes from good weights, so the rate cannot have raised it.
        may_be_the_rate = course.healthy or fault == RUINED or self._streak.to_try
        self._go_back_to(copies.trusted)
        if course.retries and copies.standing is not Standing.GOOD:
            self._try_earlier_snapshot()
        self._forward.mend_logged_means()
        self._forward.note()
        course.eager = max(1, course.healthy // 8)  # or a fault in every epoch could undo all that the epoch has learnt
        is_shard = self._streak.is_shard or copies.has_new_level
        copies.pending, copies.is_due, copies.has_new_level = None, False, False
        self._suspect, self._streak = None, Streak(self._streak.length, has_rewound=True, is_shard=is_shard)
        self._watcher.reads_every_gradient = True  # so that the next bad gradient costs only its own update
        if course.retries >= owner.max_retries:
            raise Diverged(
                f"At step {steps_done(trainer)} the loss {fault} ({loss:.4g}), and max_retries={owner.max_retries} "
                f"rewinds in a row have not helped. The model has its state of step {copies.trusted.step}. Check the "
                "data and the loss, lower the learning rate, or raise `max_retries`."
            )
        factor = owner.lr_factor if course.retries and may_be_the_rate and course.cuts < owner.max_retries - 1 else 1.0
        course.retries += 1
        if factor != 1:
            course.cuts += 1
            cut_rates(trainer, factor)
        self._record(loss, fault, copies.trusted.step, factor)

    def _try_earlier_snapshot(self) -> None:
        copies, earlier = self._copies, self._stored.earlier_snapshot() if self._stored else None
        if earlier is not None and load_weights(self._trainer, earlier):
            self._course.forget()
            self._watcher.note_earlier_weights()
            copies.trusted, copies.standing = self._copy(cast(int, earlier.loops.global_step)), Standing.GOOD
        elif copies.standing is Standing.RESUMED:  # there is no better one
            copies.standing = Standing.GOOD

    def _record_bad_batch(self, loss: float, fault: str, to_step: int) -> None:
        """A shard of them is one event."""
        if self._course.healthy or self._course.last_fault is None:
            self._record(loss, fault, to_step, 1.0)

    def _record(self, loss: float, fault: str, to_step: int, factor: float) -> None:
        self._course.healthy, self._course.last_fault = 0, fault
        self._owner.events.append(Rewind(steps_done(self._trainer), to_step, loss, fault, factor))
        if self._trainer.is_global_zero:
            warn(str(self._owner.events[-1]))
