"""What a restart does with the logs and the checkpoints."""

import contextlib
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import snapshot
from facades import AutoResume, Tuner
from snapshot.storage import Folder
from tests.facades.run_files import files
from tests.facades.test_auto_resume import At, Crash, crash, crashed, names, start
from tests.kit import make_trainer, no_steps, seeded


def run(folder, crash_at=None, every_n_steps=7, **saving):
    At.step, At.action = crash_at, crash
    saver = ModelCheckpoint(f"{folder}/saved", **{"monitor": "val_loss", "save_last": True} | saving)
    logger = CSVLogger(folder, "logs", "only", flush_logs_every_n_steps=2)
    resume = AutoResume(f"{folder}/runs", every_n_steps=every_n_steps)
    trainer = make_trainer(At(), saver, resume, logger=logger, enable_checkpointing=True, max_epochs=5)
    try:
        trainer.fit(seeded())
    except Crash:
        assert crash_at is not None
    return saver


@pytest.mark.parametrize("saving", [{}, {"save_top_k": 2}, {"monitor": None, "every_n_train_steps": 2}])
@pytest.mark.parametrize("crashes", [(6,), (13,), (12, 13, 22)])
def test_the_files_are_those_of_the_undisturbed_run(crashes, saving):
    run("calm", **saving)
    for step in (*crashes, None, None):
        run("disturbed", step, **saving)
    assert files("disturbed") == files("calm")


def test_the_files_are_those_of_the_undisturbed_run_after_a_write_that_failed(monkeypatch):
    commit = Folder.commit

    def fails_the_second_time(self, content):
        if self.url.endswith("2"):
            raise OSError("No space left on device")
        commit(self, content)

    run("calm")
    with monkeypatch.context() as patches, pytest.raises(snapshot.StorageError, match="No space"):
        patches.setattr(Folder, "commit", fails_the_second_time)
        run("disturbed")
    run("disturbed")
    assert files("disturbed") == files("calm")


@pytest.mark.parametrize(
    ("crashes", "tunes"), [((3,), False), ((13,), False), ((9, 11, 14), False), ((3,), True), ((9, 14), True)]
)
def test_tensorboard_has_the_undisturbed_runs_curves(crashes, tunes):
    def curves(folder, *steps):
        for At.step in (*steps, None, None):
            At.action, logger = crash, TensorBoardLogger(folder, "", 0)
            resume = AutoResume(f"{folder}/runs", every_n_steps=4)
            trainer, model = make_trainer(LearningRateMonitor("step"), resume, logger=logger), seeded()
            if tunes:
                Tuner(trainer).scale_batch_size(model, max_val=8)
            trainer.callbacks.append(At())
            with contextlib.suppress(Crash):
                trainer.fit(model)
        events = EventAccumulator(f"{folder}/version_0", purge_orphaned_data=False).Reload()
        return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}

    assert curves("disturbed", *crashes) == (calm := curves("calm")) != {}
    assert calm.get("tuned/batch_size") == ([(0, 8)] if tunes else None)


@pytest.mark.parametrize("crashes", [(7,), (13, 14), (7, 14)])
def test_tensorboard_has_each_validation_outside_the_fits_once(crashes):
    def curve(folder, *steps):
        for At.step in (*steps, None):
            At.action, logger, model = crash, TensorBoardLogger(folder, "", 0), seeded()
            trainer = make_trainer(At(), AutoResume(f"{folder}/runs", every_n_steps=1), logger=logger)
            with contextlib.suppress(Crash):
                for trainer.fit_loop.max_epochs in (2, 4):
                    trainer.validate(model, verbose=False)
                    trainer.fit(model)
        events = EventAccumulator(f"{folder}/version_0", purge_orphaned_data=False).Reload()
        return [(each.step, each.value) for each in events.Scalars("val_loss")]

    assert curve("disturbed", *crashes) == (calm := curve("calm")) and len(calm) == 6


def test_an_mlflow_run_keeps_its_first_parameters():
    logged = {}

    class OneRun(MLFlowLogger):
        experiment = name = version = save_dir = None
        __init__ = log_metrics = finalize = lambda *_, **__: None

        def log_hyperparams(self, params):
            if logged.setdefault("lr", params["lr"]) != params["lr"]:
                raise RuntimeError("INVALID_PARAMETER_VALUE: Changing param values is not allowed.")

    make_trainer(AutoResume("runs"), logger=OneRun(), max_epochs=1).fit(seeded())
    trainer = make_trainer(AutoResume("runs"), logger=OneRun(), max_epochs=2)
    with pytest.warns(UserWarning, match="MLflow"):
        trainer.fit(seeded(lr=0.5))
    assert (trainer.global_step, logged) == (10, {"lr": 0.01})


