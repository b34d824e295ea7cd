"""How the time of a step changes with each size, one at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import plots, report
from bench.harness.cases import Case
from bench.harness.race import MEMORY_METHOD, METHOD, SHARE_METHOD, Track
from bench.rivals import OURS
from sddenet.engine.device import choose_device

COLUMNS = "sweep value rival ms iqr_ms times_ours paths_per_s share_percent peak_mb error"
ITERATIONS = (10, 1000)


class Sweep(NamedTuple):
    case: str
    label: str
    changes: Callable[[int], dict[str, Any]]  # to the case's fields
    values: Sequence[int]
    with_jax: Sequence[int] = ()  # the values at which JAX is affordable
    memory: bool = False


def _steps(steps: int) -> dict[str, Any]:
    """The delay stays, so the lags grow with the steps."""
    return {"settings": {"steps": steps}}


def _window(lags: int) -> dict[str, Any]:
    """The LSTM reads no history, so only the memory and the drawing of the history see the window."""
    return {"settings": {"steps": 600, "delay": lags * 2.0 / 600}, "options": {"warmup": 0.0}}


SWEEPS = {
    "batch": Sweep(
        "consumption-lstm", "batch", lambda v: {"batch": v}, (16, 128, 1024, 8192, 65536), (16, 128, 8192), True
    ),
    "hidden": Sweep(
        "consumption-lstm", "hidden", lambda v: {"options": {"hidden": v}}, (8, 17, 33, 64, 127, 256, 512), (8, 33, 127)
    ),
    "width": Sweep("consumption-mlp", "width", lambda v: {"options": {"hidden": (v, v)}}, (8, 33, 127, 512), (33, 127)),
    "dimension": Sweep(
        "lq-lstm",
        "dimension, hidden 64",
        lambda v: {"settings": {"dim": v}, "options": {"hidden": 64}},
        (1, 3, 10, 31, 100),
        (1, 100),
    ),
    "steps": Sweep("consumption-lstm", "steps and lags", _steps, (60, 180, 600), (60, 600)),
    "window": Sweep("consumption-lstm", "window of the memory", _window, (6, 60, 600)),
    "threads": Sweep("portfolio-lstm", "threads", lambda v: {"threads": v}, (1, 2), (1, 2)),
    "precision": Sweep("portfolio-lstm", "bits of a float", lambda v: {"dtype": f"float{v}"}, (32, 64), (32, 64)),
    "user": Sweep(
        "markowitz-lstm", "hidden; a user's control lag", lambda v: {"options": {"hidden": v}}, (16, 50), (16, 50)
    ),
}


def run(names: Sequence[str], device: str, out: Path) -> None:
    title, rows = f"Scaling on {choose_device(device).name}", []
    method = f"{METHOD} {SHARE_METHOD} JAX keeps the unroll and compiler of a case's first trial. {MEMORY_METHOD}"
    with Track(3, 0.08, retune=False) as track:
        for sweep in (SWEEPS[name] for name in names):
            label = f"{sweep.case}: {sweep.label}"
            report.progress(label)
            for value in sweep.values:
                case = dataclasses.replace(Case(sweep.case, device=device), **sweep.changes(value))
                frameworks = ["jax"] * (value in sweep.with_jax)
                raced = track.race(case, frameworks)
                peaks = track.peaks(case, [OURS, *frameworks], 2) if sweep.memory else [math.nan] * len(raced)
                rows += [
                    {"sweep": label, "value": value, **row, "peak_mb": mb} for row, mb in zip(raced, peaks, strict=True)
                ]
        tables: dict[str, Sequence[report.Row]] = {"scaling": rows}
        report.show(title, rows, COLUMNS.split(), method)
        if "batch" in names:
            case = Case(SWEEPS["batch"].case, device=device)
            tables["memory"] = [
                {"case": case.name, "iterations": n, "peak_mb": track.peaks(case, [OURS], n)[0]} for n in ITERATIONS
            ]
            report.show("Peak memory over a run", tables["memory"])
    report.save(out, tables, title=title, method=method)
    plots.scaling(rows, title, out.with_suffix(".png"))
