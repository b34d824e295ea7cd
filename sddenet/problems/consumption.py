"""Optimal consumption in a delayed financial market: section 4.2."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from sddenet.model.problem import thread_safe
from sddenet.support.checks import Array

from .common import Benchmark, OneDelay, at, check_range, geometric_history


@dataclass
class Consumption(Benchmark):
    """Consume wealth whose return depends on its recent past; equations (10) and (11).

    dX = (d (d + lam) Y + mu S + a X(t - delay) - c) dt + sigma S dW,  S = X + d Y,  d = a exp(lam delay)
    maximise E[∫ eta exp(-beta t) c^gamma / gamma dt + exp(-terminal_beta T) S^gamma / gamma]

    `mu` and `sigma` may be functions of time. `eta` and `terminal_beta` are Remark 1's variants;
    the latter is `beta` unless given.
    """

    horizon: float = 2.0
    steps: int = 60
    delay: float = 0.8
    lam: float = 0.1
    beta: float = 0.1
    a: float = 0.2
    gamma: float = 0.7
    mu: Any = 0.1
    sigma: Any = 0.5
    eta: float = 1.0
    terminal_beta: float | None = None
    penalty: float = 1e5

    maximize = True
    history_length = cast(float, OneDelay())
    control_bounds = (0.0, math.inf)
    state_names = ("wealth",)
    control_names = ("consumption",)

    def __post_init__(self) -> None:
        self.check_numbers("delay", "lam", "beta", "a", *(["terminal_beta"] * (self.terminal_beta is not None)))
        check_range("gamma", self.gamma, 0, 1, strict=True)
        check_range("eta", self.eta, 0, strict=True)
        for name in "mu", "sigma":
            check_range(name, at(getattr(self, name), 0.0))

    @property
    def d(self) -> Any:
        return self.a * np.exp(self.lam * self.delay)

    @property
    def final_discount(self) -> Any:
        return np.exp(-(self.beta if self.terminal_beta is None else self.terminal_beta) * self.horizon)

    @thread_safe
    def history(self, t: Array, rng: np.random.Generator, paths: int) -> Array:
        return geometric_history(t, rng, paths, (5, 10), 0.03, at(self.sigma, 0.0))

    def memory(self, x: Any) -> Any:
        return x.memory(self.lam, self.delay)

    def wealth(self, x: Any) -> Any:
        return x + self.d * self.memory(x)

    def utility(self, amount: Any) -> Any:
        return np.maximum(amount, 0.0) ** self.gamma / self.gamma

    def drift(self, t: float, x: Any, u: Any) -> Any:
        delayed = self.d * (self.d + self.lam) * self.memory(x) + self.a * x.lag(self.delay)
        return at(self.mu, t) * self.wealth(x) + delayed - u

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return at(self.sigma, t) * self.wealth(x)

    def running(self, t: float, x: Any, u: Any) -> Any:
        return self.eta * np.exp(-self.beta * t) * self.utility(u)

    def terminal(self, x: Any) -> Any:
        return self.final_discount * self.utility(self.wealth(x))

    def constraint(self, t: float, x: Any) -> Any:
        return x

    def impatience(self, t: float) -> float:
        return float((self.eta * math.exp(-self.beta * t)) ** (1 / (1 - self.gamma)))

    def p_rate(self, t: float, p: Array) -> Array:
        growth = self.gamma * at(self.sigma, t) ** 2 / 2 - self.gamma / (1 - self.gamma) * (at(self.mu, t) + self.d)
        return np.asarray(growth * p - self.impatience(t))

    @cached_property
    def _p(self) -> Array:
        return self.solve_backward(self.p_rate, self.final_discount ** (1 / (1 - self.gamma)))[:, 0]

    @property
    def solution(self) -> Any:
        """Proposition 2 needs a past that adds to wealth."""
        return self.closed_form if self.a >= 0 else None

    def closed_form(self, t: float, x: Any, u: Any) -> Any:
        return self.impatience(t) / self._p[self.step_of(t)] * self.wealth(x)

    def value(self, history: Array) -> Array:
        """The continuous-time value of each history in an array (paths, times, 1)."""
        if self.solution is None:
            raise ValueError("Proposition 2 needs a ≥ 0.")
        wealth = history[:, -1] + self.d * self.initial_memory(history, self.lam, finite=True)
        return np.asarray(self._p[0] ** (1 - self.gamma) * self.utility(wealth[:, 0]))
