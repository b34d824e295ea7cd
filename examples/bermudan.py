"""A Bermudan call on the larger of two assets, priced in price coordinates by a convex network.

sddenet solve --problem examples/bermudan.py:MaxCall --network convex
"""

from dataclasses import dataclass

import numpy as np

import sddenet as sd


@dataclass
class MaxCall(sd.PDE):
    """x holds the prices, in which the value is convex. In log prices it need not be."""

    dates: int = 9
    steps_per_date: int = 4  # as one Euler step is too coarse for a price
    strike: float = 100.0
    rate: float = 0.05
    dividend: float = 0.1
    sigma: float = 0.2

    horizon, dim, start = 3.0, 2, 100.0

    @property
    def steps(self):
        return self.dates * self.steps_per_date

    def drift(self, t, x):
        return (self.rate - self.dividend) * x

    def diffusion(self, t, x):
        return self.sigma * x

    def driver(self, t, x, y, z):
        return -self.rate * y

    def terminal(self, x):
        return np.maximum(np.max(x) - self.strike, 0.0)

    def obstacle(self, t, x):
        """Between two dates, stopping pays nothing."""
        periods = t / self.horizon * self.dates
        return self.terminal(x) * (abs(periods - round(periods)) < 1e-9)


if __name__ == "__main__":
    print(sd.solve(MaxCall(), network=sd.Convex()))  # the known price is 13.902
