"""Timing whole training steps, with the rivals taking turns on the same cores."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from bench.rivals import MATRIX, OURS, matrix

from . import parity, tuning, worker
from .cases import Case
from .report import Row, blas

PAUSE = 0.05  # seconds between turns, for the last rival's spinning threads to go to sleep
BLAS_PAUSE = 0.15  # OpenBLAS's spin for longer
METHOD = (
    "A step is sampling, forward, adjoint and the optimiser. Each rival has its own process on the same cores, and a "
    "framework runs the fastest of its variants. They take turns; ms is the median of the turns' means, and IQR their "
    "interquartile range. Error is the worst relative difference from sddenet's loss and gradient."
)
SHARE_METHOD = (
    "Share is 6 × weights × cells × paths operations a step over the best rate of a square matrix product (NumPy's, "
    f"or CuPy's on a GPU) among the same turns; NumPy has {blas()}."
)
MEMORY_METHOD = (
    "Peak MB is of a fresh process that builds one rival and takes a few steps: its peak resident memory, imports "
    "and compiler included, or on a GPU the peak of its library's device allocator."
)


class Track(contextlib.ExitStack):
    """The rivals' processes, kept from case to case.

    Without `retune`, only the shards are tried again after the first case of a name.
    """

    def __init__(self, turns: int, seconds: float, *, retune: bool = True, yardstick: bool = True) -> None:
        super().__init__()
        self.turns, self.seconds, self.retune = turns, seconds, retune
        self.yardstick = yardstick  # whether a matrix product races too
        self.pools: dict[tuple[str, int], ProcessPoolExecutor] = {}
        self.own: dict[tuple[str, str], ProcessPoolExecutor] = {}  # for one rival on cases of one name
        self.choices: dict[tuple[str, str], dict[str, Any]] = {}

    def _call(self, name: str, case: Case, function: Callable[..., Any], *args: Any) -> Any:
        if (name, case.name) in self.own:
            return self.own[name, case.name].submit(function, *args).result()
        if (name, case.threads) not in self.pools:
            self.pools[name, case.threads] = self.enter_context(worker.start(name, case.threads))
        return self.pools[name, case.threads].submit(function, *args).result()

    def compile_ahead(self, groups: Sequence[Sequence[Case]], names: Sequence[str]) -> None:
        """JAX takes minutes to compile, so each group of cases gets a process, and all compile before any is timed."""
        jobs = []
        for name in names:
            if name == "jax":
                for group in groups:
                    pool = self.own[name, group[0].name] = self.enter_context(worker.start(name, group[0].threads))
                    jobs.append(pool.submit(worker.compile_ahead, name, group))
            else:
                pool = self.pools[name, groups[0][0].threads] = self.enter_context(
                    worker.start(name, groups[0][0].threads)
                )
                jobs.append(pool.submit(worker.compile_ahead, name, [case for group in groups for case in group]))
        for job in jobs:
            job.result()

    def release(self, case: Case) -> None:
        """End the processes that served only this case's name, and so free their GPU memory."""
        for key in [key for key in self.own if key[1] == case.name]:
            self.own.pop(key).shutdown()

    def _prepare(self, name: str, case: Case) -> None:
        earlier = {} if self.retune else self.choices.get((name, case.name), {})
        settled = {option: value for option, value in earlier.items() if option != "shards"}
        self.choices[name, case.name] = self._call(name, case, worker.tune, name, case, settled)
        self._call(name, case, worker.prepare, name, case, self.choices[name, case.name])

    def _errors(self, case: Case, frameworks: Sequence[str]) -> dict[str, float]:
        if not frameworks:
            return {}
        inputs = case.parity_inputs()
        ours, *others = (self._call(name, case, worker.gradient, *inputs) for name in (OURS, *frameworks))
        return {
            name: parity.require_same(f"{name} on {case.name}", other, ours, case.dtype)
            for name, other in zip(frameworks, others, strict=True)
        }

    def _times(self, case: Case, names: Sequence[str]) -> dict[str, list[float]]:
        """A turn's mean includes work that only some steps do, such as drawing a block of histories."""
        times: dict[str, list[float]] = {name: [] for name in names}
        latest = {name: self._call(name, case, worker.seconds_per_step, 1) for name in names}
        for _ in range(self.turns):
            for name in names:
                steps = math.ceil(self.seconds / (4 if name == MATRIX else 1) / latest[name])
                latest[name] = self._call(name, case, worker.seconds_per_step, steps, math.ceil((steps - 2) / 10))
                times[name].append(latest[name])
                time.sleep(BLAS_PAUSE if name == MATRIX else PAUSE)
        return times

    def race(self, case: Case, frameworks: Sequence[str]) -> list[Row]:
        """A row for sddenet, and one for each framework, which must first give sddenet's loss and gradient."""
        names = [MATRIX] * self.yardstick + [OURS, *frameworks]
        for name in names:
            self._prepare(name, case)
        errors, times = self._errors(case, frameworks), self._times(case, names)
        rate, operations = matrix.operations(case.device) / min(times.pop(MATRIX, [math.nan])), case.operations()
        rows = []
        for name, turns in times.items():
            low, median, high = np.percentile(turns, [25, 50, 75])
            rows.append(
                {
                    "case": case.name,
                    "batch": case.batch,
                    "rival": name,
                    "variant": tuning.describe(self.choices[name, case.name]),
                    "ms": 1e3 * median,
                    "iqr_ms": 1e3 * (high - low),
                    "times_ours": median / np.median(times[OURS]),
                    "paths_per_s": case.batch / median,
                    "share_percent": 100 * operations / median / rate,
                    "matrix_gflops": rate / 1e9,
                    "error": errors.get(name, math.nan),
                    "turns_ms": 1e3 * np.array(turns),
                }
            )
        return rows

    def peaks(self, case: Case, names: Sequence[str], steps: int = 3) -> list[float]:
        """Peak megabytes of rivals that have raced. Nothing is timed, so they run side by side."""
        with contextlib.ExitStack() as stack:
            pools = {name: stack.enter_context(worker.start(name, case.threads)) for name in names}
            jobs = [
                pool.submit(worker.peak_megabytes, name, case, self.choices[name, case.name], steps)
                for name, pool in pools.items()
            ]
            return [job.result() for job in jobs]
