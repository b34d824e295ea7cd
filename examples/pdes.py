"""PDEs with known values, from Huré, Pham & Warin and from Germain, Pham & Warin, a wave and three options.

sddenet solve --problem examples/pdes.py:Bounded --method dbdp1 --set dim=10
sddenet solve --problem examples/pdes.py:Put --network convex
"""

from dataclasses import dataclass

import numpy as np
from scipy.integrate import quad
from scipy.special import ndtr

import sddenet as sd


@dataclass
class Bounded(sd.PDE):
    """The solution is exp((T - t) / 2) cos(Σx)."""

    dim: int = 1
    horizon: float = 1.0
    steps: int = 120
    start = 1.0

    def drift(self, t, x):
        return 0.2 / self.dim

    def diffusion(self, t, x):
        return self.dim**-0.5

    def driver(self, t, x, y, z):
        growth, sine, cosine = np.exp((self.horizon - t) / 2), np.sin(x.sum()), np.cos(x.sum())
        return (
            growth * (cosine + 0.2 * sine) - (growth**2 * sine * cosine) ** 2 / 2 + (y * z.sum()) ** 2 / (2 * self.dim)
        )

    def terminal(self, x):
        return np.cos(x.sum())

    @property
    def exact(self):
        return np.exp(self.horizon / 2) * np.cos(self.dim * self.start)


@dataclass
class Unbounded(sd.PDE):
    """The solution is (T - t) mean(ψ(x)) + cos(Σ i x_i), with ψ = sin below zero and the identity above."""

    dim: int = 1
    horizon: float = 1.0
    steps: int = 120
    start = 0.5

    def diffusion(self, t, x):
        return self.dim**-0.5

    def driver(self, t, x, y, z):
        d, left, index = self.dim, self.horizon - t, np.arange(1, self.dim + 1)
        psi, phase, sine = np.mean(np.where(x < 0, np.sin(x), x)), index @ x, np.sin(x)
        u = left * psi + np.cos(phase)
        slopes = left * np.mean(np.where(x < 0, np.cos(x), 1.0)) - index.sum() * np.sin(phase)
        laplacian = left * np.mean(np.where(x < 0, -sine, 0.0)) - index @ index * np.cos(phase)
        return psi - (laplacian + u * slopes) / (2 * d) + y * z.sum() / (2 * np.sqrt(d)) + (y**2 - u**2) / 2

    def terminal(self, x):
        return np.cos(np.arange(1, self.dim + 1) @ x)

    @property
    def exact(self):
        return self.horizon * self.start + self.terminal(np.full(self.dim, self.start))


@dataclass
class MertonWithFactors(sd.PDE):
    """Exponential utility, with Sharpe ratios lam * y that revert to lam * theta. The state is (wealth, y)."""

    lam: tuple = (1.5,)
    theta: tuple = (0.4,)
    nu: tuple = (0.2,)
    kappa: tuple = (1.0,)
    aversion: float = 0.5
    horizon: float = 1.0
    steps: int = 120

    def __post_init__(self):
        self.factors = np.array([self.lam, self.theta, self.nu, self.kappa], float).reshape(4, -1)
        self.dim, self.start = 1 + self.factors.shape[1], np.append(1.0, self.theta)

    def drift(self, t, x):
        return np.eye(self.dim)[0] * (self.factors[0] @ self.factors[1])

    def diffusion(self, t, x):
        return np.append(1.0, self.nu)

    def hamiltonian(self, t, x, u, gradient, hessian):
        lam, theta, nu, kappa = self.factors
        reversion = kappa * (theta - x[1:]) @ gradient[1:] + nu**2 @ np.diagonal(hessian)[1:] / 2
        concavity = np.maximum(-hessian[0, 0], 0.2 * self.aversion * abs(gradient[0]) + 1e-12)
        return reversion + np.sum((lam * x[1:]) ** 2) * gradient[0] ** 2 / (2 * concavity)

    def terminal(self, x):
        return -np.exp(-self.aversion * x[0])

    @property
    def exact(self):
        lam, theta, nu, kappa = self.factors
        k = np.hypot(kappa, nu * lam)

        def coefficients(left):
            below = kappa * np.sinh(k * left) + k * np.cosh(k * left)
            return lam**2 * np.sinh(k * left) / below, lam**2 * kappa * theta * (np.cosh(k * left) - 1) / (k * below)

        def rate(left):
            p, q = coefficients(left)
            return np.sum(kappa * theta * q + nu**2 * (p - q**2) / 2)

        p, q = coefficients(self.horizon)
        return -np.exp(-self.aversion - np.sum(p * theta**2 / 2 + q * theta) - quad(rate, 0, self.horizon)[0])


