"""Fisher scoring: the maximum of a normal likelihood whose means and covariances depend on parameters.

Derivatives are central differences, which serve any Python that a parameter passes through.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sddenet.support import limits
from sddenet.support.checks import Array

from .density import Gaussian, applied

Density = Callable[[Array], Gaussian | None]  # None where the problem refuses these parameters

ITERATIONS, ROUGH_ITERATIONS = 300, 30
BEHIND = 0.02  # the share of its distance from a rival to which a likelihood is found
NUDGE, LARGEST_NUDGE = 1e-5, 1e-3  # of a parameter's size, and of the change in it that one transition would show
DAMPINGS = 0.0, *10.0 ** np.arange(-8, 13)
FLAT = 1e-11  # an eigenvalue of the scaled information, below which it is rounding
EXACT, CLOSE = 1e-10, 1e-2  # squares of a distance from the maximum, in standard errors


class Maximum(NamedTuple):
    point: Array
    log_likelihood: float
    gaussian: Gaussian
    information: Array  # Fisher's, with zeros for the parameters that were held
    converged: bool


class Scoring:
    """A parameter whose `low` equals its `high` is held there."""

    def __init__(self, density: Density, low: Array, high: Array, sizes: Array) -> None:
        self.density, self.low, self.high, self.sizes = density, low, high, sizes
        self._nudges = NUDGE * np.where(sizes > 0, sizes, 1.0)

    def _derivative(self, point: Array, here: Gaussian, j: int, rough: bool) -> Gaussian:
        """One-sided if it may be `rough`, beside a bound, or beside values for which the problem is not defined."""
        ends: list[tuple[float, Gaussian]] = []
        for side in -1, 1:
            moved = point.copy()
            moved[j] = np.clip(point[j] + side * self._nudges[j], self.low[j], self.high[j])
            needless = moved[j] == point[j] or (rough and bool(ends) and ends[0][1] is not here)
            there = None if needless else self.density(moved)
            defined = there is not None and all(np.isfinite(part).all() for part in there)
            ends.append((moved[j], there) if there is not None and defined else (point[j], here))
        (left, before), (right, after) = ends
        return Gaussian(*((b - a) / (right - left or 1.0) for a, b in zip(before, after, strict=True)))

    def _score(self, point: Array, here: Gaussian, rough: bool) -> tuple[Array, Array]:
        """The log-likelihood's gradient, and the information."""
        free, (count, size) = np.flatnonzero(self.low < self.high), here.residuals.shape
        needed = 8 * len(free) * (here.residuals.size + 2 * here.covariance.size)
        limits.require_memory(needed, f"Fitting {len(free)} numbers to {count:,} transitions", "Use fewer.")
        whitener = here.whitener()
        white, shifts, stretches = applied(whitener, here.residuals), np.zeros((len(free), count * size)), {}
        for row, j in zip(shifts, free.tolist(), strict=True):
            residuals, covariance = self._derivative(point, here, j, rough)
            row[...] = applied(whitener, residuals).ravel()
            if covariance.any():
                stretches[j] = whitener @ covariance @ whitener.swapaxes(1, 2)
        score, information = np.zeros(len(point)), np.zeros((len(point), len(point)))
        score[free], information[np.ix_(free, free)] = -shifts @ white.ravel(), shifts @ shifts.T
        for j, stretch in stretches.items():
            score[j] += (np.sum(white * applied(stretch, white)) - count * np.einsum("kii->k", stretch).mean()) / 2
        if stretches:
            flat = np.array(np.broadcast_arrays(*stretches.values()))
            repeats, flat = count / flat.shape[1], flat.reshape(len(flat), -1)
            information[np.ix_(list(stretches), list(stretches))] += repeats * flat @ flat.T / 2
        return score, information

    def _renew_nudges(self, point: Array, information: Array, count: int) -> None:
        felt = np.sqrt(count / information.diagonal())
        sizes = np.maximum(np.maximum(abs(point), self.sizes), np.minimum(felt, 1.0))
        self._nudges = np.maximum(np.minimum(NUDGE * sizes, LARGEST_NUDGE * felt), 1e-11 * abs(point))

    def _move(self, point: Array, score: Array, information: Array, damping: float) -> Array:
        """Levenberg and Marquardt's. It leaves alone what the data do not determine, and what presses on a bound."""
        moving, move = information.diagonal() > 0, np.zeros(len(point))
        moving &= ~(((point <= self.low) & (score < 0)) | ((point >= self.high) & (score > 0)))
        scales = np.sqrt(information.diagonal()[moving])
        sizes, axes = np.linalg.eigh(information[np.ix_(moving, moving)] / np.outer(scales, scales))
        weights = np.where(sizes > FLAT, 1 / (sizes + damping), 0.0)
        move[moving] = axes @ (weights * (axes.T @ (score[moving] / scales))) / scales
        return move

    def _better(self, point: Array, level: float, move: Array, slope: float) -> tuple[Array, Gaussian, float] | None:
        """The end of the move, or the top of the parabola along it if that is much nearer and better."""
        best, share = None, 1.0
        for _ in range(2):
            moved = np.clip(point + share * move, self.low, self.high)
            there = self.density(moved)
            found = -math.inf if there is None else there.log_likelihood()
            if there is not None and found > (best[2] if best else level):
                best = moved, there, found
            if slope <= 0 or found - level > slope / 4:
                break
            share = max(slope / (2 * (slope - (found - level))), 0.1)
        return best

    def maximum(self, point: Array, here: Gaussian, rival: float | None = None) -> Maximum:
        """From a point with a finite likelihood, and its density.

        A search that only has to be compared with a `rival` likelihood is rough, the more so the further behind it is.
        """
        level, calm = here.log_likelihood(), 0
        for iteration in range(ITERATIONS if rival is None else ROUGH_ITERATIONS):
            score, information = self._score(point, here, rival is not None)
            self._renew_nudges(point, information, len(here.residuals))
            distance = float(score @ self._move(point, score, information, 0.0))
            precision = EXACT if rival is None else max(CLOSE, BEHIND * (rival - level))
            if distance < precision and iteration:  # the first nudges were guesses
                break
            for tried in range(calm, len(DAMPINGS)):
                move = self._move(point, score, information, DAMPINGS[tried])
                if (found := self._better(point, level, move, float(score @ move))) or distance < CLOSE**3:
                    break
            if found:
                crawls = rival is not None and found[2] - level < precision / 10
                (point, here, level), calm = found, max(tried - 2, 0)
                if crawls:
                    break
            elif iteration and not calm:
                break
            else:
                calm = 0
        return Maximum(point, level, here, information, distance < CLOSE)
