"""One start of a script: what it begins with, and the snapshot that each of its fits goes on from.

The last snapshot of each fit of a Trainer is kept for as long as later fits store theirs. At a restart, each earlier
fit then ends with the state that it had ended with, so the code between the fits does again what it did.
"""

import json
import math
import sys
import weakref
from typing import Any, NamedTuple

import attrs
import torch
from torch.optim import Optimizer

from snapshot import Snapshot, StorageError, UsageError
from snapshot.adapter.loops import read_counters
from snapshot.adapter.patches import before_checkpoint_loads
from snapshot.interface import (
    NextFitsOptimizers,
    Ranks,
    Series,
    Trainer,
    Transient,
    batch_size_of,
    before_next,
    call_off_replay,
    is_replaying,
    length_of,
    look_at,
    stored_callbacks,
)
from snapshot.live.attribute import Attribute, numbers_held
from snapshot.live.freezing import unfreezes_of
from snapshot.live.groups import options_of
from snapshot.live.loaders import before_next_epoch
from snapshot.live.rates import USUAL_NAMES, nominal_rates, schedulers_of
from snapshot.live.run_state import loaders_of, settings_of
from snapshot.live.side_effects import in_trial
from snapshot.objects.withheld import digest_of
from snapshot.restart.attempts import SmallValues
from snapshot.restart.baseline import Baseline, callbacks_by_key
from snapshot.restart.files import best_checkpoints
from snapshot.restart.hooks import RemovedHooks
from snapshot.restart.schedules import BuiltSchedule, built_schedules
from snapshot.restart.split import Split
from snapshot.trainer.secrets import parameters_of

Values = dict[str, Any]
_FROZEN = "the number of frozen parameters"
# By model: what its script was after a Trainer's first fit. A notebook's cell, run again, makes a new Trainer for it.
_left_with: weakref.WeakKeyDictionary[object, Values] = weakref.WeakKeyDictionary()
_HANDED_ON = ("settings", "baseline", "untuned", "_small", "_is_in_a_fit", "_numbers_at_end", "_frozen_at_end")


class Edit(NamedTuple):
    old: Any
    new: Any


def edits_of(old: Values, new: Values) -> dict[str, Edit]:
    """The values that differ, among the names that both have."""
    return {name: Edit(old[name], new[name]) for name in new if name in old and old[name] != new[name]}


def stored_state(snapshot: Snapshot | None) -> tuple[Values, dict[str, Values]]:
    """The attributes of the snapshot's AutoResume, and those of all its callbacks."""
    states = snapshot.callbacks.states() if snapshot else {}
    return next((state for state in states.values() if "_tuned" in (state or ())), {}), states


def notes_of(snapshot: Snapshot | None) -> Values:
    return json.loads(stored_state(snapshot)[0].get("_notes") or "{}")


def searches_in(answers: Values, finder: str) -> int:
    """How often the callbacks have called a finder, by their stored answers."""
    return sum(len(each.get(finder, {}).get("results", ())) for each in answers.values())


@attrs.define
class ScriptSettings:
    """The settings whose edits need more than a new value. A snapshot has them beside the baseline's digests."""

    attributes: Values  # that a search may replace, by the paths that `Attribute` takes
    trainer: Values
    callbacks: dict[str, Values]  # by key: its `name` in a snapshot, `state_key`, numeric `arguments` and `thaws`
    # What the fit has built, before a checkpoint or a snapshot is written over it.
    rates: Values = attrs.Factory(dict)
    configured: Values = attrs.Factory(dict)  # the rates as `configure_optimizers` gave them, before any are scaled
    options: list[list[Values]] = attrs.Factory(list)  # the `plain_options` of each optimizer
    sizes: Values = attrs.Factory(dict)
    built: Values = attrs.Factory(dict)  # what a run cannot change to
    lengths: Values = attrs.Factory(dict)  # of the data
    factors: Values = attrs.Factory(dict)  # of each LambdaLR at some steps, which show whether its function is new
    total_steps: float | str = 0  # that the schedules were made for
    origin: Values = attrs.Factory(dict)  # the seed and the first weights, of a script that is seeded
    largest_weight: str = ""  # a digest, which tells one pretrained model from another whatever the seed
    edited: list[str] = attrs.Factory(list)  # the attributes whose edits replace the answers of a search
    numbers: Values = attrs.Factory(dict)  # all that a callback's search may replace, by the digests of their paths
    split: Values = attrs.Factory(dict)  # which shows another fold

    @property
    def names_of_callbacks(self) -> dict[str, str]:
        return {key: each["name"] for key, each in self.callbacks.items()}


