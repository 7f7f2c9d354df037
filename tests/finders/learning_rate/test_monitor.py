"""Judging trials by a validation value, and the skips that only a sweep has a use for."""

import pytest

import finders
import snapshot
from tests import kit


class Scored(kit.Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())


def search(**options):
    return finders.lr_find(kit.make_trainer(max_epochs=20), kit.seeded(Scored, rows=256), num_training=60, **options)


def test_a_score_is_maximised():
    result = search(monitor="val_acc", maximize=True)
    assert 3e-3 < result.suggestion() < 0.3
    assert result.untrained < 0.8 < max(trial.score for trial in result.trials if not trial.diverged) <= 1


@pytest.mark.parametrize(("monitor", "maximize"), [("val_acc", False), ("val_loss", True)])
def test_a_monitor_that_moves_against_the_training_loss_is_an_error(monitor, maximize):
    with pytest.raises(finders.SearchError, match=f"maximize={not maximize}"):
        search(monitor=monitor, maximize=maximize)


def test_there_is_nothing_to_maximise_without_a_monitor():
    with kit.no_steps(), pytest.raises(snapshot.UsageError, match=r"maximize=True.*monitor="):
        search(maximize=True)


def test_skips_are_not_silently_ignored():
    result = search()
    with pytest.warns(UserWarning, match="`skip_begin` and `skip_end` have no effect"):
        assert result.suggestion(skip_begin=3) == result.suggestion()
