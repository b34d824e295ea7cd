"""DBDP1's recursion on a fine grid, with no network and no sampling. What error is left is the time step's."""

from __future__ import annotations

import numpy as np
from scipy.interpolate import CubicSpline

import sddenet as sd
from sddenet.support.checks import Array

POINTS, REACH, NODES = 321, 8.0, 12  # the grid spans REACH standard deviations of X at the horizon, on each side
SWEEPS = 4  # of the implicit half of a step; each gains a factor of about h ∂f/∂y


def scheme_value(pde: sd.PDE, rule: str) -> float:
    """u(0, x₀) of a PDE in one dimension, whose drift and diffusion are constant."""
    start, h = np.full(1, pde.start, float), pde.horizon / pde.steps
    drift, sigma = float(np.sum(pde.drift(0.0, start))), float(np.sum(pde.diffusion(0.0, start)))
    spread = np.linspace(-REACH, REACH, POINTS)
    x = start + spread * sigma * np.sqrt(pde.horizon)
    fading = np.clip((REACH - 1 - abs(spread)) / 2, 0, 1)  # a nonlinear driver would blow up at the grid's ends
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
    weights = weights / weights.sum()
    ahead = np.clip(x[:, None] + drift * h + sigma * np.sqrt(h) * nodes, x[0], x[-1])

    def push(t: float, u: Array, z: Array) -> Array:
        points = zip(x[:, None], u, z[:, None], strict=True)
        return h * fading * [np.sum(pde.driver(t, *point)) for point in points]

    u, pushed = np.array([np.sum(pde.terminal(point)) for point in x[:, None]]), np.zeros(POINTS)
    for k in reversed(range(pde.steps)):
        theta = 0.5 if rule == "trapezoid" and k + 1 < pde.steps else 0.0
        z = CubicSpline(x, u + 2 * theta * pushed)(ahead) @ (weights * nodes) / np.sqrt(h)
        u = mean = CubicSpline(x, u + theta * pushed)(ahead) @ weights
        for _ in range(SWEEPS):
            pushed = push(k * h, u, z)
            u = mean + (1 - theta) * pushed
    return float(u[POINTS // 2])
