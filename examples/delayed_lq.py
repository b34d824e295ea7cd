"""A random linear-quadratic problem with delays in state and control, in any units, and its exact optimum.

sddenet train --problem examples/delayed_lq.py:DelayedLQ --set seed=3 --set state_unit=1000
"""

from dataclasses import dataclass

import numpy as np

import sddenet as sd


@dataclass
class DelayedLQ(sd.Problem):
    """dX = (A X + C X(t - a) + B u + D u(t - b)) dt + S dW, with cost |X|² + r|u|². `seed` draws all of it."""

    seed: int = 0
    state_unit: float = 1.0
    control_unit: float = 1.0
    cost_unit: float = 1.0
    horizon: float = 2.0
    steps: int = 40

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        n, m = self.state_dim, self.control_dim = int(rng.integers(1, 5)), int(rng.integers(1, 4))
        self.state_lags, self.control_lags = (int(lags) for lags in rng.integers(1, 13, 2))
        self.A, self.C, self.S = rng.normal(size=(3, n, n)) * 0.7 / np.sqrt(n)
        self.B, self.D = rng.normal(size=(2, n, m)) * self.state_unit / self.control_unit
        self.B *= rng.integers(2)  # half of the problems have no immediate control at all
        self.S *= self.state_unit
        self.start = rng.normal(size=n) * self.state_unit
        self.q = self.cost_unit / self.state_unit**2
        self.r = self.cost_unit / self.control_unit**2 * rng.uniform(0.1, 1)
        self.h = self.horizon / self.steps
        self.gains = self.riccati()

    def history(self, t, rng, paths):
        return self.start

    def drift(self, t, x, u):
        delayed = self.C @ x.lag(self.state_lags * self.h) + self.D @ u.lag(self.control_lags * self.h)
        return self.A @ x + self.B @ u + delayed

    def diffusion(self, t, x, u):
        return self.S

    def running(self, t, x, u):
        return self.q * x @ x + self.r * u @ u

    def terminal(self, x):
        return self.q * x @ x

    def riccati(self):
        """The optimal gains on the stacked past: states, then controls, each latest first."""
        n, m, h = self.state_dim, self.control_dim, self.h
        states = n * (self.state_lags + 1)
        size = states + m * self.control_lags
        move, push, cost = np.zeros((size, size)), np.zeros((size, m)), np.diag(self.q * (np.arange(size) < n))
        move[:states, :states], move[states:, states:] = np.eye(states, k=-n), np.eye(size - states, k=-m)
        move[:n, :n], move[:n, states - n : states], move[:n, -m:] = np.eye(n) + h * self.A, h * self.C, h * self.D
        push[:n], push[states : states + m] = h * self.B, np.eye(m)
        value, gains = cost, []
        for _ in range(self.steps):
            gains.append(np.linalg.solve(h * self.r * np.eye(m) + push.T @ value @ push, push.T @ value @ move))
            value = h * cost + move.T @ value @ (move - push @ gains[-1])
        return gains[::-1]

    def solution(self, t, x, u):
        gain = -self.gains[round(t / self.h)].T
        on_x, on_u = np.split(gain, [self.state_dim * (self.state_lags + 1)])
        weights = [part.reshape(-1, len(s), self.control_dim).swapaxes(1, 2) for part, s in ((on_x, x), (on_u, u))]
        return x.weighted(weights[0]) + u.weighted(weights[1])


if __name__ == "__main__":
    print(sd.train(DelayedLQ()))
