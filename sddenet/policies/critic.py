"""One step's value function, as Hybrid-Now learns it: a quadratic part and a network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sddenet.support.checks import Array

from .feedforward import Feedforward
from .policy import Policy


class Quadratic(NamedTuple):
    """The part of a critic that least squares finds. Its inputs are a row of the state, and then the terminal cost.

    With d = inputs - centre, it is constant + linear·d + Σ curvatures (axes d[:-1])².
    """

    gain: float  # by which the critic's network is multiplied; zero until the rest leaves it something to learn
    constant: float
    centre: Array  # (inputs,)
    linear: Array  # (inputs,)
    curvatures: Array  # (rank,)
    axes: Array  # (rank, inputs - 1)

    @classmethod
    def of_terminal(cls, inputs: int, rank: int) -> Quadratic:
        """The terminal cost itself."""
        return cls(0.0, 0.0, np.zeros(inputs), np.eye(inputs)[-1], np.zeros(rank), np.zeros((rank, inputs - 1)))

    @classmethod
    def from_flat(cls, flat: Array, inputs: int) -> Quadratic:
        rank = (len(flat) - 2) // inputs - 2
        if rank < 1 or len(flat) != 2 + (2 + rank) * inputs:
            raise ValueError("the critics' quadratic parts do not fit their inputs")
        numbers, centre, linear, curvatures, axes = np.split(flat, np.cumsum([2, inputs, inputs, rank]))
        return cls(numbers[0], numbers[1], centre, linear, curvatures, axes.reshape(rank, inputs - 1))

    def flat(self) -> Array:
        return np.concatenate([np.ravel(part) for part in self])

    def times(self, factor: float) -> Quadratic:
        scaled = {name: factor * getattr(self, name) for name in ("gain", "constant", "linear", "curvatures")}
        return self._replace(**scaled)

    def bend(self, inputs: Any) -> Any:
        """The sum of squares alone."""
        return ((inputs[..., :-1] - self.centre[:-1]) @ self.axes.T) ** 2 @ self.curvatures

    def value(self, inputs: Any) -> Any:
        return self.constant + (inputs - self.centre) @ self.linear + self.bend(inputs)

    def slopes(self, inputs: Array, terminal_slopes: Array) -> Array:
        """In the rows, given those of the terminal cost."""
        along = (inputs[:, :-1] - self.centre[:-1]) @ self.axes.T
        return np.asarray(
            2 * self.curvatures * along @ self.axes + self.linear[-1] * terminal_slopes + self.linear[:-1]
        )


@dataclass(frozen=True)
class Critic:
    network: Policy
    quadratic: Quadratic

    @property
    def convex(self) -> bool:
        """A convex network leaves out the last input, as the terminal cost need not be convex."""
        return self.network.network.convex

    def value(self, inputs: Any) -> Any:
        """For real arrays of inputs, or for traced ones."""
        value = Feedforward(self.network).value(inputs[..., : len(self.network.inputs)])
        return self.quadratic.value(inputs) + self.quadratic.gain * value
