"""The learned part of the model: an LSTM that corrects the mean, the scale and the correlations of whitened errors.

Its outputs are a shift and a log scale for each component, and then loadings on the first few components.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sddenet.support.checks import Array

FEATURES = 5  # for each component
LEADERS = 3  # components on which later ones get a loading. With all, the outputs would grow with the square
REACH = 3.0  # of a feature, so that the corrections are bounded
HEADS = "mean", "volatility", "correlation"


def features(latest: Array, white: Array, mean: Array, deviation: Array) -> Array:
    """From the last observation and its whitened error, and the next one's mean and relative deviation."""
    rows = np.concatenate([latest, white, 1.6 * abs(white) - 1.3, mean, 2 * np.log(deviation)], dtype=np.float32)
    return np.asarray(REACH * np.tanh(rows / REACH))


def loadings(components: int) -> tuple[Array, Array]:
    """For each, the component that has it and the one that it is on, in an order in which they can be applied."""
    followers, leaders = np.tril_indices(components, -1)
    return followers[leaders < LEADERS], leaders[leaders < LEADERS]


def heads(components: int) -> Array:
    """For each output, its place in HEADS."""
    return np.repeat(range(len(HEADS)), [components, components, len(loadings(components)[0])])


def corrected(white: Any, outputs: Any) -> tuple[Any, Any]:
    """The shocks and the log of their total scale, for real or traced values whose last axis is the component."""
    count = white.shape[-1]
    shift, log_scale = outputs[..., :count], outputs[..., count : 2 * count]
    if count > 1:
        followers, leaders = loadings(count)
        shift = shift + (outputs[..., 2 * count :] * white[..., leaders]) @ np.eye(count)[followers]
    return (white - shift) * np.exp(-log_scale), np.sum(log_scale, axis=-1)


def uncorrected(shocks: Array, outputs: Array) -> Array:
    """The inverse of `corrected`, for (component, path)."""
    count = len(shocks)
    white = outputs[:count] + np.exp(outputs[count : 2 * count]) * shocks
    for loading, follower, leader in zip(outputs[2 * count :], *loadings(count), strict=True):
        white[follower] += loading * white[leader]
    return np.asarray(white)


@dataclass(frozen=True)
class Network:
    """The weights of `sd.LSTM`, without the clock's. The cell is (2, units, path): its output, and its memory."""

    gates: Array  # on the cell's output, the features and a one
    output: Array  # on the features, a one and the cell's new output

    @classmethod
    def average(cls, parts: Sequence[Network]) -> Network:
        """One network whose outputs are the mean of theirs. They must have the same size."""
        from scipy.linalg import block_diag  # here, as every command imports this module

        units, gates = parts[0].units, []
        for rows in zip(*(np.split(part.gates, 4) for part in parts), strict=True):
            recurrent = block_diag(*(own[:, :units] for own in rows))
            gates.append(np.hstack([recurrent, np.vstack([own[:, units:] for own in rows])]))
        direct = sum(part.output[:, :-units] for part in parts)
        return cls(np.vstack(gates), np.hstack([direct, *(part.output[:, -units:] for part in parts)]) / len(parts))

    @property
    def units(self) -> int:
        return len(self.gates) // 4

    @cached_property
    def _parts(self) -> tuple[Array, ...]:
        """In float32, and with the three sigmoids' sums halved, so that one tanh serves all four gates."""
        units = self.units
        gates = (self.gates * np.repeat([0.5, 0.5, 0.5, 1.0], units)[:, None]).astype(np.float32)
        output = self.output.astype(np.float32)
        read = np.vstack([gates[:, units:], output[:, :-units]])
        return read[:, :-1].copy(), read[:, -1:].copy(), gates[:, :units].copy(), output[:, -units:].copy()

    def step(self, cell: Array, inputs: Array) -> Array:
        """Moves the cell on in place, and returns the outputs."""
        (on_inputs, biases, recurrent, on_hidden), units = self._parts, self.units
        sums = on_inputs @ inputs
        sums += biases
        gates, (hidden, memory) = sums[: 4 * units], cell
        gates += recurrent @ hidden
        np.tanh(gates, out=gates)
        gates[: 3 * units] += 1
        gates[: 3 * units] *= 0.5
        forget, enter, emit, candidate = gates.reshape(4, units, -1)
        memory *= forget
        memory += enter * candidate
        np.multiply(emit, np.tanh(memory), out=hidden)
        return np.asarray(sums[4 * units :] + on_hidden @ hidden)

    def run(self, inputs: Array) -> tuple[Array, Array]:
        """On (feature, path, time): the outputs, and the cells before each time, both with those last two axes."""
        cell = np.zeros((2, self.units, inputs.shape[1]), np.float32)
        by_time = np.ascontiguousarray(np.moveaxis(inputs, -1, 0))
        outputs = np.empty((len(by_time), len(self.output), inputs.shape[1]))
        cells = np.empty((len(by_time), *cell.shape), np.float32)
        for t, now in enumerate(by_time):
            cells[t] = cell
            outputs[t] = self.step(cell, now)
        return np.moveaxis(outputs, 0, -1), np.moveaxis(cells, 0, -1)
