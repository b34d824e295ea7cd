"""Keeping an MLP within its Lipschitz bound, by scaling down the rows of weights that exceed theirs.

Every activation and output map has a slope of at most one in the maximum norm, so it is enough to
bound each row's sum of absolute weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .policy import Policy


def projection(policy: Policy, xp: Any, weights: Any) -> Callable[[], None]:
    """A function that brings `weights`, a flat NumPy or CuPy array, back within the bound."""
    bound, layout, inverse_scale = policy.network.slope_bound, policy.layout, policy.inputs.inverse_scale
    if bound is None:
        return lambda: None
    # How fast each row of the frame may change with the observation; the clock and the ones do not.
    observed = np.append(np.resize(inverse_scale[: policy.windowed], layout.cell.window), inverse_scale)
    unit = observed.max()
    rates = np.concatenate([observed, [0.0, 0.0], np.full(layout.cell.hidden + layout.cell.extra, unit)])
    rates[list(layout.cell.ones)] = 0.0
    output_most = bound / abs(policy.outputs.scale * policy.outputs.gain)[: layout.output.rows, None]
    margin = 1 + 4 * np.finfo(weights.dtype).eps  # so that rounding cannot take it over
    limits = []
    for matrix, view in zip(layout.matrices, layout.split(weights).values(), strict=True):
        most = output_most if matrix is layout.output else unit
        shares = np.broadcast_to(rates[matrix.source :][: matrix.cols] / most, view.shape)
        limits.append((view, xp.asarray(shares * margin), xp.asarray(shares > 0)))

    def project() -> None:
        for view, shares, counted in limits:
            view /= xp.where(counted, xp.maximum((abs(view) * shares).sum(axis=1, keepdims=True), 1.0), 1.0)

    return project
