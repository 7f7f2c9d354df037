"""`find_num_workers`: its arguments, its policy and its result."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs
import torch
from torch.utils.data import DataLoader

from finders.num_workers.probe import TimingProbe
from finders.num_workers.search import (
    NO_WAIT,
    CountSearch,
    Cpus,
    Limit,
    WorkerTrial,
    cpu_limit,
    cpus_for_each,
    epoch_of,
    memory_limit,
    shared_memory_limit,
)
from finders.num_workers.streams import Streams
from finders.results import Report, Table, draw_choice, draw_points
from finders.search import INTERRUPTIONS, Aims, Call, Options, TimeLimit, checked, search
from finders.trial import memory
from finders.trial.loaders import is_stream
from finders.trial.memory import in_units, meter_for
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Url, plain_loaders_in, whole
from snapshot.live.apply import Values, WorkerCount
from snapshot.live.attribute import Attribute
from snapshot.live.run_state import Request, request_for
from snapshot.live.side_effects import WHY_UNTRIED, is_trial_or_replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_WORTH_SAYING = 0.1  # of an epoch or a step


@attrs.frozen(repr=False)
class NumWorkersResult(Report):
    """A number of workers for each rank's training loader, and the evidence for it.

    Attributes:
        reason: Why this number, in a few sentences.
        tried: False if this number was not run.
        trials: The numbers that were timed, from the lowest.
        waiting: The share of a step that is spent waiting for data, at this number.
        limited_by: What ruled out more, if the step still waits: "cpus", "max_workers", "memory", "shared_memory",
            "repeats", "may_repeat", "data", "failure" or "time".
        persistent_workers: Whether turning that argument of the DataLoader on would pay.
        cut_short: Whether `time_limit` ended the search.
        previous: The number that the run had.
    """

    _setting = "num_workers"

    _count: int
    reason: str
    tried: bool = True
    trials: tuple[WorkerTrial, ...] = ()
    waiting: float | None = None
    limited_by: str | None = None
    persistent_workers: bool = False
    cut_short: bool = False
    previous: int | None = None

    def suggestion(self) -> int:
        """The number of workers."""
        return self._count

    def _summary(self) -> str:
        return f"num_workers={self._count}{self._mark}. {self.reason}"

    def _table(self) -> Table:
        rows = [("workers", "an epoch", "a batch", "waiting", "starting", "memory")]
        for each in self.trials:
            times = map(_in_time, (each.epoch_seconds, each.batch_seconds))
            start, taken = _in_time(each.start_seconds), in_units(each.memory) if each.memory else "-"
            cells = ("failed", "-", "-", "-", "-") if each.failure else (*times, f"{each.waiting:.0%}", start, taken)
            rows.append((str(each.workers), *cells))  # type: ignore[arg-type]
        return rows

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        timed = [each for each in self.trials if not each.failure]
        failed = [each.workers for each in self.trials if each.failure]
        draw_points(ax, {each.workers: epoch_of(each) for each in timed}, "in all", failed, "failed")
        starts = [each.start_seconds or 0.0 for each in timed]
        ax.plot([each.workers for each in timed], starts, ".:", color="gray", label="starting the workers")
        draw_choice(ax, None, self._count if suggest else None)
        ax.set(xlabel="Workers", xticks=[each.workers for each in self.trials], ylabel="Seconds an epoch")
        ax.set_title(f"Suggestion: {self._count}" if suggest else "", fontsize="medium")


def _in_time(seconds: float | None) -> str:
    if not seconds:
        return "-"
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:.0f} min"


@attrs.frozen(kw_only=True)
class WorkerOptions(Options):
    """The arguments of a search, checked."""

    name, title, result_class = "num_workers", "number of workers", NumWorkersResult

    attr_name: str = "num_workers"
    max_workers: int | None = checked(whole, "max_workers", None, 0)

    def attributes(self, request: Request) -> dict[str, str]:
        return {"num_workers": self.attr_name}

    def values(self, result: NumWorkersResult) -> Values:
        return {} if result.suggestion() == result.previous else {WorkerCount(self.attr_name): result.suggestion()}

    def find(self, request: Request, call: Call) -> NumWorkersResult:
        attribute = Attribute(self.attr_name, request.model, request.datamodule)
        if request.has_ready_made_loaders:
            current = max((loader.num_workers for loader in plain_loaders_in(request.sources["train"])), default=0)
        elif attribute.exists:
            current = max(0, int(attribute.read() or 0))
        else:
            raise attribute.missing("attr_name")
        if is_trial_or_replay(request.trainer):
            return NumWorkersResult(current, f"It is the current number: {WHY_UNTRIED}", False)
        # On the CPU, the workers count towards the budget that the batch size was found for.
        limit = call.memory_limit if request.trainer.strategy.root_device.type == "cpu" else None
        result = search(request, functools.partial(_Counting, self, current, limit), self, Aims())
        is_a_number = request.has_ready_made_loaders or attribute.read() == current
        return attrs.evolve(result, previous=current if is_a_number else None)


WORKER_DEFAULTS = WorkerOptions()


def find_num_workers(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    attr_name: str = WORKER_DEFAULTS.attr_name,
    max_workers: int | None = None,
    time_limit: TimeLimit = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> NumWorkersResult:
    """Find the fewest loader workers that keep the training step fed. It applies nothing, and leaves no trace.

    It keeps within each rank's CPUs (affinity, container quota), free memory and shared memory. A number at which the
    loader cannot start, runs out of memory or stalls for five minutes is ruled out. Where it cannot tell whether
    workers repeat a stream's samples, it says so, and goes no higher than 1 or the current number. It can miss repeats
    in a stream that augments its samples and also shuffles before it splits.

    >>> import pytorch_lightning as pl, torch
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> loader = torch.utils.data.DataLoader(torch.zeros(8, 32), batch_size=4)
    >>> find_num_workers(pl.Trainer(logger=False, enable_progress_bar=False), BoringModel(), loader).suggestion()
    0

    Args:
        trainer: Before a run, between runs, or inside one, where the search uses that run's data.
        model: The LightningModule.
        train_dataloaders: As for `fit`. Loaders that are passed in need no attribute, and are left as they are.
        datamodule: As for `fit`.
        attr_name: The attribute that the loader's `num_workers` is built from, perhaps a dotted path.
        max_workers: The most to try. By default, the CPUs that each rank may use. A loader that waits on a disk or a
            network can gain from more.
        time_limit: End with the best number so far after this many seconds, or a time as `max_time` takes it. A search
            can take minutes where workers are spawned, as on macOS and Windows.
        ckpt_path: Search from this checkpoint.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if it does not fit.

    Raises:
        UsageError: For a bad argument, a loader that does not follow the attribute, or a moment that is not safe.
    """
    options = WorkerOptions(**WorkerOptions.among(locals()))
    return options.find(request_for(trainer, model, train_dataloaders, None, None, datamodule), Call())


class _Counting:
    """Looks at the loaders, sets the limits, and times the counts."""

    def __init__(self, options: WorkerOptions, current: int, host_limit: int | float | None, session: Session) -> None:
        warnings.filterwarnings("ignore", "This DataLoader will create")  # the session restores the filters
        meter = meter_for(torch.device("cpu"), host_limit, session.trainer.num_devices)
        self._options, self._current, self._session = options, current, session
        self._probe = TimingProbe(session, options.attr_name, meter)
        self._streams = Streams(self._probe, session, current)
        self._search = CountSearch(self._probe.run, self._limit_below)
        self._loaders, self._ahead = 1, 2  # that follow the attribute, and the batches that a worker loads in advance

    def __iter__(self) -> Iterator[NumWorkersResult]:
        ranks = self._session.ranks
        if any(ranks.gather(self._look_at_loaders())):
            reason = (
                "It is the current number: the loader holds an iterator that cannot be rewound, so it cannot be timed, "
                "and workers may each repeat its samples from a copy."
            )
            yield NumWorkersResult(self._current, reason, tried=False, limited_by="may_repeat")
            return
        self._cpus = cpus_for_each(ranks.gather(Cpus()))
        yield result_of(self._search, self._current, True, False, None)
        try:
            self._search.run()
            if self._search.answer is None:
                ranks.fail_together(self._probe.first_error)
            repeats = self._streams.limit_below(2, 1) if min(self._hard_limits()).most > 1 else None
        except INTERRUPTIONS:
            yield result_of(self._search, self._current, True, self._probe.epoch_batches < math.inf, None)
            raise
        has_end = all(ranks.gather(self._probe.epoch_batches < math.inf))
        is_sure = repeats is not None and repeats.kind == "repeats"
        yield result_of(self._search, self._current, False, has_end, repeats if is_sure else None)

    def _look_at_loaders(self) -> bool:
        """Find the loaders that follow the attribute, and return whether one of them can be read only once."""
        session = self._session
        for _ in session.ways_to_set_up():
            following = [(stage, *each) for stage in ("train", "val") for each in self._following(stage)]
            training = [loader for stage, _, loader in following if stage == "train"]
            if all(session.ranks.gather(bool(training))):
                self._loaders, self._ahead = len(training), max(each.prefetch_factor or 1 for each in training)
                self._streams.places = [(stage, number) for stage, number, each in following if is_stream(each)]
                return any(session.is_one_shot(loader) for _, _, loader in following)
        with self._probe.loaders_at(1, "train") as loaders:
            if loaders and not any(isinstance(each, DataLoader) for each in loaders):
                raise UsageError(
                    f"The train loader, a {type(loaders[0]).__name__}, is no DataLoader, so it shows no workers. "
                    "Search with the DataLoader itself, and wrap it afterwards."
                )
        name = self._options.attr_name
        raise UsageError(
            f"The train loader has the same workers whatever `{name}` is. Have `train_dataloader` return a DataLoader "
            f"with num_workers=self.{name}, or name the attribute that it is built from with `attr_name=`."
        )

    def _following(self, stage: str) -> list[tuple[int, DataLoader]]:
        with self._probe.loaders_at(1, stage) as loaders:
            few = list(map(_workers_of, loaders))
        with self._probe.loaders_at(2 * self._session.trainer.world_size, stage) as loaders:  # ranks may divide it
            pairs = enumerate(zip(loaders, few, strict=False))
            return [(number, each) for number, (each, own) in pairs if _workers_of(each) > own]

    def _limit_below(self, count: int) -> Limit | None:
        limits = self._hard_limits()
        if self._options.max_workers is None:
            limits.append(cpu_limit(self._cpus, self._session.trainer.world_size, self._loaders))
        if min(limits).most < count:
            return min(limits)
        return self._streams.limit_below(count, max(1, self._search.trials[-1].workers))

    def _hard_limits(self) -> list[Limit]:
        """Return each rank's tightest limit from memory, the data and `max_workers`. All ranks get the same list."""
        probe, most, batches = self._probe, self._options.max_workers, self._probe.epoch_batches
        measured = [each.memory / each.workers for each in self._search.trials if each.workers]
        free = memory.free_shared_memory() / self._session.trainer.num_devices
        own = [
            memory_limit(probe.room, max(measured, default=0) + self._ahead * probe.batch_bytes),
            shared_memory_limit(free, probe.batch_bytes, self._ahead),
        ]
        if most is not None:
            own.append(Limit(most, "max_workers", "that is `max_workers`"))
        if batches != math.inf:
            own.append(Limit(int(batches), "data", "an epoch has only so many batches"))
        return self._session.ranks.gather(min(own))


