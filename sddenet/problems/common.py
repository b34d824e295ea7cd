"""What the built-in problems share."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.model.problem import Problem
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced
from sddenet.tracing.parameters import on_samples
from sddenet.tracing.terms import FOREVER, Term

from .odes import integrated


class OneDelay:
    """The `history_length` of a problem whose history spans its `delay`, unless an instance is given another."""

    def __get__(self, problem: Any, kind: type) -> Any:
        return getattr(problem, "delay", None)


class Benchmark(Problem):
    """A dataclass problem whose derived values are kept until a parameter changes."""

    def __setattr__(self, name: str, value: Any) -> None:
        fields = {field.name for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        if name in fields:
            for derived in [key for key in self.__dict__ if key.startswith("_")]:
                del self.__dict__[derived]
        super().__setattr__(name, value)

    def check_numbers(self, *names: str) -> None:
        checks.number("horizon", self.horizon, 0, strict=True)
        self.steps = checks.whole("steps", self.steps)
        for name in names:
            check_range(name, getattr(self, name))

    def step_of(self, t: float) -> int:
        return round(t / self.horizon * self.steps)

    def solve_backward(self, rate: Callable[[float, Array], Any], final: Any) -> Array:
        """The solution of y' = rate(t, y) with y(horizon) = final, at every time of the grid."""
        times, values = np.linspace(self.horizon, 0, self.steps + 1).tolist(), [np.ravel(final).astype(float)]
        for start, end in itertools.pairwise(times):
            values.append(integrated(rate, values[-1], start, end))
        return np.array(values[::-1])

    def initial_memory(self, history: Array, decay: float, finite: bool) -> Array:
        """Y(0) for histories of shape (paths, times, state_dim) that span the memory's window."""
        known = history.shape[1] - 1
        memory = Term("x", "memory", known if finite else FOREVER, decay)
        return np.asarray(memory.memory_weights(self.horizon / self.steps, known)[::-1] @ history)


def check_range(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False) -> None:
    """A number, or each draw of one that varies."""
    draws = on_samples(value.node) if isinstance(value, Traced) and not value.shape else None
    for one in [value] if draws is None else [draws.min(), draws.max()]:
        checks.number(name, one, low, high, strict=strict)


def at(coefficient: Any, t: float) -> Any:
    """A coefficient that is either constant or a function of time."""
    return coefficient(t) if callable(coefficient) else coefficient


def geometric_history(
    t: Array, rng: np.random.Generator, paths: int, start: tuple[float, float], drift: float, volatility: float
) -> Array:
    """Euler steps of a geometric Brownian motion, from a uniform start."""
    h = t[1] - t[0] if len(t) > 1 else 0.0
    factors = np.empty((len(t), paths))
    factors[0] = rng.uniform(*start, paths)
    factors[1:] = 1 + drift * h + volatility * h**0.5 * rng.standard_normal((len(t) - 1, paths))
    for earlier, row in itertools.pairwise(factors):  # far faster than np.cumprod along this axis
        row *= earlier
    return factors.T[:, :, None]
