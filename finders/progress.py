"""One progress bar for each search, of the kind that the Trainer has."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from snapshot._lightning.names import is_a

Advance = Callable[[str], None]  # one more unit is done; the text says what the search is at


@contextmanager
def progress_bar(trainer: Any, title: str, total: int | None, unit: str) -> Iterator[Advance]:
    bar = trainer.progress_bar_callback
    if bar is None or not getattr(bar, "is_enabled", True) or not trainer.is_global_zero:
        yield lambda status: None
    elif not (sys.stdout.isatty() or "ipykernel" in sys.modules):
        print(f"{title} ...", flush=True)  # a bar would fill a file with redrawn lines
        yield lambda status: None
    elif is_a(bar, "RichProgressBar"):
        yield from _rich(bar, title, total)
    else:
        yield from _tqdm(title, total, unit)


def _tqdm(title: str, total: int | None, unit: str) -> Iterator[Advance]:
    from tqdm.auto import tqdm

    with tqdm(desc=title, total=total, unit=f" {unit}", leave=False, file=sys.stdout, dynamic_ncols=True) as bar:

        def advance(status: str) -> None:
            if bar.total is not None and bar.n + 1 >= bar.total:  # the total is an estimate
                bar.total = bar.n + 2
            bar.set_postfix_str(status, refresh=False)
            bar.update()

        yield advance


def _rich(callback: Any, title: str, total: int | None) -> Iterator[Advance]:
    from rich import progress

    live = callback.progress  # a console shows one display at a time, so join the Trainer's while it is on
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    is_joined = live is not None and live.live.is_started
    display = live if is_joined else progress.Progress(*columns, transient=True)
    task, done = display.add_task(title, total=total or float("inf") if is_joined else total), 0

    def advance(status: str) -> None:
        nonlocal done
        done += 1
        display.update(task, completed=min(done, total - 1) if total else done, description=f"{title}: {status}")
        if is_joined:
            callback.refresh()

    if not is_joined:
        display.start()
    try:
        yield advance
    finally:
        display.remove_task(task)
        if not is_joined:
            display.stop()
