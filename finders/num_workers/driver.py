"""One search for the number of workers on one rank: look at the loaders, set the limits, and time the counts."""

import math
import warnings

import torch
from torch.utils.data import DataLoader

from finders.num_workers.limits import Cpus, cpu_limit, cpus_for_each, memory_limit, shared_memory_limit
from finders.num_workers.options import WorkerOptions, current_count, workers_attribute
from finders.num_workers.reason import result_of
from finders.num_workers.result import NumWorkersResult
from finders.num_workers.runner import WorkerRunner
from finders.num_workers.search import CountSearch, Limit, WorkerTrial
from finders.num_workers.streams import Streams
from finders.trial import host
from finders.trial.driver import Driven
from finders.trial.memory import meter_for
from finders.trial.session import Session
from finders.trial.stopping import OutOfTime
from finders.trial.workers import is_stream
from snapshot import UsageError
from snapshot.live.request import Request

_TRIALS_TO_COME = 3  # for the estimate of the time left


class CountDriver(Driven[NumWorkersResult]):
    finder, title = "find_num_workers", "Finding the number of workers"
    like_a_fit = False

    def __init__(self, request: Request, options: WorkerOptions, host_limit: int | float | None) -> None:
        self._options, self._host_limit = options, host_limit
        self._attribute = workers_attribute(request, options)
        self._current = current_count(request, self._attribute)
        self._search = CountSearch(self._time, self._limit_below)
        self._loaders, self._ahead = 1, 2  # that follow the attribute, and the batches that a worker loads in advance

    def run(self, session: Session) -> NumWorkersResult:
        warnings.filterwarnings("ignore", "This DataLoader will create")  # the session restores the filters
        meter = meter_for(torch.device("cpu"), self._host_limit, session.trainer.num_devices)
        self._session, ranks = session, session.ranks
        self._runner = WorkerRunner(session, self._attribute, meter)
        self._streams = Streams(self._runner, session, self._current)
        if any(ranks.gather(self._look_at_loaders())):
            reason = (
                "It is the current number: the loader holds an iterator that cannot be rewound, so it cannot be timed, "
                "and workers may each repeat its samples from a copy."
            )
            return NumWorkersResult(self._current, reason, tried=False, limited_by="may_repeat")
        self._cpus = cpus_for_each(ranks.gather(Cpus()))
        try:
            self._search.run()
            if self._search.answer is None:
                ranks.fail_together(self._runner.first_error)
            repeats = self._streams.limit_below(2, 1) if min(self._hard_limits()).most > 1 else None
        except OutOfTime:
            return self._result(True, None)
        return self._result(False, repeats if repeats and repeats.kind == "repeats" else None)

    def _result(self, cut_short: bool, repeats: Limit | None) -> NumWorkersResult:
        has_end = all(self._session.ranks.gather(self._runner.epoch_batches < math.inf))
        return result_of(self._search, self._current, cut_short, has_end, repeats)

    def best_so_far(self) -> str | None:
        return f"num_workers={answer.workers}." if (answer := self._search.answer) else None

    def _look_at_loaders(self) -> bool:
        """Find the loaders that follow the attribute, and return whether one of them can be read only once."""
        session = self._session
        for _ in session.ways_to_build_loaders():
            following = [(stage, *each) for stage in ("train", "val") for each in self._following(stage)]
            training = [loader for stage, _, loader in following if stage == "train"]
            if all(session.ranks.gather(bool(training))):
                self._loaders, self._ahead = len(training), max(each.prefetch_factor or 1 for each in training)
                self._streams.places = [(stage, number) for stage, number, each in following if is_stream(each)]
                return any(session.is_one_shot(loader) for _, _, loader in following)
        with self._runner.loaders_at(1, "train") as loaders:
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
        with self._runner.loaders_at(1, stage) as loaders:
            few = list(map(_workers_of, loaders))
        with self._runner.loaders_at(2 * self._session.trainer.world_size, stage) as loaders:  # ranks may divide it
            pairs = enumerate(zip(loaders, few, strict=False))
            return [(number, each) for number, (each, own) in pairs if _workers_of(each) > own]

    def _time(self, count: int) -> WorkerTrial:
        self._session.progress.begin("timing", _TRIALS_TO_COME)
        self._session.progress.advance(f"{count} workers", 0)
        trial = self._runner.run(count)
        self._session.progress.advance(f"{count} workers")
        return trial

    def _limit_below(self, count: int) -> Limit | None:
        limits = self._hard_limits()
        if self._options.max_workers is None:
            limits.append(cpu_limit(self._cpus, self._session.trainer.world_size, self._loaders))
        if min(limits).most < count:
            return min(limits)
        return self._streams.limit_below(count, max(1, self._search.trials[-1].workers))

    def _hard_limits(self) -> list[Limit]:
        """Return each rank's tightest limit from memory, the data and `max_workers`. All ranks get the same list."""
        runner, most, batches = self._runner, self._options.max_workers, self._runner.epoch_batches
        measured = [each.memory / each.workers for each in self._search.trials if each.workers]
        free = host.free_shared_memory() / self._session.trainer.num_devices
        own = [
            memory_limit(runner.room, max(measured, default=0) + self._ahead * runner.batch_bytes),
            shared_memory_limit(free, runner.batch_bytes, self._ahead),
        ]
        if most is not None:
            own.append(Limit(most, "max_workers", "that is `max_workers`"))
        if batches != math.inf:
            own.append(Limit(int(batches), "data", "an epoch has only so many batches"))
        return self._session.ranks.gather(min(own))


def _workers_of(loader: object) -> int:
    return loader.num_workers if isinstance(loader, DataLoader) else 0
