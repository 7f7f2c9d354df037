"""OutOfMemoryRecovery: what a step does to its batch, what it returns, and batches that it must not cut."""

import collections
import math
import types

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, default_collate

import snapshot
from facades import OutOfMemoryRecovery
from tests.facades.test_recovery import fit
from tests.kit import FEATURES, Blobs, Classifier, seeded

pytestmark = pytest.mark.filterwarnings("ignore:A training step ran out of memory")


def as_dict(samples):
    return dict(zip("xy", default_collate(samples), strict=True))


class Step(Classifier):
    """It takes its batch apart with `unpack`, and from batch `from_batch` on has room for `most` samples."""

    def __init__(self, most=None, unpack=dict.values, from_batch=0, collate=as_dict, returns=lambda *_: {}):
        super().__init__()
        self.head[0].p = 0.0
        self.most, self.unpack, self.from_batch, self.collate, self.returns = most, unpack, from_batch, collate, returns
        self.outputs = []

    def training_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        logits = self.head(self.backbone(x))
        if self.most and len(x) > self.most and self.global_step >= self.from_batch:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return {"loss": cross_entropy(logits, y), **self.returns(self, logits.detach(), y)}

    def on_train_batch_end(self, outputs, *_):
        self.outputs.append(outputs)

    def train_dataloader(self):
        return DataLoader(Blobs(30), 12, collate_fn=self.collate)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def both(most=3, recovery=OutOfMemoryRecovery, **options):
    fit(free := seeded(Step, **options), limit_val_batches=0)
    fit(tight := seeded(Step, most, **options), recovery(), limit_val_batches=0)
    torch.testing.assert_close(tight.state_dict(), free.state_dict())
    return tight, free


def reassign(batch):
    batch["x"] = batch["x"] / 2
    return batch.values()


EDITS = {
    "pop": lambda batch: (batch["x"], batch.pop("y")),
    "reassign": reassign,
    "in place": lambda batch: (batch["x"].sub_(1), batch["y"]),
}


@pytest.mark.parametrize("from_batch", [0, 1, 3])
@pytest.mark.parametrize("edit", EDITS)
def test_a_step_that_edits_its_batch_gets_it_as_it_came(edit, from_batch):
    both(unpack=EDITS[edit], from_batch=from_batch)


@pytest.mark.parametrize("edit", EDITS)
def test_so_does_one_with_a_batch_of_its_own_kind(edit):
    def split(batch, size):
        parts = zip(batch.x.split(size), batch.y.split(size), strict=True)
        return [types.SimpleNamespace(x=x, y=y) for x, y in parts]

    both(
        recovery=lambda: OutOfMemoryRecovery(split, lambda batch: len(batch.x)),
        collate=lambda samples: types.SimpleNamespace(**as_dict(samples)),
        unpack=lambda batch: EDITS[edit](vars(batch)),
    )


class Dotted(dict):
    __getattr__ = dict.__getitem__

    def __init__(self, x, y):
        super().__init__(x=x, y=y)


class Wrapped(collections.UserDict):
    def __init__(self, x, y):
        super().__init__(x=x, y=y, window=range(3))


@pytest.mark.parametrize("cls", [Dotted, Wrapped])
def test_a_batch_is_not_built_again_by_its_own_constructor(cls):
    def split(batch, size):
        return [cls(x, y) for x, y in zip(batch["x"].split(size), batch["y"].split(size), strict=True)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Step, "transfer_batch_to_device", lambda self, batch, *_: batch)
        both(
            recovery=lambda: OutOfMemoryRecovery(split, lambda batch: len(batch["x"])),
            collate=lambda samples: cls(*default_collate(samples)),
            unpack=EDITS["pop"],
            from_batch=1,
        )


def test_a_batch_may_be_a_bare_array():
    both(
        collate=lambda samples: default_collate(samples)[0].numpy(),
        unpack=lambda batch: (torch.tensor(batch), torch.tensor(batch[:, 0] > 0).long()),
    )


def test_a_first_write_in_the_step_that_fails_is_refused():
    model = Step(3, from_batch=2)
    model.unpack = lambda batch: EDITS["in place"](batch) if model.global_step == 2 else batch.values()
    with pytest.raises(snapshot.UsageError, match="changed its batch in place"):
        fit(model, OutOfMemoryRecovery(), limit_val_batches=0)


