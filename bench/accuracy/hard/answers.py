"""Optimal objectives of the Euler problems, in plain NumPy. They use only a problem's own methods."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtr

from sddenet.support.checks import Array


def by_grid(problem: Any, states: tuple[float, float], controls: Array, points: int = 1500) -> float:
    """Dynamic programming for one state, whose diffusion is one number wherever it is not zero."""
    h, sign = problem.horizon / problem.steps, -1.0 if problem.maximize else 1.0
    grid = np.linspace(*states, points)
    x, u = np.broadcast_arrays(grid[None, :, None], controls[None, None, :])
    cells = np.concatenate([[-np.inf], (grid[:-1] + grid[1:]) / 2, [np.inf]])
    noise = np.broadcast_to(problem.diffusion(0.0, x, u), x.shape)[0]
    kernel = np.diff(ndtr((cells - grid[:, None]) / (noise.max() * h**0.5)), axis=1)
    value = sign * np.broadcast_to(problem.terminal(grid[None]), (1, points))[0]
    for k in reversed(range(problem.steps)):
        if problem.constraint is not None:
            margins = np.asarray(problem.constraint((k + 1) * h, grid[None]))
            value = value + problem.penalty * h * np.maximum(-margins, 0).sum(axis=0)
        mean = (x + h * problem.drift(k * h, x, u))[0]
        ahead = np.where(noise > 0, np.interp(mean, grid, kernel @ value), np.interp(mean, grid, value))
        value = (sign * h * problem.running(k * h, x, u) + ahead).min(axis=1)
    return float(sign * np.interp(problem.history(np.zeros(1), None, 1), grid, value))


def by_riccati(problem: Any) -> float:
    """For dX = (A X + B u(t - delay)) dt + diag(noise) dW from a fixed start, at a cost of X'diag(Q)X + R|u|²."""
    h, (n, m) = problem.horizon / problem.steps, problem.B.shape
    size = n + m * round(problem.delay / h)  # the state, and then the pending controls, oldest first
    move, steer = np.eye(size, k=m), np.eye(size)[:, -m:]
    move[:n] = np.pad(np.hstack([np.eye(n) + h * problem.A, h * problem.B]), ((0, 0), (0, size - n - m)))
    cost, value, from_noise = np.diag(np.pad(h * problem.Q, (0, size - n))), np.zeros((size, size)), 0.0
    for _ in range(problem.steps):
        from_noise += h * np.diag(value)[:n] @ problem.shaking**2
        gain = np.linalg.solve(h * problem.R * np.eye(m) + steer.T @ value @ steer, steer.T @ value @ move)
        closed = move - steer @ gain
        value = cost + h * problem.R * gain.T @ gain + closed.T @ value @ closed
    return float(from_noise + problem.start @ value[:n, :n] @ problem.start)
