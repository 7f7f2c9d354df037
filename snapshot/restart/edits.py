"""Have a restarted run follow the edits of its script, or refuse them before anything changes.

A value that the run never changed needs nothing here, as the snapshot leaves it alone. The edits that need more are
those of the `ScriptSettings`, and `length.py` sees to those that change the number of steps.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from torch.optim.lr_scheduler import ReduceLROnPlateau

from snapshot import Snapshot, UsageError
from snapshot.interface import SETTINGS, HookPosition, Ranks, Stage, Trainer, is_ready_made, listing, warn
from snapshot.live.attribute import Attribute, numbers_held
from snapshot.live.groups import follow_options
from snapshot.live.rates import (
    NAME_OF_A_PEAK,
    USUAL_NAMES,
    move_backbone_rate,
    moved,
    nominal_rates,
    renew_slopes,
    scale_rates,
    schedulers_of,
)
from snapshot.live.run_state import change_setting, is_inside_epoch, settings_of, tell
from snapshot.objects.nodes import node_at
from snapshot.restart.averaging import Averaging
from snapshot.restart.baseline import OPTIMIZERS, OWNERS, callbacks_by_key, readable
from snapshot.restart.changes import BaselineDiff, Change
from snapshot.restart.files import follow_lower_top_k
from snapshot.restart.length import ACCUMULATION, NewLength
from snapshot.restart.schedules import share_lambdas
from snapshot.restart.script import (
    Edit,
    Script,
    ScriptSettings,
    Values,
    edits_of,
    notes_of,
    plain_options,
    rate_from_tuner,
    searches_in,
    stored_state,
)
from snapshot.trainer.record import contents_of

_CLIPPING = ("gradient_clip_val", "gradient_clip_algorithm")
_OF_THE_TRAINING = (*_CLIPPING, ACCUMULATION, "limit_train_batches", "precision")
_HPARAMS = (".hparams", ".hparams_initial")


def _are_alike(first: Edit, second: Edit) -> bool:
    """Whether two numbers have moved by the same factor."""
    are_numbers = all(isinstance(each, int | float) and each for each in (*first, *second))
    return are_numbers and math.isclose(first.new / first.old, second.new / second.old, rel_tol=1e-6)


class Edits:
    """The edits of one restart."""

    def __init__(self, trainer: Trainer, snapshot: Snapshot, script: Script, url: str) -> None:
        self._trainer, self._snapshot, self._script, self._url = trainer, snapshot, script, url
        own, self._states = stored_state(snapshot)
        self._position = HookPosition("fit", str(snapshot.loops.hook))
        self._answers = own.get("_answers", {})
        self._notes = notes = notes_of(snapshot)
        self._now = now = script.settings
        self._earlier = earlier = ScriptSettings(**notes["declared"]) if notes else now  # an older snaptune took none
        self._callbacks = callbacks_by_key(trainer)
        self._averaging = Averaging(snapshot, self._states, self.by_stored_name())
        self._gone = [key for key in earlier.callbacks if key not in now.callbacks]
        if any(key.startswith("GradientAccumulationScheduler") for key in self._gone):  # its last factor goes too
            stored = node_at(contents_of(snapshot).nodes, snapshot.trainer.settings, "object")
            earlier.trainer[ACCUMULATION] = stored.attributes[ACCUMULATION]
        self.changes: list[Change] = []  # once they are known
        self._flags = edits_of(earlier.trainer, now.trainer)
        self._attributes = edits_of(earlier.attributes, now.attributes)
        self._arguments = {
            key: edits_of(earlier.callbacks.get(key, each)["arguments"], each["arguments"])
            for key, each in now.callbacks.items()
        }
        self._is_old = "digests" not in notes  # an older snaptune stored the script's values too, and they stay
        numbers = numbers_held(trainer.lightning_module, trainer.datamodule) if self._is_old else {}
        self._unused = edits_of(earlier.attributes, {name: numbers[name] for name in numbers.keys() - now.attributes})

    def by_stored_name(self) -> dict[str, Any]:
        """Who gets the state of each stored callback, by its name in the snapshot."""
        return {name: self._callbacks.get(key) for key, name in self._earlier.names_of_callbacks.items()}

    def overrule_a_stop(self) -> bool:
        """Whether what has stopped the run has been edited."""
        stoppers = {key: self._states.get(name) or {} for key, name in self._earlier.names_of_callbacks.items()}
        stoppers = {key: state for key, state in stoppers.items() if _has_stopped_early(state)}
        if not stoppers:
            return bool(any(self._arguments.values()) or self._gone or "max_time" in self._flags)
        return all(key in self._gone or self._is_relaxed(key, state) for key, state in stoppers.items())

    def _is_relaxed(self, key: str, state: Values) -> bool:
        edits = self._arguments[key]
        return bool(edits["patience"].new > state["wait_count"] if edits.keys() == {"patience"} else edits)

    def recall_answers(self, recall: Callable[[Values], None]) -> None:
        """Have the searching callbacks apply their stored answers again, and write edited attributes over those."""
        earlier, now, owners = self._earlier, self._now, (self._trainer.lightning_module, self._trainer.datamodule)
        both = earlier.callbacks.keys() & now.callbacks.keys()  # a finder's `state_key` changes with its `epochs`
        new_keys = {earlier.callbacks[key]["state_key"]: now.callbacks[key]["state_key"] for key in both}
        self._script.note_new_numbers()
        before = numbers_held(*owners)
        recall({new_keys.get(key, key): each for key, each in self._answers.items()})
        self._take_as_attributes(edits_of(before, numbers_held(*owners)))
        self._write(now.edited)

    def _take_as_attributes(self, names: Collection[str]) -> None:
        """Have an edit of these numbers replace what a search has made of them."""
        earlier, now = self._earlier, self._now
        for name, numbers in self._numbers().items():
            if name in names and name not in now.attributes:
                now.attributes[name] = numbers.new
                self._attributes |= {name: numbers} if numbers.old != numbers.new else {}
        now.edited = sorted(now.attributes.keys() & {*earlier.edited, *self._attributes})

    def _numbers(self) -> dict[str, Edit]:
        """Each number of the model and the datamodule as the last start and this one began with it, edited or not."""
        old, new = self._earlier.numbers, self._now.numbers
        names = numbers_held(self._trainer.lightning_module, self._trainer.datamodule)
        keys = {name: self._script.baseline.key_of(name) for name in names}
        return {name: Edit(old[key], new[key]) for name, key in keys.items() if key in old and key in new}

    def _holders_of_edited_rates(self) -> list[str]:
        """The numbers that have been edited by the same factor as a rate. A search in mid-run may have changed them."""
        edits = edits_of(self._earlier.configured, self._now.configured).values()
        rates = [each for each in edits if not self._follows_the_size(each)]
        floats = {name: each for name, each in self._numbers().items() if isinstance(each.new, float)}
        return [name for name, each in floats.items() if any(_are_alike(each, rate) for rate in rates)]

    def _put_back_bound_numbers(self) -> None:
        """No snapshot holds a partial's keywords, which a search may have written to."""
        for name, numbers in self._numbers().items():
            left = self._notes.get("bound", {}).get(self._script.baseline.key_of(name), numbers.old)
            if numbers.old == numbers.new != left:
                Attribute(name, self._trainer.lightning_module, self._trainer.datamodule).write(left, force=True)

    @contextmanager
    def around_restore(self, *, is_over: bool) -> Iterator[None]:
        """Refuse what cannot be used, let the block write the rest of the snapshot, and then apply the edits."""
        trainer, earlier, now = self._trainer, self._earlier, self._now
        self._take_as_attributes(self._holders_of_edited_rates())
        settings, rates, sizes = settings_of(trainer), self._rates(), self._sizes()
        has_tuned_size = bool(searches_in(self._answers, "scale_batch_size"))
        length = NewLength(trainer, self._script, earlier, self._notes, sizes, has_tuned_size=has_tuned_size)
        has_its_seed = bool(now.origin) and now.origin == earlier.origin and not self._script.is_another_attempt
        diff = BaselineDiff(
            self._snapshot,
            self._notes,
            self._script.baseline,
            earlier.names_of_callbacks,
            is_longer=length.differs,
            is_seen_to=lambda path: (
                self._is_a_rate(path) or any(each.has_in_its_course(path) for each in length.schedules)
            ),
            has_its_seed=has_its_seed,
            is_planned_anew="train" in sizes and is_ready_made(Stage(trainer, "train").source),
        )
        built = {f"the batch size of `{stage}`": each for stage, each in sizes.items()}
        built |= {self._name_of_rate(key): each for key, each in rates.items()}
        with Ranks(trainer, "callbacks").together(UsageError):
            self._check(diff, built, is_over=is_over)
        self._script.take_back_the_last_attempt(self._snapshot)
        diff.leave_to_the_script()
        self.changes = diff.changes
        yield
        self._put_back_bound_numbers()
        if is_over:  # it stays as it has ended, for a later start that raises its limits
            tell(trainer, f"The run in {self._url} has finished, by the limits that it has now. Nothing is trained.")
            return
        share_lambdas(trainer)
        self._averaging.follow(trainer)
        self._write(self._attributes)
        self._use_callbacks()
        self._use_rates(rates)
        self._use_options()
        self._forget_old_plateaus()
        for name in self._flags.keys() & _CLIPPING:
            change_setting(trainer, name, settings[name])
        length.follow(self._position)
        self._announce(diff.changes, built, is_postponed=length.is_postponed)

    def _is_a_rate(self, path: str) -> bool:
        """Whether a scheduler or an optimizer keeps a group's rate here at both starts, or the slopes to the rates."""
        baseline = self._script.baseline
        if path.endswith(".warmup_steps"):
            return path.removesuffix("warmup_steps") + "base_values" in baseline.seen
        if not (path.startswith(OPTIMIZERS) and NAME_OF_A_PEAK.search(path)):
            return False
        old, new = self._notes.get("digests", {}).get(baseline.key_of(path)), baseline.seen[path].digest
        return old in map(repr, self._earlier.rates.values()) and new in map(repr, self._now.configured.values())

    def _name_of_rate(self, key: str) -> str:
        optimizer, group = key.split()
        if self._trainer.optimizers[1:]:
            return f"the rate of group {group} of optimizer {optimizer}"
        return f"the rate of group {group}" if len(self._now.rates) > 1 else "the rate"

    def _rates(self) -> dict[str, Edit]:
        """A tuned rate holds until the script's own is edited, and so the rates in use are handed on."""
        earlier, now = self._earlier, self._now
        is_tuned = searches_in(self._answers, "lr_find") or rate_from_tuner(self._trainer)
        if is_tuned and self._attributes.keys().isdisjoint(USUAL_NAMES):
            now.rates = {key: earlier.rates.get(key, rate) for key, rate in now.rates.items()}
            for key, edit in edits_of(earlier.configured, now.configured).items():
                if key in now.rates:
                    now.rates |= self._rates_after(key, edit)
        return edits_of(earlier.rates, now.rates)

    def _rates_after(self, key: str, edit: Edit) -> Values:
        """An edit of one group undoes a search for all the groups that it has scaled together with that one."""
        if self._follows_the_size(edit):
            return {key: moved(self._now.rates[key], *edit)}
        tuned = edits_of(self._earlier.configured, self._earlier.rates)
        together = (each for each in tuned if key in tuned and _are_alike(tuned[each], tuned[key]))
        return {each: self._now.configured[each] for each in (key, *together) if each in self._now.configured}

    def _follows_the_size(self, rate: Edit) -> bool:
        """Whether a rate has moved with an edited batch size or its root. It then keeps what the run has made of it."""
        size = self._sizes().get("train")
        scaled = [rate.old * (size.new / size.old) ** power for power in (1, 0.5)] if size else []
        return any(math.isclose(rate.new, each, rel_tol=1e-6) for each in scaled)

    def _sizes(self) -> dict[str, Edit]:
        """A tuned size holds until the script's own is edited. Under any name, that is a whole number."""
        is_edited = any(type(self._now.attributes[name]) is int for name in self._now.edited)
        if searches_in(self._answers, "scale_batch_size") and not is_edited:
            return {}
        return {stage: each for stage, each in edits_of(self._earlier.sizes, self._now.sizes).items() if all(each)}

    def _past_unfreezes(self) -> dict[str, Edit]:
        """The edits that come too late. Finetuning's own strategies make up for an unfreeze that they have missed."""
        has_begun = is_inside_epoch(self._position) or self._position.hook == "on_train_epoch_start"
        epochs = cast(int, self._snapshot.loops.current_epoch) + has_begun
        too_late = {}
        for key, now in self._now.callbacks.items():
            earlier = now | self._earlier.callbacks.get(key, {})
            old, new = ([thaw for thaw in each["thaws"] if thaw[0] < epochs] for each in (earlier, now))
            catches_up = isinstance(getattr(self._callbacks[key], "strategy", None), list | tuple)
            if old != (new[: len(old)] if catches_up else new):
                too_late[f"what {key} unfreezes before epoch {epochs}"] = Edit(str(old), str(new))
        return too_late

    def _with_new_state(self) -> dict[str, Edit]:
        """The options that are switched on, and need a state which torch's optimizers make only in their first step."""
        found: dict[str, Edit] = {}
        for old, new in zip(self._earlier.options, self._now.options, strict=False):
            for name, edit in (pair for edits in map(edits_of, old, new) for pair in edits.items()):
                needs_state = name in ("amsgrad", "centered") or (name == "momentum" and "centered" in new[0])
                found |= {f"the optimizer's `{name}`": edit} if needs_state and not edit.old else {}
        return found

    def _check(self, diff: BaselineDiff, built: dict[str, Edit], *, is_over: bool) -> None:
        if unusable := edits_of(self._earlier.built, self._now.built) | self._past_unfreezes() | self._with_new_state():
            raise UsageError(
                f"The run in {self._url} cannot go on with these edits: {_said([], unusable)}. Undo them, or give "
                "AutoResume another `url` for a new run."
            )
        if (renumbered := self._script.baseline.renumbered) and (following := diff.of_other_numbers()):
            raise UsageError(
                f"The run in {self._url} cannot go on: {listing(renumbered)} has its words in another order than at "
                f"the last start, and {_said(following, {})} may have been made by that. The order of a set differs in "
                "each process. Use `sorted(...)`, and give AutoResume another `url` for a new run."
            )
        origin = edits_of(self._earlier.origin, self._now.origin)
        if is_over:
            built = built | {name: each for name, each in self._flags.items() if name in _OF_THE_TRAINING}
            others = _said(diff.of_another_run(), self._attributes | built | origin)
        else:
            self._averaging.check(self._url)
            seed = {name: each for name, each in origin.items() if name == "the seed"}
            weights = Edit(self._earlier.largest_weight, self._now.largest_weight)
            is_swapped = weights.old not in ("", weights.new) and diff.renames_the_pretrained_model()
            swap = {"the pretrained model": weights} if is_swapped else {}
            others = _said(diff.of_another_fold_or_seed(), seed | swap)
        if not others and self._earlier.split:
            is_seeded = bool(self._now.origin) and not (origin or self._script.is_another_attempt)
            if self._script.split().is_another_fold(self._earlier.split, is_seeded=is_seeded):
                others = "its fold, as it trains on the samples that the stored run holds out"
        if others and self._script.is_passing:
            raise UsageError(
                f"The run in {self._url} has gone on to a later fit, and these edits would change one that has ended: "
                f"{others}. Make them between the fits, or give AutoResume another `url` for a new run."
            )
        if others:
            remedy = "raise the limit or the patience that has stopped it" if is_over else "undo that"
            raise UsageError(
                f"{self._url} holds {'a finished run' if is_over else 'a run'}, and this is another: it differs in "
                f"{others}. Give each run a `url` of its own. To go on with the stored one, {remedy}."
            )
        if diff.replaces_the_data() and self._trainer.enable_validation:
            Stage(self._trainer, "val").build()
            if self._script.split().validates_on_trained(self._earlier.split):
                raise UsageError(
                    f"The run in {self._url} cannot go on with this data: it is split anew, so the run would "
                    "validate on samples that it has trained on. Keep each sample on its side of the split, or give "
                    "AutoResume another `url` for a new run."
                )

    def _use_callbacks(self) -> None:
        for key, callback in self._callbacks.items():
            for name in self._arguments[key] if self._is_old else ():
                setattr(callback, name if name in vars(callback) else f"_{name}", self._arguments[key][name].new)
            if not self._trainer.should_stop and hasattr(callback, "stopped_epoch"):
                callback.stopped_epoch = 0
        follow_lower_top_k(self._trainer)

    def _use_rates(self, rates: dict[str, Edit]) -> None:
        """Scale each group by its own edit, as the script may give each a rate of its own."""
        trainer, last_move = self._trainer, (1.0, 1.0)
        for number, optimizer in enumerate(trainer.optimizers):
            is_lowered = any(isinstance(each, ReduceLROnPlateau) for each in schedulers_of(trainer, optimizer))
            moves: list[tuple[float, float]] = []
            for index, top in enumerate(tops := nominal_rates(trainer, optimizer)):
                if (edit := rates.get(f"{number} {index}")) is not None:
                    moves.append((edit.old if is_lowered or self._follows_the_size(edit) else top, edit.new))
                elif f"{number} {index}" in self._now.rates:
                    moves.append((1.0, 1.0))
                else:  # a group that was added in mid-run goes with one at the same rate, or else with the first
                    alike = (move for move, other in zip(moves, tops, strict=False) if math.isclose(top, other))
                    moves.append(next(alike, moves[0]))
            if any(old != new for old, new in moves):
                scale_rates(trainer, optimizer, moves)
                last_move = moves[-1]
            renew_slopes(schedulers_of(trainer, optimizer))
        move_backbone_rate(trainer, *last_move)

    def _use_options(self) -> None:
        """Pass an edit such as of the weight decay on to the groups that have been added with the old value."""
        edited = []
        for number, (old, new) in enumerate(zip(self._earlier.options, self._now.options, strict=False)):
            outdated = [(name, edit.old) for edits in map(edits_of, old, new) for name, edit in edits.items()]
            _, *groups = plain_options(self._trainer.optimizers[number])
            for index in range(len(new) - 1, len(groups)):
                edited += [(number, index, name) for name, value in groups[index].items() if (name, value) in outdated]
        follow_options(self._trainer, edited)

    def _forget_old_plateaus(self) -> None:
        """The best score so far says nothing of another monitor."""
        paths = {change.path for change in self.changes}
        for number, config in enumerate(self._trainer.lr_scheduler_configs):
            is_edited = paths & {f"schedulers[{number}].monitor", f"schedulers[{number}].scheduler.mode"}
            if is_edited and isinstance(config.scheduler, ReduceLROnPlateau):
                config.scheduler.best, config.scheduler.num_bad_epochs = config.scheduler.mode_worse, 0

    def _write(self, names: Iterable[str]) -> None:
        """Give attributes the script's own values. Only `untuned` has a tuple or a class as the script gave it."""
        for name in names:
            value = self._script.untuned.get(name, self._now.attributes[name])
            Attribute(name, self._trainer.lightning_module, self._trainer.datamodule).write(value, force=True)

    def _announce(self, changes: list[Change], built: dict[str, Edit], *, is_postponed: bool) -> None:
        trainer, edits = self._trainer, self._attributes | built | self._flags
        new = [_as_new(key, each) for key, each in self._callbacks.items() if key not in self._earlier.callbacks]
        # Writing an edited attribute over a search's answer has changed its holders too.
        named = [each for each in changes if each.is_used and not (self._attributes and each.path.endswith(_HPARAMS))]
        if used := "; ".join(filter(None, [_said(named, edits), *new])):
            later = " These loaders get their new size with the next epoch." if is_postponed else ""
            tell(trainer, f"The run goes on with these edits: {used}.{later}")
        written = {(repr(old), repr(new)) for old, new in edits.values()}
        if kept := _said(
            [each for each in changes if not each.is_used and (each.old, each.new.digest) not in written], {}
        ):
            tell(trainer, f"This start's values are not used for {kept}. The run has changed or drawn its own.")
        if renumbered := self._script.baseline.renumbered:
            tell(trainer, f"{listing(renumbered)} has been put back in the order that the run has trained with.")
        unused = [f"{key} is gone, and its state is dropped" for key in self._gone]
        unused += [f"{name} stays {old!r}, and is not {new!r}" for name, (old, new) in self._unused.items()]
        if unused and trainer.is_global_zero:
            warn(f"The script has changed since the run in {self._url} began: {listing(unused, 30)}.")


