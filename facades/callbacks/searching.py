"""What the searching callbacks share: when they search, in which order, and what they remember."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import attrs

from finders.asking import Search, is_skipped
from finders.common.errors import UnknownArgument
from finders.table import FINDERS
from finders.trial.in_trial import is_trial_or_replay
from finders.trial.requests import request_for
from finders.trial.run_state import has_checkpoint_pending
from finders.tuning import run_searches
from snapshot import UsageError
from snapshot.adapter import before_every, before_training, between_hooks, check_namespace, moment_of, send_to_parent
from snapshot.interface import AnyModule, AnyTrainer, LightningDataModule, Trainer, did_you_mean, is_whole

Constructor = TypeVar("Constructor", bound=Callable[..., None])
Epochs = int | list[int] | Callable[[int], bool] | None


def arguments_checked(constructor: Constructor) -> Constructor:
    """Refuse an unknown argument with a hint, as Lightning's callbacks and its Tuner name some differently."""
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: object, *args: object, **kwargs: object) -> None:
        for name in kwargs.keys() - known:
            raise UnknownArgument(f"{type(self).__name__} has no argument `{name}`. {did_you_mean(name, known)}")
        constructor(self, *args, **kwargs)

    return cast(Constructor, checked)


def checked_epochs(epochs: Any) -> Any:
    if epochs is None or callable(epochs):
        return epochs
    values = list(epochs) if isinstance(epochs, Iterable) and not isinstance(epochs, str) else [epochs]
    if not all(map(is_whole, values)):
        raise UsageError(f"epochs={epochs!r} cannot be used. Give epochs counted from 0, or a function of the epoch.")
    return sorted(map(int, values))


def is_due(epochs: Any, epoch: int) -> bool:
    return epochs is not None and bool(epochs(epoch) if callable(epochs) else epoch in epochs)


def is_resuming(trainer: Trainer) -> bool:
    """Whether this fit has yet to load the optimizers and the epoch of a checkpoint."""
    moment = moment_of(trainer)
    return (
        moment.method == "fit"
        and moment.is_ahead("on_fit_start")
        and bool(moment.ckpt_path or has_checkpoint_pending(trainer))
    )


@attrs.define
class Record:
    """One finder's results in a fit, by epoch. `first` is the one that the optimizers were configured with."""

    results: dict[int, Any] = attrs.Factory(dict)
    first: Any = None
    is_from_checkpoint: bool = False

    @property
    def latest(self) -> Any:
        return self.results[max(self.results)] if self.results else None

    def add(self, trainer: AnyTrainer, result: Any) -> None:
        epoch = trainer.current_epoch
        if moment_of(trainer).is_ahead("on_fit_start"):
            self.first = result
        self.results[epoch] = result

    def state_dict(self) -> dict[str, Any]:
        """The results in plain types only, as checkpoints are loaded with `weights_only=True`."""
        results = {epoch: result.to_dict() for epoch, result in self.results.items()}
        return {"results": results, "first": self.first and self.first.to_dict()} if results else {}

    def load_state_dict(self, state: dict[str, Any], finder: str) -> None:
        rebuilt = FINDERS[finder].from_dict
        self.results.clear()
        self.results.update({int(epoch): rebuilt(fields) for epoch, fields in state.get("results", {}).items()})
        self.first = rebuilt(state["first"]) if state.get("first") else None
        self.is_from_checkpoint = bool(self.results)


