"""Tracking with preview, by one policy for every curve, and the worst curve for that policy within a band.

python examples/robust_control.py
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import sddenet as sd

HORIZON, CORRELATION_TIME = 2.0, 0.2


@cache
def curve_factor(points):
    """F, where FᵀF is the covariance exp(-(t - s)² / (2 · 0.2²)) at evenly spaced times."""
    t = np.linspace(0, HORIZON, points)
    variances, shapes = np.linalg.eigh(np.exp(-0.5 * ((t[:, None] - t) / CORRELATION_TIME) ** 2))
    kept = variances > 1e-10
    return (shapes[:, kept] * np.sqrt(variances[kept])).T


def gaussian_curves(points):
    def draw(rng, paths):
        factor = curve_factor(points)
        return rng.standard_normal((paths, len(factor))) @ factor

    return sd.Random(draw)


@dataclass
class Preview(sd.Problem):
    """dX = (u(t - delay) - X) dt + σ dW should follow a curve r that is known from the start."""

    curve: Any = gaussian_curves(51)  # noqa: RUF009
    steps: int = 50
    delay: float = 0.2
    sigma: float = 0.2
    effort: float = 0.01

    horizon = HORIZON

    def history(self, t, rng, paths):
        return 0.0

    def target(self, t):
        return np.interp(t, np.linspace(0, self.horizon, len(self.curve)), self.curve)

    def drift(self, t, x, u):
        return u.lag(self.delay) - x

    def diffusion(self, t, x, u):
        return self.sigma

    def running(self, t, x, u):
        return (x - self.target(t)) ** 2 + self.effort * u**2

    @cached_property
    def _gains(self):
        """By Riccati's recursion, on the state (x, the controls under way from the latest on, r at every step)."""
        h = self.horizon / self.steps
        lags = round(self.delay / h)
        size = 1 + lags + self.steps
        move, push, value, gains = np.eye(size), np.eye(size)[1], np.zeros((size, size)), []
        move[1 : 1 + lags, 1 : 1 + lags] = np.eye(lags, k=-1)
        move[0, 0], move[0, lags] = 1 - h, h
        for k in reversed(range(self.steps)):
            miss = np.eye(size)[0] - np.eye(size)[1 + lags + k]
            gains.append(push @ value @ move / (h * self.effort + push @ value @ push))
            value = h * np.outer(miss, miss) + move.T @ value @ (move - np.outer(push, gains[-1]))
        return lags, gains[::-1]

    def solution(self, t, x, u):
        h, (lags, gains) = self.horizon / self.steps, self._gains
        state = [x, *(u.lag(j * h) for j in range(1, lags + 1)), self.target(h * np.arange(self.steps))]
        return -gains[round(t / h)] @ np.concatenate(state)


def worst_curve(problem, policy, low, high, starts=4, turns=10):
    """The costliest curve between `low` and `high` that is found by moving each point the way that the cost rises.

    The policy is told each curve, so the sensitivities count its reaction. The cost may have several peaks.
    """
    rng, found = np.random.default_rng(0), []
    for curve in (low + high) / 2, *rng.uniform(low, high, (starts - 1, len(low))):
        for _ in range(turns):
            slope = sd.sensitivities(replace(problem, curve=curve), policy, "curve", paths=256)["curve"].mean
            before, curve = curve, np.clip(curve + (high - low) / 2 * np.sign(slope), low, high)
            if np.array_equal(curve, before):
                break
        found.append(curve)
    return max(found, key=lambda curve: sd.evaluate(replace(problem, curve=curve), policy, paths=256).mean)


def draw(problem, policy, low, high, curves):
    figure, knots = Figure((9, 3.4), layout="constrained"), np.linspace(0, problem.horizon, len(low))
    times = np.linspace(0, problem.horizon, problem.steps + 1)
    for axes, (name, curve) in zip(figure.subplots(1, 2, sharey=True), curves.items(), strict=True):
        paths = sd.simulate(replace(problem, curve=curve), policy, paths=1024)
        axes.fill_between(knots, low, high, color="0.9", label="band")
        axes.plot(knots, curve, "k.-", label="curve")
        axes.plot(times, paths.x[..., 0].mean(axis=0), label="mean of X")
        axes.set(title=f"The {name} curve costs {paths.objective.mean():.3f}", xlabel="time")
    figure.axes[0].legend()
    return figure


def main():
    problem = Preview()
    result = sd.train(problem, sd.FourierOperator())
    print(result)

    forecast = np.sin(np.pi * np.linspace(0, HORIZON, 11))  # fewer points than in training
    low, high = forecast - 0.3, forecast + 0.3
    curves = {"forecast": forecast, "worst": worst_curve(problem, result.policy, low, high)}
    for name, curve in curves.items():
        member = replace(problem, curve=curve)
        print(f"\nOn the {name} curve:", sd.evaluate(member, result.policy, reference=member.solution), sep="\n")
    draw(problem, result.policy, low, high, curves).savefig("robust_control.png")


if __name__ == "__main__":
    main()
