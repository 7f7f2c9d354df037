"""The last step of a search: short trials have proposed, and the user's own run decides.

A whole trial scores what the fit will. So an answer that has beaten the user's values in one cannot make the fit worse.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from finders.budget import Budget, OverBudget
from finders.results import Curve, QualityTrial, RunTrial, details_of, in_trials_of
from finders.trial.monitor import Monitor
from finders.trial.session import Session
from snapshot.live.apply import Values

Candidate = TypeVar("Candidate", bound=Hashable)
ENDED_EARLY = "the search ended before whole runs could check it"
_ALIKE = 1.3  # rates within this factor train alike, and only luck would choose between them
_CORRECTION = 2.5  # short trials favour high rates, by about this much more than `lr_find` allows for
LEAST_SHARE = 0.1  # of its rate, for a run that overfits
_LATE_GAIN = 0.1  # of all that a run gains after its first validation
_MOST_FRESH = 4  # epochs. A run with more has time to learn its data by heart
_RISES = 3  # validations in a row above the best, after which a curve may have turned


def estimate_as(why: str) -> str:
    return f"It is an estimate, and may do worse than yours, as {why}."


class Choice(NamedTuple):
    """A batch size and a rate. The size is None where it cannot be told, or is not tuned."""

    size: int | None
    rate: float

    @property
    def boldness(self) -> float:
        """A larger batch needs a rate that is higher by the root of the change, to go as far."""
        return self.rate / math.sqrt(self.size or 1)


class Decision(Generic[Candidate]):
    """Runs of the user's values and of their rivals, all of one `share`. All ranks must make each call.

    `own` is None if the user's values cannot be the answer: they do not fit, or a bound excludes them.
    """

    def __init__(
        self,
        budget: Budget,
        settings_of: Callable[[Candidate], Values],
        own: Candidate | None,
        share: float = 1.0,
        *,
        stops_losers: bool = True,
    ) -> None:
        self.budget, self._settings_of, self._stops_losers = budget, settings_of, stops_losers
        self.monitor, self.own, self.share = budget.session.monitor, own, share
        self.trials: dict[Candidate, RunTrial] = {}

    def run(self, candidate: Candidate) -> RunTrial:
        """Run a candidate, unless it has run. Raise OverBudget if that cannot be paid for."""
        if candidate not in self.trials:
            settings, may_stop = self._settings_of(candidate), self._stops_losers and self.own in self.trials
            if self.share < 1:
                self.trials[candidate] = self.budget.shortened(settings, self.share)
            else:
                self.trials[candidate] = self.budget.whole(settings, self._has_turned if may_stop else None)
        return self.trials[candidate]

    def loss(self, candidate: Candidate) -> float:
        """What its fit will score at worst, turned so that less is better."""
        trial, monitor = self.trials[candidate], self.monitor
        if trial.diverged and candidate == self.own and monitor.keeps_best:  # the fit would still keep its best epoch
            return monitor.as_loss(monitor.score([value for _, value in trial.curve]))
        return math.inf if trial.stopped and not monitor.keeps_best else monitor.as_loss(trial.score)

    def ends_worse(self, candidate: Candidate) -> bool:
        """Whether its fit hands back a worse model than the user's, whatever its last validation has logged."""
        if self.own is None or self.own not in self.trials or candidate not in self.trials:
            return False
        return self._loss_at_the_end(candidate) > self._loss_at_the_end(self.own)

    def _loss_at_the_end(self, candidate: Candidate) -> float:
        finished = details_of(self.trials[candidate]).finished
        return self.loss(candidate) if finished is None else self.monitor.as_loss(finished)

    @property
    def rival(self) -> Candidate | None:
        """The best of those that are not the user's values, and if possible one that does not end worse."""
        rivals = (each for each in self.trials if each != self.own)
        return min(rivals, key=lambda each: (self.ends_worse(each), self.loss(each)), default=None)

    @property
    def lead(self) -> float:
        """How much better the rival scores than the user's values. NaN unless both have a score to compare."""
        if self.rival is None or self.own is None or self.own not in self.trials or self.trials[self.own].stopped:
            return math.nan
        loss = self._loss_at_the_end if self.ends_worse(self.rival) else self.loss
        return loss(self.own) - loss(self.rival)

    @property
    def is_verified(self) -> bool:
        """Whether whole runs have decided, and the fit will score what its run has."""
        has_compared = self.rival is not None and (self.own is None or not math.isnan(self.lead))
        return has_compared and self.share == 1 and not (self._is_open or self.budget.why_the_fit_may_differ)

    @property
    def _is_open(self) -> bool:
        """Whether the rival was ahead where it was stopped, which does not count if the run keeps its last weights."""
        if self.rival is None or self.own is None or self.own not in self.trials:
            return False
        return self.monitor.as_loss(self.trials[self.rival].score) < self.loss(self.own) < self.loss(self.rival)

    def reason(self, best: Candidate) -> str:
        """The scores, of which the first is that of the answer, and any doubt about them."""
        why = self.budget.why_the_fit_may_differ if self.share == 1 and best != self.own else ""
        return f"{self._scores(best)} {estimate_as(why)}" if why else self._scores(best)

    def _scores(self, best: Candidate) -> str:
        monitor, where = self.monitor, in_trials_of(self.share).capitalize()
        if self.own is None:
            return f"{where}, it had the best {monitor.name}, {monitor.as_loss(self.loss(best)):.4g}."
        rival = self.trials.get(self.rival)  # type: ignore[arg-type]
        if rival is None or self._is_open:
            return "Yours stay, as no other values could be run to the end within the budget."
        if best == self.own and self.trials[best].diverged and rival.diverged:
            return "Yours stay, as every run has diverged, yours too. Look for a sample that makes the loss NaN."
        if best == self.own and self.lead == 0 and details_of(rival).losses == details_of(self.trials[best]).losses:
            return "Yours stay, as other values gave the very same run. A hook of yours may write over them."
        if best == self.own and self.ends_worse(ahead := min(self.trials, key=self.loss)):
            scores = monitor.versus(self._loss_at_the_end(best), self._loss_at_the_end(ahead))
            return f"Yours stay, as they end with the better model: {scores} once the run is over, validated alike."
        if best == self.own:
            scores = monitor.versus(self.loss(best), monitor.as_loss(rival.score))
            how = "where that was stopped" if rival.stopped else in_trials_of(self.share)
            return f"Yours are as good as any tried: {scores} for the best of the others, {how}."
        stop = f" That run was stopped at step {rival.steps:,}, so the fit may do better." if rival.stopped else ""
        return f"{where}: {monitor.versus(self.loss(best), self.loss(self.own))} with yours.{stop}"

    def _has_turned(self, steps: int, planned: int, curve: Curve) -> bool:
        """Whether a rival has gone on as long again since its best, and is both clearly worse and losing."""
        losses = [self.monitor.as_loss(value) for _, value in curve]
        if len(losses) <= 2 * _RISES or steps != curve[-1][0] + 1:
            return False
        best = losses.index(min(losses))
        recent, before = losses[-_RISES:], losses[-2 * _RISES : -_RISES]
        is_rising = len(losses) - 1 - best >= max(best + 1, 2 * _RISES) and min(recent) > min(before)
        return is_rising and min(recent) > min(map(self.loss, self.trials))


