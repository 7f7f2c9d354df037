"""At a restart, what the run never changed is the script's, unless the script may have drawn it at random."""

import argparse
import contextlib
import dataclasses
import gc
import logging
import os
import random
import shutil
import uuid
import warnings
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, random_split

import snapshot
from facades import AutoResume
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import Blobs, Classifier, make_trainer, seeded, steps

pytestmark = pytest.mark.filterwarnings("error:The snapshot")


def start(model, data=None, crash_at=None, url="runs", **flags):
    At.step, At.action = crash_at, crash
    with contextlib.suppress(Crash):
        make_trainer(At(), *[AutoResume(url, every_n_steps=1)] if url else [], **flags).fit(model, data)
    return model


def weights(model):
    return [each.tolist() for each in model.parameters()]


def is_stored(content, folder="runs"):
    content = content.encode() if isinstance(content, str) else content.numpy().tobytes()
    files = [each.read_bytes() for each in Path(folder).rglob("*") if each.is_file()]
    return any(form in file for form in (content, content.hex().encode()) for file in files)


class Records(torch.utils.data.Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return torch.full((5,), float(self.records[index]["name"][-2:]) / 40), self.records[index]["label"]


def records(label=0):
    return [{"name": f"patient-{number:02}", "label": label if number < 30 else 2} for number in range(40)]


class Data(pl.LightningDataModule):
    def __init__(self, rows, password="hunter2-hunter2"):
        super().__init__()
        self.rows, self.login = rows, {"ann": password, "calls": 0}

    def train_dataloader(self):
        self.login["calls"] += 1
        return DataLoader(self.rows, 8, shuffle=True)


def labelled(label):
    return TensorDataset(Blobs().x, torch.full((40,), label))


@pytest.mark.parametrize("is_seeded", [True, False])
@pytest.mark.parametrize("holder", ["datamodule", "loader", "model"])
@pytest.mark.parametrize("make", [labelled, lambda label: Records(records(label))], ids=["tensors", "records"])
def test_corrected_labels_are_used(make, holder, is_seeded):
    def run(label, crash_at):
        model, rows = seeded(), make(label)
        is_seeded or torch.seed()
        if holder == "model":
            model.train_set = rows
        data = {"datamodule": Data(rows), "loader": DataLoader(rows, 8)}.get(holder)
        return start(model, data, crash_at).trainer.train_dataloader.dataset

    run(0, 7)
    assert run(1, None)[0][1] == 1 and len(steps()) == 8


def test_data_and_credentials_are_not_stored():
    start(seeded(), Data(Records(records())), crash_at=7)
    assert not is_stored("patient-") and not is_stored("hunter2")
    start(model := seeded(), url="other")
    assert not is_stored(model.train_set.x, "other") and is_stored(model.head[1].weight.detach(), "other")
    data = Data(Records(records()), "renewed-password")
    start(seeded(), data)
    assert data.login["ann"] == "renewed-password"


def test_a_data_set_that_a_loaders_hook_keeps_restarts_exactly():
    class Late(pl.LightningDataModule):
        def train_dataloader(self):
            self.rows = Records(records())
            return DataLoader(self.rows, 8, shuffle=True)

    start(seeded(), Late(), crash_at=7)
    assert not is_stored("patient-")
    assert weights(start(seeded(), Late())) == weights(start(seeded(), Late(), url=None))


class Private(Classifier):
    def __init__(self, token):
        super().__init__()
        self._token = token

    def on_fit_start(self):
        self.headers = {"Authorization": f"Bearer {self._token}"}


def test_a_renewed_token_is_used_and_neither_stored_nor_shown(caplog):
    caplog.set_level(logging.INFO)
    start(seeded(Private, "made-up-token-1"), crash_at=7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = start(seeded(Private, "made-up-token-2"))
        start(seeded(Private, "made-up-token-3"))  # which makes it no other run
    assert model.headers == {"Authorization": "Bearer made-up-token-2"} and not is_stored("made-up")
    assert "model.token" in caplog.text and "made-up" not in caplog.text + str([each.message for each in caught])


def test_a_token_that_the_run_has_fetched_is_not_stored():
    class LogsIn(Classifier):
        token = None

        def on_train_epoch_end(self):
            self.token = self.token or "made-up-in-mid-run"
            self.header = f"Bearer {self.token}"

    start(seeded(LogsIn), crash_at=7)
    assert not is_stored("made-up")
    with pytest.warns(UserWarning, match="model.token"):
        assert weights(start(seeded(LogsIn))) == weights(start(seeded(LogsIn), url=None))


@pytest.mark.parametrize(
    ("name", "holding"),
    [("auth", lambda key: ("user", key)), ("api_keys", lambda key: [key]), ("headers", lambda key: {"X-Api-Key": key})],
)
def test_a_credential_that_the_run_has_put_in_a_container_is_not_stored(name, holding, monkeypatch):
    class LogsIn(Classifier):
        def on_train_start(self):
            setattr(self, name, holding(os.environ["KEY"]))
            self.tokens = ["internationalization"]

    monkeypatch.setenv("KEY", "made-up-key-1")
    start(seeded(LogsIn), crash_at=7)
    assert not is_stored("made-up") and is_stored("internationalization")
    monkeypatch.setenv("KEY", "made-up-key-2")
    with pytest.warns(UserWarning, match=f"model.{name}"):
        assert getattr(start(seeded(LogsIn)), name) == holding("made-up-key-2")


class Signs(Private):
    """It keeps its token as bytes, and in the keys of the answers that it has had."""

    def __init__(self, token):
        super().__init__(token)
        self.calls = {token: torch.zeros(())}
        self.first = self.calls[token]

    def on_train_batch_start(self, *_):
        self.calls[self._token] += 1
        self.calls[f"/step?key={self._token}&at={self.global_step}"] = self.global_step
        self.signer = self._token.encode()


def test_a_credential_in_a_key_or_in_bytes_is_not_stored_and_is_made_again():
    start(seeded(Signs, "made-up-token-1"), crash_at=7)
    assert not is_stored("made-up")
    unbroken = start(seeded(Signs, "made-up-token-1"), url=None)
    for _ in ("unfinished", "finished"):
        model = start(seeded(Signs, "made-up-token-1"))
        assert (model.calls, model.signer, model.first) == (unbroken.calls, b"made-up-token-1", 15)


def test_a_dict_whose_keys_held_an_older_credential_is_named(caplog):
    caplog.set_level(logging.INFO)
    start(seeded(Signs, "made-up-token-1"), crash_at=7)
    with pytest.warns(UserWarning, match="model.calls") as caught:
        model = start(seeded(Signs, "made-up-token-2"))
    assert model.calls["made-up-token-2"] == 8 and "model.calls['***'] is new" in caplog.text
    assert "made-up" not in caplog.text + str([each.message for each in caught])


@pytest.mark.parametrize("token", ["made-up-token", b"made-up-token"])
def test_a_snapshot_by_hand_holds_no_secret_as_bytes(token):
    def made():
        model = seeded(Private, token)
        model.signer = b"HMAC made-up-token"
        return model

    snapshot.capture(make_trainer(), made(), url="runs")
    snapshot.restore("runs", make_trainer(), model := made())
    assert (model._token, model.signer) == (token, b"HMAC made-up-token") and not is_stored("made-up")


def test_a_credential_that_the_run_has_fetched_as_bytes_is_not_stored():
    class LogsIn(Classifier):
        def on_train_start(self):
            self.secret, self.quota, self.noise = b"made-up-in-mid-run", {"made-up-in-mid-run": 3}, bytes([255] * 20)

    start(seeded(LogsIn), crash_at=7)
    assert not is_stored("made-up") and is_stored(torch.full([20], 255, dtype=torch.uint8))


class Named(Classifier):
    """One of its keys is also the value of an argument that it leaves out."""

    def __init__(self, target):
        super().__init__()
        self.target, self.counts = target, {"median_house_value": 0, "median_income_value": 0}

    def on_train_batch_start(self, *_):
        self.counts["median_house_value"] += 1


def test_a_dict_keeps_a_key_that_is_a_left_out_word():
    start(seeded(Named, "median_house_value"), crash_at=7)
    assert start(seeded(Named, "median_income_value")).counts["median_house_value"] == 15


def test_a_state_dict_keeps_the_name_of_a_layer_that_is_a_left_out_string():
    model = seeded(Named, "Sentiment-Task-2")
    model.heads = torch.nn.ModuleDict({model.target: torch.nn.Linear(1, 1)})
    model.norm = torch.nn.BatchNorm1d(1)  # which has a state dict of its own
    snapshot.capture(make_trainer(), model, url="runs")
    assert list(snapshot.load("runs").model.state_dict()) == list(model.state_dict())


class Starts(Classifier):
    def on_fit_start(self):
        self.folder, self.floor, self.began_at = os.environ["FOLDER"], self.hparams.lr / 10, self.global_step
        self.length, self.noise = self.trainer.max_epochs, torch.rand(40)

    def on_train_start(self):
        self.headers = {"Authorization": f"Bearer {os.environ['FOLDER']}"}

    def on_train_epoch_end(self):
        self.headers["Authorization"] += "-renewed"


@pytest.mark.parametrize(("lr", "epochs"), [(0.01, 3), (0.5, 3), (0.01, 5)])
def test_what_the_start_hooks_set_is_the_scripts(lr, epochs, monkeypatch):
    monkeypatch.setenv("FOLDER", "made-up-first")
    first = start(seeded(Starts), crash_at=7)
    monkeypatch.setenv("FOLDER", "made-up-second")
    with pytest.warns(UserWarning, match=r"stay as they are: model.headers\['Authorization'\]\. "):
        model = start(seeded(Starts, lr), max_epochs=epochs)
    assert (model.folder, model.floor, model.length) == ("made-up-second", lr / 10, epochs)
    assert model.noise.equal(first.noise) and not is_stored("made-up")
    assert model.began_at == 0 or (lr, epochs) != (0.01, 3), "an unedited restart is exact"


@pytest.mark.parametrize("holder", [dict, argparse.Namespace])
def test_a_snapshot_by_hand_leaves_out_a_credential_inside_an_argument_that_is_not_saved(holder):
    snapshot.capture(make_trainer(), seeded(Private, holder(api_key="made-up", phase="warm-up")), url="runs")
    assert is_stored("warm-up") and not is_stored("made-up")


def test_two_arguments_with_the_same_edit_are_both_named(caplog):
    class Two(Classifier):
        def __init__(self, decay, smoothing):
            super().__init__()
            self.decay, self.smoothing = decay, smoothing

    caplog.set_level(logging.INFO)
    start(seeded(Two, 0.0, 0.0), crash_at=7)
    start(seeded(Two, 0.1, 0.1))
    assert "model.decay from 0.0 to 0.1, model.smoothing from 0.0 to 0.1" in caplog.text


def test_a_compiled_layer_restarts_without_a_word(caplog):
    def model():
        built = seeded()
        built.backbone = torch.compile(built.backbone, backend="eager")
        return built

    caplog.set_level(logging.INFO)
    start(model(), crash_at=7)
    assert weights(start(model())) == weights(start(model(), url=None)) and "not used" not in caplog.text


def test_a_snapshot_by_hand_leaves_out_what_checkpoints_do():
    snapshot.capture(make_trainer(), seeded(Private, "made-up"), url="runs")
    assert not is_stored("made-up")
    gc.collect()  # or the restore would find the captured objects
    snapshot.restore("runs", make_trainer(), Private("made-up"))
    with pytest.warns(UserWarning, match="model._token"):
        snapshot.restore("runs", make_trainer(), model := Private("another"))
    assert model._token == "another"


def test_no_message_has_the_password_of_a_url(caplog, tmp_path):
    caplog.set_level(logging.INFO)
    url = f"memory://ann:made@up@store/{tmp_path.name}"
    start(seeded(), url=url)
    with pytest.raises(snapshot.UsageError, match=r"ann:\*\*\*@store") as refusal:
        start(seeded(lr=0.5), url=url)
    assert "made" not in f"{refusal.value} {caplog.text} {snapshot.latest(url)}"


class Draws(Classifier):
    """Makes as it starts what no second start would make alike."""

    def __init__(self, what):
        super().__init__()
        self.projection, self.shift, self.run_name = torch.eye(5), 0.0, uuid.uuid4().hex
        x, y = self.train_set.x, self.train_set.y
        if what == "indices":
            self.train_set, _ = random_split(TensorDataset(x, y), [32, 8])
        elif what == "rows":
            order = np.random.permutation(40)[:32]
            self.train_set = TensorDataset(x[order], y[order])
        elif what == "records":
            shuffled = random.sample(records(), 40)
            self.train_set, self.val_set = Records(shuffled[:30]), Records(shuffled[30:])
        elif what == "projection":
            self.projection = torch.randn(5, 5)
        else:
            self.shift = random.random()

    def forward(self, x):
        return super().forward(x @ self.projection + self.shift)


@pytest.mark.parametrize("what", ["indices", "rows", "records", "projection", "number"])
def test_what_an_unseeded_script_draws_stays_the_runs(what):
    def unseeded(number):
        return seeded(lambda: torch.manual_seed(2**40 + number) and Draws(what), seed=number)

    expected = weights(start(unseeded(0), url=None))
    for number, crash_at in enumerate([3, 6, None]):
        model = start(unseeded(number), crash_at=crash_at)
    assert weights(model) == expected and not is_stored("patient-")
    if what not in ("rows", "records"):  # which a second fold may be just as well
        assert weights(start(unseeded(3))) == expected and not steps()


@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_second_fold_is_refused(is_seeded):
    def fold(number):
        model = seeded()
        is_seeded or torch.seed()
        start(model, DataLoader(Subset(Blobs(), list(range(number, 40, 2))), 8))

    fold(0)
    with pytest.raises(snapshot.UsageError, match=r"finished run.*indices"):
        fold(1)


def stored_files():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def loaders_of_fold(way, number, order):
    held = order[10 * number : 10 * number + 10]
    rest, rows = [each for each in order if each not in held], Blobs()
    make = {
        "subsets": lambda indices: DataLoader(Subset(rows, indices), 8),
        "samplers": lambda indices: DataLoader(rows, 8, sampler=SubsetRandomSampler(indices)),
        "tensors": lambda indices: DataLoader(TensorDataset(rows.x[indices], rows.y[indices]), 8),
        "records": lambda indices: DataLoader(Records([records()[each] for each in indices]), 8),
    }[way]
    return make(rest), make(held)


@pytest.mark.parametrize("is_seeded", [True, False])
@pytest.mark.parametrize("order", [list(range(40)), random.Random(0).sample(range(40), 40)], ids=["sorted", "shuffled"])
@pytest.mark.parametrize("way", ["subsets", "samplers", "tensors", "records"])
def test_another_fold_does_not_take_over_an_unfinished_run(way, order, is_seeded):
    def run(model, number, crash_at):
        is_seeded or torch.seed()
        At.step, At.action = crash_at, crash
        with contextlib.suppress(Crash):
            make_trainer(At(), AutoResume("runs", every_n_steps=1)).fit(model, *loaders_of_fold(way, number, order))

    run(seeded(), 0, 5)
    before, other = stored_files(), seeded()
    with pytest.raises(snapshot.UsageError, match="holds a run, and this is another: it differs in its fold"):
        run(other, 2, None)
    assert stored_files() == before and weights(other) == weights(seeded())
    run(seeded(), 0, None)
    assert len(steps()) == 7


class Folds(Data):
    def __init__(self, fold):
        super().__init__(Blobs(seed=fold))
        self.fold = fold


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (lambda number: (seeded(seed=number), None), "the seed from 0 to 1"),
        (lambda number: (seeded(), Folds(number)), "datamodule.fold from 0 to 1"),
        (lambda number: (seeded(), DataLoader(Subset(Blobs(), range(number, 40, 2)), 4)), "its fold"),
    ],
)
@pytest.mark.parametrize("crash_at", [7, None], ids=["unfinished", "finished, and given more epochs"])
def test_another_seed_or_fold_is_refused_where_the_run_could_go_on(script, words, crash_at):
    start(*script(0), crash_at=crash_at)
    with pytest.raises(snapshot.UsageError, match=words):
        start(*script(1), max_epochs=5)


