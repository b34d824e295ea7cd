"""Everything that needs a real GPU, in one command that ends within eight minutes and needs no network."""

from __future__ import annotations

import importlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import h5py

from bench.harness import report
from bench.harness.cases import PAPER, SMALL
from bench.harness.report import Row
from sddenet.engine.device import DTYPES, choose_device, core_count

from . import jobs, splitting

# When each stage has to be over, in seconds. The checks run side by side, and the rest alone.
CHECKS_END, TUNING_END, COMMANDS_END, STEPS_END, END = 120, 200, 255, 440, 470
REHEARSAL_PACE = 4  # times those, as a rehearsal compiles as it goes
SANITIZERS = ("memcheck", "racecheck", "initcheck")
WATCHED_FEATURES = "population", "resampled", "fourier"
FEATURES_AT_ONCE = 3


class Part(NamedTuple):
    name: str
    command: Sequence[str]
    out: Path | None = None  # a file of tables that it writes
    simulated: bool = False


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
            env=os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(part.simulated))},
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


def _module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


def _checks(device: str, sanitizer: str) -> list[Part]:
    """The slowest come first. A rehearsal takes one of each kind, and has no sanitizer."""
    real, names = device == "cuda", list(jobs.cuda_cases().CASES)

    def check(name: str, *more: str) -> Part:
        return Part(", ".join([name.replace("_", " "), *more]), _module("bench.device.checks", name, device, *more))

    def watched(part: Part, tool: str) -> Part:
        options = f"--tool={tool}", "--error-exitcode=1", "--print-limit=9"
        return Part(f"{tool}, {part.name}", [sanitizer, *options, *part.command])

    launches = [check("launches", name) for name in jobs.DIAGONAL]
    launches += [check("shaped_launches"), check("features", *WATCHED_FEATURES)]
    kinds = [
        *([check(name)] for name in ("versions", "hybrid_now", "dbdp2", "training", "gradients", "other_launches")),
        [check("cpu_parity", name, dtype) for name in reversed(SMALL) for dtype in DTYPES],
        [
            check("features", *names[first : first + FEATURES_AT_ONCE])
            for first in range(0, len(names), FEATURES_AT_ONCE)
        ],
        [watched(part, tool) for part in launches for tool in SANITIZERS] if real else launches,
    ]
    return [part for kind in kinds for part in (kind if real else kind[:1])]


def _timings(device: str, frameworks: Sequence[str], folder: Path) -> Iterator[tuple[Part, int]]:
    """Each with the time by which it has to end. The later ones run in the shapes that have won."""
    real, files = device == "cuda", (folder / f"{index}.h5" for index in itertools.count())
    for name in (*PAPER, jobs.MEAN_FIELD) if real else [jobs.TOY.name]:
        out = next(files)
        yield Part(f"shapes, {name}", _module("bench.device.shapes", device, name, out), out, not real), TUNING_END
    problem = "lq" if real else "consumption"
    for where in dict.fromkeys(["cpu", device]):
        out = next(files)
        command = _module("bench", "accuracy", f"--device={where}", f"--problem={problem}", "--seeds=1", f"--out={out}")
        yield Part(f"the default command on {where}", command, out), COMMANDS_END
    yield Part("the same from cold", _module("bench.device.checks", "cold_start", device, problem)), COMMANDS_END
    sizes = [f"--batch={batch}" for batch in jobs.BATCHES] if real else ["--batch=16", "--case=consumption-mlp"]
    out, rivals = next(files), [f"--rival={name}" for name in frameworks]
    command = _module(
        "bench", "steps", f"--device={device}", "--turns=3", "--no-memory", *sizes, *rivals, f"--out={out}"
    )
    yield Part("steps", command, out), STEPS_END
    out = next(files)
    yield Part("a population's step", _module("bench.device.checks", "mean_field_steps", device, out), out), END


def _save(out: Path, device: str, rows: list[Row], parts: list[Part]) -> None:
    """A group for each part that has written tables."""
    report.save(out, {"parts": rows}, device=device, split_method=splitting.METHOD)
    with h5py.File(out, "a") as target:
        for part in (part for part in parts if part.out):
            with suppress(OSError), h5py.File(part.out) as source:  # it may have been stopped before or while writing
                source.copy("/", target, part.name)


def _show(out: Path, table: str, method: str = "") -> None:
    rows: list[Row] = []
    with h5py.File(out) as file:
        for group in (part[table] for part in file.values() if table in part):
            columns = [(column.asstr() if column.dtype == object else column)[()].tolist() for column in group.values()]
            rows += (dict(zip(group, values, strict=True)) for values in zip(*columns, strict=True))
    if rows:
        report.show(table.capitalize(), rows, method=method)


def run(device: str, frameworks: Sequence[str], sanitizer: str, out: Path) -> bool:
    """Whether every part passed."""
    started, pace = time.monotonic(), 1 if device == "cuda" else REHEARSAL_PACE

    def until(end: int, part: Part) -> Row:
        return run_part(part, max(started + end * pace - time.monotonic(), 0.0))

    with ThreadPoolExecutor(2 * core_count() if device == "cuda" else 1) as pool:
        rows, done = list(pool.map(partial(until, CHECKS_END), _checks(device, sanitizer))), list[Part]()
    _save(out, device, rows, done)
    with tempfile.TemporaryDirectory() as folder:
        for part, end in _timings(device, frameworks, Path(folder)):
            rows.append(until(end, part))
            done.append(part)
            _save(out, device, rows, done)
    _show(out, "shapes", "Faster is against the usual shape, the first of each case, in the same turns.")
    _show(out, "split", splitting.METHOD)
    report.show(f"Checks and timings on {device}", rows, ["part", "status", "seconds"])
    return all(row["status"] == "passed" for row in rows)


@click.command("gpu-kernels")
@click.option("--card", type=click.Choice(list(jobs.CARDS)), help="Compile for this card, not this machine's own.")
def kernels_command(card: str | None) -> None:
    """Compile the kernels of `gpu` into the cache."""
    if card is None:
        choose_device("cuda")
    jobs.compile_ahead(
        jobs.CARDS[card] if card else importlib.import_module("sddenet.engine.cuda.card").current_limits()
    )
