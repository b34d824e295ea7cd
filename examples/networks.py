"""Problems with a symmetry that a network can keep exactly.

sddenet train --problem examples/networks.py:Spread --policy deepset
sddenet train --problem examples/networks.py:Fleet --policy deepset
"""

from dataclasses import dataclass

import numpy as np

import sddenet as sd


@dataclass
class Spread(sd.Problem):
    """A population must end with a mean square of one. Its members are told only where they themselves are."""

    horizon: float = 1.0
    steps: int = 10
    population: int = 1024
    weight: float = 5.0

    def history(self, t, rng, paths):
        deviations = np.repeat(rng.uniform(0.5, 2.0, paths // self.population), self.population)
        return (deviations * rng.standard_normal(paths))[:, None, None]

    def observe(self, t, x, u):
        return x

    def drift(self, t, x, u):
        return u

    def diffusion(self, t, x, u):
        return 0.0

    def running(self, t, x, u):
        return u**2

    def terminal(self, x):
        return self.weight * (sd.mean(x**2) - 1) ** 2

    def least_cost(self, mean_square):
        """Of a population that starts with this mean square. Each member moves evenly to a multiple of its start."""
        factors = np.linspace(0, 4, 40_001)
        ends = mean_square * factors**2
        return np.min(mean_square * (factors - 1) ** 2 / self.horizon + self.weight * (ends - 1) ** 2)


@dataclass
class Fleet(sd.Problem):
    """Like vehicles keep together and head for zero. The state is each one's position and speed, and then the wind."""

    vehicles: int = 8
    horizon: float = 2.0
    steps: int = 20

    def __post_init__(self):
        self.state_dim, self.control_dim = 2 * self.vehicles + 1, self.vehicles

    def history(self, t, rng, paths):
        return np.append(np.tile([1.0, 0.0], self.vehicles), 0.0) + 0.5 * rng.normal(size=(paths, 1, self.state_dim))

    def drift(self, t, x, u):
        speeds, wind = x[1::2], x[-1]
        return np.append(np.stack([speeds, u + wind], axis=1), -wind)

    def diffusion(self, t, x, u):
        return np.append(np.tile([0.0, 0.3], self.vehicles), 0.5)

    def running(self, t, x, u):
        return self.terminal(x) + 0.2 * np.mean(u**2)

    def terminal(self, x):
        positions = x[:-1:2]
        return 4 * np.var(positions) + np.mean(positions) ** 2


if __name__ == "__main__":
    print(sd.train(Spread(), sd.DeepSet()))
