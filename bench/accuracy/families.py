"""One policy for a family of problems against a policy for each member, and the cost of sensitivities."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy import stats

import sddenet as sd
from bench.harness import report
from examples.hedging import Hedging
from examples.uncertain_plant import UncertainPlant, tuned_pi

RISKS = "entropic:10", "cvar:0.95"
MEMBERS = (0.95, 0.0), (0.96, 0.003), (1.0, 0.0), (1.0, 0.0015), (1.03, 0.001), (1.05, 0.003)  # strike and cost
PATHS = 2**18
METHOD = (
    "Excess is the paired gap, in percent, of the family's policy to one that default training found for that member "
    f"alone, on {PATHS:,} fresh paths. Cost is the median time of sd.sensitivities over that of sd.evaluate."
)


def hedging_family() -> Hedging:
    return Hedging(strike=sd.Random(stats.uniform(0.95, 0.1)), cost=sd.Random(stats.uniform(0, 0.003)))


def _hedging(risk: str, seed: int) -> Iterator[report.Row]:
    family = sd.train(hedging_family(), risk=risk, seed=seed, progress=False)
    for strike, cost in MEMBERS:
        member = Hedging(strike=strike, cost=cost)
        alone = sd.train(member, risk=risk, seed=seed, progress=False)
        found = sd.evaluate(member, family.policy, reference=alone.policy, risk=risk, paths=PATHS, seed=seed + 1)
        yield {
            "risk": risk, "strike": f"{strike:g}", "cost": f"{cost:g}", "price": f"{found.mean:.5f}",
            "excess": 100 * found.gap, "error": 100 * found.gap_stderr,
            "family_s": family.seconds, "alone_s": alone.seconds,
        }  # fmt: skip


def _plant(seed: int) -> report.Row:
    problem = UncertainPlant()
    result = sd.train(problem, seed=seed, progress=False)
    found = sd.evaluate(problem, result.policy, reference=tuned_pi(problem), seed=seed + 2)
    return {
        "policy": f"{found.mean:.4f}",
        "pi": f"{found.reference.mean:.4f}",
        "gap": 100 * found.gap,
        "seconds": result.seconds,
    }


@dataclass
class Coupled(sd.Problem):
    """Fifty parameters: a matrix, a start, and a weight for each state and each control."""

    coupling: Any = field(default_factory=lambda: 0.2 * np.random.default_rng(0).normal(size=(6, 6)))
    start: Any = field(default_factory=lambda: np.ones(6))
    weights: Any = field(default_factory=lambda: np.ones(6))
    effort: float = 0.5
    sigma: float = 0.3
    horizon, steps, state_dim, control_dim = 1.0, 50, 6, 6

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return self.start

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self.coupling @ np.tanh(x.lag(0.2)) + u

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.sigma

    def running(self, t: float, x: Any, u: Any) -> Any:
        return self.weights @ x**2 + self.effort * (u @ u)


def _seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _sensitivities(problem: sd.Problem, names: list[str]) -> report.Row:
    policy = sd.train(problem, iterations=100, test_paths=64, progress=False).policy
    works = lambda: sd.evaluate(problem, policy, reference=None), lambda: sd.sensitivities(problem, policy, names)
    once, whole = np.median([[_seconds(work) for work in works] for _ in range(4)][1:], axis=0)
    count = sum(np.size(getattr(problem, name)) for name in names)
    return {"problem": type(problem).__name__, "derivatives": count, "seconds": whole, "cost": whole / once}


def sensitivity_costs() -> list[report.Row]:
    return [
        _sensitivities(Coupled(), ["coupling", "start", "weights", "effort", "sigma"]),
        _sensitivities(sd.problems.LinearQuadratic(A1=0.5 * np.eye(10), B=np.eye(10)), ["A1", "B"]),
        _sensitivities(sd.problems.Portfolio(), ["beta", "mu1", "mu2", "r", "sigma"]),
        _sensitivities(Hedging(), ["sigma", "strike", "cost"]),
    ]


@click.command("families")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-families.h5")
def families_command(seed: int, out: Path) -> None:
    """Train on families of hedges and of plants, and time sensitivities."""
    tables = {"hedging": [row for risk in RISKS for row in _hedging(risk, seed)], "plant": [_plant(seed)]}
    tables["sensitivities"] = sensitivity_costs()
    for name, rows in tables.items():
        report.show(name.capitalize(), rows, method=METHOD if name == "sensitivities" else "")
    report.save(out, tables, title="Families and sensitivities", method=METHOD)
