"""What is measured once training ends: the test on fresh paths in float64, and sample paths.

It runs on the CPU, in less time than a GPU's kernels for it would take to compile.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .checks import Array
from .divergence import DivergenceError
from .evaluation import Trial, as_policy, trajectories
from .policy import constant_policy
from .problem import Problem
from .result import Result
from .run import Run
from .sampling import Sampler
from .staged import StagedPolicy

SAMPLE_PATHS, SAMPLE_VALUES, SAMPLE_OBJECTIVES = 256, 2**17, 4096
VALUED_PATHS = 16
DEAD_OUTPUT = "A ReLU output ended dead: its control is always at the bound. Use output='smooth'."


def _samples(trial: Trial, policies: dict[str, object], objective: Array) -> dict[str, Array]:
    model = trial.model
    count = min(trial.paths, SAMPLE_PATHS, max(SAMPLE_VALUES // (model.steps * (model.n + model.m)), 4))
    samples = {"t": model.times, "objective": objective[:SAMPLE_OBJECTIVES].copy()}
    for prefix, policy in policies.items():
        sample = trajectories(model, policy, trial.sampler, count, trial.device)
        with np.errstate(over="ignore"):
            samples |= {f"{prefix}x": sample.x.astype(np.float32), f"{prefix}u": sample.u.astype(np.float32)}
    return samples


def _sample_values(trial: Trial, policy: StagedPolicy, count: int) -> Array:
    """The critics along the first sample paths."""
    model = trial.model
    sample = trajectories(model, policy.rule(model), trial.sampler, min(count, VALUED_PATHS), trial.device)
    pasts = (np.concatenate([sample.history[:, :-1], sample.x[:, : k + 1]], axis=1) for k in range(model.steps))
    return np.column_stack([policy.value(model.times[k], x, sample.u[:, :k]) for k, x in enumerate(pasts)])


def _curve_reference(run: Run) -> float | None:
    """The known solution on the validation paths, as a level for the training curve."""
    sampler = Sampler(run.model, run.settings.seed, "validation", "float64", paired=run.watch.sampler.paired)
    watch = Trial(run.model, sampler, run.watch.paths, run.device.host, run.settings.risk, poll=run.poll)
    with contextlib.suppress(DivergenceError):
        return watch.estimate(watch.scores(run.model.problem.solution)).mean
    return None


def add_evidence(result: Result, run: Run, pause: Callable[[], object], guide: Any = None) -> None:
    """All ranks call `pause` together, between the long parts."""
    model, settings, policy = run.model, run.settings, as_policy(run.model, result.policy)
    sampler = Sampler(model, settings.seed, "test", "float64")
    trial = Trial(model, sampler, settings.test_paths, run.device.host, settings.risk, run.ranks, run.poll)
    scores = trial.scores(policy, "the trained policy")
    pause()
    reference = trial.solution_scores()
    result.test = trial.estimate(scores, reference)
    pause()
    with contextlib.suppress(DivergenceError):  # the trained policy may be the only one that stays finite
        result.constant = trial.compare(scores, trial.scores(constant_policy(model, run.constant)))
    if guide is not None:
        result.guide = trial.compare(scores, trial.scores(as_policy(model, guide), "the guide"))
    shown: dict[str, object] = {"": policy}
    if reference is not None:
        shown["reference_"], result.curve_reference = model.problem.solution, _curve_reference(run)
    result.samples = _samples(trial, shown, scores[0])
    if isinstance(result.policy, StagedPolicy):
        result.samples["value"] = _sample_values(trial, result.policy, len(result.samples["x"]))
    if run.dead_outputs(result.policy).any():
        result.notes.append(DEAD_OUTPUT)
        if run.ranks.rank == 0:
            warnings.warn(DEAD_OUTPUT, RuntimeWarning, stacklevel=4)


def with_half_step(problem: Problem) -> Problem:
    """The problem with twice the steps, through its constructor if possible, so that what it derives follows."""
    kind, steps = type(problem), 2 * problem.steps
    names = inspect.signature(kind).parameters
    cached = {name for name in vars(problem) if isinstance(getattr(kind, name, None), functools.cached_property)}
    if "steps" in names and all(hasattr(problem, name) for name in names):
        finer = kind(**{name: getattr(problem, name) for name in names} | {"steps": steps})
        for name in vars(problem).keys() - vars(finer).keys() - cached:  # set after it was made
            vars(finer)[name] = vars(problem)[name]
        return finer
    if isinstance(getattr(kind, "steps", None), property):
        raise ValueError(f"{kind.__name__} derives `steps`, so it cannot be doubled. Train a finer problem yourself.")
    finer = copy.copy(problem)
    vars(finer)["steps"] = steps
    for name in cached:
        del vars(finer)[name]
    return finer
