"""The order in which `compare` tries its candidates. It is handed a function that scores one.

The race is by successive halving (Li et al., 2018): short trials for all candidates, and longer ones for the best
third. Candidate 0, the user's values, is in every round. At the end, it and the best of the others meet again on other
batches. How far the gap between them shrinks there is the noise, and a lead has to be larger than that.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from finders.results import SHORTEST

RunCandidate = Callable[[int, float, bool], float]  # (candidate, share, on other batches) -> its score, as a loss
Cost = Callable[[float], float]  # of a trial of that share
_THIRD = 3
_FINALISTS = 3  # with the user's values
_REMATCH = 2  # trials


class Race:
    """Runs the rounds and ranks the candidates by the evidence so far, so a stopped race has an answer too."""

    def __init__(self, run: RunCandidate) -> None:
        self._run = run
        self.losses: dict[int, float] = {}  # of the last round that has ended, or of what there is of the first
        self.share = 0.0
        self._dropped: list[int] = []  # in earlier rounds, from the best
        self._second_lead: float | None = None
        self.luck = 0.0

    def run(self, rounds: Sequence["Rung"]) -> None:
        for each in rounds:
            runners = [0, *self._ranked()[: each.candidates - 1]] if self.losses else range(each.candidates)
            self._dropped[:0] = self._ranked()[each.candidates - 1 :]
            losses = {} if self.losses else self.losses
            self.share = self.share or each.share
            for number in runners:
                losses[number] = self._run(number, each.share, False)
            self.losses, self.share = losses, each.share
        if self.rival is not None and math.isfinite(self.lead):
            again = self._run(0, self.share, True), self._run(self.rival, self.share, True)
            if again != (self.losses[0], self.losses[self.rival]):  # or nothing in this run is random
                self._second_lead = again[0] - again[1]
                self.luck = abs(again[0] - self.losses[0]) / 10  # a gap far below a seed's luck is not worth having

    def rivals_in_turn(self, differences: Callable[[int, int], int]) -> Iterator[int]:
        """The order for whole runs: the winner, and then always the one least like all before it, or the better one.

        Short trials favour a quick start, so the runner-up tends to share the winner's faults.
        """
        apart = dict.fromkeys([*self._ranked(), *self._dropped], math.inf)
        while apart:
            number = max(apart, key=apart.__getitem__)
            yield number
            del apart[number]
            apart = {each: min(least, differences(each, number), differences(each, 0)) for each, least in apart.items()}

    @property
    def rival(self) -> int | None:
        """The best candidate that is not the user's values, unless all have diverged."""
        return next(iter(self._ranked()), None)

    @property
    def noise(self) -> float | None:
        if self._second_lead is None:
            return None
        shrinking = math.copysign(1, self.lead) * (self.lead - self._second_lead)
        return math.inf if math.isnan(shrinking) else max(shrinking, self.luck)

    @property
    def is_within_noise(self) -> bool:
        return self.noise is not None and abs(self.lead) <= self.noise

    @property
    def best(self) -> int:
        if self.rival is None or not self.lead > 0:
            return 0
        # Where the user's values diverge on other batches, the lead is infinite there.
        return self.rival if not self.is_within_noise or self._second_lead == math.inf else 0

    @property
    def lead(self) -> float:
        """How much lower the rival's loss is than that of the user's values. NaN if there is no rival."""
        return math.nan if self.rival is None else self.losses[0] - self.losses[self.rival]

    def _ranked(self) -> list[int]:
        others = (number for number, loss in self.losses.items() if number and loss < math.inf)
        return sorted(others, key=self.losses.__getitem__)


class Rung(NamedTuple):
    """One round of the race: how many candidates run, and for which share of the run."""

    candidates: int
    share: float


def rounds_for(count: int, budget: float, cost: Cost) -> list[Rung] | None:
    """Plan the rounds with the longest trials that the budget allows. None if even the shortest cost too much."""
    counts = [count]
    while counts[-1] > _FINALISTS:
        counts.append(max(_FINALISTS, math.ceil(counts[-1] / _THIRD)))
    for plan in (counts, counts[:1]):
        first_share = 1.0
        while cost_of(rounds := _rounds(plan, first_share), cost) > budget and first_share > SHORTEST:
            first_share *= 0.95
        if cost_of(rounds, cost) <= budget:
            return rounds
    return None


def cost_of(rounds: Sequence[Rung], cost: Cost) -> float:
    return sum(each.candidates * cost(each.share) for each in rounds) + _REMATCH * cost(rounds[-1].share)


def _rounds(counts: Sequence[int], share: float) -> list[Rung]:
    rounds = [Rung(counts[0], share)]
    for count in counts[1:]:
        if rounds[-1].share < 1:
            rounds.append(Rung(count, min(1.0, rounds[-1].share * _THIRD)))
    return rounds
