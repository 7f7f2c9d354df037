"""What a size of the search's own choosing meets in other people's data and code."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import facades
import finders
import snapshot
from finders.batch_size.scan import bytes_in, weigh
from finders.trial import memory
from tests.kit import FEATURES, Blobs, Classifier, make_trainer, no_steps, seeded, sizes


class Stream(IterableDataset):
    def __init__(self, count):
        self.data = Blobs(count)

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.data[index] for index in range(first, len(self.data), step))


class Normalised(Classifier):
    def __init__(self, count, workers):
        super().__init__(batch_size=5, limit=40, workers=workers)
        self.head[0], self.train_set = nn.BatchNorm1d(8), Stream(count)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, num_workers=self.workers)


@pytest.mark.parametrize(("count", "workers"), [(129, 0), (194, 2)])
def test_a_stream_does_not_end_on_one_sample_under_batch_norm(count, workers):
    model, trainer = seeded(Normalised, count, workers), make_trainer(max_epochs=1)
    assert facades.Tuner(trainer).scale_batch_size(model) == 31
    trainer.fit(model)
    assert min(sizes()) > 1


def test_a_stream_of_unknown_length_gets_a_note_on_its_last_batch(monkeypatch):
    monkeypatch.setattr("finders.batch_size.data.MOST_SAMPLES", 16)
    assert "stream may end on a batch of one" in str(finders.scale_batch_size(make_trainer(), Normalised(200, 0)))


class ByBudget:
    """A sample costs 50, and one that does not fit is passed over."""

    def __init__(self, count, budget):
        self.count, self.size = count, budget // 50

    def __iter__(self):
        return iter(torch.arange(self.count).split(self.size) if self.size else [[]])


def test_a_budget_that_means_nothing_while_it_is_small_is_searched_from_its_own_value():
    class Budgeted(Classifier):
        max_tokens = 200

        def train_dataloader(self):
            return DataLoader(self.train_set, batch_sampler=ByBudget(len(self.train_set), self.max_tokens))

    result = finders.scale_batch_size(make_trainer(), Budgeted(rows=200, limit=25), batch_arg_name="max_tokens")
    assert result.suggestion() == 1024


def test_a_length_that_does_not_follow_the_budget_is_not_taken_for_the_datas():
    class Told(ByBudget):
        def __len__(self):
            return 3

    class Budgeted(Classifier):
        max_tokens = 200

        def train_dataloader(self):
            return DataLoader(self.train_set, batch_sampler=Told(len(self.train_set), self.max_tokens))

    result = finders.scale_batch_size(make_trainer(), Budgeted(rows=200, limit=25), batch_arg_name="max_tokens")
    assert (result.suggestion(), result.limited_by) == (1024, "memory")


def test_a_prime_effective_size_is_named_as_the_cause():
    result = finders.scale_batch_size(make_trainer(), Classifier(rows=200), effective_batch_size=97, max_val=40)
    assert result.suggestion() == 1 and "the largest that divides 97, up to 40" in result.reason


def test_a_part_of_a_batch_that_cannot_be_weighed_is_named_and_passed_over():
    @dataclasses.dataclass
    class Kind:
        layout: str

    class Graph:
        def __init__(self):
            self.nodes, self.kind = torch.zeros(3, 4), Kind

    class Hostile(dict):
        def values(self):
            raise RuntimeError

    with pytest.warns(UserWarning, match="A Hostile in the data cannot be measured"):
        assert weigh([Graph(), Hostile(), Kind("coo")]) == 12 + 1 + 3
    assert bytes_in({"x": torch.zeros(3, dtype=torch.float64)}) == 24


def test_a_scan_that_fails_does_not_fail_the_search():
    class WholeBatchesOnly(Blobs):
        def __getitems__(self, indices):
            assert len(indices) > 1
            return [self[index] for index in indices]

    model = Classifier(limit=20)
    model.train_set = WholeBatchesOnly(64)
    result = finders.scale_batch_size(make_trainer(), model)
    assert result.suggestion() == 16 and "could not be looked through (AssertionError" in str(result)


@pytest.mark.parametrize("failing_start", [1, 2, 3])
def test_a_validation_stream_that_fails_once_fails_tune(failing_start):
    starts = []

    class Remote(Stream):
        def __iter__(self):
            starts.append(None)
            if len(starts) == failing_start:
                raise ConnectionError("the share is gone")
            return super().__iter__()

    class Streams(Classifier):
        def val_dataloader(self):
            return DataLoader(Remote(16), self.hparams.batch_size)

    with pytest.raises(ConnectionError, match="the share is gone"):
        facades.tune(make_trainer(), Streams())


def test_a_collator_that_refuses_the_scans_pairs_is_named():
    def distinct(samples):
        assert len(set(map(id, samples))) == len(samples)
        return torch.utils.data.default_collate(samples)

    with pytest.warns(UserWarning, match="`collate_fn` refuses a batch of two"):
        result = finders.scale_batch_size(
            make_trainer(), Classifier(limit=20), DataLoader(Blobs(), collate_fn=distinct)
        )
    assert result.suggestion() == 16


def test_the_users_error_names_the_size_on_trial():
    class Queued(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            torch.zeros(12)[: len(batch[0])].copy_(batch[1])

    with pytest.raises(RuntimeError, match="must match") as caught:
        finders.scale_batch_size(make_trainer(), Queued(), max_val=16)
    (note,) = caught.value.__notes__
    assert "batch_size=16" in note and "max_val" in note


def test_accumulation_is_not_passed_off_as_a_larger_contrastive_batch():
    def says_so(target):
        result = finders.scale_batch_size(make_trainer(), Classifier(limit=8), effective_batch_size=target)
        return "negatives" in str(result)

    assert says_so(32) and not says_so(8)


def test_the_batches_that_workers_prefetch_must_fit_in_shared_memory(monkeypatch):
    class Prefetches(Classifier):
        def train_dataloader(self):
            return DataLoader(self.train_set, self.hparams.batch_size, num_workers=1, prefetch_factor=10)

    monkeypatch.setattr(memory, "free_shared_memory", lambda: 10 * 24 * (4 * FEATURES + 8))
    result = finders.scale_batch_size(make_trainer(), Prefetches(rows=4000))
    assert result.suggestion() == 16 and any("/dev/shm" in each.failure for each in result.trials)


@pytest.mark.integration
def test_more_sizes_than_dynamo_may_compile_for():
    model = Classifier(rows=64)
    model.backbone = torch.compile(model.backbone, fullgraph=True, dynamic=False, backend="eager")
    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=3):
        trainer = make_trainer()
        assert facades.Tuner(trainer).scale_batch_size(model, mode="throughput", max_val=64) > 1
        assert torch._dynamo.config.cache_size_limit == 3
        trainer.fit(model)


class Unusual(Classifier):
    def __init__(self):
        super().__init__()
        del self.hparams["lr"], self.hparams["batch_size"]
        self.test_batch, self.loading = 8, {"a.b": 8, "rows": 8}
        self.decay_rate, self.first_rate, self.peak_rate = 3e-3, 1e-4, 3e-3

    def train_dataloader(self):
        return DataLoader(self.train_set, self.loading["rows"])

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer, top = torch.optim.Adam(self.parameters(), self.first_rate), self.peak_rate / self.first_rate
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: top if epoch else 1)]


@pytest.mark.parametrize(
    ("search", "call"),
    [
        (finders.scale_batch_size, '`batch_arg_name="loading.rows"`'),
        (lambda trainer, model: facades.Tuner(trainer).lr_find(model), '`attr_name="peak_rate"`'),
    ],
)
def test_a_refusal_points_at_the_attributes_that_hold_the_values_in_use(search, call):
    with no_steps(), pytest.raises(snapshot.UsageError) as refusal:
        search(make_trainer(), Unusual())
    assert call in str(refusal.value)
