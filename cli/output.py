"""What commands print, and the names of the files that they make."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sddenet.support.text import table

if TYPE_CHECKING:
    from sddenet.results.result import Result
    from sddenet.results.solution import Solution


def free_name(stem: str) -> str:
    names = (f"{stem}.h5" if i == 1 else f"{stem}-{i}.h5" for i in itertools.count(1))
    return next(name for name in names if not Path(name).exists() and not Path(f".{name}.lock").exists())


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become the words that --set reads."""
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def report(as_json: bool, summary: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(_strict(summary)) if as_json else text)


def aside() -> contextlib.AbstractContextManager[Any]:
    """Standard output is for the report, so whatever a problem's own code prints goes to standard error."""
    return contextlib.redirect_stdout(sys.stderr)


def report_saved(as_json: bool, outcome: Result | Solution, out: str | None) -> None:
    """A run that was stopped has already said so."""
    if not outcome.finished:
        raise SystemExit(130)
    from sddenet.support.mpi import speaks

    if speaks():
        report(as_json, outcome.summary() | {"file": out}, table([*outcome.rows(), ("saved to", str(out))]))
