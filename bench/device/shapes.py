"""Trying the shapes of block that a plan allows, and keeping the fastest that matches the CPU."""

from __future__ import annotations

import dataclasses
import math
import sys
from pathlib import Path

from bench.harness import parity, report
from bench.harness.cases import Case
from bench.harness.report import Row
from bench.harness.tuning import best_times
from bench.rivals.ours import Ours, engine_gradient
from sddenet.engine.cuda import tuning
from sddenet.engine.cuda.blocks import Shape, choose_block
from sddenet.engine.cuda.engine import LAUNCH_PATHS

from . import splitting
from .jobs import timed_cases

MARGIN = 0.03  # by which a shape has to beat the usual one
SPLIT_PATHS = 2**15  # in the steps whose time is split: enough for some blocks of draws


def _described(case: Case, shape: Shape) -> Row:
    return {"case": case.name, "batch": case.batch, **shape._asdict()}


def tune(case: Case) -> tuple[list[Row], Row]:
    """A row for each shape, and the split of the winner's step. Each races the usual one, as few tapes fit at once."""
    engine, (model, _), inputs = Ours(case).stepper.engine, case.build(), case.parity_inputs()
    plan, limits, paths = engine.plan, engine.limits, min(case.batch, LAUNCH_PATHS)
    del engine
    wanted = engine_gradient(dataclasses.replace(case, device="cpu"), model, *inputs)
    rows, best, winner = [], 1 + MARGIN, choose_block(plan, paths, True, limits).shape
    tuning.keep(plan, paths, limits, winner)  # in place of an earlier run's
    usual = Ours(case)
    for shape in tuning.candidates(plan, paths, limits):
        row = _described(case, shape) | dict.fromkeys(("error", "ms", "faster"), math.nan) | {"failure": ""}
        try:
            with tuning.trying(shape):
                found = engine_gradient(case, model, *inputs)
                row["error"] = parity.require_same("parity", found, wanted, case.dtype, parity.ON_A_CARD)
                theirs, ours = best_times([usual, Ours(case)])
            row |= {"ms": 1e3 * ours, "faster": theirs / ours}
        except Exception as error:
            row["failure"] = f"{type(error).__name__}: {error}"
        if row["faster"] > best and rows:
            best, winner = row["faster"], shape
            tuning.keep(plan, paths, limits, winner)
        rows.append(row)
        print(row, flush=True)  # a later shape may hang the card
    del usual
    rival = Ours(case)
    steps = 1 if rival.device.simulated else max(SPLIT_PATHS // case.batch, 8)
    return rows, _described(case, winner) | splitting.split(rival, steps)


def run(device: str, name: str, out: str) -> None:
    """Larger batches come first, as their shapes have no clusters."""
    tables: dict[str, list[Row]] = {"shapes": [], "split": []}
    for case in sorted(timed_cases(device, name), key=lambda case: -case.batch):
        rows, split = tune(case)
        tables["shapes"] += rows
        tables["split"].append(split)
        report.save(Path(out), dict(tables))
    if failures := [row["failure"] for row in tables["shapes"] if row["failure"]]:
        raise AssertionError(f"Failed shapes: {len(failures)}")


if __name__ == "__main__":
    run(*sys.argv[1:])
