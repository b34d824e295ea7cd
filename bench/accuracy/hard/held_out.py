"""Ten problems that play no part in choosing the training recipe. Run them to report, and never to tune."""

from __future__ import annotations

from typing import Any

import numpy as np

from .families import Linear, Scalar


class Budworm(Scalar):
    """Spray a forest in which an outbreak of insects sustains itself. The state is the logarithm of their number."""

    horizon, steps, control_bounds = 40.0, 80, (0.0, 0.6)
    first, sigma, span = 2.0, 0.1, (-6.0, 3.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 0.48 * (1 - np.exp(x) / 10) - np.exp(x) / (1 + np.exp(2 * x)) - u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return np.exp(x[0]) + 12 * u[0] + 40 * u[0] ** 2


class CallCentre(Scalar):
    """Staff a call centre through a day with two peaks. The state is the number of callers."""

    horizon, steps, control_bounds = 12.0, 72, (0.0, 120.0)
    first, sigma, span = 30.0, 12.0, (-20.0, 260.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        served = np.minimum(x, u)
        return 150 + 70 * np.sin(t * np.pi / 6) ** 2 - 3 * served - 0.3 * (x - served)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 20 * u[0] + 0.1 * u[0] ** 2 + 2 * np.maximum(x[0] - u[0], 0.0) ** 2


class Maintenance(Scalar):
    """A machine wears. Calling out a crew has a fixed cost, and the crew removes a chosen share of the wear."""

    horizon, steps, control_bounds = 36.0, 36, (0.0, 1.0)
    first, sigma, span = 1.0, 0.3, (-2.0, 12.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 0.5 - np.where(u > 0.1, u * x, 0.0)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return x[0] ** 2 + 25 * (u[0] > 0.1) + 5 * u[0]


class TargetZone(Scalar):
    """A central bank keeps its currency within a band, and pays in proportion to its interventions."""

    horizon, steps, control_bounds, penalty = 2.0, 100, (-0.5, 0.5), 400.0
    first, sigma, span = 0.0, 0.04, (-0.08, 0.08)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 0.02 + u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return abs(u[0]) + 20 * x[0] ** 2

    def constraint(self, t: float, x: Any) -> Any:
        return [0.0225 - x[0], 0.0225 + x[0]]


class Irrigation(Scalar):
    """Water a crop that grows only in moist soil, and most at mid-season. Wet soil drains quickly."""

    horizon, steps, maximize, control_bounds = 120.0, 120, True, (0.0, 30.0)
    first, sigma, span = 40.0, 3.0, (-20.0, 190.0)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return u + 1 - (0.03 + 0.03 * np.sin(t * np.pi / 120)) * x - 0.3 * np.maximum(x - 120, 0.0)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 40 * np.sin(t * np.pi / 120) ** 2 / (1 + np.exp((85 - x[0]) / 6)) - 1.5 * u[0] - 0.02 * u[0] ** 2


class Emissions(Scalar):
    """Abate emissions over a year. Any excess over the cap, in tonnes, brings a flat fine and one for each tonne."""

    horizon, steps, control_bounds = 1.0, 50, (0.0, 6e4)
    first, sigma, span = 0.0, 6e3, (-1e4, 1.3e5)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return 1e5 - u

    def running(self, t: float, x: Any, u: Any) -> Any:
        return 10 * u[0] + 1e-3 * u[0] ** 2

    def terminal(self, x: Any) -> Any:
        return 3e5 * (x[0] > 8e4) + 60 * np.maximum(x[0] - 8e4, 0.0)


class Anaesthesia(Linear):
    """Steer a drug's level in the brain through the blood and two tissues, in minutes, by a pump that is 30 s late."""

    horizon, steps, state_dim, delay, R = 20.0, 120, 4, 0.5, 2e-3
    A = np.array([[-0.85, 0.3, 0.2, 0], [0.07, -0.07, 0, 0], [0.004, 0, -0.004, 0], [0.46, 0, 0, -0.46]])
    B, Q = np.array([[0.23], [0], [0], [0]]), np.array([0, 0, 0, 1.0])
    start, shaking = np.array([-3.0, -3, -3, -3]), np.array([0.1, 0, 0, 0.1])


class Aircraft(Linear):
    """Hold the pitch of an unstable jet in gusts. The state is its angle of attack, pitch rate, pitch and elevator."""

    horizon, steps, state_dim, delay, R = 5.0, 250, 4, 0.06, 1.0
    A = np.array([[-1.0, 1, 0, -0.1], [7, -0.9, 0, -12], [0, 1, 0, 0], [0, 0, 0, -20]])
    B, Q = np.array([[0.0], [0], [0], [20]]), np.array([5.0, 1, 10, 0])
    start, shaking = np.array([0.03, 0, 0.05, 0]), np.array([0.02, 0.03, 0, 0])


class Crane(Linear):
    """Move a swinging load by 10 m. The state is the trolley's place and speed, and the rope's angle and its rate."""

    horizon, steps, state_dim, delay, R = 20.0, 200, 4, 0.3, 20.0
    A = np.array([[0, 1, 0, 0], [0, -0.1, 3, 0], [0, 0, 0, 1], [0, 0.01, -1.3, -0.02]])
    B, Q = np.array([[0.0], [1], [0], [-0.1]]), np.array([1.0, 0, 3000, 0])
    start, shaking = np.array([-10.0, 0, 0, 0]), np.array([0, 0, 0, 0.01])


class Plasma(Linear):
    """Hold a tokamak's plasma, which falls off its place within 10 ms, by a coil whose supply is 1 ms late."""

    horizon, steps, state_dim, delay, R = 0.2, 200, 2, 0.001, 1e-8
    A, B = np.array([[150.0, -0.002], [0, -40]]), np.array([[0.0], [600]])
    Q, start, shaking = np.array([100.0, 1e-9]), np.array([0.02, 0]), np.array([0.05, 0])


HELD_OUT: list[Any] = [
    Budworm, CallCentre, Maintenance, TargetZone, Irrigation, Emissions, Anaesthesia, Aircraft, Crane, Plasma
]  # fmt: skip
