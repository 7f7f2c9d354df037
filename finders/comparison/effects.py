"""Notice a setting that changes nothing. Trials are deterministic, so it shows as two trials that went alike."""

import itertools
from collections.abc import Callable

import attrs

from finders.trial.player import RunTrial, Settings, losses_of
from snapshot import UsageError
from snapshot.interface import listing


@attrs.frozen
class _Seen:
    settings: Settings
    share: float
    course: int


class Effects:
    """Records how each trial went. `differences` gives the names in which two trials' settings differ."""

    def __init__(self, differences: Callable[[Settings, Settings], list[str]]) -> None:
        self._differences = differences
        self._seen: list[_Seen] = []

    def note(self, trial: RunTrial, groups: object) -> None:
        """Record a trial. A value that reaches `groups`, the optimizers' options, is in use even if it rounds away."""
        if not trial.diverged:
            course = hash(repr((trial.share, trial.curve, losses_of(trial), groups)))
            self._seen.append(_Seen(trial.settings, trial.share, course))

    def doubtful(self) -> tuple[Settings, Settings] | None:
        """Return the settings of two trials that went alike, unless others show that their difference matters."""
        if len({each.course for each in self._seen}) == len(self._seen):
            return None
        matters, alike = set[frozenset[str]](), []
        for first, second in itertools.combinations(self._seen, 2):
            names = frozenset(self._differences(first.settings, second.settings))
            if names and first.course == second.course:
                alike.append((names, (first.settings, second.settings)))
            elif names and first.share == second.share:
                matters.add(names)
        alike.sort(key=lambda each: len(each[0]))
        return next((pair for names, pair in alike if not any(each <= names for each in matters)), None)

    def check(self) -> None:
        if (pair := self.doubtful()) is None:
            return
        self._seen.pop()  # a caller may go on with other settings
        raise UsageError(
            f"Setting {listing([f'`{name}`' for name in self._differences(*pair)])} changed nothing: the trials' "
            "curves are identical. `__init__` may have used it up, or the loader or the optimizer may be ready-made. "
            'Read it where it is needed, or name the place that it was given to, such as "dropout.p".'
        )
