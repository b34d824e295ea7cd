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
    bound, shape = getattr(policy.network, "lipschitz", None), policy.shape
    if bound is None:
        return lambda: None
    # How fast each row of the frame may change with the observation; the clock and the ones do not.
    spreads = np.append(np.resize(policy.spread[: policy.windowed], shape.carry), policy.spread)
    unit, rates = spreads.max(), np.zeros(len(spreads) + 2 + shape.hidden + shape.extra)
    rates[: len(spreads)], rates[len(spreads) + 2 :][: shape.hidden] = spreads, unit
    for layer in shape.layers[1:-1]:
        rates[layer.source : layer.source + layer.cols - 1] = unit
    limits, start = [], 0
    for layer in shape.layers:
        most = bound / abs(policy.scale * policy.gain)[: layer.rows, None] if layer.name == "output" else unit
        shares = np.broadcast_to(rates[layer.source :][: layer.cols] / most, (layer.rows, layer.cols))
        matrix = weights[start : start + shares.size].reshape(shares.shape)
        margin = 1 + 4 * np.finfo(weights.dtype).eps  # so that rounding cannot take it over
        limits.append((matrix, xp.asarray(shares * margin), xp.asarray(shares > 0)))
        start += shares.size

    def project() -> None:
        for matrix, shares, counted in limits:
            matrix /= xp.where(counted, xp.maximum((abs(matrix) * shares).sum(axis=1, keepdims=True), 1.0), 1.0)

    return project
