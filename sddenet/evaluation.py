"""Scoring and simulating policies on fresh paths."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import checks, limits
from .checks import Array
from .divergence import REMEDY, DivergenceError, explain
from .engine import new_engine
from .engine.base import Engine
from .engine.device import Device, choose_device, dtype_name
from .model import Model
from .networks import Network
from .policy import Policy, constant_policy
from .problem import Problem
from .ranks import ALONE, Ranks
from .risk import Risk, as_risk
from .sampling import Sampler, shaped_history, shaped_noise
from .staged import StagedPolicy

TEST_PATHS = 65_536


@dataclass(frozen=True)
class Comparison:
    """Another policy on the same paths. A positive `difference` or `gap` means that ours is worse."""

    mean: float
    stderr: float
    difference: float
    difference_stderr: float

    @property
    def gap(self) -> float | None:
        return self.difference / abs(self.mean) if self.mean else None

    @property
    def gap_stderr(self) -> float | None:
        return self.difference_stderr / abs(self.mean) if self.mean else None


@dataclass(frozen=True)
class Estimate:
    """The objective, or its `risk` criterion, in the problem's own sign and without the penalty."""

    mean: float
    stderr: float
    paths: int
    penalty: float
    violations: float  # the share of paths that break the constraint
    risk: str = "mean"
    reference: Comparison | None = None

    @property
    def gap(self) -> float | None:
        """The paired shortfall against the reference policy, relative to its objective."""
        return self.reference.gap if self.reference else None

    @property
    def gap_stderr(self) -> float | None:
        return self.reference.gap_stderr if self.reference else None

    def rows(self) -> list[tuple[str, str]]:
        label = "objective" if self.risk == "mean" else f"objective ({self.risk})"
        rows = [(label, f"{plus_minus(self.mean, self.stderr)} on {self.paths:,} paths")]
        if other := self.reference:
            rows.append(("reference policy", plus_minus(other.mean, other.stderr)))
            gap = plus_minus(other.difference, other.difference_stderr)
            if other.gap is not None and other.gap_stderr is not None:
                gap = f"{plus_minus(100 * other.gap, 100 * other.gap_stderr)} %"
            rows.append(("paired gap", f"{gap} (positive is worse)"))
        violations = f"{100 * self.violations:.3g} % of paths, mean penalty {self.penalty:.3g}"
        return [*rows, ("constraint violations", violations if self.violations else "none")]

    def summary(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        other = self.reference
        return {
            "objective": self.mean, "stderr": self.stderr, "paths": self.paths, "risk": self.risk,
            "reference": other and other.mean, "reference_stderr": other and other.stderr,
            "gap": self.gap, "gap_stderr": self.gap_stderr, "penalty": self.penalty, "violations": self.violations,
        }  # fmt: skip

    def __str__(self) -> str:
        return table(self.rows())


@dataclass(frozen=True)
class Simulation:
    t: Array  # (steps + 1,)
    x: Array  # (paths, steps + 1, state_dim)
    u: Array  # (paths, steps, control_dim)
    objective: Array  # (paths,), without the penalty
    penalty: Array
    history: Array  # (paths, history steps + 1, state_dim)
    noise: Array  # (paths, steps, noise_dim)


def plus_minus(value: float, error: float) -> str:
    """With as many digits as the error warrants."""
    digits = 1 - math.floor(math.log10(error)) if error > 1e-9 * abs(value) else 99
    digits = max(digits, 0) if digits > -9 else 99
    return f"{value:.{digits}f} ± {error:.{digits}f}" if digits <= 9 else f"{value:.8g} ± {error:.2g}"


def table(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def mean_and_error(values: Array, paired: bool = False) -> tuple[float, float]:
    """The two paths of an antithetic pair count as one draw."""
    draws = values.reshape(-1, 2).mean(axis=1) if paired else values
    return float(draws.mean()), float(draws.std(ddof=1) / math.sqrt(len(draws)))


def as_policy(model: Model, policy: Any) -> Any:
    """A Policy or a rule, from those, a result, a constant control, or None for no control."""
    policy = getattr(policy, "policy", policy)
    if isinstance(policy, Network) or (isinstance(policy, type) and issubclass(policy, Network)):
        raise TypeError(f"{policy!r} is not trained. Pass sd.train(problem, network).policy.")
    if isinstance(policy, StagedPolicy):
        return policy.rule(model)
    if isinstance(policy, Policy) or callable(policy):
        return policy
    name = "A policy that is neither trained nor a function (t, x, u)"
    control = checks.real_array(name, 0.0 if policy is None else policy)
    if control.shape not in ((), (model.m,)):
        raise ValueError(f"A constant control has shape {control.shape}, and must have ({model.m},).")
    return constant_policy(model, control)


def costs(model: Model, objective: Array, risk: Risk | None) -> Array:
    """One number per path, whose mean is the criterion, with lower being better."""
    return risk.shares(model.sign * objective) if risk else model.sign * objective


class Trial:
    """Scores policies on one set of paths, which the ranks share out."""

    def __init__(
        self, model: Model, sampler: Sampler, paths: int, device: Device, risk: Risk | None = None,
        ranks: Ranks = ALONE, poll: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        limits.require_memory(160 * paths, f"Scoring {paths:,} paths", "Use fewer.")
        self.model, self.sampler, self.paths, self.device = model, sampler, paths, device
        self.risk, self.ranks, self.poll = risk, ranks, poll

    def run(self, engine: Engine) -> Array:
        """Each path's objective, penalty and violation flag, finite or not."""
        engine.poll = self.poll
        return np.hstack(self.ranks.collect(engine.scores(self.sampler, self.ranks.share(self.paths))))

    def scores(self, policy: Any, name: str = "the policy") -> Array:
        engine = new_engine(self.model, policy, self.device, self.sampler.dtype, self.paths)
        scores = self.run(engine)
        bad = np.flatnonzero(~np.isfinite(scores.sum(axis=0)))
        if len(bad):
            cause = explain(engine, self.sampler, range(bad[0] // 2 * 2, bad[0] + 1))
            count = f"{len(bad):,} of {self.paths:,} paths"
            raise DivergenceError(f"Under {name}, {count} are not finite. On path {bad[0]}, {cause}. {REMEDY}")
        return scores

    def losses(self, scores: Array) -> Array:
        """What training minimises, path by path."""
        return np.asarray(costs(self.model, scores[0], self.risk) + scores[1])

    def capped_losses(self, scores: Array) -> Array:
        """The very largest penalties are capped, or one path in thousands would decide every comparison."""
        with np.errstate(all="ignore"):
            return self.losses(np.stack([scores[0], np.minimum(scores[1], np.quantile(scores[1], 0.998))]))

    def compare(self, scores: Array, other: Array) -> Comparison:
        ours, theirs = (costs(self.model, s[0], self.risk) for s in (scores, other))
        paired = self.sampler.paired
        return Comparison(*mean_and_error(self.model.sign * theirs, paired), *mean_and_error(ours - theirs, paired))

    def estimate(self, scores: Array, reference: Array | None = None) -> Estimate:
        objective = mean_and_error(self.model.sign * costs(self.model, scores[0], self.risk), self.sampler.paired)
        comparison = None if reference is None else self.compare(scores, reference)
        penalty, violations = float(scores[1].mean()), float(scores[2].mean())
        return Estimate(*objective, self.paths, penalty, violations, str(self.risk or "mean"), comparison)

    def solution_scores(self) -> Array | None:
        """The problem's own known policy, if it has one that stays finite here."""
        solution = self.model.problem.solution
        try:
            return None if solution is None else self.scores(solution, "the problem's `solution`")
        except DivergenceError as error:
            warnings.warn(f"No gap is reported. {error}", RuntimeWarning, stacklevel=3)
            return None


def _sampler(
    model: Model, paths: int | None, default: int, seed: int, dtype: str, history: Any, noise: Any, paired: bool = False
) -> tuple[Sampler, int]:
    """Given arrays set the number of paths unless `paths` does."""
    points = model.history_steps + 1
    if noise is not None:
        noise = checks.real_array("noise", noise)
        paths = len(np.atleast_1d(noise)) if paths is None else paths
    if history is not None:
        history = checks.real_array("history", history)
        one_each = history.ndim == 3
        if history.ndim == 2:  # (paths, times) of one component, or (paths, state_dim)
            rows, columns = history.shape
            one_each = (model.n == 1 and columns == points > 1) or (columns == model.n and rows not in (1, points))
        paths = len(history) if paths is None and one_each else paths
    paths = checks.whole("paths", default if paths is None else paths, 1, limits.PATHS)
    history = None if history is None else shaped_history("history", history, paths, points, model.n)
    noise = None if noise is None else shaped_noise("noise", noise, paths, model)
    paired = paired and (history is None or len(history) == 1)
    seed = checks.whole("seed", seed, 0)
    return Sampler(model, seed, "test", dtype_name(dtype), paired=paired, history=history, noise=noise), paths


def evaluate(
    problem: Problem, policy: Any, *, paths: int | None = None, seed: int = 0, reference: Any = "solution",
    risk: Risk | str | None = None, antithetic: bool = False, history: Any = None, noise: Any = None,
    device: str = "auto", dtype: str = "float64", threads: int | None = None, mpi: bool = False,
) -> Estimate:  # fmt: skip
    """The objective on fresh paths, 65,536 by default, with its standard error.

    `reference` is a second policy to compare with on the same paths: by default the problem's
    `solution`, and None for no comparison. A path that is not finite raises DivergenceError.
    """
    ranks = Ranks(mpi)
    with ranks.together():
        model = Model(problem)
        sampler, paths = _sampler(model, paths, TEST_PATHS, seed, dtype, history, noise, antithetic)
        if paths < 2 + 2 * sampler.paired or paths % (1 + sampler.paired):
            raise ValueError(f"A standard error needs at least 2 paths, or 2 whole antithetic pairs, not {paths}.")
        trial = Trial(model, sampler, paths, choose_device(device, threads, ranks), as_risk(risk), ranks)
        scores = trial.scores(as_policy(model, policy))
        if isinstance(reference, str) and reference == "solution":
            return trial.estimate(scores, trial.solution_scores())
        other = None if reference is None else trial.scores(as_policy(model, reference), "the reference")
        return trial.estimate(scores, other)


def trajectories(model: Model, policy: Any, sampler: Sampler, paths: int, device: Device) -> Simulation:
    engine = new_engine(model, policy, device, sampler.dtype, paths)
    values = (model.steps + 1) * (model.n + model.m + model.noises) + (model.history_steps + 1) * model.n
    size = values * paths * engine.dtype.itemsize
    limits.require_memory(size, f"Simulating {paths:,} paths", "Use fewer, or sd.evaluate.")
    run = engine.record(sampler, range(paths), inputs=False)
    return Simulation(model.times, run.x, run.u, run.objective, run.penalty, run.history, run.noise)


def simulate(
    problem: Problem, policy: Any = None, *, paths: int | None = None, seed: int = 0, history: Any = None,
    noise: Any = None, device: str = "auto", dtype: str = "float64", threads: int | None = None,
) -> Simulation:  # fmt: skip
    """Whole paths, 1,024 by default: the first of those that `evaluate` scores with the same seed.

    Without a policy the control is zero. Given `history` and `noise` arrays are used as they are.
    """
    model = Model(problem)
    sampler, paths = _sampler(model, paths, 1024, seed, dtype, history, noise)
    result = trajectories(model, as_policy(model, policy), sampler, paths, choose_device(device, threads))
    if bad := np.count_nonzero(~np.isfinite(result.objective)):
        message = f"{bad:,} of {paths:,} paths are not finite. sd.evaluate says where they fail."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result
