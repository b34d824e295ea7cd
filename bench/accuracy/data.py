"""Learning from data: a fit's intervals, a generator's likelihood and what it is worth to a policy, and a holdout."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import sddenet as sd
from bench.harness import report
from sddenet.support.checks import Array

Draw = Callable[[np.random.Generator, int, int], Array]  # (rng, paths, steps) -> (paths, steps, components)
OBSERVATIONS, RUN_IN, TEST_PATHS = 5_000, 200, 32_768


@dataclass
class Blood(sd.Problem):
    """Mackey and Glass's equation, with noise."""

    production: float = 2.0
    loss: float = 1.0
    power: float = 9.65
    sigma: float = 0.1
    delay: float = 2.0
    horizon, steps = 100.0, 1000

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return 0.5

    def drift(self, t: float, x: Any, u: Any) -> Any:
        late = x.lag(self.delay)
        return self.production * late / (1 + late**self.power) - self.loss * x

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.sigma * x


def intervals(seeds: int) -> list[report.Row]:
    truth, rows = Blood(), []
    run = sd.simulate(truth, paths=100 * seeds, threads=1)
    paths, guess = np.concatenate([run.history[:, :-1], run.x], axis=1), Blood(1.0, 0.5, 5.0, 0.3)
    names = ["production", "loss", "power", "sigma"]
    for fitted, first, data in (
        (names, guess, paths),
        ([*names, "delay"], replace(guess, delay=1.0), paths[: 10 * seeds]),
    ):
        began = time.process_time()
        fits = [sd.fit(first, path, fitted) for path in data]
        seconds = (time.process_time() - began) / len(data)
        for name in fitted if fitted is names else ["delay"]:
            covered = [abs(one.values[name] - getattr(truth, name)) < 1.96 * one.stderr[name] for one in fits]
            rows.append(
                {"name": name, "fits": len(fits), "covered_percent": 100 * np.mean(covered), "seconds": seconds}
            )
    return rows


def _gjr(returns: Any, split: int) -> float:
    from arch import arch_model

    model = arch_model(returns, o=1, dist="t")
    values = model.fit(last_obs=split, disp="off").params
    fixed = model.fix(values)
    variances = np.asarray(fixed.conditional_volatility) ** 2
    densities = model.distribution.loglikelihood([values["nu"]], np.asarray(fixed.resid), variances, individual=True)
    return float(densities[split:].mean())


def markets(seeds: int) -> list[report.Row]:
    from arch.data import nasdaq, sp500, wti

    rows = []
    prices = {"S&P 500": sp500.load()["Adj Close"], "Nasdaq": nasdaq.load()["Adj Close"], "Oil": wti.load().iloc[:, 0]}
    for name, levels in prices.items():
        returns = 100 * np.log(levels.dropna()).diff().dropna()
        split, scores, fitting, drawing = len(returns[:"2014"]), [], [], []
        for seed in range(seeds):
            generator = sd.fit_generator(returns[:split], seed=seed)
            scores.append(generator.log_likelihood(returns)[split:].mean())
            fitting.append(generator.training["seconds"])
            generator.sample(0, 1, 1)
            began = time.process_time()
            size = generator.sample(0, 2**14, 50).size
            drawing.append(1e9 * (time.process_time() - began) / size)
        levels = {"gjr": _gjr(returns, split), "mean": np.mean(scores), "worst": min(scores)}
        rows.append(
            {"series": name, **{label: f"{level:.4f}" for label, level in levels.items()}}
            | {"seconds": np.median(fitting), "ns_a_sample": np.median(drawing)}
        )
    return rows


def _known(mean: Callable[[Array, int], Any], components: int = 1) -> Draw:
    """A series with this mean, of its own past or of a hidden drift, under GARCH with Student noise."""

    def draw(rng: np.random.Generator, paths: int, steps: int) -> Array:
        values, variance = np.zeros((RUN_IN + steps, components + 1, paths)), np.ones((components, paths))
        for t in range(5, len(values)):
            errors = np.sqrt(variance * 4 / 6) * rng.standard_t(6, variance.shape)
            values[t, :-1], variance = mean(values, t) + errors, 0.05 + 0.85 * variance + 0.1 * errors**2
            values[t, -1] = 0.9 * values[t - 1, -1] + 0.2 * rng.standard_normal(paths)
        return np.moveaxis(values[RUN_IN:, :-1], -1, 0)

    return draw