Pair = collections.namedtuple("Pair", "scores count")
OUTPUTS = {
    "a count": lambda logits, y: (logits.argmax(1) == y).sum().item(),
    "the size": lambda logits, y: len(y),
    "a float": lambda logits, y: cross_entropy(logits, y).item(),
    "a constant": lambda logits, y: [0.1, 7, None],
    "a list": lambda logits, y: logits.argmax(1).tolist(),
    "a tuple": lambda logits, y: tuple(logits),
    "records": lambda logits, y: [{"label": each} for each in y],
    "an array": lambda logits, y: logits.numpy(),
    "by class": lambda logits, y: torch.bincount(y, minlength=3),
    "a confusion matrix": lambda logits, y: torch.bincount(3 * y + logits.argmax(1), minlength=9).view(3, 3),
    "a mean by class": lambda logits, y: logits.mean(0),
    "by token": lambda logits, y: logits.flatten(),
    "some samples": lambda logits, y: logits[y == 1],
    "samples last": lambda logits, y: logits.T,
    "a tally": lambda logits, y: dict(collections.Counter(y.tolist())),
    "sparse": lambda logits, y: logits.to_sparse(),
    "nested": lambda logits, y: {"pair": Pair(logits, len(y)), "both": [logits, y]},
}


@pytest.mark.parametrize("most", [3, 5])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_outputs_are_those_of_the_whole_batch(kind, most):
    tight, free = both(most, returns=lambda model, logits, y: {"out": OUTPUTS[kind](logits, y)})
    assert [type(each["out"]) for each in tight.outputs] == [type(each["out"]) for each in free.outputs]
    torch.testing.assert_close(tight.outputs, free.outputs, rtol=1e-4, atol=1e-5)


def test_what_a_step_collects_in_a_dict_is_there_once():
    def collect(model, logits, y):
        vars(model).setdefault("seen", collections.defaultdict(list))["y"] += y.tolist()
        vars(model).setdefault("counts", collections.Counter()).update(y.tolist())
        return {}

    tight, free = both(returns=collect, from_batch=1)
    assert (tight.seen, tight.counts) == (free.seen, free.counts)


@pytest.mark.parametrize("from_batch", [0, 1])
def test_the_modules_numbers_move_as_for_the_whole_batch(from_batch):
    class Counts(Step):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.steps, self.samples, self.total, self.worst, self.best = 0, 0, 0.0, 0.0, math.inf

        def training_step(self, batch, batch_idx):
            self.steps += 1
            self.samples += len(batch["y"])
            loss = super().training_step(batch, batch_idx)["loss"]
            self.total, self.best = self.total + loss.item(), min(self.best, self.steps)
            self.worst = max(self.worst, batch["x"].max().item())
            return loss * min(1.0, self.steps / 4)

    fit(free := seeded(Counts), limit_val_batches=0)
    fit(tight := seeded(Counts, 5, from_batch=from_batch), OutOfMemoryRecovery(), limit_val_batches=0)
    torch.testing.assert_close(tight.state_dict(), free.state_dict())
    for name in ("steps", "samples", "total", "worst", "best"):
        assert getattr(tight, name) == pytest.approx(getattr(free, name), rel=1e-5), name


def test_a_step_that_moves_its_schedule_is_refused():
    class Scheduling(Step):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
            return optimizer

    model = Scheduling(3, from_batch=1, returns=lambda model, *_: model.schedule.step() or {})
    with pytest.raises(snapshot.UsageError, match="changes `StepLR` each time"):
        fit(model, OutOfMemoryRecovery(), limit_val_batches=0)


ELSEWHERE = {
    "a list of samples": (list, default_collate),
    "time first": (
        lambda samples: (default_collate(samples)[0].T,),
        lambda batch: (batch[0].T, batch[0][0].gt(0).long()),
    ),
}


@pytest.mark.parametrize("kind", ELSEWHERE)
def test_samples_that_are_not_along_the_first_dimension_are_not_cut_through(kind):
    collate, unpack = ELSEWHERE[kind]
    with pytest.raises(torch.OutOfMemoryError, match="`split` function"):
        fit(Step(3, unpack, collate=collate), OutOfMemoryRecovery(), limit_val_batches=0)


def test_an_error_in_a_piece_says_so():
    model = Step(3, lambda batch: (batch["x"].view(12, FEATURES), batch["y"]))
    with pytest.raises(RuntimeError, match="invalid for input") as caught:
        fit(model, OutOfMemoryRecovery(), limit_val_batches=0)
    assert "in a piece of a batch" in caught.value.__notes__[0]
