"""`tune` writes a config that `fit` takes, and the callbacks work from YAML."""

import codecs
import logging
import pathlib
import sys

import jsonargparse
import pytest
import pytorch_lightning as pl
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from pytorch_lightning.cli import LightningCLI

import facades
import snapshot
from facades.cli import decoded
from tests.kit import JOURNAL, no_steps, outcome, sizes
from tests.scripts.cli_app import Data, Model

pytestmark = pytest.mark.slow

CONFIG = """\
seed_everything: 3
model:
  lr: 1e-7
  title: Größe
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: False
  enable_checkpointing: False
  enable_progress_bar: False
  enable_model_summary: False
"""
SHORT = ["--lr_find_kwargs={num_training: 8, min_lr: 1e-4}", "--trainer.auto_scale_batch_size=True"]


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["app"])
    pathlib.Path("config.yaml").write_text(CONFIG, encoding="utf-8")


def run(*args, cls=None, classes=(Model, Data), **kwargs):
    JOURNAL.clear()
    return (cls or facades.TunerCLI)(*classes, args=list(args), save_config_callback=None, **kwargs)


def tuned(path="tuned.yaml"):
    return yaml.safe_load(pathlib.Path(path).read_text())


@pytest.mark.parametrize("cls", [None, LightningCLI])
def test_fit_takes_what_tune_writes(cls, capsys, caplog):
    caplog.set_level(logging.INFO)
    cli = run("tune", "--config=config.yaml", *SHORT)
    printed = capsys.readouterr().out
    assert (tuned()["model"]["lr"], tuned()["data"]["batch_size"]) == (cli.model.hparams.lr, 16)
    assert "data.batch_size: 16" in printed and "tuned.yaml" in printed
    assert "Learning rate" not in printed and sum("Learning rate" in each for each in caplog.messages) == 1
    assert sizes() == []
    cli = run("fit", "--config=tuned.yaml", cls=cls)
    from_file = outcome(cli.trainer, cli.model)
    assert cli.model.title == "Größe"
    cli = run("fit", "--config=config.yaml", f"--model.lr={cli.model.hparams.lr!r}", "--data.batch_size=16")
    assert from_file == outcome(cli.trainer, cli.model)


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_the_tuned_config_is_no_more_open_than_its_source(mode):
    pathlib.Path("config.yaml").chmod(mode)
    run("tune", "--config=config.yaml", SHORT[0])
    assert pathlib.Path("tuned.yaml").stat().st_mode & 0o777 & ~mode == 0


def test_classes_by_path_the_accumulation_and_another_place():
    classes = ["--model=tests.scripts.cli_app.Model", "--data=tests.scripts.cli_app.Data", "--trainer.logger=False"]
    run("tune", *classes, "--scale_batch_size_kwargs={effective_batch_size: 48}", "--output=a b/[x].yaml", classes=())
    config = tuned("a b/[x].yaml")
    assert (config["data"]["init_args"]["batch_size"], config["trainer"]["accumulate_grad_batches"]) == (16, 3)


