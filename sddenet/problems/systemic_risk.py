"""Banks that lend to each other: the mean-field control version of Carmona, Fouque and Sun's model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sddenet.model.population import mean
from sddenet.model.problem import thread_safe
from sddenet.support import checks, limits
from sddenet.support.checks import Array

from .common import Benchmark, check_range


@dataclass
class SystemicRisk(Benchmark):
    """Keep each bank's log reserves near the mean m of all, by borrowing from a central bank.

    dX = (kappa (m - X) + u) dt + sigma (√(1 - rho²) dW + rho dW⁰),  X(0) ~ N(0, spread²),  with W⁰ common to all
    minimise E[∫ u²/2 - q u (m - X) + eta (m - X)²/2 dt + c (m - X)²/2]
    """

    horizon: float = 1.0
    steps: int = 50
    population: int = 256
    kappa: float = 0.6
    q: float = 0.8
    eta: float = 2.0
    c: float = 2.0
    sigma: float = 1.0
    rho: float = 0.0
    spread: float = 0.0

    noise_dim = 2
    common_noise_dim = 1
    state_names = ("log reserves",)
    control_names = ("borrowing",)

    def __post_init__(self) -> None:
        self.check_numbers("kappa", "q", "eta", "c", "sigma")
        self.population = checks.whole("population", self.population, 2, limits.POPULATION)
        check_range("rho", self.rho, -1, 1)
        check_range("spread", self.spread, 0)

    @thread_safe
    def history(self, t: Array, rng: np.random.Generator, paths: int) -> Any:
        return self.spread * rng.standard_normal((paths, 1, 1)) if np.any(self.spread) else 0.0

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self.kappa * (mean(x) - x) + u

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.sigma * np.array([np.sqrt(1 - self.rho**2), self.rho])

    def running(self, t: float, x: Any, u: Any) -> Any:
        gap = mean(x) - x
        return u**2 / 2 - self.q * u * gap + self.eta * gap**2 / 2

    def terminal(self, x: Any) -> Any:
        return self.c * (mean(x) - x) ** 2 / 2

    @cached_property
    def _riccati(self) -> tuple[Array, Array]:
        """At each step, the weight of (m - X)² in the value, and the gain on m - X."""
        h, weights, gains = self.horizon / self.steps, np.full(self.steps + 1, self.c / 2), np.zeros(self.steps)
        fade = 1 - self.kappa * h
        for k in reversed(range(self.steps)):
            gains[k] = gain = (self.q + 2 * weights[k + 1] * fade) / (1 + 2 * weights[k + 1] * h)
            weights[k] = h * (gain**2 / 2 - self.q * gain + self.eta / 2) + weights[k + 1] * (fade - h * gain) ** 2
        return weights, gains

    @property
    def solution(self) -> Any:
        """The cost must be convex."""
        return self.euler_optimum if self.eta >= self.q**2 and self.c >= 0 else None

    def euler_optimum(self, t: float, x: Any, u: Any) -> Any:
        return self._riccati[1][self.step_of(t)] * (mean(x) - x)

    def value(self) -> float:
        """The least cost on this grid and for this population."""
        weights, variance = self._riccati[0], self.sigma**2 * (1 - self.rho**2) * self.horizon / self.steps
        return float((1 - 1 / self.population) * (weights[0] * self.spread**2 + variance * weights[1:].sum()))