def test_a_script_that_takes_its_seed_from_the_clock_goes_on():
    expected = weights(start(seeded(seed=1_700_000_000), url=None))
    start(seeded(seed=1_700_000_000), crash_at=7)
    assert weights(start(seeded(seed=1_700_000_600))) == expected


class Saves(Classifier):
    def __init__(self, **config):
        super().__init__()
        self.hparams.update(config)


@pytest.mark.parametrize(
    ("name", "pattern", "is_same_run"),
    [
        ("hf_token", "hf_{}", True),
        ("wandb_key", "0123456789abcdef01234{}", True),
        ("database", "postgres://ann:{}@host/table", True),
        ("database", "postgres://ann:secret@host/{}", False),
        ("pad_token", "<{}>", False),
        ("label_key", "{}", False),
    ],
)
def test_a_renewed_credential_among_the_hyperparameters_makes_no_other_run(name, pattern, is_same_run):
    expected = weights(start(seeded(Saves, **{name: pattern.format("old")})))
    with contextlib.nullcontext() if is_same_run else pytest.raises(snapshot.UsageError, match=name):
        assert weights(start(seeded(Saves, **{name: pattern.format("new")}))) == expected and not steps()


class OnDisk(pl.LightningDataModule):
    def __init__(self, data_dir):
        super().__init__()
        self.data_dir = data_dir

    def train_dataloader(self):
        return DataLoader(Files([(str(each), 0) for each in sorted(Path(self.data_dir).iterdir())]), 4)


