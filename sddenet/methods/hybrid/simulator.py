"""A `Window`'s methods on whole arrays of rows, through the engine, in float64."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.device import Device
from sddenet.methods.fitting import RowMap, map_rows
from sddenet.model.sampling import Sampler
from sddenet.policies.policy import constant_policy
from sddenet.support.checks import Array
from sddenet.tracing.derivative import value_and_slope

from .window import Window


class Moved(NamedTuple):
    rows: Array
    costs: Array
    penalties: Array


class WindowSimulator:
    def __init__(self, window: Window, device: Device) -> None:
        self.window, self.model, self.device = window, window.model, device

    def start(self, sampler: Sampler, paths: int) -> Array:
        """The rows at time 0."""
        reader = constant_policy(self.model, terms=self.window.terms)
        engine = new_engine(self.model, reader, self.device, "float64", paths)
        return np.concatenate([part.inputs[:, 0].copy() for part in engine.recordings(sampler, range(paths))])

    def step(self, rows: Array, controls: Array, noise: Array, k: int) -> Moved:
        size, m = self.window.size, self.model.m

        def moved(row: Any) -> Any:
            return np.hstack(self.window.step(row, row[size : size + m], row[size + m :], k))

        result = map_rows(np.hstack([rows, controls, noise]), moved, size + 2, self.device)
        return Moved(result[:, :size], result[:, size], result[:, size + 1])

    def for_actor(self, rows: Array, k: int) -> Array:
        own = self.model.observe
        return rows if own is None else map_rows(rows, lambda row: self.window.for_actor(row, k), own.size, self.device)

    def for_critic(self, rows: Array) -> Array:
        """Before the horizon."""
        return np.column_stack([rows, self._terminal(rows)])

    def at_horizon(self, rows: Array) -> Array:
        """The terminal cost."""
        return map_rows(rows, lambda row: self.window.terminal(row, self.model.steps), 1, self.device)[:, 0]

    def _terminal_cost(self, row: Any) -> Any:
        return self.window.terminal(row, 0)

    @cached_property
    def _terminal(self) -> RowMap:
        return RowMap(self._terminal_cost, self.window.size, 1, self.device)

    @cached_property
    def terminal_slopes(self) -> RowMap:
        size = self.window.size
        return RowMap(lambda row: value_and_slope(self._terminal_cost, row)[1], size, size, self.device)
