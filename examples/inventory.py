"""Inventory with a lead time, normal demand and backlogging. One step is one period.

sddenet train --problem examples/inventory.py:Inventory
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

import sddenet as sd


@dataclass
class Inventory(sd.Problem):
    """Keep the costs of holding and of backlog low, with orders that arrive `lead_time` periods later."""

    steps: int = 50
    lead_time: int = 4
    demand: float = 5.0
    demand_sd: float = 1.6
    holding: float = 1.0
    backlog: float = 9.0

    control_bounds = (0.0, np.inf)
    state_names = ("stock",)
    control_names = ("order",)

    @property
    def horizon(self):
        return float(self.steps)

    @property
    def safety_stock(self):
        return ndtri(self.backlog / (self.backlog + self.holding)) * self.demand_sd * np.sqrt(self.lead_time + 1)

    def history(self, t, rng, paths):
        return self.safety_stock

    def control_history(self, t):
        return self.demand

    def transition(self, t, x, u, noise):
        return x + u.lag(self.lead_time) - (self.demand + self.demand_sd * noise)

    def running(self, t, x, u):
        """Each period pays for the stock that the one before it left."""
        return self.terminal(x) * (t > 0)

    def terminal(self, x):
        return np.maximum(self.holding * x, -self.backlog * x)

    def solution(self, t, x, u):
        """The base-stock rule: order up to a fixed level, counting what is on its way."""
        level = self.demand * (self.lead_time + 1) + self.safety_stock
        return np.maximum(level - x - u.memory(0.0, self.lead_time), 0.0)


if __name__ == "__main__":
    print(sd.train(Inventory()))
