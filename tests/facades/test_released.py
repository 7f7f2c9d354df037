"""What each release offered and stored keeps working. The fixtures were written by those releases."""

import inspect
import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import facades
import snapshot
from tests import kit
from tests.facades import released_run

FIXTURES = Path(__file__).parent / "fixtures/0211ac3"
OUTCOME = json.loads((FIXTURES / "outcome.json").read_text())
TUNED = FIXTURES.with_name("cfcdf14")
TUNED_OUTCOME = json.loads((TUNED / "outcome.json").read_text())


def parameters(function):
    marks = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        marks.get(each.kind, "") + each.name + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


@pytest.mark.integration
@pytest.mark.parametrize("release", [FIXTURES, TUNED], ids=lambda folder: folder.name)
def test_every_name_keeps_its_arguments_and_gains_only_optional_keywords(release):
    for name, released in json.loads((release / "surface.json").read_text()).items():
        found = pkgutil.resolve_name(name)
        if released is not None:
            before, now = released.split(", "), parameters(found)
            kept = [each for each in now if each in before or not (each.startswith("*") and "=" in each)]
            assert kept == list(filter(None, before)), name


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


def assert_are_the_released_results(results, outcome=OUTCOME):
    assert holds({name: result.to_dict() for name, result in results.items()}, outcome["results"])
    assert all(result.reason in str(result) and not result.cut_short for result in results.values())


@pytest.mark.filterwarnings(
    "error:The snapshot", "ignore:.*as they are. callbacks..LambdaCallback...on_train_batch_end. M"
)
def test_a_snapshot_with_every_callback_resumes():
    trainer, model = released_run.make_trainer(pl.callbacks.LambdaCallback()), released_run.Model()
    snapshot.restore(FIXTURES / "snapshot", trainer, model)
    trainer.fit(model)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert weights == pytest.approx(OUTCOME["weights"], abs=1e-4)  # other processors round otherwise
    assert_are_the_released_results(released_run.results(trainer))


def test_a_checkpoint_gives_its_results_back():
    trainer, model = released_run.make_trainer(), kit.seeded(released_run.Model)
    trainer.fit(model, ckpt_path=FIXTURES / "run.ckpt")
    assert (model.lr, model.batch_size) == (OUTCOME["lr"], 8)
    assert_are_the_released_results(released_run.results(trainer))


def test_pickled_results_open():
    assert_are_the_released_results(pickle.loads((FIXTURES / "results.pickle").read_bytes()))


def test_a_tuned_script_starts_again_with_its_stored_answers_and_no_search():
    shutil.copytree(TUNED / "auto_resume", "run")
    trainer, model = released_run.make_tuned_trainer("run"), released_run.Model()
    trainer.tune(model)
    trainer.fit(model)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert weights == pytest.approx(TUNED_OUTCOME["weights"], abs=1e-4)
    assert_are_the_released_results(released_run.tuned_results(trainer), TUNED_OUTCOME)


def test_results_of_the_efficient_mode_open_and_can_be_drawn():
    results = pickle.loads((TUNED / "results.pickle").read_bytes())
    assert_are_the_released_results(results, TUNED_OUTCOME)
    assert all("<img" in result._repr_html_() for result in results.values())
    finder = facades.BatchSizeFinder("efficient", epochs=[1])
    finder.load_state_dict(torch.load(TUNED / "run.ckpt")["callbacks"][finder.state_key])
    assert finder.result == results["in the fit"]
