"""Everything that needs a real GPU, in one command that ends within eight minutes and needs no network."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py

from bench.harness import report
from bench.harness.cases import SMALL
from bench.harness.report import Row
from sddenet.engine.device import DTYPES, core_count

from .checks import DIAGONAL

CHECK_SECONDS = 170  # for the checks, which run side by side
TOTAL_SECONDS = 460  # the timings, which run alone, share what the checks leave
SANITIZERS = ("memcheck", "racecheck", "initcheck")
BATCHES = {"cuda": (128, 16384), "cpu": (16, 128)}  # the frameworks take minutes for a large batch on a CPU


class Part(NamedTuple):
    name: str
    command: Sequence[str]


def run_part(part: Part, seconds: float) -> Row:
    """Run a part to its end or its time limit, and keep what it printed. No failure escapes."""
    started = time.monotonic()
    try:
        process = subprocess.Popen(
            part.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        status, output = "failed", f"Cannot start {part.command[0]}: {error}"
    else:
        try:
            output = process.communicate(timeout=seconds)[0]
            status = "failed" if process.returncode else "passed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)  # with its workers, which would keep the GPU busy
            status, output = "timed out", process.communicate()[0]
            if isinstance(stop, KeyboardInterrupt):
                raise
    print(f"--- {part.name}: {status}\n{output}", flush=True)
    return {"part": part.name, "status": status, "seconds": time.monotonic() - started, "output": output}


def _checks(device: str, sanitizer: str) -> list[Part]:
    def check(name: str, *more: str) -> list[str]:
        return [sys.executable, "-m", "bench.device.checks", name, device, *more]

    watched = [
        Part(
            f"{tool}, {name}",
            [sanitizer, f"--tool={tool}", "--error-exitcode=1", "--print-limit=9", *check("launches", name)],
        )
        for name in DIAGONAL
        for tool in SANITIZERS
    ]
    return [
        Part("versions", check("versions")),
        *(Part(f"parity, {name}, {dtype}", check("cpu_parity", name, dtype)) for name in SMALL for dtype in DTYPES),
        Part("gradients", check("gradients")),
        *(watched if device == "cuda" else [Part("launches, with no sanitizer", check("launches", DIAGONAL[0]))]),
        Part("training", check("training")),
    ]


def run(device: str, frameworks: Sequence[str], sanitizer: str, out: Path) -> bool:
    """Whether every part passed."""
    started = time.monotonic()

    def left(seconds: float) -> float:
        return max(started + seconds - time.monotonic(), 0.0)

    with ThreadPoolExecutor(2 * core_count()) as pool:
        rows = list(pool.map(lambda part: run_part(part, left(CHECK_SECONDS)), _checks(device, sanitizer)))
    report.save(out, {"parts": rows}, device=device)
    with tempfile.TemporaryDirectory() as folder:
        timings = Path(folder, "steps.h5")
        options = [*(f"--batch={batch}" for batch in BATCHES[device]), *(f"--rival={name}" for name in frameworks)]
        command = [sys.executable, "-m", "bench", "steps", f"--device={device}", "--turns=3", "--no-memory", *options]
        rows.append(run_part(Part("timings", [*command, f"--out={timings}"]), left(TOTAL_SECONDS)))
        report.save(out, {"parts": rows}, device=device)
        if timings.exists():
            with h5py.File(timings) as source, h5py.File(out, "a") as target:
                source.copy("steps", target)
                target["steps"].attrs.update(source.attrs)
    report.show(f"Checks and timings on {device}", rows, ["part", "status", "seconds"])
    return all(row["status"] == "passed" for row in rows)
