"""OutOfMemoryRecovery: a run with failed steps equals, closely, the run with all the memory it wanted."""

import collections
import copy
import dataclasses
import random
import warnings

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import finders
import snapshot
from facades import OutOfMemoryRecovery
from snapshot.recovery.splitting import length_of_batch, piece_of
from tests.kit import Blobs, Classifier, make_trainer, seeded, sizes
from tests.limited import finishes, needs_rlimit, under_memory_limit

pytestmark = pytest.mark.filterwarnings("ignore:A training step ran out of memory")
FAILED = []


def keeps_activations():
    """A step with no graph, or with hooks that drop its tensors, has room for more samples."""
    weight = torch.ones(2, requires_grad=True)
    try:
        return torch.is_grad_enabled() and weight.exp().grad_fn._saved_result is not None
    except (RuntimeError, TypeError):
        return False


class Tight(Classifier):
    """From batch `from_batch` on, more than `most` samples fail: late in forward, or half way through backward."""

    def __init__(self, most=None, where="forward", from_batch=0):
        super().__init__(rows=44)
        self.head[0].p = 0.0
        self.most, self.where, self.from_batch = most, where, from_batch
        self.samples, self.history = 0, []
        self.register_buffer("count", torch.zeros(()))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        x, y = batch
        hidden = self.backbone(x)
        logits = self.head(hidden)
        loss = cross_entropy(logits, y)
        self.samples += len(x)
        self.count += len(x)
        self.history.extend(y.tolist())
        self.accuracy.update(logits, y)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(x))
        most = self.most if keeps_activations() else self.most and 2 * self.most  # as no graph takes memory
        if most is not None and len(x) > most and (batch_idx >= self.from_batch or self.current_epoch):
            self.fail() if self.where == "forward" else hidden.register_hook(self.fail)
        return {"loss": loss, "labels": y}

    def fail(self, *_):
        FAILED.append(True)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert torch.equal(outputs["labels"], batch[1])
        self.last_loss = outputs["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fit(model, *callbacks, **flags):
    trainer = make_trainer(*callbacks, max_epochs=2, **flags)
    trainer.fit(model)
    return trainer


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(("accumulate", "from_batch"), [(1, 1), (3, 0), (3, 1), (3, 2)])
@pytest.mark.parametrize("most", [5, 1])
def test_the_run_equals_an_unlimited_one(where, accumulate, from_batch, most):
    free = seeded(Tight)
    expected = fit(free, accumulate_grad_batches=accumulate).callback_metrics
    FAILED.clear()
    tight, recovery = seeded(Tight, most, where, from_batch), OutOfMemoryRecovery()
    with pytest.warns(UserWarning, match="ran out of memory") as caught:
        logged = fit(tight, recovery, accumulate_grad_batches=accumulate).callback_metrics
    torch.testing.assert_close(tight.state_dict(), free.state_dict())
    torch.testing.assert_close((logged, tight.last_loss), (expected, free.last_loss))
    assert (tight.samples, tight.history) == (free.samples, free.history)
    assert tight.accuracy.compute() == free.accuracy.compute()
    assert len([each for each in caught if "ran out" in str(each.message)]) == 1
    assert (recovery.piece_size, len(FAILED)) == ((4, 1) if most == 5 else (1, 3)), "it remembers the size"


class Sums(Classifier):
    def training_step(self, batch, batch_idx):
        if self.limit and len(batch[0]) > self.limit and keeps_activations():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.last = cross_entropy(self.head[1](self.backbone(batch[0])), batch[1], reduction="sum")
        return self.last

    def on_train_batch_end(self, outputs, *_):
        self.last = outputs["loss"]

    configure_optimizers = Tight.configure_optimizers


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("most", [5, 2, 1])
def test_a_summed_loss_gets_its_whole_update(most, accumulate):
    flags = {"max_steps": 3, "limit_val_batches": 0, "accumulate_grad_batches": accumulate}
    fit(free := seeded(Sums), **flags)
    fit(tight := seeded(Sums, limit=most), OutOfMemoryRecovery(), **flags)
    torch.testing.assert_close((tight.state_dict(), tight.last), (free.state_dict(), free.last))


LOSSES = {
    "a mean with a penalty": lambda each, penalty: each.mean() + 1000 * penalty,
    "a mean with noise": lambda each, penalty: (each * torch.rand_like(each).mul(1e-3).add(1)).mean(),
    "a sum with noise": lambda each, penalty: (each * torch.rand_like(each).mul(1e-3).add(1)).sum(),
    "a sum with a large penalty": lambda each, penalty: each.sum() + 100 * penalty,
    "a sum with a small penalty": lambda each, penalty: each.sum() + 0.1 * penalty,
    "a sum and a mean": lambda each, penalty: each.sum() + each.square().mean(),
    "a loss across samples": lambda each, penalty: each.logsumexp(0),
}


class Reduces(Sums):
    def __init__(self, name, limit=None):
        super().__init__(limit=limit)
        self.name, self.seen = name, []

    def training_step(self, batch, batch_idx):
        if self.limit and len(batch[0]) > self.limit * (1 if keeps_activations() else 2):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        each = cross_entropy(self.head[1](self.backbone(batch[0])), batch[1], reduction="none")
        count = (batch[1] == 2).sum()
        self.log_dict({"sum": each.sum(), "mean": each.mean(), "count": count.float()}, on_step=True, on_epoch=True)
        self.log("total", each.sum(), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("worst", each.max(), on_step=True, on_epoch=True, reduce_fx="max")
        return {"loss": LOSSES[self.name](each, self.head[1].weight.square().mean()), "count": count}

    def on_train_batch_end(self, outputs, *_):
        self.seen.append((outputs, dict(self.trainer.callback_metrics)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


@pytest.mark.parametrize("most", [5, 2, 1])
@pytest.mark.parametrize("name", list(LOSSES)[:3])
def test_the_update_the_outputs_and_the_logged_values_are_those_of_the_whole_batch(name, most):
    def run(limit):
        trainer, model = make_trainer(OutOfMemoryRecovery(), limit_val_batches=0), seeded(Reduces, name, limit)
        trainer.fit(model, DataLoader(Blobs(), 8))
        return model.state_dict(), model.seen, trainer.callback_metrics

    torch.testing.assert_close(run(most), run(None), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("most", [5, 1])
@pytest.mark.parametrize("name", list(LOSSES)[3:])
def test_a_loss_that_pieces_cannot_make_up_is_refused_before_any_update(name, most):
    with pytest.raises(snapshot.UsageError, match="neither a mean nor a sum"):
        fit(model := seeded(Reduces, name, most), OutOfMemoryRecovery(), limit_val_batches=0)
    torch.testing.assert_close(model.state_dict(), seeded(Reduces, name).state_dict(), rtol=0, atol=0)


def _masked_mean(logits, labels, is_real=None, guard=lambda count: count):
    is_real = labels >= 0 if is_real is None else is_real
    return (cross_entropy(logits, labels.clamp(0), reduction="none") * is_real).sum() / guard(is_real.sum())


WEIGHTED = {
    "ignore_index": cross_entropy,
    "class weights": lambda logits, labels: cross_entropy(logits, labels.clamp(0), torch.tensor([0.0, 1.0, 9.0])),
    "label smoothing": lambda logits, labels: cross_entropy(logits, labels, label_smoothing=0.1),
    "pixels": lambda logits, labels: cross_entropy(logits[..., None, None], labels[..., None, None]),
    "a masked mean": _masked_mean,
    "a clamped count": lambda logits, labels: _masked_mean(logits, labels, labels == 2, lambda count: max(1, count)),
    "a count with an epsilon": lambda logits, labels: _masked_mean(
        logits, labels, labels == 2, lambda count: count + 1e-9
    ),
    "a clamped selection": lambda logits, labels: logits[labels == 2].sum() / (labels == 2).sum().clamp(min=1),
    "a sum by the batch size": lambda logits, labels: cross_entropy(logits, labels, reduction="sum") / len(labels),
    "a masked sum by the batch size": lambda logits, labels: _masked_mean(logits, labels, guard=lambda _: len(labels)),
    "a masked plain mean": lambda logits, labels: (logits.square().sum(1) * (labels >= 0)).mean(),
    "None for no samples": lambda logits, labels: cross_entropy(logits, labels) if labels.max() >= 0 else None,
    "a selection": lambda logits, labels: logits[labels >= 0].square().mean(),
    "a plain mean beside it": lambda logits, labels: cross_entropy(logits, labels) + logits.square().mean(),
    "a rare term": lambda logits, labels: (
        logits.square().mean() + cross_entropy(logits, labels.where(labels == 2, -100)).nan_to_num()
    ),
    "stacked terms": lambda logits, labels: torch.stack([cross_entropy(logits, labels), logits.mean()]).mean(),
    "a loop over samples": lambda logits, labels: torch.stack(
        [row[: 2 + int(label > 0)].square().mean() for row, label in zip(logits, labels, strict=True)]
    ).mean(),
    "a mean in two steps": lambda logits, labels: logits.square().mean(0).sum(),
}


class Padded(Sums):
    def __init__(self, name, limit=None):
        super().__init__(limit=limit)
        self.name, self.seen = name, []

    def training_step(self, batch, batch_idx):
        if self.limit and len(batch[0]) > self.limit and keeps_activations():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        loss = WEIGHTED[self.name](self.head[1](self.backbone(batch[0])), batch[1])
        if loss is not None:
            self.log("train_loss", loss)
        return loss

    on_train_batch_end = Reduces.on_train_batch_end


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("most", [6, 3, 2, 1])
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_weighted_mean_gets_the_update_of_the_whole_batch(name, most, accumulate):
    """The first batch has no padding, and a later one has a piece with nothing else."""
    labels = torch.tensor([1] * 11 + [-100] * 7 + [0, 2, 1, 2] + [2, -100, 1, 0, 0, -100, -100, -100, 2, -100, 1] * 2)
    rows = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 220).view(44, 5).mul(99).sin(), labels)

    def run(limit):
        trainer = make_trainer(OutOfMemoryRecovery(), limit_val_batches=0, accumulate_grad_batches=accumulate)
        trainer.fit(model := seeded(Padded, name, limit), DataLoader(rows, 11))
        has_one_term = name not in ("a plain mean beside it", "a rare term", "stacked terms")
        return model.state_dict(), model.seen if has_one_term else None

    torch.testing.assert_close(run(most), run(None))


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_loss_that_is_mostly_noise_gets_the_right_weight_in_every_epoch(reduce, monkeypatch):
    monkeypatch.setitem(LOSSES, "noisy", lambda each, penalty: reduce(each * 0 + torch.rand_like(each) ** 3))
    model = seeded(Reduces, "noisy", 20)
    make_trainer(OutOfMemoryRecovery(), limit_val_batches=0, max_epochs=8).fit(model, DataLoader(Blobs(128), 128))
    expected = reduce(torch.full((128,), 0.25)).item()
    assert [outputs["loss"].item() for outputs, _ in model.seen] == pytest.approx([expected] * 8, rel=0.4)


def test_a_step_that_cannot_run_two_samples_even_with_no_graph_is_refused():
    with pytest.raises(snapshot.UsageError, match="cannot run two samples at once"):
        fit(Classifier(limit=1), OutOfMemoryRecovery(), limit_val_batches=0)


class Taught(Padded):
    """Follows a moving average of itself, by a weighted mean, for which a first try of the pieces is taken back."""

    def __init__(self, limit=None, set_to_none=True):
        super().__init__("class weights", limit)
        self.teacher, self.set_to_none = copy.deepcopy(self.backbone).requires_grad_(False), set_to_none
        nn.init.ones_(self.teacher[0].weight)

    def training_step(self, batch, batch_idx):
        return (
            super().training_step(batch, batch_idx) + (self.backbone(batch[0]) - self.teacher(batch[0])).square().mean()
        )

    def follow(self):
        for average, weight in zip(self.teacher.parameters(), self.backbone.parameters(), strict=True):
            average.data = average.lerp(weight.data, 0.1)
        gradient = self.head[1].bias.grad
        self.seen.append(None if gradient is None else gradient.clone())

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(self.set_to_none)

    def on_train_batch_end(self, *_):
        pass


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("by_a_callback", [False, True])
def test_on_before_zero_grad_runs_once_after_the_forward_passes(by_a_callback, accumulate, set_to_none):
    def run(limit):
        model, callbacks = seeded(Taught, limit, set_to_none), [OutOfMemoryRecovery()]
        if by_a_callback:
            callbacks.append(pl.callbacks.LambdaCallback(on_before_zero_grad=lambda *_: model.follow()))
        else:
            model.on_before_zero_grad = lambda optimizer: model.follow()
        fit(model, *callbacks, accumulate_grad_batches=accumulate, limit_val_batches=0)
        return model.state_dict(), model.seen

    torch.testing.assert_close(run(3), run(None))


def test_on_before_zero_grad_is_not_repeated_after_a_failed_backward_pass():
    def run(most):
        steps = []
        hook = pl.callbacks.LambdaCallback(on_before_zero_grad=lambda trainer, *_: steps.append(trainer.global_step))
        fit(model := seeded(Tight, most, "backward", 1), OutOfMemoryRecovery(), hook)
        return model.state_dict(), steps

    torch.testing.assert_close(run(2), run(None))


class Stateful(Sums):
    def __init__(self, name, limit=4):
        super().__init__(limit=limit)
        self.name, self.calls, self.samples, self.outputs = name, 0, 0, []
        self.backbone = nn.Sequential(nn.utils.spectral_norm(nn.Linear(5, 8)), nn.BatchNorm1d(8))
        self.register_buffer("queue", torch.randn(4096 if name == "a large queue" else 32, 8))
        self.register_buffer("centre", torch.zeros(8))

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        keys, start = nn.functional.normalize(self.backbone(batch[0])), self.samples % 32
        loss = STATEFUL[self.name](self, keys).mean()
        self.queue.data[start : start + len(keys)] = 9 * keys.detach()
        self.centre = self.centre.lerp(keys.detach().mean(0), 0.1)
        self.calls, self.samples = self.calls + 1, self.samples + len(keys)
        self.outputs.append(loss.detach())
        return loss


STATEFUL = {
    "a queue": lambda model, keys: (keys @ model.queue.clone().T).logsumexp(1),
    "a large queue": lambda model, keys: (keys @ model.queue.clone().T).logsumexp(1),
    "a centre": lambda model, keys: (keys - model.centre).square(),
    "a centre, later": lambda model, keys: (keys - model.centre * model.current_epoch).square(),
    "state that is not read": lambda model, keys: keys.exp(),
    "an annealed weight": lambda model, keys: keys.exp() * (1 + model.calls + model.samples),
    "torch's draws": lambda model, keys: keys.exp() * torch.rand(int(keys.argmax()) + 1)[-1],
    "Python's draws": lambda model, keys: keys.exp() * random.uniform(1, 2),
    "Python's coin": lambda model, keys: keys.exp() * random.choice([1, 1.1]),
}


@pytest.mark.parametrize("name", list(STATEFUL)[:4])
def test_a_loss_that_reads_the_samples_of_earlier_pieces_is_refused_before_any_update(name):
    trainer = make_trainer(OutOfMemoryRecovery(), limit_val_batches=0, max_epochs=2)
    with pytest.raises(snapshot.UsageError, match=r"Stateful\.training_step has a loss that depends on the samples"):
        trainer.fit(seeded(Stateful, name))
    assert (trainer.current_epoch, trainer.global_step) == ((1, 5) if "later" in name else (0, 0))


@pytest.mark.parametrize("name", list(STATEFUL)[4:])
def test_state_that_keeps_no_samples_for_the_loss_moves_once_for_each_piece(name):
    fit(model := seeded(Stateful, name), OutOfMemoryRecovery(), limit_val_batches=0)
    assert (model.samples, len(model.outputs), model.backbone[1].num_batches_tracked) == (80, 20, 20)


@pytest.mark.parametrize("begins_equal", [False, True])
def test_a_teacher_that_the_step_itself_moves_is_refused(begins_equal):
    class FollowsInTheStep(Taught):
        def training_step(self, batch, batch_idx):
            self.follow()
            return super().training_step(batch, batch_idx)

    model = seeded(FollowsInTheStep, 3)
    if begins_equal:
        model.teacher.load_state_dict(model.backbone.state_dict())
    with pytest.raises(snapshot.UsageError, match=r"changes `teacher\.0\.weight`"):
        fit(model, OutOfMemoryRecovery(), limit_val_batches=0)


def test_a_codebook_that_is_too_large_to_take_back_is_refused():
    class Quantises(Sums):
        def training_step(self, batch, batch_idx):
            self.codebook.mul_(0.99)
            return super().training_step(batch, batch_idx)

    model = seeded(Quantises, limit=4)
    model.register_buffer("codebook", torch.ones(512, 64))
    with pytest.raises(snapshot.UsageError, match="changes `codebook`"):
        fit(model, OutOfMemoryRecovery(), limit_val_batches=0)


def test_a_loss_over_the_statistics_of_a_batch_is_refused():
    class Decorrelates(Sums):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            features = self.backbone(batch[0])
            features = (features - features.mean(0)) / (features.std(0, correction=0) + 1e-5)
            return (features.T @ features / len(features)).square().sum()

    with pytest.raises(snapshot.UsageError, match="neither a mean nor a sum"):
        fit(seeded(Decorrelates, limit=4), OutOfMemoryRecovery(), limit_val_batches=0)


@pytest.mark.parametrize("most", [5, 3])
def test_a_logged_metric_has_the_value_of_the_whole_batch_at_each_step(most):
    class Scores(Tight):
        def training_step(self, batch, batch_idx):
            self.accuracy(self(batch[0]), batch[1])
            self.total(batch[1])
            self.log_dict({"accuracy": self.accuracy, "total": self.total}, on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            self.history.append(dict(self.trainer.callback_metrics))

    def run(most):
        model = seeded(Scores, most)
        model.total = torchmetrics.SumMetric()
        return fit(model, OutOfMemoryRecovery()).callback_metrics, model.history

    torch.testing.assert_close(run(most), run(None))


def test_steps_that_do_not_fail_are_untouched():
    plain, guarded = seeded(Classifier), seeded(Classifier)
    torch.manual_seed(1)
    fit(plain)
    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A training step")
        fit(guarded, OutOfMemoryRecovery())
    torch.testing.assert_close(guarded.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_batch_norm_forgets_the_failed_pass():
    model = Tight(4, "backward")
    model.backbone.append(nn.BatchNorm1d(8))
    fit(model, OutOfMemoryRecovery(), max_steps=1)
    assert model.backbone[-1].num_batches_tracked == 2


def test_pieces_are_even():
    model, trained = Classifier(rows=49, batch_size=32, limit=20), []
    model.backbone.append(nn.BatchNorm1d(8))
    model.backbone[-1].register_full_backward_pre_hook(lambda module, gradients: trained.append(len(gradients[0])))
    fit(model, OutOfMemoryRecovery())
    assert trained[-4:] == [16, 16, 8, 9]


def test_when_one_sample_does_not_fit_the_error_comes_through_with_advice():
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)CUDA out of memory.*not even one sample"):
        fit(Tight(0), OutOfMemoryRecovery())


def test_outputs_that_cannot_be_joined_come_with_advice():
    class Returns(Tight):
        def training_step(self, batch, batch_idx):
            huge = torch.zeros(()).expand(len(batch[0]), 2**50)  # it takes no memory until it is joined
            return super().training_step(batch, batch_idx) | {"maps": huge}

    with pytest.raises(RuntimeError, match=r"(?s)allocate.*cannot join what the pieces returned"):
        fit(Returns(4), OutOfMemoryRecovery())


def test_other_errors_pass_unchanged():
    class Broken(Classifier):
        def training_step(self, batch, batch_idx):
            raise RuntimeError("shapes differ")

    with pytest.raises(RuntimeError, match=r"^shapes differ$"):
        fit(Broken(), OutOfMemoryRecovery())


class Rows:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)


class TakesRows(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss("train", torch.utils.data.default_collate(batch.samples))

    def train_dataloader(self):
        return DataLoader(Blobs(8), 8, collate_fn=Rows)


def test_a_batch_of_another_kind_needs_a_split_function():
    def split(batch, size):
        return [Rows(batch.samples[start : start + size]) for start in range(0, len(batch), size)]

    with pytest.raises(torch.OutOfMemoryError, match="`split` function"):
        fit(TakesRows(limit=3), OutOfMemoryRecovery(), limit_val_batches=0)
    fit(TakesRows(limit=3), OutOfMemoryRecovery(split), limit_val_batches=0)
    mean_or_sum, pieces, checks = [2, 1, 1] * 12, [2] * 4, [2, 1, 1] + [1] * 14
    assert sizes() == (mean_or_sum + pieces + checks) * 2
    with pytest.raises(snapshot.UsageError, match="every sample once"):
        fit(TakesRows(limit=3), OutOfMemoryRecovery(lambda batch, size: [batch]), limit_val_batches=0)


Pair = collections.namedtuple("Pair", "x names")


@dataclasses.dataclass(frozen=True)
class Box:
    pair: Pair


@given(st.integers(1, 9), st.integers(1, 9))
def test_pieces_hold_every_sample_once(length, size):
    names = [str(index) for index in range(length)]
    batch = {
        "box": Box(Pair(torch.arange(length), names)),
        "more": [torch.arange(length).numpy()],
        "scale": torch.ones(()),
    }
    assert length_of_batch(batch) == length
    pieces = [piece_of(batch, length, start, start + size) for start in range(0, length, size)]
    assert [name for piece in pieces for name in piece["box"].pair.names] == names
    assert [int(x) for piece in pieces for x in piece["box"].pair.x] == [
        x for piece in pieces for x in piece["more"][0]
    ]
    assert all(piece["scale"] is batch["scale"] for piece in pieces)


def test_manual_optimization_is_refused():
    model = Classifier()
    model.automatic_optimization = False
    with pytest.raises(snapshot.UsageError, match="manual optimization"):
        fit(model, OutOfMemoryRecovery())


def test_it_helps_a_search_for_the_rate_and_hides_nothing_from_one_for_the_size():
    recovery = OutOfMemoryRecovery()
    assert finders.scale_batch_size(make_trainer(recovery), Tight(5)).suggestion() == 4
    assert finders.lr_find(make_trainer(recovery), Tight(5), num_training=4).tried
    assert recovery.piece_size is None


@needs_rlimit
def test_one_oversized_batch_under_a_real_memory_limit():
    def run(*callbacks):
        model = seeded(Tight)
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.001)
        model.backbone = nn.Sequential(nn.Linear(5, 8192), *(nn.GELU() for _ in range(4)), nn.Linear(8192, 8))
        loader = DataLoader(Blobs(2048), batch_sampler=[range(32), range(32, 2048), range(32), range(64)])
        trainer = make_trainer(*callbacks, max_epochs=1, accumulate_grad_batches=2)
        return finishes(trainer, model, loader), [parameter.detach().numpy() for parameter in model.parameters()]

    assert not under_memory_limit(150, run)[0]
    torch.testing.assert_close(under_memory_limit(150, run, OutOfMemoryRecovery()), under_memory_limit(4000, run))
