"""The PDE methods with their default settings, against known values."""

from __future__ import annotations

import runpy
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import sddenet as sd
from bench.harness import report
from sddenet.problems import HJB, AllenCahn, Merton

from .pde_grid import scheme_value

EXAMPLES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pdes.py"))
DBDP, NONLINEAR = ("dbdp1", "dbdp2"), ("pwg", "multistep")
FOUR_FACTORS = (1.5, 1.1, 2, 0.8), (0.1, 0.2, 0.3, 0.4), (0.2, 0.15, 0.25, 0.31), (1, 0.8, 1.1, 1.3)
METHOD = (
    "Error is of the mean value over the seeds, relative to the exact one. Grid is the error of the same recursion "
    "without networks. Estimate is the mean of the solves' own error estimates, and covered counts the seeds whose "
    "error is within theirs. CPU seconds is the median of a solve on one thread."
)


class AllenCahn100(AllenCahn):
    exact = 0.052781  # from a radial finite-difference solve


class Case(NamedTuple):
    make: Callable[[], sd.PDE]
    methods: Sequence[str]
    line: Callable[[], sd.PDE] | None = None  # a PDE in one dimension with the same value
    rule: str | None = None


def _bounded(dim: int, rule: str | None = None, **grid: float) -> Case:
    def line() -> sd.PDE:
        """The equation depends on x only through its sum."""
        pde: sd.PDE = EXAMPLES["Bounded"](1, **grid)
        pde.start = float(dim)
        return pde

    return Case(partial(EXAMPLES["Bounded"], dim, **grid), DBDP, line, rule)


def _unbounded(dim: int, rule: str | None = None, **grid: float) -> Case:
    make = partial(EXAMPLES["Unbounded"], dim, **grid)
    return Case(make, DBDP, make if dim == 1 else None, rule)


CASES = {
    "hjb-100": Case(HJB, ["deep-bsde"]),
    "allen-cahn": Case(AllenCahn100, ["deep-bsde"]),
    "hjb-10": Case(partial(HJB, 10), ["deep-bsde", *DBDP]),
    "bounded-1": _bounded(1, horizon=2.0, steps=240),
    "bounded-10": _bounded(10),
    "bounded-50": _bounded(50),
    "unbounded-1": _unbounded(1),
    "unbounded-2": _unbounded(2),
    "unbounded-8": _unbounded(8),
    "merton": Case(Merton, NONLINEAR),
    "one-factor": Case(EXAMPLES["MertonWithFactors"], NONLINEAR),
    "four-factors": Case(partial(EXAMPLES["MertonWithFactors"], *FOUR_FACTORS), NONLINEAR),
    "american-put": Case(EXAMPLES["AmericanPut"], ["dbdp1"]),
    "fisher-wave": Case(EXAMPLES["FisherWave"], ["corrected", "deep-bsde", "dbdp1"]),
    "call": Case(EXAMPLES["Call"], ["corrected", "deep-bsde", "dbdp1"]),
    "bounded-10-euler": _bounded(10, "euler"),
    "unbounded-1-euler": _unbounded(1, "euler"),
    "unbounded-8-euler": _unbounded(8, "euler"),
}


def _grid_error(case: Case, method: str, rule: str) -> float:
    if case.line is None or method != "dbdp1":
        return np.nan
    line = case.line()
    assert line.exact is not None
    return (scheme_value(line, rule) - line.exact) / abs(line.exact)


def _measure(case: Case, method: str, seeds: int) -> report.Row:
    errors, estimates, seconds = np.zeros((3, seeds))
    for seed in range(seeds):
        began = time.process_time()
        solution = sd.solve(case.make(), method, rule=case.rule, seed=seed, device="cpu", threads=1, progress=False)
        errors[seed], seconds[seed] = solution.error, time.process_time() - began
        estimates[seed] = solution.measures()["gap_stderr"]
    return {
        "error_percent": 100 * errors.mean(),
        "spread_percent": 100 * errors.std(ddof=1) if seeds > 1 else np.nan,
        "estimate_percent": 100 * estimates.mean(),
        "covered": int(np.sum(abs(errors) <= estimates)),
        "grid_percent": 100 * _grid_error(case, method, solution.settings["rule"]),
        "cpu_seconds": np.median(seconds),
    }


def run(names: Sequence[str], seeds: int, out: Path) -> None:
    title, rows = "PDEs with known values", []
    for name in names:
        for method in CASES[name].methods:
            row = _measure(CASES[name], method, seeds)
            rows.append({"case": name, "method": method, "seeds": seeds} | row)
            report.progress(f"{name}, {method}: {row['error_percent']:+.3f}% in {row['cpu_seconds']:.1f} s")
            report.save(out, {"pdes": rows}, title=title, method=METHOD)
    report.show(title, rows, method=METHOD)
