"""The past of a state, a control or an expression: what `lag`, `memory`, `integral` and `weighted` mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing import recording
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Node, copied, ordered
from sddenet.tracing.parameters import is_parametric
from sddenet.tracing.terms import FOREVER, STATE, Expression, Term, quadrature_weights, reaching

from .varied_delays import longest_delay, memory_by_decay, weighted_by_lags

QUADRATURES = ("midpoint", "trapezoid")
ONE_DELAY = "Read each component with its own, as in x[0].lag(d)."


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


def _varies(array: Any) -> str:
    return "depends on a parameter that varies" if is_parametric(array.node) else "depends on the state or the control"


def _is_varied(value: Any) -> bool:
    """Whether it is a number or an array that only parameters decide."""
    return bool(getattr(value, "is_traced", False)) and is_parametric(value.node)


def _lifted(value: Any) -> Any:
    """A list or an array of objects, as one traced array if it can be."""
    with suppress(TypeError, ValueError):
        return (
            lift(value)
            if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)
            else value
        )
    return value


def _length(name: str, length: Any, h: float) -> float:
    """In steps. It is taken as whole if only rounding can have kept it from that."""
    if getattr(length, "is_traced", False):
        if length.value is None:
            raise ValueError(f"{name} {_varies(length)}, which only the delay in `lag` may.")
        length = length.value
    if np.size(length) > 1:
        raise ValueError(f"{name} has {np.size(length)} numbers. {ONE_DELAY}")
    steps = checks.number(name, length, 0) / h
    if steps > limits.STEPS or abs(steps - round(steps)) <= 1e-9 + 1e-7 * round(steps):
        return checks.whole_steps(name, length, h, limits.STEPS)
    return steps


class Past:
    """The methods that `x`, `u` and expressions of them have beyond an array's. A subclass says how a term is read."""

    signal: str
    h: float
    kernels: dict[Any, tuple[Any, Array]]  # spares calling an unchanged kernel again at every step
    acting = True  # whether the current control is known

    def read(self, term: Term) -> Any:
        raise NotImplementedError

    @property
    def label(self) -> str:
        return self.signal

    @property
    def nearest(self) -> int:
        """The least delay that can be read, in steps."""
        return int(self.signal == "u" and not self.acting)

    def _moving(self, delay: Any, longest: float) -> Any:
        """A delay that comes with a `longest`: a number, or an expression for it in steps."""
        name, traced = f"the delay in {self.label}.lag", lift(delay)
        if traced.size != 1:
            raise ValueError(f"{name} has {traced.size} numbers. {ONE_DELAY}")
        if traced.value is None:
            return _expression(np.clip(traced / self.h, 0.0, _length("`longest`", longest, self.h)), "a delay")
        if (length := traced.value.item()) > longest * (1 + 1e-9):
            raise ValueError(f"{name} is {length:g}, which is above longest = {longest:g}.")
        return length

    def lag(self, delay: Any, longest: float | None = None) -> Any:
        """The value `delay` ago, interpolated linearly between the times of the grid.

        A delay that depends on x or u needs `longest`, and is held between 0 and that.
        """
        name = f"the delay in {self.label}.lag"
        if longest is None and _is_varied(delay):
            longest = longest_delay(name, delay, self.h)
        if longest is not None:
            most = math.ceil(_length("`longest`", longest, self.h))
            delay = self._moving(delay, longest)
            if isinstance(delay, Expression):
                return self.read(Term(self.signal, "lag", max(most, 1), delay=delay, nearest=self.nearest))
        elif getattr(delay, "is_traced", False) and delay.value is None:
            raise ValueError(
                f"{name} depends on the state or the control, so say how long it can get: lag(delay, longest=...)."
            )
        return self.read(Term(self.signal, "lag", **reaching(_length(name, delay, self.h))))

    def memory(self, decay: Any, window: float = math.inf, rule: str = "midpoint") -> Any:
        """∫ exp(decay·s) X(t + s) ds over [-window, 0], in O(1) work per step."""
        name = f"{self.label}.memory"
        endless = type(window) in (float, np.float64) and window == math.inf
        if _is_varied(decay):
            length = math.inf if endless else self.h * _length(f"the window in {name}", window, self.h)
            return memory_by_decay(name, decay, length, lambda fixed: self.memory(fixed, window, rule))
        if getattr(decay, "is_traced", False):
            raise ValueError(f"the decay in {name} depends on the state or the control. It must be a fixed number.")
        decay = checks.number(f"the decay in {name}", decay)
        if endless and decay <= 0:
            raise ValueError(f"{name}({decay:g}) over the whole past is infinite. Use a positive decay or a window.")
        reach = reaching(FOREVER if endless else _length(f"the window in {name}", window, self.h))
        rule = checks.choice("rule", rule, QUADRATURES)
        return self.read(Term(self.signal, "memory", decay=decay, quadrature=rule, **reach))

    def integral(self, kernel: Callable[[float], Any], window: float, rule: str = "midpoint") -> Any:
        """∫ kernel(s) X(t + s) ds over [-window, 0]. The kernel gives a number or a matrix."""
        name = f"{self.label}.integral"
        if not callable(kernel):
            raise TypeError(f"{name} takes a function of s ≤ 0 and then a window, not {kernel!r}.")
        steps = _length(f"the window in {name}", window, self.h)
        held: list[Any] = []
        key = _identity(kernel, held), self.signal, steps, checks.choice("rule", rule, QUADRATURES)
        if key not in self.kernels and _is_varied(_lifted(kernel(np.float64(-self.h / 2)))):
            return self.weighted(self._varied_weights(kernel, steps, rule))
        if key not in self.kernels:

            def values(times: Array) -> Array:
                return checks.real_array(f"the kernel in {name}", [kernel(s) for s in times])

            if len(self.kernels) > 64:  # they change with every step
                self.kernels.clear()
            self.kernels[key] = held, quadrature_weights(values, steps, self.h, rule, self.signal)
        return self.weighted(self.kernels[key][1])

    def _varied_weights(self, kernel: Callable[[float], Any], steps: float, rule: str) -> Any:
        """The quadrature is linear in the kernel's values."""
        values: list[Any] = []

        def units(times: Array) -> Array:
            values.extend(kernel(s) for s in times)
            return np.eye(len(times))

        return quadrature_weights(units, steps, self.h, rule, self.signal) @ lift(values)

    def weighted(self, weights: Any) -> Any:
        """Σ weights[j] X(t - jh), or Σ weights[j] u(t - (j + 1)h). Each is a number or a matrix."""
        name, width = f"the weights of {self.label}", len(self)  # type: ignore[arg-type]
        if _is_varied(traced := _lifted(weights)):
            return weighted_by_lags(name, traced, lambda j: self.lag((j + (self.signal == "u")) * self.h))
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


