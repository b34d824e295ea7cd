"""The problems on whole batches, written once for JAX and PyTorch and independent of sddenet's tracer.

A value at one time is (batch, size), and a trajectory (times, batch, size). Only the dynamics are
inside the time loop: costs are taken over whole trajectories after it, which saves many small operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.harness.cases import Markowitz
from sddenet.model.traced import Model
from sddenet.problems import Consumption, LinearQuadratic, Portfolio
from sddenet.problems.portfolio import RUIN

Draw = Callable[[tuple[int, ...]], Any]


class Framework(NamedTuple):
    xp: Any  # jax.numpy or torch
    nn: Any  # has relu and sigmoid
    array: Callable[[Any], Any]  # onto the device, in the run's precision


class Equations:
    lags = 0  # of the delayed state, and of the memory's window; 0 if the memory has no end
    control_lags = 0

    def __init__(self, model: Model, framework: Framework) -> None:
        self.p: Any = model.problem
        self.xp, self.nn, self.array = framework
        self.model, self.h, self.points = model, model.h, model.history_steps + 1
        self.prepare()

    def prepare(self) -> None:
        """Put the constants on the device."""

    def history(self, uniform: Draw, normal: Draw, batch: int) -> Any:
        raise NotImplementedError

    def control(self, raw: Any) -> Any:
        return raw

    def euler(self, x: Any, y: Any, delayed: Any, u: Any, dw: Any) -> Any:
        """The next state. `u` is the control that takes effect now."""
        raise NotImplementedError

    def loss(self, x: Any, y: Any, u: Any) -> Any:
        """For each path, the objective as a cost, plus the penalty."""
        raise NotImplementedError

    def first_memory(self, history: Any) -> Any:
        return history[-1]

    def next_memory(self, y: Any, x: Any, new: Any, delayed: Any, next_delayed: Any) -> Any:
        return y


class WithMemory(Equations):
    """Y by the midpoint rule, advanced in O(1): one cell enters the window and one leaves it."""

    def prepare(self) -> None:
        lam, cells = self.p.lam, self.points - 1
        self.decay, self.newest = math.exp(-lam * self.h), self.h / 2 * math.exp(-lam * self.h / 2)
        weights = np.convolve(self.newest * self.decay ** np.arange(cells)[::-1], [1, 1])
        weights[0] += 0 if self.lags else self.decay**cells / lam
        self.weights = self.array(weights)

    def first_memory(self, history: Any) -> Any:
        return self.xp.tensordot(self.weights, history, 1)

    def next_memory(self, y: Any, x: Any, new: Any, delayed: Any, next_delayed: Any) -> Any:
        y = self.decay * y + self.newest * (x + new)
        return y - self.newest * self.decay**self.lags * (delayed + next_delayed) if self.lags else y


class Wealth(WithMemory):
    """What consumption and portfolio share."""

    def prepare(self) -> None:
        super().prepare()
        self.discounts = self.array(self.h * np.exp(-self.p.beta * self.model.times[:-1]))

    def geometric(self, start: Any, normal: Draw, drift: float, volatility: float) -> Any:
        factors = 1 + drift * self.h + volatility * self.h**0.5 * normal((self.points - 1, *start.shape[1:]))
        return self.xp.cumprod(self.xp.concatenate([start, factors]), 0)

    def penalised(self, x: Any, running: Any, terminal: Any) -> Any:
        penalty = self.p.penalty * self.h * self.nn.relu(-x[1:, :, 0]).sum(0)
        return penalty - self.discounts @ running[:, :, 0] - terminal[:, 0]


class PortfolioEquations(Wealth):
    def history(self, uniform: Draw, normal: Draw, batch: int) -> Any:
        return self.geometric(1 + 4 * uniform((1, batch, 1)), normal, 0.4, 0.1 * self.p.sigma)

    def control(self, raw: Any) -> Any:
        return 2 * self.nn.sigmoid(raw)

    def euler(self, x: Any, y: Any, delayed: Any, u: Any, dw: Any) -> Any:
        p, h, c, pi = self.p, self.h, u[:, :1], u[:, 1:]
        return x * (1 + p.r * h + pi * ((p.mu1 - p.r) * h + p.sigma * dw) - h * c) + p.mu2 * h * y

    def utility(self, amount: Any) -> Any:
        return self.xp.log(self.xp.clip(amount, min=RUIN))

    def loss(self, x: Any, y: Any, u: Any) -> Any:
        p = self.p
        terminal = math.exp(-p.beta * p.horizon) / p.beta * self.utility(x[-1] + p.eta * y[-1])
        return self.penalised(x, self.utility(u[:, :, :1] * x[:-1]), terminal)


class ConsumptionEquations(Wealth):
    def prepare(self) -> None:
        self.lags, self.d = self.points - 1, self.p.d
        super().prepare()

    def history(self, uniform: Draw, normal: Draw, batch: int) -> Any:
        return self.geometric(5 + 5 * uniform((1, batch, 1)), normal, 0.03, self.p.sigma)

    def control(self, raw: Any) -> Any:
        return self.nn.relu(raw)

    def euler(self, x: Any, y: Any, delayed: Any, u: Any, dw: Any) -> Any:
        p, d, h = self.p, self.d, self.h
        return x + h * (d * (d + p.lam) * y + p.a * delayed - u) + (x + d * y) * (p.mu * h + p.sigma * dw)

    def utility(self, amount: Any) -> Any:
        """The inner `where` keeps the infinite slope at 0 out of the gradient."""
        xp, positive = self.xp, amount > 0
        return xp.where(positive, xp.where(positive, amount, 1.0) ** self.p.gamma / self.p.gamma, 0.0)

    def loss(self, x: Any, y: Any, u: Any) -> Any:
        terminal = self.p.final_discount * self.utility(x[-1] + self.d * y[-1])
        return self.penalised(x, self.p.eta * self.utility(u), terminal)


class LinearQuadraticEquations(WithMemory):
    def prepare(self) -> None:
        self.lags, n, matrix = self.points - 1, self.p.dim, self.p.matrix
        super().prepare()
        drift = self.h * np.hstack([matrix(name) for name in ("A1", "A2", "A3", "B")])
        self.change = self.array(np.hstack([drift, matrix("sigma")]).T)
        self.D, self.Q, self.R, self.G = (self.array(matrix(name).T) for name in "DQRG")
        self.trend = self.array(-np.outer(np.arange(self.points) * self.h, np.arange(1, n + 1) / n)[:, None])

    def history(self, uniform: Draw, normal: Draw, batch: int) -> Any:
        return self.trend + self.h**0.5 * normal((self.points, batch, self.p.dim))

    def euler(self, x: Any, y: Any, delayed: Any, u: Any, dw: Any) -> Any:
        return x + self.xp.concatenate([x, y, delayed, u, dw], 1) @ self.change

    def loss(self, x: Any, y: Any, u: Any) -> Any:
        s = x + y @ self.D
        running = (s[:-1] @ self.Q * s[:-1]).sum((0, 2)) + (u @ self.R * u).sum((0, 2))
        return self.h * running + (s[-1] @ self.G * s[-1]).sum(1)


class MarkowitzEquations(Equations):
    def prepare(self) -> None:
        self.control_lags, self.zeros = round(self.p.delay / self.h), self.array(np.zeros((self.points, 1, 1)))

    def history(self, uniform: Draw, normal: Draw, batch: int) -> Any:
        return self.xp.broadcast_to(self.zeros, (self.points, batch, 1))

    def euler(self, x: Any, y: Any, delayed: Any, u: Any, dw: Any) -> Any:
        return x + u * (self.p.premium * self.h + dw)

    def loss(self, x: Any, y: Any, u: Any) -> Any:
        return ((x[-1] - 1) ** 2).sum(1)


EQUATIONS: dict[type, type[Equations]] = {
    Portfolio: PortfolioEquations,
    Consumption: ConsumptionEquations,
    LinearQuadratic: LinearQuadraticEquations,
    Markowitz: MarkowitzEquations,
}


def equations_for(model: Model, framework: Framework) -> Equations:
    return EQUATIONS[type(model.problem)](model, framework)
