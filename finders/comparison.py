"""`compare`: its arguments, its policy and its result. Short trials rank the candidates, and whole runs decide."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs

from finders.budget import LEEWAY, Budget, OverBudget
from finders.candidates import (
    Candidates,
    changes_in,
    checked_candidates,
    current_values,
    refuse_a_finished_run,
    refuse_idle_settings,
    sizes_of_validation,
)
from finders.decide import ENDED_EARLY, Decision, estimate_as
from finders.race import Race, Rung, cost_of, rounds_for
from finders.results import (
    ROLES,
    SHORTEST,
    Line,
    Report,
    RunTrial,
    SearchError,
    Table,
    details_of,
    draw_curves,
    in_trials_of,
    label_of,
    percent,
    portable,
    shown,
)
from finders.search import INTERRUPTIONS, Aims, Call, Options, TimeLimit, search
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Url, listing
from snapshot.live.apply import Values
from snapshot.live.attribute import Attribute
from snapshot.live.run_state import Request, is_inside_epoch, request_for
from snapshot.live.side_effects import WHY_UNTRIED, is_trial_or_replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FOR_THE_RACE = 0.1  # of the budget, at least, beside more than two whole runs
_AS_PLANNED = 0.8  # of the race's part. The rest is for candidates whose trials cost more, as with a larger batch
_ALSO_AT_OWN_SIZE = "the others had to win at yours too. To compare them freely, give validation a size of its own."
_STEPS_TO_MATTER = 100  # that a setting gets to show an effect, or a third of the run if that is less


@attrs.frozen(repr=False)
class Comparison(Report):
    """The best of some settings, and the evidence for it.

    Attributes:
        current: The values that the settings had.
        changes: Those that the answer gives another value. Empty if the current ones are as good as any.
        reason: Why this answer, in a sentence or two.
        tried: False if no other values were run.
        trials: In the order in which they were run. Scores compare only at an equal `share`.
        cut_short: Whether `time_limit` ended the search.
        monitor: What the trials were judged by, if not the training loss.
        noise: How far the gap between the current values and the best others shrank on other batches, and at least a
            tenth of how far the score itself did.
        within_noise: Whether that gap is no larger than this.
        verified: Whether whole runs decided. If not, a change is an estimate.
    """

    current: dict[str, Any]
    changes: dict[str, Any]
    reason: str
    tried: bool = True
    trials: tuple[RunTrial, ...] = ()
    cut_short: bool = False
    monitor: str | None = None
    maximize: bool = False
    noise: float | None = None
    within_noise: bool = False
    verified: bool = False

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Comparison":
        result: Comparison = super().from_dict(fields)
        worst = -math.inf if result.maximize else math.inf
        trials = (each if math.isfinite(each.score) else attrs.evolve(each, score=worst) for each in result.trials)
        return attrs.evolve(result, trials=tuple(trials))

    def suggestion(self) -> dict[str, Any]:
        """A value for each setting that was compared."""
        return self.current | self.changes

    def _answer(self) -> dict[str, Any]:
        return self.suggestion()

    def _before(self) -> dict[str, Any]:
        return self.current

    def _deciding_runs(self) -> Table:
        heading, *rows = self._table()
        return [heading, *(row for row in rows if row[len(self.current)] == rows[0][len(self.current)])] if rows else []

    def _summary(self) -> str:
        return f"Settings: {label_of(self.suggestion())}{self._mark}. {self.reason}"

    def _table(self) -> Table:
        rows = [(*self.current, "share", "steps", self.monitor or "training loss", "")]
        for each in self._ranked():
            values = [shown(each.settings[name]) for name in self.current]
            score = "diverged" if each.diverged else f"{each.score:.5g}"
            remark = ", ".join(filter(None, [ROLES.get(self._role(each)), "stopped" if each.stopped else None]))
            rows.append((*values, percent(each.share), str(each.steps), score, remark))
        return rows

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        """Draw the curve of every trial, with the last round's leaders in colour."""
        ranked = self._ranked()
        roles = [self._role(each) for each in ranked if each.share == ranked[0].share]
        if "" in roles:
            roles[roles.index("")] = "next"
        pairs = itertools.zip_longest(ranked, roles)
        lines = [Line(label_of(each.settings), each.curve, role or "") for each, role in pairs]
        draw_curves(ax, lines, self.monitor, f"Suggestion: {label_of(self.suggestion())}" if suggest else "")

    def _ranked(self) -> list[RunTrial]:
        """The trials from the longest, and among those of one length from the best."""
        sign = -1 if self.maximize else 1
        return sorted(self.trials, key=lambda trial: (-trial.share, trial.diverged, sign * trial.score))

    def _role(self, trial: RunTrial) -> str:
        if portable(trial.settings) == portable(self.current):
            return "yours"
        return "best" if portable(trial.settings) == portable(self.suggestion()) else ""


