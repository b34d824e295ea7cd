"""Ten more problems that the training recipe was chosen on, with computed answers."""

from __future__ import annotations

from typing import Any

import numpy as np

from .families import Linear, Scalar


class Fishery(Scalar):
    """Harvest a stock that collapses below a quarter of its capacity. The state is its logarithm."""

    horizon, steps, maximize, control_bounds = 30.0, 60, True, (0.0, 1.0)
    first, sigma, span = -0.9, 0.08, (-8.0, 0.8)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 0.5 * (1 - np.exp(x)) * (4 * np.exp(x) - 1) - u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return np.exp(-0.05 * t) * u[0] * (np.exp(x[0]) - 0.1)


class Reactor(Scalar):
    """Hold an exothermic reactor at its unstable middle state, between extinction and ignition."""

    horizon, steps, control_bounds = 10.0, 200, (-2.0, 2.0)
    first, sigma, span = 0.1, 0.25, (-3.0, 3.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 4 * np.tanh(x) - x + u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return x[0] ** 2 + 0.1 * u[0] ** 2


class Dosing(Scalar):
    """Keep a drug's concentration within its therapeutic window, paying for the time outside it."""

    horizon, steps, control_bounds = 24.0, 48, (0.0, 6.0)
    first, sigma, span = 0.0, 0.5, (-3.0, 20.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return u - 0.2 * x

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 1.0 * ((x[0] < 9) | (x[0] > 11)) + 0.01 * u[0] ** 2


class Restocking(Scalar):
    """Any order of over one unit pays for a lorry. Stock costs 1 to hold, and a backlog 6."""

    horizon, steps, control_bounds = 24.0, 24, (0.0, 40.0)
    first, sigma, span = 10.0, 1.5, (-25.0, 55.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return np.where(u > 1, u, 0.0) - 5

    def running(self, t: float, x: Any, u: Any) -> Any:
        return self.terminal(x) + 30 * (u[0] > 1)

    def terminal(self, x: Any) -> Any:
        return np.maximum(x[0], -6 * x[0])


class Dividends(Scalar):
    """An insurer pays dividends from its reserve until it is ruined."""

    horizon, steps, maximize, control_bounds = 20.0, 40, True, (0.0, 3.0)
    first, sigma, span = 2.0, 1.0, (-6.0, 14.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return np.where(x > 0, 0.6 - u, 0.0)

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return np.where(x > 0, self.sigma, 0.0)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return np.exp(-0.08 * t) * np.where(x[0] > 0, u[0], 0.0)


class Reservoir(Scalar):
    """Sell water through a turbine at a seasonal price. What is above 100 spills, and nothing is drawn below 0."""

    horizon, steps, maximize, control_bounds = 52.0, 52, True, (0.0, 12.0)
    first, sigma, span = 20.0, 2.0, (-20.0, 125.0)

    def release(self, x: Any, u: Any) -> Any:
        return np.minimum(u, np.maximum(x, 0.0))

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 4 + 3 * np.sin(t * np.pi / 26) - self.release(x, u) - np.maximum(x - 100, 0.0)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return (30 + 15 * np.cos(t * np.pi / 26)) * self.release(x, u)[0] - 0.5 * u[0] ** 2


class Lake(Scalar):
    """A shallow lake has tipped into its turbid state. Only a long fast from phosphorus tips it back."""

    horizon, steps, control_bounds = 100.0, 100, (0.0, 0.3)
    first, sigma, span = 1.2, 0.02, (-0.3, 2.6)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return u - 0.55 * x + x**2 / (1 + x**2)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 20 * (0.3 - u[0]) ** 2 + 0.7 * x[0] ** 2


class Freezer(Scalar):
    """Cool a cold store on a tariff that triples by day, and keep it below 255 K."""

    horizon, steps, control_bounds, penalty = 24.0, 48, (0.0, 4.0), 500.0
    first, sigma, span = 254.0, 0.15, (235.0, 258.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 0.03 * (293 - x) - u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return (3.0 if 8 <= t < 20 else 1.0) * (u[0] + 0.3 * u[0] ** 2)

    def constraint(self, t: float, x: Any) -> Any:
        return 255 - x


class Levitation(Linear):
    """Hold a steel ball under a magnet, in metres and amperes, through the coil's inductance and a 4 ms delay."""

    horizon, steps, state_dim, delay, R = 0.6, 300, 3, 0.004, 1.0
    A, B = np.array([[0, 1, 0], [980, 0, -2.8], [0, 0, -100]]), np.array([[0.0], [0], [100]])
    Q, start, shaking = np.array([1e6, 0, 0]), np.array([1e-3, 0, 0]), np.array([0, 0.02, 0])


class Platoon(Linear):
    """Three lorries follow a leader and react 0.4 s late. The state is each one's gap and relative speed."""

    horizon, steps, state_dim, control_dim, delay, R = 30.0, 150, 6, 3, 0.4, 2.0
    A, B = np.kron(np.eye(3), [[0, 1], [0, 0]]), np.kron(np.eye(3, k=-1) - np.eye(3), [[0], [1]])
    Q, start, shaking = np.tile([1, 0.5], 3), np.array([4.0, 0, -2, 1, 0, 0]), np.tile([0, 0.3], 3)


COMPUTED: list[Any] = [Fishery, Reactor, Dosing, Restocking, Dividends, Reservoir, Lake, Freezer, Levitation, Platoon]
