"""What a search shows, which is one progress bar of the Trainer's kind, and what it keeps its trials from reporting."""

import functools
import logging
import math
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from finders.trial.ranks import Deadline
from snapshot.interface import Local, Trainer, do_nothing, is_a, module_for, patch
from snapshot.live.run_state import place_average, tell

Draw = Callable[[float, str], None]  # the share that is done, and the status
_MARGIN = 0.05  # a search that outlasts its estimate is taken to need this share more
_SECONDS_A_LINE = 30.0  # where no bar can be drawn
_LIGHTNINGS_FINDERS = {"LearningRateFinder": "lr_find", "BatchSizeFinder": "scale_batch_size"}
# They stay in `trainer.callbacks`, where user code may look them up, but get no hooks.
_REPORTERS = (
    *("Checkpoint", "ProgressBar", "Timer", "ModelSummary", "SaveConfigCallback", "SpikeDetection"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "BasePredictionWriter"),
    *_LIGHTNINGS_FINDERS,
)
_OF_OTHER_TUNERS = re.compile("PyTorchLightningPruningCallback|(Tune|RayTrain)(Report(Checkpoint)?)?Callback")


@contextmanager
def telling_if_interrupted(trainer: Trainer, best_so_far: Callable[[], str | None]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        summary = best_so_far() if trainer.is_global_zero else None
        if summary:
            print(f"Interrupted, and not applied. The best so far: {summary}", flush=True)
        raise


class Progress:
    """How far a search has come. Work is counted in any one unit, and the time left follows from the time taken."""

    def __init__(self, draw: Draw, deadline: Deadline) -> None:
        self._draw, self._deadline, self._began = draw, deadline, time.monotonic()
        self._phase, self._done, self._total = "", 0.0, 0.0

    def begin(self, phase: str, work_left: float) -> None:
        """Start a phase. `work_left` is an estimate for the whole search, this phase included."""
        self._phase, self._total = phase, self._done + work_left

    @contextmanager
    def aside(self, phase: str, work_left: float) -> Iterator[None]:
        """A phase inside another, which needs at least this much more."""
        before, self._phase, self._total = self._phase, phase, max(self._total, self._done + work_left)
        yield
        self._phase = before

    def advance(self, value: str, work: float = 1.0) -> None:
        self._done += work
        share = self._done / max(self._total, self._done * (1 + _MARGIN), 1e-9)
        left = (time.monotonic() - self._began) * (1 / share - 1) if share else math.inf
        left = min(left, self._deadline.seconds_left)
        estimate = "" if left == math.inf else ", {}:{:02} left".format(*divmod(math.ceil(left), 60))
        self._draw(share, f"{self._phase}, {value}{estimate}")


@contextmanager
def progress_bar(trainer: Trainer, title: str, deadline: Deadline) -> Iterator[Progress]:
    bar = trainer.progress_bar_callback
    display: AbstractContextManager[Draw]
    if not trainer.is_global_zero or bar is None or not getattr(bar, "is_enabled", True):
        display = nullcontext(_lines(trainer, title))
    elif not (sys.stdout.isatty() or "ipykernel" in sys.modules):
        print(f"{title} ...", flush=True)  # a bar would fill a file with redrawn lines
        display = nullcontext(_lines(trainer, title))
    else:
        display = _rich(bar, title) if is_a(bar, "RichProgressBar") else _tqdm(title)
    with display as draw:
        yield Progress(draw, deadline)


def _lines(trainer: Trainer, title: str) -> Draw:
    said_at = time.monotonic()

    def draw(share: float, status: str) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= _SECONDS_A_LINE:
            said_at = time.monotonic()
            tell(trainer, f"{title}: {share:.0%}, {status}")

    return draw


@contextmanager
def _tqdm(title: str) -> Iterator[Draw]:
    from tqdm.auto import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(desc=title, total=1.0, bar_format=layout, leave=False, file=sys.stdout, dynamic_ncols=True) as bar:
        bar.miniters, bar.dynamic_miniters = -1, False  # the share may fall, when the estimate grows

        def draw(share: float, status: str) -> None:
            bar.set_postfix_str(status, refresh=not bar.postfix)
            bar.update(share - bar.n)

        yield draw


@contextmanager
def _rich(callback: Any, title: str) -> Iterator[Draw]:
    from rich import progress

    live = callback.progress  # a console shows one display at a time, so join the Trainer's while it is on
    is_joined = live is not None and live.live.is_started
    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    with nullcontext(live) if is_joined else progress.Progress(*columns, transient=True) as display:
        task, phases = display.add_task(title, total=100), set[str]()

        def draw(share: float, status: str) -> None:
            is_new = (phase := status.partition(",")[0]) not in phases  # a short one may end between two refreshes
            phases.add(phase)
            display.update(task, completed=int(100 * share), description=f"{title}: {status}", refresh=is_new)
            if is_joined:
                callback.refresh()

        try:
            yield draw
        finally:
            display.refresh()
            display.remove_task(task)


def is_reporter(callback: object) -> bool:
    is_of_a_tuner = any(_OF_OTHER_TUNERS.fullmatch(cls.__name__) for cls in type(callback).__mro__)
    return is_of_a_tuner or is_a(callback, *_REPORTERS)


def is_our_own(callback: object) -> bool:
    return type(callback).__module__.startswith("facades.")


def finders_of_callbacks(trainer: Trainer) -> set[str]:
    """The names of the finders whose answers the Trainer's callbacks apply in a fit. No trial has those searches."""
    found = set[str]()
    for callback in trainer.callbacks:
        of_lightning = [name for kind, name in _LIGHTNINGS_FINDERS.items() if is_a(callback, kind)]
        found.update(getattr(callback, "_applied_finders", of_lightning))
    return found


def silence_callbacks(trainer: Trainer, folder: str) -> None:
    """Mute the callbacks that report, apart from EarlyStopping, which ends a whole trial."""
    for callback in trainer.callbacks:
        if is_a(callback, "EarlyStopping"):
            callback.verbose = False
        elif is_reporter(callback):
            _silence(trainer, callback)
            if is_a(callback, "ModelCheckpoint") and callback.dirpath is None:  # `setup` would have chosen one
                callback.dirpath = folder


def silence_early_stopping(trainer: Trainer) -> None:
    for callback in trainer.callbacks:
        if is_a(callback, "EarlyStopping"):
            _silence(trainer, callback)


def hold_finetuning(trainer: Trainer) -> None:
    """Keep what trains as it is now. A later unfreeze has a search of its own, and may need a smaller batch."""
    for callback in trainer.callbacks:
        if is_a(callback, "BaseFinetuning") or is_our_own(callback):
            patch(callback, "on_train_epoch_start", do_nothing)


def hold_weight_averaging(trainer: Trainer) -> None:
    """Keep StochasticWeightAveraging from taking over the rate. Its memory still counts."""
    for callback in trainer.callbacks:
        if is_a(callback, "StochasticWeightAveraging"):
            patch(callback, "on_train_epoch_start", Local(functools.partial(place_average, callback)))


def _silence(trainer: Trainer, callback: object) -> None:
    hooks = [name for name in vars(module_for(trainer).Callback) if name.startswith("on_")]
    setup = () if is_a(callback, "ProgressBar") else ("setup",)  # a bar's settings need its Trainer
    for name in (*hooks, *setup, "load_state_dict"):
        patch(callback, name, do_nothing)


@contextmanager
def quiet_lightning(trainer: Trainer) -> Iterator[None]:
    """Hide Lightning's messages and warnings, which the real run gives once and each trial would repeat."""
    general = module_for(trainer, "utilities.rank_zero").rank_zero_module.log  # that of the Lightning imported last
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning)\.")
        for logger in (general, logging.getLogger(module_for(trainer, "accelerators.cuda").__name__)):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logging.WARNING, logger.getEffectiveLevel()))
        yield
