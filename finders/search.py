"""`search`: all that a finder needs around its policy. That is the ranks, the session, the time limit and Ctrl-C."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from finders.options import Aims, Options
from finders.results import Report, cut_short, found_with, summary_of
from finders.trial.progress import progress_bar, telling_if_interrupted
from finders.trial.session import Session
from finders.trial.stopping import Deadline, OutOfTime
from snapshot.interface import Trainer, do_nothing, on_every_rank
from snapshot.live.request import Request, check_moment

Result = TypeVar("Result", bound=Report)
# It yields its best answer so far, and does so before the time limit can end it. It is pickled to spawn ranks.
Policy = Callable[[Session], Iterable[Result]]
INTERRUPTIONS = (OutOfTime, KeyboardInterrupt)  # a policy may catch these, to yield once more before it raises them


def search(
    request: Request,
    policy: Policy[Result],
    options: Options,
    aims: Aims,
    most_in_memory: float = math.inf,
    title: str = "",
    deadline: Deadline | None = None,
) -> Result:
    """Run a policy on every rank, and return its last answer. A snapshot above `most_in_memory` goes to disk."""
    trainer = request.trainer
    if deadline is None:
        check_moment(request, options.name)
        deadline = Deadline.after(options.time_limit)
        if trainer.strategy.launcher is not None:
            return on_every_rank(trainer, search, request, policy, options, aims, most_in_memory, title, deadline)
    answers: list[Result] = []
    with (
        Session(request, options.name, options, aims, deadline, most_in_memory) as session,
        telling_if_interrupted(trainer, lambda: _in_words(cut_short(answers[-1])) if answers[1:] else ""),
        progress_bar(trainer, f"Finding the {title or options.title}", deadline) as session.progress,
    ):
        try:
            answers.extend(policy(session))
        except OutOfTime:
            return cut_short(answers[-1])
    return answers[-1]


def _in_words(result: Report) -> str:
    return " ".join(map(summary_of, (result, *found_with(result).values())))


def start_ranks(trainer: Trainer) -> None:
    """Start the other ranks. Only where they run the same script, and so come to this line by themselves."""
    on_every_rank(trainer, do_nothing)
