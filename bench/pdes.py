"""The PDE methods with their default settings, against known values."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import sddenet as sd
from sddenet.problems import HJB, AllenCahn, Merton

from . import report

EXAMPLES = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "pdes.py"))
DBDP, NONLINEAR = ("dbdp1", "dbdp2"), ("pwg", "multistep")
FOUR_FACTORS = (1.5, 1.1, 2, 0.8), (0.1, 0.2, 0.3, 0.4), (0.2, 0.15, 0.25, 0.31), (1, 0.8, 1.1, 1.3)
METHOD = "Error is of the mean value over the seeds, relative to the exact one. Seconds is the median of a solve."


class AllenCahn100(AllenCahn):
    exact = 0.052781  # from a radial finite-difference solve


CASES: dict[str, tuple[Callable[[], sd.PDE], Sequence[str]]] = {
    "hjb-100": (HJB, ["deep-bsde"]),
    "allen-cahn": (AllenCahn100, ["deep-bsde"]),
    "hjb-10": (lambda: HJB(10), ["deep-bsde", *DBDP]),
    "bounded-1": (lambda: EXAMPLES["Bounded"](1, horizon=2.0, steps=240), DBDP),
    "bounded-10": (lambda: EXAMPLES["Bounded"](10), DBDP),
    "bounded-50": (lambda: EXAMPLES["Bounded"](50), DBDP),
    "unbounded-1": (lambda: EXAMPLES["Unbounded"](1), DBDP),
    "unbounded-2": (lambda: EXAMPLES["Unbounded"](2), DBDP),
    "unbounded-8": (lambda: EXAMPLES["Unbounded"](8), DBDP),
    "merton": (Merton, NONLINEAR),
    "one-factor": (EXAMPLES["MertonWithFactors"], NONLINEAR),
    "four-factors": (lambda: EXAMPLES["MertonWithFactors"](*FOUR_FACTORS), NONLINEAR),
    "american-put": (EXAMPLES["AmericanPut"], ["dbdp1"]),
}


def run(names: Sequence[str], seeds: int, out: Path) -> None:
    title, rows = "PDEs with known values", []
    for name in names:
        make, methods = CASES[name]
        for method in methods:
            solutions = [sd.solve(make(), method, seed=seed, progress=False) for seed in range(seeds)]
            errors = 100 * np.array([solution.error for solution in solutions])
            row = {"case": name, "method": method, "seeds": seeds, "error_percent": errors.mean()}
            row["spread_percent"] = errors.std(ddof=1) if seeds > 1 else np.nan
            rows.append(row | {"seconds": np.median([solution.seconds for solution in solutions])})
            report.progress(f"{name}, {method}: {errors.mean():+.3f}% in {rows[-1]['seconds']:.1f} s")
            report.save(out, {"pdes": rows}, title=title, method=METHOD)
    report.show(title, rows, method=METHOD)