def decide(decision: Decision[Choice], proposal: Choice, allowed: Callable[[float], float]) -> None:
    """Run the user's values, the proposal and one correction, as far as the budget goes.

    `allowed` gives the nearest rate that may be the answer.
    """
    own = decision.own
    with suppress(OverBudget):
        if own is not None:
            decision.run(own)
        if own is not None and are_alike(own, proposal):
            proposal = own
        decision.run(proposal)
        if decision.share < 1:
            return
        base, factor = _correction(decision, proposal)
        corrected = Choice(base.size, allowed(base.rate * factor))
        if not any(are_alike(corrected, each) for each in decision.trials):
            decision.run(corrected)


def best_of(decision: Decision[Choice]) -> Choice | None:
    """The choice with the best score. The user's wins a tie, unless the other has the larger batch and so is faster."""
    own, rival = decision.own, decision.rival
    if own is None or rival is None:
        return own if rival is None or decision.loss(rival) == math.inf else rival
    is_faster = (rival.size or 0) > (own.size or 0)
    return rival if decision.lead > 0 or (decision.lead == 0 and is_faster) else own


def may_overfit(session: Session) -> bool:
    """Whether the run validates, and yet keeps the last of many epochs, however bad that is."""
    monitor, lengths = session.monitor, session.lengths
    is_scored = monitor.metric is not None or (lengths.validates and not monitor.is_settled)
    return is_scored and not monitor.keeps_best and lengths.steps(lengths.own) > _MOST_FRESH * lengths.own.epoch


