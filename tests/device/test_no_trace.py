import pytest
import torch

import finders
import snapshot
from facades import Tuner
from tests.device.backend import DEVICE, At, Wide, cuda, on_device, weights_after

SEARCHES = {
    "rate": lambda trainer, model: finders.lr_find(trainer, model, num_training=6),
    "size": lambda trainer, model: finders.scale_batch_size(trainer, model, max_val=16),
    "workers": lambda trainer, model: finders.find_num_workers(trainer, model, model.train_dataloader(), max_workers=1),
    "efficient": lambda trainer, model: finders.scale_batch_size(trainer, model, mode="efficient", max_val=16),
    "compare": lambda trainer, model: finders.compare(trainer, model, {"lr": [1e-4, 0.02]}),
    "capture": lambda trainer, model: snapshot.capture(trainer),
    "rewind": lambda trainer, model: snapshot.restore(snapshot.capture(trainer), trainer),
}


def test_a_tuned_run_is_the_run_by_hand():
    trainer, model = on_device(), Wide()
    Tuner(trainer).scale_batch_size(model, max_val=16)
    Tuner(trainer).lr_find(model, num_training=6)
    assert torch.equal(weights_after(trainer, model), weights_after(on_device(), Wide(model.lr, 16)))


def test_a_compared_run_is_the_run_by_hand():
    trainer, model = on_device(), Wide(1e-6)
    assert Tuner(trainer).compare(model, {"lr": [1e-7, 1e-3]}, budget=6).changes == {"lr": 1e-3}
    assert torch.equal(weights_after(trainer, model), weights_after(on_device(), Wide(1e-3)))


@pytest.mark.parametrize("search", SEARCHES)
def test_nothing_shows_in_mid_run(search):
    assert torch.equal(weights_after(on_device(At(5, SEARCHES[search])), Wide()), weights_after(on_device(), Wide()))


def test_a_rewind_brings_back_tensors_that_the_run_has_dropped():
    held, seen = [], []

    def go_back(trainer, model):
        snapshot.restore(held[0], trainer)
        seen.append(model.average.cpu())
        trainer.should_stop = True

    first = At(1, lambda trainer, model: (held.append(snapshot.capture(trainer)), seen.append(model.average.cpu())))
    on_device(first, At(3, go_back), max_epochs=1).fit(Wide())
    assert len(seen) == 2 and torch.equal(*seen)


def test_trials_start_alike_when_a_hook_writes_through_data():
    starts = set()

    class Shifts(Wide):
        def on_fit_start(self):
            starts.add(self.net[3].bias.item())
            self.net[3].bias.data += 1

    finders.lr_find(on_device(), Shifts(), num_training=6)
    assert len(starts) == 1


def test_a_backward_hook_knows_whether_it_is_in_a_trial():
    seen = []

    class Hooks(Wide):
        def on_before_backward(self, loss):
            expected = finders.in_trial()
            loss.register_hook(lambda _: seen.append((expected, finders.in_trial())))

    on_device(At(2, SEARCHES["rate"]), max_steps=3).fit(Hooks())
    assert set(seen) == {(True, True), (False, False)}


def test_a_search_from_configure_model_loads_its_data_on_the_host():
    seen = set()

    class Configures(Wide):
        def configure_model(self):
            if not finders.in_trial():
                SEARCHES["rate"](self.trainer, self)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            seen.add((finders.in_trial(), batch[0].device.type))
            return batch

    assert torch.equal(weights_after(on_device(), Configures()), weights_after(on_device(), Wide()))
    assert seen == {(True, "cpu"), (False, "cpu")}


def test_a_capture_sets_no_generator(monkeypatch):
    monkeypatch.setattr(getattr(torch, DEVICE.type), "set_rng_state", None)
    trainer = on_device(At(2, lambda trainer, model: snapshot.capture(trainer, url="stored")), max_steps=3)
    trainer.fit(Wide())
    assert snapshot.load("stored").loops.global_step == 2


@cuda
def test_a_generator_of_the_model_comes_back():
    trainer, model = on_device(), Wide()
    model.rng = torch.Generator(DEVICE)
    with snapshot.preserved(trainer, model):
        first = torch.rand(2, device=DEVICE, generator=model.rng)
    assert torch.equal(torch.rand(2, device=DEVICE, generator=model.rng), first)