def test_a_real_mlflow_run_goes_on_with_an_edited_rate(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    store = (tmp_path / "mlruns").as_uri()
    first = MLFlowLogger(tracking_uri=store)
    make_trainer(AutoResume("runs"), logger=first, max_epochs=1).fit(seeded())
    again = MLFlowLogger(tracking_uri=store, run_id=first.run_id)
    trainer = make_trainer(AutoResume("runs"), logger=again, max_epochs=2)
    with pytest.warns(UserWarning, match="MLflow"):
        trainer.fit(seeded(lr=0.5))
    client = mlflow.MlflowClient(store)
    assert client.get_run(first.run_id).data.params["lr"] == "0.01"
    assert sorted(each.step for each in client.get_metric_history(first.run_id, "train_loss_step")) == list(range(10))


@pytest.mark.parametrize("has_dirpath", [True, False])
def test_the_password_in_the_url_of_checkpoints_and_logs_is_not_stored(has_dirpath, tmp_path):
    def trained(name, *crashes):
        root = f"memory://ann:made-up@store/{tmp_path.name}/{name}"
        for At.step in (*crashes, None):
            At.action = crash
            saver = ModelCheckpoint(f"{root}/saved" if has_dirpath else None, monitor="val_loss", save_last=True)
            flags = {"logger": TensorBoardLogger(root, version=0), "enable_checkpointing": True, "max_epochs": 5}
            trainer = make_trainer(At(), saver, AutoResume(name, every_n_steps=7), default_root_dir=root, **flags)
            with contextlib.suppress(Crash):
                trainer.fit(seeded())
            assert not any(b"made-up" in each.read_bytes() for each in Path(name).rglob("*") if each.is_file())
        saved = fsspec.filesystem("memory").ls(saver.dirpath, detail=False)
        return trainer, [
            each.replace(name, "") for each in (saver.best_model_path, *saver.best_k_models, *sorted(saved))
        ]

    trainer, paths = trained("disturbed", 13, 22, None)
    assert paths == trained("calm")[1] and "made-up" in paths[0]
    snapshot.capture(trainer, url="by_hand")
    assert not any(b"made-up" in each.read_bytes() for each in Path("by_hand").iterdir())
    saver = ModelCheckpoint(trainer.checkpoint_callback.dirpath, monitor="val_loss", save_last=True)
    snapshot.restore("by_hand", make_trainer(At(), saver, AutoResume("other"), enable_checkpointing=True), seeded())
    assert saver.best_model_path == trainer.checkpoint_callback.best_model_path


def test_the_best_checkpoint_is_found_after_the_folder_has_moved():
    run("calm")
    run("old", 13)
    shutil.move("old", "new")
    saver = run("new")
    assert files("new") == files("calm") and Path(saver.best_model_path).parent == Path("new/saved").resolve()
    assert not Path("old").exists()


@pytest.mark.parametrize("url", ["runs", "memory://beside-a-transaction"])
def test_a_snapshot_is_no_part_of_the_transaction_in_which_lightning_saves(url):
    with fsspec.core.url_to_fs(url)[0].transaction:
        snapshot.capture(make_trainer(), seeded(), url=url)
        assert snapshot.load(url).model.state_dict()


def test_files_of_others_stay():
    run("job", 13)
    Path("job/saved/epoch=9-step=99.ckpt").write_text("another run's")
    run("job")
    assert Path("job/saved/epoch=9-step=99.ckpt").read_text() == "another run's"


def test_a_url_that_cannot_be_written_is_refused_before_any_step():
    Path("file").touch()
    with pytest.raises(snapshot.StorageError, match="file/runs"), no_steps():
        make_trainer(AutoResume("file/runs")).fit(seeded())


@pytest.mark.parametrize("failures", [1, 99])
def test_a_read_error_is_not_taken_for_damage(failures, monkeypatch, recwarn):
    expected = start(url=None)
    crashed(7, every_n_steps=2)
    stored, left, open_file = names(), [failures], LocalFileSystem._open

    def unreliable(self, path, mode="rb", *args, **kwargs):
        if "payload" in path and "r" in mode and left[0]:
            left[0] -= 1
            raise ConnectionError("try again")
        return open_file(self, path, mode, *args, **kwargs)

    monkeypatch.setattr(LocalFileSystem, "_open", unreliable)
    monkeypatch.setattr("snapshot.trainer.series._PAUSES", (0, 0))
    if failures > 1:
        with pytest.raises(snapshot.StorageError, match="try again"):
            start()
        assert names() == stored
        left[0] = 0
    assert start() == expected and not left[0] and not any("damaged" in str(each.message) for each in recwarn)


@pytest.mark.parametrize(("crash_at", "surplus"), [(13, 0), (17, 1)])
def test_a_lower_save_top_k_is_kept_to(crash_at, surplus):
    run("run", crash_at, save_top_k=2)
    saver = run("run", save_top_k=1)
    assert len(saver.best_k_models) == 1 and len(files("run")[1]) == 2 + surplus  # with `last.ckpt`
