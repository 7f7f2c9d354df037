"""What a result says in words: the reason for its size, and notes on what may still go wrong."""

import math
from collections.abc import Callable
from typing import Any

from finders.batch_size.data_limits import DataLimits
from finders.batch_size.efficient import EfficientSearch
from finders.batch_size.modes import Answer
from finders.batch_size.runner import SizeRunner
from finders.batch_size.search import Prober
from finders.common.curves import in_trials_of, percent
from finders.trial.judge import Judge
from finders.trial.memory import in_units
from finders.trial.session import Session

CLOSE_TO_FULL = 0.95  # of the memory that is there for a step


def size_reason(search: EfficientSearch, judge: Judge, steps: Callable[[int], int], is_own: bool) -> str:
    chosen, before, bound = search.chosen, search.best_rate, search.size_bound
    if search.is_outdone:
        return "It stays with your rate."
    if chosen is before and not search.can_compare_sizes:
        return f"It stays, as the {judge.name} moved too little in the trials to compare sizes by."
    sentences = ["It is your own." if is_own else "It is the first that was tried."]
    if chosen is not before:
        how = "better than" if chosen.loss < before.loss else "about as well as"
        new, old = steps(chosen.size), steps(before.size)
        in_steps = f"in {new:,} steps instead of {old:,}" if new != old else "but makes each of the run's steps longer"
        scores = f"{judge.versus(chosen.loss, before.loss)}, from {judge.shown(search.start)} untrained"
        sentences = [f"It trains {how} {before.size}, {in_steps}: {scores}."]
    if bound is not None and bound.size > before.size:
        how = "trains worse" if steps(bound.size) < steps(chosen.size) else "takes longer, and is not clearly better"
        sentences.append(f"{bound.size} {how}: {judge.versus(bound.loss, chosen.loss)}.")
    if search.limit == "budget" and search.share < 1:
        sentences.append("To judge larger sizes takes longer trials, as `tune(budget=)` gives.")
    return " ".join(sentences)


def rate_reason(search: EfficientSearch, judge: Judge, reached: float, is_own: bool) -> str:
    own, best, chosen, longer = search.own, search.best_rate, search.chosen, search.longer
    if search.is_outdone:
        scores = judge.versus(reached, min(each.loss for each in search.outcomes))
        return f"Yours are as good as any tried. {best.rate:.3g} learns sooner, but your run gets further: {scores}."
    if (search.size, search.rate) == (own.size, own.rate):
        return _why_it_stays(search, judge, "Yours are" if is_own else "It is")
    yours = "yours" if is_own else f"{own.rate:.3g} at size {own.size}"
    sentences = [f"{in_trials_of(search.share).capitalize()}: {judge.versus(chosen.loss, own.loss)} with {yours}."]
    sentences.append(f"That was at size {chosen.size} and rate {chosen.rate:.3g}.")
    if best is not own and search.rate_bound is not None:
        too_high = search.rate_bound
        sentences.append(f"At size {best.size}, {too_high.rate:.3g} was too high ({judge.shown(too_high.loss)}).")
    if longer is not None:
        sentences.append(f"Trials of {percent(longer.share)} favour {longer.rate:.3g} ({judge.shown(longer.loss)}).")
    elif search.rate != chosen.rate:
        sentences.append("A whole run needs a lower rate than a trial.")
    return " ".join(sentences)


def _why_it_stays(search: EfficientSearch, judge: Judge, subject: str) -> str:
    own = search.longer or search.own
    rivals = [each for each in search.outcomes if each.share == own.share and each.size == own.size and each is not own]
    if not rivals:
        return "It stays, as no other rate was tried."
    if not search.has_progress:
        return f"It stays, as no rate improved on the {judge.name} before training, {in_trials_of(own.share)}."
    rival = min(rivals, key=lambda each: each.loss)
    scores = f"{judge.versus(own.loss, rival.loss)} at {rival.rate:.3g}"
    return f"{subject} as good as any tried: {scores}, {in_trials_of(own.share)}."


def memory_notes(session: Session, runner: SizeRunner, prober: Prober, answer: Answer, mode: str) -> list[str]:
    # A size with a margin has not run itself: the next above it vouches for it.
    own = min((each for each in prober.trials if each.fits and each.size >= answer.size), key=lambda each: each.size)
    peak, resident, budget = own.peak or 0, own.resident or 0, own.budget or 0
    left = budget - peak
    retries = max(session.ranks.gather(runner.retries.get((own.stage, own.size), 0)))
    kept = max(session.ranks.gather(runner.kept_outputs.get((own.stage, own.size), 0)))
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
    if answer.limited_by == "memory" and runner.has_frozen_weights:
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
