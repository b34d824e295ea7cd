"""`sd.DeepSet` and `sd.Convex` with their default settings, against known values and beside the default networks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import sddenet as sd
from bench.harness import report
from examples.networks import Fleet, Spread
from examples.pdes import AmericanPut, Put
from sddenet.problems import HJB, Merton

from .pdes import AllenCahn100

TEST_PATHS = 2**18
QUIET: dict[str, Any] = {"device": "cpu", "threads": 1, "progress": False}
METHOD = (
    "A PDE's error is that of its value. A policy's is its cost over the optimum's, on the same paths. "
    "CPU seconds is the least of a whole run on one thread, with a solve's audit."
)


class KnownPut(Put):
    @property
    def exact(self) -> float:
        return float(AmericanPut().exact)


def _solved(make: Callable[[], sd.PDE], network: str | None, seed: int) -> tuple[float, float]:
    began = time.process_time()
    error = sd.solve(make(), network=network, seed=seed, **QUIET).error
    assert error is not None
    return error, time.process_time() - began


def _spread_gap(problem: Spread, policy: sd.Policy) -> float:
    paths = sd.simulate(problem, policy, paths=TEST_PATHS, device="cpu", threads=1)
    squares = np.mean(paths.x[:, 0].reshape(-1, problem.population) ** 2, axis=1)
    return float(paths.objective.mean() / np.mean([problem.least_cost(square) for square in squares]) - 1)


def _fleet_gap(problem: Fleet, policy: sd.Policy) -> float:
    """The optimum is from Riccati's recursion, with the matrices read off the problem's own methods."""
    h, states, controls = problem.horizon / problem.steps, np.eye(problem.state_dim), np.eye(problem.control_dim)
    a = states + h * np.transpose([problem.drift(0, x, 0 * controls[0]) for x in states])
    b = h * np.transpose([problem.drift(0, 0 * states[0], u) for u in controls])
    q = np.array([[problem.terminal(x + y) - problem.terminal(x - y) for x in states] for y in states]) / 4
    r, value, gains = h * problem.running(0, 0 * states[0], controls[0]) * controls, q, []
    for _ in range(problem.steps):
        gains.append(np.linalg.solve(r + b.T @ value @ b, b.T @ value @ a))
        value = h * q + a.T @ value @ (a - b @ gains[-1])

    def optimum(t: float, x: Any, u: Any) -> Any:
        return -gains[-1 - round(t / h)] @ x

    own, least = (
        sd.evaluate(problem, one, paths=TEST_PATHS // 8, device="cpu", threads=1) for one in (policy, optimum)
    )
    return float(own.mean / least.mean - 1)


def _trained(problem: Any, gap: Callable[..., float], network: str | None, seed: int) -> tuple[float, float]:
    began = time.process_time()
    policy = sd.train(problem, network, seed=seed, **QUIET).policy
    seconds = time.process_time() - began
    return gap(problem, policy), seconds


# Each case's measurement, and the network that suits it.
CASES: dict[str, tuple[Callable[[str | None, int], tuple[float, float]], str]] = {
    "spread": (partial(_trained, Spread(), _spread_gap), "deepset"),
    "fleet": (partial(_trained, Fleet(), _fleet_gap), "deepset"),
    "hjb-100": (partial(_solved, HJB), "deepset"),
    "allen-cahn": (partial(_solved, AllenCahn100), "deepset"),
    "put": (partial(_solved, KnownPut), "convex"),
    "merton": (partial(_solved, Merton), "convex"),
}


@click.command("networks")
@click.option("--case", "names", multiple=True, type=click.Choice(list(CASES)), help="Default: all.")
@click.option("--seeds", type=click.IntRange(1), default=3)
@click.option("--default/--no-default", "beside", default=True, help="Whether to run the default network too.")
@click.option("--out", type=click.Path(path_type=Path), default=Path("bench-networks.h5"))
def networks_command(names: Sequence[str], seeds: int, beside: bool, out: Path) -> None:
    """Train and solve with a DeepSet or a convex network, and with the default one."""
    title, rows = "Networks that keep a symmetry or a shape", []
    for name in names or CASES:
        measure, suited = CASES[name]
        for network in [suited, None] if beside else [suited]:
            errors, seconds = np.transpose([measure(network, seed) for seed in range(seeds)])
            found = {"lowest_percent": 100 * errors.min(), "highest_percent": 100 * errors.max()}
            rows.append({"case": name, "network": network or "default", **found, "cpu_seconds": seconds.min()})
            report.progress(f"{name}, {network or 'default'}: {(100 * errors).round(4)}% in {seconds.round(1)} s")
            report.save(out, {"networks": rows}, title=title, method=METHOD)
    report.show(title, rows, method=METHOD)
