"""Feedforward networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddenet.kernels.networks import activations
from sddenet.model.traced import Model
from sddenet.support import checks, limits
from sddenet.support.checks import Array

from .base import Network, checked_widths, default_units
from .layout import Cell, Matrix


def hidden_layers(activation: str, layers: Sequence[tuple[Array, Array]], inputs: Any) -> tuple[Any, list[Any]]:
    """The last layer's output and every layer's sums, from (weights, biases), for real or traced inputs."""
    sums = []
    for weights, biases in layers:
        sums.append(inputs @ weights.T + biases)
        inputs = activations.reference(activation, sums[-1])
    return inputs, sums


@dataclass(frozen=True)
class MLP(Network):
    """Feedforward layers of the `hidden` widths, on the observations of the last `window`.

    With `lipschitz`, no output changes by more than that times the largest change in an observation.
    """

    hidden: Sequence[int] | None = None
    window: float | None = None
    activation: str = "relu"
    lipschitz: float | None = None
    kind, kernels, family = "mlp", "sddenet.kernels.networks.mlp", "feedforward"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("activation", self.activation, activations.NAMES)
        if self.hidden is not None:
            object.__setattr__(self, "hidden", checked_widths(self.hidden))
        if self.activation == "groupsort" and any(width % 2 for width in self.hidden or ()):
            raise ValueError(f"GroupSort sorts units in pairs, so the widths must be even, not {self.hidden}.")
        if self.lipschitz is not None:
            checks.number("lipschitz", self.lipschitz, 0, strict=True)
        if self.window is not None:
            checks.number("window", self.window, 0)

    def resolved(self, model: Model, own_terms: bool, random_history: bool) -> tuple[Network, int]:
        reach = model.reach if own_terms else max(model.reach, model.history_steps)
        warm = reach if self.window is None else checks.whole_steps("window", self.window, model.h, limits.STEPS)
        hidden = (2 * default_units(model),) * 2 if self.hidden is None else self.hidden
        return replace(self, hidden=hidden, window=warm * model.h), warm

    def cell(self, inputs: int, window: int) -> Cell:
        """Each hidden layer but the last lies among the extra rows, followed by a one for the next one's biases."""
        sizes = self.hidden or ()
        last = sizes[-1] if sizes else 0
        matrices, source, cols, target, extra = [], 0, window + inputs, 0, 0
        for index, units in enumerate(sizes):
            matrices.append(Matrix(f"hidden{index}", units, cols, source, target, warms_up=False))
            source, cols, target = window + inputs + last + extra, units + 1, target + units
            extra += cols if index + 1 < len(sizes) else 0
        return Cell(window, last, extra, matrices, window, tuple(m.source + m.cols - 1 for m in matrices[1:]))

    def step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> tuple[Array, Array, Array]:
        matrices = [weights[f"hidden{index}"] for index in range(len(weights) - 1)]
        layers = [(matrix[:, :-1], matrix[:, -1]) for matrix in matrices]
        hidden, _ = hidden_layers(self.activation, layers, np.append(carry, inputs[:-1]))
        return hidden if layers else np.zeros(0), carry, memory

    def sloped(self) -> Network:
        return SlopedMLP(**self.chosen())

    @property
    def activation_code(self) -> int:
        return activations.NAMES.index(self.activation)

    @property
    def slope_bound(self) -> float | None:
        return self.lipschitz


class SlopedMLP(MLP):
    """An MLP with one output, which it follows with that output's gradient. DBDP2 uses it."""

    kind, kernels, with_slopes = "sloped", "sddenet.kernels.networks.sloped", True
