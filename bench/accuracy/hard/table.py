"""Default training on the hard problems, beside a plain JAX loop that gets the same processor time."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import sddenet as sd
from bench.harness import report
from sddenet.model.traced import Model

from .held_out import HELD_OUT
from .tuning import TUNING, Known
from .tuning_families import COMPUTED

PROBLEMS = {problem.__name__: problem for problem in [*TUNING, *COMPUTED, *HELD_OUT]}
COMPUTED_TARGET, NEAR, FAR = 0.02, 1.0, 10.0  # a share, and two gaps in percent
PRECISION, MOST_PATHS, JAX_PATHS = 5e-4, 2**21, 8192
TITLE = "Hard problems, with default settings"
METHOD = (
    "Gaps are percentages behind the best known value, penalty included. Each policy is scored on enough fresh paths "
    "for an error of 0.05%, or on 2^21. Met and levelled count seeds. Seconds is the median wall time of sd.train, "
    "its test included, and longest the worst; the first seed compiles what the cache lacks. "
    "JAX runs once, for the first seed's processor time, compiling aside."
)


def _known(problem: Any) -> Known:
    if type(problem) in TUNING:
        return TUNING[type(problem)]
    best = problem.best()
    return Known(best, best + COMPUTED_TARGET * abs(best) * (-1 if problem.maximize else 1))


def _value(problem: Any, result: sd.Result, seed: int) -> float:
    test = result.test
    assert test is not None
    if (needed := test.paths * (test.stderr / PRECISION / (test.mean or 1.0)) ** 2) > test.paths:
        paths = 2 * min(math.ceil(needed / 2), MOST_PATHS // 2)
        test = sd.evaluate(problem, result.policy, paths=paths, seed=seed, antithetic=True)
    return test.mean + (-test.penalty if problem.maximize else test.penalty)


def _gap(problem: Any, known: Known, value: float) -> float:
    return 100 * (value - known.best) / abs(known.best) * (-1 if problem.maximize else 1)


def _runs(name: str, seeds: int, with_jax: bool) -> tuple[list[report.Row], report.Row]:
    """A row for each seed, and one for them all."""
    problem, runs, rival = PROBLEMS[name](), [], math.nan
    known = _known(problem)
    for seed in range(seeds):
        began = time.process_time()
        result = sd.train(problem, seed=seed, device="cpu", progress=False)
        used, value = time.process_time() - began, _value(problem, result, seed)
        run = {"problem": name, "seed": seed, "value": value, "gap": _gap(problem, known, value)}
        runs.append(run | {"levelled": bool(result.levelled_off), "seconds": result.seconds, "processor": used})
        report.progress(
            ", ".join(f"{key} {item:.6g}" for key, item in runs[-1].items() if key != "problem") + f": {name}"
        )
        if with_jax and seed == 0:
            from bench.rivals.jax_plain import PlainLoop

            loop = PlainLoop(Model(problem), result.policy, seed)
            iterations, rival = loop.train(used), _gap(problem, known, loop.objective(JAX_PATHS))
            report.progress(f"{name}, JAX: {rival:.3g}% behind after {iterations:,} iterations")
    gaps, seconds = (np.array([run[key] for run in runs]) for key in ("gap", "seconds"))
    target = _gap(problem, known, known.target)
    return runs, {
        "problem": name, "set": "held out" if type(problem) in HELD_OUT else "tuning", "best": f"{known.best:.5g}",
        "target": target, "gap": float(np.median(gaps)), "worst_gap": gaps.max(), "met": int(np.sum(gaps <= target)),
        "levelled": sum(run["levelled"] for run in runs), "seconds": float(np.median(seconds)),
        "longest": seconds.max(), "jax_gap": rival,
    }  # fmt: skip


def _verdicts(runs: Sequence[report.Row]) -> str:
    near = [run["levelled"] for run in runs if run["gap"] <= NEAR]
    far = [run["levelled"] for run in runs if run["gap"] > FAR]
    return (
        f"Levelled off: {sum(near)} of the {len(near)} runs within {NEAR:g}%, "
        f"and {sum(far)} of the {len(far)} that are over {FAR:g}% off."
    )


@click.command("hard")
@click.option("--problem", "names", multiple=True, type=click.Choice(list(PROBLEMS)), default=list(PROBLEMS))
@click.option("--seeds", type=click.IntRange(1), default=5)
@click.option("--jax/--no-jax", "with_jax", default=True, help="Run the plain JAX loop too.")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-hard.h5", help="The results file."
)
def hard_command(names: Sequence[str], seeds: int, with_jax: bool, out: Path) -> None:
    """Train on 35 hard problems, beside a plain JAX loop."""
    runs, rows = [], []
    for name in names:
        own, row = _runs(name, seeds, with_jax)
        runs += own
        rows.append(row)
        report.save(out, {"problems": rows, "runs": runs}, title=TITLE, method=METHOD)
    report.show(TITLE, rows, method=f"{METHOD} {_verdicts(runs)}")
