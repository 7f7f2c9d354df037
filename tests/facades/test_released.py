"""What each release offered and stored keeps working. The fixtures were written by those releases."""

import inspect
import json
import pickle
import pkgutil
import shutil
import subprocess
import sys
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
            before, now = released.replace("maximize=False", "maximize=None").split(", "), parameters(found)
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


LONG = FIXTURES.with_name("8227f10")
LONG_OUTCOME = json.loads((LONG / "outcome.json").read_text())


@pytest.mark.filterwarnings("error:The snapshot")
def test_a_long_run_with_every_search_and_callback_starts_again():
    shutil.copytree(LONG / "auto_resume", "run")
    trainer, model = released_run.make_long_trainer("run"), kit.seeded(released_run.Validated)
    trainer.tune(model, **released_run.EVERY_SEARCH)
    trainer.fit(model)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert weights == pytest.approx(LONG_OUTCOME["weights"], abs=1e-4)
    finder = next(each for each in trainer.callbacks if isinstance(each, facades.LearningRateFinder))
    for name, result in (trainer.tuner.results | {"in the fit": finder.results[2]}).items():
        stored = LONG_OUTCOME["results"][name]  # of the run that was not stopped, whose timings were others
        assert (result.suggestion(), len(result.trials)) == (stored["suggestion"], len(stored["trials"])), name


def test_pickled_callbacks_and_results_of_every_kind_open():
    stored = pickle.loads((LONG / "objects.pickle").read_bytes())
    assert_are_the_released_results(stored["results"], LONG_OUTCOME)
    assert all("<img" in result._repr_html_() for result in stored["results"].values())
    recovery, finetuning, finder = stored["callbacks"]
    assert (recovery.events, finetuning.strategy) == ([], ("freeze_unfreeze", 1))
    assert finder.optimal_lr.suggestion() == stored["results"]["in the fit"].suggestion()


@pytest.mark.parametrize("module", ["finders.compare.result", "facades.freezing"])
def test_a_pickle_may_be_the_first_to_import_snaptune(module):
    name = {"finders.compare.result": "Comparison", "facades.freezing": "Thaw"}[module]
    code = f"import pickle; pickle.loads(b'c{module}\\n{name}\\n.'); import finders; assert callable(finders.compare)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(facades.__file__).parents[1], check=True)
