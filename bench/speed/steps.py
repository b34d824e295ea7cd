"""The time of a training step on the paper's six cases, beside JAX and PyTorch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from bench.harness import plots, report
from bench.harness.cases import Case
from bench.harness.race import MEMORY_METHOD, METHOD, Track
from bench.rivals import OURS
from sddenet.engine.device import choose_device

COLUMNS = "case batch rival unroll ms iqr_ms times_ours paths_per_s share_percent matrix_gflops peak_mb compile_s error"
COMPILE_METHOD = (
    "Compile s is building the rival and its first step, without the trial of unrolls. sddenet and torch-compile "
    "load what their caches hold; `python -m bench waiting` times sddenet's empty cache."
)


def run(cases: Sequence[Case], frameworks: Sequence[str], turns: int, memory: bool, out: Path) -> None:
    title = f"A training step in {cases[0].dtype} on {choose_device(cases[0].device, cases[0].threads).name}"
    method, rows = f"{METHOD} {MEMORY_METHOD} {COMPILE_METHOD}", []
    groups = [list(group) for _, group in itertools.groupby(cases, lambda case: case.name)]
    ahead = cases[0].device == "cuda"  # where the rivals' processes do not share the cores that are timed
    with Track(turns, 0.15) as track:
        if ahead:
            track.compile_ahead(groups, [OURS, *frameworks])
        for group in groups:
            for case in group:
                raced = track.race(case, frameworks)
                peaks = track.peaks(case, [OURS, *frameworks]) if memory else [math.nan] * len(raced)
                untimed = {"compile_s": math.nan} if ahead else {}
                rows += [{**row, "peak_mb": peak, **untimed} for row, peak in zip(raced, peaks, strict=True)]
                times = ", ".join(f"{row['rival']} {row['ms']:.3g} ms" for row in raced)
                report.progress(f"{case.name}, batch {case.batch}: {times}")
                report.save(out, {"steps": rows}, title=title, method=method)  # a run that is cut short keeps its cases
            track.release(group[0])
    report.show(title, rows, COLUMNS.split(), method)
    plots.steps(rows, title, out.with_suffix(".png"))
