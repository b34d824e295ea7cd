"""The law of what cannot be predicted: skewed Student variables, whose large values tend to come together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.support.checks import Array


def _constants(freedom: Any, skew: Any) -> tuple[Any, Any, Any]:
    """Hansen's a, b and c, which give his skewed Student law a mean of zero and a variance of one."""
    from scipy.special import gammaln  # here, as every command imports this module

    c = np.exp(gammaln((freedom + 1) / 2) - gammaln(freedom / 2)) / np.sqrt(np.pi * (freedom - 2))
    a = 4 * skew * c * (freedom - 2) / (freedom - 1)
    return a, np.sqrt(1 + 3 * skew**2 - a**2), c


def student_log_density(values: Any, variance: Any, freedom: Any, skew: Any = 0.0) -> Any:
    """Of Hansen's law with this variance, for real or traced values."""
    a, b, c = _constants(freedom, skew)
    from_mode = b * values / np.sqrt(variance) + a
    distance = from_mode / np.where(from_mode < 0, 1 - skew, 1 + skew)
    return np.log(b * c) - np.log(variance) / 2 - (freedom + 1) / 2 * np.log1p(distance**2 / (freedom - 2))


@dataclass(frozen=True)
class Shocks:
    """Component i is centre + scale ε, where ε has the variance 1 + coupling (the mean of the earlier ε², less 1).

    That takes in both independent components and the multivariate Student law.
    """

    centre: Array  # (components,), as are all
    scale: Array
    freedom: Array
    skew: Array
    coupling: Array
    largest: Array  # draw, in deviations, so that a cost such as exp(x) keeps a mean

    def log_density(self, values: Any) -> Any:
        """Of real or traced values, whose last axis is the component."""
        count = len(self.scale)
        standard, earlier = (values - self.centre) / self.scale, np.triu(np.ones((count, count)), 1)
        variance = 1 - self.coupling + standard**2 @ (earlier * self.coupling / np.maximum(np.arange(count), 1))
        return np.sum(student_log_density(standard, variance, self.freedom, self.skew) - np.log(self.scale), axis=-1)

    def draw(self, rng: np.random.Generator, steps: int, paths: int) -> Array:
        """(steps, components, paths), by Bailey's polar formula."""
        drawn, squares = np.empty((steps, len(self.scale), paths)), np.float32(0)
        for i, (freedom, skew) in enumerate(zip(self.freedom.tolist(), self.skew.tolist(), strict=True)):
            a, b, _ = map(float, _constants(freedom, skew))
            radius, angle, side = rng.random((3, steps, paths), np.float32)
            size = np.sqrt((freedom - 2) * np.expm1(-2 / freedom * np.log(1 - radius))) * np.cos(np.pi / 2 * angle)
            standard = (size * (np.copysign(np.float32(1), side - (1 - skew) / 2) + skew) - a) / b
            if i:
                standard *= np.sqrt(1 + float(self.coupling[i]) * (squares / i - 1))
            standard = standard.clip(-float(self.largest[i]), float(self.largest[i]))
            squares = squares + standard**2
            drawn[:, i] = float(self.centre[i]) + float(self.scale[i]) * standard
        return drawn