class Files(Records):
    def __getitem__(self, index):
        return torch.full((5,), float(Path(self.records[index][0]).read_text())), self.records[index][1]


@pytest.mark.parametrize("kind", [str, Path])
def test_a_finished_run_knows_its_data_in_another_folder(kind):
    Path("old").mkdir()
    for number in range(12):
        Path(f"old/{number}.txt").write_text(str(number % 10))
    expected = weights(start(seeded(), OnDisk(kind("old"))))
    shutil.move("old", "new")
    assert weights(start(seeded(), OnDisk(kind("new")))) == expected and not steps()
    Path("new/3.txt").write_text("7")
    with pytest.raises(snapshot.UsageError, match="data_dir"):
        start(seeded(), OnDisk(kind("new")))


@pytest.mark.parametrize("holder", ["datamodule", "loader", "model"])
def test_an_edit_is_named_once_and_by_no_alias(holder, caplog):
    caplog.set_level(logging.INFO)
    for label, crash_at in ((0, 7), (1, None)):
        model, rows = seeded(), labelled(label)
        if holder == "model":
            model.train_set = rows
        start(model, {"datamodule": Data(rows), "loader": DataLoader(rows, 8, True)}.get(holder), crash_at)
    path = {"datamodule": "datamodule.rows", "loader": "train_loaders[0].dataset", "model": "model.train_set"}[holder]
    assert [each for each in caplog.messages if "The run" in each] == [
        f"The run goes on with these edits: {path}.tensors[1]."
    ]


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    count: int


