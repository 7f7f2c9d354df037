"""Notes on what may still go wrong at a size that fits."""

import math
from typing import Any

from finders.batch_size.data_limits import DataLimits
from finders.batch_size.modes import Answer
from finders.batch_size.probe import MemoryProbe
from finders.batch_size.search import Prober
from finders.trial.memory import in_units
from finders.trial.session import Session

CLOSE_TO_FULL = 0.95  # of the memory that is there for a step


def memory_notes(session: Session, probe: MemoryProbe, prober: Prober, answer: Answer, mode: str) -> list[str]:
    # A size with a margin has not run itself: the next above it vouches for it.
    fitted = sorted((each for each in prober.trials if each.fits), key=lambda each: each.size)
    own = next((each for each in fitted if each.size >= answer.size), fitted[-1])
    peak, resident, budget = own.peak or 0, own.resident or 0, own.budget or 0
    left = budget - peak
    retries = max(session.ranks.gather(probe.retries.get((own.stage, own.size), 0)))
    kept = max(session.ranks.gather(probe.kept_outputs.get((own.stage, own.size), 0)))
    has_margin = mode == "binsearch"
    notes = []
    # Over a long run, an allocator's free memory breaks into pieces, and a size that only just fitted fails.
    if retries or (not has_margin and peak - resident > CLOSE_TO_FULL * (budget - resident)):
        sign = f"the allocator had to retry {retries} times" if retries else f"only {in_units(left)} is left"
        remedy = "a larger `margin`" if has_margin else "mode='binsearch', which keeps a margin"
        notes.append(f"This is close to the limit ({sign}), and fragmentation may end a long run. Consider {remedy}.")
    if kept > left:
        notes.append(
            f"Each batch leaves more on the device, which may come to {in_units(kept)} by the end of the epoch, and "
            f"only {in_units(left)} is left. Keep outputs on the CPU, or leave them room with `memory_limit`."
        )
    if answer.limited_by == "memory" and probe.has_frozen_weights:
        notes.append("Some weights are frozen. If they are to thaw, search again then, as `Finetuning` can.")
    return notes


def batch_norm_notes(before: Any, size: int, accumulation: int | None, found: DataLimits) -> list[str]:
    notes = []
    if accumulation is not None and accumulation > 1:
        notes = [f"BatchNorm will see {size} samples at a time, not the effective batch (ghost batch normalisation)."]
    elif before not in (None, size):
        notes = [f"BatchNorm will see {size} samples at a time instead of {before}."]
    if 1 in found.last_batches(size) or (math.inf in found.kept_whole and size != before):
        verb = "will" if 1 in found.last_batches(size) else "of this stream may"
        notes.append(f"An epoch {verb} end on a batch of one sample, which BatchNorm may refuse: use `drop_last=True`.")
    return notes
