"""The neural operators with their default settings on Preview, beside its exact optimal rule; and their speed."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

import sddenet as sd
from bench.harness import report
from bench.harness.operator_cases import OPERATORS, OperatorCase, example
from bench.speed import steps
from sddenet.policies.networks import NETWORKS
from sddenet.support.errors import OutOfRangeWarning

TITLE = "Tracking a known curve with a delayed control"
METHOD = (
    "Gaps are in percent, to the exact optimal rule on the same 32,768 paths, each with a curve of its own. Training "
    "has curves of 51 points, and `fine` is for the same policy on curves of 101. Each is a mean over the seeds, or "
    "the worst. Seconds is the median time of a run, with its test."
)
PATHS, FINE_POINTS = 2**15, 101


def _gap(problem: sd.Problem, policy: sd.Policy, seed: int, threads: int | None) -> float:
    with warnings.catch_warnings():  # fresh Gaussian curves pass the extremes of any sample
        warnings.simplefilter("ignore", OutOfRangeWarning)
        test = sd.evaluate(problem, policy, paths=PATHS, seed=seed, reference=problem.solution, threads=threads)
    assert test.reference is not None
    return 100 * test.reference.difference / test.reference.mean


def _measure(name: str, seed: int, threads: int | None) -> tuple[float, float, float]:
    problem, fine = example()["Preview"](), example()["Preview"](example()["gaussian_curves"](FINE_POINTS))
    began = time.perf_counter()
    policy = sd.train(problem, NETWORKS[name](), seed=seed, device="cpu", threads=threads, progress=False).policy
    seconds = time.perf_counter() - began
    return _gap(problem, policy, seed, threads), _gap(fine, policy, seed, threads), seconds


@click.command("operators")
@click.option("--network", "names", multiple=True, type=click.Choice(OPERATORS), default=OPERATORS)
@click.option("--seeds", type=click.IntRange(1), default=3)
@click.option("--threads", type=click.IntRange(1))
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-operators.h5")
def operators_command(names: Sequence[str], seeds: int, threads: int | None, out: Path) -> None:
    """Train the neural operators on Preview, and compare them with the exact rule."""
    rows = []
    for name in names:
        gaps, fine, seconds = np.array([_measure(name, seed, threads) for seed in range(seeds)]).T
        row = {"network": name, "seeds": seeds, "gap": gaps.mean(), "worst_gap": gaps.max()}
        rows.append(row | {"fine_gap": fine.mean(), "worst_fine_gap": fine.max(), "seconds": np.median(seconds)})
        report.save(out, {"operators": rows}, title=TITLE, method=METHOD)
    report.show(TITLE, rows, method=METHOD)


@click.command("operator-steps")
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=[128, 512], help="May be repeated.")
@click.option("--turns", type=click.IntRange(1), default=7, help="Timed turns of each rival.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-operator-steps.h5")
def operator_steps_command(batches: Sequence[int], turns: int, out: Path) -> None:
    """Time a training step of each neural operator beside JAX."""
    cases = [OperatorCase(name, batch) for name in OPERATORS for batch in batches]
    steps.beside_jax("A training step of an operator on Preview", cases, turns, out)
