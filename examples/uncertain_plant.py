"""One controller for a plant whose gain and dead time are unknown, against the best PI controller for the same family.

sddenet train --problem examples/uncertain_plant.py:UncertainPlant
"""

from dataclasses import dataclass
from typing import Any

from scipy import optimize, stats

import sddenet as sd


@dataclass
class UncertainPlant(sd.Problem):
    """Bring a first-order plant to a set point of 1, and hold it there. The policy has to find out what it steers."""

    horizon: float = 6.0
    steps: int = 60
    gain: Any = sd.Random(stats.loguniform(0.5, 2.0), known=False)
    dead_time: Any = sd.Random(stats.uniform(0.2, 0.6), known=False)
    effort: float = 0.02

    state_names = ("output",)

    def drift(self, t, x, u):
        return self.gain * u.lag(self.dead_time) - x

    def diffusion(self, t, x, u):
        return 0.05

    def running(self, t, x, u):
        return (x - 1) ** 2 + self.effort * u**2


def pi_controller(proportional, integral, bias):
    def rule(t, x, u):
        return bias + proportional * (1 - x) + integral * (t - x.memory(0.0, 6.0))

    return rule


def tuned_pi(problem):
    def cost(gains):
        return sd.evaluate(problem, pi_controller(*gains), paths=2048, seed=1).mean

    return pi_controller(*optimize.minimize(cost, [0.5, 0.3, 0.5], method="Nelder-Mead", tol=1e-3).x)


if __name__ == "__main__":
    problem = UncertainPlant()
    print(sd.evaluate(problem, sd.train(problem).policy, reference=tuned_pi(problem)))