class Mixed(Classifier):
    """Its holders have values that the run changes beside values that it does not."""

    def __init__(self, smoothing=0.0, layer=torch.nn.Tanh, **more):
        super().__init__()
        self.backbone[1] = layer()
        self.config = OmegaConf.create({"loss": {"smoothing": smoothing, "kind": "plain"}, "seen": 0})
        self.notes = {"seen": 0, **more}
        self.register_buffer("class_weights", torch.tensor([1.0, 1.0, 1.0 + smoothing]))
        self.stage, self.phase = Stage("first", 0), "calm"
        self.first, self.second = Blobs(8, seed=2), Blobs(8, seed=3)
        self.active = self.first

    def on_train_start(self):
        self.phase = "starting"

    def on_train_batch_start(self, *_):
        self.config.seen += 1
        self.notes["seen"] += 1
        self.stage = dataclasses.replace(self.stage, count=self.stage.count + 1)
        self.phases = [*getattr(self, "phases", []), self.phase]
        self.phase, self.active = "calm", self.second


def test_a_model_that_has_trained_does_not_pass_for_the_script():
    class Finetunes(Classifier):
        def __init__(self):
            super().__init__()
            self.stage = {"name": "head"}

        def on_train_epoch_end(self):
            self.stage["name"] = "all" if self.current_epoch == 0 else self.stage["name"]

    model = start(seeded(Finetunes), crash_at=7)
    start(model, crash_at=12)  # as in a notebook
    assert start(seeded(Finetunes)).stage == {"name": "all"}


