"""States and controls so far, as the real arrays with a past that a problem's methods take, and every term's value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import PAST_METHODS, lift
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.interpret import node_value, population_means
from sddenet.tracing.parameters import Parameter
from sddenet.tracing.terms import FOREVER, Term
from sddenet.tracing.trace import trace

from .delays import Past, traced_signal
from .step import flattened


class _Signal(Past, np.ndarray):
    """The value at step k of a path."""

    path: Trajectory
    k: int

    def _moving(self, delay: Any, longest: float) -> Any:
        return float(np.clip(delay, self.nearest * self.h, longest).item())

    def read(self, term: Term) -> Array:
        if term == Term("u", "lag", 0):
            return np.array(self)
        return self.path.read(term, self.k)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


def _rows(table: Array, steps: range, first: int) -> Array:
    """A table's rows for these steps. It holds its end rows beyond its ends."""
    return table.take(np.arange(steps.start - first, steps.stop - first), axis=0, mode="clip")


class Trajectory:
    """One path, or many if `history` is (paths, times, state_dim). Only one path can be a problem's `x` and `u`."""

    def __init__(self, h: float, steps: int, history: Array, past_controls: Array) -> None:
        self.h, self.start, self.control_start = h, history.shape[-2] - 1, past_controls.shape[-2]
        self._paths = history.shape[:-2]
        self.states = np.zeros((*self._paths, self.start + 1 + steps, history.shape[-1]))
        self.controls = np.zeros((*self._paths, self.control_start + steps, past_controls.shape[-1]))
        self.states[..., : self.start + 1, :], self.controls[..., : self.control_start, :] = history, past_controls
        self._kernels: dict[Any, Any] = {}
        self.parameters: dict[Parameter, Array] = {}  # of each path; any other has its typical value
        self.population = 1

    def parameter(self, node: Node) -> Array:
        return self.parameters.get(node.detail, node.detail.samples[0])

    def _signal(self, name: str, k: int, current: Array, acting: bool) -> Any:
        signal = current.view(_Signal)
        signal.signal, signal.h, signal.kernels, signal.acting = name, self.h, self._kernels, acting
        signal.path, signal.k = self, k
        signal.flags.writeable = False
        return signal

    def x(self, k: int) -> Any:
        return self._signal("x", k, self.states[max(self.start + k, 0)], True)

    def u(self, k: int, acting: bool = True) -> Any:
        """Until the policy is `acting`, the current control is NaN; tracing has refused whatever reads it."""
        current = self.controls[max(self.control_start + k, 0)] if acting else np.full(self.controls.shape[1], np.nan)
        return self._signal("u", k, current, acting)

    def read(self, term: Term, k: int) -> Array:
        """A term's value at step k."""
        return self._term(term, range(k, k + 1), 0)[..., 0, :]

    def values(self, node: Node, k: int, **inputs: Array) -> Array:
        """A graph's value at step k. `inputs` are its inputs by name, and "u" is by default the step's control."""
        return self.over(node, range(k, k + 1), **{name: value[..., None, :] for name, value in inputs.items()})[
            ..., 0, :
        ]

    def over(self, node: Node, steps: range, first: int = 0, /, **inputs: Array) -> Array:
        """A graph's values at these steps, as (..., steps, size). Its tables start at step `first`."""
        found: dict[Node, Array] = {}
        for part in ordered([node]):
            if part.op == "constant":
                value = _rows(part.detail, steps, first)
            elif part.op == "term":
                value = self._term(part.detail, steps, first)
            elif part.op == "parameter":
                value = self.parameter(part)[..., None, :]
            elif part.op == "mean":
                value = population_means(found[part.args[0]], self.population)
            elif part.op == "input":
                value = (
                    inputs[part.detail] if part.detail in inputs else self._points(Term(part.detail, "lag", 0), steps)
                )
            else:
                value = _operation(part, [found[arg] for arg in part.args])
            shape = (*self._paths, len(steps), part.size)
            found[part] = value if value.shape == shape else np.broadcast_to(value, shape)
        return np.array(found[node], float)

    def _points(self, term: Term, steps: range) -> Array:
        """The values that the term's signal or source has at these steps. They are constant before they are known."""
        if term.source:
            return self.over(term.source.output, steps, term.source.first)
        points, start = {"x": (self.states, self.start), "u": (self.controls, self.control_start)}[term.signal]
        return points.take(np.arange(start + steps.start, start + steps.stop), axis=-2, mode="clip")

    def _term(self, term: Term, steps: range, first: int) -> Array:
        if term.steps == FOREVER:
            return self._endless(term, steps)
        if term.kind == "lag":
            return self._lag(term, steps, first)
        weights = term.memory_weights(self.h, 0)[None] if term.weights is None else term.weights
        return self._sums(term, _rows(weights, steps, first + term.first), steps)

    def _lag(self, term: Term, steps: range, first: int) -> Array:
        if term.delay is None and not term.short:
            return self._points(term, range(steps.start - term.steps, steps.stop - term.steps))
        delay = self.over(term.delay.output, steps, first) if term.delay else np.array(term.steps - term.short)
        delay = np.broadcast_to(np.maximum(delay, term.nearest), (*self._paths, len(steps), 1))
        whole = np.minimum(np.nan_to_num(delay).astype(int), term.steps)
        latest, oldest = int(whole.min()), int(whole.max()) + 1
        points = self._points(term, range(steps.start - oldest, steps.stop - latest))
        place = np.arange(len(steps))[:, None] + oldest - whole
        newer, older = (np.take_along_axis(points, place - back, axis=-2) for back in (0, 1))
        return np.asarray(newer + (delay - whole) * (older - newer))

    def _sums(self, term: Term, weights: Array, steps: range) -> Array:
        """`weights` has a row for each step, with the latest point first."""
        count, late = weights.shape[1], int(term.signal == "u")
        points = self._points(term, range(steps.start - late - count + 1, steps.stop - late))
        if len(steps) == 1 and weights.ndim == 2:  # the usual case, at a fraction of the cost
            return np.asarray(np.einsum("kj,...ji->...ki", weights[:, ::-1], points))
        windows = np.lib.stride_tricks.sliding_window_view(points, count, axis=-2)[..., ::-1]
        return np.asarray(
            np.einsum("kj,...kij->...ki" if weights.ndim == 2 else "kjoi,...kij->...ko", weights, windows)
        )

    def _endless(self, term: Term, steps: range) -> Array:
        """The quadrature goes back to where the signal or source becomes constant."""
        known = max(self.control_start if read.signal == "u" else self.start for read in [term, *term.reads()])
        known = max(known, -term.source.first) if term.source else known
        sums = [self._sums(term, term.memory_weights(self.h, max(known + steps.start, 0))[None], steps[:1])]
        if len(steps) > 1:
            fade, newest = term.recursion(self.h)
            added = self._sums(term, _rows(newest[None], steps, 0), steps)
            for i, k in enumerate(steps[1:], 1):
                sums.append(fade * sums[-1] + added[..., i : i + 1, :] if k > -known else sums[-1])
        return np.concatenate(sums, axis=-2)


