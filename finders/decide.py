"""The last step of a search: short trials have proposed, and the user's own run decides.

A whole trial scores what the fit will. So an answer that has beaten the user's values in one cannot make the fit worse.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from finders.budget import Budget, OverBudget
from finders.records import Curve, QualityTrial, RunTrial, details_of, in_trials_of, quality_trial
from finders.trial.judge import Judge
from snapshot.live.apply import Values

Candidate = TypeVar("Candidate", bound=Hashable)
_ALIKE = 1.3  # rates within this factor train alike, and only luck would choose between them
_CORRECTION = 2.5  # short trials favour high rates, by about this much more than `lr_find` allows for
_LEAST_SHARE = 0.1  # of its rate, for a proposal that overfits
_RISES = 3  # validations in a row above the best, after which a curve may have turned


class Choice(NamedTuple):
    size: int | None
    rate: float


class Decision(Generic[Candidate]):
    """Runs of the user's values and of their rivals, all of one `share`. All ranks must make each call.

    `own` is None if the user's values cannot be the answer: they do not fit, or a bound excludes them.
    """

    def __init__(
        self,
        budget: Budget,
        judge: Judge,
        settings_of: Callable[[Candidate], Values],
        own: Candidate | None,
        share: float = 1.0,
    ) -> None:
        self._budget, self._settings_of = budget, settings_of
        self.judge, self.own, self.share = judge, own, share
        self.trials: dict[Candidate, RunTrial] = {}

    def run(self, candidate: Candidate) -> RunTrial:
        """Run a candidate, unless it has run. Raise OverBudget if that cannot be paid for."""
        if candidate not in self.trials:
            settings, is_rival = self._settings_of(candidate), self.own in self.trials
            if self.share < 1:
                self.trials[candidate] = self._budget.shortened(settings, self.share)
            else:
                self.trials[candidate] = self._budget.whole(settings, self._has_turned if is_rival else None)
        return self.trials[candidate]

    def loss(self, candidate: Candidate) -> float:
        """What its fit will score at worst, turned so that less is better."""
        trial, judge = self.trials[candidate], self.judge
        if trial.diverged and candidate == self.own and judge.keeps_best:  # the fit would still keep its best epoch
            return judge.as_loss(judge.score([value for _, value in trial.curve]))
        return math.inf if trial.stopped and not judge.keeps_best else judge.as_loss(trial.score)

    @property
    def rival(self) -> Candidate | None:
        """The best of those that are not the user's values."""
        return min((each for each in self.trials if each != self.own), key=self.loss, default=None)

    @property
    def lead(self) -> float:
        """How much better the rival scores than the user's values. NaN unless both have a score to compare."""
        if self.rival is None or self.own is None or self.own not in self.trials or self.trials[self.own].stopped:
            return math.nan
        return self.loss(self.own) - self.loss(self.rival)

    @property
    def steps_taken(self) -> int:
        """Those of the whole search."""
        return self._budget.steps_taken

    def reason(self, best: Candidate) -> str:
        """A sentence whose first score is that of the answer."""
        judge, where = self.judge, in_trials_of(self.share).capitalize()
        if self.own is None:
            return f"{where}, it had the best {judge.name}, {judge.as_loss(self.loss(best)):.4g}."
        if self.rival is None:
            return "Yours stay, as no other values could be run to the end."
        if best == self.own:
            scores = judge.versus(self.loss(best), judge.as_loss(self.trials[self.rival].score))
            how = "where that was stopped" if self.trials[self.rival].stopped else in_trials_of(self.share)
            return f"Yours are as good as any tried: {scores} for the best of the others, {how}."
        return f"{where}: {judge.versus(self.loss(best), self.loss(self.own))} with yours."

    def _has_turned(self, steps: int, curve: Curve) -> bool:
        """Whether a rival has gone on as long again since its best, and is both clearly worse and losing."""
        losses = [self.judge.as_loss(value) for _, value in curve]
        if len(losses) <= 2 * _RISES or steps != curve[-1][0] + 1:
            return False
        best = losses.index(min(losses))
        recent, before = losses[-_RISES:], losses[-2 * _RISES : -_RISES]
        is_rising = len(losses) - 1 - best >= max(best + 1, 2 * _RISES) and min(recent) > min(before)
        return is_rising and min(recent) > min(map(self.loss, self.trials))


def decide(decision: Decision[Choice], proposal: Choice, within: Callable[[float], float]) -> None:
    """Run the user's values, the proposal and one correction of it, as far as the budget goes.

    `within` brings a rate inside the user's bounds.
    """
    own = decision.own
    with suppress(OverBudget):
        if own is not None:
            decision.run(own)
        if own is not None and are_alike(own, proposal):
            proposal = own
        trial = decision.run(proposal)
        if decision.share < 1:
            return
        corrected = Choice(proposal.size, within(proposal.rate * _correction(decision, trial)))
        if not any(are_alike(corrected, each) for each in decision.trials):
            decision.run(corrected)


def best_of(decision: Decision[Choice]) -> Choice | None:
    """The choice with the best score. The user's wins a tie, unless the other has the larger batch and so is faster."""
    own, rival = decision.own, decision.rival
    if own is None or rival is None:
        return own if rival is None or decision.loss(rival) == math.inf else rival
    is_faster = (rival.size or 0) > (own.size or 0)
    return rival if decision.lead > 0 or (decision.lead == 0 and is_faster) else own


def runs_of(decision: Decision[Choice], best: Choice) -> tuple[QualityTrial, ...]:
    roles = {best: "best", decision.own: "yours"}
    return tuple(quality_trial(*choice, trial, roles.get(choice, "")) for choice, trial in decision.trials.items())


def _correction(decision: Decision[Choice], trial: RunTrial) -> float:
    """The factor for the rate. A run whose last score counts, and that was best early, should get there at its end."""
    judge = decision.judge
    if trial.curve and not (judge.keeps_best or trial.diverged):
        best_at, _ = min(trial.curve, key=lambda point: judge.as_loss(point[1]))
        share = best_at / (details_of(trial).planned if trial.stopped else trial.steps)
        if share < 0.5:
            return max(_LEAST_SHARE, share)
    return 1 / _CORRECTION


def are_alike(first: Choice, second: Choice) -> bool:
    return first.size == second.size and first.rate / _ALIKE <= second.rate <= first.rate * _ALIKE
