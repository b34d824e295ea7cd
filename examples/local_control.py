"""Two control problems without delay, on which Hybrid-Now is usually tested.

sddenet train --problem examples/local_control.py:NoisyControl --method hybrid --set dim=10
"""

from dataclasses import dataclass

import numpy as np

import sddenet as sd


@dataclass
class LogCost(sd.Problem):
    """The control problem behind the `hjb` equation."""

    dim: int = 2
    horizon: float = 1.0
    steps: int = 20

    def __post_init__(self):
        self.state_dim = self.control_dim = self.dim

    def drift(self, t, x, u):
        return 2 * u

    def diffusion(self, t, x, u):
        return np.sqrt(2)

    def running(self, t, x, u):
        return u @ u

    def terminal(self, x):
        return np.log((1 + x @ x) / 2)


@dataclass
class NoisyControl(sd.Problem):
    """Linear-quadratic, with one control that pushes every component and also sets the noise."""

    dim: int = 1
    horizon: float = 1.0
    steps: int = 20

    def __post_init__(self):
        self.state_dim, h = self.dim, self.horizon / self.steps
        value, self.gains = np.eye(self.dim), []
        for _ in range(self.steps):
            pull, weight = h * (1 + h) * value.sum(axis=1), h * (1 + h * value.sum() + np.trace(value))
            value = h * np.eye(self.dim) + (1 + h) ** 2 * value - np.outer(pull, pull) / weight
            self.gains.insert(0, pull / weight)
        self.optimum = value.sum()

    def history(self, t, rng, paths):
        return 1.0

    def drift(self, t, x, u):
        return x + u

    def diffusion(self, t, x, u):
        return u

    def running(self, t, x, u):
        return x @ x + u @ u

    def terminal(self, x):
        return x @ x

    def solution(self, t, x, u):
        return -self.gains[round(t / self.horizon * self.steps)] @ x


if __name__ == "__main__":
    print(sd.train(NoisyControl(), method="hybrid"))
