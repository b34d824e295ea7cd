"""Advertising with carry-over: spending builds goodwill now, and again `delay` later.

sddenet train --problem examples/advertising.py:Advertising
"""

from dataclasses import dataclass

import numpy as np

import sddenet as sd


@dataclass
class Advertising(sd.Problem):
    """Maximise final goodwill less the quadratic cost of spending."""

    horizon: float = 1.0
    steps: int = 40
    delay: float = 0.25
    forgetting: float = 0.5
    carry_over: float = 0.5
    sigma: float = 0.2

    maximize = True
    control_bounds = (0.0, np.inf)
    state_names = ("goodwill",)
    control_names = ("spending",)

    def history(self, t, rng, paths):
        return 1.0

    def drift(self, t, x, u):
        return -self.forgetting * x + u + self.carry_over * u.lag(self.delay)

    def diffusion(self, t, x, u):
        return self.sigma

    def running(self, t, x, u):
        return -0.5 * u**2

    def terminal(self, x):
        return x

    def solution(self, t, x, u):
        """Spend what a unit is worth at the horizon, counting its carry-over if that arrives in time."""
        h = self.horizon / self.steps
        left, lags = self.steps - 1 - round(t / h), round(self.delay / h)
        kept = 1 - self.forgetting * h
        return kept**left + (self.carry_over * kept ** (left - lags) if left >= lags else 0.0)


if __name__ == "__main__":
    print(sd.train(Advertising()))
