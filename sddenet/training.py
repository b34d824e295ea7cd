"""`train`: from a problem and some settings to a tested policy."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import checks, provenance
from .divergence import DivergenceError
from .driver import Driver
from .engine.cpu import single_threaded_blas
from .engine.device import choose_device
from .evidence import add_evidence, with_half_step
from .files import claimed, destination
from .interrupts import Interrupts, Stop, promptly
from .local.hybrid_training import train_hybrid
from .model import Model
from .problem import Problem
from .progress import Progress, announcing, on_display, progress_bar
from .ranks import Ranks
from .result import Result
from .risk import Risk
from .run import Run
from .settings import require_room, resolve, resolve_saved
from .storage import load_run

log = logging.getLogger("sddenet")
METHODS = "global", "hybrid"
CHECKPOINT_EVERY = 30.0


def _refuse_global_options(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value]:
        raise ValueError(f"Hybrid-Now has no use for {' or '.join(given)}. Leave that out, or use the global method.")


def _refuse_changes(out: object, changes: list[str]) -> None:
    if changes:
        raise ValueError(f"Cannot resume {out}: {'; '.join(changes)}. Restore that, or train anew in another file.")


def _add_half_step(result: Result, train_finer: Callable[[], Result]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Stopped at iteration")
            finer = train_finer()
    except DivergenceError as error:
        result.notes.append(f"There is no result at half the step. {error}")
        return
    if not finer.finished:
        raise Stop
    result.half_step = finer.test


def _complete(
    driver: Driver, show: bool, callback: Callable[[Progress], Any] | None, checkpoint_every: float,
    train_finer: Callable[[], Result] | None,
) -> Result:  # fmt: skip
    run = driver.run
    run.ranks.on_first(lambda: driver.save(driver.result()).finished)
    try:
        with progress_bar(run.iteration) if show else contextlib.nullcontext() as bar:
            driver.loop(bar, callback, checkpoint_every)
        result = driver.result()
        add_evidence(result, run, driver.pause)
        if run.done and train_finer:
            driver.save_checkpoint(result)
            _add_half_step(result, train_finer)
    except (Stop, KeyboardInterrupt) as interrupt:
        return driver.stopped(interrupt)
    except Exception as error:
        driver.failed(error)
        raise
    if run.done:
        result.finished, result.checkpoint = True, None
    return driver.save(result)


def train(
    problem: Problem,
    policy: Any = None,
    *,
    method: str = "global",
    guide: Any = None,
    iterations: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    dtype: str | None = None,
    risk: Risk | str | None = None,
    progress: bool | None = None,
    learning_rate: float | None = None,
    preset: str | None = None,
    threads: int | None = None,
    test_paths: int | None = None,
    half_step: bool = False,
    callback: Callable[[Progress], Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    checkpoint_every: float = CHECKPOINT_EVERY,
    mpi: bool = False,
) -> Result:
    """Find a policy, and estimate its objective on fresh paths. docs/reference.md describes each keyword.

    Ctrl-C returns what has been learned so far, with `finished` false. `callback` gets each new point
    of the training curve, and stops the run by returning True. Neither holds for
    method="hybrid", which docs/methods.md describes.
    """
    began, ranks = time.perf_counter(), Ranks(mpi)
    asked = {
        "iterations": iterations, "batch_size": batch_size, "seed": seed, "dtype": dtype, "risk": risk,
        "learning_rate": learning_rate, "preset": preset, "test_paths": test_paths,
    }  # fmt: skip
    if checks.choice("method", method, METHODS) == "hybrid":
        given = {"preset": preset, "half_step": half_step, "callback": callback, "resume": resume, "mpi": mpi}
        _refuse_global_options(given | {"checkpoint_every": checkpoint_every != CHECKPOINT_EVERY})
        return train_hybrid(problem, policy, guide, asked, device, threads, progress, out, overwrite)
    if guide is not None:
        raise ValueError(
            "Only Hybrid-Now has a guide. Add --method hybrid (method='hybrid' in Python), or leave it out."
        )
    show = ranks.rank == 0 and (on_display() if progress is None else progress)
    with ranks.together(), Interrupts(alone=ranks.size == 1) as interrupts, contextlib.ExitStack() as stack:
        stack.enter_context(announcing() if show else contextlib.nullcontext())
        stack.enter_context(single_threaded_blas())
        checks.number("checkpoint_every", checkpoint_every, 0)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one argument, not {callback!r}.")
        target: Path | None = None
        saved: Result | None = None
        if out is not None:
            target = ranks.on_first(lambda: stack.enter_context(claimed(destination(out, overwrite or resume))))
        if not resume:
            start, settings, record = resolve(problem, policy, asked)
        elif out is None:
            raise ValueError("To resume, name the run's file with --out (out= in Python).")
        else:
            saved = ranks.on_first(lambda: load_run(out))
            if saved.settings.get("method") == "hybrid":
                raise ValueError(
                    f"Cannot resume {out}: it holds a finished Hybrid-Now run. Train anew in another file."
                )
            start, settings, changes = resolve_saved(saved, problem, policy, asked)
            _refuse_changes(out, changes)
            record, began = dict(saved.settings), began - saved.seconds

        with promptly():  # until the run has started, there is nothing to keep
            chosen = choose_device(device, threads, ranks)
            require_room(problem, start, settings, chosen)
            model = Model(problem)
            model.require_control()
            described = provenance.describe(model)
            if saved:
                _refuse_changes(out, provenance.problem_differences(saved.problem, described))
                if saved.checkpoint is None:
                    if half_step and not record["half_step"]:
                        _refuse_changes(out, ["it finished without the half step"])
                    log.info("%s is already finished.", out)
                    saved.policy.problem = problem
                    return saved
            place = {"device": chosen.name, "threads": chosen.threads, "ranks": ranks.size}
            if moved := provenance.differences(record, place):
                log.info("Rounding will differ from an unbroken run's: %s.", "; ".join(moved))
            record |= place | {"half_step": bool(half_step or record.get("half_step"))}
            finer = Model(with_half_step(problem)).problem if record["half_step"] else None
            run = Run(model, settings, chosen, ranks, interrupts.poll, lambda: time.perf_counter() - began)
            if saved and saved.checkpoint:
                run.restore(saved.checkpoint, saved.curve)
            else:
                run.start(start)

        train_finer = None
        if finer is not None:
            same: dict[str, Any] = {name: record[name] for name in asked}
            train_finer = functools.partial(
                train, finer, run.best.network, device=device, threads=threads, progress=progress, mpi=mpi, **same
            )
        driver = Driver(run, record, described, interrupts, target if ranks.rank == 0 else None, overwrite or resume)
        return _complete(driver, show, callback, checkpoint_every, train_finer)
