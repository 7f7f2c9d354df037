"""Restarts of a run that builds its loaders anew every few epochs, as for a curriculum or a shard at a time."""

import contextlib
import logging
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import snapshot
from facades import AutoResume
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import Blobs, Classifier, make_trainer, seeded, steps

pytestmark = pytest.mark.filterwarnings("error:The (snapshot|order)")
EPOCHS = 5


class Curriculum(Classifier):
    """More samples and larger batches with each epoch, under a schedule that is made for the first one's length."""

    def train_dataloader(self):
        assert self.current_epoch < EPOCHS, "there is no such shard"
        return DataLoader(Subset(self.train_set, self.chosen()), 4 + self.current_epoch // 2, shuffle=True)

    def chosen(self):
        return range(16 + 6 * self.current_epoch)

    def val_dataloader(self):
        return DataLoader(Blobs(8 + 4 * self.current_epoch, seed=self.current_epoch), 4)

    def configure_optimizers(self):
        optimizer, length = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / length))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class SelfPaced(Curriculum):
    configure_optimizers = Classifier.configure_optimizers

    def chosen(self):
        return self.backbone(self.train_set.x)[:, 0].argsort()[:20].tolist()


def run(cls, every, url=None, crash_at=None):
    At.step, At.action, model = crash_at, crash, seeded(cls)
    callbacks = [AutoResume(url, every_n_steps=1)] if url else []
    with contextlib.suppress(Crash):
        make_trainer(At(), *callbacks, max_epochs=EPOCHS, reload_dataloaders_every_n_epochs=every).fit(model)
    return [each.tolist() for each in model.parameters()], steps("val")[-1:]


@pytest.mark.parametrize("every", [1, 2, 3])
@pytest.mark.parametrize("cls", [Curriculum, SelfPaced])
def test_each_restart_has_the_loaders_that_the_run_had(cls, every, caplog):
    caplog.set_level(logging.INFO)
    for crash_at in (7, 13, 18):
        run(cls, every, "runs", crash_at)
    assert run(cls, every, "runs") == (expected := run(cls, every))
    assert run(cls, every, "runs")[0] == expected[0] and not steps()
    assert "edits" not in caplog.text and "otherwise" not in caplog.text


def test_a_snapshot_by_hand_gets_them_too():
    flags = {"max_epochs": EPOCHS, "reload_dataloaders_every_n_epochs": 2}
    first = make_trainer(At(), **flags)
    At.step, At.action = 16, lambda: snapshot.capture(first, url="stored")
    first.fit(seeded(Curriculum))
    expected = steps()[16:]
    snapshot.restore("stored", trainer := make_trainer(At(), **flags), model := seeded(Curriculum))
    trainer.fit(model)
    assert steps() == expected


@pytest.mark.parametrize(("every", "crash_at"), [(1, 5), (1, 13), (2, 11)])
def test_another_attempt_of_the_same_trainer_gets_them_too(every, crash_at):
    expected, model = run(Curriculum, every)[0], seeded(Curriculum)
    callbacks = At(), AutoResume("runs", every_n_steps=3 * every)
    trainer = make_trainer(*callbacks, max_epochs=EPOCHS, reload_dataloaders_every_n_epochs=every)
    At.step, At.action = crash_at, crash
    with pytest.raises(Crash):
        trainer.fit(model)
    At.step = None
    trainer.fit(model)
    assert [each.tolist() for each in model.parameters()] == expected


def test_the_first_shard_may_be_gone():
    class Rolling(Classifier):
        def train_dataloader(self):
            return DataLoader(Blobs(16, seed=int(Path(f"shard-{self.current_epoch}").read_text())), 4)

    for epoch in range(EPOCHS):
        Path(f"shard-{epoch}").write_text(str(epoch))
    expected = run(Rolling, 1)
    run(Rolling, 1, "runs", crash_at=10)
    Path("shard-0").unlink()
    before = dict(vars(DataLoader))
    assert run(Rolling, 1, "runs") == expected
    assert vars(DataLoader) == before  # Lightning wraps its methods while it calls the hook
