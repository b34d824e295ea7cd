"""`train`: settings, checkpoints and interrupts around a `Run`, and the evidence at its end."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import signal
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from . import checks, limits, presets, provenance
from .divergence import DivergenceError
from .engine.device import choose_device, dtype_name
from .evaluation import TEST_PATHS, Trial, trajectories
from .files import claimed, destination
from .interrupts import Interrupts, Stop
from .model import Model
from .networks import MLP, NETWORKS, Network, network_from
from .policy import Policy, constant_policy
from .problem import Problem
from .progress import Progress, announcing, on_display, progress_bar
from .ranks import Ranks
from .result import Result
from .risk import CVaR, Risk, as_risk
from .run import Run, Settings
from .sampling import Sampler
from .schedule import PEAK_RATE, Schedule

BATCH = 128
SAMPLE_PATHS, SAMPLE_VALUES, SAMPLE_OBJECTIVES = 256, 2**17, 4096


def _network(problem: Problem, policy: Any, preset: str | None) -> Network | Policy:
    policy = "lstm" if policy is None else getattr(policy, "policy", policy)
    if isinstance(policy, str):
        policy = NETWORKS[checks.choice("policy", policy, NETWORKS)]()
    if not isinstance(policy, Network | Policy):
        raise TypeError(f"train needs a network, such as sd.LSTM(), or a trained policy to go on from, not {policy!r}.")
    return presets.paper_network(problem, policy) if preset and isinstance(policy, Network) else policy


def _resolve(problem: Problem, policy: Any, asked: dict[str, Any]) -> tuple[Network | Policy, Settings, dict[str, Any]]:
    """The starting point and the settings, checked and with their defaults, and the same for the record."""
    preset, rate, iterations, batch = (asked[name] for name in ("preset", "learning_rate", "iterations", "batch_size"))
    preset = preset and checks.choice("preset", preset, presets.PRESETS)
    start, risk = _network(problem, policy, preset), as_risk(asked["risk"])
    network = start if isinstance(start, Network) else start.network
    rate = rate if rate is None else checks.number("learning_rate", rate, 0, strict=True)
    iterations = iterations if iterations is None else checks.whole("iterations", iterations, 1, limits.ITERATIONS)
    schedule = Schedule(iterations, rate or PEAK_RATE)
    if preset:
        paper = presets.paper(problem)
        iterations = iterations or (paper.mlp_iterations if isinstance(network, MLP) else paper.cell_iterations)
        schedule = Schedule(iterations, 0.0, ((0, rate),) if rate else paper.rates)
    if batch is None:  # a tail needs enough paths in it
        batch = BATCH * min(max(round(risk.slope / 5), 1), 64) if isinstance(risk, CVaR) else BATCH
    seed, batch = checks.whole("seed", asked["seed"] or 0, 0), checks.whole("batch_size", batch, 1, limits.PATHS)
    settings = Settings(seed, batch, dtype_name(asked["dtype"] or "float32"), risk, schedule, preset)
    record = {
        "seed": seed,
        "batch_size": batch,
        "dtype": settings.dtype,
        "risk": str(risk or "mean"),
        "preset": preset,
        "iterations": iterations,
        "learning_rate": rate,
        "rates": schedule.steps or schedule.peak,
        "network": network.settings(),
        "test_paths": checks.whole(
            "test_paths", TEST_PATHS if asked["test_paths"] is None else asked["test_paths"], 2, limits.PATHS
        ),
    }
    return start, settings, record


class _Session:
    """One call of `train`: the run, the clock and the file that it is kept in."""

    def __init__(
        self, run: Run, record: dict[str, Any], problem: dict[str, Any], out: Path | None, replace: bool, began: float
    ) -> None:
        self.run, self.record, self.problem, self.out, self.replace, self.began = (
            run,
            record,
            problem,
            out,
            replace,
            began,
        )

    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def result(self, finished: bool = False) -> Result:
        run = self.run
        notes = (
            [f"A ReLU output was dead and had its weights' signs flipped ({run.revived} times)."] if run.revived else []
        )
        notes += (
            [f"Training diverged, went back and cut its learning rate ({run.retreats} times)."] if run.retreats else []
        )
        curve = {name: np.array(values, int if name == "iteration" else float) for name, values in run.curve.items()}
        return Result(
            run.policy,
            self.problem,
            self.record,
            provenance.library_versions(),
            curve,
            run.iteration,
            self.seconds(),
            finished,
            run.skipped,
            run.levelled_off,
            notes,
            checkpoint=None if finished else run.checkpoint(),
        )

    def save(self, result: Result) -> Result:
        if self.out:
            try:
                result.save(self.out, overwrite=self.replace)
            except (OSError, ValueError) as error:
                error.result = result  # type: ignore[union-attr]
                raise
            self.replace = True
        return result

    def loop(self, interrupts: Interrupts, listeners: list[Callable[[Progress], Any]], every: float) -> None:
        run, ranks, saved = self.run, self.run.ranks, self.seconds()
        while not run.done:
            stop = False
            if run.advance(self.seconds) and listeners:
                planned = run.schedule.iterations or run.schedule.round_at(run.iteration - run.done).stop
                point = Progress(
                    run.iteration,
                    planned,
                    self.seconds(),
                    run.curve["objective"][-1],
                    run.curve["penalty"][-1],
                    run.policy,
                )
                stop = True in [bool(listener(point)) for listener in listeners]
            stop, interrupts.received = (
                ranks.largest(stop, interrupts.received or 0) if ranks.size > 1 else (stop, interrupts.received)
            )
            interrupts.poll()
            if stop:
                return
            if self.out and self.seconds() - saved >= every:
                try:
                    self.save(self.result())
                except (OSError, ValueError) as error:  # the disk may have room again by the end
                    warnings.warn(f"A checkpoint was not saved. {error}", RuntimeWarning, stacklevel=3)
                saved = self.seconds()

    def add_evidence(self, result: Result) -> None:
        run, model, policy = self.run, self.run.model, result.policy
        paths = 4 if run.device.simulated else self.record["test_paths"]
        sampler = Sampler(model, run.settings.seed, "test", "float64")
        trial = Trial(model, sampler, paths, run.device, run.settings.risk, run.ranks, run.poll)
        scores, reference = trial.scores(policy, "the trained policy"), trial.solution_scores()
        result.test = trial.estimate(scores, reference)
        with contextlib.suppress(DivergenceError):  # the trained policy may be the only one that stays finite
            result.constant = trial.compare(scores, trial.scores(constant_policy(model, run.constant)))
        count = min(paths, max(min(SAMPLE_PATHS, SAMPLE_VALUES // (model.steps * (model.n + model.m))), 4))
        result.samples = {"t": model.times, "objective": scores[0, :SAMPLE_OBJECTIVES].copy()}
        for prefix, shown in [("", policy), *([] if reference is None else [("reference_", model.problem.solution)])]:
            sample = trajectories(model, shown, sampler, count, run.device)
            result.samples |= {f"{prefix}x": sample.x.astype(np.float32), f"{prefix}u": sample.u.astype(np.float32)}
        if reference is not None:
            watch = Trial(
                model,
                Sampler(model, run.settings.seed, "validation", "float64", paired=run.watch.sampler.paired),
                run.watch.paths,
                run.device,
                run.settings.risk,
            )
            with contextlib.suppress(DivergenceError):
                result.curve_reference = watch.estimate(watch.scores(model.problem.solution)).mean
        if run.dead_outputs(policy).any():
            result.notes.append("A ReLU output ended dead: its control is always at the bound. Use output='smooth'.")
            warnings.warn(result.notes[-1], RuntimeWarning, stacklevel=3)
        result.seconds = self.seconds()


def _with_half_step(problem: Problem) -> Problem:
    if dataclasses.is_dataclass(problem) and "steps" in [field.name for field in dataclasses.fields(problem)]:
        return dataclasses.replace(problem, steps=2 * problem.steps)
    finer = copy.copy(problem)
    finer.steps = 2 * problem.steps
    return finer


def _resumed(
    out: Any, problem: Problem, described: dict[str, Any], policy: Any, asked: dict[str, Any]
) -> tuple[Result, Settings]:
    """The saved run and its settings. Those left out are taken from it, and those given must match."""
    from .storage import load

    if out is None:
        raise ValueError("To resume, name the run's file with --out (out= in Python).")
    saved = load(out)
    changes = provenance.problem_differences(saved.problem, described)
    if not changes:
        merged = {name: saved.settings[name] if value is None else value for name, value in asked.items()}
        _, settings, record = _resolve(
            problem, network_from(saved.settings["network"]) if policy is None else policy, merged
        )
        changes = provenance.differences(saved.settings["network"], record.pop("network")) + provenance.differences(
            saved.settings, record
        )
    if changes:
        raise ValueError(
            f"Cannot resume {out}: {'; '.join(changes)}. Restore that, or start a new run in another file."
        )
    return saved, settings


def train(
    problem: Problem,
    policy: Any = None,
    *,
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
    checkpoint_every: float = 30.0,
    mpi: bool = False,
) -> Result:
    """Find a policy, and estimate its objective on fresh paths. docs/reference.md describes each keyword.

    Ctrl-C returns what has been learned so far, with `finished` false. `callback` gets each point
    of the training curve, and stops the run by returning True.
    """
    began, ranks = time.perf_counter(), Ranks(mpi)
    asked = {
        "iterations": iterations,
        "batch_size": batch_size,
        "seed": seed,
        "dtype": dtype,
        "risk": risk,
        "learning_rate": learning_rate,
        "preset": preset,
        "test_paths": test_paths,
    }
    show = ranks.rank == 0 and (on_display() if progress is None else progress)
    with ranks.together(), contextlib.ExitStack() as stack:
        stack.enter_context(announcing() if show else contextlib.nullcontext())
        checks.number("checkpoint_every", checkpoint_every, 0)
        model = Model(problem)
        model.require_control()
        finer = Model(_with_half_step(problem)).problem if half_step else None
        described, saved, target = provenance.describe(model), None, None
        if out is not None and ranks.rank == 0:
            target = stack.enter_context(claimed(destination(out, overwrite or resume)))
        if resume:
            saved, settings = _resumed(out, problem, described, policy, asked)
            record, began = saved.settings, began - saved.seconds
            if saved.checkpoint is None:
                saved.policy.problem = problem
                return saved
        else:
            start, settings, record = _resolve(problem, policy, asked)
        chosen, interrupts = choose_device(device, threads, ranks), Interrupts()
        record |= {"device": chosen.name, "threads": chosen.threads, "ranks": ranks.size}
        stack.enter_context(threadpool_limits(1, "blas"))  # its spinning threads would compete with ours
        run = Run(model, settings, chosen, ranks, interrupts.poll if ranks.size == 1 else lambda: None)
        session = _Session(run, record, described, target, overwrite or resume, began)
        if saved and saved.checkpoint:
            run.restore(saved.checkpoint, saved.curve)
        else:
            run.start(start)
        try:
            with interrupts:
                if target:
                    session.save(session.result())
                with progress_bar(run.iteration) if show else contextlib.nullcontext() as bar:
                    session.loop(interrupts, [f for f in (bar, callback) if f], checkpoint_every)
                result = session.result(finished=run.done)
                session.add_evidence(result)
        except (Stop, KeyboardInterrupt):
            result = session.save(session.result())
            how = (
                f"Continue it with --resume (resume=True in Python) on {out}."
                if out
                else "The result holds the policy so far."
            )
            if ranks.rank == 0:
                warnings.warn(f"Stopped at iteration {run.iteration:,}. {how}", RuntimeWarning, stacklevel=2)
            if interrupts.received == signal.SIGTERM:
                raise SystemExit(128 + signal.SIGTERM) from None
            return result
        except Exception as error:
            kept = session.save(session.result())
            if isinstance(error, DivergenceError):
                error.result = kept
            raise
        session.save(result)
        if finer is not None and result.finished:
            network = result.policy.network
            again = train(
                finer,
                network,
                device=device,
                threads=threads,
                progress=progress,
                mpi=mpi,
                **{name: record[name] for name in asked},
            )
            result.half_step, result.seconds = again.test, session.seconds()
            session.save(result)
        return result