def _said(changes: list[Change], edits: dict[str, Edit]) -> str:
    """Name each edit once, however many places hold it. A string may be a secret, and is not quoted."""
    named: dict[object, dict[str, str]] = {}  # by the old and the new value, and then by the name of an argument
    for change in changes:
        alike, name = named.setdefault((change.old, change.new.digest), {}), readable(change.path).rpartition(".")[2]
        if not alike or (change.new.is_argument and change.path.startswith(OWNERS)):
            alike.setdefault(name.lstrip("_"), str(change))
    for name, (old, new) in edits.items():
        before, after = (float(f"{each:.6g}") if isinstance(each, float) else each for each in (old, new))
        text = name if isinstance(new, str) else f"{name} from {before!r} to {after!r}"
        named.setdefault(name if name in SETTINGS else (repr(old), repr(new)), {name: text})
    return listing([text for alike in named.values() for text in alike.values()], 30)


def _as_new(key: str, callback: Any) -> str:
    searches_only_at_the_start = hasattr(callback, "_records") and getattr(callback, "epochs", ()) is None
    advice = ", and needs `epochs=` to search in a run that has begun" if searches_only_at_the_start else ""
    return f"{key} is new{advice}"


def _has_stopped_early(state: Values) -> bool:
    """Whether this is the state of an EarlyStopping that has stopped the run, in epoch 0 too."""
    if not {"stopped_epoch", "wait_count", "patience"} <= state.keys():
        return False
    return bool(state["stopped_epoch"] or state["wait_count"] >= max(1, state["patience"]))