class Script(Transient):
    """What this start of the script has done before the fit at hand, and what that fit begins with."""

    settings: ScriptSettings
    baseline: Baseline
    hooks: RemovedHooks
    _trainer: Trainer

    def __init__(self) -> None:
        self.untuned: Values = {}  # the attributes that searches have replaced, as they were before
        self.signals: set[int] = set()  # a cluster's warnings that came during a search
        self.ends: list[int | None] = []  # for each earlier fit of this Trainer, the number of its last snapshot
        self.checkpoints: set[str] = set()  # the best of those fits, which the code between them may load again
        self.repeated_logs: list[str] = []  # TensorBoard's files of the evaluations before the first fit that trains
        self.postponed: Values = {}  # by field of the settings: the old values, for as long as an edit has to wait
        self.schedules: dict[str, BuiltSchedule] = {}
        self.has_fitted = False
        self.follows_a_fit = False  # of the same model, which has come to its end
        self.is_another_attempt = False  # in one process, so its set-up draws other random numbers than the first did
        self.first_counters: Values = {}  # those that the first attempt began with
        self.is_passing = False  # the fit at hand only ends as it did before, as the store has a later one
        self._is_in_a_fit = False  # or the last one has failed
        self._model: object = None
        self._first_rates: Values = {}  # for another attempt, which builds its optimizers from values that are tuned
        self._kept: list[Any] = []  # schedulers of `keep_optimizers`, whose functions no snapshot can hold
        self._first_epoch = 0  # of this fit's schedulers
        self._numbers_at_end: Values = {}  # of the last fit
        self._frozen_at_end = 0
        self._small: SmallValues | None = None  # as the run began with them
        self._before_sanity: dict[str, str] = {}  # the digests, while that check runs

    def snapshot_to_continue(self, trainer: Trainer, series: Series, ranks: Ranks) -> Snapshot | None:
        """None if the fit is to start from the live objects. All ranks must call this."""
        has_fitted, self.has_fitted, self.is_passing = self.has_fitted, True, False
        if not self._is_in_a_fit and not is_replaying(trainer):
            self._first_epoch = trainer.current_epoch
        if not has_fitted or trainer is not self._trainer:
            self._trainer, self.ends = trainer, []
        if not (self._is_in_a_fit and self.first_counters):
            self.first_counters = read_counters(trainer)
        if is_replaying(trainer) and has_fitted and (self._is_in_a_fit or not self.ends):  # restored by hand
            return None
        newest = series.newest(ranks, trainer.global_rank, trainer.world_size)
        if newest is None and series.damaged:
            raise StorageError(
                f"No snapshot in {series.folder.url} is whole. To start afresh, remove them or name another place."
            )
        stored_ends = notes_of(newest).get("ends", [])
        if newest is None or len(stored_ends) < len(self.ends):  # it would undo what the script has done since
            return None
        if is_replaying(trainer) and not has_fitted:
            raise UsageError(
                f"This Trainer is set to continue a run, and AutoResume has another in {series.folder.url}. Restore "
                "only while `snapshot.latest(url)` is None."
            )
        if len(stored_ends) > len(self.ends):
            if (number := stored_ends[len(self.ends)]) is None:
                return None
            with ranks.together(StorageError):
                own = series.read(number, trainer.global_rank, trainer.world_size)
            limits = notes_of(own)["declared"]["trainer"]
            self.is_passing = all(limits[name] == getattr(trainer, name) for name in ("max_epochs", "max_steps"))
            if not self.is_passing:
                _check_reaches(trainer, notes_of(newest)["declared"]["trainer"], series)
            newest = own if self.is_passing else newest
        self._kept = _with_functions(trainer) if is_replaying(trainer) else []
        call_off_replay(trainer)  # of `keep_optimizers`
        return newest

    def begin_fit(self, newest: Snapshot | None) -> None:
        """Read the settings that the fit begins with."""
        trainer, model = self._trainer, self._trainer.lightning_module
        names = {id(callback): name for name, callback in stored_callbacks(trainer).items()}
        callbacks = {key: _described(each, names[id(each)]) for key, each in callbacks_by_key(trainer).items()}
        flags = {name: _plain(value) for name, value in settings_of(trainer).items()} | {"precision": trainer.precision}
        self.follows_a_fit = model is self._model and not self._is_in_a_fit
        notes, left = notes_of(newest), _left_with.get(model)
        self.hooks = RemovedHooks(model, notes.get("hooks_left", {}))
        if model is self._model:
            self._begin_again(flags, callbacks, self._numbers_held(), has_snapshot=newest is not None)
        elif left and not self.ends and _is_continued(left, notes, flags):
            held = self._numbers_held() | {name: _plain(value) for name, value in self.untuned.items()}
            vars(self).update(left, _is_in_a_fit=True)
            self._begin_again(flags, callbacks, held, has_snapshot=True)
        else:
            self._begin_first(flags, callbacks, notes)
        self.is_another_attempt = self._is_in_a_fit and newest is not None
        self._small = self._small if self.is_another_attempt else None
        self._model, self._is_in_a_fit, self.postponed = model, True, {}

    def _begin_first(self, flags: Values, callbacks: dict[str, Values], notes: Values) -> None:
        owners = self._trainer.lightning_module, self._trainer.datamodule
        self.baseline, self._first_rates, self._small = Baseline(notes), {}, None
        usual = {name: Attribute(name, *owners).read() for name in (*USUAL_NAMES, "batch_size")}
        own = {name: value for name, value in usual.items() if value is not None} | self.untuned
        self.settings = ScriptSettings({name: _plain(value) for name, value in own.items()}, flags, callbacks)
        self.note_new_numbers()

    def note_new_numbers(self) -> None:
        """Before any search has replaced them. `setup` may add some."""
        self.settings.numbers = self._by_key(self._numbers_held()) | self.settings.numbers

    def _by_key(self, numbers: Values) -> Values:
        return {self.baseline.key_of(name): value for name, value in numbers.items()}

    def _begin_again(self, flags: Values, callbacks: dict[str, Values], held: Values, *, has_snapshot: bool) -> None:
        """For a later fit of one model, the settings that the script has not set since are those of the last."""
        last = self.settings
        set_since = {name: value for name, value in held.items() if value != self._numbers_at_end.get(name)}
        attributes = {name: set_since.get(name, value) for name, value in last.attributes.items()}
        self.untuned = {name: set_since.get(name, value) for name, value in self.untuned.items()}
        numbers = last.numbers | self._by_key(set_since)
        self.settings = ScriptSettings(attributes, flags, callbacks, numbers=numbers, origin=last.origin)
        self.settings.largest_weight = last.largest_weight
        self.settings.built = last.built if self._is_in_a_fit else {}  # another attempt must build the same
        if _FROZEN in self.settings.built:
            self.settings.built[_FROZEN] += _frozen_in(self._trainer.lightning_module) - self._frozen_at_end
        self.baseline.forget_what_a_fit_builds()
        self._first_rates = last.configured if self._is_in_a_fit and has_snapshot and not set_since else {}

    def _numbers_held(self) -> Values:
        held = numbers_held(self._trainer.lightning_module, self._trainer.datamodule)
        return {name: _plain(value) for name, value in held.items()}

    def watch_the_set_up(self, *, has_checkpoint: bool) -> None:
        """Read the rest of what the script begins with, as the fit builds it."""
        trainer = self._trainer
        before_checkpoint_loads(trainer, self._read_model, lambda: self._read_optimizers(has_checkpoint=has_checkpoint))
        before_next_epoch(trainer, self.read_before_training)
        before_next(trainer, trainer.fit_loop, "on_run_end", self.hooks.note_last)
        if tuning := rate_from_tuner(trainer):  # it scales the optimizers as soon as they are made
            before_next(trainer, tuning, "_action", self._read_own_rates)
        else:
            before_next(trainer, trainer.strategy, "setup_precision_plugin", self._read_rates_as_built)

    def _owners(self) -> Values:
        trainer = self._trainer
        callbacks = {key: each for key, each in callbacks_by_key(trainer).items() if not hasattr(each, "_tuned")}
        return {"datamodule": trainer.datamodule, "model": trainer.lightning_module} | callbacks

    def _read_model(self) -> None:
        self.note_new_numbers()
        self.baseline.read(self._trainer, self._owners())
        weights, origin = list(self._trainer.lightning_module.parameters()), self.settings.origin
        self.settings.built.setdefault(_FROZEN, _frozen_in(self._trainer.lightning_module))
        self.settings.built = _vocabularies_in(self._trainer) | self.settings.built
        dense = [each for each in weights if type(each) is torch.nn.Parameter and not each.is_meta]
        self.settings.largest_weight = self.settings.largest_weight or _digest_of_largest(dense)
        if self.baseline.is_seeded and not origin:
            some = [each for each in dense[:: len(dense) // 16 + 1] if not each.is_sparse]
            sample = [each.detach().flatten()[:8].tolist() for each in some]
            origin |= {"the seed": torch.initial_seed(), "the first weights": digest_of(repr(sample), "")}

    def _read_own_rates(self) -> None:
        self.settings.configured = self._first_rates or rates_of(self._trainer)

    def _read_rates_as_built(self) -> None:
        """A search as the fit starts builds the optimizers again with its answer, which a restart begins with."""
        if not (in_trial() or self.settings.rates):
            self._read_own_rates()
            before_next(self._trainer, self._trainer.strategy, "setup_precision_plugin", self._read_rates_as_built)

    def _read_optimizers(self, *, has_checkpoint: bool) -> None:
        trainer, built = self._trainer, self.settings.built
        for scheduler, kept in zip(_with_functions(trainer), self._kept, strict=False):
            scheduler.lr_lambdas = kept.lr_lambdas
        self._kept = []
        # The searching callbacks do not search again in a restart's hooks.
        repeating = {key: each for key, each in self._owners().items() if not hasattr(each, "_records")}
        self.baseline.read_after_start_hooks(trainer, repeating)
        self.baseline.read(trainer, {"optimizers": trainer.optimizers, "schedulers": trainer.lr_scheduler_configs})
        for number, optimizer in enumerate(trainer.optimizers):
            name = f"optimizer {number}" if trainer.optimizers[1:] else "the optimizer"
            built.setdefault(f"the class of {name}", type(optimizer).__name__)
            schedule = [type(each).__name__ for each in schedulers_of(trainer, optimizer)]
            built.setdefault(f"the schedule of {name}", schedule)
            first = optimizer.param_groups[0] if optimizer.param_groups else {}
            if first.get("max_lr"):  # only its peak can be moved
                ends = [float(f"{first.get(key, 0) / first['max_lr']:.4g}") for key in ("initial_lr", "min_lr")]
                built.setdefault(f"the first and the last rate of {name}, over its highest", ends)
            if not has_checkpoint:  # from which finetuning callbacks have added groups by now
                groups = [len(each["params"]) for each in optimizer.param_groups]
                built.setdefault(f"the parameters in each group of {name}", groups)
        built.setdefault("the number of optimizers", len(trainer.optimizers))
        dtypes = {str(each.dtype) for each in trainer.lightning_module.parameters()}
        built.setdefault("the precision of the weights", sorted(dtypes))
        self.schedules = built_schedules(trainer, self._first_epoch)
        self.settings.rates = rates_of(trainer)
        self.settings.options = list(map(plain_options, trainer.optimizers))
        self._small = self._small or SmallValues(trainer, self._owners())

    def note_snapshot(self, number: int) -> None:
        if self._small is not None:
            self._small.note_snapshot(number)

    def take_back_the_last_attempt(self, snapshot: Snapshot) -> None:
        """Before a snapshot is written over objects that have gone on since."""
        if self._small is not None and self._small.take_back(Series.number_of(snapshot)):
            self._small = SmallValues(self._trainer, self._owners())

    def begin_sanity_check(self) -> None:
        self._before_sanity = self.baseline.digests_now(self._trainer, self._owners())

    def end_sanity_check(self) -> None:
        before, self._before_sanity = self._before_sanity, {}
        self.baseline.discount_sanity_check(before, self.baseline.digests_now(self._trainer, self._owners()))

    def read_before_training(self) -> None:
        self.hooks.note_first()
        self.read_loaders()

    def read_loaders(self) -> None:
        """Read the loaders that have been built since the last call. Those of validation may come late."""
        trainer, settings = self._trainer, self.settings
        built = {stage: loaders_of(trainer, stage) for stage in ("train", "val") if stage not in settings.sizes}
        new = {stage: loaders for stage, loaders in built.items() if loaders is not None}
        if not new:
            return
        self.baseline.read(trainer, self._owners() | {f"{stage}_loaders": loaders for stage, loaders in new.items()})
        settings.split = self.split().notes()
        for stage, loaders in new.items():
            settings.lengths[stage] = [_plain(length_of(getattr(each, "dataset", each))) for each in loaders]
            settings.sizes[stage] = batch_size_of(loaders)
        if "train" in new and self.schedules:
            settings.total_steps = _plain(trainer.estimated_stepping_batches)
            settings.factors = {number: each.measure() for number, each in self.schedules.items()}

    def split(self) -> Split:
        """That of the first loaders. A run that reloads its data may move samples between them, and so has none."""
        trainer = self._trainer
        is_fixed = not getattr(trainer, "reload_dataloaders_every_n_epochs", 0)
        train, val = (next(iter((is_fixed and loaders_of(trainer, stage)) or ()), None) for stage in ("train", "val"))
        return Split.of(train, val, self.baseline.salt)

    def notes(self) -> Values:
        """What the next start compares itself with. It is to see a postponed edit again."""
        bound = self._by_key({name: value for name, value in self._numbers_held().items() if ".keywords." in name})
        declared = attrs.asdict(self.settings) | self.postponed
        own = {"declared": declared, "ends": self.ends, "bound": bound, "hooks_left": self.hooks.left()}
        return own | self.baseline.notes()

    def end_fit(self, last_snapshot: int | None) -> None:
        self.checkpoints.update(best_checkpoints(self._trainer))
        self.ends, self._is_in_a_fit = [*self.ends, last_snapshot], False
        self.note_what_is_left()

    def note_what_is_left(self) -> None:
        """The script may edit the live objects before the next fit, or before another attempt at a failed one."""
        self._numbers_at_end, self._frozen_at_end = self._numbers_held(), _frozen_in(self._trainer.lightning_module)
        self.baseline.end_fit(self._trainer, self._owners())
        if self._small is not None:
            self._small.note_changes()
        self._hand_on()

    def _hand_on(self) -> None:
        first = _left_with.get(self._model, vars(self))["baseline"]
        if first is not self.baseline and first.salt == self.baseline.salt:  # this one has read a trained model
            return
        _left_with.pop(self._model, None)
        if len(self.ends) + self._is_in_a_fit == 1:
            _left_with[self._model] = {name: getattr(self, name) for name in _HANDED_ON}


def _is_continued(left: Values, notes: Values, flags: Values) -> bool:
    """Whether a new Trainer goes on with the run that has left its model so. After its end, that takes new limits."""
    has_new_limits = any(left["settings"].trainer[name] != flags[name] for name in ("max_epochs", "max_steps"))
    return left["baseline"].salt == notes.get("salt") and (left["_is_in_a_fit"] or has_new_limits)


def rate_from_tuner(trainer: Trainer) -> NextFitsOptimizers | None:
    """What will give the optimizers a rate that was tuned before the fit, if no attribute holds that."""
    return NextFitsOptimizers.on(trainer.strategy, "setup_optimizers")


def _frozen_in(model: torch.nn.Module) -> int:
    return sum(not each.requires_grad for each in model.parameters())


def _vocabularies_in(trainer: Trainer) -> Values:
    """Those of Hugging Face's tokenizers. One that `setup` trains may number its tokens otherwise at each start."""
    if "tokenizers" not in sys.modules:
        return {}
    held = look_at(trainer, trainer.lightning_module, trainer.datamodule).objects(sys.modules["tokenizers"].Tokenizer)
    digests = {digest_of(repr(sorted(each.get_vocab(with_added_tokens=False).items())), "") for each in held}
    name = "the tokenizer's vocabulary" if len(digests) == 1 else f"the vocabularies of the {len(digests)} tokenizers"
    return {f"{name} (if the script trains it, save it and load it)": " ".join(sorted(digests))}


def _digest_of_largest(weights: list[torch.nn.Parameter]) -> str:
    """Of some values from its first half, as added tokens get random rows at the end."""
    dense = (each.detach() for each in weights if each.layout is torch.strided)
    values = max(dense, key=torch.numel, default=torch.zeros(0)).flatten()
    return digest_of(repr(values[: len(values) // 2 : len(values) // 128 + 1].tolist()), "")


def _with_functions(trainer: Trainer) -> list[Any]:
    schedulers = (each for optimizer in trainer.optimizers for each in schedulers_of(trainer, optimizer))
    return [each for each in schedulers if hasattr(each, "lr_lambdas")]


def _check_reaches(trainer: Trainer, limits: Values, series: Series) -> None:
    """A first fit with new limits may stand for all the stored ones, but not if it ends before the last of them."""
    for name in ("max_epochs", "max_steps"):
        if (limit := getattr(trainer, name)) is not None and 0 <= limit < (limits[name] or 0):
            raise UsageError(
                f"The run in {series.folder.url} has gone on to a later fit, with {name}={limits[name]}, so an earlier "
                f"one cannot be given {name}={limit}. Undo that, or give AutoResume another `url` for a new run."
            )


def rates_of(trainer: Trainer) -> Values:
    """By the numbers of the optimizer and of the group."""
    rates = [nominal_rates(trainer, each) for each in trainer.optimizers]
    return {f"{number} {index}": _plain(rate) for number, own in enumerate(rates) for index, rate in enumerate(own)}


def plain_options(optimizer: Optimizer) -> list[Values]:
    """Its defaults, and then those of each group."""
    options = map(options_of, [getattr(optimizer, "defaults", {}), *optimizer.param_groups])
    return [{str(name): _plain(value) for name, value in each.items()} for each in options]


def _plain(value: Any) -> Any:
    """A setting as JSON takes it, the same in every process."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or type(value) in (bool, int, str):
        return value
    return f"a {type(value).__name__}" if " at 0x" in str(value) else str(value)


def _described(callback: Any, name: str) -> Values:
    arguments, thaws = _numeric_arguments(callback), [list(attrs.astuple(each)) for each in unfreezes_of(callback)]
    return {"name": name, "state_key": str(callback.state_key), "arguments": arguments, "thaws": thaws}


def _numeric_arguments(callback: object) -> Values:
    names, left_out = parameters_of(callback), getattr(callback, "_process_local", ())
    own = {name.lstrip("_"): value for name, value in vars(callback).items() if name not in left_out}
    return {
        name: _plain(value) for name, value in own.items() if name in names and isinstance(value, int | float | None)
    }
