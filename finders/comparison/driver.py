"""One comparison on one rank: check the candidates, race them within the budget, and put the outcome into words."""

import math
from collections.abc import Iterator
from typing import Any

import attrs

from finders.common.curves import in_trials_of, label_of, percent
from finders.common.errors import SearchError
from finders.common.finder import Aims
from finders.common.report import portable, summary_of
from finders.comparison.options import CompareOptions
from finders.comparison.result import Comparison
from finders.comparison.runner import SettingsRunner
from finders.comparison.search import SHORTEST, Race, Round, cost_of, least_budget, rounds_for
from finders.trial.driver import Driven
from finders.trial.player import RunTrial
from finders.trial.runs import OverBudget
from finders.trial.session import Session
from finders.trial.stopping import OutOfTime
from snapshot import UsageError
from snapshot.interface import listing
from snapshot.live.run_state import is_inside_epoch


class CompareDriver(Driven[Comparison]):
    finder, title = "compare", "Comparing settings"

    def __init__(self, options: CompareOptions, aims: Aims, to_apply: bool) -> None:
        self._options, self._aims, self._to_apply = options, aims, to_apply
        self._trials: list[RunTrial] = []
        self._race = Race(self._run, self._check_effects)

    def run(self, session: Session) -> Comparison:
        self._session, self._runner = session, SettingsRunner(session, self._aims)
        self._runner.check(self._options.candidates)
        self._candidates = self._distinct()
        if self._to_apply:
            self._check_can_apply()
        try:
            self._runner.measure_run()
            self._try_each_setting_alone()
            self._rounds = self._plan()
            self._race.run(self._rounds)
        except OutOfTime:
            return self._result(cut_short=True)
        except OverBudget:  # a run that stops early has taken longer than the user's own
            pass
        if self._trials and all(each.diverged for each in self._trials):
            raise SearchError("Every trial diverged, that of the current values too. Check the rate and the data.")
        return self._result(cut_short=False)

    def best_so_far(self) -> str | None:
        return summary_of(self._result(cut_short=True)) if self._trials else None

    def _distinct(self) -> list[dict[str, Any]]:
        """Return what each candidate changes, without duplicates. The current values come first, as an empty dict."""
        runner = self._runner
        distinct: dict[str, dict[str, Any]] = {repr({}): {}}
        for candidate in self._options.candidates:
            changes = {name: candidate[name] for name in sorted(runner.differences({}, candidate))}
            distinct.setdefault(repr(portable(changes)), changes)
        if len(distinct) < 2:
            raise UsageError(f"The candidates are only the current values, {label_of(runner.current)}. Add others.")
        return list(distinct.values())

    def _check_can_apply(self) -> None:
        runner = self._runner
        if self._session.is_resumed:
            raise UsageError(
                f"ckpt_path={self._options.ckpt_path!r} would overwrite the answer in the optimizer when the fit "
                "resumes. Call `Tuner.compare` from `on_train_epoch_start` of that fit, or use `finders.compare`."
            )
        if runner.made_by_setup:
            raise UsageError(
                f"{listing(runner.made_by_setup)} exists only after `setup`, so an answer could not be applied before "
                "the fit. Have `setup` read it from an attribute, and name that one."
            )
        if is_inside_epoch(self._session.request.moment) and self._session.into_epoch < 1:
            epochs = {runner.runs.length(each).epoch for each in self._candidates}
            if len(epochs) > 1:
                raise UsageError(
                    "The candidates differ in the batches of an epoch, and this epoch is half done. Compare them in "
                    "`on_train_epoch_start`."
                )

    def _try_each_setting_alone(self) -> None:
        """Run a few steps with and without each setting, unless two candidates already differ in it alone."""
        runner, candidates = self._runner, self._candidates
        for name in runner.current:
            without = {repr(portable(_without(name, each))) for each in candidates}
            setting_it = next((each for each in candidates if name in each), None)
            if setting_it is not None and len(without) == len(candidates):
                runner.run(setting_it, SHORTEST)
                runner.run(_without(name, setting_it), SHORTEST)

    def _check_effects(self) -> None:
        """Refuse a setting that changes nothing. It may only matter late, so it first gets the longest trials."""
        effects, tried = self._runner.effects, []
        while (pair := effects.doubtful()) is not None:
            if pair in tried:
                break
            tried.append(pair)
            for settings in pair:
                self._runner.run(settings, self._rounds[-1].share)
        effects.check()

    def _plan(self) -> list[Round]:
        runs, count = self._runner.runs, len(self._candidates)
        spent, least = runs.spent(), least_budget(count, self._cost)
        if self._aims.budget is None:
            runs.budget = max(runs.budget, spent + 1.01 * least)
        rounds = rounds_for(count, runs.budget - spent, self._cost)
        if rounds is None:
            raise UsageError(
                f"budget={runs.budget:g} is too small for {count} candidates, the current values among them. Give "
                f"{math.ceil(101 * (spent + least)) / 100:g} or more, or fewer candidates."
            )
        if not runs.has_an_end:  # a whole trial would never end
            rounds = [attrs.evolve(each, share=min(each.share, 0.999)) for each in rounds]
        plan = ", then ".join(f"{each.count} for {percent(each.share)}" for each in rounds)
        runs.announce(f"Comparing candidates by {runs.judge.name}: {plan} of the run", cost_of(rounds, self._cost))
        return rounds

    def _cost(self, share: float) -> float:
        return 1.0 if share == 1 else self._runner.runs.cost(share)

    def _run(self, number: int, share: float, on_other_batches: bool) -> float:
        runner = self._runner
        if not runner.runs.can_afford(self._cost(share)):
            raise OverBudget
        trial = runner.run(self._candidates[number], share, 1 if on_other_batches else None)
        if not on_other_batches:
            self._trials.append(attrs.evolve(trial, settings=runner.current | trial.settings))
        return runner.runs.judge.as_loss(trial.score)

    def _result(self, *, cut_short: bool) -> Comparison:
        race, runner = self._race, self._runner
        return Comparison(
            runner.current,
            self._candidates[race.best],
            self._reason(),
            tried=race.rival is not None or len(self._trials) > 1,
            trials=tuple(self._trials),
            cut_short=cut_short,
            monitor=runner.runs.judge.monitor,
            maximize=runner.runs.judge.maximize,
            noise=race.noise,
            within_noise=race.is_within_noise,
            drift=runner.drift,
        )

    def _reason(self) -> str:
        race, judge = self._race, self._runner.runs.judge
        if race.rival is None:
            return "Yours stay, as the others diverged." if race.losses.keys() - {0} else "No other values were tried."
        own, other, trials = race.losses[0], race.losses[race.rival], in_trials_of(race.share)
        if race.best:
            verdict = f"{trials.capitalize()}: {judge.versus(other, own)} with yours."
        else:
            scores = f"{judge.versus(own, other)} with {label_of(self._candidates[race.rival])}"
            verdict = f"Yours are as good as any tried: {scores}, {trials}."
        return " ".join([verdict, *self._on_the_noise()]) + judge.excuse

    def _on_the_noise(self) -> Iterator[str]:
        race = self._race
        if race.noise is None:
            if race.losses[0] < math.inf:
                yield "The noise was not measured."
        elif race.noise == math.inf:
            yield "On other batches, one of the two diverged."
        else:
            verdict = "within" if race.is_within_noise else "more than"
            yield f"The gap of {abs(race.lead):.3g} is {verdict} the noise of {race.noise:.3g}, as other batches show."
            others = (each for each in race.losses if each not in (0, race.rival))
            close = [each for each in others if race.losses[each] - race.losses[race.best] <= race.noise]
            if close:
                labels = (label_of(self._runner.current | self._candidates[each]) for each in close)
                yield f"Also within the noise of the answer: {'; '.join(labels)}."


def _without(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {other: settings[other] for other in sorted(settings) if other != name}
