"""Which run follows the user's and the proposal, for made-up validation curves."""

from types import SimpleNamespace

import pytest

from finders.decide import Choice, Decision, decide
from finders.results import RunTrial
from finders.trial.monitor import Monitor

OWN, PROPOSAL = Choice(32, 0.001), Choice(64, 0.01)
SLOW = [9, 8.5, 8, 7.5, 7, 6.5, 6, 5.5, 5, 4.5]
LEVELS_OFF = [8, 5, 3, 2.5, 2.2, 2.1, 2.05, 2, 2, 1.99]
STILL_FALLS = [8, 7, 6, 5, 4, 3.5, 3, 2.5, 2.2, 2]
BEST_SECOND = [3, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6]
BEST_THIRD = [4, 3, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5]


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    ("own", "proposal", "keeps_best", "correction"),
    [
        (SLOW, LEVELS_OFF, False, (64, 0.004)),
        (SLOW, STILL_FALLS, False, (64, 0.025)),
        (SLOW, STILL_FALLS, True, (64, 0.025)),
        (LEVELS_OFF, STILL_FALLS, False, (64, 0.004)),
        (SLOW, BEST_SECOND, False, (64, 0.002)),
        (BEST_THIRD, BEST_SECOND, False, (32, 0.0003)),
        (BEST_THIRD, BEST_SECOND, True, (64, 0.004)),
    ],
)
def test_the_correction_goes_where_the_curves_point(own, proposal, keeps_best, correction, maximize):
    monitor = Monitor("score", maximize, keeps_best)

    def whole(choice, until):
        values = [monitor.as_loss(each) for each in {OWN: own, PROPOSAL: proposal}.get(choice, SLOW)]
        return RunTrial({}, monitor.score(values), tuple(enumerate(values, 1)), len(values))

    decision = Decision(SimpleNamespace(session=SimpleNamespace(monitor=monitor), whole=whole), lambda each: each, OWN)
    decide(decision, PROPOSAL, lambda rate: rate)
    assert list(decision.trials) == [OWN, PROPOSAL, pytest.approx(correction)]
