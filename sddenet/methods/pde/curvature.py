"""Whether a PDE's solution can be convex or concave, going by what it is at the horizon."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sddenet.model.pde import Equation
from sddenet.support.checks import Array

from .probing import PROBES, STEP, forward_differences

REACH = 0.5  # of the points' deviations: half the length of a chord along the gradient
ROUNDING = 1e-9  # of the values
Function = Callable[[Array], float]


def _bends(function: Function, points: Array) -> tuple[bool, bool]:
    """Whether some chord lies above the function, and whether some lies below it.

    In many dimensions, a chord between two points is all but level, and so others follow the gradient.
    """
    deviations = np.where(points.std(axis=0) > 0, points.std(axis=0), 1.0)
    chords = list(zip(points, np.roll(points, 1, axis=0), strict=True))
    for point in points[:PROBES]:
        slopes = forward_differences(function, STEP * deviations, point) * deviations
        move = REACH * deviations * slopes / np.linalg.norm(slopes)
        chords.append((point - move, point + move))
    values = np.array([[function(x) for x in (one, (one + other) / 2, other)] for one, other in chords])
    gaps, slack = values @ [0.5, -1.0, 0.5], ROUNDING * abs(values).max(axis=1)
    return bool(np.any(gaps > slack)), bool(np.any(gaps < -slack))


def curvature_sign(equation: Equation, points: Array) -> float:
    """1 for a convex solution and -1 for a concave one. Where it ends affine, the last step's source decides."""
    pde, last, flat = equation.pde, equation.horizon - equation.h, np.zeros(equation.dim)

    def at_horizon(x: Array) -> float:
        stopping = -np.inf if pde.obstacle is None else np.sum(pde.obstacle(equation.horizon, x))
        return float(max(np.sum(pde.terminal(x)), stopping))

    def source(x: Array) -> float:
        hessian = None if pde.hamiltonian is None else np.diag(flat)
        return float(equation.generator(last, x, at_horizon(x), flat, hessian).value)

    with np.errstate(all="ignore"):
        up, down = _bends(at_horizon, points)
        if up and down:
            what = "terminal condition" if pde.obstacle is None else "terminal condition, with the obstacle,"
            raise ValueError(
                f"sd.Convex needs a solution that is convex or concave in x, and {equation.name}'s {what} is neither. "
                "Use sd.MLP, or other coordinates, such as prices in place of their logarithms."
            )
        if not (up or down):
            up, down = _bends(source, points)
    return -1.0 if down and not up else 1.0
