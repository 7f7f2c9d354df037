"""Carry out the efficient search within its budget and its time, and make the results for the size and the rate."""

import math

import attrs

from finders.batch_size.efficient import LONGER, EfficientSearch
from finders.batch_size.miniatures import Miniatures
from finders.batch_size.reasons import rate_reason, size_reason
from finders.batch_size.result import BatchSizeResult
from finders.common.curves import QualityTrial, in_trials_of
from finders.common.errors import SearchError
from finders.common.finder import Call
from finders.learning_rate.evidence import RateTrial, Sweep
from finders.learning_rate.options import RATE_DEFAULTS, RateOptions
from finders.learning_rate.result import LearningRateResult
from finders.trial.runs import FEWEST_STEPS
from finders.trial.session import Session
from finders.trial.stopping import OutOfTime
from snapshot.interface import is_a, warn

_USUAL_SHARE = 1 / 8  # of the run, for each trial
_USUAL_TRIALS, _USUAL_LONGER_TRIALS = 7, 2


class JointSearch:
    """Runs `EfficientSearch`. `is_own` is False if it cannot start at the user's size: too large, or not allowed."""

    def __init__(self, session: Session, miniatures: Miniatures, is_own: bool, call: Call) -> None:
        self._session, self._miniatures, self._call = session, miniatures, call
        self._runs = miniatures.shortened_runs
        options = miniatures.rate_options
        # Whoever asks for a rule or for trials of some length gets them, after this search.
        is_usual = options.rule == "trials" and options.num_training == RATE_DEFAULTS.num_training
        self._gives_the_rate = call.options_of(RateOptions) is not None and is_usual
        if self._gives_the_rate and call.will_apply(RateOptions):
            miniatures.rate_runner.check_can_apply()
        self._bounds = options.min_lr or 0.0, options.max_lr or math.inf
        self._is_own = is_own and self._bounds[0] <= miniatures.own_rate <= self._bounds[1]
        self._finished: EfficientSearch | None = None
        self._running: EfficientSearch | None = None
        self.cut_short = False

    @property
    def search(self) -> EfficientSearch | None:
        """The search to answer from, or None until one has finished a trial."""
        return next((each for each in (self._finished, self._running) if each is not None and each.outcomes), None)

    def run(self, samples_a_second: float) -> None:
        miniatures = self._miniatures
        try:
            miniatures.measure_run()
            for share in self._shares(samples_a_second):
                self._running = EfficientSearch(miniatures, miniatures.size, miniatures.own_rate, share, self._bounds)
                self._running.run()
                self._finished = self._running
        except OutOfTime:
            self.cut_short = True
        if not self.cut_short and self.search is not None and self.search.best_rate.loss == math.inf:
            raise SearchError(
                f"The {self._runs.judge.name} is not finite at any rate from {self.search.by_rate[0].rate:.3g} to "
                f"{self.search.by_rate[-1].rate:.3g}. Check the data, and that `training_step` returns the loss."
            )

    def _shares(self, samples_a_second: float) -> list[float]:
        """Return each search's trial length, as a share of the run. If time is short, quicker searches go first."""
        runs, session = self._runs, self._session
        share = runs.budget / (_USUAL_TRIALS + _USUAL_LONGER_TRIALS * LONGER)
        share = min(share, 1.0 if self._call.aims.budget else _USUAL_SHARE)
        share = min(1.0, max(share, FEWEST_STEPS / runs.steps))
        longer = _USUAL_LONGER_TRIALS * runs.cost(min(1.0, LONGER * share)) if self._miniatures.has_monitor else 0
        plan = f"Tuning by {runs.judge.name}, {in_trials_of(share)}"
        seconds = runs.announce(plan, _USUAL_TRIALS * runs.cost(share) + longer, samples_a_second)
        left = min(session.ranks.gather(session.deadline.seconds_left))
        shares = [share]
        while seconds > left and shares[0] / 3 * runs.steps >= 4 * FEWEST_STEPS:
            shares.insert(0, shares[0] / 3)
            seconds /= 3
        return shares

    def best_so_far(self) -> str | None:
        if (search := self.search) is None:
            return None
        reason = rate_reason(search, self._runs.judge, self._miniatures.reached, self._is_own)
        return f"Batch size {search.size}, learning rate {search.rate:.3g}. {reason}"

    def size_reason(self) -> str:
        if self.search is None:
            return f"It fits, and {self._why_untried}"
        return size_reason(self.search, self._runs.judge, self._miniatures.steps, self._is_own)

    def added_to(self, result: BatchSizeResult) -> BatchSizeResult:
        runs, search, notes = self._runs, self.search, list(result.notes)
        result = attrs.evolve(result, rate_result=self._rate_result() if self._gives_the_rate else None)
        if search is None:
            return result
        if self._call.options_of(RateOptions) is None and search.size != self._miniatures.size:
            notes.append(f"It was judged at a rate of {search.rate:.3g}. At yours it may do worse, so tune that too.")
            callbacks = self._session.trainer.callbacks
            if self._call.applies and not any(is_a(each, "LearningRateFinder", "Finetuning") for each in callbacks):
                warn(f"The batch size is now {search.size}. {notes[-1]}")
        if not runs.has_an_end:
            notes.append(f"The run has no set end, and was taken to be {runs.steps:,} steps long.")
        return attrs.evolve(
            result,
            notes=tuple(notes),
            planned_steps=self._miniatures.steps(search.size) if runs.has_an_end else None,
            quality_trials=self._trials(search),
            learning_rate=search.rate,
            monitor=runs.judge.monitor,
        )

    @property
    def _why_untried(self) -> str:
        return f"the {'time' if self.cut_short else 'budget'} ran out before the first trial was done."

    def _trials(self, search: EfficientSearch) -> tuple[QualityTrial, ...]:
        miniatures, start, followed = self._miniatures, (search.own.size, search.own.rate), self._runs.followed
        roles = dict.fromkeys((search.rate_bound, search.size_bound), "bound")
        roles |= dict.fromkeys((search.chosen, search.longer), "bound" if search.is_outdone else "best")
        roles |= {each: "yours" for each in search.outcomes if self._is_own and (each.size, each.rate) == start}
        trials = [miniatures.as_trial(each, search.shortfall(each), roles.get(each, "")) for each in search.outcomes]
        if followed is not None:
            share, curve = followed.steps / self._runs.steps, followed.curve
            trials.append(QualityTrial(*start, followed.steps, followed.score, 0.0, start[0], share, curve, "yours"))
        return tuple(trials)

    def _rate_result(self) -> LearningRateResult:
        miniatures, search, judge = self._miniatures, self.search, self._runs.judge
        if search is None:
            reason = f"It is the current rate: {self._why_untried}"
            untried = miniatures.rate_runner.answer(miniatures.own_rate, reason, to_apply=False)
            return attrs.evolve(untried, tried=False, confident=False, cut_short=self.cut_short)
        trials = self._trials(search)
        scores = tuple(judge.as_loss(each.loss) for each in search.by_rate)
        scaling = search.chosen.rate / search.best_rate.rate
        near_best = [each for each in search.by_rate if search.shortfall(each) <= 0.1]
        usable = [search.rate, *(each.rate * scaling for each in near_best)]
        is_bracketed = search.can_compare_sizes and search.rate_bound is not None
        reason = rate_reason(search, judge, miniatures.reached, self._is_own) + judge.excuse
        return attrs.evolve(
            miniatures.rate_runner.answer(search.rate, reason, to_apply=self._call.will_apply(RateOptions)),
            confident=is_bracketed and not self.cut_short,
            usable=(min(usable), max(usable)),
            trials=tuple(RateTrial(each.rate, each.steps, each.loss, math.isinf(each.loss)) for each in trials),
            sweep=Sweep(tuple(each.rate for each in search.by_rate), scores, scores),
            steps=sum(each.steps for each in trials),
            cut_short=self.cut_short,
            monitor=judge.monitor,
            untrained=judge.as_loss(miniatures.start),
            quality_trials=trials,
        )
