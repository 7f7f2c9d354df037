"""CUDA's own allocator and kernels, at their limits."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import facades
import finders
from tests.device.backend import ROOM, Wide, cuda, in_use, on_device, room, weights_after
from tests.device.setups import Attention, Images, Recurrent

pytestmark = cuda
ROWS = 40_000


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (Images, {}),
        (Images, {"benchmark": True}),
        (Images, {"precision": "16-mixed"}),
        (Attention, {"precision": "bf16-mixed"}),
        (Recurrent, {}),
    ],
    ids=["convolutions", "cudnn.benchmark", "16-mixed", "attention", "recurrent"],
)
def test_the_answer_runs_and_half_as_much_again_does_not(make, flags):
    trainer, model = on_device(max_steps=12, **flags), make(rows=ROWS)
    with room(2 * ROOM):
        size = facades.Tuner(trainer).scale_batch_size(model, mode="binsearch", max_val=ROWS)
        trainer.fit(model)
    del trainer, model
    with room(2 * ROOM), pytest.raises(RuntimeError, match="out of memory"):
        on_device(max_steps=12, **flags).fit(make(batch_size=size * 3 // 2, rows=ROWS))


def test_the_limit_of_a_kernel_ends_the_search():
    class Attends(Wide):
        def layers(self):
            return nn.Linear(64, 64)

        def training_step(self, batch, batch_idx):
            heads = self.net(batch[0]).view(-1, 1, 4, 16)
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).mean()

    trainer, model = on_device(max_steps=3), Attends(rows=2**18)
    assert facades.Tuner(trainer).scale_batch_size(model, init_val=2**14, max_val=2**17) == 2**15
    trainer.fit(model)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_batch_that_does_not_fit_runs_in_pieces(precision):
    def weights(*callbacks):
        model = Wide(batch_size=8192, rows=8192, dropout=0)
        model.on_train_batch_start = lambda *_: setattr(model, "average", None)
        return weights_after(on_device(*callbacks, precision=precision), model)

    whole, recovery = weights(), facades.OutOfMemoryRecovery()
    with room(ROOM // 2):
        in_pieces = weights(recovery)
    assert recovery.piece_size < 8192
    assert (in_pieces - whole).abs().mean() < 1e-6


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_run_is_taken_back_after_a_divergence(precision):
    class Ruins(pl.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            if batch_idx == 30:
                model.net[0].weight.data.fill_(float("nan"))

    recovery = facades.DivergenceRecovery(every_n_steps=5)
    weights = weights_after(on_device(recovery, Ruins(), precision=precision, max_epochs=1), Images(rows=400))
    assert len(recovery.events) == 1 and weights.isfinite().all()


def test_divergence_recovery_reads_the_right_loss_while_the_backward_pass_runs():
    class Slow(Images):
        def training_step(self, batch, batch_idx):
            torch.cuda._sleep(20_000_000)  # cycles
            losses.append((loss := super().training_step(batch, batch_idx)).detach())
            return loss

        def on_after_backward(self):
            torch.cuda._sleep(100_000_000)

        def on_before_optimizer_step(self, optimizer):
            is_busy.append(not torch.cuda.current_stream().query())

    losses, is_busy, recovery = [], [], facades.DivergenceRecovery(every_n_steps=100)
    on_device(recovery, max_epochs=1).fit(Slow(rows=320))
    assert list(recovery._course.history.recent) == torch.stack(losses).tolist()
    assert sum(is_busy) > 10


def test_a_search_leaves_the_allocator_and_the_log_as_they_were(caplog):
    with room(), caplog.at_level("INFO", "pytorch_lightning"):
        before, held = (in_use(), torch.cuda.get_per_process_memory_fraction()), torch.cuda.memory_reserved()
        finders.scale_batch_size(on_device(), Images(rows=ROWS))
        finders.lr_find(on_device(), Images(), num_training=4)
        assert (in_use(), torch.cuda.get_per_process_memory_fraction()) == pytest.approx(before)
    assert torch.cuda.memory_reserved() <= held + 2**21 and "LOCAL_RANK" not in caplog.text  # one of its least blocks


def test_a_failed_search_gives_the_memory_back():
    class Greedy(Images):
        def forward(self, images):
            return super().forward(images) + torch.ones(ROOM, device=self.device).sum()

    before = in_use()
    with room(), pytest.raises(finders.SearchError):
        finders.scale_batch_size(on_device(), Greedy())
    assert in_use() <= before + 1024