def test_each_part_of_a_holder_goes_its_own_way():
    start(seeded(Mixed, old="gone"), crash_at=7)
    model = start(seeded(Mixed, 0.5, torch.nn.ReLU, new="here"))
    assert (model.config.loss.smoothing, model.config.seen, model.stage) == (0.5, 15, Stage("first", 15))
    assert model.notes == {"seen": 15, "new": "here"} and model.phases == ["starting"] + ["calm"] * 14
    assert isinstance(model.backbone[1], torch.nn.ReLU) and model.class_weights[2] == 1.5
    assert model.active is model.second and model.first.x.equal(Blobs(8, seed=2).x)


def test_ids_go_with_the_rows_that_a_seeded_script_has_replaced():
    def data(first):
        rows = Blobs(80)
        return DataLoader(
            TensorDataset(*(each[first : first + 40].clone() for each in (rows.x, rows.y, torch.arange(80)))), 8
        )

    class WithIds(Classifier):
        def training_step(self, batch, batch_idx):
            assert torch.equal(Blobs(80).x[batch[2]], batch[0])
            return super().training_step(batch[:2], batch_idx)

    start(seeded(WithIds), data(0), crash_at=7, limit_val_batches=0)
    start(seeded(WithIds), edited := data(40), limit_val_batches=0)
    assert edited.dataset.tensors[2].tolist() == list(range(40, 80))


