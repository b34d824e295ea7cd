"""A search without gradients: the cross-entropy method."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sddenet.support.checks import Array

ELITE = 16
LEARNING = 0.4  # how far a generation moves the deviations


def evolved(
    losses_of: Callable[[Array, int], Array], mean: Array, deviation: Array,
    rng: np.random.Generator, generations: int, candidates: int,
) -> Array:  # fmt: skip
    """`losses_of` gets a generation's candidates, a row each, and its number.

    Deviations are taken about the old mean, so that they last while it moves.
    """
    shares = np.log(ELITE + 0.5) - np.log(np.arange(1, ELITE + 1))
    shares /= shares.sum()
    for generation in range(generations):
        tried = mean + deviation * rng.standard_normal((candidates, len(mean)))
        elite = tried[np.argsort(losses_of(tried, generation))[:ELITE]]  # NaN sorts last
        deviation = np.sqrt((1 - LEARNING) * deviation**2 + LEARNING * shares @ (elite - mean) ** 2)
        mean = shares @ elite
    return mean