@dataclass
class FisherWave(sd.PDE):
    """A travelling wave of the Fisher-KPP equation. It reaches the start from where few paths go."""

    horizon: float = 5.0
    steps: int = 40
    start: float = 10.0

    def diffusion(self, t, x):
        return np.sqrt(2)

    def driver(self, t, x, y, z):
        return y * (1 - y)

    def terminal(self, x):
        return 1 / (1 + np.exp(x / np.sqrt(6))) ** 2

    @property
    def exact(self):
        return self.terminal(self.start - 5 * self.horizon / np.sqrt(6))


@dataclass
class BlackScholes(sd.PDE):
    """An option on the price x, but for its payoff."""

    strike: float = 1.0
    rate: float = 0.05
    sigma: float = 0.2
    horizon: float = 1.0
    steps: int = 50
    start: float = 1.0

    def drift(self, t, x):
        return self.rate * x

    def diffusion(self, t, x):
        return self.sigma * x

    def driver(self, t, x, y, z):
        return -self.rate * y


@dataclass
class Put(BlackScholes):
    """It can be exercised at each time of the grid. Its value is convex in the price."""

    def terminal(self, x):
        return np.maximum(self.strike - x, 0.0)

    def obstacle(self, t, x):
        return self.terminal(x)


@dataclass
class Call(BlackScholes):
    """The strike is three standard deviations out of the money."""

    strike: float = 188.0
    start: float = 100.0

    def terminal(self, x):
        return np.maximum(x - self.strike, 0.0)

    @property
    def exact(self):
        deviation, discounted = self.sigma * np.sqrt(self.horizon), self.strike * np.exp(-self.rate * self.horizon)
        distance = np.log(self.start / discounted) / deviation + deviation / 2
        return self.start * ndtr(distance) - discounted * ndtr(distance - deviation)


@dataclass
class AmericanPut(sd.PDE):
    """x is the log price. The put can be exercised at each time of the grid."""

    strike: float = 1.0
    rate: float = 0.05
    sigma: float = 0.2
    horizon: float = 1.0
    steps: int = 50

    def drift(self, t, x):
        return self.rate - self.sigma**2 / 2

    def diffusion(self, t, x):
        return self.sigma

    def driver(self, t, x, y, z):
        return -self.rate * y

    def terminal(self, x):
        return np.maximum(self.strike - np.exp(x), 0.0)

    def obstacle(self, t, x):
        return self.terminal(x)

    @property
    def exact(self):
        """From a binomial tree with 50 levels between two dates of exercise."""
        levels = 50 * self.steps
        move, growth = self.sigma * np.sqrt(self.horizon / levels), np.exp(self.rate * self.horizon / levels)
        up = (growth - np.exp(-move)) / (2 * np.sinh(move))
        values = self.terminal(self.start + move * np.arange(-levels, levels + 1, 2))
        for level in reversed(range(levels)):
            values = (up * values[1:] + (1 - up) * values[:-1]) / growth
            if level % 50 == 0:
                values = np.maximum(values, self.terminal(self.start + move * np.arange(-level, level + 1, 2)))
        return values[0]


if __name__ == "__main__":
    print(sd.solve(AmericanPut()))