def test_class_weights_that_a_seeded_script_has_worked_out_anew_are_used():
    def weighted(counts):
        model = seeded()
        model.criterion = torch.nn.CrossEntropyLoss(weight=64 / torch.tensor(counts))
        return model

    start(weighted([90, 38, 7]), crash_at=7)
    assert start(weighted([70, 38, 27])).criterion.weight.tolist() == (64 / torch.tensor([70, 38, 27])).tolist()


class SplitData(pl.LightningDataModule):
    """`choose` gives the rows to train on and those to validate on. They are indices, or copies of the arrays."""

    def __init__(self, choose, kind, rows=80):
        super().__init__()
        x = torch.arange(rows)[:, None].expand(rows, 5) / 100
        whole = TensorDataset(x.clone(), torch.arange(rows) % 3)
        sides = [[int(row) for row in side] for side in choose(rows)]
        self.train, self.val = (Subset(whole, s) if kind == "indices" else TensorDataset(*whole[s]) for s in sides)

    def train_dataloader(self):
        return DataLoader(self.train, 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 8)

    def sides(self):
        return [{round(100 * x[0].item()) for x, _ in side} for side in (self.train, self.val)]


def shuffled(rows, held_out=16):
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(1))
    return order[:-held_out], order[-held_out:]


KINDS = pytest.mark.parametrize("kind", ["indices", "arrays"])


@KINDS
@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize(("rows", "held_out"), [(100, 16), (60, 16), (80, 30)], ids=["more", "fewer", "a larger share"])
def test_a_restart_that_would_validate_on_trained_samples_is_refused(kind, rows, held_out, sanity_steps):
    start(seeded(), SplitData(shuffled, kind), crash_at=5, num_sanity_val_steps=sanity_steps)
    model, data = seeded(), SplitData(lambda rows: shuffled(rows, held_out), kind, rows)
    with pytest.raises(snapshot.UsageError, match="would validate on samples that it has trained on"):
        start(model, data, num_sanity_val_steps=sanity_steps)
    assert weights(model) == weights(seeded()) and model.trainer.global_step == 0


@KINDS
@pytest.mark.parametrize("rows", [100, 50])
def test_rows_may_come_and_go_if_each_stays_on_its_side(kind, rows):
    def by_number(rows):
        return [row for row in range(rows) if row % 5], range(0, rows, 5)

    start(seeded(), SplitData(by_number, kind), crash_at=11)
    model = start(seeded(), data := SplitData(by_number, kind, rows))
    assert data.sides() == list(map(set, by_number(rows))) and model.trainer.current_epoch == 3


@KINDS
@pytest.mark.parametrize("seed", [torch.seed, lambda: torch.manual_seed(2**31 + random.SystemRandom().randrange(999))])
def test_a_drawn_split_stays_the_runs_whatever_its_lengths(kind, seed):
    def run(held_out, **options):
        model = seeded()
        seed()
        data = SplitData(lambda rows: torch.randperm(rows).split([rows - held_out, held_out]), kind)
        start(model, data, **options)
        return data.sides()

    assert run(16, crash_at=11) == run(25)
    assert len(steps()) == 3 * 8 - 11


def test_a_seed_that_a_validation_hook_draws_is_drawn_alike_at_a_restart():
    class Seeded(Blobs):
        def __init__(self, seed=None):
            super().__init__()
            self.seed = random.randint(0, 10**6)
            self.stages = [*range(9), str(self.seed)]

    class Draws(Classifier):
        def train_dataloader(self):
            return DataLoader(Seeded(), 8)

        val_dataloader = train_dataloader

    whole = start(seeded(Draws), url=None)
    start(seeded(Draws), crash_at=7)
    resumed = start(seeded(Draws))
    assert weights(resumed) == weights(whole)
    assert resumed.trainer.val_dataloaders.dataset.stages == whole.trainer.val_dataloaders.dataset.stages