@pytest.mark.filterwarnings("ignore:.*will be overridden")
def test_an_optimizer_from_the_config():
    optimizer = ["--optimizer=Adam", "--optimizer.lr=1e-7", "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
    run("tune", "--config=config.yaml", *optimizer, *SHORT)
    rate = tuned()["optimizer"]["init_args"]["lr"]
    assert rate > 1e-4
    assert run("fit", "--config=tuned.yaml").trainer.optimizers[0].param_groups[0]["initial_lr"] == rate

    finder = ["--trainer.callbacks+=facades.LearningRateFinder", "--trainer.callbacks.num_training_steps=8"]
    cli = run("fit", "--config=config.yaml", *optimizer, *finder)
    (group,), state = cli.trainer.optimizers[0].param_groups, cli.trainer.optimizers[0].state
    assert group["initial_lr"] == cli.trainer.callbacks[0].optimal_lr.suggestion()
    assert {int(each["step"]) for each in state.values()} == {32}, "the trials' steps are not in it"


def test_a_linked_argument_and_a_plain_trainer_class():
    class Linked(facades.TunerCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--batch_size", type=int, default=2)
            parser.link_arguments("batch_size", "data.batch_size")

    run("tune", "--config=config.yaml", "--scale_batch_size_kwargs={}", cls=Linked, trainer_class=pl.Trainer)
    assert run("fit", "--config=tuned.yaml", cls=Linked).datamodule.batch_size == 16


def test_the_config_that_a_fit_saved_can_be_tuned():
    facades.TunerCLI(
        Model,
        Data,
        args=[
            "fit",
            "--config=config.yaml",
            "--trainer.logger=pytorch_lightning.loggers.CSVLogger",
            "--trainer.logger.save_dir=.",
        ],
    )
    run("tune", "--config=lightning_logs/version_0/config.yaml", *SHORT)
    assert tuned()["data"]["batch_size"] == 16


def test_a_value_with_no_place_in_the_config_is_refused():
    class Fixed(Data):
        def __init__(self):
            super().__init__()
            self.rows = 2

    with no_steps(), pytest.raises(snapshot.UsageError, match="The config has no `rows`"):
        run("tune", "--config=config.yaml", "--trainer.auto_scale_batch_size=rows", classes=(Model, Fixed))


CALLBACKS = """\
  callbacks:
    - class_path: facades.BatchSizeFinder
      init_args: {epochs: [0], memory_limit: 20GB, mode: binsearch, margin: 0}
    - class_path: facades.LearningRateFinder
      init_args: {min_lr: 1e-3, max_lr: 1, num_training_steps: 4, update_attr: True, epochs: [0]}
    - class_path: facades.OutOfMemoryRecovery
    - class_path: facades.AutoResume
      init_args: {url: runs, every: "00:30:00", keep: 1}
    - class_path: facades.DivergenceRecovery
    - class_path: facades.Finetuning
      init_args:
        lr_find: {num_training: 4, min_lr: 1e-3}
"""


@pytest.mark.parametrize(
    "strategy",
    [
        "[freeze_unfreeze, 1]\n        modules: [backbone]",
        "[unfreeze_milestones, [[1, 1], 2]]",
        "{class_path: pytorch_lightning.callbacks.BackboneFinetuning, init_args: {unfreeze_backbone_at_epoch: 1}}",
    ],
)
def test_callbacks_from_yaml(strategy, recwarn):
    pathlib.Path("config.yaml").write_text(f"{CONFIG}{CALLBACKS}        strategy: {strategy}\n", encoding="utf-8")
    cli = run("fit", "--config=config.yaml", "--trainer.max_epochs=2")
    (finetuning,) = (each for each in cli.trainer.callbacks if isinstance(each, facades.Finetuning))
    assert (cli.datamodule.batch_size, list(finetuning.results)) == (20, [0, 1])
    assert all(parameter.requires_grad for parameter in cli.model.parameters())
    assert not [each for each in recwarn if "subclass spec" in str(each.message)]


def test_a_restart_in_the_same_log_folder_keeps_the_first_config():
    def steps_after(epochs):
        logger = "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs", "--trainer.logger.version=0"
        resume = "--trainer.callbacks+=facades.AutoResume", "--trainer.callbacks.url=runs"
        arguments = ["fit", "--config=config.yaml", *logger, *resume, f"--trainer.max_epochs={epochs}"]
        return facades.TunerCLI(Model, Data, args=arguments).trainer.global_step

    assert steps_after(1) * 2 == steps_after(2)
    assert "max_epochs: 1" in pathlib.Path("logs/lightning_logs/version_0/config.yaml").read_text()


@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
def test_each_namespaces_finetuning_declares_its_strategies(namespace, recwarn):
    module = facades if namespace == "pytorch_lightning" else facades.lightning
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(module.Finetuning, "it")
    for text, kind in (("freeze", "str"), (f"{namespace}.callbacks.BackboneFinetuning", "BackboneFinetuning")):
        assert type(parser.instantiate(parser.parse_args([f"--it.strategy={text}"])).it.strategy).__name__ == kind
    assert not recwarn


WINDOWS = CONFIG.replace("\n", "\r\n")


@pytest.mark.parametrize(
    "data",
    [
        WINDOWS.encode("utf-8-sig"),
        WINDOWS.encode("cp1252"),
        WINDOWS.encode("utf-16"),
        WINDOWS.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + WINDOWS.encode("utf-16-be"),
        WINDOWS.encode("cp1252") + b"\x1a",
    ],
    ids=["bom", "ansi", "powershell", "no bom", "big-endian", "dos"],
)
def test_configs_saved_by_windows_editors(data):
    pathlib.Path("config.yaml").write_bytes(data)
    run("tune", "--config=config.yaml", "--scale_batch_size_kwargs={}")
    assert (tuned()["seed_everything"], tuned()["model"]) == (
        3,
        {"lr": 1e-7, "limit": 20, "title": "Größe", "batch_size": 16},
    )


@given(
    st.text(st.characters(categories=["L", "N", "P", "S"])), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
)
@example("lr \N{MULTIPLICATION SIGN} \N{SQUARE ROOT}batch \N{GREATER-THAN OR EQUAL TO} 1e-3 \N{BALLOT X}", "utf-8")
@example("häälestää", "cp1252")
@example("10\N{SUPERSCRIPT MINUS}\N{SUPERSCRIPT THREE}", "utf-16-be")
def test_no_text_is_too_odd_to_be_read(note, encoding):
    text = f"model:\n  note: {note}\n"
    assert decoded(text.encode(encoding)) == text


def test_a_config_past_the_limits_is_refused(capsys):
    pathlib.Path("config.yaml").write_text("model: " + "[" * 5000)
    with pytest.raises(SystemExit):
        run("tune", "--config=config.yaml")
    assert "config.yaml cannot be read: it is nested deeper" in capsys.readouterr().err


@pytest.mark.parametrize("limit", ["600", "00:00:10:00"])
def test_with_no_flags_the_size_is_the_efficient_one(limit):
    results = run("tune", "--config=config.yaml", f"--time_limit={limit}").trainer.tuner.results
    assert (results["scale_batch_size"].mode, results["lr_find"].cut_short) == ("efficient", False)
    assert run("fit", "--config=tuned.yaml").model.hparams.lr == results["lr_find"].suggestion()
