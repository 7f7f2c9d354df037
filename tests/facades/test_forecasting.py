"""The recipes of docs/forecasting.md, as they stand on the page. Each equals the run that is given its values by hand.

darts and neuralforecast come with the `forecasting` extra. With REQUIRE_FORECASTING set, they are never skipped.
"""

import importlib.util
import os
import pathlib
import re

import pytest
import torch

import facades
import snapshot
from tests.kit import as_lists

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]
PAGE = pathlib.Path(__file__).parents[2] / "docs/forecasting.md"


def needs(library):
    is_missing = importlib.util.find_spec(library) is None and not os.environ.get("REQUIRE_FORECASTING")
    return pytest.mark.skipif(is_missing, reason="needs the `forecasting` extra")


def run(library, changes=None):
    """The names that a recipe leaves. With changes to its text, it runs only as far as its fit."""
    code = re.search(rf"^## {library}\n.*?^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.S | re.M)[1]
    if changes:
        code = code[: code.index("\nprint(")]
        for old, new in changes.items():
            assert code.count(old) == 1, old
            code = code.replace(old, new)
    names = {}
    exec(compile(code, f"{PAGE.name}: {library}", "exec"), names)
    return names


def weights(module):
    return as_lists(dict(module.state_dict()))


@needs("darts")
def test_darts():
    tuned = run("darts")
    model, loaded, series = tuned["model"], tuned["loaded"], tuned["series"]
    size, rate = tuned["size"].optimal_batch_size, tuned["rate"].optimal_lr.suggestion()
    assert rate != 1e-3 and size != 2
    by_hand = run("darts", {"size=2": f"size={size}", "1e-3": repr(rate), "[size, rate]": "[]"})["model"]
    assert weights(model.model) == weights(by_hand.model) == weights(loaded.model)
    assert tuned["forecast"] == model.predict(4) == by_hand.predict(4)
    assert (tuned["size"].optimal_batch_size, model.batch_size) == (size, 2)

    window = {"start": 76, "forecast_horizon": 4}
    assert loaded.backtest(series, retrain=False, **window) == by_hand.backtest(series, retrain=False, **window)
    # A backtest makes a model from the saved arguments, the found rate among them. It searches on the past alone.
    on_the_past = run("darts", {"fit(series)": "fit(series[:76])", "1e-3": repr(rate)})["model"].predict(4)
    (forecast,) = loaded.historical_forecasts(series, last_points_only=False, **window)
    assert forecast.values().tolist() == on_the_past.values().tolist()

    loaded.fit(series, epochs=1)
    assert loaded.model.optimizer_kwargs["lr"] != rate

    model.save("clean.pt", clean=True)
    assert type(model).load("clean.pt").predict(4, series) == tuned["forecast"]
    # Finders that have searched, as when two models share their `pl_trainer_kwargs`.
    type(model)(12, 4, pl_trainer_kwargs={"callbacks": [tuned["size"], tuned["rate"]]}).save("second.pt")
    with tuned["safe_globals"]([facades.BatchSizeFinder, facades.LearningRateFinder]):
        type(model).load("second.pt")


@needs("neuralforecast")
def test_neuralforecast():
    tuned = run("neuralforecast")
    nf, loaded, df = tuned["nf"], tuned["loaded"], tuned["df"]
    rate = nf.models[0].learning_rate
    assert rate != 1e-3
    by_hand = run("neuralforecast", {"1e-3": repr(rate), "[LearningRateFinder()]": "[]"})["nf"]
    assert weights(nf.models[0]) == weights(by_hand.models[0]) == weights(loaded.models[0])
    assert list(tuned["forecast"].MLP) == list(nf.predict().MLP) == list(by_hand.predict().MLP)

    folds = {"n_windows": 2, "refit": True}
    assert list(loaded.cross_validation(df, **folds).MLP) == list(by_hand.cross_validation(df, **folds).MLP)
    assert nf.cross_validation(df, **folds).MLP.notna().all()
    assert nf.models[0].learning_rate != rate


@needs("neuralforecast")
def test_the_number_of_windows_of_neuralforecast_is_refused():
    finder = "facades.BatchSizeFinder(batch_arg_name='windows_batch_size')"
    changes = {"from facades import LearningRateFinder": "import facades", "LearningRateFinder()": finder}
    with pytest.raises(snapshot.UsageError, match="the same whatever `windows_batch_size` is"):
        run("neuralforecast", changes)


def test_pytorch_forecasting():
    tuned = run("pytorch-forecasting")
    tft, loaded, df = tuned["tft"], tuned["loaded"], tuned["df"]
    size, rate = tuned["found"]["scale_batch_size"], tft.hparams.learning_rate
    assert rate != 1e-3 and loaded.hparams.learning_rate == rate
    changes = {"1e-3": repr(rate), "facades.tune(trainer, tft, data.to_dataloader())": str({"scale_batch_size": size})}
    by_hand = run("pytorch-forecasting", changes)["tft"]
    assert weights(tft) == weights(by_hand) == weights(loaded)
    assert torch.equal(tuned["forecast"], tft.predict(df)) and torch.equal(tuned["forecast"], by_hand.predict(df))

    def refit(model):
        torch.manual_seed(0)
        tuned["pl"].Trainer(max_epochs=1).fit(model.train(), tuned["data"].to_dataloader(batch_size=size))
        return weights(model)

    assert refit(loaded) == refit(by_hand) != weights(tft)
