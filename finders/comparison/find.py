"""`compare` and `trial_runs`, the entry points for trying any settings."""

import functools
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from finders.common.curves import label_of
from finders.common.finder import Aims, Call
from finders.common.options import Options, TimeLimit
from finders.comparison.driver import CompareDriver
from finders.comparison.options import Candidates, CompareOptions, checked_settings
from finders.comparison.result import Comparison
from finders.comparison.runner import SettingsRunner, checked_share
from finders.trial.driver import drive, start_ranks
from finders.trial.player import RunTrial
from finders.trial.progress import progress_bar
from finders.trial.session import Session
from finders.trial.stopping import Deadline
from snapshot import UsageError
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Url, generators_kept, spawns
from snapshot.live.attribute import Attribute
from snapshot.live.in_trial import WHY_UNTRIED, is_trial_or_replay
from snapshot.live.request import Request, check_moment, request_for


class Run(Protocol):
    def __call__(self, settings: Mapping[str, Any], share: float = 1.0) -> RunTrial: ...


def compare(
    trainer: AnyTrainer,
    model: AnyModule,
    candidates: Candidates,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    budget: float | None = None,
    time_limit: TimeLimit = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> Comparison:
    """Race some settings against the current ones, and drop the losers early. It applies nothing, and leaves no trace.

    >>> import pytorch_lightning as pl, torch
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> class Model(BoringModel):
    ...     lr = 1e-5
    ...     def configure_optimizers(self):
    ...         return torch.optim.SGD(self.parameters(), lr=self.lr)
    >>> trainer = pl.Trainer(max_epochs=2, logger=False, enable_progress_bar=False)
    >>> compare(trainer, Model(), {"lr": [1e-6, 1e-2]}).suggestion()
    {'lr': 0.01}

    Args:
        trainer: Before a run, or inside one, where the trials are the rest of that run.
        model: The LightningModule.
        candidates: A grid, with a list of values for each attribute, or a list of dicts. An attribute may be a path,
            such as "encoder.dropout.p". The current values always take part.
        train_dataloaders: As for `fit`.
        val_dataloaders: As for `fit`.
        datamodule: As for `fit`.
        monitor: The logged value that judges. By default that of a ModelCheckpoint or an EarlyStopping, or else the
            training loss.
        maximize: Whether more of the monitor is better. By default, as that callback has it.
        budget: The most that the comparison may cost, in runs. By default 2, and 10,000 steps for a long run.
        time_limit: End with the best so far after this many seconds, or a time as `max_time` takes it.
        ckpt_path: Compare from this checkpoint on.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if it does not fit.

    Raises:
        UsageError: For a bad argument, an attribute that does not exist, or one that changes nothing.
        SearchError: If every trial diverges.
    """
    options = CompareOptions(**CompareOptions.among(locals()))
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule)
    return find_settings(request, options, Call())


def find_settings(request: Request, options: CompareOptions, call: Call) -> Comparison:
    attributes = [Attribute(name, request.model, request.datamodule) for name in options.names]
    if is_trial_or_replay(request.trainer):
        current = {each.name: each.value() for each in attributes if each.exists}
        return Comparison(current, {}, f"They are the current values: {WHY_UNTRIED}", tried=False)
    check_moment(request, "compare")
    if call.applies:
        for attribute in attributes:
            attribute.check_writable()
    return drive(request, options, functools.partial(CompareDriver, options, options.aims(call.aims), call.applies))


@contextmanager
def trial_runs(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> Iterator[Run]:
    """A context that gives `run(settings, share=1.0)`, which tries settings from where the run stands.

    Before a fit, a whole trial scores exactly what a fit with those values would. Afterwards there is no trace. The
    arguments are those of `compare`.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = pl.Trainer(max_epochs=2, logger=False, enable_progress_bar=False)
    >>> with trial_runs(trainer, BoringModel()) as run:
    ...     run({}).steps, run({}, share=0.25).steps
    (128, 32)
    """
    aims, options = Aims(None, monitor, maximize), Options(ckpt_path=ckpt_path, snapshot_url=snapshot_url)
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule)
    if is_trial_or_replay(trainer):
        yield lambda settings, share=1.0: RunTrial(dict(settings), math.nan, (), 0, share)
        return
    check_moment(request, "trial_runs")
    if spawns(trainer):
        raise UsageError(
            "`trial_runs` cannot run your block in ranks that are spawned. Use strategy='ddp', call it from a hook, "
            "or use `compare`."
        )
    start_ranks(trainer)
    with Session(request, "trial_runs", options, Deadline(), like_a_fit=True) as session:
        run = _Run(session, aims)
        try:
            yield run
        finally:
            run.thread = None


class _Run:
    def __init__(self, session: Session, aims: Aims) -> None:
        self._session, self._runner = session, SettingsRunner(session, aims)
        self.thread: threading.Thread | None = threading.current_thread()
        session.rewind()

    def __call__(self, settings: Mapping[str, Any], share: float = 1.0) -> RunTrial:
        if self.thread is not threading.current_thread():
            raise UsageError("`run` works only inside its `with` block, and in that thread. For more, start processes.")
        session = self._session
        settings, share = checked_settings(settings, "settings"), checked_share(share)
        title = f"Trying {label_of(settings) or 'your values'}"
        # A block that draws its settings at random must not get the same draws again after each trial.
        with generators_kept(), progress_bar(session.trainer, title, Deadline()) as session.progress:
            try:
                self._runner.check([settings])
                session.progress.begin("trial", share * self._runner.samples)
                trial = self._runner.run(settings, share)
            finally:
                session.rewind()
        self._runner.effects.check()
        return trial
