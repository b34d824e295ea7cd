"""Default training on mean-field problems with exact answers, and the cost of a step as the population grows."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

import sddenet as sd
from bench.harness import report
from examples.banks import Banks
from sddenet.engine.device import choose_device
from sddenet.methods.stepper import Stepper
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.optimisers.adam import textbook_adam
from sddenet.policies.policy import new_policy

TITLE = "Populations, with default settings"
METHOD = (
    "The gap is the policy's cost above the exact optimum's, on the same populations of the run's own test, as a "
    "percentage of the exact value. Seconds is the median wall time of sd.train, its test included."
)
SIZES = 1_000, 10_000, 100_000


@dataclass
class MeanVariance(sd.Problem):
    """Minimise Var X - E X of a portfolio's final wealth, where the variance is the population's."""

    population: int = 4096
    horizon, steps = 1.0, 20
    excess, volatility = 0.15, 0.35

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return 1.0

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self.excess * u

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.volatility * u

    def terminal(self, x: Any) -> Any:
        return (x - sd.mean(x)) ** 2 - x

    @property
    def growth(self) -> float:
        return float((1 + (self.excess / self.volatility) ** 2 / self.steps) ** self.steps)

    def solution(self, t: float, x: Any, u: Any) -> Any:
        """For infinitely many members, as is `value`."""
        return self.excess / (self.volatility**2 + self.excess**2 / self.steps) * (1 + self.growth / 2 - x)

    def value(self) -> float:
        return -1 - (self.growth - 1) / 4


PROBLEMS: dict[str, Callable[[], Any]] = {
    **{f"banks-{size}": lambda size=size: Banks(population=size) for size in (16, 256, 4096)},  # type: ignore[misc]
    "systemic-risk": sd.problems.SystemicRisk,
    "mean-variance": MeanVariance,
}


def _row(name: str, seeds: int) -> report.Row:
    problem = PROBLEMS[name]()
    runs = [sd.train(problem, seed=seed, device="cpu", progress=False) for seed in range(seeds)]
    gaps = [100 * run.test.reference.difference / abs(problem.value()) for run in runs]
    return {
        "problem": name, "exact": f"{problem.value():.6f}",
        "value": f"{runs[0].test.mean:.4f} ± {runs[0].test.stderr:.4f}",
        "gap": float(np.median(gaps)), "worst_gap": max(gaps), "gap_error": 100 * runs[0].test.gap_stderr,
        "seconds": float(np.median([run.seconds for run in runs])),
    }  # fmt: skip


def _step(size: int) -> report.Row:
    """Of one population, so that the threads go in lockstep."""
    model, before = Model(Banks(population=size)), psutil.Process().memory_info().rss
    policy = new_policy(model, sd.LSTM(), True, np.random.default_rng(0))
    stepper = Stepper(model, Sampler(model, 0, "train", "float32"), policy, choose_device("cpu"), size, textbook_adam)
    times = []
    for iteration in range(max(300_000 // size, 5)):
        began = time.perf_counter()
        stepper.step(iteration, 1e-4)
        times.append(time.perf_counter() - began)
    grown, seconds = psutil.Process().memory_info().rss - before, float(np.median(times))
    return {"members": size, "ms": 1e3 * seconds, "us_each": 1e6 * seconds / size, "kb_each": grown / size / 1e3}


@click.command("populations")
@click.option("--problem", "names", multiple=True, type=click.Choice(list(PROBLEMS)), default=list(PROBLEMS))
@click.option("--seeds", type=click.IntRange(1), default=3)
@click.option("--scaling/--no-scaling", default=True, help="Time a step at up to 100,000 members.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-populations.h5")
def populations_command(names: Sequence[str], seeds: int, scaling: bool, out: Path) -> None:
    """Train on mean-field problems with exact answers."""
    tables = {"problems": [_row(name, seeds) for name in names]}
    report.show(TITLE, tables["problems"], method=METHOD)
    if scaling:
        _step(SIZES[0])  # so that the compiler's memory is not counted
        tables["steps"] = [_step(size) for size in SIZES]
        report.show("A training step of the default LSTM on one population of banks", tables["steps"])
    report.save(out, tables, title=TITLE, method=METHOD)
