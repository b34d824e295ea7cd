"""Problems with known curves of several kinds, for tests of the operators."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import sddenet as sd


def normal(*shape, mean=0.0, deviation=1.0):
    return sd.Random(lambda rng, paths: mean + deviation * rng.normal(size=(paths, *shape)))


@dataclass
class Market(sd.Problem):
    """One curve is interpolated, another has two components in unlike units, and a known number stands beside them."""

    target: Any = normal(4)  # noqa: RUF009
    quotes: Any = normal(3, 2, mean=np.array([100.0, 0.0]), deviation=np.array([10.0, 0.01]))  # noqa: RUF009
    gain: Any = normal(mean=1.0, deviation=0.2)  # noqa: RUF009

    horizon, steps, control_dim = 0.3, 3, 2

    def history(self, t, rng, paths):
        return 0.1

    def drift(self, t, x, u):
        return self.gain * u[0] + u.lag(0.1)[1] - x

    def diffusion(self, t, x, u):
        return 0.3

    def running(self, t, x, u):
        price, rate = self.quotes[round(10 * t)]
        miss = x - np.interp(t, np.linspace(0, 0.3, len(self.target)), self.target)
        return miss**2 + price / 100 * u @ u + 100 * rate * u[1]

    def terminal(self, x):
        return (x - self.target[-1]) ** 2


class Observed(Market):
    def observe(self, t, x, u):
        return np.append(np.tanh(x), x - self.target[0])
