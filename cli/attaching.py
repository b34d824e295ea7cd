"""Giving a saved policy the code that its file cannot hold."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from sddenet.results.result import Result

from . import loading, restoring
from .output import aside


def attach_problem(result: Result, file: str, spec: str | None, assignments: Sequence[str]) -> None:
    """Does nothing unless --problem or --set was given."""
    if spec is None and not assignments:
        return
    with aside():
        problem, changes = restoring.problem_of(result, spec, loading.parse_assignments(tuple(assignments)))
        result.attach(problem)
    if changes:
        warnings.warn(f"This is not the problem that {file} was trained on: {'; '.join(changes)}.", stacklevel=1)
