"""Fifteen problems, each hard in its own way, on which the training recipe is chosen."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import sddenet as sd

REACTION = 0.1  # seconds


class Started(sd.Problem):
    """It starts at `first`, and unless it says otherwise, has the constant diffusion `sigma`."""

    first: Any = 0.0
    sigma: Any = 0.0

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return np.reshape(self.first, (1, 1, -1))

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return np.asarray(self.sigma)


class Stick(Started):
    """Unstable and long: a linearised inverted pendulum, pushed late."""

    horizon, steps, state_dim, noise_dim, sigma = 10.0, 500, 2, 1, (0.0, 0.1)

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return rng.normal(0.0, [0.02, 0.0], (paths, 1, 2))

    def drift(self, t: float, x: Any, u: Any) -> Any:
        angle, speed = x
        return [speed, 9.81 * angle + u.lag(REACTION)[0]]

    def running(self, t: float, x: Any, u: Any) -> Any:
        return x[0] ** 2 + 0.01 * (u @ u)


class Pendulum(Stick):
    """The same without the linearisation, with friction and a limited torque."""

    control_bounds = (-5.0, 5.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        angle, speed = x
        return [speed, 9.81 * np.sin(angle) - 0.1 * speed + u.lag(REACTION)[0]]

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 2 - 2 * np.cos(x[0]) + 0.01 * (u @ u)


class SwingUp(Started):
    """Many local optima: from hanging, with too little torque to lift it directly."""

    horizon, steps, state_dim, noise_dim, control_bounds = 6.0, 120, 2, 1, (-2.0, 2.0)
    first, sigma = (np.pi, 0.0), (0.0, 0.1)

    def acceleration(self, angle: Any, speed: Any, torque: Any) -> Any:
        return 15 * np.sin(angle) - 0.5 * speed + 3 * torque[0]

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return [x[1], self.acceleration(x[0], x[1], u.lag(REACTION))]

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 2 - 2 * np.cos(x[0]) + 0.001 * (u @ u)

    def rule(self, t: float, x: Any, u: Any) -> Any:
        """Look ahead over the delay. Then balance if near the top, and otherwise add the energy that is missing."""
        (angle, speed), h = x, self.horizon / self.steps
        for pending in u.lag(2 * h), u.lag(h):
            angle, speed = angle + h * speed, speed + h * self.acceleration(angle, speed, pending)
        missing = 15 * (1 - np.cos(angle)) - speed**2 / 2
        return np.where(np.cos(angle) > 0.85, -12 * np.sin(angle) - 2.5 * speed, missing * np.sign(speed + 1e-3))


class Wells(Started):
    """A ridge between the well that it starts in and a cheaper one."""

    horizon, steps, control_bounds, first, sigma = 5.0, 100, (-4.0, 4.0), -1.0, 0.3

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return u + 4 * x * (1 - x**2)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return (x[0] - 1) ** 2 + 2 * (u @ u)


class Wall(Started):
    """An obstacle across the straight way to the goal."""

    horizon, steps, state_dim, control_dim, control_bounds, penalty, sigma = 5.0, 50, 2, 2, (-2.0, 2.0), 1000.0, 0.03

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return u.lag(0.2)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 0.1 * (u @ u)

    def terminal(self, x: Any) -> Any:
        return 10 * ((x[0] - 4) ** 2 + x[1] ** 2)

    def constraint(self, t: float, x: Any) -> Any:
        return np.max(abs(x - np.array([2.0, 0.0])) - np.array([0.2, 1.0]))


class Store(Started):
    """It starts on a kink: an empty gas store, facing a price that reverts to 3."""

    horizon, steps, state_dim, noise_dim, maximize, control_bounds = 40.0, 40, 2, 1, True, (-0.2, 0.2)
    first, sigma = (3.0, 0.0), (0.3, 0.0)

    def bought(self, stock: Any, order: Any) -> Any:
        return np.clip(order, -stock, 1 - stock)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return [0.15 * (3 - x[0]), self.bought(x[1], u[0])]

    def running(self, t: float, x: Any, u: Any) -> Any:
        amount = self.bought(x[1], u[0])
        return -(x[0] * amount + 0.05 * abs(amount))


class RescaledStore(Store):
    """It starts beside a bound: the control runs from selling all that is allowed to buying all."""

    control_bounds = (0.0, 1.0)

    def bought(self, stock: Any, order: Any) -> Any:
        least, most = -np.minimum(stock, 0.2), np.minimum(1 - stock, 0.2)
        return least + order * (most - least)


class Threshold(Started):
    """A jump in the terminal cost."""

    horizon, steps, sigma = 1.0, 10, 0.3

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 0.1 * (u @ u)

    def terminal(self, x: Any) -> Any:
        return 1.0 * (x[0] < 0.5)


class MinimumTime(Started):
    """A jump in the running cost: the time that a double integrator spends outside a small disc."""

    horizon, steps, state_dim, noise_dim, control_bounds = 4.0, 80, 2, 1, (-1.0, 1.0)
    first, sigma = (1.0, 0.0), (0.0, 0.02)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return np.append(x[1], u)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return (x @ x > 0.01) + 0.01 * (u @ u)


class Ticket(Started):
    """Jumps in the control: a trade has a smallest size and a fixed fee."""

    horizon, steps, sigma = 20.0, 20, 1.0

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return np.where(abs(u) > 0.5, u, 0.0)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return np.sum((x + self.drift(t, x, u)) ** 2 + np.where(abs(u) > 0.5, 4.0, 0.0))


class Pension(Started):
    """Absorption: a fund pays out 4.5% of its first value each year, unless it is ruined."""

    horizon, steps, maximize, control_bounds, first = 20.0, 20, True, (0.0, 1.0), 1.0

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return np.where(x > 0, (0.01 + 0.05 * u) * x - 0.045, 0.0)

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return np.where(x > 0, 0.16 * u * x, 0.0)

    def terminal(self, x: Any) -> Any:
        return np.log1p(np.maximum(x, 0.0)) - 5 * (x <= 0)


class Execution(Started):
    """A stiff penalty: sell one unit under a decaying impact, and hold nothing at the end."""

    horizon, steps, state_dim, noise_dim, control_bounds, penalty = 1.0, 20, 2, 1, (0.0, np.inf), 100.0
    first, sigma = (1.0, 0.0), (0.0, 0.2)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return np.append(-u, 0.0)

    def running(self, t: float, x: Any, u: Any) -> Any:
        lingering = u.weighted(0.05 / np.sqrt(1 + 2.5 * np.arange(1, self.steps + 1)))
        return u @ (lingering + 0.025 * u - x[1])

    def constraint(self, t: float, x: Any) -> Any:
        return [x[0], np.where(t > 0.975, -x[0], 1.0)]


class Offset(Started):
    """A state near a million, which moves by hundredths."""

    horizon, steps, first, sigma = 1.0, 10, 1e6, 0.03

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return self.terminal(x) + 0.1 * (u @ u)

    def terminal(self, x: Any) -> Any:
        return (x[0] - self.first - 0.1) ** 2


class Century(Started):
    """Costs over many magnitudes: a hundred years of Merton's problem, in log wealth."""

    horizon, steps, control_dim, maximize, control_bounds = 100.0, 100, 2, True, ((0.0, 1e-3), (2.0, 1.0))

    def drift(self, t: float, x: Any, u: Any) -> Any:
        equity, consumed = u
        return 0.02 + 0.04 * equity - 0.02 * equity**2 - consumed

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return 0.2 * u[0]

    def running(self, t: float, x: Any, u: Any) -> Any:
        return -np.exp(-0.1 * t - x[0]) / u[1]


