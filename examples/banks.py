"""Mean-field control with delay: banks whose borrowing is half repaid after a while, under a common shock.

sddenet train --problem examples/banks.py:Banks --set population=4096
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import sddenet as sd


@dataclass
class Banks(sd.Problem):
    """Each bank stays near the mean of all, and that mean near zero."""

    horizon: float = 2.0
    steps: int = 40
    population: int = 256
    pull: float = 0.6
    delay: float = 0.5
    repaid: float = 0.5
    own_risk: float = 0.5
    common_risk: float = 0.3

    noise_dim = 2
    common_noise_dim = 1
    state_names = ("reserves",)
    control_names = ("borrowing",)

    def history(self, t, rng, paths):
        return rng.normal(1.0, 0.5, (paths, 1, 1))

    def drift(self, t, x, u):
        return self.pull * (sd.mean(x) - x) + u - self.repaid * u.lag(self.delay)

    def diffusion(self, t, x, u):
        return [self.own_risk, self.common_risk]

    def running(self, t, x, u):
        return u**2 / 2 + self.terminal(x)

    def terminal(self, x):
        mean = sd.mean(x)
        return (x - mean) ** 2 + mean**2 / 2

    def _riccati(self, pull, weight):
        """Gains and values for one number and its pending repayments, latest first."""
        h = self.horizon / self.steps
        size = round(self.delay / h) + 1
        move, push, cost = np.eye(size, k=-1), np.zeros(size), np.zeros((size, size))
        move[1, 0], move[0, 0], move[0, -1] = 0.0, 1 - pull * h, -self.repaid * h
        push[:2], cost[0, 0] = (h, 1.0), weight
        gains, values = [], [cost]
        for _ in range(self.steps):
            gains.append(-(push @ values[-1] @ move) / (h / 2 + push @ values[-1] @ push))
            values.append(h * cost + move.T @ values[-1] @ (move + np.outer(push, gains[-1])))
        return gains[::-1], np.array([value[0, 0] for value in values[::-1]])

    @cached_property
    def _parts(self):
        """The distances from the mean and the mean itself are two separate linear-quadratic problems."""
        return self._riccati(self.pull, 1.0), self._riccati(0.0, 0.5)

    def solution(self, t, x, u):
        k = round(t / self.horizon * self.steps)
        own, shared = (gains[k][0] * x + u.weighted(gains[k][1:]) for gains, _ in self._parts)
        return own + sd.mean(shared - own)

    def value(self):
        """The exact cost of a member."""
        (_, own), (_, shared) = self._parts
        h, lone = self.horizon / self.steps, 1 / self.population
        apart = (1 - lone) * (0.25 * own[0] + self.own_risk**2 * h * own[1:].sum())
        return (
            apart
            + (1 + 0.25 * lone) * shared[0]
            + (self.common_risk**2 + lone * self.own_risk**2) * h * shared[1:].sum()
        )


if __name__ == "__main__":
    problem = Banks()
    result = sd.train(problem)
    print(result)
    print(f"exact: {problem.value():.6f}")
    result.plot("banks.png", overwrite=True)
