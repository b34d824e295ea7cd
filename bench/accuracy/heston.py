"""Hedging under stochastic volatility, in the language of release 0.1.0 so that every release can be timed on it."""

from __future__ import annotations

from typing import Any

import numpy as np

import sddenet as sd


class Heston(sd.Problem):
    """Hedge a sold call daily for 30 days, with the stock alone. The state is the log price, variance and holding."""

    horizon, steps, state_dim, noise_dim = 30 / 365, 30, 3, 2
    reversion, variance, shake, correlation, cost = 1.0, 0.04, 0.5, -0.7, 1e-3

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return np.array([0.0, self.variance, 0.0])[None, None]

    def drift(self, t: float, x: Any, u: Any) -> Any:
        variance = np.maximum(x[1], 0.0)
        return [-variance / 2, self.reversion * (self.variance - variance), (u[0] - x[2]) * self.steps / self.horizon]

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        mixing = [[1, 0], [self.shake * self.correlation, self.shake * (1 - self.correlation**2) ** 0.5], [0, 0]]
        return np.sqrt(np.maximum(x[1], 1e-10)) * np.array(mixing)

    def running(self, t: float, x: Any, u: Any) -> Any:
        trade = u[0] - x[2]
        return np.exp(x[0]) * (trade + self.cost * abs(trade)) * self.steps / self.horizon

    def terminal(self, x: Any) -> Any:
        return np.maximum(np.exp(x[0]) - 1, 0.0) - x[2] * np.exp(x[0])
