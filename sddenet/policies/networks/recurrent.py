"""Recurrent networks. Their kernels give the formulas."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddenet.kernels.networks import activations, trends
from sddenet.model.traced import Model
from sddenet.support import checks, limits
from sddenet.support.checks import Array

from .base import FEWEST_UNITS, Network, default_units
from .layout import Cell, Matrix

LOW_TREND, HIGH_TREND = 3, 6  # the default degrees for a small problem and for others
TREND_ROWS = 384  # the default is lowered until it needs no more
Stepped = tuple[Array, Array, Array]


@dataclass(frozen=True)
class Recurrent(Network):
    """A cell of `hidden` units, which reads the last `warmup` of the history before it acts.

    The output layer's gains on the inputs are polynomials in time, of degree `trend`. With `pipeline`, it also reads
    the control's integral over each of its lags, and its clock jumps when a lag no longer fits before the horizon.
    """

    hidden: int | None = None
    warmup: float | None = None
    trend: int | None = None
    pipeline: bool | None = None
    family = "recurrent"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden is not None:
            object.__setattr__(self, "hidden", checks.whole("hidden", self.hidden, 1, limits.WIDTH))
        if self.warmup is not None:
            checks.number("warmup", self.warmup, 0)
        if self.trend is not None:
            object.__setattr__(self, "trend", checks.whole("trend", self.trend, 0, HIGH_TREND))
        if not isinstance(self.pipeline, bool | None):
            raise TypeError(f"pipeline must be True or False, not {self.pipeline!r}.")

    def resolved(self, model: Model, own_terms: bool, random_history: bool) -> tuple[Network, int]:
        if self.warmup is not None:
            warm = checks.whole_steps("warmup", self.warmup, model.h, limits.STEPS)
        elif self.plain:
            warm = max(model.history_steps - 1, 0)
        else:  # an infinite memory among the inputs already sums up all that its history matters for
            warm = min(model.history_steps, model.reach if own_terms else limits.STEPS) if random_history else 0
        trend, units = self.trend, self.hidden or default_units(model)
        if trend is None and not (self.hidden or self.plain or model.stationary):
            observed = model.observe.size if model.observe else sum(map(model.term_size, model.terms))
            trend = min(LOW_TREND if units == FEWEST_UNITS else HIGH_TREND, TREND_ROWS // (observed + 2))
        pipeline = not (self.hidden or self.plain) if self.pipeline is None else self.pipeline
        return replace(self, hidden=units, warmup=warm * model.h, trend=trend or 0, pipeline=pipeline), warm

    @property
    def heeds_lags(self) -> bool:
        return bool(self.pipeline)

    def _cell(self, inputs: int) -> Cell:
        raise NotImplementedError

    def _step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> Stepped:
        raise NotImplementedError

    def cell(self, inputs: int, window: int) -> Cell:
        return self._cell(inputs)._replace(trends=(self.trend or 0) * inputs)

    def step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> Stepped:
        hidden, carry, memory = self._step(weights, carry, memory, inputs)
        rows, time = [hidden], trends.PACE * inputs[-2]
        for _ in range(self.trend or 0):
            inputs = inputs * time
            rows.append(inputs)
        return np.concatenate(rows), carry, memory

    def settings(self) -> dict[str, Any]:
        """A policy from format 1 has no `trend` or `pipeline`, and is saved again without them."""
        absent = ("trend", None), ("pipeline", None)
        return {name: value for name, value in super().settings().items() if (name, value) not in absent}

    def seeded(self, state_dim: int) -> int:
        return min(state_dim, self.units) if self.plain else 0

    @property
    def units(self) -> int:
        return self.hidden or 0


def _gated(sums: Array, memory: Array) -> tuple[Array, Array]:
    """An LSTM's output and new memory, from the sums of its four gates."""
    forget, enter, emit = activations.reference("sigmoid", sums.reshape(4, -1)[:3])
    memory = forget * memory + enter * np.tanh(sums.reshape(4, -1)[3])
    return emit * np.tanh(memory), memory


class LSTM(Recurrent):
    """Long short-term memory."""

    kind, kernels = "lstm", "sddenet.kernels.networks.lstm"

    def _cell(self, inputs: int) -> Cell:
        units = self.units
        return Cell(units, units, units, [Matrix("gates", 4 * units, units + inputs, 0, 0, gates=4)])

    def _step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> Stepped:
        hidden, memory = _gated(weights["gates"] @ np.append(carry, inputs), memory)
        return hidden, hidden, memory


class GRU(Recurrent):
    """Gated recurrent unit."""

    kind, kernels = "gru", "sddenet.kernels.networks.gru"

    def _cell(self, inputs: int) -> Cell:
        units = self.units
        gates = Matrix("gates", 2 * units, units + inputs, 0, 0, gates=2)
        candidate = Matrix("candidate", units, inputs, units, 2 * units)
        return Cell(units, units, 0, [gates, candidate, Matrix("recurrent", units, units, 0, 3 * units)])

    def _step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> Stepped:
        reset, keep = activations.reference("sigmoid", weights["gates"] @ np.append(carry, inputs)).reshape(2, -1)
        candidate = np.tanh(weights["candidate"] @ inputs + reset * (weights["recurrent"] @ carry))
        hidden = candidate + keep * (carry - candidate)
        return hidden, hidden, memory


class PeepholeLSTM(Recurrent):
    """An LSTM whose gates read its memory in place of its output."""

    kind, kernels = "peephole", "sddenet.kernels.networks.peephole"

    def _cell(self, inputs: int) -> Cell:
        units = self.units
        gates = Matrix("gates", 3 * units, units + inputs, 0, 0, gates=3)
        return Cell(units, units, 0, [gates, Matrix("candidate", units, inputs, units, 3 * units)])

    def _step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> Stepped:
        sums = np.append(weights["gates"] @ np.append(carry, inputs), weights["candidate"] @ inputs)
        return *_gated(sums, carry), memory
