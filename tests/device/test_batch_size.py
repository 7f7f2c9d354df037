import pytest
import torch

import finders
from facades import BatchSizeFinder, Tuner
from tests.device.backend import DEVICE, MODULE, ROOM, WEIGHTS, Wide, in_use, on_device, room, sim, simulated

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
    assert in_use() <= before + (1024 if sim else 20 << 20)  # cuBLAS keeps a workspace
    with room():
        on_device(max_steps=3).fit(Wide(batch_size=size, rows=ROWS))
    with room(), pytest.raises(RuntimeError, match=r"(?i)out of memory"):
        on_device(max_steps=3).fit(Wide(batch_size=size * 5 // 4, rows=ROWS))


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