KNOWN: dict[str, Draw] = {
    "autoregression": _known(lambda x, t: 0.05 + 0.2 * x[t - 1, 0]),
    "lag of five": _known(lambda x, t: 0.2 * x[t - 5, 0]),
    "hidden drift": _known(lambda x, t: x[t - 1, 1]),
    "threshold": _known(lambda x, t: 0.4 * np.maximum(x[t - 1, 0], 0) - 0.25 * np.sign(x[t - 3, 0]) - 0.15),
    "product of two lags": _known(lambda x, t: 0.8 * np.tanh(x[t - 1, 0]) * np.tanh(2 * x[t - 2, 0])),
    "one leads another": _known(lambda x, t: [0.15 * x[t - 1, 0], 0.3 * x[t - 2, 0]], 2),
}


class Trader(sd.Problem):
    """Quadratic utility of each day's profit. The state is the last returns and the utility so far."""

    horizon, steps, maximize = 40.0, 40, True

    def __init__(self, draw: Draw, components: int = 1) -> None:
        self.draw, self.state_dim, self.control_dim, self.noise_dim = draw, components + 1, components, components

    def noise(self, rng: np.random.Generator, paths: int) -> Array:
        return self.draw(rng, paths, self.steps)

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return x[:-1]

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        return np.append(noise, x[-1] + u @ noise - (u @ noise) ** 2 / 2)

    def terminal(self, x: Any) -> Any:
        return x[-1] / self.steps


def _blocks(data: Array) -> Draw:
    """Of paths, (paths, times, components)."""

    def draw(rng: np.random.Generator, paths: int, steps: int) -> Array:
        starts = rng.integers(data.shape[1] - steps + 1, size=(paths, 1))
        return data[rng.integers(len(data), size=(paths, 1)), starts + np.arange(steps)]

    return draw


def policies(seeds: int) -> list[report.Row]:
    rows = []
    for name, draw in KNOWN.items():
        report.progress(name)
        plenty, fresh = draw(np.random.default_rng(0), 1000, 2000), draw(np.random.default_rng(1), TEST_PATHS, 40)
        size, options = fresh.shape[2], dict[str, Any](threads=1, test_paths=256, progress=False)
        truth, flat = Trader(_blocks(plenty), size), fresh.reshape(-1, size)
        constant = np.linalg.solve(flat.T @ flat, flat.sum(axis=0))

        def gain(problem: Trader, truth: Trader = truth, fresh: Array = fresh, constant: Array = constant) -> float:
            policy = sd.train(problem, iterations=1000, **options).policy  # noqa: B023
            other = sd.evaluate(truth, policy, noise=fresh, reference=constant, threads=1).reference
            return -other.difference if other else np.nan

        attainable, shares, resampled = gain(truth), [], []
        for seed in range(seeds):
            data = draw(np.random.default_rng(2 + seed), 1, OBSERVATIONS)
            shares.append(100 * gain(Trader(sd.fit_generator(data).sample, size)) / attainable)
            resampled.append(100 * gain(Trader(_blocks(data), size)) / attainable)
        rows.append(
            {"model": name, "attainable": attainable, "mean_percent": np.mean(shares), "worst_percent": min(shares)}
            | {"resampled_percent": np.mean(resampled)}
        )
    return rows


def shuffled(seeds: int) -> list[report.Row]:
    from arch.data import sp500

    returns, rows = 100 * np.diff(np.log(sp500.load()["Adj Close"].to_numpy())), []
    for seed in range(seeds):
        first, second = np.random.default_rng(seed).permutation(returns)[:4000].reshape(2, 1, -1, 1)
        alone, held = (
            sd.train(Trader(_blocks(first)), holdout=holdout, threads=1, progress=False).summary()
            for holdout in (None, Trader(_blocks(second)))
        )
        gains = {"alone": alone, "with_holdout": held["holdout"]}
        rows.append(
            {"seed": seed}
            | {
                name: f"{one['gain_over_constant'] + 0:.4f} ± {one['gain_stderr'] or 0:.4f}"
                for name, one in gains.items()
            }
        )
    return rows


PARTS = {
    "intervals": (intervals, "95% intervals of a fit to 1,000 steps of a delayed, nonlinear equation"),
    "markets": (markets, "Log-likelihood of a day's return after 2014, learned from the days before"),
    "policies": (policies, "Share of the attainable gain over the best constant, from 5,000 observations"),
    "shuffled": (shuffled, "Reported gain over the best constant on shuffled returns, where there is none"),
}


@click.command("data")
@click.option("--part", "names", type=click.Choice(list(PARTS)), multiple=True, default=list(PARTS))
@click.option("--seeds", type=click.IntRange(1), default=5)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-data.h5")
def data_command(names: Sequence[str], seeds: int, out: Path) -> None:
    """Measure sd.fit, sd.fit_generator and holdout=. It needs the `arch` package."""
    tables = {}
    for name in dict.fromkeys(names):
        measure, title = PARTS[name]
        tables[name] = measure(seeds)
        report.show(title, tables[name])
    report.save(out, dict(tables))
