"""The state of torch and of the generators under which trials run, whatever the caller's is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from snapshot.interface import TorchGenerator, Trainer, global_generators, host_generators, is_a


@contextmanager
def as_in_training(trainer: Trainer) -> Iterator[None]:
    """Leave the inference mode and the autocast of an evaluation hook."""
    device = trainer.strategy.root_device.type
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if torch.amp.is_autocast_available(device):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(_outside_autocast_blocks())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # divergence is expected here
        yield


@contextmanager
def _outside_autocast_blocks() -> Iterator[None]:
    """Step out of any autocast block. It keeps its casts of the weights, so trials would see no update."""
    depth = torch.autocast_increment_nesting() - 1
    for _ in range(depth + 1):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        for _ in range(depth):
            torch.autocast_increment_nesting()


@contextmanager
def compiler_left_alone() -> Iterator[Callable[[], None]]:
    """Keep trials from changing what `torch.compile` makes for the real run, by the shapes that it has seen.

    If nothing has been compiled yet, trials compile as the run will, and that is forgotten afterwards. Otherwise they
    use what is there, and run the rest eagerly. So they do once the sizes on trial have used up Dynamo's limit on
    recompiling, which under `fullgraph` is an error: call what the block is given before each trial.
    """
    from torch._dynamo import config, convert_frame  # slow to import, but every optimizer does

    limit = config.cache_size_limit
    with ExitStack() as stack:

        def stop_compiling() -> None:
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))

        def stop_at_the_limit() -> None:
            if max(convert_frame.FRAME_COMPILE_COUNTER.values(), default=0) >= limit:
                stop_compiling()

        if convert_frame.input_codes.seen:
            stop_compiling()
        else:
            stack.callback(lambda: torch.compiler.reset() if convert_frame.input_codes.seen else None)
            stack.enter_context(config.patch(cache_size_limit=2 * limit))  # room for the trial that passes it
        yield stop_at_the_limit


def seed_generators(trainer: Trainer, offset: int) -> None:
    """Seed every generator from the step, so that an answer does not depend on what was drawn before the search."""
    seed = ((trainer.global_step + offset) * trainer.world_size + trainer.global_rank) % 2**32
    if is_a(trainer.strategy, "ModelParallelStrategy"):  # ranks that split a tensor must draw alike
        seed = (trainer.global_step + offset) % 2**32
    _seed(global_generators(trainer), seed)


def seed_host(seed: int) -> None:
    """Seed the generators of Python, NumPy and the CPU. A loader's worker must not touch the device."""
    _seed(host_generators(), seed % 2**32)


def _seed(generators: dict[str, Any], seed: int) -> None:
    for generator in generators.values():
        (generator.manual_seed if isinstance(generator, TorchGenerator) else generator.seed)(seed)
