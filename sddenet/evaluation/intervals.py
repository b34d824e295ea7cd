"""Means with standard errors, and telling when a sample's tail is too heavy for one."""

from __future__ import annotations

import math

import numpy as np

from sddenet.support.checks import Array

FEWEST_DRAWS = 100  # that say anything about a tail
INFINITE_VARIANCE = 0.5  # the tail index from which there is no standard error
FEW_CARRIERS = 100  # of the variance: with more, the mean is near normal whatever the tail looks like
ROUNDING = 1e-12  # of the mean: deviations below this have no tail


def _draws(values: Array, group: int) -> Array:
    """A group of paths, such as an antithetic pair, counts as one draw."""
    return values.reshape(-1, group).mean(axis=1) if group > 1 else values


def mean_and_error(values: Array, group: int = 1) -> tuple[float, float]:
    draws = _draws(values, group)
    size = 2.0 ** np.frexp(abs(draws).max())[1]  # so that squares stay in range
    return float(draws.mean()), float(size * (draws / size).std(ddof=1) / math.sqrt(len(draws)))


def _tail_index(largest: Array) -> float:
    """The moment estimator of Dekkers, Einmahl and de Haan, from positive numbers in increasing order."""
    logs = np.log(largest[1:] / largest[0])
    first, second = logs.mean(), np.mean(logs**2)
    return float(first + 1 - 0.5 / (1 - first**2 / second)) if second > first**2 else -math.inf


def heavy_tailed(draws: Array) -> bool:
    """Whether a few draws carry the variance, and the tail is significantly too heavy for it to be finite."""
    deviations = abs(draws - np.median(draws))
    if len(draws) < FEWEST_DRAWS or deviations.max() <= ROUNDING * abs(draws.mean()):
        return False
    squares = (deviations / deviations.max()) ** 2
    if squares.sum() ** 2 / np.sum(squares**2) > FEW_CARRIERS:
        return False
    count = int(min(len(draws) / 5, 3 * math.sqrt(len(draws))))
    largest = np.sort(np.partition(deviations, -count - 1)[-count - 1 :])
    if largest[0] == 0:  # a rare event on a constant: ten of them are enough
        return int(np.count_nonzero(largest)) < 10
    return _tail_index(largest) > INFINITE_VARIANCE + 2 / math.sqrt(count)


def reported(values: Array, group: int = 1) -> tuple[float, float]:
    """The mean and its standard error, which is NaN if an interval made from it would not cover the truth."""
    mean, error = mean_and_error(values, group)
    return mean, math.nan if heavy_tailed(_draws(values, group)) else error
