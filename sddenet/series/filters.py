"""The classical part of the model: linear recursions for the mean, the variances and the correlations.

Each has a form for a whole series, whose entry t is known before observation t and which has one entry more than
the series, and a form for one step of many paths.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sddenet.support.checks import Array

LEAST_PIVOT = 1e-12
PLAIN, SIZE, SATURATED = range(3)  # how a value enters the mean


def shaped(values: Array, shape: int) -> Array:
    return values if shape == PLAIN else abs(values) if shape == SIZE else np.tanh(2 * values)


def recursion(drive: Array, decay: float, first: Array | float) -> Array:
    """s[0] = first and s[t + 1] = decay s[t] + drive[t], along the last axis."""
    from scipy.signal import lfilter  # which takes half a second to import

    starts = np.broadcast_to(first, (*drive.shape[:-1], 1))
    return np.asarray(lfilter([1.0], [1.0, -decay], np.concatenate([starts, drive], axis=-1)))


def predictor(series: Array, lag: int, decay: float, shape: int) -> Array:
    """Of one component, (path, time): the sum of its values from `lag` steps ago, fading by `decay` a step."""
    late = np.pad(series, ((0, 0), (lag - 1, 0)))[:, : series.shape[1]]
    return recursion(shaped(late, shape), decay, 0.0)


@dataclass(frozen=True)
class Mean:
    """A sparse regression on predictors, each of one `source` component."""

    intercept: Array  # (components,)
    weights: Array  # (components, predictors)
    source: Array  # (predictors,), as are the next three
    lag: Array
    decay: Array
    shape: Array
    reach: Array  # (components,): the largest size of a sample's mean
    doubt: Array  # (components, depth): how much wider the first errors of a series are, for want of a past

    @property
    def depth(self) -> int:
        return int(self.lag.max(initial=0))

    def predictors(self, series: Array) -> Array:
        found = np.empty((len(self.lag), series.shape[1], series.shape[2] + 1))
        for row, source, *form in zip(found, self.source, self.lag, self.decay, self.shape, strict=True):
            row[...] = predictor(series[source], *form)
        return found

    def stepped(self, predictors: Array, past: Array) -> Array:
        """`past` is (time, component, path), and ends with the new observation."""
        late = past[len(past) - self.lag, self.source]
        for i in np.flatnonzero(self.shape):
            late[i] = shaped(late[i], self.shape[i])
        return np.asarray(self.decay[:, None] * predictors + late)

    def __call__(self, predictors: Array) -> Array:
        return np.asarray((np.tensordot(self.weights, predictors, 1).T + self.intercept).T)

    def widths(self, times: int) -> Array:
        """The `doubt` of every observation, as (components, 1, times)."""
        return np.pad(self.doubt, ((0, 0), (0, times)), constant_values=1.0)[:, None, :times]


@dataclass(frozen=True)
class Variance:
    """GJR-GARCH for each component: v' = floor + decay v + (fall if e < 0, else rise) e²."""

    first: Array  # (components,), as are all
    floor: Array
    decay: Array
    rise: Array
    fall: Array
    ceiling: Array  # of a sample's variance, so that none explodes

    def _drive(self, errors: Array) -> Array:
        return np.asarray((self.floor + np.where(errors.T < 0, self.fall, self.rise) * errors.T**2).T)

    def variances(self, errors: Array) -> Array:
        return np.array([recursion(*own) for own in zip(self._drive(errors), self.decay, self.first, strict=True)])

    def stepped(self, variances: Array, errors: Array) -> Array:
        return np.asarray(self.decay[:, None] * variances + self._drive(errors))


@dataclass(frozen=True)
class Correlation:
    """Engle's dynamic correlation, from Q' = (1 - pace - decay) usual + decay Q + pace z zᵀ for scaled errors z."""

    usual: Array  # (components, components)
    pace: float
    decay: float

    def _drive(self, scaled: Array) -> Array:
        return np.asarray((self.pace * (scaled[:, None] * scaled).T + (1 - self.pace - self.decay) * self.usual).T)

    def products(self, scaled: Array) -> Array:
        """Q, as (component, component, path, time). If it is constant, those two axes have one entry."""
        usual = self.usual[:, :, None, None]
        return recursion(self._drive(scaled), self.decay, usual) if self.pace else usual

    def stepped(self, products: Array, scaled: Array) -> Array:
        return self.decay * products + self._drive(scaled) if self.pace else products


def correlation_root(products: Array) -> Array:
    """The Cholesky factor of Q's correlation matrix. For small matrices, LAPACK is several times slower."""
    root = np.zeros_like(products)
    for j in range(len(products)):
        column = products[j:, j] - np.einsum("ik...,k...->i...", root[j:, :j], root[j, :j])
        root[j:, j] = column / np.sqrt(np.maximum(column[0], LEAST_PIVOT))
    return np.asarray(root / np.sqrt(np.einsum("ii...->i...", products))[:, None])


def whitened(root: Array, scaled: Array) -> Array:
    """Solves root @ white = scaled."""
    white = np.empty_like(scaled)
    for i in range(len(root)):
        white[i] = (scaled[i] - np.einsum("k...,k...->...", root[i, :i], white[:i])) / root[i, i]
    return white
