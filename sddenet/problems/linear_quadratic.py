"""The linear-quadratic problem with delay: section 4.1."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from sddenet.model.problem import thread_safe
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced
from sddenet.tracing.terms import Term

from .common import Benchmark, OneDelay, at

CONVEX = "Q and G positive semidefinite and R positive definite"


@dataclass
class LinearQuadratic(Benchmark):
    """Steer a linear system with a distributed and a discrete delay; equation (8).

    dX = (A1 X + A2 Y + A3 X(t - delay) + B u) dt + sigma dW,  Y = ∫ exp(lam s) X(t + s) ds over the delay
    minimise E[∫ S'QS + u'Ru dt + S'GS],  S = X + exp(lam delay) A3 Y

    A matrix may be given as a number, for that multiple of the identity, and all but A3 and G as
    a function of time. Left as None, it is the paper's, drawn from `matrix_seed`, and A2 follows (9).
    """

    horizon: float = 1.0
    steps: int = 40
    delay: float = 1.0
    dim: int = 10
    lam: float = 0.1
    matrix_seed: int = 123
    A1: Any = None
    A2: Any = None
    A3: Any = None
    B: Any = None
    sigma: Any = None
    Q: Any = None
    R: Any = None
    G: Any = None

    history_length = cast(float, OneDelay())

    def __post_init__(self) -> None:
        self.check_numbers("delay", "lam")
        self.dim = checks.whole("dim", self.dim, 1, limits.DIMENSION)
        self.matrix_seed = checks.whole("matrix_seed", self.matrix_seed, 0, 2**32 - 1)
        n, m = self.dim, self.control_dim
        shapes = dict.fromkeys(("A1", "A3", "A2", "Q", "G"), (n, n))
        shapes.update(B=(n, m), sigma=(n, self.noise_dim), R=(m, m))
        for name, shape in shapes.items():
            if name in ("A3", "G") and callable(getattr(self, name)):
                raise TypeError(f"{name} must be a constant matrix.")
            if self.matrix(name).shape != shape:
                raise ValueError(f"{name} has shape {self.matrix(name).shape}, and dim = {n} needs {shape}.")

    @property
    def state_dim(self) -> int:  # type: ignore[override]
        return self.dim

    @property
    def control_dim(self) -> int:  # type: ignore[override]
        return int(self.matrix("B").shape[-1])

    @property
    def noise_dim(self) -> int:  # type: ignore[override]
        return int(self.matrix("sigma").shape[-1])

    @cached_property
    def _drawn(self) -> dict[str, Array]:
        n = self.dim
        m1, m2, m3, m4 = np.random.RandomState(self.matrix_seed).standard_normal((4, n, n))
        a1, a3 = (np.eye(n) + 0.1 * (m1 + m1.T)) / 2, 2 * (np.eye(n) + 0.1 * (m2 + m2.T))
        weight = np.eye(n) / (10 * n)
        return {"A1": a1, "A3": a3, "B": 2 * m3, "sigma": m4, "Q": weight, "G": weight}

    def matrix(self, name: str, t: float = 0.0) -> Any:
        """A coefficient at time t. "D" is exp(lam delay) A3."""
        if name == "D":
            return np.exp(self.lam * self.delay) * self.matrix("A3")
        given, size = at(getattr(self, name), t), self.control_dim if name == "R" else self.dim
        if given is not None:
            value = given if isinstance(given, Traced) else checks.real_array(name, given)
            return value * np.eye(size) if value.ndim == 0 else value
        if name == "A2":
            return (self.lam * np.eye(size) + self.matrix("A1", t) + self.matrix("D")) @ self.matrix("D")
        return np.eye(size) / (10 * self.dim) if name == "R" else self._drawn[name]

    @thread_safe
    def history(self, t: Array, rng: np.random.Generator, paths: int) -> Array:
        white = rng.standard_normal((paths, len(t), self.dim))
        white *= math.sqrt(self.horizon / self.steps)
        white -= np.outer(t - t[0], np.arange(1, self.dim + 1) / self.dim)
        return white

    def memory(self, x: Any) -> Any:
        return x.memory(self.lam, self.delay)

    def combined(self, x: Any) -> Any:
        return x + self.matrix("D") @ self.memory(x)

    def drift(self, t: float, x: Any, u: Any) -> Any:
        delayed = self.matrix("A2", t) @ self.memory(x) + self.matrix("A3") @ x.lag(self.delay)
        return self.matrix("A1", t) @ x + delayed + self.matrix("B", t) @ u

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.matrix("sigma", t)

    def running(self, t: float, x: Any, u: Any) -> Any:
        s = self.combined(x)
        return s @ (self.matrix("Q", t) @ s) + u @ (self.matrix("R", t) @ u)

    def terminal(self, x: Any) -> Any:
        s = self.combined(x)
        return s @ (self.matrix("G") @ s)

    def _costs(self, t: float) -> tuple[Array, Array, Array]:
        q, r, g = ((cost + cost.T) / 2 for cost in (self.matrix(name, t) for name in "QRG"))
        return q, r, g

    @cached_property
    def _convex(self) -> bool:
        times = np.linspace(0, self.horizon, self.steps + 1)
        lowest = [[np.linalg.eigvalsh(cost)[0] for cost in self._costs(t)] for t in times]
        return all(q > -1e-12 and r > 0 and g > -1e-12 for q, r, g in lowest)

    @cached_property
    def _riccati(self) -> Array:
        """P(t), flat_values, and the cost of the noise from t on, at every time of the grid."""
        if self.A2 is not None or not self._convex:
            raise ValueError(f"Proposition 1 needs A2 left to equation (9), {CONVEX}.")
        n = self.dim

        def rate(t: float, y: Array) -> Array:
            p, a = y[:-1].reshape(n, n), self.matrix("A1", t) + self.matrix("D")
            b, sigma = self.matrix("B", t), self.matrix("sigma", t)
            q, r, _ = self._costs(t)
            return np.append(p @ b @ np.linalg.solve(r, b.T @ p) - a.T @ p - p @ a - q, -np.sum(sigma * (p @ sigma)))

        return self.solve_backward(rate, np.append(self._costs(0.0)[2], 0.0))

    def closed_form(self, t: float, x: Any, u: Any) -> Any:
        """Proposition 1: optimal in continuous time."""
        p = self._riccati[self.step_of(t), :-1].reshape(self.dim, self.dim)
        return -np.linalg.solve(self._costs(t)[1], self.matrix("B", t).T @ p) @ self.combined(x)

    def value(self, history: Array) -> Array:
        """The continuous-time value of each history in an array (paths, times, dim)."""
        s = history[:, -1] + self.initial_memory(history, self.lam, finite=True) @ self.matrix("D").T
        p, noise_cost = self._riccati[0, :-1].reshape(self.dim, self.dim), self._riccati[0, -1]
        return np.asarray(np.sum(s @ p * s, axis=1) + noise_cost)

    def memory_weights(self, lags: int) -> Array:
        """The weights of `memory`, latest point first."""
        return Term("x", "memory", lags, self.lam).memory_weights(self.horizon / self.steps, lags)

    @cached_property
    def _euler(self) -> tuple[Array, float]:
        """The Euler problem's gains and optimal cost, by dynamic programming on w = (X_k, ..., X_{k-lags}).

        With value w'Pw + cost, the next window is (F w + h B u + noise, w without its oldest point).
        """
        if not self._convex:
            raise ValueError(f"The Euler optimum needs {CONVEX}.")
        n, h = self.dim, self.horizon / self.steps
        lags = checks.whole_steps("delay", self.delay, h, limits.STEPS)
        size = n * (lags + 1)
        y, now, oldest = np.kron(self.memory_weights(lags), np.eye(n)), np.eye(n, size), np.eye(n, size, size - n)
        s = now + self.matrix("D") @ y
        p, cost, gains = s.T @ self._costs(0.0)[2] @ s, 0.0, np.empty((self.steps, self.control_dim, size))
        earlier = np.empty_like(p)
        for k in reversed(range(self.steps)):
            a1, a2, a3, b, sigma = (self.matrix(name, k * h) for name in ("A1", "A2", "A3", "B", "sigma"))
            (q, r, _), b = self._costs(k * h), h * b
            corner = (p[:n, :n] + p[:n, :n].T) / 2  # or rounding would grow as the uncontrolled state does
            f, edge = now + h * (a1 @ now + a2 @ y + a3 @ oldest), np.pad(p[:n, n:], ((0, 0), (0, n)))
            cost += h * np.sum(sigma * (corner @ sigma))
            pull = b.T @ (corner @ f + edge)
            gains[k] = np.linalg.solve(h * r + b.T @ corner @ b, pull)
            left, right = [f, s, pull], [corner @ f / 2 + edge, h * q @ s / 2, -gains[k] / 2]
            np.matmul(np.vstack(left + right).T, np.vstack(right + left), out=earlier)
            earlier[:-n, :-n] += p[n:, n:]
            p, earlier = earlier, p
        mean = -np.outer(np.arange(lags, -1, -1) * h, np.arange(1, n + 1) / n).ravel()
        return gains.reshape(self.steps, -1, lags + 1, n).swapaxes(1, 2), cost + mean @ p @ mean + h * np.trace(p)

    def euler_optimum(self, t: float, x: Any, u: Any) -> Any:
        """The optimal policy on the grid, which beats the closed form there."""
        return x.weighted(-self._euler[0][self.step_of(t)])

    @property
    def optimal_cost(self) -> float:
        """The exact expected cost of `euler_optimum`."""
        return float(self._euler[1])

    @property
    def solution(self) -> Any:
        """The Euler optimum, while its window has at most 5,000 values: time and memory go with their square."""
        window = self.dim * (self.delay / self.horizon * self.steps + 1)
        return self.euler_optimum if window <= 5000 and self._convex else None
