"""Delay terms whose length, decay or weights depend on parameters that vary, made from terms whose own do not."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.tracing.array import lift
from sddenet.tracing.parameters import assume, on_samples

MARGIN = 1.5  # times the half range of the first draws, which later ones must keep within
NARROWEST = 3e-4  # of a half range: with less, a derivative would be lost in rounding
PRECISION, MOST_DECAYS = 1e-8, 21
MOST_POINTS = 256  # of a window whose weights vary


def longest_delay(name: str, delay: Any, h: float) -> float:
    """A step beyond the draws that are known."""
    draws = on_samples(delay.node)
    checks.number(name, draws.min(), 0)
    longest = (math.floor(draws.max() / h) + 1) * h
    assume(lift(np.all((delay >= 0) & (delay <= longest))).node)
    return longest


def _basis(nodes: Array, z: Any) -> Any:
    """Lagrange's polynomials at a real or traced point."""
    own = np.eye(len(nodes))
    return np.prod((z - nodes) * ((1 - own) / (nodes[:, None] - nodes + own)) + own, axis=1)


def memory_by_decay(name: str, decay: Any, window: float, memory: Callable[[float], Any]) -> Any:
    """A memory is a smooth function of its decay, and is interpolated between those of some fixed ones.

    The variable is decay × window, or over the whole past the decay's logarithm.
    """
    endless = window == math.inf
    if decay.size != 1:
        raise ValueError(f"the decay in {name} has {decay.size} numbers. Read each component with its own.")
    if endless:
        checks.number(f"the decay in {name} over the whole past", on_samples(decay.node).min(), 0, strict=True)
    place = (np.log(decay) if endless else decay * (window or 1.0)).reshape(())
    draws = on_samples(place.node)
    centre, reach = (draws.min() + draws.max()) / 2, max(MARGIN * np.ptp(draws) / 2, NARROWEST)
    assume((abs(place - centre) <= reach).node)
    ages = np.exp(np.linspace(-reach - 5, reach + 4, 40) - centre) if endless else np.linspace(0, 1, 9)

    def weights(z: Any) -> Array:
        """Of the points, or of all the past beyond each age."""
        places = centre + reach * np.reshape(z, (-1, 1))
        return np.asarray(np.exp(-np.exp(places) * ages - places) if endless else np.exp(-places * ages))

    for count in range(3, MOST_DECAYS + 1, 2):
        nodes, tried = np.cos(np.pi * (np.arange(count) + 0.5) / count), np.linspace(-1, 1, 16)
        error = abs(np.array([_basis(nodes, z) for z in tried]) @ weights(nodes) - weights(tried))
        if np.all(error <= PRECISION * weights(tried).max(axis=1, keepdims=True)):
            places = centre + reach * nodes
            fixed = np.stack(
                [lift(memory(one)) for one in (np.exp(places) if endless else places / (window or 1.0))], -1
            )
            return np.sum(fixed * _basis(nodes, (place - centre) / reach), axis=-1)
    raise ValueError(
        f"the decay in {name} varies over too wide a range. Narrow it, or keep the memory as a further state Y, "
        "whose drift is X - decay * Y."
    )


def weighted_by_lags(name: str, weights: Any, point: Callable[[int], Any]) -> Any:
    """`point(j)` is the value that weights[j], a number or a vector, goes with."""
    if not (0 < weights.ndim < 3 and len(weights) <= MOST_POINTS):
        raise ValueError(
            f"{name} vary, and have shape {weights.shape}. Such weights must be numbers or vectors, for at most "
            f"{MOST_POINTS} past points. For an exponential kernel use `memory`."
        )
    return np.sum(np.stack([lift(point(j)) for j in range(len(weights))], -1) * weights.T, axis=-1)
