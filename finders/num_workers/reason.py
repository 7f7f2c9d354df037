"""Turn the timings of a search into its result, and the sentences that explain it."""

from finders.num_workers.result import NumWorkersResult, in_time
from finders.num_workers.search import NO_WAIT, CountSearch, Limit, WorkerTrial, epoch_of

_WORTH_SAYING = 0.1  # of an epoch or a step


def result_of(
    search: CountSearch, current: int, cut_short: bool, has_end: bool, repeats: Limit | None
) -> NumWorkersResult:
    """Make the result. It tells of `repeats` even if that did not decide, as the user may raise the number."""
    trials, answer = search.trials, search.answer
    if answer is None or (not search.has_climbed and current > trials[-1].workers):
        reason = "It is the current number: the time was up before the search had come to it."
        return NumWorkersResult(current, reason, False, trials, limited_by="time", cut_short=True)
    more = [each for each in trials if each.workers > answer.workers and not each.failure]
    start = _cost_of_starting(answer, more[0]) if more else ""
    # One worker that gains nothing does not show that more would not.
    is_inconclusive = not more or (more[-1].workers == 1 and not start)
    limit = search.limit if is_inconclusive else None
    noticeable_wait = _WORTH_SAYING if answer.workers else NO_WAIT
    sentences = [_waiting(answer, trials[0])]
    if not has_end:
        sentences.append(f"The search did not reach the data's end, so an epoch counts as {answer.batches:,} batches.")
    if limit is not None:
        sentences.append(f"There can be no more than {limit.most}: {limit.why}.")
    elif (answer.waiting or 0.0) > noticeable_wait and search.has_climbed:
        sentences.append(f"{'More' if answer.workers else 'Workers'} would not make an epoch clearly shorter{start}.")
    if repeats is not None and repeats != limit:
        sentences.append(f"Do not raise it above {repeats.most}: {repeats.why}.")
    if trials[0].failure:
        sentences.append(f"The loader does not work without workers ({trials[0].failure}).")
    advice = _persistence(answer, trials)
    if advice:
        sentences.append(advice)
    limited_by = limit.kind if limit else None
    if cut_short:
        limited_by = "time"
    return NumWorkersResult(
        answer.workers, " ".join(sentences), True, trials, answer.waiting, limited_by, bool(advice), cut_short
    )


def _waiting(answer: WorkerTrial, without: WorkerTrial) -> str:
    waits, epoch = f"{answer.waiting:.0%} of a step is spent waiting for data", in_time(epoch_of(answer))
    if answer is without or without.failure:
        return f"{waits}, and an epoch takes about {epoch}."
    return (
        f"{waits}, against {without.waiting:.0%} without workers, and an epoch takes about {epoch} instead of "
        f"{in_time(epoch_of(without))}."
    )


def _cost_of_starting(answer: WorkerTrial, larger: WorkerTrial) -> str:
    if (larger.start_seconds or 0.0) - (answer.start_seconds or 0.0) < _WORTH_SAYING * epoch_of(answer):
        return ""
    return f": starting {larger.workers} takes {in_time(larger.start_seconds or 0.0)} of each"


def _persistence(answer: WorkerTrial, trials: tuple[WorkerTrial, ...]) -> str:
    def kept(trial: WorkerTrial) -> float:
        return epoch_of(trial) - (trial.restart_seconds or 0.0)

    best = min((each for each in trials if each.restart_seconds), key=kept, default=answer)
    best = answer if answer.restart_seconds and kept(answer) < kept(best) + NO_WAIT * epoch_of(answer) else best
    if (saving := 1 - kept(best) / epoch_of(answer)) < _WORTH_SAYING:
        return ""
    count = "" if best is answer else f" with num_workers={best.workers}"
    return f"persistent_workers=True{count} would make an epoch about {saving:.0%} shorter."
