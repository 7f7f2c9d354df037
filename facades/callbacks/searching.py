"""What the searching callbacks share: when they search, in which order, and what they remember."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from facades.tuning import Search, is_skipped, run_searches
from finders.batch_size.find import SizeOptions
from finders.learning_rate.find import RateOptions
from finders.results import FatalSearchError, SearchError
from finders.search import Options
from snapshot.interface import (
    AnyModule,
    AnyTrainer,
    LightningDataModule,
    Trainer,
    before_every,
    before_training,
    between_hooks,
    check_namespace,
    send_to_parent,
    warn,
)
from snapshot.live.apply import Values, apply, write
from snapshot.live.loaders import watch_first_loaders
from snapshot.live.run_state import Request, is_resuming, request_for
from snapshot.live.side_effects import is_trial_or_replay

Finder = type[Options]  # a finder is known by the class of its arguments


@attrs.define
class Record:
    """One finder's results in a fit, by epoch. `first` is the one that the optimizers were configured with."""

    results: dict[int, Any] = attrs.Factory(dict)
    first: Any = None
    is_from_checkpoint: bool = False

    @property
    def latest(self) -> Any:
        return self.results[max(self.results)] if self.results else None

    def add(self, request: Request, result: Any) -> None:
        if request.live.is_ahead("on_fit_start"):
            self.first = result
        self.results[request.trainer.current_epoch] = result

    @property
    def first_as_text(self) -> str | None:
        return self.first and self.first.to_json()

    def state_dict(self) -> dict[str, Any]:
        """The results in plain types only, as checkpoints are loaded with `weights_only=True`."""
        results = {epoch: result.to_dict() for epoch, result in self.results.items()}
        return {"results": results, "first": self.first and self.first.to_dict()} if results else {}

    def load_state_dict(self, state: dict[str, Any], finder: Finder) -> None:
        rebuilt = finder.result_class.from_dict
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
        _put_in_turn(trainer)
        watch_first_loaders(trainer)
        before_every(trainer, "epoch", _search_before_epoch)

    def teardown(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        """The patches lift themselves. This is here for subclasses that call it with no `stage`."""

    def _records(self) -> dict[Finder, Record]:
        """This callback's records, by finder."""
        raise NotImplementedError

    def _search_of(self, finder: Finder) -> Search:
        raise NotImplementedError

    def _search_if_due(self, finder: Finder, trainer: Trainer) -> None:
        """Called before each epoch, for each of its finders."""
        raise NotImplementedError

    def _prepare_epoch(self, trainer: Trainer) -> None:
        """Called before any callback's searches for the epoch."""

    def _search(self, finder: Finder, trainer: Trainer, model: AnyModule) -> Any:
        """The result, or None if no search is to run here."""
        record = self._records()[finder]
        if is_trial_or_replay(trainer) or is_skipped(trainer, finder):
            return None
        if is_resuming(trainer) and record.is_from_checkpoint:
            return None
        request = request_for(trainer, model, method=None if finder is SizeOptions else "fit")
        try:
            result = run_searches(request, [self._search_of(finder)])[finder.name]
        except SearchError as error:
            if finder is not RateOptions or not trainer.global_step or isinstance(error, FatalSearchError):
                raise
            warn(f"The run keeps its rate, as the search in epoch {trainer.current_epoch} has no answer: {error}")
            return None
        if request.method == "fit":
            record.add(request, result)
            send_to_parent(trainer, f"snaptune {self.state_key}", _receive, self.state_key, self._states())
        return result

    def _states(self) -> dict[str, Any]:
        return {finder.name: each.state_dict() for finder, each in self._records().items()}

    def _applied(self) -> dict[Finder, Record]:
        """The records of the finders whose answers are applied, and so go into checkpoints."""
        return {finder: record for finder, record in self._records().items() if self._search_of(finder).applies}

    @property
    def _applied_finders(self) -> list[str]:
        return [finder.name for finder in self._applied()]

    def _recall(self, which: str, trainer: Trainer) -> None:
        """Apply recorded answers to the attributes and loaders. The optimizers have theirs from the checkpoint."""
        if values := self._values(which):
            apply(request_for(trainer, trainer.lightning_module), values, moves_optimizers=False)

    def _values(self, which: str) -> Values:
        """What the "first" answers have set, or all up to the "latest", of which the last may have changed nothing."""
        values: dict[Any, Any] = {}
        for finder, record in self._applied().items():
            results = [record.first] if which == "first" else [record.results[each] for each in sorted(record.results)]
            for result in filter(None, results):
                values |= self._search_of(finder).options.values(result)
        return values

    def _adopt(self) -> None:
        """Bring public attributes in line with records that have been loaded."""

    def on_load_checkpoint(self, trainer: AnyTrainer, pl_module: AnyModule, checkpoint: dict[str, Any]) -> None:
        state = self._own_state(trainer, checkpoint.get("callbacks") or {})
        if not state or trainer.state.fn != "fit":
            return
        self.load_state_dict(state)
        # Schedules are sized as they were in the first run, and only then do later answers apply.
        between_hooks(trainer, "on_load_checkpoint", lambda: self._recall("first", trainer))
        if not is_trial_or_replay(trainer):
            before_training(trainer, _recall_latest)

    def _own_state(self, trainer: Trainer, states: dict[str, Any]) -> dict[str, Any] | None:
        """This callback's state in a checkpoint. A resumed run may list other epochs, which are part of the key."""
        if states.get(self.state_key):
            return states[self.state_key]
        before, epochs, _ = self.state_key.partition("'epochs'")
        taken = {each.state_key for each in trainer.callbacks}
        for key, state in states.items():
            if key not in taken and str(key).startswith(f"{before}{epochs}:"):
                return state
        return None


def answers_of(trainer: Trainer) -> dict[str, Any]:
    """What the searching callbacks have found, as plain values."""
    return {callback.state_key: callback._states() for callback in _searching(trainer)}


def searches_made(trainer: Trainer) -> int:
    return sum(len(record.results) for callback in _searching(trainer) for record in callback._records().values())


def recall_first(trainer: Trainer, answers: dict[str, Any], *, follows_a_fit: bool) -> None:
    """Have a fit that continues a run make its schedules for the values that the run made them for.

    One that follows another has begun with what that and the script have left, unless it has searched as it began.
    """
    for callback in (each for each in _searching(trainer) if each.state_key in answers):
        records = callback._records()
        of_the_last_fit = [each.first_as_text for each in records.values()]
        for finder, record in records.items():
            record.load_state_dict(answers[callback.state_key].get(finder.name, {}), finder)
        if not follows_a_fit or [each.first_as_text for each in records.values()] != of_the_last_fit:
            between_hooks(trainer, "on_load_checkpoint", functools.partial(callback._recall, "first", trainer))


def _put_in_turn(trainer: Trainer) -> None:
    """Sort the searching callbacks among themselves. The others keep their places."""
    turns = iter(sorted(_searching(trainer), key=lambda each: each._turn))
    ordered = [next(turns) if isinstance(each, Searching) else each for each in trainer.callbacks]
    if ordered != trainer.callbacks:
        vars(trainer)["callbacks"] = ordered  # a new list, as Lightning is going through the old one


def _recall_latest(trainer: Trainer) -> None:
    for callback in _searching(trainer):
        if any(record.is_from_checkpoint for record in callback._records().values()):
            callback._recall("latest", trainer)


def _receive(trainer: Trainer, datamodule: LightningDataModule | None, key: str, states: dict[str, Any]) -> None:
    """Take over the ranks' answers, in the process that spawned them."""
    for callback in (each for each in _searching(trainer) if each.state_key == key):
        for finder, record in callback._records().items():
            record.load_state_dict(states[finder.name], finder)
        callback._adopt()
        write(callback._values("latest"), trainer.lightning_module, datamodule)


def search_where_due(trainer: Trainer, callbacks: Sequence[Searching]) -> None:
    for callback in callbacks:
        callback._prepare_epoch(trainer)
    for finder, callback in itertools.product((SizeOptions, RateOptions), callbacks):  # a rate is for a size
        if finder in callback._records():
            callback._search_if_due(finder, trainer)


def _search_before_epoch(trainer: Trainer) -> None:
    if not is_trial_or_replay(trainer):
        search_where_due(trainer, _searching(trainer))


def _searching(trainer: Trainer) -> list[Searching]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Searching)]
