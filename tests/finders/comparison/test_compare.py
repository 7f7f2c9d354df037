"""`compare`, through each of its doors."""

import itertools
import json
import math
import pathlib
import pickle

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

import facades
import finders
import snapshot
from finders.race import Race, cost_of, rounds_for
from tests import kit
from tests.finders.comparison.jobs import Job, rates
from tests.finders.helpers import At, unchanged
from tests.kit import QUIET, make_trainer, no_steps, outcome, seeded

pytestmark = pytest.mark.slow

GRID = {"lr": [1e-4, 0.02, 1e30], "weight_decay": [0.0, 5.0]}


def job(**more):
    return seeded(Job, **{"lr": 1e-4, "rows": 256} | more)


@settings(max_examples=100)
@given(st.integers(2, 200), st.floats(0.05, 300), st.floats(0, 0.02))
def test_a_plan_keeps_to_the_budget_and_its_trials_grow_as_the_field_shrinks(count, budget, least):
    def cost(share):
        return max(share, least)

    rounds = rounds_for(count, budget, cost)
    if rounds is None:
        assert (count + 2) * least > budget
        return
    assert cost_of(rounds, cost) <= budget and rounds[0].candidates == count
    assert rounds[-1].share == 1 or cost_of(rounds, cost) > 0.9 * budget
    assert all(a.candidates > b.candidates and a.share < b.share <= 1 for a, b in itertools.pairwise(rounds))


@pytest.mark.parametrize(
    ("other_batches", "best", "within_noise"),
    [
        ([1.2, 0, 0, 0.9], 3, False),
        ([1.0, 0, 0, 0.8], 3, False),
        ([1.5, 0, 0, 0.6], 3, False),
        ([1.0, 0, 0, 1.1], 0, True),
        ([math.inf, 0, 0, 1], 3, True),
    ],
)
def test_a_lead_has_to_hold_on_other_batches(other_batches, best, within_noise):
    race = Race(lambda number, share, other: (other_batches if other else [1.0, 2, math.inf, 0.8])[number])
    race.run(rounds_for(4, 1, lambda share: share))
    assert (race.best, race.is_within_noise) == (best, within_noise)


def test_whole_runs_go_to_the_winner_and_then_to_the_least_alike_that_has_not_diverged():
    settings, losses = ["aa", "ba", "bb", "cb", "cc", "dd"], [9, 1, 2, 4, 3, math.inf]
    race = Race(lambda number, share, other: losses[number])
    race.run(rounds_for(6, 1, lambda share: share))
    order = race.rivals_in_turn(lambda one, other: sum(map(str.__ne__, settings[one], settings[other])))
    assert [settings[each] for each in order] == ["ba", "cc", "bb", "cb"]


def test_a_candidate_that_starts_slowly_and_ends_best_is_found():
    class Sours(Job):
        """Only the highest rate overfits, late in the run."""

        def on_train_batch_end(self, *_):
            self.taken = getattr(self, "taken", 0) + 1

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1 - self.hparams.lr + (self.hparams.lr > 0.05) * (getattr(self, "taken", 0) > 80))

    result = finders.compare(make_trainer(), seeded(Sours, lr=1e-4, rows=256), {"lr": [0.01, 0.1]})
    assert (result.changes, result.verified) == ({"lr": 0.01}, True)


@pytest.fixture(scope="module")
def result():
    trainer, model = make_trainer(), job()
    with unchanged(trainer, model):
        return finders.compare(trainer, model, GRID, monitor="val_loss")


def test_losers_are_dropped_early_and_the_current_values_are_in_every_round(result):
    assert result.suggestion() == {"lr": 0.02, "weight_decay": 0.0}
    shares = sorted({each.share for each in result.trials})
    rounds = [[each.settings for each in result.trials if each.share == share] for share in shares]
    assert [len(each) for each in rounds] == [6, 3, 3] and shares[-1] == 1 and result.verified
    assert all(each[0] == {"lr": 1e-4, "weight_decay": 0.0} for each in rounds)
    assert "with yours" in result.reason and "more than the noise" in result.reason


def test_its_trials_are_those_that_run_gives(result):
    with finders.trial_runs(make_trainer(), job(), monitor="val_loss") as run:
        assert [run(each.settings, each.share) for each in result.trials[-2:]] == list(result.trials[-2:])


def test_the_result_is_a_table_a_plot_and_plain_data(result):
    lines = str(result).splitlines()
    assert lines[1].split() == ["lr", "weight_decay", "share", "steps", "val_loss"]
    assert lines[2].endswith("answer") and "diverged" in lines[-1]
    assert finders.Comparison.from_dict(json.loads(result.to_json())) == pickle.loads(pickle.dumps(result)) == result
    ax = Figure().subplots()
    result.plot(ax=ax)
    assert sorted(tuple(line.get_ydata()) for line in ax.lines) == sorted(
        tuple(value for _, value in each.curve) for each in result.trials
    )
    assert {"yours", "answer"} <= {line.get_label().partition(":")[0] for line in ax.lines}


