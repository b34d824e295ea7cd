"""The past of a state or control: what `lag`, `memory`, `integral` and `weighted` mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from . import checks, limits
from .checks import Array

RULES = ("midpoint", "trapezoid")
FOREVER = -1


@dataclass(frozen=True)
class Term:
    """One value read from the past of `signal`, "x" or "u".

    A "weighted" term has weights `(times, points)` or `(times, points, outputs, components)`,
    latest point first, with one time unless they change from step to step.
    """

    signal: str
    kind: str
    steps: int  # how far back it reaches, or FOREVER
    decay: float = 0.0
    rule: str = "midpoint"
    weights: Array | None = field(default=None, compare=False)

    def same(self, other: Term) -> bool:
        return self == other and np.array_equal(np.asarray(self.weights), np.asarray(other.weights))

    def size(self, width: int) -> int:
        return self.weights.shape[2] if self.weights is not None and self.weights.ndim == 4 else width

    def at(self, k: int) -> Term:
        """The term with the weights of step k alone."""
        if self.weights is None:
            return self
        return replace(self, weights=self.weights[None, min(max(k, 0), len(self.weights) - 1)])

    def memory_weights(self, h: float, known: int) -> Array:
        """A memory's weights, latest point first, when the signal varies over `known` past steps."""
        cells = known if self.steps == FOREVER else self.steps
        weights = quadrature(lambda s: np.exp(self.decay * s), cells, h, self.rule, self.signal)
        if self.steps == FOREVER:  # the constant past before that is integrated exactly
            weights[-1] += math.exp(-self.decay * cells * h) / self.decay
        return weights


def quadrature(kernel: Callable[[Array], Array], cells: int, h: float, rule: str, signal: str) -> Array:
    """Weights for ∫ kernel(s) S(t + s) ds over `cells` steps, latest point first.

    The state is known at the ends of each cell; a control is constant over it.
    """
    if rule == "midpoint":
        near = far = kernel(-(np.arange(max(cells, 1)) + 0.5) * h)[:cells]  # an empty window still has a shape
    else:
        ends = kernel(-np.arange(cells + 1) * h)
        near, far = ends[:-1], ends[1:]
    weights = np.zeros((max(cells + (signal == "x"), 1), *near.shape[1:]))
    weights[:cells] += near * h / 2
    weights[len(weights) - cells :] += far * h / 2
    return weights


def _identity(value: Any, held: list[Any]) -> Any:
    """A key that two kernels share only if they are the same function of the same values.

    It holds ids, which stay valid while `held` keeps their objects alive.
    """
    if isinstance(value, int | float | np.ndarray):
        return np.shape(value), np.asarray(value).tobytes()
    if any(value is other for other in held):
        return next(i for i, other in enumerate(held) if value is other)
    held.append(value)
    if isinstance(value, list | tuple | dict):
        return tuple(_identity(item, held) for item in (value.items() if isinstance(value, dict) else value))
    if not hasattr(value, "__code__"):
        return "id", id(value)
    captured = [cell.cell_contents for cell in value.__closure__ or ()]
    captured += [value.__defaults__, value.__kwdefaults__, getattr(value, "__self__", None)]
    return id(value.__code__), _identity(captured, held)


class Past:
    """The methods that `x` and `u` have beyond an array's. A subclass says how a term is read."""

    signal: str
    h: float
    kernels: dict[Any, tuple[Any, Array]]  # spares calling an unchanged kernel again at every step

    def _read(self, term: Term) -> Any:
        raise NotImplementedError

    def _steps(self, name: str, length: Any) -> int:
        if getattr(length, "is_traced", False):
            raise ValueError(f"{name} depends on the state or the control. A delay must be a fixed number.")
        return checks.whole_steps(name, length, self.h, limits.STEPS)

    def lag(self, delay: float) -> Any:
        """The value `delay` ago, which must be a whole number of steps."""
        return self._read(Term(self.signal, "lag", self._steps(f"the delay in {self.signal}.lag", delay)))

    def memory(self, decay: float, window: float = math.inf, rule: str = "midpoint") -> Any:
        """∫ exp(decay·s) X(t + s) ds over [-window, 0], in O(1) work per step."""
        name = f"{self.signal}.memory"
        if getattr(decay, "is_traced", False):
            raise ValueError(f"the decay in {name} depends on the state or the control. It must be a fixed number.")
        decay = checks.number(f"the decay in {name}", decay)
        endless = isinstance(window, float) and window == math.inf
        steps = FOREVER if endless else self._steps(f"the window in {name}", window)
        if steps == FOREVER and decay <= 0:
            raise ValueError(f"{name}({decay:g}) over the whole past is infinite. Use a positive decay or a window.")
        return self._read(Term(self.signal, "memory", steps, decay, checks.choice("rule", rule, RULES)))

    def integral(self, kernel: Callable[[float], Any], window: float, rule: str = "midpoint") -> Any:
        """∫ kernel(s) X(t + s) ds over [-window, 0]. The kernel gives a number or a matrix."""
        name = f"{self.signal}.integral"
        if not callable(kernel):
            raise TypeError(f"{name} takes a function of s ≤ 0 and then a window, not {kernel!r}.")
        steps = self._steps(f"the window in {name}", window)
        held: list[Any] = []
        key = _identity(kernel, held), self.signal, steps, checks.choice("rule", rule, RULES)
        if key not in self.kernels:

            def values(times: Array) -> Array:
                return checks.real_array(f"the kernel in {name}", [kernel(s) for s in times])

            if len(self.kernels) > 64:  # they change with every step
                self.kernels.clear()
            self.kernels[key] = held, quadrature(values, steps, self.h, rule, self.signal)
        return self.weighted(self.kernels[key][1])

    def weighted(self, weights: Any) -> Any:
        """Σ weights[j] X(t - jh), or Σ weights[j] u(t - (j + 1)h). Each is a number or a matrix."""
        name, width = f"the weights of {self.signal}", len(self)  # type: ignore[arg-type]
        array = checks.real_array(name, weights)
        if array.ndim == 2 and array.shape[1] == width:
            array = array[:, :, None] * np.eye(width)
        fits = array.ndim == 1 or (array.ndim == 3 and array.shape[2] == width)
        if not (fits and array.size and len(array) <= limits.STEPS + 1):
            raise ValueError(
                f"{name} have shape {array.shape}. For each of up to {limits.STEPS + 1:,} past points, "
                f"give a number, a vector of {width} or a matrix with {width} columns."
            )
        return self._read(Term(self.signal, "weighted", len(array) - (self.signal == "x"), weights=array[None]))
