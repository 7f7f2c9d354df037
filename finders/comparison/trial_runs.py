"""`trial_runs`: one trial at a time, for the user's own loop or for Optuna."""

import math
import numbers
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from finders.comparison.candidates import changes_in, checked_settings, current_values, refuse_a_finished_run
from finders.comparison.effects import distance, no_effect
from finders.options import Aims, Options
from finders.records import RunTrial, label_of
from finders.search import start_ranks
from finders.trial.progress import progress_bar
from finders.trial.session import Session
from finders.trial.stopping import Deadline
from snapshot import UsageError
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Url, generators_kept, spawns
from snapshot.live.in_trial import is_trial_or_replay
from snapshot.live.request import check_moment, request_for


class Run(Protocol):
    def __call__(self, settings: Mapping[str, Any], share: float = 1.0) -> RunTrial: ...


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
    with Session(request, "trial_runs", options, aims, Deadline(), math.inf) as session:
        run = _Run(session)
        try:
            yield run
        finally:
            run.thread = None


class _Run:
    def __init__(self, session: Session) -> None:
        self._session, self._current, self._trials = session, dict[str, Any](), list[RunTrial]()
        self._matter = set[str]()  # the settings that have been seen to
        self.thread: threading.Thread | None = threading.current_thread()
        refuse_a_finished_run(session)
        session.rewind()

    def __call__(self, settings: Mapping[str, Any], share: float = 1.0) -> RunTrial:
        if self.thread is not threading.current_thread():
            raise UsageError("`run` works only inside its `with` block, and in that thread. For more, start processes.")
        session, settings = self._session, checked_settings(settings, "settings")
        if not isinstance(share, numbers.Real) or isinstance(share, bool) or not 0 < float(share) <= 1:
            raise UsageError(f"share={share!r} cannot be used. Give a share of the run above 0 and up to 1.")
        title = f"Trying {label_of(settings) or 'your values'}"
        # A block that draws its settings at random must not get the same draws again after each trial.
        with generators_kept(), progress_bar(session.trainer, title, Deadline()) as session.progress:
            try:
                self._current = current_values(session, [settings], self._current)
                session.progress.begin("trial", float(share) * session.lengths.own.steps)
                trial = session.run(settings, float(share))
            finally:
                session.rewind()
        self._check_effect(trial)
        return trial

    def _check_effect(self, trial: RunTrial) -> None:
        """Refuse settings that are all that two trials differ in, if those went alike."""
        gaps = []
        for other in (each for each in self._trials if each.share == trial.share):
            names = set(changes_in(self._current | trial.settings, self._current | other.settings))
            gaps.append((names, distance(trial, other)))
        self._matter.update(*(names for names, gap in gaps if gap and len(names) == 1))
        for names, gap in gaps:
            if names and not gap and names.isdisjoint(self._matter):
                raise no_effect(sorted(names))
        self._trials.append(trial)
