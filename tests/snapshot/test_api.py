import copy
import gc
import os
import pickle
import signal
import tracemalloc
import weakref

import attrs
import pytest
import pytorch_lightning as pl
import torch

import snapshot
from tests import kit
from tests.snapshot.resuming_kit import Run


@pytest.mark.parametrize("name", ["plain", "callbacks", "averaging", "finetuning", "metrics", "datamodule", "growing"])
def test_a_fit_inside_preserved_leaves_no_trace(name):
    run = Run(name)
    with snapshot.preserved(run.trainer, run.model, datamodule=run.datamodule) as before:
        first = run.fit()
    assert "discarded" in repr(before)
    kit.JOURNAL.clear()
    assert run.fit() == first


@pytest.mark.parametrize("url", [None, "snapshot"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_preserved_restores_after_an_error_or_ctrl_c(error, url):
    whole, run, handler = Run("plain").fit(), Run("plain"), signal.getsignal(signal.SIGINT)

    def fail(trainer, hook):
        if trainer.global_step == 7:
            raise error

    with pytest.raises((error, SystemExit)), snapshot.preserved(run.trainer, run.model, url=url) as taken:
        run.fit(fail)
    assert "discarded" in repr(taken) and not os.listdir() and signal.getsignal(signal.SIGINT) is handler
    kit.JOURNAL.clear()
    assert run.fit() == whole


def test_ctrl_c_during_a_restore_waits_for_its_end(monkeypatch):
    from snapshot.objects.undo import UndoLog

    trainer, model, put_back = kit.make_trainer(), kit.Classifier(), UndoLog.put_back

    def interrupted(log, **options):
        signal.raise_signal(signal.SIGINT)
        put_back(log, **options)

    monkeypatch.setattr(UndoLog, "put_back", interrupted)
    with pytest.raises(KeyboardInterrupt), snapshot.preserved(trainer, model, url="snapshot") as taken:
        model.note = 1
    assert not hasattr(model, "note") and "discarded" in repr(taken) and not os.listdir()


def test_preserved_works_in_every_hook_of_a_fit():
    def meddle(trainer, hook):
        with snapshot.preserved(trainer):
            for parameter in trainer.lightning_module.parameters():
                parameter.data.normal_()

    assert Run("accumulation").fit(meddle) == Run("accumulation").fit()


def test_a_snapshot_in_memory_is_found_by_its_url_while_its_record_lives():
    trainer, model = kit.make_trainer(), kit.Classifier()
    taken = snapshot.capture(trainer, model)
    url = taken.url
    assert snapshot.load(url) is taken
    del taken
    with pytest.raises(snapshot.StorageError, match="no snapshot"):
        snapshot.load(url)


@pytest.mark.parametrize("release", [list.clear, lambda held: held[0].discard()], ids=["dropped", "discarded"])
def test_memory_is_freed_with_the_record(release):
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.register_buffer("table", torch.zeros(5_000_000))
    gc.disable()
    tracemalloc.start()
    try:
        held = [snapshot.capture(trainer, model)]
        assert tracemalloc.get_traced_memory()[0] > model.table.nbytes
        release(held)
        assert tracemalloc.get_traced_memory()[0] < model.table.nbytes / 4
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_stored_snapshot_does_not_keep_the_model_alive():
    trainer, model = kit.make_trainer(), kit.Classifier()
    snapshot.capture(trainer, model, url="snapshot")
    alive = weakref.ref(model)
    pickle.dumps(trainer)
    del trainer, model
    gc.collect()
    assert alive() is None


def test_the_record_is_frozen_and_short():
    model = kit.Classifier()
    model.best = taken = snapshot.capture(kit.make_trainer(), model)
    assert len(repr(taken)) < 120 and taken.nbytes > 0 and copy.deepcopy(model).best is taken
    for record, name in ((taken, "model"), (taken.model, "module")):
        with pytest.raises(attrs.exceptions.FrozenInstanceError):
            setattr(record, name, None)
    taken.discard()
    with pytest.raises(snapshot.StorageError, match="discarded"):
        snapshot.restore(taken, kit.make_trainer(), model)


def test_a_snapshot_from_between_runs_goes_into_new_objects():
    first, second = Run("metrics"), Run("metrics", seed=9)
    first.fit()
    snapshot.capture(first.trainer, url="made")
    os.rename("made", "snapshot")
    with snapshot.override(first.trainer, max_epochs=4):
        kit.JOURNAL.clear()
        expected = first.fit()
    with snapshot.override(second.trainer, max_epochs=4):
        outcome = second.resume("snapshot")
    assert outcome == expected | {"warnings": []}


@pytest.mark.parametrize("name", ["schedulers", "metrics", "datamodule", "callbacks"])
def test_equal_runs_have_an_empty_diff_and_unequal_ones_do_not(name):
    moment = ("on_train_batch_end", 6)
    a, b, c = (
        Run(name, seed=seed).fit_and_capture([moment], url)[1][moment][0]
        for seed, url in ((0, None), (0, "b"), (1, None))
    )
    assert snapshot.diff(a, b) == []
    assert "model.head.1.weight: float32[3, 8] (" in "\n".join(map(str, snapshot.diff(b, c)))


def test_arguments_are_checked():
    trainer, model = kit.make_trainer(), kit.Classifier()
    for call, fault in (
        (lambda: snapshot.capture(model, trainer), "`trainer` is a Classifier"),
        (lambda: snapshot.capture(trainer, model.head), "`model` is a Sequential"),
        (lambda: snapshot.restore(snapshot.capture(trainer, model), kit.make_trainer()), "Pass `model`"),
        (lambda: snapshot.diff("a", "b"), "snapshot.load"),
    ):
        with pytest.raises(snapshot.UsageError, match=fault):
            call()


@pytest.mark.integration
def test_the_other_namespace_resumes():
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.demos.boring_classes import BoringModel

    def build(seed):
        def save(trainer, *_):
            if trainer.global_step == 3:
                snapshot.capture(trainer, url="snapshot")

        saver = type("Saver", (lightning.Callback,), {"on_train_batch_end": staticmethod(save)})()
        return kit.make_trainer(saver, cls=lightning.Trainer, max_steps=6), kit.seeded(BoringModel, seed=seed)

    (trainer, model), (new_trainer, new_model) = build(0), build(1)
    trainer.fit(model)
    snapshot.restore("snapshot", new_trainer, new_model)
    new_trainer.fit(new_model)
    assert kit.as_lists(new_model.state_dict()) == kit.as_lists(model.state_dict())
    with pytest.raises(snapshot.UsageError, match="Import everything from one"):
        snapshot.capture(pl.Trainer(logger=False), model)


def test_a_model_that_the_trainer_got_after_the_capture_is_named():
    trainer = kit.make_trainer(max_steps=1)
    with pytest.warns(UserWarning, match="got its model only after the capture"), snapshot.preserved(trainer):
        trainer.fit(kit.Classifier())


def test_an_object_that_is_left_out_for_one_part_is_named_whole():
    model, callback = kit.Classifier(), pl.Callback()
    callback.ema = torch.optim.swa_utils.AveragedModel(model.head, avg_fn=lambda old, new, count: new)
    saved = snapshot.capture(kit.make_trainer(callback), model)
    with pytest.warns(UserWarning, match=r"all of callbacks\['Callback'\]\.ema \(for .*avg_fn\)"):
        snapshot.restore(saved, kit.make_trainer(pl.Callback()), kit.Classifier())
