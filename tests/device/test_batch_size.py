import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, default_collate

import finders
from facades import BatchSizeFinder, Tuner
from tests.device.backend import DEVICE, MODULE, ROOM, WEIGHTS, WIDTH, Wide, in_use, on_device, room, sim, simulated

ROWS = ROOM // 10_000


class SetsUp(Wide):
    def setup(self, stage):
        self.net, self.loader = self.layers(), super().train_dataloader()

    def train_dataloader(self):
        return self.loader


def search(model, **options):
    with room():
        return finders.scale_batch_size(on_device(), model, **{"mode": "binsearch"} | options)


def test_the_answer_runs_and_a_quarter_more_does_not():
    before = in_use()
    size = search(Wide(rows=ROWS)).suggestion()
    assert in_use() <= before + 1024
    with room():
        on_device(max_steps=3).fit(Wide(batch_size=size, rows=ROWS))
    with room(), pytest.raises(RuntimeError, match=r"(?i)out of memory"):
        on_device(max_steps=3).fit(Wide(batch_size=size * 5 // 4, rows=ROWS))


@pytest.mark.parametrize(
    "callback",
    [
        lambda: pl.callbacks.GradientAccumulationScheduler({1: 2}),
        lambda: pl.callbacks.StochasticWeightAveraging(1e-4, swa_epoch_start=2, device=None),
    ],
    ids=["accumulation", "weight averaging"],
)
def test_what_a_callback_takes_in_a_later_epoch_counts(callback):
    trainer, model = on_device(callback(), limit_train_batches=4), Wide(rows=ROWS)
    with room():
        Tuner(trainer).scale_batch_size(model, mode="binsearch", margin=0.01)
        trainer.fit(model)
    assert trainer.current_epoch == 3


@pytest.mark.parametrize("stage", ["train", "val"])
@pytest.mark.parametrize(("width", "is_named"), [(WIDTH // 16, True), (0, False)])
def test_outputs_that_pile_up_over_an_epoch_are_named(stage, width, is_named):
    class Keeps(Wide):
        def training_step(self, batch, batch_idx):
            self.keep("train", batch)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.keep("val", batch)

        def keep(self, now, batch):
            if now == stage:
                self.kept = [*getattr(self, "kept", []), batch[0].new_zeros(len(batch[0]), width)]

        val_dataloader = Wide.train_dataloader

    notes = " ".join(search(Keeps(rows=20 * ROWS)).notes)
    assert ("by the end of the epoch" in notes) == is_named


def test_a_run_goes_on_after_a_search_in_its_middle():
    finder = BatchSizeFinder(mode="binsearch", epochs=[1])
    with room():
        on_device(finder, max_epochs=2, limit_train_batches=3).fit(Wide(rows=ROWS))
    assert finder.results[1].limited_by == "memory"


def test_a_budget_is_kept():
    trainer, model, budget = on_device(max_steps=3), Wide(rows=ROWS), in_use() + ROOM
    Tuner(trainer).scale_batch_size(model, mode="binsearch", memory_limit=budget)
    if DEVICE.type == "mps":
        pytest.skip("MPS keeps no peak to check against")
    MODULE.reset_peak_memory_stats(DEVICE)
    trainer.fit(model)
    assert budget - ROOM / 2 < MODULE.max_memory_allocated(DEVICE) <= budget


def test_layers_that_setup_builds_are_there_only_once():
    assert search(SetsUp(rows=ROWS)).suggestion() >= 0.98 * search(Wide(rows=ROWS)).suggestion()


@simulated
def test_an_answer_close_to_the_limit_says_so():
    def notes(spare):
        with room(peak + spare - in_use()):
            return " ".join(finders.scale_batch_size(on_device(), Wide(rows=ROWS), max_val=256).notes)

    peak = max(each.peak for each in search(Wide(rows=ROWS), mode="power", max_val=256).trials)
    assert "close to the limit" in notes(WEIGHTS // 8) and not notes(4 * WEIGHTS)


@pytest.fixture
def fraction(monkeypatch):
    """Gives the simulated device a limit for the process, which CUDA's allocator has. Holds its values so far."""
    values, total = [1.0], in_use() + ROOM

    def set_fraction(value, device):
        values.append(value)
        sim._state.capacity = int(value * total)

    monkeypatch.setattr(torch.sim, "mem_get_info", lambda device: (total - sim.allocated(), total))
    monkeypatch.setattr(torch.sim, "get_per_process_memory_fraction", lambda device: values[-1], raising=False)
    monkeypatch.setattr(torch.sim, "set_per_process_memory_fraction", set_fraction, raising=False)
    return values


class Uneven(Wide):
    def train_dataloader(self):
        samples = [(x.repeat(1 + number % 2), y) for number, (x, y) in enumerate(super().train_dataloader().dataset)]
        return DataLoader(samples, self.batch_size, collate_fn=list)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return default_collate([(x[:64], y) for x, y in batch])


@simulated
@pytest.mark.parametrize(("make", "limit", "spared"), [(Wide, None, 0.05), (Wide, 1.0, 0.05), (Uneven, None, 0.2)])
def test_the_answer_has_run_with_memory_to_spare(make, limit, spared, request):
    unspared = search(make(rows=ROWS), margin=0).suggestion()
    fraction = request.getfixturevalue("fraction")
    size = search(make(rows=ROWS), margin=0, memory_limit=limit).suggestion()
    assert size / unspared == pytest.approx(1 - spared, abs=0.02) and fraction[-1] == 1


@simulated
def test_a_size_of_the_users_own_only_has_to_run(request):
    most = search(Wide(rows=ROWS), margin=0).suggestion() - 2
    request.getfixturevalue("fraction")
    assert search(Wide(batch_size=most, rows=ROWS), mode="power", max_val=most).suggestion() == most
    assert search(Wide(rows=ROWS), mode="power", max_val=most).suggestion() < most


@simulated
@pytest.mark.parametrize(("deterministic", "expected"), [(True, 32), (False, 64)])
def test_an_exact_run_gets_no_size_whose_kernels_had_to_give_way(deterministic, expected, fraction, monkeypatch):
    counts = {"num_ooms": 0}

    class GivesWay(Wide):
        def on_train_batch_start(self, batch, batch_idx):
            counts["num_ooms"] += len(batch[0]) > 32

    monkeypatch.setattr(torch.sim, "memory_stats", lambda _: counts, raising=False)
    result = finders.scale_batch_size(on_device(deterministic=deterministic), GivesWay(rows=256), max_val=64)
    assert result.suggestion() == expected


@simulated
def test_retries_of_the_allocator_are_a_warning_sign(monkeypatch):
    counts = iter(range(0, 1000, 2))
    monkeypatch.setattr(torch.sim, "memory_stats", lambda _: {"num_alloc_retries": next(counts)}, raising=False)
    assert "had to retry 2 times" in str(search(Wide(), max_val=8))


@simulated
def test_a_back_end_that_reports_only_through_torch_accelerator(monkeypatch):
    monkeypatch.delattr(torch.sim, "mem_get_info")
    result = finders.scale_batch_size(on_device(), Wide(rows=ROWS), memory_limit=in_use() + ROOM)
    assert result.limited_by == "memory" and all(each.peak for each in result.trials)
