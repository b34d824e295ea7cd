"""The past of a state or control: what `lag`, `memory`, `integral` and `weighted` mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Node
from sddenet.tracing.terms import FOREVER, Term, quadrature_weights

QUADRATURES = ("midpoint", "trapezoid")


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

    def read(self, term: Term) -> Any:
        raise NotImplementedError

    def _steps(self, name: str, length: Any) -> int:
        if getattr(length, "is_traced", False):
            raise ValueError(f"{name} depends on the state or the control. A delay must be a fixed number.")
        return checks.whole_steps(name, length, self.h, limits.STEPS)

    def lag(self, delay: float) -> Any:
        """The value `delay` ago, which must be a whole number of steps."""
        return self.read(Term(self.signal, "lag", self._steps(f"the delay in {self.signal}.lag", delay)))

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
        return self.read(Term(self.signal, "memory", steps, decay, checks.choice("rule", rule, QUADRATURES)))

    def integral(self, kernel: Callable[[float], Any], window: float, rule: str = "midpoint") -> Any:
        """∫ kernel(s) X(t + s) ds over [-window, 0]. The kernel gives a number or a matrix."""
        name = f"{self.signal}.integral"
        if not callable(kernel):
            raise TypeError(f"{name} takes a function of s ≤ 0 and then a window, not {kernel!r}.")
        steps = self._steps(f"the window in {name}", window)
        held: list[Any] = []
        key = _identity(kernel, held), self.signal, steps, checks.choice("rule", rule, QUADRATURES)
        if key not in self.kernels:

            def values(times: Array) -> Array:
                return checks.real_array(f"the kernel in {name}", [kernel(s) for s in times])

            if len(self.kernels) > 64:  # they change with every step
                self.kernels.clear()
            self.kernels[key] = held, quadrature_weights(values, steps, self.h, rule, self.signal)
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
        return self.read(Term(self.signal, "weighted", len(array) - (self.signal == "x"), weights=array[None]))


NO_CURRENT_CONTROL = (
    "a policy or an observation cannot read the current control, which is not chosen yet. "
    "Read its past, such as u.lag(h) for the previous step."
)


class Signal(Past, Traced):
    """x or u. Without a `current` node, only its past can be read."""

    writable = False

    def __init__(self, signal: str, width: int, h: float, current: Node | None, kernels: dict[Any, Any]) -> None:
        Traced.__init__(self, current or Node("input", width), (width,))
        self.signal, self.h, self.kernels, self._has_current = signal, h, kernels, current is not None

    @property
    def node(self) -> Node:
        if not self._has_current:
            raise ValueError(NO_CURRENT_CONTROL)
        return self._node

    def read(self, term: Term) -> Traced:
        if term == Term("u", "lag", 0):
            return self.copy()
        size = term.size(self.size)
        return Traced(Node("term", size, (), term), (size,))
