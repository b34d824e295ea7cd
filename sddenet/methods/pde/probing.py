"""What a few finite differences of a PDE's own functions tell before any training."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sddenet.evaluation.scoring import Simulation
from sddenet.model.pde import Equation
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

STEP = 0.01  # of a coordinate's standard deviation
PROBES = 32
WIDEST = 2.0
DWARFING = 30.0  # times the terminal condition's spread: more than a network can grow by


def forward_differences(function: Callable[[Array], Any], steps: Array, x: Array) -> Array:
    """With one row for each coordinate."""
    at = function(x)
    return np.array([(function(x + move) - at) / step for move, step in zip(np.diag(steps), steps, strict=True)])


def _terminal_gradient(equation: Equation, steps: Array, x: Array) -> Array:
    return forward_differences(lambda point: np.sum(equation.pde.terminal(point)), steps, x)


def _probes(equation: Equation, paths: Array) -> list[tuple[float, Array]]:
    """Times spread over the grid, each with a point of another path."""
    times = np.arange(PROBES) * equation.steps // PROBES
    return [(k * equation.h, path[k].astype(float)) for k, path in zip(times, paths[::2], strict=False)]


def _gain(equation: Equation, t: float, x: Array) -> float:
    """What the equation or the obstacle would add to a flat terminal condition over the horizon."""
    u, flat = float(equation.number("terminal", x).value), np.zeros(equation.dim)
    hessian = None if equation.pde.hamiltonian is None else np.diag(flat)
    pushed = equation.horizon * abs(equation.generator(t, x, u, flat, hessian).value)
    return float(pushed if equation.pde.obstacle is None else max(pushed, equation.number("obstacle", t, x).value - u))


def typical_gain(equation: Equation, paths: Array) -> float:
    with np.errstate(all="ignore"):
        gains = np.array([_gain(equation, t, x) for t, x in _probes(equation, paths)])
    return float(np.where(np.isfinite(gains), gains, 0.0).mean())


def has_constant_coefficients(equation: Equation, paths: Array) -> bool:
    """Whether the drift and the diffusion are the same all along the paths, which Euler steps then draw exactly."""
    probes = _probes(equation, paths)
    methods = equation.pde.drift, equation.pde.diffusion
    return all(np.array_equal(method(*probe), method(*probes[0])) for method in methods for probe in probes)


def value_size(equation: Equation, paths: Simulation) -> float:
    """How much u varies: as the terminal condition does, unless the rest of the equation dwarfs that."""
    spread = float(paths.objective.std()) if np.ptp(paths.objective) else 0.0
    gain = typical_gain(equation, paths.x)
    return gain if gain > DWARFING * spread else spread or float(abs(paths.objective[0])) or 1.0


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
    u, gradient, hessian = np.sum(equation.pde.terminal(x)), gradient_at(x), forward_differences(gradient_at, steps, x)

    def hamiltonian(diagonal: Array) -> float:
        return float(equation.number("hamiltonian", t, x, u, gradient, hessian + np.diag(diagonal)).value)

    zeros = np.zeros(len(x))
    own = forward_differences(hamiltonian, zeros + (STEP * abs(hessian).max() or STEP), zeros)
    return 2 * own / [float(equation.curvature(t, x, np.diag(unit)).value) for unit in np.eye(len(x))]


def widening(equation: Equation, paths: Array) -> Array:
    """By how much each coordinate's noise must grow to match the diffusion that the Hamiltonian implies.

    If the paths spread more slowly than that, errors of fit flow in from where there are no points, and grow.
    """
    deviation = paths[:, -1].std(axis=0, dtype=float)
    steps = STEP * np.where(deviation > 0, deviation, 1.0)
    with np.errstate(all="ignore"):
        ratios = [_variance_ratios(equation, t, x, steps) for t, x in _probes(equation, paths)]
    return np.sqrt(np.clip(np.median(np.nan_to_num(ratios), axis=0), 1.0, WIDEST**2))
