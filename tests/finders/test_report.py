"""Results as text, JSON, HTML and figures."""

import json
import pickle
import sys

import attrs
import matplotlib
import pytest
from matplotlib import pyplot

import facades
import finders
from tests import kit

matplotlib.use("agg")
SEARCHES = {
    "trials": lambda *job: finders.lr_find(*job, num_training=10, min_lr=1e-2, max_lr=1e30, early_stop_threshold=None),
    "valley": lambda *job: finders.lr_find(*job, num_training=30, rule="valley"),
    "size": lambda *job: finders.scale_batch_size(*job, mode="binsearch"),
    "efficient": lambda *job: finders.scale_batch_size(*job, mode="efficient"),
    "tune": lambda *job: facades.tune(*job)["lr_find"],
    "untried": lambda *job: finders.scale_batch_size(*job, max_trials=0),
}


@pytest.fixture(scope="module", params=SEARCHES)
def result(request):
    return SEARCHES[request.param](kit.make_trainer(), kit.seeded(limit=20))


def test_text(result):
    assert f"{result.suggestion():.3g}" in str(result).splitlines()[0]
    assert result.reason in repr(result)
    assert len(str(result).splitlines()) > len(result.trials)


def test_it_is_frozen_and_survives_json_and_pickle(result):
    read = (
        finders.BatchSizeResult.from_dict
        if isinstance(result, finders.BatchSizeResult)
        else finders.LearningRateResult.from_dict
    )
    assert read(json.loads(result.to_json())) == pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        result.reason = ""


def test_the_plot_marks_the_suggestion(result):
    figure, ax = pyplot.subplots()
    assert result.plot(suggest=True, ax=ax) is figure
    if result.quality_trials:
        drawn = {tuple(line.get_ydata()): line.get_label() for line in figure.axes[-1].lines}
        assert set(drawn) == {tuple(dict(each.curve).values()) for each in result.quality_trials}
        assert "yours" in {label.partition(":")[0] for label in drawn.values()}
    if isinstance(result, finders.LearningRateResult) or not result.quality_trials:
        assert [result.suggestion()] * 2 in [list(line.get_xdata()) for line in ax.lines]
    if isinstance(result, finders.LearningRateResult):
        assert [result.previous] * 2 in [list(line.get_xdata()) for line in ax.lines]
    pyplot.close(figure)


def test_without_matplotlib(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        result.plot()
    page = attrs.evolve(result, reason="<script>")._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<img" not in page


def test_a_notebook_gets_the_plot_and_no_stray_figure():
    pyplot.close("all")  # those of earlier tests in this process
    assert "<img" in SEARCHES["size"](kit.make_trainer(), kit.seeded())._repr_html_()
    assert not pyplot.get_fignums()
