"""What the searching callbacks share: when they search, in which order, and what they remember."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from facades.apply import apply_size
from facades.doors import is_skipped, settle_rate, settle_size
from finders import BatchSizeResult, LearningRateResult
from finders.attribute import Attribute
from finders.batch.options import SizeOptions
from finders.batch.result import size_result_from
from finders.lr.options import RateOptions
from finders.lr.result import rate_result_from
from finders.request import request_for
from finders.trial.marker import is_echo
from snapshot import UsageError
from snapshot._lightning import live, strategies
from snapshot._lightning.moments import between_hooks, moment_of
from snapshot._lightning.trial_loops import has_checkpoint_pending
from snapshot.errors import is_whole
from snapshot.job import check_namespace

Epochs = int | list[int] | Callable[[int], bool] | None


def checked_epochs(epochs: Any) -> Any:
    if epochs is None or callable(epochs):
        return epochs
    values = list(epochs) if isinstance(epochs, Iterable) and not isinstance(epochs, str) else [epochs]
    if not all(map(is_whole, values)):
        raise UsageError(f"epochs={epochs!r} cannot be used. Give epochs counted from 0, or a function of the epoch.")
    return sorted(map(int, values))


def is_due(epochs: Any, epoch: int) -> bool:
    return epochs is not None and bool(epochs(epoch) if callable(epochs) else epoch in epochs)


def is_resuming(trainer: Any) -> bool:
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

    def add(self, trainer: Any, result: Any) -> None:
        epoch = trainer.current_epoch
        if moment_of(trainer).is_ahead("on_fit_start"):
            self.first = result
        self.results[epoch] = result

    def state_dict(self) -> dict[str, Any]:
        """Plain types only, as checkpoints are loaded with `weights_only=True`."""
        results = {epoch: result.to_dict() for epoch, result in self.results.items()}
        return {"results": results, "first": self.first and self.first.to_dict()} if results else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def rebuilt(fields: dict[str, Any]) -> Any:
            return (rate_result_from if "rule" in fields else size_result_from)(fields)

        self.results.clear()
        self.results.update({int(epoch): rebuilt(fields) for epoch, fields in state.get("results", {}).items()})
        self.first = rebuilt(state["first"]) if state.get("first") else None
        self.is_from_checkpoint = bool(self.results)


class Searching:
    """The base of the callbacks that search. Sizes go first, since the best rate depends on the size."""

    state_key: Any
    load_state_dict: Any
    _turn: int  # among the callbacks at the start of a fit: sizes, then finetuning, then rates

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if stage != "fit":
            return
        ours = sorted((each for each in trainer.callbacks if isinstance(each, Searching)), key=lambda each: each._turn)
        turns = iter(ours)
        ordered = [next(turns) if isinstance(each, Searching) else each for each in trainer.callbacks]
        if ordered != trainer.callbacks:
            vars(trainer)["callbacks"] = ordered  # a new list, as Lightning is going through the old one
        live.before_every(trainer, "epoch", _search_before_epoch)

    def teardown(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        if stage == "fit":
            live.no_longer_before(trainer, "epoch", "fetch", "step")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        Searching.teardown(self, trainer, pl_module, trainer.state.fn)

    def _prepare_epoch(self, trainer: Any) -> None:
        pass

    def _find_size_if_due(self, trainer: Any) -> None:
        pass

    def _find_rate_if_due(self, trainer: Any) -> None:
        pass

    def _records(self) -> dict[str, Record]:
        raise NotImplementedError

    def _size_options(self) -> SizeOptions:
        raise NotImplementedError

    def _search_size(self, trainer: Any, model: Any, record: Record) -> BatchSizeResult | None:
        if is_echo(trainer) or is_skipped(trainer, "batch size scaler"):
            return None
        if is_resuming(trainer) and record.is_from_checkpoint:
            return None
        request = request_for(trainer, model, method=None)
        result, announce = settle_size(request, self._size_options())
        announce()
        if request.method == "fit":
            record.add(trainer, result)
            self._tell_parent(trainer)
        return result

    def _search_rate(
        self, trainer: Any, model: Any, record: Record, options: RateOptions, *, update: bool
    ) -> LearningRateResult | None:
        if is_echo(trainer) or is_skipped(trainer, "learning rate finder"):
            return None
        result, announce = settle_rate(request_for(trainer, model), options, update=update)
        announce()
        record.add(trainer, result)
        self._tell_parent(trainer)
        return result

    def _recall(self, trainer: Any, which: str) -> None:
        """Apply recorded answers to the attributes and loaders. The optimizers have theirs from the checkpoint."""
        for name, record in self._records().items():
            if (result := getattr(record, which)) is None:
                continue
            request = request_for(trainer, trainer.lightning_module)
            if name == "scale_batch_size":
                apply_size(request, self._size_options(), result, recalled=True)
            elif result.attr_name is not None:
                Attribute(result.attr_name, request.job.model, request.datamodule).write(result.suggestion())

    def _adopt(self) -> None:
        """Bring public attributes in line with records that have been loaded."""

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("callbacks") or {}
        # A resumed run may list other epochs, which are part of the key.
        stem, taken = "".join(self.state_key.partition("'epochs'")[:2]), {each.state_key for each in trainer.callbacks}
        orphans = (state for key, state in states.items() if key not in taken and str(key).startswith(f"{stem}:"))
        state = states.get(self.state_key) or next(orphans, None)
        if not state or trainer.state.fn != "fit":
            return
        self.load_state_dict(state)
        # Schedules are sized as they were in the first run, and only then do later answers apply.
        between_hooks(trainer, "on_load_checkpoint", lambda: self._recall(trainer, "first"))
        if not is_echo(trainer):
            live.before_training(trainer, lambda: self._recall(trainer, "latest"))

    def _tell_parent(self, trainer: Any) -> None:
        key = self.state_key
        records = {name: record.state_dict() for name, record in self._records_to_share().items()}
        strategies.send_to_parent(trainer, f"snaptune {key}", _receive, key, records)

    def _records_to_share(self) -> dict[str, Record]:
        return self._records()


def _receive(trainer: Any, datamodule: Any, key: str, states: dict[str, Any]) -> None:
    """In the process that spawned the ranks."""
    for callback in trainer.callbacks:
        if isinstance(callback, Searching) and callback.state_key == key:
            for name, record in callback._records_to_share().items():
                record.load_state_dict(states[name])
            callback._adopt()
            _write_attributes(callback, trainer.lightning_module, datamodule)


def _write_attributes(callback: Searching, *owners: Any) -> None:
    for name, record in callback._records().items():
        result = record.latest
        if result is not None and name == "scale_batch_size":
            options = callback._size_options()
            Attribute(options.batch_arg_name, *owners).write(result.suggestion())
            if options.val_batch_arg_name:
                Attribute(options.val_batch_arg_name, *owners).write(result.val_batch_size)
        elif result is not None and result.attr_name is not None:
            Attribute(result.attr_name, *owners).write(result.suggestion())


def _search_before_epoch(trainer: Any) -> None:
    callbacks = [] if is_echo(trainer) else [each for each in trainer.callbacks if isinstance(each, Searching)]
    for step in ("_prepare_epoch", "_find_size_if_due", "_find_rate_if_due"):
        for callback in callbacks:
            getattr(callback, step)(trainer)
