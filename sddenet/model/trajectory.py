"""One path's states and controls, as the real arrays with a past that a problem's methods take."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.terms import Term

from .delays import Past


class _Signal(Past, np.ndarray):
    """The current value. Its past is in `points`, oldest first, and varies over the last `known` steps."""

    points: Array
    known: int

    def read(self, term: Term) -> Array:
        def latest(count: int) -> Array:
            return self.points[np.maximum(len(self.points) - 1 - np.arange(count), 0)]

        if term.kind == "lag":
            if term == Term("u", "lag", 0):
                return np.array(self)
            return np.array(self.points[max(len(self.points) - 1 - term.steps + (self.signal == "u"), 0)])
        weights = term.memory_weights(self.h, self.known) if term.weights is None else term.weights[0]
        return np.asarray(np.einsum("j,ji->i" if weights.ndim == 1 else "joi,ji->o", weights, latest(len(weights))))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


class Trajectory:
    """The states and controls so far, which it presents as a problem's `x` and `u`."""

    def __init__(self, h: float, steps: int, history: Array, past_controls: Array) -> None:
        self.h, self.start, self.control_start = h, len(history) - 1, len(past_controls)
        self.states = np.vstack([history, np.zeros((steps, history.shape[1]))])
        self.controls = np.vstack([past_controls, np.zeros((steps, past_controls.shape[1]))])
        self._kernels: dict[Any, Any] = {}

    def _signal(self, name: str, points: Array, known: int, current: Array) -> Any:
        signal = current.view(_Signal)
        signal.signal, signal.h, signal.kernels = name, self.h, self._kernels
        signal.points, signal.known = points, known
        signal.flags.writeable = False
        return signal

    def x(self, k: int) -> Any:
        points = self.states[: max(self.start + k, 0) + 1]
        return self._signal("x", points, len(points) - 1, points[-1])

    def u(self, k: int, acting: bool = True) -> Any:
        """Until the policy is `acting`, the current control is NaN; tracing has refused whatever reads it."""
        end = max(self.control_start + k, 0)
        current = self.controls[end] if acting else np.full(self.controls.shape[1], np.nan)
        return self._signal("u", self.controls[: max(end, 1)], end, current)
