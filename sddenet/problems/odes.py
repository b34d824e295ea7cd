"""Ordinary differential equations, for closed forms. Importing SciPy's solvers takes longer than a short run trains."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sddenet.support.checks import Array

Rate = Callable[[float, Array], Array]
SUBSTEPS = 2, 4, 6, 8, 10
RELATIVE = 5e-14  # error of a step
HALVINGS = 60  # by which a step has shrunk to the rounding of its time


def _midpoint_steps(rate: Rate, y: Array, start: float, end: float, count: int) -> Array:
    """Gragg's rule, whose error has only even powers of the step."""
    h = (end - start) / count
    before, now = y, y + h * rate(start, y)
    for k in range(1, count):
        before, now = now, before + 2 * h * rate(start + k * h, now)
    return (before + now + h * rate(end, now)) / 2


def _extrapolated(rate: Rate, y: Array, start: float, end: float) -> Array | None:
    """The limit of ever more substeps, by Neville's scheme, or None if it does not settle."""
    row: list[Array] = []
    for i, count in enumerate(SUBSTEPS):
        previous, row = row, [_midpoint_steps(rate, y, start, end, count)]
        for j, rougher in enumerate(previous):
            row.append(row[j] + (row[j] - rougher) / ((count / SUBSTEPS[i - 1 - j]) ** 2 - 1))
        if previous and abs(row[-1] - row[-2]).max() <= RELATIVE * abs(y if y.any() else row[-1]).max():
            return row[-1]
    return None


def integrated(rate: Rate, y: Array, start: float, end: float, halvings: int = HALVINGS) -> Array:
    """From y at `start`, the solution of y' = rate(t, y) at `end`, by Bulirsch and Stoer's method."""
    with np.errstate(all="ignore"):
        if (found := _extrapolated(rate, y, start, end)) is not None:
            return found
    if not halvings:
        raise ValueError(f"The closed form's differential equation has no finite solution near t = {start:g}.")
    middle = (start + end) / 2
    return integrated(rate, integrated(rate, y, start, middle, halvings - 1), middle, end, halvings - 1)