def test_a_difference_within_the_noise_changes_nothing():
    result = finders.compare(make_trainer(), job(lr=0.02), {"head.0.p": [0.199, 0.201]}, monitor="val_loss")
    assert (result.changes, result.within_noise) == ({}, True)
    assert "as good as any tried" in result.reason and "within the noise" in result.reason


@pytest.mark.parametrize("budget", [0.7, 3, 8])
def test_the_budget_is_kept_and_used(budget):
    finders.compare(
        make_trainer(num_sanity_val_steps=2 * (budget < 8)), job(), GRID | {"lr": [1e-3, 0.02]}, budget=budget
    )
    spent = sum(kit.sizes(trial=True)) + sum(kit.sizes("val", trial=True)) / 3
    assert 0.7 * budget < spent / (3 * (256 + 16 / 3)) <= budget


@pytest.mark.parametrize("budget", [2.5, 3, 4, 6, 9])
def test_every_candidate_is_tried_and_each_run_of_budget_buys_about_one_whole_run(budget):
    result = finders.compare(make_trainer(), job(), {"lr": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]}, budget=budget)
    whole = sum(each.share == 1 for each in result.trials)
    assert len({each.settings["lr"] for each in result.trials}) == 6
    assert whole >= min(6, int(budget) - 2) and result.verified == (whole > 1)


def test_a_larger_batch_whose_trials_cost_more_still_gets_its_whole_run():
    assert finders.compare(make_trainer(), job(), {"batch_size": [48]}).verified


@pytest.mark.parametrize(("keeps_best", "budget"), [(False, 4), (True, 4), (False, 1), (False, 40)])
@pytest.mark.parametrize(("size", "wins"), [(64, False), (4, True)])
def test_a_batch_size_does_not_win_by_what_it_does_to_validation(size, wins, keeps_best, budget, tmp_path):
    class Flattered(Job):
        """Any other size than 8 flatters the score. Only a smaller one trains better."""

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss("val", batch) - float(len(batch[0]) != 8))

    callbacks = [ModelCheckpoint(tmp_path, monitor="val_loss")] if keeps_best else []
    trainer, model = make_trainer(*callbacks, enable_checkpointing=keeps_best), seeded(Flattered, lr=1e-3, rows=512)
    result = finders.compare(trainer, model, {"batch_size": [size]}, budget=budget)
    assert result.changes == ({"batch_size": size} if wins else {})
    assert "val_loss depends on validation's batch size" in result.reason


