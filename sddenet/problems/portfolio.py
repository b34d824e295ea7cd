"""Portfolio optimisation with complete memory: section 4.3."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.model.problem import thread_safe
from sddenet.support.checks import Array

from .common import Benchmark, check_range, geometric_history

RUIN = 1e-12  # a smaller amount has this one's utility, which leaves a ruined path to the penalty


@dataclass
class Portfolio(Benchmark):
    """Consume and invest wealth whose growth depends on its whole past; equation (12).

    dX = (((mu1 - r) π - c + r) X + mu2 Y) dt + sigma π X dW,  Y = ∫ exp(lam s) X(t + s) ds over s ≤ 0
    maximise E[∫ exp(-beta t) log(c X) dt + exp(-beta T) log(X + eta Y) / beta]
    """

    horizon: float = 5.0
    steps: int = 100
    history_length: float = 4.0
    lam: float = 0.3
    beta: float = 0.2
    mu1: float = 0.1
    mu2: float = 0.2
    r: float = 0.05
    sigma: float = 0.4
    penalty: float = 10.0

    control_dim = 2
    maximize = True
    control_bounds = ((0.0, -math.inf), math.inf)
    state_names = ("wealth",)
    control_names = ("consumption rate", "risky fraction")

    def __post_init__(self) -> None:
        self.check_numbers("mu1", "r", "sigma")
        check_range("lam", self.lam, 0, strict=True)
        check_range("beta", self.beta, 0, strict=True)
        self.check_numbers("mu2")
        if self.mu2 < (least := -((self.r + self.lam) ** 2) / 4):
            raise ValueError(f"mu2 must be at least -(r + lam)² / 4 = {least}, not {self.mu2}.")

    @property
    def eta(self) -> Any:
        return (np.sqrt((self.r + self.lam) ** 2 + 4 * self.mu2) - (self.r + self.lam)) / 2

    @thread_safe
    def history(self, t: Array, rng: np.random.Generator, paths: int) -> Array:
        return geometric_history(t, rng, paths, (1, 5), 0.4, 0.1 * self.sigma)

    def memory(self, x: Any) -> Any:
        return x.memory(self.lam)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return ((self.mu1 - self.r) * u[1] - u[0] + self.r) * x + self.mu2 * self.memory(x)

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.sigma * u[1] * x

    def running(self, t: float, x: Any, u: Any) -> Any:
        return np.exp(-self.beta * t) * np.log(np.maximum(u[0] * x, RUIN))

    def terminal(self, x: Any) -> Any:
        wealth = x + self.eta * self.memory(x)
        return np.exp(-self.beta * self.horizon) / self.beta * np.log(np.maximum(wealth, RUIN))

    def constraint(self, t: float, x: Any) -> Any:
        return x

    @property
    def solution(self) -> Any:
        """Proposition 3 needs a risky asset, and a past that adds to wealth, so that X ≥ 0 is all to keep."""
        return self.closed_form if self.sigma != 0 and self.mu2 >= 0 and self.r + self.lam > 0 else None

    def closed_form(self, t: float, x: Any, u: Any) -> Any:
        return (1 + self.eta * self.memory(x) / x) * np.array([self.beta, (self.mu1 - self.r) / self.sigma**2])

    def value(self, history: Array) -> Array:
        """The continuous-time value of each history in an array (paths, times, 1)."""
        if self.solution is None:
            raise ValueError("Proposition 3 needs sigma ≠ 0, mu2 ≥ 0 and r + lam > 0.")
        growth = ((self.mu1 - self.r) / self.sigma) ** 2 / 2 + self.r + self.eta
        constant = (growth / self.beta + math.log(self.beta) - 1) * -math.expm1(-self.beta * self.horizon)
        wealth = history[:, -1] + self.eta * self.initial_memory(history, self.lam, finite=False)
        return np.asarray(constant + np.log(wealth[:, 0])) / self.beta
