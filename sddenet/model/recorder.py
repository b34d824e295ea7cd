"""Tracing a problem's methods over its grid, and holding each to its results on real arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sddenet.support.checks import Array
from sddenet.support.errors import location
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.terms import STATE, Expression
from sddenet.tracing.trace import trace
from sddenet.tracing.verify import Point, verify

from .delays import Signal
from .trials import Trial

Call = Callable[[float, Any, Any, Any], Any]  # (t, x, u, noise) -> what a method adds to the model
TIMELESS_CALLS = 512  # at most, to see that a stationary problem's method ignores the time


class _Unverified(NamedTuple):
    method: Any
    node: Node
    call: Call
    times: Array
    first: int
    acting: bool


class Recorder:
    """For states, controls and noises of these sizes. If it is `timeless`, no method may depend on the time."""

    def __init__(self, n: int, m: int, noises: int, h: float, timeless: bool) -> None:
        self.n, self.m, self.noises, self.h, self.timeless = n, m, noises, h, timeless
        self._kernels: dict[Any, Any] = {}
        self._unverified: list[_Unverified] = []

    def x(self) -> Signal:
        return Signal("x", self.n, self.h, Node("term", self.n, (), STATE), self._kernels)

    def _traced_call(self, call: Call, acting: bool, t: float) -> Any:
        u = Signal("u", self.m, self.h, Node("input", self.m, (), "u") if acting else None, self._kernels)
        return call(t, self.x(), u, Traced(Node("input", self.noises, (), "noise"), (self.noises,)))

    def record(self, method: Any, call: Call, times: Array, first: int = 0, acting: bool = True) -> Node:
        """Trace the call at these times, which belong to the steps from `first` on. A policy is not `acting` yet."""
        called = times
        if self.timeless and len(times) > TIMELESS_CALLS:
            called = times[np.linspace(0, len(times) - 1, TIMELESS_CALLS).astype(int)]
        node = trace(method, partial(self._traced_call, call, acting), called)
        if self.timeless and Expression(tuple(ordered([node]))).varies:
            raise ValueError(
                f"{location(method)[0]}: it depends on t, and a `stationary` problem has no clock. Make whatever "
                "changes part of the state, such as a season's phase or a set point; and for exp(-r t), set `discount`."
            )
        self._unverified.append(_Unverified(method, node, call, times, first, acting))
        return node

    def verify(self, trials: Iterable[Trial]) -> None:
        """Check all that has been traced since the last call."""
        unverified, self._unverified, points = self._unverified, [], list(trials)
        for method, node, call, times, first, acting in unverified:
            for trial in points:
                if 0 <= trial.k - first < len(times):
                    t = times[trial.k - first]
                    real, traced = partial(call, t, *trial[1:]), partial(self._traced_call, call, acting, t)
                    verify(method, node, Point(trial.k - first, trial.leaves, real, traced))
