"""What every finder does around its search: start the ranks, open a session, show progress, and answer Ctrl-C."""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

from finders.common.options import Options
from finders.trial.progress import progress_bar, telling_if_interrupted
from finders.trial.session import Session
from finders.trial.stopping import Deadline
from snapshot import UsageError
from snapshot.adapter import do_nothing, on_every_rank
from snapshot.interface import Trainer
from snapshot.live.in_trial import WHY_UNTRIED, is_trial_or_replay
from snapshot.live.request import Request, check_moment

Result = TypeVar("Result")


class Driven(Generic[Result]):
    """A finder's work on one rank. It is made before the capture, so its constructor sees the job as it is."""

    finder: str  # the name of the public function, for messages. It need not be the `Finder.name` of its row
    title: str  # of the progress bar
    most_in_memory: float = math.inf  # bytes, above which the snapshot goes to disk
    like_a_fit = True  # each trial runs `setup` and all hooks. Turn it off only where speed matters more: see `Session`

    def run(self, session: Session) -> Result:
        """To heed `time_limit`, call `session.check_time()` between steps, and catch its `OutOfTime`."""
        raise NotImplementedError

    def best_so_far(self) -> str | None:
        """The answer so far in a sentence, to print after Ctrl-C. It must run no trial."""
        return None

    def after_restore(self) -> None:
        pass


def drive(request: Request, options: Options, make: Callable[[], Driven[Result]]) -> Result:
    """Run the search that `make()` gives on every rank, and return its result. `make` is pickled to spawn ranks."""
    if is_trial_or_replay(request.trainer):
        raise UsageError(f"A finder must answer without trials here, as {WHY_UNTRIED}")
    check_moment(request, "A search")
    return on_every_rank(request.trainer, _on_this_rank, request, options, make, Deadline.after(options.time_limit))


def start_ranks(trainer: Trainer) -> None:
    """Start the other ranks. Only where they run the same script, and so come to this line by themselves."""
    on_every_rank(trainer, do_nothing)


def _on_this_rank(request: Request, options: Options, make: Callable[[], Driven[Result]], deadline: Deadline) -> Result:
    search = make()
    with (
        Session(request, search.finder, options, deadline, search.most_in_memory, search.like_a_fit) as session,
        telling_if_interrupted(request.trainer, search.best_so_far),
        progress_bar(request.trainer, search.title, deadline) as session.progress,
    ):
        result = search.run(session)
    search.after_restore()
    return result
