import warnings

import pytest
import torch

import snapshot
from tests.device.backend import DEVICE, At, Wide, in_use, on_device, weights_after
from tests.kit import make_trainer as on_cpu

HOOKS = ["on_train_batch_start", "on_train_batch_end"]


def stored_by(make, hook, model):
    return weights_after(make(At(5, lambda trainer, _: snapshot.capture(trainer, url="stored"), hook)), model)


def resumed_by(make, hook, model):
    trainer, before = make(At(-1, None, hook)), in_use()
    snapshot.restore("stored", trainer, model)
    assert in_use() <= before  # nothing is built on the device before the fit
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = weights_after(trainer, model)
    return weights, [str(each.message) for each in caught if "random stream" in str(each.message)]


@pytest.mark.parametrize("hook", HOOKS)
def test_on_the_same_device_it_is_exact_and_silent(hook):
    unbroken = stored_by(on_device, hook, Wide())
    resumed, said = resumed_by(on_device, hook, Wide())
    assert torch.equal(resumed, unbroken) and not said


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("makers", [(on_device, on_cpu), (on_cpu, on_device)], ids=["to the CPU", "from the CPU"])
def test_a_run_moves_and_says_once_that_the_stream_does_not(hook, makers):
    unbroken = stored_by(makers[0], hook, Wide(dropout=0))
    resumed, said = resumed_by(makers[1], hook, Wide(dropout=0))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-4)
    assert len(said) == 1


def test_the_same_objects_resume_after_the_fit_has_left_the_device():
    held, model = [], Wide()
    trainer = on_device(At(5, lambda trainer, _: held.append(snapshot.capture(trainer))))
    unbroken = weights_after(trainer, model)
    snapshot.restore(held[0], trainer)
    assert torch.equal(weights_after(trainer, model), unbroken)


def test_what_the_transfer_hook_leaves_on_the_host_stays_there():
    seen = set()

    class Lengths(Wide):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [*(each.to(device) for each in batch), torch.ones(3)]

        def training_step(self, batch, batch_idx):
            seen.add(tuple(each.device.type for each in batch))
            return super().training_step(batch, batch_idx)

    stored_by(on_device, HOOKS[0], Lengths())
    resumed_by(on_device, HOOKS[0], Lengths())
    assert seen == {(DEVICE.type, DEVICE.type, "cpu")}


class Collects(Wide):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses = [*getattr(self, "losses", []), loss.detach()]
        return loss + 0 * torch.stack(self.losses).mean()


def test_what_a_run_on_the_cpu_has_collected_goes_to_the_device_and_is_named():
    stored_by(on_cpu, HOOKS[1], Collects())
    assert "model.losses[0]" in resumed_by(on_device, HOOKS[1], Collects())[1][0]


def test_the_same_model_moves_to_the_cpu():
    model = Wide(dropout=0)
    unbroken = stored_by(on_device, HOOKS[1], model)
    torch.testing.assert_close(resumed_by(on_cpu, HOOKS[1], model)[0], unbroken, rtol=0, atol=1e-4)


class KnowsItsDevice(Wide):
    def on_fit_start(self):
        self.where, self.host = self.device, torch.device("cpu")

    def training_step(self, batch, batch_idx):
        assert (self.where.type, self.host.type) == (batch[0].device.type, "cpu")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("makers", [(on_device, on_cpu), (on_cpu, on_device), (on_device, on_device)])
def test_a_device_that_the_model_has_noted_follows_the_run(makers):
    unbroken = stored_by(makers[0], HOOKS[1], KnowsItsDevice(dropout=0))
    resumed = resumed_by(makers[1], HOOKS[1], KnowsItsDevice(dropout=0))[0]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-4)