def test_a_rival_that_the_budget_has_stopped_while_it_led_verifies_nothing():
    class Outlasts(Job):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1.0 - self.weight_decay * (1 + self.current_epoch) / 1000)

    trainer = make_trainer(EarlyStopping("val_loss", patience=2), max_epochs=100)
    result = finders.compare(trainer, seeded(Outlasts, rows=256), {"weight_decay": [1.0]})
    assert (result.changes, result.verified) == ({}, False)
    assert "could be run to the end" in result.reason and "stopped" in str(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": {}}, "nothing to try"),
        ({"candidates": "lr"}, "nothing to try"),
        ({"candidates": {"lr": 0.1}}, r"candidates\['lr'\]=0.1 is not a list"),
        ({"candidates": {"lr": []}}, "is not a list"),
        ({"candidates": [0.1]}, r"candidates\[0\]=0.1"),
        ({"candidates": {"lr": range(10**3), "weight_decay": range(10**6)}}, "1,000,000,000 candidates.*Optuna"),
        ({"candidates": {"lr": [1e-4]}}, "only the current values"),
        ({"candidates": {"learning_rate": [1], "lr": [1]}}, "`learning_rate` is no attribute"),
        ({"candidates": GRID, "budget": -1}, "budget=-1"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, message):
    model = job()
    with no_steps(), pytest.raises(snapshot.UsageError, match=message):
        finders.compare(make_trainer(num_sanity_val_steps=0), model, **arguments)


def test_a_budget_that_is_too_small_names_one_that_will_do():
    with pytest.raises(snapshot.UsageError, match="too small for 6 candidates") as error:
        finders.compare(make_trainer(), job(), GRID, budget=0.05)
    enough = float(str(error.value).split("Give ")[1].split()[0])
    assert finders.compare(make_trainer(), job(), GRID, budget=enough).noise is not None


@pytest.mark.parametrize("candidates", [{"lr": [0.01, 0.1], "unused": [1, 2]}, [{"lr": 0.1, "unused": 2}]])
def test_a_setting_that_changes_nothing_is_refused_among_those_that_do(candidates):
    trainer, model = make_trainer(), job()
    with unchanged(trainer, model), pytest.raises(snapshot.UsageError, match="Setting `unused` changed nothing"):
        facades.Tuner(trainer).compare(model, candidates)


def test_a_setting_that_matters_only_late_is_not_refused():
    class Late(Job):
        taken, scale = 0, 1.0

        def training_step(self, batch, batch_idx):
            self.taken += 1
            return super().training_step(batch, batch_idx) * (self.scale if self.taken > 14 else 1)

    result = finders.compare(make_trainer(), seeded(Late, rows=256), {"scale": [2.0, 3.0, 4.0, 5.0]})
    assert result.trials[0].steps <= 14 < result.trials[-1].steps


def test_an_answer_that_a_checkpoint_would_overwrite_is_refused():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(job())
    trainer.save_checkpoint("one.ckpt")
    with pytest.raises(snapshot.UsageError, match="would overwrite the answer"):
        facades.Tuner(make_trainer()).compare(job(), GRID, ckpt_path="one.ckpt")


def test_with_no_time_the_values_stay():
    result = finders.compare(make_trainer(), job(), GRID, time_limit=1e-6)
    assert (result.changes, result.cut_short, result.tried) == ({}, True, False)


def test_a_run_that_stops_early_is_not_taken_to_reach_its_cap():
    def trials(cap):
        trainer = make_trainer(EarlyStopping("val_loss", patience=2), max_epochs=cap)
        return finders.compare(trainer, job(rows=64, lr=0.03), [{"lr": 0.1}, {"weight_decay": 1.0}]).trials

    assert trials(200) == trials(-1)


@pytest.mark.parametrize("door", ["Tuner", "tune", "on_fit_start"])
def test_the_run_is_the_run_with_those_values_by_hand(door):
    candidates = [{"lr": 0.02, "batch_size": 16, "head.0.p": 0.1}, {"weight_decay": 0.5}]

    def compare(trainer, model):
        return facades.Tuner(trainer).compare(model, candidates)

    model, trainer = job(schedule="cosine"), make_trainer(At(door if door.startswith("on_") else None, compare))
    if door == "Tuner":
        compare(trainer, model)
    elif door == "tune":
        assert facades.tune(trainer, model, compare_kwargs={"candidates": candidates})["compare"].changes
    trainer.fit(model)
    compared = outcome(trainer, model)
    model, trainer = job(schedule="cosine", lr=0.02, batch_size=16), make_trainer()
    model.head[0].p = 0.1
    trainer.fit(model)
    assert compared == outcome(trainer, model)


def test_in_mid_run_the_answer_reaches_the_live_optimizer_and_its_schedule():
    at = At("on_train_batch_end", lambda trainer, model: facades.Tuner(trainer).compare(model, {"lr": [0.01]}), 40)
    trainer = make_trainer(at)
    trainer.fit(job(schedule="cosine"))
    cosine = [(1 + math.cos(math.pi * step / 96)) / 2 for step in range(96)]
    expected = [factor * (1e-4 if step < 40 else 0.01) for step, factor in enumerate(cosine)]
    assert [rate for _, _, rate, _ in rates(False)] == pytest.approx(expected)
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {96}


def test_a_new_size_is_refused_in_mid_epoch():
    def compare(trainer, model):
        with pytest.raises(snapshot.UsageError, match="this epoch is half done"):
            facades.Tuner(trainer).compare(model, {"batch_size": [4]})

    make_trainer(at := At("on_train_batch_end", compare, 2)).fit(job())
    assert at.results == [None]


def test_it_runs_after_the_size_and_the_rate_within_one_budget():
    model = job(rows=512)
    asked = {"scale_batch_size_kwargs": {"mode": "efficient"}, "lr_find_kwargs": {}}
    compare = {"candidates": {"weight_decay": [0.1, 5.0]}}
    found = facades.tune(make_trainer(), model, **asked, compare_kwargs=compare, budget=2, monitor="val_loss")
    assert list(found) == ["scale_batch_size", "lr_find", "compare"]
    assert found["compare"].monitor == "val_loss"
    assert rates(True)[-1][2] == found["lr_find"].suggestion()
    assert sum(kit.sizes(trial=True)) <= 2 * 3 * 512


class Chooses(kit.Classifier):
    optimizer = torch.optim.SGD

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.hparams.lr)


def test_a_restart_gets_the_stored_answer_back_even_if_that_is_a_class():
    for tries in (True, False):
        model, trainer = seeded(Chooses, rows=256), make_trainer(facades.AutoResume("run"))
        facades.Tuner(trainer).compare(model, {"optimizer": [torch.optim.Adam]})
        assert (model.optimizer, bool(kit.steps(trial=True))) == (torch.optim.Adam, tries)
        trainer.fit(model)


class Configured(kit.Classifier):
    def __init__(self, lr: float = 1e-5, batch_size: int = 8):
        super().__init__(lr, batch_size, rows=256)


@pytest.mark.integration
def test_the_command_line_writes_the_answer_to_the_config():
    args = ["tune", "--compare_kwargs={candidates: {lr: [1e-6, 1e-2]}}", "--budget=1.5", "--monitor=val_loss"]
    facades.TunerCLI(Configured, args=args, trainer_defaults=QUIET)
    config = yaml.safe_load(pathlib.Path("tuned.yaml").read_text())
    assert config["model"]["lr"] == 0.01
    assert not {"budget", "monitor", "maximize", "compare_kwargs"} & set(config)