class Epidemic(Started):
    """Long, with late reports. The state is the susceptible, the incubating and the infectious."""

    horizon, steps, state_dim, noise_dim, control_bounds, penalty = 300.0, 300, 3, 1, (0.0, 1.0), 1e-3
    first = (1e7 - 3500, 2500, 1000)

    def infections(self, people: Any, distancing: Any) -> Any:
        return 0.5 * (1 - 0.75 * distancing[0]) * people[0] * people[2] / 1e7

    def drift(self, t: float, x: Any, u: Any) -> Any:
        infected, emerging = self.infections(x, u), self.infections(x.lag(5), u.lag(5))
        return [-infected, infected - emerging, emerging - 0.2 * x[2]]

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return [0.0, 0.0, 0.02 * x[2]]

    def running(self, t: float, x: Any, u: Any) -> Any:
        return u @ u

    def constraint(self, t: float, x: Any) -> Any:
        return 20_000 - 0.1 * x[2]

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return x.lag(7)[[2, 0]]


class Known(NamedTuple):
    best: float  # the optimum where it is known exactly, and otherwise the best that has been seen; with any penalty
    target: float  # that training must reach


TUNING: dict[Any, Known] = {
    Stick: Known(0.013898, 0.013898 * 1.01),
    Pendulum: Known(0.0141, 0.0141 * 1.01),
    Wells: Known(10.8845, 10.8845 * 1.005),
    Wall: Known(0.464, 0.47),
    SwingUp: Known(8.72, 8.72),
    Store: Known(0.7501, 0.7501 * 0.99),
    RescaledStore: Known(0.7501, 0.7501 * 0.99),
    Threshold: Known(0.07915, 0.07915 * 1.02),
    MinimumTime: Known(1.919, 1.919 * 1.01),
    Ticket: Known(25.136, 25.136 * 1.03),
    Pension: Known(0.612, 0.60),
    Execution: Known(0.154828, 0.154828 + 0.1 * (0.158173 - 0.154828)),  # nine tenths of the gain over selling evenly
    Offset: Known(0.00414, 0.00414 * 1.005),
    Century: Known(-245.0, -245.0),  # the best constant does this well
    Epidemic: Known(42.18, 42.18),
}
