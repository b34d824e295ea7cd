"""A process for one rival, so that no two share thread pools, GPU libraries or memory."""

from __future__ import annotations

import multiprocessing
import os
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from bench.rivals import FRAMEWORKS, Rival, rival_class

from . import settings, tuning
from .cases import Case

_held: dict[str, Rival] = {}


def start(name: str, threads: int) -> ProcessPoolExecutor:
    """A fresh process on the first `threads` cores. It is born there, so each library sizes its pool to match."""
    cores, pool = os.sched_getaffinity(0), ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    os.sched_setaffinity(0, sorted(cores)[:threads])
    try:
        with mock.patch.dict(os.environ, settings.variables(threads, framework=name in FRAMEWORKS)):
            pool.submit(os.getpid)
    finally:
        os.sched_setaffinity(0, cores)
    return pool


def compile_ahead(name: str, cases: Sequence[Case]) -> None:
    rival_class(name, cases[0].family).compile_ahead(cases)


def tune(name: str, case: Case, settled: dict[str, Any]) -> dict[str, Any]:
    _held.clear()
    return rival_class(name, case.family).tune(case, settled)


def prepare(name: str, case: Case, choices: dict[str, Any]) -> None:
    """Build the rival and take its first step."""
    _held.clear()
    _held["rival"] = rival_class(name, case.family)(case, **choices)
    _held["rival"].run(1)


def gradient(*inputs: Any) -> Any:
    return _held["rival"].gradient(*inputs)


def seconds_per_step(steps: int, warm_up: int = 0) -> float:
    """The untimed steps wake the threads and refill the caches after another rival's turn."""
    _held["rival"].run(warm_up)
    return tuning.seconds_per_step(_held["rival"], steps)


def peak_megabytes(name: str, case: Case, choices: dict[str, Any], steps: int) -> float:
    """For a fresh process. Unlike `getrusage`, VmHWM does not inherit the parent's peak."""
    prepare(name, case, choices)
    _held["rival"].run(steps - 1)
    if case.device == "cuda":
        return _held["rival"].device_bytes() / 1e6
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
