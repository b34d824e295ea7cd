"""Markowitz with execution delay (the model of Lefebvre & Miller, arXiv 2102.09851).

sddenet train --problem examples/markowitz.py:Markowitz --set delay=0.25
"""

from dataclasses import dataclass

import numpy as np

import sddenet as sd


@dataclass
class Markowitz(sd.Problem):
    """Steer wealth to 1 with orders that execute `delay` later."""

    horizon: float = 1.5
    steps: int = 60
    delay: float = 0.5
    b: float = 0.5
    sigma: float = 1.0

    state_names = ("wealth",)
    control_names = ("order",)

    def drift(self, t, x, u):
        return self.b * u.lag(self.delay)

    def diffusion(self, t, x, u):
        return self.sigma * u.lag(self.delay)

    def terminal(self, x):
        return np.sum((x - 1) ** 2)

    # The rest is optional: the known answer, which sddenet reports the gap to.

    def q(self):
        """The optimal cost is 1 / q[0]."""
        h = self.horizon / self.steps
        lags = round(self.delay / h)
        q = np.ones(self.steps + lags + 1)
        for k in reversed(range(self.steps - lags)):
            q[k] = q[k + 1] + (self.b / self.sigma) ** 2 * h * q[k + lags + 1]
        return q

    def solution(self, t, x, u):
        h, q = self.horizon / self.steps, self.q()
        pending = u.memory(0.0, self.delay)
        ratio = q[round((t + self.delay) / h) + 1] / q[round(t / h)]
        return -self.b / self.sigma**2 * ratio * (x - 1 + self.b * pending)


if __name__ == "__main__":
    print(sd.train(Markowitz()))
