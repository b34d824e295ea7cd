"""Recurrent networks. Their kernels give the formulas."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from sddenet.kernels.networks import activations
from sddenet.model.traced import Model
from sddenet.support import checks, limits
from sddenet.support.checks import Array

from .base import Network, default_units
from .layout import Cell, Matrix


@dataclass(frozen=True)
class Recurrent(Network):
    """A cell of `hidden` units, which reads the last `warmup` of the history before it acts."""

    hidden: int | None = None
    warmup: float | None = None
    family = "recurrent"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden is not None:
            object.__setattr__(self, "hidden", checks.whole("hidden", self.hidden, 1, limits.WIDTH))
        if self.warmup is not None:
            checks.number("warmup", self.warmup, 0)

    def resolved(self, model: Model, own_terms: bool, random_history: bool) -> tuple[Network, int]:
        if self.warmup is not None:
            warm = checks.whole_steps("warmup", self.warmup, model.h, limits.STEPS)
        elif self.plain:
            warm = max(model.history_steps - 1, 0)
        else:  # an infinite memory among the inputs already sums up all that its history matters for
            warm = min(model.history_steps, model.reach if own_terms else limits.STEPS) if random_history else 0
        return replace(self, hidden=self.hidden or default_units(model), warmup=warm * model.h), warm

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

    def cell(self, inputs: int, window: int) -> Cell:
        units = self.units
        return Cell(units, units, units, [Matrix("gates", 4 * units, units + inputs, 0, 0, gates=4)])

    def step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> tuple[Array, Array, Array]:
        hidden, memory = _gated(weights["gates"] @ np.append(carry, inputs), memory)
        return hidden, hidden, memory


class GRU(Recurrent):
    """Gated recurrent unit."""

    kind, kernels = "gru", "sddenet.kernels.networks.gru"

    def cell(self, inputs: int, window: int) -> Cell:
        units = self.units
        gates = Matrix("gates", 2 * units, units + inputs, 0, 0, gates=2)
        candidate = Matrix("candidate", units, inputs, units, 2 * units)
        return Cell(units, units, 0, [gates, candidate, Matrix("recurrent", units, units, 0, 3 * units)])

    def step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> tuple[Array, Array, Array]:
        reset, keep = activations.reference("sigmoid", weights["gates"] @ np.append(carry, inputs)).reshape(2, -1)
        candidate = np.tanh(weights["candidate"] @ inputs + reset * (weights["recurrent"] @ carry))
        hidden = candidate + keep * (carry - candidate)
        return hidden, hidden, memory


class PeepholeLSTM(Recurrent):
    """An LSTM whose gates read its memory in place of its output."""

    kind, kernels = "peephole", "sddenet.kernels.networks.peephole"

    def cell(self, inputs: int, window: int) -> Cell:
        units = self.units
        gates = Matrix("gates", 3 * units, units + inputs, 0, 0, gates=3)
        return Cell(units, units, 0, [gates, Matrix("candidate", units, inputs, units, 3 * units)])

    def step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> tuple[Array, Array, Array]:
        sums = np.append(weights["gates"] @ np.append(carry, inputs), weights["candidate"] @ inputs)
        return *_gated(sums, carry), memory
