"""What a snapshot and a search may take of the device: its memory, its bus and its health."""

import pytest
import torch

import finders
import snapshot
from tests.device.backend import DEVICE, WEIGHTS, At, Wide, in_use, on_device, room, sim, simulated, weights_after


@pytest.mark.parametrize("url", [None, "stored"])
def test_snapshots_hold_no_device_memory(url):
    def readings(action):
        found, before = [], in_use()
        trainer = on_device(At(1, action), At(2, action), At(6, lambda *_: found.append(in_use() - before)))
        trainer.fit(Wide(batch_size=64, rows=256))
        return [*found, in_use() - before]

    held = []
    readings(lambda *_: None)  # a real device keeps workspaces from its first steps
    plain = readings(lambda *_: None)
    taken = readings(lambda trainer, _: held.append(snapshot.capture(trainer, url=url)))
    assert all(ours - theirs < 8192 for ours, theirs in zip(taken, plain, strict=True))


@simulated
def test_small_tensors_are_rewound_on_a_device_with_no_room():
    tensors = [torch.full((4096,), float(number), device=DEVICE) for number in range(32)]
    with room(65_536), snapshot.rewindable(tensors):
        for each in tensors:
            each.add_(1)
    assert [each[-1].item() for each in tensors] == list(range(32))


def test_a_rate_search_that_runs_out_of_memory_in_mid_run_says_so_and_restores():
    class Greedy(Wide):
        def training_step(self, batch, batch_idx):
            held = []
            while finders.in_trial():
                held.append(torch.empty(WEIGHTS // 64, device=self.device))
            return super().training_step(batch, batch_idx)

    def search(trainer, model):
        with room(), pytest.raises(RuntimeError, match=r"(?i)out of memory"):
            finders.lr_find(trainer, model, num_training=4)

    assert torch.equal(weights_after(on_device(At(2, search)), Greedy()), weights_after(on_device(), Wide()))


@simulated
def test_a_look_at_the_loaders_copies_no_weights():
    trials, moved = [], []

    class Counts(Wide):
        def training_step(self, batch, batch_idx):
            trials.extend([1] * (bool(finders.in_trial()) and not hasattr(self, "has_trained")))
            vars(self).update({"has_trained": True} if finders.in_trial() else {})
            return super().training_step(batch, batch_idx)

    def search(trainer, model):
        with sim.transfers() as copies:
            finders.scale_batch_size(trainer, model, max_val=16)
        moved.append(copies.to_device / WEIGHTS)

    on_device(At(2, search), max_steps=3).fit(Counts())
    assert trials and moved[0] < 3 * (len(trials) + 1) + 4.5  # weights and Adam's two for each trial that starts a fit


@simulated
def test_a_step_of_many_batches_waits_for_the_device_only_at_its_end():
    readings = []

    class Watches(Wide):
        def training_step(self, batch, batch_idx):
            readings.append((batch_idx % 4, sim._state.to_host))
            return self.net(batch[0]).mean()

    finders.scale_batch_size(on_device(accumulate_grad_batches=4), Watches(rows=256), max_val=2)
    assert len({copied for _, copied in readings[:4]}) == 1


@simulated
def test_no_float64_is_made():
    class Manual(Wide):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            self.optimizers().step()
            return loss

    with sim.no_float64():
        assert finders.lr_find(on_device(), Manual(), num_training=6).tried


class Explodes(Wide):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_no_step_runs_on_weights_that_are_not_finite():
    finite = []

    class Checks(Explodes):
        def on_train_batch_start(self, *_):
            finite.append(all(bool(each.isfinite().all()) for each in self.parameters()))

    options = {"rule": "steepest", "early_stop_threshold": None, "min_lr": 1e-4, "max_lr": 1e12}
    finders.lr_find(on_device(), Checks(), num_training=40, **options)
    assert finite and all(finite)


def test_a_device_side_assert_names_a_rate_that_avoids_it():
    class Asserts(Explodes):
        def on_train_batch_end(self, *_):
            if self.trainer.optimizers[0].param_groups[0]["lr"] > 1e-3:
                raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(finders.SearchError, match=r"device-side assert while training at a rate of .* max_lr="):
        finders.lr_find(on_device(), Asserts(), num_training=20)
