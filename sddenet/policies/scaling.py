"""From observations to a network's inputs, and from its outputs to controls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddenet.kernels.rollout import controls
from sddenet.support.checks import Array

CONSTANT = 1e-12  # a value whose range is a smaller share of its size varies only by rounding
MAPS: dict[int, Callable[[Any], Any]] = {
    controls.IDENTITY: lambda z: z,
    controls.SOFTPLUS: lambda z: np.logaddexp(z, 0.0),
    controls.SIGMOID: lambda z: np.exp(-np.logaddexp(-z, 0.0)),
    controls.RELU: lambda z: np.maximum(z, 0.0),
}


def pooled(values: Array, labels: Array) -> Array:
    """Each value as the mean of those with its label."""
    return np.asarray(np.bincount(labels, values) / np.bincount(labels))[labels]


@dataclass(frozen=True)
class Standardiser:
    centre: Array
    inverse_scale: Array

    @classmethod
    def of(cls, *samples: Array, fallback: Any = 1.0) -> Standardiser:
        """For samples (rows, size), taken together. A value that is always zero gets the `fallback` scale."""
        centre = np.mean([rows.mean(axis=0, dtype=float) for rows in samples], axis=0)
        deviation = np.sqrt(np.mean([np.mean((rows - centre) ** 2, axis=0) for rows in samples], axis=0))
        extent = np.ptp([extreme(rows, axis=0) for rows in samples for extreme in (np.min, np.max)], axis=0)
        rounding = max(CONSTANT, 4 * np.finfo(samples[0].dtype).eps)
        scale = np.where(extent > rounding * abs(centre), deviation, abs(centre))
        return cls(centre, 1 / np.where(scale > 0, scale, fallback))

    def tied(self, labels: Array) -> Standardiser:
        """For the values of each label taken together."""
        first = np.unique(labels, return_index=True)[1][labels]
        if all(np.array_equal(numbers, numbers[first]) for numbers in (self.centre, self.inverse_scale)):
            return self
        centre = pooled(self.centre, labels)
        return Standardiser(centre, pooled(self.inverse_scale**-2 + (self.centre - centre) ** 2, labels) ** -0.5)

    def __call__(self, values: Any) -> Any:
        return (values - self.centre) * self.inverse_scale

    def __len__(self) -> int:
        return len(self.centre)


@dataclass(frozen=True)
class OutputMap:
    """control = clip(offset + scale * map(level), low, high) by component, where level = gain * output + shift."""

    maps: Array
    offset: Array
    scale: Array
    gain: Array
    shift: Array
    low: Array
    high: Array

    @classmethod
    def within(cls, low: Array, high: Array, output: str) -> OutputMap:
        """Maps that keep to the finite bounds, on a scale of one."""
        below, above = np.isfinite(low), np.isfinite(high)
        one_sided = controls.RELU if output == "relu" else controls.SOFTPLUS
        maps = np.select([below & above, below | above], [controls.SIGMOID, one_sided], controls.IDENTITY)
        offset = np.select([below, above], [low, high], 0.0)
        scale = np.select([below & above, above], [high - low, -1.0], 1.0)
        return cls(maps, offset, scale, np.ones(len(low)), np.zeros(len(low)), low, high)

    @classmethod
    def clipping(cls, low: Array, high: Array) -> OutputMap:
        """The outputs as they are, within the bounds."""
        far = np.full(len(low), np.inf)
        return replace(cls.within(-far, far, "smooth"), low=low, high=high)

    def at_levels(self, levels: Any) -> Any:
        """The controls, for real or traced levels."""
        mapped = sum((self.maps == kind) * MAPS[kind](levels) for kind in sorted(set(self.maps.tolist())))
        return np.clip(self.offset + self.scale * mapped, self.low, self.high)
