"""A quasi-Newton descent, for a few numbers whose loss is measured on fixed paths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.support.checks import Array

STEPS, SHORTEST_STEP = 30, 1e-4  # the latter in scales


def minimised(
    loss_at: Callable[[Array], float], slope_at: Callable[[Array], Array], point: Array,
    scales: Any = 1.0, low: Any = -np.inf, high: Any = np.inf,
) -> Array:  # fmt: skip
    """BFGS with backtracking, which steps back from a loss that is not finite and keeps to the bounds."""
    loss, slope = loss_at(point), slope_at(point) * scales
    inverse_hessian = np.eye(len(point)) / (np.linalg.norm(slope) or 1.0)
    for _ in range(STEPS):
        held = ((point <= low) & (slope > 0)) | ((point >= high) & (slope < 0))
        step = np.where(held, 0.0, -inverse_hessian @ np.where(held, 0.0, slope))
        while SHORTEST_STEP < np.abs(step).max() < np.inf:
            moved = np.clip(point + step * scales, low, high)
            if (new_loss := loss_at(moved)) < loss:
                break
            step /= 4
        else:
            break
        new_slope = slope_at(moved) * scales
        step, change = (moved - point) / scales, new_slope - slope
        if (curvature := step @ change) > 0:
            half = inverse_hessian - np.outer(step, change @ inverse_hessian) / curvature
            inverse_hessian = half + np.outer(step - half @ change, step) / curvature
        else:
            inverse_hessian *= 3
        point, loss, slope = moved, new_loss, new_slope
    return point
