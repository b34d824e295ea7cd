"""The time of a training step on the paper's six cases, beside JAX and PyTorch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from bench.harness import plots, report
from bench.harness.cases import Case
from bench.harness.race import MEMORY_METHOD, METHOD, SHARE_METHOD, Track
from bench.rivals import OURS
from sddenet.engine.device import choose_device

COLUMNS = "case batch rival variant ms iqr_ms times_ours paths_per_s share_percent matrix_gflops peak_mb error"
TURN = 0.15  # seconds


def run(cases: Sequence[Case], frameworks: Sequence[str], turns: int, memory: bool, out: Path) -> None:
    title = f"A training step in {cases[0].dtype} on {choose_device(cases[0].device, cases[0].threads).name}"
    method, rows = f"{METHOD} {SHARE_METHOD} {MEMORY_METHOD}", []
    groups = [list(group) for _, group in itertools.groupby(cases, lambda case: case.name)]
    ahead = cases[0].device == "cuda"  # where the rivals' processes do not share the cores that are timed
    with Track(turns, TURN) as track:
        if ahead:
            track.compile_ahead(groups, [OURS, *frameworks])
        for group in groups:
            for case in group:
                raced = track.race(case, frameworks)
                peaks = track.peaks(case, [OURS, *frameworks]) if memory else [math.nan] * len(raced)
                rows += [{**row, "peak_mb": peak} for row, peak in zip(raced, peaks, strict=True)]
                times = ", ".join(f"{row['rival']} {row['ms']:.3g} ms" for row in raced)
                report.progress(f"{case.name}, batch {case.batch}: {times}")
                report.save(out, {"steps": rows}, title=title, method=method)  # a run that is cut short keeps its cases
            track.release(group[0])
    report.show(title, rows, COLUMNS.split(), method)
    plots.steps(rows, title, out.with_suffix(".png"))


def beside_jax(title: str, cases: Sequence[Case], turns: int, out: Path) -> None:
    """A shorter table, with no matrix product, no memory and no plot."""
    rows = []
    with Track(turns, TURN, yardstick=False) as track:
        for case in cases:
            report.progress(case.name)
            rows += track.race(case, ["jax"])
    report.show(title, rows, "case batch rival variant ms iqr_ms times_ours error".split(), METHOD)
    report.save(out, {"steps": rows}, title=title, method=METHOD)
