"""Use the edits between two starts of a script, or name them. `docs/long-runs.md` has the table."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import ReduceLROnPlateau

from snapshot import override
from snapshot.interface import Moment, Trainer, has_batches_left, listing, warn
from snapshot.live.attribute import Attribute
from snapshot.live.loaders import (
    before_next_epoch,
    drawing_nothing,
    is_stuck_in_epoch,
    renew_loaders,
    renew_validation_loaders,
    update_progress_bar,
)
from snapshot.live.rates import USUAL_NAMES, nominal_rates, scale_rates, schedulers_of
from snapshot.live.resizing import resize_stage
from snapshot.live.run_state import change_setting, logger_for, settings_of
from snapshot.live.schedules import LENGTHS, align_lambdas, follow_new_limits, left_of_run
from snapshot.restart.declared import RATE_AND_SIZE, Declared, Values, callbacks_by_key
from snapshot.restart.files import follow_lower_top_k

_LIMITS = ("max_epochs", "max_steps", "limit_train_batches")
_CLIPPING = ("gradient_clip_val", "gradient_clip_algorithm")
_ACCUMULATION = "accumulate_grad_batches"
_BETWEEN_EPOCHS = Moment("fit", "on_train_end")


class Change(NamedTuple):
    old: Any
    new: Any


class _Absent:
    def __repr__(self) -> str:
        return "none"


_ABSENT = _Absent()


def _changes(old: Values, new: Values) -> dict[str, Change]:
    """The values that differ, among the names that both have."""
    return {name: Change(old[name], new[name]) for name in new if name in old and old[name] != new[name]}


def _said(changes: dict[str, Change]) -> list[str]:
    return [f"{name} from {old!r} to {new!r}" for name, (old, new) in changes.items()]


class Edits:
    """Applies and announces the edits of one restart. `in_use` is the earlier settings, with each edit once used."""

    def __init__(self, trainer: Trainer, earlier: Declared, now: Declared, searched: set[str]) -> None:
        """`searched` has the finders that the run's callbacks have called. Their answers are no edits."""
        self._trainer, self._earlier, self._now, self._searched = trainer, earlier, now, searched
        self.in_use = copy.deepcopy(earlier)
        self._callbacks = callbacks_by_key(trainer)
        self._settings = _changes(earlier.trainer, now.trainer)
        self._arguments: dict[str, dict[str, Change]] = {}  # by the key of the callback
        for key, callback in now.callbacks.items():
            changes = _changes(earlier.callbacks.get(key, callback)["arguments"], callback["arguments"])
            if changes:
                self._arguments[key] = changes
        self._gone = [key for key in earlier.callbacks if key not in now.callbacks]
        self._attributes = _changes(earlier.attributes, now.attributes)
        for name in earlier.attributes.keys() ^ now.attributes.keys():
            self._attributes[name] = Change(earlier.attributes.get(name, _ABSENT), now.attributes.get(name, _ABSENT))

    def heirs(self) -> dict[str, Any]:
        """Who gets the state of each stored callback, by its name in the snapshot."""
        return {each["name"]: self._callbacks.get(key) for key, each in self._earlier.callbacks.items()}

    def renamed_keys(self) -> dict[str, str]:
        both = self._earlier.callbacks.keys() & self._now.callbacks.keys()
        return {self._earlier.callbacks[key]["state_key"]: self._now.callbacks[key]["state_key"] for key in both}

    def overrule_a_stop(self, states: dict[str, Values]) -> bool:
        """Whether what has stopped the run has been edited. `states` are the stored callbacks' attributes."""
        stoppers = {key: states.get(each["name"], {}) for key, each in self._earlier.callbacks.items()}
        stoppers = {key: state for key, state in stoppers.items() if _has_stopped_early(state)}
        if not stoppers:
            return bool(self._arguments or self._gone or "max_time" in self._settings)
        return all(key in self._gone or self._is_relaxed(key, state) for key, state in stoppers.items())

    def _is_relaxed(self, key: str, state: Values) -> bool:
        changes = self._arguments.get(key, {})
        if changes.keys() == {"patience"}:
            return bool(changes["patience"].new > state["wait_count"])
        return bool(changes)

    def before_building(self) -> None:
        """Write edited rates and sizes over the stored answers of searches, which have just been applied again."""
        new = {name: each.new for name, each in self._attributes.items() if name in RATE_AND_SIZE}
        for name, value in (self._earlier.edited | new).items():
            if value is not _ABSENT:
                self._attribute(name).write(value, in_trial=True)

    @contextmanager
    def around_restore(self, hook: str, url: str, is_over: bool) -> Iterator[None]:
        """Note the edited values, let the block write the snapshot over them, and then apply them."""
        trainer = self._trainer
        if is_over:
            self._now.read_built(trainer)
        own = {key: dict(vars(self._callbacks[key])) for key in self._arguments}
        settings = settings_of(trainer)
        built = _changes(self._earlier.built, self._now.built)
        rates, sizes = self._rates(), self._sizes()
        if any(name.startswith("the class of") for name in built):  # one optimizer's rate does not suit another
            built |= self._named(rates, {})
            rates = {}
        if is_over:
            yield
            self._warn_of_no_effect(url, built | self._named(rates, sizes))
            return
        carriers = self._carriers(rates, sizes)
        is_longer = bool(sizes or self._settings.keys() & {*_LIMITS, _ACCUMULATION})
        built = {name: each for name, each in built.items() if not (is_longer and name.endswith(LENGTHS))}
        self._warn_of_unused(
            url, {name: each for name, each in self._attributes.items() if name not in carriers} | built
        )
        yield
        moment = Moment("fit", hook)
        self._use_callbacks(own)
        self._use_rates(rates, [name for name in carriers if not _is_size(name, carriers[name], sizes)])
        self._use_settings(moment, settings)
        resize = functools.partial(self._use_sizes, sizes, carriers, settings[_ACCUMULATION])
        is_postponed = "train" in sizes and is_stuck_in_epoch(trainer, moment) and has_batches_left(trainer)
        if is_postponed:
            before_next_epoch(trainer, functools.partial(resize, _BETWEEN_EPOCHS))
        else:
            resize(moment)
        if is_longer and not is_postponed:
            align_lambdas(trainer, moment)
        self._announce(self._named(rates, sizes) | carriers, is_postponed)

    def _rates(self) -> dict[str, Change]:
        if "lr_find" in self._searched and self._attributes.keys().isdisjoint(USUAL_NAMES):
            return {}
        return _changes(self._earlier.rates, self._now.rates)

    def _sizes(self) -> dict[str, Change]:
        if "scale_batch_size" in self._searched and "batch_size" not in self._attributes:
            return {}
        return {stage: each for stage, each in _changes(self._earlier.sizes, self._now.sizes).items() if all(each)}

    def _carriers(self, rates: dict[str, Change], sizes: dict[str, Change]) -> dict[str, Change]:
        """The edited attributes that these changes of rate and size come from."""
        usual = set(USUAL_NAMES) if rates else set()
        if sizes:
            usual.add("batch_size")
        built = [*rates.values(), *sizes.values()]
        found = {}
        for name, change in self._attributes.items():
            is_a_source = name in usual or change in built
            if is_a_source and change.new is not _ABSENT and self._attribute(name).exists:
                found[name] = change
        return found

    def _named(self, rates: dict[str, Change], sizes: dict[str, Change]) -> dict[str, Change]:
        """The changes of rate and size that no edited attribute stands for, under names for a message."""
        named = {f"the batch size of `{stage}`": each for stage, each in sizes.items()}
        named |= {
            "the rate" if len(self._now.rates) == 1 else f"the rate of group {key.split()[1]}": each
            for key, each in rates.items()
        }
        return {name: each for name, each in named.items() if each not in self._attributes.values()}

    def _use_callbacks(self, own: dict[str, Values]) -> None:
        """Give callbacks their edited arguments, and what their constructors have worked out from those."""
        for key, attributes in own.items():
            edited = _changes(self._earlier.callbacks[key]["attributes"], self._now.callbacks[key]["attributes"])
            vars(self._callbacks[key]).update({name: attributes[name] for name in edited})
        follow_lower_top_k(self._trainer)
        self.in_use.callbacks = self._now.callbacks
        for callback in self._callbacks.values():
            if not self._trainer.should_stop and hasattr(callback, "stopped_epoch"):
                callback.stopped_epoch = 0

    def _use_rates(self, rates: dict[str, Change], carriers: list[str]) -> None:
        trainer = self._trainer
        self._write(carriers)
        for number, optimizer in enumerate(trainer.optimizers):
            live = nominal_rates(trainer, optimizer)
            is_lowered = any(isinstance(each, ReduceLROnPlateau) for each in schedulers_of(trainer, optimizer))
            moves: list[tuple[float, float]] = []
            for index, top in enumerate(live):
                if (change := rates.get(f"{number} {index}")) is not None:
                    moves.append((change.old if is_lowered else top, change.new))
                else:  # a group that was added in mid-run goes with the first
                    moves.append((1.0, 1.0) if f"{number} {index}" in self._now.rates else moves[0])
            if any(old != new for old, new in moves):
                scale_rates(trainer, optimizer, moves)
        self.in_use.rates |= {key: change.new for key, change in rates.items()}

    def _use_settings(self, moment: Moment, values: Values) -> None:
        trainer = self._trainer
        for name in self._settings.keys() & _CLIPPING:
            change_setting(trainer, name, values[name])
        if limits := {name: self._settings[name].old for name in _LIMITS if name in self._settings}:
            with override(trainer, **limits):
                before = left_of_run(trainer, moment)
            self._follow_new_end(before, moment)
        self.in_use.trainer |= {name: each.new for name, each in self._settings.items() if name != _ACCUMULATION}

    def _use_sizes(
        self, sizes: dict[str, Change], carriers: dict[str, Change], accumulation: int, moment: Moment
    ) -> None:
        trainer = self._trainer
        if not sizes and _ACCUMULATION not in self._settings:
            return
        before = left_of_run(trainer, moment)
        self._write([name for name, change in carriers.items() if _is_size(name, change, sizes)])
        if _ACCUMULATION in self._settings:
            change_setting(trainer, _ACCUMULATION, accumulation)
            self.in_use.trainer[_ACCUMULATION] = accumulation
        for name, change in sizes.items():
            resize_stage(trainer, name, change.new)
            self.in_use.sizes[name] = change.new
        with drawing_nothing(trainer):
            if "train" in sizes:
                renew_loaders(trainer, moment, "train")
            renew_validation_loaders(trainer)
        update_progress_bar(trainer)
        self._follow_new_end(before, moment)

    def _follow_new_end(self, before: dict[str, float], moment: Moment) -> None:
        follow_new_limits(self._trainer, before, left_of_run(self._trainer, moment))
        self.in_use.built |= {name: each for name, each in self._now.built.items() if name.endswith(LENGTHS)}

    def _write(self, names: list[str]) -> None:
        for name in names:
            value = self.in_use.attributes[name] = self._attributes[name].new
            self._attribute(name).write(value, in_trial=True)
            if name in RATE_AND_SIZE:
                self.in_use.edited[name] = value

    def _attribute(self, name: str) -> Attribute:
        return Attribute(name.strip(".") or "_", self._trainer.lightning_module, self._trainer.datamodule)

    def _of_trainer_and_callbacks(self) -> list[str]:
        edits = _said(self._settings)
        for key, changes in self._arguments.items():
            edits += [f"{self._now.callbacks[key]['name']}'s {each}" for each in _said(changes)]
        return edits + [f"{key} is new" for key in self._now.callbacks if key not in self._earlier.callbacks]

    def _announce(self, changes: dict[str, Change], is_postponed: bool) -> None:
        edits = _said(changes) + self._of_trainer_and_callbacks()
        later = " These loaders get their new size with the next epoch." if is_postponed else ""
        if edits and self._trainer.is_global_zero:
            logger_for(self._trainer).info("The run goes on with these edits: %s.%s", "; ".join(edits), later)

    def _warn_of_unused(self, url: str, changes: dict[str, Change]) -> None:
        edits = _said(changes) + [f"{key} is gone, and its state is dropped" for key in self._gone]
        advice = " The run keeps the old values. To train with the new ones, give AutoResume another `url`."
        if edits and self._trainer.is_global_zero:
            warn(
                f"The script has changed since the run in {url} began: {listing(edits, 30)}.{advice if changes else ''}"
            )

    def _warn_of_no_effect(self, url: str, changes: dict[str, Change]) -> None:
        edits = _said(self._attributes | changes) + self._of_trainer_and_callbacks()
        edits += [f"{key} is gone" for key in self._gone]
        if edits and self._trainer.is_global_zero:
            warn(
                f"The run in {url} has finished, at step {self._trainer.global_step}, by the limits that it has now. "
                f"So nothing is trained after these edits: {listing(edits, 30)}. For a new run, give AutoResume "
                "another `url`. To go on with this one, raise the limit or the patience that has stopped it."
            )


def _is_size(name: str, change: Change, sizes: dict[str, Change]) -> bool:
    return name == "batch_size" or change in sizes.values()


def _has_stopped_early(state: Values) -> bool:
    """Whether this is the state of an EarlyStopping that has stopped the run, in epoch 0 too."""
    if not {"stopped_epoch", "wait_count", "patience"} <= state.keys():
        return False
    return bool(state["stopped_epoch"] or state["wait_count"] >= max(1, state["patience"]))
