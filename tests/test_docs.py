"""Every Python block in the README and the docs runs, and every link in them leads somewhere."""

import os
import pathlib
import re
import runpy
import subprocess
import sys

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import facades
import finders
import snapshot
from tests.kit import Classifier, make_trainer, seeded

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_on(name):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


WITH_EXAMPLES = [page for page in PAGES if examples_on(page) and page.name != "forecasting.md"]  # that has its own test


@pytest.mark.integration
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run(page):
    """A page may take the first page's model and Trainer for granted. It gets a process, as it may limit the memory."""
    granted = examples_on("docs/tuning.md")[0].partition("found = ")[0]
    pathlib.Path("page.py").write_text("\n".join([granted, *examples_on(page)]), encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            assert re.search(rf"(?im)^#+ {anchor.replace('-', ',?[ -]')}$", linked.read_text(encoding="utf-8")), anchor


@pytest.mark.integration
def test_the_yaml_example_runs():
    (config,) = re.findall(r"^```yaml\n(.*?)^```", (ROOT / "docs/cli.md").read_text(), re.DOTALL | re.MULTILINE)
    pathlib.Path("config.yaml").write_text(config)
    cli = facades.TunerCLI(Classifier, args=["fit", "--config=config.yaml", "--trainer.max_epochs=2"])
    assert cli.model.hparams.batch_size == 16


@pytest.mark.integration
def test_two_processes_share_the_study_of_the_optuna_recipe():
    recipe = examples_on("docs/compare.md")[-1]
    start = "import finders\nfrom tests.kit import *\nmodel, trainer = seeded(), make_trainer()\n"
    command, environment = [sys.executable, "-c", start + recipe], os.environ | {"PYTHONPATH": str(ROOT)}
    assert [each.wait() for each in [subprocess.Popen(command, env=environment) for _ in range(2)]] == [0, 0]
    study = optuna.load_study(study_name="rates", storage=JournalStorage(JournalFileBackend("study.log")))
    assert len({trial.value for trial in study.trials}) == 8
    with finders.trial_runs(make_trainer(), seeded(), monitor="val_loss") as run:
        assert [run(each.params, 0.5).score for each in study.trials] == [each.value for each in study.trials]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [
        name for package in (snapshot, finders, facades) for name in package.__all__ if f"`{name}" not in reference
    ] == []


@pytest.mark.integration
def test_the_quickstart_trains_well(capsys):
    runpy.run_path(str(ROOT / "docs/examples/quickstart.py"), run_name="__main__")
    assert float(re.search(r"Validation accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 98
    assert pathlib.Path("tuning.png").stat().st_size > 1000