@attrs.frozen(kw_only=True)
class CompareOptions(Options):
    """The arguments of a comparison, checked."""

    name, title, result_class = "compare", "best settings", Comparison

    candidates: tuple[dict[str, Any], ...] = attrs.field(default=None, converter=checked_candidates)
    monitor: str | None = None
    maximize: bool | None = None
    budget: float | None = None

    def __attrs_post_init__(self) -> None:
        Aims(self.budget, self.monitor, self.maximize)

    @property
    def has_a_budget(self) -> bool:
        return True

    def attributes(self, request: Request) -> dict[str, str]:
        return {name: name for each in self.candidates for name in each}

    def values(self, result: Comparison) -> Values:
        """The changes as the user gave them. A stored result has a list for a tuple, and text for a class."""
        given = [pair for each in self.candidates for pair in each.items()]
        return {
            name: next((each for key, each in given if key == name and portable(each) == portable(value)), value)
            for name, value in result.changes.items()
        }

    def find(self, request: Request, call: Call) -> Comparison:
        attributes = [Attribute(name, request.model, request.datamodule) for name in self.attributes(request)]
        current = {each.name: each.value() for each in attributes if each.exists}
        if is_trial_or_replay(request.trainer):
            return Comparison(current, {}, f"They are the current values: {WHY_UNTRIED}", tried=False)
        aims = attrs.evolve(call.aims.monitoring(self.monitor, self.maximize), budget=self.budget or call.aims.budget)
        return search(request, functools.partial(_Comparing, self, current, aims.budget, call.applies), self, aims)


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
            validation loss, or else the training loss.
        maximize: Whether more of the monitor is better. By default, as that callback or its name has it.
        budget: The most that the comparison may cost, in runs. By default 4, and 10,000 steps for a long run.
        time_limit: End with the best so far after this many seconds, or a time as `max_time` takes it.
        ckpt_path: Compare from this checkpoint on.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if it does not fit.

    Raises:
        UsageError: For a bad argument, an attribute that does not exist, or one that changes nothing.
        SearchError: If every trial diverges.
    """
    options = CompareOptions(**CompareOptions.among(locals()))
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule)
    return options.find(request, Call())


class _Comparing:
    """Checks the candidates, races them in shortened runs, and has the best meet the user's values in whole ones."""

    def __init__(
        self, options: CompareOptions, known: dict[str, Any], runs: float | None, applies: bool, session: Session
    ) -> None:
        self._session, self._runs = session, runs
        self._current = current_values(session, options.candidates, known)
        changes = [{}, *(changes_in(each, self._current) for each in options.candidates)]
        self._candidates = list({repr(portable(each)): each for each in changes}.values())  # the user's come first
        if len(self._candidates) < 2:
            raise UsageError(f"The candidates are only the current values, {label_of(self._current)}. Add others.")
        if applies:
            self._check_can_apply(options, [name for name in self._current if name not in known])
        self._race, self._trials = Race(self._run), list[RunTrial]()
        self._decision: Decision[int] | None = None
        self._for_two_runs = 0.0  # of the budget, which the race must leave once each candidate has been tried

    def __iter__(self) -> Iterator[Comparison]:
        session, race = self._session, self._race
        yield self._result(ENDED_EARLY)
        refuse_a_finished_run(session)
        self._budget = budget = Budget(session, {}, self._runs, is_racing=True)
        self._plan()  # a budget that is too small is refused before it is spent
        refuse_idle_settings(session, self._candidates, min(1 / 3, _STEPS_TO_MATTER / budget.steps))
        session.shared_size = sizes_of_validation(session, self._candidates, self._current)
        is_tight = budget.whole_runs() <= len(self._candidates)
        self._decision = Decision(budget, self._candidates.__getitem__, 0, stops_losers=is_tight)
        rounds = self._plan()
        plan = ", then ".join(f"{each.candidates} for {percent(each.share)}" for each in rounds)
        budget.announce(f"Comparing candidates, {plan} of the run,")
        try:
            with suppress(OverBudget):  # a run that stops early may take longer than the user's own
                race.run(rounds)
            with suppress(OverBudget):
                self._run_whole()
        except INTERRUPTIONS:
            yield self._result(ENDED_EARLY)
            raise
        if self._trials and all(each.diverged for each in self._trials):
            raise SearchError("Every trial diverged, that of the current values too. Check the rate and the data.")
        yield self._result(budget.why_unverified)

    def _run_whole(self) -> None:
        """Run the user's values and as many others as the budget buys, unless the race has ended with whole runs."""
        if self._race.rival is None or self._race.share == 1 or self._budget.whole_runs(spare=-LEEWAY) < 2:
            return
        self._run(0, 1.0, False)
        for number in self._race.rivals_in_turn(self._differences):
            self._run(number, 1.0, False)
            if self._budget.whole_runs() < 2:
                return

    def _differences(self, first: int, second: int) -> int:
        one, other = (self._current | self._candidates[each] for each in (first, second))
        return len(changes_in(one, other))

    def _check_can_apply(self, options: CompareOptions, made_by_setup: list[str]) -> None:
        session = self._session
        if session.is_resumed:
            raise UsageError(
                f"ckpt_path={options.ckpt_path!r} would overwrite the answer in the optimizer when the fit "
                "resumes. Call `Tuner.compare` from `on_train_epoch_start` of that fit, or use `finders.compare`."
            )
        if made_by_setup:
            raise UsageError(
                f"{listing(made_by_setup)} exists only after `setup`, so an answer could not be applied before "
                "the fit. Have `setup` read it from an attribute, and name that one."
            )
        is_half_done = is_inside_epoch(session.request.position) and session.lengths.into_epoch < 1
        if is_half_done and len({session.lengths.of(each).epoch for each in self._candidates}) > 1:
            raise UsageError(
                "The candidates differ in the batches of an epoch, and this epoch is half done. Compare them in "
                "`on_train_epoch_start`."
            )

    def _plan(self) -> list[Rung]:
        """The rounds of the race. They leave room for whole runs, which tell far more, unless the first is of such."""
        budget, count = self._budget, len(self._candidates)
        least = cost_of([Rung(count, SHORTEST)], budget.cost)
        if self._runs is None:
            budget.runs = max(budget.runs, budget.spent() + 1.01 * least)
        rounds = rounds_for(count, budget.left(), budget.cost)
        if rounds is None:
            raise UsageError(
                f"budget={budget.runs:g} is too small for {count} candidates, the current values among them. Give "
                f"{math.ceil(101 * (budget.spent() + 2 * least)) / 100:g} or so, or fewer candidates."
            )
        leaves_room = rounds[0].share < 1 and budget.whole_runs(spare=least) >= 2
        self._for_two_runs = budget.to_spare_for(2, least) if leaves_room else 0.0
        if leaves_room:
            for_all = budget.to_spare_for(count, max(least, _FOR_THE_RACE * budget.left()))
            rest = budget.left() - max(self._for_two_runs, for_all)
            rounds = rounds_for(count, max(least, _AS_PLANNED * rest), budget.cost) or rounds
        if leaves_room or not budget.has_an_end:  # where a whole trial would never end
            rounds = [each._replace(share=min(each.share, 0.99)) for each in rounds]
        return rounds

    def _run(self, number: int, share: float, on_other_batches: bool) -> float:
        if share == 1 and not on_other_batches and self._decision is not None:
            trial, loss = self._decision.run(number), self._decision.loss(number)
        else:
            spare = self._for_two_runs if len(self._trials) >= len(self._candidates) else 0.0
            trial = self._budget.shortened(self._candidates[number], share, 1 if on_other_batches else None, spare)
            loss = self._session.monitor.as_loss(trial.score)
        if not on_other_batches:
            self._trials.append(attrs.evolve(trial, settings=self._current | trial.settings))
        return loss

    def _result(self, why_unverified: str) -> Comparison:
        race, monitor, decision = self._race, self._session.monitor, self._decision
        best, reason = race.best, self._reason()
        has_whole_runs = decision is not None and monitor.metric is not None and decision.rival is not None
        if decision is not None and has_whole_runs and (race.share < 1 or decision.ends_worse(best)):
            best, reason = self._by_whole_runs(decision)
        elif best:
            why = self._budget.why_the_fit_may_differ if has_whole_runs else why_unverified
            if why:
                reason += f" {estimate_as(why)}"
        elif race.rival is not None and not has_whole_runs and race.share < 1:
            reason += f" Whole runs might show otherwise, but {why_unverified}."
        if any(details_of(each).size_bias for each in self._trials):
            reason += f" {monitor.name} depends on validation's batch size, so {_ALSO_AT_OWN_SIZE}"
        return Comparison(
            self._current,
            self._candidates[best],
            reason + monitor.excuse,
            tried=race.rival is not None or len(self._trials) > 1,
            trials=tuple(self._trials),
            monitor=monitor.metric,
            maximize=monitor.maximize,
            noise=race.noise,
            within_noise=race.is_within_noise and not best,
            verified=decision is not None and has_whole_runs and decision.is_verified,
        )

    def _by_whole_runs(self, decision: Decision[int]) -> tuple[int, str]:
        """The answer, and the reason for it. The race's noise is that of its own pair, and of its short trials."""
        race, lead = self._race, decision.lead
        if race.is_within_noise and 0 < lead <= race.luck < math.inf:
            gap = f"the best of the others gains {lead:.3g} in a whole run, which is well within the noise of a seed"
            return 0, f"Yours are as good as any tried: {gap}."
        best = (decision.rival or 0) if lead > 0 else 0
        on_the_noise = next(self._on_the_noise(), "") if best == race.best else ""
        return best, f"{decision.reason(best)} {on_the_noise}".strip()

    def _reason(self) -> str:
        race, monitor = self._race, self._session.monitor
        if race.rival is None:
            return "Yours stay, as the others diverged." if race.losses.keys() - {0} else "No other values were tried."
        own, other, trials = race.losses[0], race.losses[race.rival], in_trials_of(race.share)
        if race.best:
            verdict = f"{trials.capitalize()}: {monitor.versus(other, own)} with yours."
        else:
            scores = f"{monitor.versus(own, other)} with {label_of(self._candidates[race.rival])}"
            verdict = f"Yours are as good as any tried: {scores}, {trials}."
        return " ".join([verdict, *self._on_the_noise()])

    def _on_the_noise(self) -> Iterator[str]:
        race = self._race
        if race.noise is None:
            if race.losses[0] < math.inf:
                yield "The noise was not measured."
        elif race.noise == math.inf:
            yield "On other batches, one of the two diverged."
        else:
            verdict = "within" if race.is_within_noise else "more than"
            gap = f"The gap of {abs(race.lead):.3g} {in_trials_of(race.share)}"
            yield f"{gap} is {verdict} the noise of {race.noise:.3g}, as other batches show."
            others = (each for each in race.losses if each not in (0, race.rival))
            close = [each for each in others if race.losses[each] - race.losses[race.best] <= race.noise]
            if close:
                labels = (label_of(self._current | self._candidates[each]) for each in close)
                yield f"Also within the noise of the answer: {'; '.join(labels)}."
