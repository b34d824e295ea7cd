"""The density of each observed transition, given its past.

If the next state is linear in the noise, it is normal. Otherwise the noise that led to it is found by Newton's
method, and the density is that of the normal law which touches the transition there: a change of variables.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.graph import Node

from .dynamics import Transitions, noise_part

NEWTON_STEPS, LONGEST_MOVE, SOLVED = 60, 0.5, 1e-9  # the last two of the noise so far, plus some deviations
NUDGE = 1e-3  # of a standard normal, for a slope
DEPENDENT = 1e-12  # the share of a component's variance, or less, that the earlier ones leave unexplained
PROBES = np.linspace(-3, 3, 7)
FOLDED = 0.002  # the share of the transitions whose probes may meet a clip or a fold


class Gaussian(NamedTuple):
    residuals: Array  # (transitions, components)
    covariance: Array  # (transitions or 1, components, components)

    def whitener(self) -> Array:
        """The inverse of the covariance's Cholesky factor. Without one, it raises LinAlgError or is not finite."""
        if self.covariance.shape[1] == 1:
            return np.asarray(self.covariance**-0.5)
        return np.linalg.inv(np.linalg.cholesky(self.covariance))

    def log_likelihood(self) -> float:
        """Minus infinity if it is not defined."""
        try:
            whitener = self.whitener()
        except np.linalg.LinAlgError:
            return -math.inf
        count, size = self.residuals.shape
        volume = np.log(np.einsum("kii->ki", whitener)).sum(axis=1).mean() - size * math.log(2 * math.pi) / 2
        total = float(count * volume - np.sum(applied(whitener, self.residuals) ** 2) / 2)
        return total if math.isfinite(total) else -math.inf


def applied(matrices: Array, vectors: Array) -> Array:
    """Each of (transitions or 1, rows, columns) times its vector."""
    return np.asarray(vectors @ matrices[0].T if len(matrices) == 1 else np.einsum("kij,kj->ki", matrices, vectors))


def pivots(covariance: Array) -> Array:
    """(transitions or 1, components): whether each has noise of its own, beside that of the components before it."""
    left, own = covariance.copy(), np.zeros(covariance.shape[:2], bool)
    for i in range(covariance.shape[1]):
        own[:, i] = left[:, i, i] > DEPENDENT * covariance[:, i, i]
        column = np.where(own[:, i, None], left[:, :, i] / np.sqrt(left[:, i, i, None]), 0.0)
        left -= column[:, :, None] * column[:, None, :]
    return own


class Step:
    """A problem's step at the observed transitions, as a function of standard normal noise."""

    def __init__(self, following: Node, transitions: Transitions) -> None:
        self.transitions, self.noises, part = transitions, transitions.model.noises, noise_part(following)
        self.linear, self.deviation = part is not None, math.sqrt(transitions.model.h)
        self._following, self._part = transitions.functions(following, part or following)

    def __call__(self, noise: Array) -> Array:
        return self._following(self.deviation * noise)

    def loadings(self, noise: Array) -> Array:
        """(transitions or 1, components, noises): the slopes at this noise."""
        units = np.eye(self.noises)[:, None]
        if self.linear:
            return np.stack([self._part(self.deviation * unit) for unit in units], axis=-1)
        return np.stack([_slope(self, noise, unit) for unit in units], axis=-1)

    def at_rest(self) -> Gaussian:
        """Of every component, from the slopes at no noise. For a linear step, that is exact."""
        zero = np.zeros((1, self.noises))
        loadings = self.loadings(zero)
        return Gaussian(self.transitions.following - self(zero), loadings @ loadings.swapaxes(1, 2))

    def gaussian(self, components: Array) -> Gaussian:
        """Of these components, each of which must have noise of its own."""
        if self.linear:
            residuals, covariance = self.at_rest()
            return Gaussian(residuals[:, components], covariance[:, components[:, None], components])
        noise, loadings = self.solved(components)
        return Gaussian(applied(loadings, noise), loadings @ loadings.swapaxes(1, 2))

    def solved(self, components: Array) -> tuple[Array, Array]:
        """The noise that leads to these components' next values, or NaN, and the loadings there."""
        target, noise = self.transitions.following[:, components], np.zeros((self.transitions.count, self.noises))
        error, shares = target - self(noise)[:, components], np.ones((len(noise), 1))
        for _ in range(NEWTON_STEPS):
            loadings = np.broadcast_to(self.loadings(noise)[:, components], (*noise.shape, self.noises))
            move = _solutions(loadings, error)
            size = np.linalg.norm(move, axis=1, keepdims=True)
            rounding = 1e-15 * np.linalg.norm(_solutions(loadings, abs(target)), axis=1, keepdims=True)
            if not (unsolved := size > SOLVED + rounding).any():
                break
            longest = LONGEST_MOVE * (8 + np.linalg.norm(noise, axis=1, keepdims=True))
            tried = noise + shares * np.minimum(longest / size, 1.0) * move
            left = target - self(tried)[:, components]
            better = unsolved & (np.linalg.norm(_solutions(loadings, left), axis=1, keepdims=True) < size)
            noise, error = np.where(better, tried, noise), np.where(better, left, error)
            shares = np.where(better, np.minimum(2 * shares, 1.0), shares / 4)
        return np.where(unsolved, np.nan, noise + move), loadings

    def folds(self, components: Array) -> bool:
        """Whether likely noises meet a clip, or different ones lead to the same state."""
        probes = [size * unit for unit in np.eye(self.noises)[:, None] for size in PROBES]
        signs = np.sign([np.linalg.det(self.loadings(probe)[:, components]) for probe in probes])
        return bool(np.mean(np.any((signs != signs[0]) | (signs == 0), axis=0)) > FOLDED)


def _slope(function: Callable[[Array], Array], point: Array, unit: Array) -> Array:
    """By differences of the fourth order, as the parameters' derivatives are differences of it in turn."""
    near, far = (function(point + size * unit) - function(point - size * unit) for size in (NUDGE, 2 * NUDGE))
    return np.asarray((8 * near - far) / (12 * NUDGE))


def _solutions(matrices: Array, vectors: Array) -> Array:
    """NaN where a matrix is singular."""
    if matrices.shape[1] == 1:
        return np.asarray(vectors / np.where(matrices[:, 0] == 0, np.nan, matrices[:, 0]))
    regular = abs(np.linalg.det(matrices)) > 0
    safe = np.where(regular[:, None, None], matrices, np.eye(matrices.shape[1]))
    return np.where(regular[:, None], np.linalg.solve(safe, vectors[..., None])[..., 0], np.nan)
