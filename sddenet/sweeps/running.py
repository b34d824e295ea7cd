"""`sweep`: one training run for each point of a grid and each seed, kept in one file."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sddenet.engine.device import choose_device
from sddenet.methods.pde.solving import solve
from sddenet.methods.training import train
from sddenet.model.pde import PDE
from sddenet.policies.networks.base import Network
from sddenet.results import provenance
from sddenet.results.result import Result
from sddenet.results.solution import Solution
from sddenet.results.sweep import Run, Sweep, load_sweep
from sddenet.support import checks
from sddenet.support.errors import DivergenceError, StoppedWarning
from sddenet.support.files import claimed, destination
from sddenet.support.mpi import Ranks
from sddenet.support.progress import on_display
from sddenet.support.text import label, plus_minus

from . import grids, workers

HEADLINE = "objective", "stderr"
SAVING_SHARE = 0.05  # of the time at most, since the file is written whole and grows with each run


def _run(point: grids.Point, seed: int, device: str, threads: int, callback: Any = None) -> Run:
    problem = point.problem()
    settings = {"seed": seed, "device": device, "threads": threads, "callback": callback, **point.settings(problem)}
    outcome: Result | Solution
    with warnings.catch_warnings(action="ignore", category=StoppedWarning):
        try:  # as in a file, the outcome does not keep its problem, whose class the receiving process may not know
            if isinstance(problem, PDE):
                outcome = replace(solve(problem, network=point.network(), progress=False, **settings), pde=None)
            else:
                outcome = train(problem, point.network(), progress=False, **settings)
                outcome.policy.problem = None
        except DivergenceError as error:
            return str(error)
    if not outcome.finished:
        raise KeyboardInterrupt
    return outcome


def _take_over(kept: Sweep, out: str | os.PathLike[str]) -> None:
    """Copy the saved runs into `kept`, whose grid and seeds may have grown."""
    saved, values = load_sweep(out), [point["values"] for point in kept.points]
    for (index, seed), run in saved.runs.items():
        then = saved.points[index]
        if then["values"] not in values or seed not in kept.seeds:
            changes = [f"its run at {label(then['values'] | {'seed': seed})} is no longer on the grid"]
        else:
            now = kept.points[index := values.index(then["values"])]
            changes = provenance.problem_differences(then["problem"], now["problem"])
            changes += provenance.settings_differences(then["settings"], now["settings"])
        provenance.refuse_changes(out, changes)
        kept.runs[index, seed] = run


class _Keeper:
    """Takes runs as they end, reports them and keeps the file up to date."""

    def __init__(self, kept: Sweep, out: Path | None, replace: bool, show: bool) -> None:
        self.kept, self.out, self.replace, self.show = kept, out, replace, show
        self.due, self.unsaved = 0.0, True

    def save(self) -> None:
        if self.out and self.unsaved:
            began = time.perf_counter()
            self.kept.save(self.out, overwrite=self.replace)
            self.replace, self.unsaved = True, False
            self.due = began + (time.perf_counter() - began) / SAVING_SHARE

    def keep(self, key: tuple[int, int], run: Run) -> None:
        kept = self.kept
        kept.runs[key], self.unsaved = run, True
        if time.perf_counter() >= self.due:
            try:
                self.save()
            except (OSError, ValueError) as error:  # the disk may have room again by the end
                warnings.warn(f"The sweep so far was not saved. {error}", RuntimeWarning, stacklevel=2)
        if self.show:
            name = label(kept.points[key[0]]["values"] | {"seed": key[1]})
            outcome = "diverged" if isinstance(run, str) else plus_minus(*map(run.measures().__getitem__, HEADLINE))
            print(f"[{len(kept.runs)}/{len(kept.points) * len(kept.seeds)}] {name}: {outcome}", file=sys.stderr)


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """So that a scheduler's SIGTERM unwinds the stack, and the last runs are saved."""
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _work(keeper: _Keeper, ranks: Ranks, work: Callable[[], None]) -> None:
    """Do the `work`, and save what is finished however it ends."""
    stop: BaseException | None = None
    try:
        with _exiting_on_sigterm():
            work()
    except (KeyboardInterrupt, SystemExit) as error:
        stop = error
    finally:
        keeper.save()
    if stop is not None:
        how = f"Continue it with --resume (resume=True in Python) on {keeper.out}." if keeper.out else ""
        warnings.warn(f"Stopped with {len(keeper.kept.runs)} runs kept. {how}", StoppedWarning, stacklevel=3)
        if ranks.size > 1:
            ranks.comm.Abort(stop.code if isinstance(stop, SystemExit) else 128 + signal.SIGINT)
        if isinstance(stop, SystemExit):
            raise stop


def sweep(
    problem: Any, grid: Mapping[str, Iterable[Any]], policy: Network | str | dict[str, Any] | None = None, *,
    seeds: int | Iterable[int] = 3, jobs: int | None = None, threads: int | None = None, device: str = "auto",
    out: str | os.PathLike[str] | None = None, overwrite: bool = False, resume: bool = False,
    progress: bool | None = None, mpi: bool = False, **settings: Any,
) -> Sweep:  # fmt: skip
    """Train, or solve a PDE, at every point of `grid`, once for each seed. See docs/sweeps-and-plots.md.

    The grid's names are the problem's parameters, "policy.NAME" and "train.NAME". `problem` may also be
    a class or function that takes the parameters. `settings` are those of `train` or `solve`, for all runs.
    Ctrl-C returns the runs that have ended, with `finished` false.
    """
    ranks = Ranks(mpi)
    with ranks.together(), contextlib.ExitStack() as stack:
        axes, seeds = grids.checked(grid, seeds)
        points = grids.points(problem, policy, settings, axes)
        chosen = choose_device(device, threads, ranks)
        kept, target = Sweep(axes, seeds, [point.describe(chosen) for point in points]), None
        grids.require_swept_values_act(problem, axes)
        jobs = jobs if jobs is None else checks.whole("jobs", jobs)
        if mpi and jobs not in (None, 1):
            raise ValueError("Under MPI each rank trains one run at a time. Leave --jobs out, and start more ranks.")
        if resume and out is None:
            raise ValueError("To resume, name the sweep's file with --out (out= in Python).")
        if out is not None and ranks.rank == 0:
            target = stack.enter_context(claimed(destination(out, overwrite or resume)))
            if resume:
                _take_over(kept, out)
        # Seed by seed, so that a sweep that is cut short covers the grid.
        keys = [(index, seed) for seed in seeds for index in range(len(points)) if (index, seed) not in kept.runs]
        wanted = jobs or (chosen.threads if chosen.kind == "cpu" else 1)
        count = 1 if mpi else workers.pool_size(min(wanted, chosen.threads, len(keys)))
        todo = {key: functools.partial(_run, points[key[0]], key[1], device, chosen.threads // count) for key in keys}
        if ranks.rank > 0:
            workers.assist(todo, ranks)
        else:
            keeper = _Keeper(kept, target, overwrite or resume, on_display() if progress is None else progress)
            keeper.save()
            keeper.due = 0.0
            if count > 1:
                _work(keeper, ranks, lambda: workers.in_processes(todo, count, keeper.keep))
            else:
                _work(keeper, ranks, lambda: workers.lead(todo, ranks, keeper.keep))
        return kept if ranks.size == 1 else ranks.comm.bcast(kept)
