"""What a run reports while it trains."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .policy import Policy


@dataclass(frozen=True)
class Progress:
    """One point of the training curve."""

    iteration: int
    planned: int  # the run's length, or if that is automatic, the end of this round
    seconds: float
    objective: float  # on the validation paths
    penalty: float
    policy: Policy


@contextmanager
def announcing() -> Iterator[None]:
    """Print the library's notices, such as the device chosen, once each on standard error."""
    log, handler, seen = logging.getLogger("sddenet"), logging.StreamHandler(sys.stderr), set()
    if log.handlers:
        yield
        return

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    level = log.level
    handler.addFilter(is_new)
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def on_display() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


@contextmanager
def progress_bar(start: int) -> Iterator[Callable[[Progress], None]]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("training", completed=start, total=None)
        yield lambda p: bar.update(
            task, completed=p.iteration, total=p.planned, description=f"objective {p.objective:.6g}"
        )