def answer_of(decision: Decision[Choice], winner: Choice, allowed: Callable[[float], float]) -> tuple[Choice, str]:
    """The winner, held back if it has won in shortened runs and the rest of the run may overfit."""
    own = decision.own
    if decision.share == 1 or not may_overfit(decision.budget.session):
        return winner, ""
    if own is None or winner == own or decision.trials[own].diverged:
        return winner, ""
    seen = decision.share * _share_to_its_best(decision.trials[winner], decision.monitor)
    return held_back(winner, own, seen, allowed)


def held_back(choice: Choice, own: Choice, seen: float, allowed: Callable[[float], float]) -> tuple[Choice, str]:
    """Lower a rate until the whole run goes only as far as the share of it that was `seen` to do well, and say so.

    The user's values stay if their run goes about that far already. A choice that is gentler than theirs is safe.
    """
    lowered = Choice(choice.size, allowed(choice.rate * min(1.0, seen)))
    answer = lowered if lowered.boldness > _ALIKE * own.boldness else own
    if choice.boldness <= own.boldness or answer == choice:
        return choice, ""
    outcome = "yours stay" if answer == own else "it is lowered to go only as far as the trials did"
    return answer, (
        f"The trials' estimate is {choice.rate:.3g}, at which the run may overfit before its last epoch, so {outcome}. "
        "To tune it fully, give a ModelCheckpoint a `monitor`, or give `tune` the budget and the time for three "
        "whole runs."
    )


def quality_trials(trials: Mapping[Choice, RunTrial], role_of: Callable[[Choice], Any]) -> tuple[QualityTrial, ...]:
    """The trials of some choices, as a result keeps them."""
    records = []
    for choice, trial in trials.items():
        size, rest = choice.size or 0, (trial.share, trial.curve, role_of(choice) or "", trial.stopped)
        records.append(QualityTrial(size, choice.rate, trial.steps, trial.score, 0.0, size, *rest))
    return tuple(records)


def _correction(decision: Decision[Choice], proposal: Choice) -> tuple[Choice, float]:
    """A choice that has run, and the factor for its rate. The curves show on which side of it the best rate lies."""
    monitor, trials = decision.monitor, decision.trials
    from_the_gentlest = sorted(trials, key=lambda each: each.boldness)
    for choice in () if monitor.keeps_best else from_the_gentlest:
        if (share := _share_to_its_best(trials[choice], monitor)) < 0.5:  # it should get there only at its end
            return choice, max(LEAST_SHARE, share)
    boldest = from_the_gentlest[-1]
    if best_of(decision) == boldest and _is_still_improving(trials[boldest], monitor):
        return boldest, _CORRECTION
    return proposal, 1 / _CORRECTION


def _share_to_its_best(trial: RunTrial, monitor: Monitor) -> float:
    """How far into the run its best score came. One that has diverged tells nothing of that, and counts as 1."""
    if trial.diverged or not trial.curve:
        return 1.0
    best_at, _ = min(trial.curve, key=lambda point: monitor.as_loss(point[1]))
    return best_at / max(1, details_of(trial).planned if trial.stopped else trial.steps)


def _is_still_improving(trial: RunTrial, monitor: Monitor) -> bool:
    """Whether a run was best near its end, and has made a good part of its gain in its second half."""
    losses = [monitor.as_loss(value) for _, value in trial.curve]
    if trial.diverged or len(losses) < 3 or _share_to_its_best(trial, monitor) <= 0.75:
        return False
    half_way, best = min(losses[: math.ceil(len(losses) / 2)]), min(losses)
    return half_way - best > _LATE_GAIN * (losses[0] - best)


def are_alike(first: Choice, second: Choice) -> bool:
    return first.size == second.size and first.rate / _ALIKE <= second.rate <= first.rate * _ALIKE
