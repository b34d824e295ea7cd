"""Functions of the known parameters, from which a risk criterion's level is made for each path."""

from __future__ import annotations

import itertools
import math

import numpy as np

from sddenet.support.checks import Array

from .family import Family

MOST_TILTS = 48
HIGHEST_DEGREE = 6
MOST_CURVED = 6  # axes that have terms beyond their own value
NEGLIGIBLE = 1e-4  # of the largest variance
DEPENDENT = 1e-3  # of a function's size: if no more is left by those before it, it adds nothing
QUANTILES = 65


class Tilts:
    """Polynomials in the parameters' principal axes, in order of degree. They are orthonormal, and have mean zero.

    Those beyond the second degree are in the axes' ranks, so that no far-out draw makes them large.
    """

    def __init__(self, family: Family) -> None:
        self._columns = np.concatenate([np.r_[family.columns[parameter]] for parameter in family.known])
        count = min(len(parameter.samples) for parameter in family.known)
        sample = np.hstack([np.roll(one.samples[:count], i, axis=0) for i, one in enumerate(family.known)])
        self._centre, deviation = sample.mean(axis=0), sample.std(axis=0)
        scale = np.divide(1, deviation, where=deviation > 1e-12 * abs(self._centre), out=np.zeros_like(deviation))
        _, sizes, axes = np.linalg.svd((sample - self._centre) * scale / math.sqrt(count), full_matrices=False)
        kept = np.flatnonzero(sizes**2 > NEGLIGIBLE * sizes[0] ** 2)[: MOST_TILTS // 2]
        self._axes = scale[:, None] * axes[kept].T / sizes[kept]
        curved = min(len(kept), MOST_CURVED)
        self._quantiles = np.quantile(
            (sample - self._centre) @ self._axes[:, :curved], np.linspace(0, 1, QUANTILES), axis=0
        )
        self._products: list[tuple[int, ...]] = []
        for degree in range(2, HIGHEST_DEGREE + 1):
            further = list(itertools.combinations_with_replacement(range(curved), degree))
            if degree > 2 and len(kept) + len(self._products) + len(further) > MOST_TILTS // 2:
                break
            self._products += further
        self._transform = _orthonormalising(self._raw(sample))

    def __len__(self) -> int:
        return int(self._transform.shape[1])

    def _raw(self, known: Array) -> Array:
        """(1 + functions, paths), the constant first."""
        axes, levels = ((known - self._centre) @ self._axes).T, np.linspace(-1, 1, QUANTILES)
        ranks = [np.interp(axis, knots, levels) for axis, knots in zip(axes, self._quantiles.T, strict=False)]
        products = (math.prod((axes if len(factors) == 2 else ranks)[i] for i in factors) for factors in self._products)
        return np.array([np.ones(len(known)), *axes, *products])

    def __call__(self, values: Array) -> Array:
        """(paths, tilts), from the values of all the family's parameters."""
        return np.asarray(self._raw(values[:, self._columns]).T @ self._transform)


def _orthonormalising(functions: Array) -> Array:
    """The columns that combine these rows into orthonormal ones, by Gram and Schmidt. The first is left out."""
    gram, columns = functions @ functions.T / functions.shape[1], list[Array]()
    for column in np.eye(len(gram)):
        size = math.sqrt(column @ gram @ column)
        for other in columns:
            column = column - (other @ gram @ column) * other
        if (left := math.sqrt(max(column @ gram @ column, 0.0))) > DEPENDENT * size:
            columns.append(column / left)
    return np.array(columns).T[:, 1:]