def _operation(node: Node, args: list[Array]) -> Array:
    """On arguments that are (..., steps, size)."""
    shape = args[0].shape[:-1]
    with np.errstate(all="ignore"):  # as in the unused branch of a `where`
        if node.op == "interp" and shape[-1] > 1:  # its knots may change with the step
            return np.concatenate([_operation(node, [arg[..., [i], :] for arg in args]) for i in range(shape[-1])], -2)
        return node_value(node, [arg.reshape(-1, arg.shape[-1]) for arg in args], 0).reshape(*shape, -1)


def with_any_past(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, for a trajectory's x and u. If it reads an expression's past, it is traced and interpreted."""

    @functools.wraps(method)
    def call(*args: Any) -> Any:
        try:
            return method(*args)
        except AttributeError as error:
            if error.name not in PAST_METHODS or not any(isinstance(arg, _Signal) for arg in args):
                raise
        x, shapes = next(arg for arg in args if isinstance(arg, _Signal)), []

        def traced(t: float) -> Any:
            timed = args if args[0] is x else (t, *args[1:])
            result = method(
                *(
                    traced_signal(a.signal, len(a), a.h, a.acting, a.kernels) if isinstance(a, _Signal) else a
                    for a in timed
                )
            )
            try:
                result = lift(result)
            except ValueError:  # a list of arrays of different sizes
                result = flattened(result)
            shapes.append(result.shape)
            return result

        node = trace(method, traced, [x.k * x.h if args[0] is x else args[0]])
        return x.path.values(node, x.k).reshape(shapes[0])

    return call