def test_a_view_of_a_weight_that_was_taken_without_gradients_is_stored():
    class Views(Classifier):
        def on_train_batch_start(self, *_):
            with torch.no_grad():
                self.row = self.head[1].weight[0]

    start(seeded(Views), crash_at=7)
    assert weights(start(seeded(Views))) == weights(start(seeded(Views), url=None))


def test_a_fit_with_no_optimizer_is_stored():
    class Counts(Classifier):
        automatic_optimization, count = False, 0

        def training_step(self, batch, batch_idx):
            self.count += 1

        def configure_optimizers(self):
            return None

    assert [start(seeded(Counts)).count, len(steps()), start(seeded(Counts)).count] == [15, 0, 15]


class WithAFolder(Classifier):
    def __init__(self, lr, folder):
        super().__init__(lr)
        self.folder = folder


class WithAConfig(Classifier):
    def __init__(self, lr, _):
        super().__init__(lr)
        self.cfg = OmegaConf.create({"accumulate_grad_batches": 1})


@pytest.mark.parametrize("cls", [WithAFolder, WithAConfig])
def test_a_private_string_that_also_names_a_file_or_a_setting_does_not_hide_an_edit(cls):
    def fit(lr, crash_at=None):
        At.step, At.action = crash_at, crash
        model = seeded(cls, lr, "experiment-one")
        callbacks = At(), pl.callbacks.ModelCheckpoint("experiment-one"), AutoResume("runs", every_n_steps=1)
        make_trainer(*callbacks, enable_checkpointing=True).fit(model)
        return model.trainer.optimizers[0].param_groups[0]["lr"]

    with pytest.raises(Crash):
        fit(0.01, crash_at=7)
    assert fit(0.002) == 0.002


class Exports(WithAFolder):
    best_path = None

    def on_train_epoch_end(self):
        self.best_path = self.best_path or f"{self.folder}/epoch-{self.current_epoch}.pt"


@pytest.mark.parametrize("folder", ["experiment-one", "moved/elsewhere"])
def test_a_path_that_the_run_has_made_from_a_private_folder_is_made_again(folder):
    start(seeded(Exports, 0.01, "experiment-one"), crash_at=7)
    assert not is_stored("experiment-one")
    Path("moved/elsewhere").mkdir(parents=True)
    Path("moved/elsewhere/epoch-0.pt").touch()
    assert start(seeded(Exports, 0.01, folder)).best_path == f"{folder}/epoch-0.pt"


def test_such_a_path_is_named_if_its_file_has_not_moved_along():
    start(seeded(Exports, 0.01, "experiment-one"), crash_at=7)
    with pytest.warns(UserWarning, match="as they are: model.best_path"):
        start(seeded(Exports, 0.01, "experiment-two"))


def test_a_snapshot_by_hand_makes_such_a_path_again_too():
    model = start(seeded(Exports, 0.01, "experiment-one"), url=None)
    snapshot.capture(model.trainer, model, url="by-hand")
    del model  # so that only the stored form is left
    gc.collect()
    snapshot.restore("by-hand", make_trainer(), other := Exports(0.01, "experiment-one"))
    assert (other.best_path, is_stored("experiment-one", "by-hand")) == ("experiment-one/epoch-0.pt", False)


class LeavesOut(Classifier):
    def __init__(self, loss_name="mse", data_dir="cats", job_id="first", out_dir="here", login="Zq81xK3vT0pLm77aa"):
        super().__init__()
        self.loss_name, self.data_dir, self.job_id, self.out_dir, self.login = (
            loss_name,
            data_dir,
            job_id,
            out_dir,
            login,
        )


@pytest.mark.parametrize(
    ("edit", "is_another_run"),
    [
        ({"loss_name": "l1"}, True),
        ({"data_dir": "dogs"}, True),
        ({"data_dir": "cats-moved"}, False),
        ({"job_id": "second", "out_dir": "dogs", "login": "Yp70wJ2uS9oKl66zz"}, False),
    ],
)
def test_a_finished_run_knows_the_settings_that_its_hyperparameters_leave_out(edit, is_another_run):
    for folder in ("cats", "cats-moved", "dogs"):
        Path(folder).mkdir()
        Path(folder, "first.txt").write_text(folder[:4])
    start(seeded(LeavesOut))
    with pytest.raises(snapshot.UsageError, match=next(iter(edit))) if is_another_run else contextlib.nullcontext():
        start(seeded(LeavesOut, **edit))
    assert not steps()
