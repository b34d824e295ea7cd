"""From real returns to a generator, a hedge trained on its samples, and a backtest on years that neither has seen.

The S&P 500's daily closes come with the `arch` package, which took them from Yahoo Finance: pip install arch
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtr

import sddenet as sd

DAYS, RUN_IN, MEMORY = 20, 40, 0.94


def market(returns):
    """From (paths, RUN_IN + DAYS) returns to DAYS + 1 rows of a day's return and the volatility seen at its close."""
    first = np.mean(returns[:, :RUN_IN] ** 2, axis=1, keepdims=True)
    variance, _ = lfilter([1 - MEMORY], [1, -MEMORY], returns**2, zi=MEMORY * first)
    return np.stack([returns, np.sqrt(variance)], axis=-1)[:, RUN_IN - 1 :]


@dataclass
class Hedging(sd.Problem):
    """Sell a call at the money for its Black-Scholes price, and hedge it daily. The loss is in percent of the index.

    The first step only shows the market, so that the policy knows the volatility when the call is sold.
    """

    generator: Any
    cost: float = 5e-4

    horizon = steps = DAYS + 1
    state_dim, noise_dim = 4, 2
    state_names = ("log price", "volatility", "shares held", "loss")
    control_names = ("hedge",)
    control_bounds = (0.0, 1.0)

    def noise(self, rng, paths):
        return market(self.generator.sample(rng, paths, RUN_IN + DAYS)[..., 0])

    def history(self, t, rng, paths):
        return [0.0, 0.01, 0.0, 0.0]

    def observe(self, t, x, u):
        return [self.delta(t, x, u), np.log(x[1]), x[2]]

    def transition(self, t, x, u, noise):
        log_price, _, held, loss = x
        price, (move, volatility) = np.exp(log_price), noise
        loss = loss + price * (self.cost * abs(u[0] - held) - u[0] * np.expm1(move))
        premium = 2 * ndtr(volatility * DAYS**0.5 / 2) - 1
        sold = np.stack([0.0, volatility, 0.0, -premium])
        return np.where(t > 0, np.stack([log_price + move, volatility, u[0], loss]), sold)

    def terminal(self, x):
        return 100 * (x[3] + np.maximum(np.expm1(x[0]), 0.0))

    def delta(self, t, x, u):
        """Black and Scholes's hedge, at the latest volatility."""
        spread = x[1] * np.sqrt(self.horizon - t)
        return ndtr(x[0] / spread + spread / 2)


def main(iterations=1000):
    from arch.data import sp500

    returns = np.log(sp500.load()["Adj Close"]).diff().dropna().rename("log return")
    generator = sd.fit_generator(returns[:"2014"])
    print(generator, end="\n\n")
    generator.plot("generator.png", overwrite=True)

    problem, risk = Hedging(generator), sd.CVaR(0.9)
    policy = sd.train(problem, risk=risk, iterations=iterations, test_paths=16_384).policy

    later = returns.to_numpy()[len(returns[:"2014"]) - RUN_IN :]
    windows = market(np.lib.stride_tricks.sliding_window_view(later, RUN_IN + DAYS))
    print(f"{len(windows)} calls, one a day from 2015 on. Only {len(windows) // DAYS} of them do not overlap.")
    print(f"{'loss in %':<10}{'mean':>8}{'deviation':>11}{'worst tenth':>13}")
    figures = {}
    for name, hedge in {"none": 0.0, "delta": problem.delta, "learned": policy}.items():
        losses = sd.simulate(problem, hedge, noise=windows).objective
        figures[name] = sd.evaluate(problem, hedge, noise=windows, risk=risk).mean
        print(f"{name:<10}{losses.mean():>8.3f}{losses.std():>11.3f}{figures[name]:>13.3f}")
    return figures


if __name__ == "__main__":
    main()
