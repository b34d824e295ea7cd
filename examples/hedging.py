"""Hedging a sold call under proportional costs. With entropic risk, the objective is its indifference price.

sddenet train --problem examples/hedging.py:Hedging --risk entropic:10
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

import sddenet as sd


@dataclass
class Hedging(sd.Problem):
    """The state is the log price, the shares held and the money spent; the control is the shares to hold next."""

    horizon: float = 0.08
    steps: int = 20
    sigma: float = 0.2
    strike: float = 1.0
    cost: float = 1e-3
    aversion: float = 10.0  # only for the Whalley-Wilmott rule

    state_dim = 3
    noise_dim = 1
    state_names = ("log price", "shares held", "money spent")
    control_names = ("hedge",)

    def transition(self, t, x, u, noise):
        log_price, held, spent = x
        trade, h = u[0] - held, self.horizon / self.steps
        paid = np.exp(log_price) * (trade + self.cost * abs(trade))
        return [log_price - h * self.sigma**2 / 2 + self.sigma * noise[0], u[0], spent + paid]

    def terminal(self, x):
        price = np.exp(x[0])
        return np.maximum(price - self.strike, 0.0) - x[1] * price + x[2]

    def whalley_wilmott(self, t, x, u):
        """Trade only to stay within a band around the Black-Scholes delta."""
        price, spread = np.exp(x[0]), self.sigma * np.sqrt(self.horizon - t)
        d1 = (x[0] - np.log(self.strike)) / spread + spread / 2
        gamma = np.exp(-(d1**2) / 2) / (np.sqrt(2 * np.pi) * price * spread)
        band = (1.5 * self.cost * price * gamma**2 / self.aversion) ** (1 / 3)
        return np.clip(x[1], ndtr(d1) - band, ndtr(d1) + band)


if __name__ == "__main__":
    problem = Hedging()
    risk = sd.Entropic(problem.aversion)
    result = sd.train(problem, risk=risk)
    print(sd.evaluate(problem, result.policy, risk=risk, reference=problem.whalley_wilmott))
