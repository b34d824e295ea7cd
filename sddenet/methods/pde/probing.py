"""What a few finite differences of a PDE's own functions tell before any training."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sddenet.model.pde import Equation
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

STEP = 0.01  # of a coordinate's standard deviation
PROBES = 32
WIDEST = 2.0


def _slopes(function: Callable[[Array], Any], steps: Array, x: Array) -> Array:
    """Forward differences, with one row for each coordinate."""
    at = function(x)
    return np.array([(function(x + move) - at) / step for move, step in zip(np.diag(steps), steps, strict=True)])


def _terminal_gradient(equation: Equation, steps: Array, x: Array) -> Array:
    return _slopes(lambda point: np.sum(equation.pde.terminal(point)), steps, x)


def align_first_layer(equation: Equation, policy: Policy, points: Array) -> None:
    """Turn half of the first layer's units along the terminal condition's gradient, each at one of the points.

    From random weights alone, a function that oscillates along one of many directions looks like noise.
    """
    first, inverse_scale = policy.weights["hidden0"], policy.inputs.inverse_scale
    units = first[: min(len(first) // 2, len(points))]
    with np.errstate(all="ignore"):
        for unit, point in zip(units, points[: len(units)].astype(float), strict=True):
            slopes = _terminal_gradient(equation, STEP / inverse_scale, point) / (
                inverse_scale * policy.outputs.scale[0]
            )
            if np.isfinite(slopes).all():
                unit[: len(point)] = slopes + unit[: len(point)] / (1 + slopes @ slopes)
                unit[-1] = -unit[: len(point)] @ policy.inputs(point)


def _variance_ratios(equation: Equation, t: float, x: Array, steps: Array) -> Array:
    """2 ∂H/∂u_ii over (σσᵀ)_ii, with the terminal condition standing in for u."""
    gradient_at = partial(_terminal_gradient, equation, steps)
    u, gradient, hessian = np.sum(equation.pde.terminal(x)), gradient_at(x), _slopes(gradient_at, steps, x)

    def hamiltonian(diagonal: Array) -> float:
        return float(equation.number("hamiltonian", t, x, u, gradient, hessian + np.diag(diagonal)).value)

    zeros = np.zeros(len(x))
    own = _slopes(hamiltonian, zeros + (STEP * abs(hessian).max() or STEP), zeros)
    return 2 * own / [float(equation.curvature(t, x, np.diag(unit)).value) for unit in np.eye(len(x))]


def widening(equation: Equation, paths: Array) -> Array:
    """By how much each coordinate's noise must grow to match the diffusion that the Hamiltonian implies.

    If the paths spread more slowly than that, errors of fit flow in from where there are no points, and grow.
    """
    deviation = paths[:, -1].std(axis=0, dtype=float)
    steps, times = STEP * np.where(deviation > 0, deviation, 1.0), np.arange(PROBES) * equation.steps // PROBES
    with np.errstate(all="ignore"):
        ratios = [
            _variance_ratios(equation, k * equation.h, path[k].astype(float), steps)
            for k, path in zip(times, paths[::2], strict=False)
        ]
    return np.sqrt(np.clip(np.median(np.nan_to_num(ratios), axis=0), 1.0, WIDEST**2))