class Searching:
    """The base of the callbacks that search. A subclass gives `_records`, `_search_of` and `_search_if_due`."""

    state_key: Any
    load_state_dict: Any
    _turn: int  # among the callbacks at the start of a fit: sizes, then finetuning, then rates

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if stage != "fit":
            return
        turns = iter(sorted(_searching(trainer), key=lambda each: each._turn))
        ordered = [next(turns) if isinstance(each, Searching) else each for each in trainer.callbacks]
        if ordered != trainer.callbacks:
            vars(trainer)["callbacks"] = ordered  # a new list, as Lightning is going through the old one
        before_every(trainer, "epoch", _search_before_epoch)

    def teardown(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        """The patches lift themselves. This is here for subclasses that call it with no `stage`."""

    def _records(self) -> dict[str, Record]:
        """This callback's records, by the name of the finder."""
        raise NotImplementedError

    def _search_of(self, finder: str) -> Search:
        raise NotImplementedError

    def _search_if_due(self, finder: str, trainer: Trainer) -> None:
        """Called before each epoch, for each of its finders."""
        raise NotImplementedError

    def _prepare_epoch(self, trainer: Trainer) -> None:
        """Called before any callback's searches for the epoch."""

    def _search(self, finder: str, trainer: Trainer, model: AnyModule) -> Any:
        """The result, or None if no search is to run here."""
        record = self._records()[finder]
        if is_trial_or_replay(trainer) or is_skipped(trainer, finder):
            return None
        if is_resuming(trainer) and record.is_from_checkpoint:
            return None
        request = request_for(trainer, model, method="fit" if FINDERS[finder].needs_training else None)
        result = run_searches(request, [self._search_of(finder)])[finder]
        if request.method == "fit":
            record.add(trainer, result)
            send_to_parent(trainer, f"snaptune {self.state_key}", _receive, self.state_key, self._states())
        return result

    def _states(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._records().items()}

    def _applied(self) -> dict[str, Record]:
        """The records of the finders whose answers are applied, and so go into checkpoints."""
        return {name: record for name, record in self._records().items() if self._search_of(name).applies}

    def _recall(self, which: str, trainer: Trainer) -> None:
        """Apply recorded answers to the attributes and loaders. The optimizers have theirs from the checkpoint."""
        for name, record in self._applied().items():
            if (result := getattr(record, which)) is not None:
                request = request_for(trainer, trainer.lightning_module)
                FINDERS[name].applier.recall(request, self._search_of(name).options, result)

    def _adopt(self) -> None:
        """Bring public attributes in line with records that have been loaded."""

    def on_load_checkpoint(self, trainer: AnyTrainer, pl_module: AnyModule, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("callbacks") or {}
        # A resumed run may list other epochs, which are part of the key.
        stem, taken = "".join(self.state_key.partition("'epochs'")[:2]), {each.state_key for each in trainer.callbacks}
        orphans = (state for key, state in states.items() if key not in taken and str(key).startswith(f"{stem}:"))
        state = states.get(self.state_key) or next(orphans, None)
        if not state or trainer.state.fn != "fit":
            return
        self.load_state_dict(state)
        # Schedules are sized as they were in the first run, and only then do later answers apply.
        between_hooks(trainer, "on_load_checkpoint", lambda: self._recall("first", trainer))
        if not is_trial_or_replay(trainer):
            before_training(trainer, _recall_latest)


def answers_of(trainer: Trainer) -> dict[str, Any]:
    """What the searching callbacks have found, as plain values."""
    return {callback.state_key: callback._states() for callback in _searching(trainer)}


def searches_made(trainer: Trainer) -> int:
    return sum(len(record.results) for callback in _searching(trainer) for record in callback._records().values())


def recall_first(trainer: Trainer, answers: dict[str, Any]) -> None:
    """Have a fit that continues a run make its schedules for the values that the run made them for."""
    for callback in (each for each in _searching(trainer) if each.state_key in answers):
        for name, record in callback._records().items():
            record.load_state_dict(answers[callback.state_key].get(name, {}), name)
        between_hooks(trainer, "on_load_checkpoint", functools.partial(callback._recall, "first", trainer))


def _recall_latest(trainer: Trainer) -> None:
    for callback in _searching(trainer):
        if any(record.is_from_checkpoint for record in callback._records().values()):
            callback._recall("latest", trainer)


def _receive(trainer: Trainer, datamodule: LightningDataModule | None, key: str, states: dict[str, Any]) -> None:
    """Take over the ranks' answers, in the process that spawned them."""
    for callback in (each for each in _searching(trainer) if each.state_key == key):
        for name, record in callback._records().items():
            record.load_state_dict(states[name], name)
        callback._adopt()
        for name, record in callback._applied().items():
            if record.latest is not None:
                options = callback._search_of(name).options
                FINDERS[name].applier.write(options, record.latest, trainer.lightning_module, datamodule)


def search_where_due(trainer: Trainer, callbacks: Sequence[Searching]) -> None:
    for callback in callbacks:
        callback._prepare_epoch(trainer)
    for finder, callback in itertools.product(FINDERS, callbacks):
        if finder in callback._records():
            callback._search_if_due(finder, trainer)


def _search_before_epoch(trainer: Trainer) -> None:
    if not is_trial_or_replay(trainer):
        search_where_due(trainer, _searching(trainer))


def _searching(trainer: Trainer) -> list[Searching]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Searching)]
