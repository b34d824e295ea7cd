"""Hybrid-Now beside the global method, with their default settings, on the same problems and test paths."""

from __future__ import annotations

import runpy
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import sddenet as sd
from bench.harness import report
from sddenet.problems import Consumption, LinearQuadratic, Portfolio

TITLE = "Hybrid-Now and the global method"
METHOD = (
    "Gaps are in percent, to the reference policy on the same paths, or without one to the global method's policy. "
    "Value error is that of the critics at time 0, to the policy's simulated objective. Each is a mean over the seeds. "
    "Seconds is the median processor time of a run on one thread, with its test."
)
PATHS = 2**18


def _example(file: str, name: str, *parameters: Any) -> sd.Problem:
    problem: sd.Problem = runpy.run_path(str(Path(__file__).parents[2] / "examples" / file))[name](*parameters)
    return problem


CASES: dict[str, Callable[[], sd.Problem]] = {
    **{f"noisy-control-{dim}": partial(_example, "local_control.py", "NoisyControl", dim) for dim in (1, 10, 100)},
    **{f"log-cost-{dim}": partial(_example, "local_control.py", "LogCost", dim) for dim in (2, 10)},
    "consumption": Consumption,
    "portfolio": Portfolio,
    "markowitz": partial(_example, "markowitz.py", "Markowitz"),
    "inventory": partial(_example, "inventory.py", "Inventory"),
    "lq": LinearQuadratic,
}
RUNS: dict[str, dict[str, str]] = {
    "global": {},
    "hybrid": {"method": "hybrid"},
    "hybrid, constant guide": {"method": "hybrid", "guide": "constant"},
    "hybrid, convex critic": {"method": "hybrid", "critic": "convex"},  # only if asked for: not every value is convex
}


def _measure(problem: sd.Problem, seed: int, runs: Sequence[str]) -> dict[str, tuple[float, ...]]:
    """For each run, its gap, its guide's gap, its value's error, its seconds and whether it returned its guide."""
    figures, reference = {}, problem.solution
    for name, options in RUNS.items():
        if name not in runs and reference is not None:  # without one, the first run is the reference
            continue
        began = time.process_time()
        result = sd.train(problem, seed=seed, device="cpu", threads=1, progress=False, **options)  # type: ignore[arg-type]
        seconds, reference = time.process_time() - began, reference or result.policy
        test = sd.evaluate(problem, result.policy, paths=PATHS, seed=seed, reference=reference, device="cpu", threads=1)
        assert test.reference is not None
        unit, behind = 100 / abs(test.reference.mean), test.reference.difference
        guide = behind - result.guide.difference if result.guide else np.nan
        value_error = unit * (result.summary().get("value", np.nan) - test.mean)
        figures[name] = unit * behind, unit * guide, value_error, seconds, result.stages is not None
    return figures


@click.command("hybrid")
@click.option("--case", "names", multiple=True, type=click.Choice(list(CASES)), default=list(CASES))
@click.option("--run", "runs", multiple=True, type=click.Choice(list(RUNS)), default=list(RUNS)[:-1])
@click.option("--seeds", type=click.IntRange(1), default=5)
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default="bench-hybrid.h5", help="The results file."
)
def hybrid_command(names: Sequence[str], runs: Sequence[str], seeds: int, out: Path) -> None:
    """Train by Hybrid-Now and by the global method, and compare both with known policies."""
    rows = []
    for name in names:
        measured = [_measure(CASES[name](), seed, runs) for seed in range(seeds)]
        for run in measured[0]:
            gaps, guides, values, seconds, returned = np.array([figures[run] for figures in measured]).T
            row = {"case": name, "method": run, "seeds": seeds, "gap": gaps.mean(), "worst_gap": gaps.max()}
            row |= {"guide_gap": guides.mean(), "guides_returned": int(returned.sum()), "value_error": values.mean()}
            rows.append(row | {"seconds": np.median(seconds)})
            report.progress(
                ", ".join(
                    f"{key} {value:.4g}" if isinstance(value, float) else str(value) for key, value in rows[-1].items()
                )
            )
        report.save(out, {"hybrid": rows}, title=TITLE, method=METHOD)
    report.show(TITLE, rows, method=METHOD)


if __name__ == "__main__":
    hybrid_command()
