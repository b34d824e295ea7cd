"""What a run shows on standard error: notices, and a progress bar."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .mpi import speaks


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
        return new and speaks()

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


class Bar:
    """Drawing costs more than a small training step, so ask whether it is `due`."""

    def __init__(self, display: Any, start: int) -> None:
        self.display, self.task, self.shown = display, display.add_task("training", completed=start, total=None), 0.0

    def due(self) -> bool:
        return time.monotonic() - self.shown > 0.2

    def show(self, iteration: int, planned: int, label: str) -> None:
        self.display.update(self.task, completed=iteration, total=planned, description=label)
        self.display.refresh()
        self.shown = time.monotonic()


@contextmanager
def progress_bar(start: int) -> Iterator[Bar]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    options: dict[str, Any] = {"transient": True, "auto_refresh": False, "redirect_stdout": False}
    with progress.Progress(*columns, console=Console(stderr=True), **options) as display:
        yield Bar(display, start)
