"""Carry out the efficient search within its budget and its time, and put its answer into words."""

import math

import attrs

from finders.batch.efficient import LONGER, EfficientSearch, Outcome
from finders.batch.miniatures import Miniatures
from finders.batch.result import BatchSizeResult
from finders.common.curves import QualityTrial, percent
from finders.common.errors import SearchError
from finders.common.finder import Call
from finders.common.messages import logger_for
from finders.lr.evidence import RateTrial, Sweep
from finders.lr.options import RATE_DEFAULTS
from finders.lr.result import LearningRateResult
from finders.trial.deadline import OutOfTime
from finders.trial.progress import as_a_clock
from finders.trial.runs import FEWEST_STEPS
from finders.trial.session import Session

_USUAL_SHARE = 1 / 8  # of the run, for each trial
_TRIALS_A_BUDGET = 12  # of which the longer trials take the place of five
_USUAL_TRIALS = 7


class JointSearch:
    """`is_own` is False if the user's size could not be the first, as it does not fit or is not allowed."""

    def __init__(self, session: Session, bench: Miniatures, is_own: bool, call: Call) -> None:
        self._session, self._bench, self._size, self._call = session, bench, bench.size, call
        rates = bench.rate_options
        # Whoever asks for a rule or for trials of some length gets them, after this search.
        is_usual = rates.rule == "trials" and rates.num_training == RATE_DEFAULTS.num_training
        self._gives_the_rate = "lr_find" in call.options and is_usual
        if "lr_find" in call.applying and is_usual:
            bench.rates.check_can_apply()
        self._rate = bench.rates.wiring.current
        self._bounds = rates.min_lr or 0.0, rates.max_lr or math.inf
        self._is_own = is_own and self._bounds[0] <= self._rate <= self._bounds[1]
        self._search: EfficientSearch | None = None
        self.cut_short = False

    @property
    def search(self) -> EfficientSearch | None:
        """None until there is a trial to go by."""
        return self._search if self._search is not None and self._search.outcomes else None

    def run(self, samples_a_second: float) -> None:
        """With too little time for the plan, quicker searches go first, and the last one that has ended stands."""
        bench, runs = self._bench, self._bench.runs
        try:
            bench.size_up()
            share = min(bench.budget / _TRIALS_A_BUDGET, 1.0 if self._call.aims.budget else _USUAL_SHARE)
            share = min(1.0, max(share, FEWEST_STEPS / runs.steps))
            seconds = self._announce(share, samples_a_second)
            for each in self._shares_in_time(share, seconds):
                search = EfficientSearch(bench, self._size, self._rate, each, self._bounds)
                self._search = self.search or search
                search.run()
                is_whole = bench.can_afford(self._size, each, 1) or each == share
                self._search = search if search.outcomes and is_whole else self._search
        except OutOfTime:
            self.cut_short = True
        if not self.cut_short and self.search is not None and self.search.best_rate.loss == math.inf:
            raise SearchError(
                f"The {runs.judge.name} is not finite at any rate from {self.search.by_rate[0].rate:.3g} to "
                f"{self.search.by_rate[-1].rate:.3g}. Check the data, and that `training_step` returns the loss."
            )

    def _announce(self, share: float, samples_a_second: float) -> float:
        """Say what the search will cost, and return the seconds."""
        runs, bench, session = self._bench.runs, self._bench, self._session
        to_come = _USUAL_TRIALS * runs.cost(share) + (
            2 * runs.cost(min(1.0, LONGER * share)) if bench.has_monitor else 0
        )
        to_come = max(0.0, min(to_come, bench.budget - runs.spent()))
        seconds, in_all = to_come * runs.samples / samples_a_second, runs.spent() + to_come
        session.progress.begin("trials", to_come * runs.samples)
        if session.trainer.is_global_zero:
            logger_for(session.trainer).info(
                "%s",
                f"Tuning by {runs.judge.name}, in trials of {percent(share)} of a run of {runs.steps:,} steps. "
                f"Expect it to cost about {in_all:.2g} runs ({as_a_clock(seconds)}), and at most {bench.budget:.2g}.",
            )
        return seconds

    def _shares_in_time(self, share: float, seconds: float) -> list[float]:
        left, shares = min(self._session.ranks.gather(self._session.deadline.seconds_left)), [share]
        while seconds > left / 2 and shares[0] / 3 * self._bench.runs.steps >= 4 * FEWEST_STEPS:
            shares.insert(0, shares[0] / 3)
            seconds /= 3
        return shares

    def best_so_far(self) -> str | None:
        if (search := self.search) is None:
            return None
        return f"Batch size {search.size}, learning rate {search.rate:.3g}. {self._rate_reason(search)}"

    def added_to(self, result: BatchSizeResult) -> BatchSizeResult:
        runs, search, notes = self._bench.runs, self.search, list(result.notes)
        if search is None:
            return result
        if not self._gives_the_rate and search.rate != self._rate:
            notes.append(f"It was found with a rate of {search.rate:.3g}, so tune the rate for it too.")
        if not runs.has_an_end:
            notes.append(f"The run has no set end, and was taken to be {runs.steps:,} steps long.")
        return attrs.evolve(
            result,
            notes=tuple(notes),
            planned_steps=self._bench.steps(search.size) if runs.has_an_end else None,
            quality_trials=self._trials(search),
            learning_rate=search.rate,
            monitor=runs.judge.monitor,
            rate_result=self._rate_result(search) if self._gives_the_rate else None,
        )

    def _trials(self, search: EfficientSearch) -> tuple[QualityTrial, ...]:
        roles = {
            search.rate_bound: "bound",
            search.size_bound: "bound",
            search.chosen: "best",
            search.longer: "best",
        }
        if self._is_own:
            roles[search.own] = "yours"
        return tuple(self._as_trial(search, each, roles.get(each, "")) for each in search.outcomes)

    def _as_trial(self, search: EfficientSearch, outcome: Outcome, role: str) -> QualityTrial:
        trial, score = self._bench.trials[outcome], self._bench.runs.judge.as_loss(outcome.loss)
        best = min(each.loss for each in search.outcomes if each.share == outcome.share)
        shortfall = (
            min(1.0, (outcome.loss - best) / search.progress) if search.has_progress and best < math.inf else 0.0
        )
        scale = score / trial.score if trial.score and not trial.diverged else 1.0  # of a loss that is a sum
        curve = tuple((step, value * scale) for step, value in trial.curve)
        size = outcome.size
        return QualityTrial(size, outcome.rate, trial.steps, score, shortfall, size, outcome.share, curve, role)

    def size_reason(self) -> str:
        if (search := self.search) is None:
            why = "the time ran out" if self.cut_short else "the budget was spent"
            return f"It fits, and {why} before sizes could be compared."
        if search.resized is None and not search.can_compare_sizes:
            return f"It stays, as the {self._bench.runs.judge.name} moved too little in the trials to compare sizes by."
        chosen, before, bound = search.chosen, search.best_rate, search.size_bound
        if chosen is before:
            sentences = ["It is your own." if self._is_own else "It is the first that was tried."]
        else:
            steps = f"{self._bench.steps(chosen.size):,} steps instead of {self._bench.steps(before.size):,}"
            how = "better than" if chosen.loss < before.loss else "about as well as"
            sentences = [f"It trains {how} {before.size}, in {steps}: {self._versus(chosen, before)}."]
        if bound is not None and chosen.size >= self._size:
            is_faster = self._bench.steps(bound.size) < self._bench.steps(chosen.size)
            how = "trains worse" if is_faster else "takes longer, and is not clearly better"
            sentences.append(f"{bound.size} {how}: {self._versus(bound, chosen)}.")
        elif bound is None and not search.has_no_larger_size and not self.cut_short and self._may_grow(search):
            sentences.append("It would take a larger `budget=` to judge larger sizes.")
        return " ".join(sentences)

    def _may_grow(self, search: EfficientSearch) -> bool:
        return search.share < 1 and not search.is_out_of_memory

    def _rate_result(self, search: EfficientSearch) -> LearningRateResult:
        runs, trials, to_apply = self._bench.runs, self._trials(search), "lr_find" in self._call.applying
        by_rate = [self._as_trial(search, each, "") for each in search.by_rate]
        scores = tuple(each.loss for each in by_rate)
        usable = [each.rate * search.chosen.rate / search.best_rate.rate for each in by_rate if each.shortfall <= 0.1]
        return attrs.evolve(
            self._bench.rates.answer(search.rate, self._rate_reason(search), to_apply=to_apply),
            confident=search.can_compare_sizes and search.rate_bound is not None and not self.cut_short,
            usable=(min([*usable, search.rate]), max([*usable, search.rate])),
            trials=tuple(RateTrial(each.rate, each.steps, each.loss, math.isinf(each.loss)) for each in trials),
            sweep=Sweep(tuple(each.rate for each in by_rate), scores, scores),
            steps=sum(each.steps for each in trials),
            cut_short=self.cut_short,
            monitor=runs.judge.monitor,
            untrained=runs.judge.as_loss(self._bench.start) if math.isfinite(self._bench.start) else None,
            quality_trials=trials,
        )

    def _rate_reason(self, search: EfficientSearch) -> str:
        runs, own, best, chosen = self._bench.runs, search.own, search.best_rate, search.chosen
        yours = "yours" if self._is_own else f"{own.rate:.3g} at size {own.size}"
        trials = "in whole runs" if search.share == 1 else f"in trials of {percent(search.share)} of the run"
        rival = min((each for each in search.by_rate if each is not own), key=lambda each: each.loss, default=None)
        if chosen is not own:
            sentences = [f"{trials.capitalize()}: {self._versus(chosen, own)} with {yours}."]
        elif rival is None:
            sentences = [f"It stays, as no other rate was tried: {runs.judge.name} {self._score(own)} {trials}."]
        elif not search.has_progress:
            sentences = [f"It stays, as no rate improved on the {runs.judge.name} before training, {trials}."]
        else:
            subject = "Yours are" if self._is_own else "It is"
            sentences = [f"{subject} as good as any tried: {self._versus(own, rival)} at {rival.rate:.3g}, {trials}."]
        if best is own and chosen is not own:
            sentences.append("The rate has only been scaled to the new size.")
        if best is not own and (bound := search.rate_bound) is not None:
            sentences.append(f"At size {best.size}, {bound.rate:.3g} was too high ({self._score(bound)}).")
        if search.longer is not None:
            longer = f"trials of {percent(search.longer.share)} favour this one ({self._score(search.longer)})"
            sentences.append(f"The best trial's rate was {chosen.rate:.3g}, and {longer}.")
        elif search.rate != chosen.rate:
            sentences.append(f"The best trial's rate was {chosen.rate:.3g}, and a whole run needs less.")
        if runs.player.not_logged is not None:
            sentences.append(f"`{runs.player.not_logged}` could not judge, as neither step logs it in a trial.")
        return " ".join(sentences)

    def _versus(self, first: Outcome, second: Outcome) -> str:
        return f"{self._bench.runs.judge.name} {self._score(first)} against {self._score(second)}"

    def _score(self, outcome: Outcome) -> str:
        return "divergence" if outcome.loss == math.inf else f"{self._bench.runs.judge.as_loss(outcome.loss):.4g}"
