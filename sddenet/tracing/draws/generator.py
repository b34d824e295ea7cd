"""A NumPy generator whose every law is written in terms of standard normal and uniform numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.support.errors import Untraceable
from sddenet.tracing.array import Traced

from .functions import Stored, poisson_counts

Basic = Callable[[str, tuple[int, ...]], Any]  # ("normal" or "uniform", a shape) -> real or traced numbers
MOST_INTEGERS = 2**32  # to choose among, so that 53 random bits favour none
COUNTED_RATE = 16.0  # above which a table finds a Poisson count sooner than counting does
LONGEST_TABLE = 2**20


def _numbers(value: Any) -> Any:
    return value if isinstance(value, Traced) else np.asarray(value, float)


def _whole(values: Any, dtype: Any = np.int64) -> Any:
    """A traced array holds whole numbers as it does any others."""
    return values if isinstance(values, Traced) and np.dtype(dtype) != bool else values.astype(dtype)


def _shape(size: Any) -> tuple[int, ...]:
    return () if size is None else tuple(map(int, np.atleast_1d(size)))


def _chances(log_ratios: Array) -> Array:
    """Up to a factor, from the logarithm of each one's ratio to the one before."""
    logarithms = np.append(0.0, np.cumsum(log_ratios))
    return np.asarray(np.exp(logarithms - logarithms.max()))


def _counts_up_to(last: float) -> Array:
    if last > LONGEST_TABLE:
        raise Untraceable(f"a count may pass {LONGEST_TABLE:,}.")
    return np.arange(1.0, last + 1)


class Generator(np.random.Generator):
    """`basic` supplies the numbers. Any method that is not written here is refused."""

    def __init__(self, basic: Basic) -> None:
        super().__init__(np.random.SFC64())  # unseeded, so that nothing which reaches it is ever repeated
        self._basic = basic

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and name not in vars(Generator):
            raise Untraceable(f"rng.{name} is not traced.")
        return super().__getattribute__(name)

    def _draw(self, kind: str, size: Any, *arguments: Any) -> Any:
        return self._basic(kind, np.broadcast_shapes(*map(np.shape, arguments)) if size is None else _shape(size))

    def _index(self, chances: Array, size: Any) -> Any:
        total = np.cumsum(chances)
        return np.searchsorted(total[:-1] / total[-1], self._draw("uniform", size), side="right")

    def random(self, size: Any = None, dtype: Any = float) -> Any:  # type: ignore[override]
        return self._draw("uniform", size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return _numbers(low) + (_numbers(high) - _numbers(low)) * self._draw("uniform", size, low, high)

    def standard_normal(self, size: Any = None, dtype: Any = float) -> Any:  # type: ignore[override]
        return self._draw("normal", size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _numbers(loc) + _numbers(scale) * self._draw("normal", size, loc, scale)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return np.exp(self.normal(mean, sigma, size))

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """By the symmetric root, which is the same on every machine."""
        cov = np.asarray(cov, float)
        variances, axes = np.linalg.eigh(cov)
        if not np.allclose(cov, cov.T, rtol=1e-12, atol=0) or variances[0] < -1e-12 * variances[-1]:
            raise Untraceable("a covariance is not symmetric and positive.")
        root = axes * np.sqrt(np.maximum(variances, 0.0)) @ axes.T
        return _numbers(mean) + self._draw("normal", (*_shape(size), len(cov))) @ root

    def standard_exponential(self, size: Any = None, dtype: Any = float, method: str = "") -> Any:  # type: ignore[override]
        return -np.log(self._draw("uniform", size))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return -_numbers(scale) * np.log(self._draw("uniform", size, scale))

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        twice = 2 * self._draw("uniform", size, loc, scale)
        return _numbers(loc) + _numbers(scale) * np.sign(1 - twice) * np.log(np.minimum(twice, 2 - twice))

    def standard_t(self, df: Any, size: Any = None) -> Any:
        """The polar form of Bailey (1994)."""
        radius = np.sqrt(_numbers(df) * np.expm1(-2 / _numbers(df) * np.log(self._draw("uniform", size, df))))
        return radius * np.cos(math.pi * self._draw("uniform", size, df))

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        low, high = (0, low) if high is None else (low, high)
        low, high = np.trunc(np.asarray(low, float)), np.trunc(np.asarray(high, float)) + endpoint
        if max(np.max(abs(low)), np.max(abs(high))) > MOST_INTEGERS:
            raise Untraceable("the integers are too large.")
        return _whole(low + np.floor((high - low) * self._draw("uniform", size, low, high)), dtype)

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        if not replace:
            raise Untraceable("rng.choice without replacement is not traced.")
        items = np.asarray(a)
        count = items.shape[axis] if items.ndim else int(items)
        index = self.integers(count, size=size) if p is None else self._index(np.asarray(p, float), size)
        if not items.ndim:
            return index
        return (items.view(Stored) if isinstance(index, Traced) else items).take(index, axis)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        rate = _numbers(lam)
        if isinstance(rate, Traced) or rate.size > 1 or rate.item() <= COUNTED_RATE:
            return _whole(poisson_counts(self._draw("uniform", size, rate), rate))
        counts = _counts_up_to(rate.item() + 10 * math.sqrt(rate.item()) + 20)
        return self._index(_chances(np.log(rate.item() / counts)), rate.shape if size is None else size)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        if np.ndim(n) == 0 and int(n) == 1:
            return _whole(1.0 * (self._draw("uniform", size, p) < _numbers(p)))
        if np.ndim(n) or np.ndim(p) or not 0 < float(p) < 1:
            raise Untraceable("rng.binomial is traced for one trial, or for one number of trials and one chance.")
        counts = _counts_up_to(int(n))
        return self._index(_chances(np.log((int(n) + 1 - counts) / counts * float(p) / (1 - float(p)))), size)