def _expression(array: Any, what: str) -> Expression:
    nodes = copied(ordered([array.node]))
    if any(node.op == "input" and node.detail != "u" for node in nodes):
        raise ValueError(f"{what} cannot depend on the noise. Keep what is needed of it in a component of the state.")
    return Expression(tuple(nodes))


class _Delayed(Past):
    """The past of an expression. It keeps the expression's shape, unless a matrix of weights mixes its components."""

    label = "the expression"

    def __init__(self, h: float, kernels: dict[Any, Any], array: Traced) -> None:
        if not array.size:
            raise ValueError("an empty array has no past.")
        self.h, self.kernels, self.acting, self.array = h, kernels, recording.current().acting, array
        self.source = _expression(array, "an expression whose past is read")
        self.signal = "u" if self.source.reads_control else "x"

    def __len__(self) -> int:
        return self.array.size

    def read(self, term: Term) -> Traced:
        term = replace(term, source=self.source)
        size = term.size(len(self))
        return Traced(Node("term", size, (), term), self.array.shape if size == len(self) else (size,))


class Signal(Past, Traced):
    """x or u. Without a `current` node, only its past can be read."""

    writable = False

    def __init__(self, signal: str, width: int, h: float, current: Node | None, kernels: dict[Any, Any]) -> None:
        Traced.__init__(self, current or Node("input", width, (), "u"), (width,))
        self.signal, self.h, self.kernels, self.acting = signal, h, kernels, current is not None
        state = recording.current()
        state.h, state.past_of, state.acting = h, partial(_Delayed, h, kernels), state.acting and self.acting

    def _require_control(self) -> None:
        state = recording.current()
        if not state.lending:
            state.asked_control = True
            raise ValueError(NO_CURRENT_CONTROL)

    @property
    def node(self) -> Node:
        if not self.acting:
            self._require_control()
        return self._node

    def read(self, term: Term) -> Traced:
        if term.reads_control and not self.acting:
            self._require_control()
        size = term.size(self.size)
        return Traced(Node("term", size, (), term), (size,))


def traced_signal(signal: str, width: int, h: float, acting: bool, kernels: dict[Any, Any]) -> Signal:
    now = Node("term", width, (), STATE) if signal == "x" else Node("input", width, (), "u")
    return Signal(signal, width, h, now if acting else None, kernels)
