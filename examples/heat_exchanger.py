"""A steam-heated exchanger with dead time and a slow valve, which runs for ever, beside a tuned PI controller.

sddenet train --problem examples/heat_exchanger.py:HeatExchanger
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

import sddenet as sd


@dataclass
class HeatExchanger(sd.Problem):
    """Hold the outlet at its set point. Times are in seconds and temperatures in °C; the inlet is not measured."""

    horizon: float = 300.0
    steps: int = 150
    dead_time: float = 14.0
    time_constant: float = 21.0
    valve_speed: float = 0.02  # of its travel, a second
    steam: float = 120.0
    set_points: tuple = (40.0, 60.0)
    mean_hold: float = 150.0  # of a set point

    stationary = True
    state_dim, noise_dim = 3, 2
    state_names = ("outlet", "inlet", "set point")
    control_names = ("valve",)

    @property
    def h(self):
        return self.horizon / self.steps

    def history(self, t, rng, paths):
        return np.array([50.0, 20.0, 50.0])

    def control_history(self, t):
        return 3 / 7

    def noise(self, rng, paths):
        """The inlet's Brownian increment; and a new set point, or zero for no change."""
        shape = paths, self.steps
        changes = rng.uniform(*self.set_points, shape) * (rng.random(shape) < self.h / self.mean_hold)
        return np.stack([rng.normal(0, self.h**0.5, shape), changes], axis=-1)

    def control_bounds(self, t, x, u):
        valve, travel = u.lag(self.h), self.valve_speed * self.h
        return np.maximum(valve - travel, 0.0), np.minimum(valve + travel, 1.0)

    def transition(self, t, x, u, noise):
        """The outlet's step is exact for a valve and an inlet that are held over it."""
        outlet, inlet, set_point = x
        opening = u.lag(self.dead_time)[0]
        steady = (inlet + opening * self.steam) / (1 + opening)
        return [
            steady + (outlet - steady) * np.exp(-(1 + opening) * self.h / self.time_constant),
            inlet + (20 - inlet) * self.h / 200 + 0.3 * noise[0],
            np.where(noise[1] > 0, noise[1], set_point),
        ]

    def running(self, t, x, u):
        return (x[0] - x[2]) ** 2

    def observe(self, t, x, u):
        return [x[0], x[2], u.lag(self.h), u.memory(0.0, self.dead_time)]

    def pi(self, gain, integral_time):
        """In velocity form, which cannot wind up, since it goes on from the opening that was applied."""

        def controller(t, x, u):
            error, before = x[2] - x[0], x.lag(self.h)[2] - x.lag(self.h)[0]
            return u.lag(self.h) + gain * (error - before + self.h * error / integral_time)

        return controller


def tuned_pi(problem):
    """The gain and the integral time with the least long-run cost."""

    def cost(logarithms):
        return sd.evaluate(problem, problem.pi(*np.exp(logarithms)), paths=256, seed=1).mean

    found = minimize(cost, np.log([0.01, 20.0]), method="Nelder-Mead", options={"xatol": 0.02, "fatol": 0.005})
    return np.exp(found.x)


def main():
    problem = HeatExchanger()
    result = sd.train(problem)
    gain, integral_time = tuned_pi(problem)
    print(result, f"\nAgainst PI with a gain of {gain:.3g} and an integral time of {integral_time:.3g} s:", sep="\n")
    print(
        sd.evaluate(problem, result.policy, steps=10 * result.policy.steps, reference=problem.pi(gain, integral_time))
    )


if __name__ == "__main__":
    main()