def _workers_of(loader: object) -> int:
    return loader.num_workers if isinstance(loader, DataLoader) else 0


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
    advice, kind = _persistence(answer, trials), limit.kind if limit else None
    reason, limited_by = " ".join([*sentences, advice]).strip(), "time" if cut_short else kind
    return NumWorkersResult(answer.workers, reason, True, trials, answer.waiting, limited_by, bool(advice), cut_short)


def _waiting(answer: WorkerTrial, without: WorkerTrial) -> str:
    waits, epoch = f"{answer.waiting:.0%} of a step is spent waiting for data", _in_time(epoch_of(answer))
    if answer is without or without.failure:
        return f"{waits}, and an epoch takes about {epoch}."
    return (
        f"{waits}, against {without.waiting:.0%} without workers, and an epoch takes about {epoch} instead of "
        f"{_in_time(epoch_of(without))}."
    )


def _cost_of_starting(answer: WorkerTrial, larger: WorkerTrial) -> str:
    if (larger.start_seconds or 0.0) - (answer.start_seconds or 0.0) < _WORTH_SAYING * epoch_of(answer):
        return ""
    return f": starting {larger.workers} takes {_in_time(larger.start_seconds)} of each"


def _persistence(answer: WorkerTrial, trials: tuple[WorkerTrial, ...]) -> str:
    def kept(trial: WorkerTrial) -> float:
        return epoch_of(trial) - (trial.restart_seconds or 0.0)

    best = min((each for each in trials if each.restart_seconds), key=kept, default=answer)
    best = answer if answer.restart_seconds and kept(answer) < kept(best) + NO_WAIT * epoch_of(answer) else best
    if (saving := 1 - kept(best) / epoch_of(answer)) < _WORTH_SAYING:
        return ""
    count = "" if best is answer else f" with num_workers={best.workers}"
    return f"persistent_workers=True{count} would make an epoch about {saving:.0%} shorter."
