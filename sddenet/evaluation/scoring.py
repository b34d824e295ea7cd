"""Scoring and simulating policies on fresh paths."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.device import Device, choose_device, dtype_name
from sddenet.model.drawing import shaped_history
from sddenet.model.events import STOPPED
from sddenet.model.problem import Problem
from sddenet.model.risk import Risk, as_risk
from sddenet.model.sampling import Sampler, shaped_noise
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.mpi import Ranks
from sddenet.tracing.terms import Term

from . import long_runs
from .divergence import explain
from .estimates import Estimate
from .scorer import Scorer, as_policy
from .settling import Probe, for_length

TEST_PATHS = 65_536
LONG_STEPS, FEWEST_LONG_PATHS = 2**24, 64  # by default, a stationary problem gets as many paths as make these steps
POPULATIONS, FEWEST_POPULATIONS, MEMBERS = (
    1024,
    16,
    2**21,
)  # the first, unless they would have more than the last in all


@dataclass(frozen=True)
class Simulation:
    t: Array  # (steps + 1,)
    x: Array  # (paths, steps + 1, state_dim)
    u: Array  # (paths, steps, control_dim)
    objective: Array  # (paths,), without the penalty
    penalty: Array
    history: Array  # (paths, history steps + 1, state_dim)
    noise: Array  # (paths, steps, noise_dim)
    stopped: Array  # (paths,): the time at which each ended, which is the horizon unless `stop` held before
    observations: Array | None = None  # (paths, policy.warm + steps, size): the readings, if they have sensor noise
    parameters: dict[str, Array] = field(default_factory=dict)  # each sd.Random one, as (paths, ...)


def _terms_read(model: Model, policy: Network | Policy | Rule) -> list[Term]:
    """A network's window counts as a lag. A trained one reads no further back than it did in training."""
    if isinstance(policy, Network):
        terms, windows = [], dict.fromkeys("xu", policy.resolved(model, own_terms=True, random_history=False)[1])
    elif isinstance(policy, Policy):
        terms, past = policy.terms or [], policy.past_controls
        varied = len(past) - int(np.flatnonzero(np.diff(past, axis=0).any(axis=1)).min(initial=len(past)))
        windows = {"x": min(policy.warm, policy.history_steps), "u": min(policy.warm, varied)}
    else:
        return model.rule(policy).terms
    return terms + [Term(signal, "lag", windows[signal]) for signal in {term.signal for term in model.read}]


def cover(model: Model, *policies: Network | Policy | Rule | None, history: Any = None) -> None:
    """Lengthen the model's past to what these policies read. A given `history` keeps its own length."""
    terms = [term for policy in policies if policy is not None for term in _terms_read(model, policy)]
    steps = None
    if history is not None:
        shape, steps = checks.real_array("history", history).shape, model.reach
        if len(shape) == 3 or (len(shape) == 2 and model.n == 1 < shape[1]):
            given = shape[1] - 1
        else:  # one path, which can be told from starting points only by its length
            given = model.history_steps if shape[:1] == (model.history_steps + 1,) else steps
        if any(term.signal == "x" and not 0 <= term.steps <= steps for term in terms + model.read):
            steps = max(steps, given)
    model.reach_back([term for term in terms if term not in model.read], steps)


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
            starts = columns == model.n and (rows not in (1, points) or np.any(history != history[0]))
            one_each = (model.n == 1 and columns == points > 1) or bool(starts)
        paths = len(history) if paths is None and one_each else paths
    paths = checks.whole("paths", default if paths is None else paths, 1, limits.PATHS)
    if paths % model.population:
        raise ValueError(
            f"Paths come in whole populations of {model.population:,}, and {paths:,} is no multiple of that. "
            f"Use {-(-paths // model.population) * model.population:,}, or change `population`."
        )
    history = None if history is None else shaped_history("history", history, paths, points, model.n)
    noise = None if noise is None else shaped_noise("noise", noise, paths, model)
    paired = paired and (history is None or len(history) == 1)
    seed = checks.whole("seed", seed, 0)
    return Sampler(model, seed, "test", dtype_name(dtype), paired=paired, history=history, noise=noise), paths


def default_paths(model: Model, most: int = TEST_PATHS) -> int:
    """Long paths average over time, so fewer of them are needed. A population counts for little more than a path."""
    paths = min(max(LONG_STEPS // model.steps // 2 * 2, FEWEST_LONG_PATHS), most) if model.stationary else most
    if (size := model.population) == 1:
        return paths
    if most < TEST_PATHS:
        return -(-paths // size) * size
    wanted = min(POPULATIONS, MEMBERS * paths // most // size)
    return max(wanted, paths // size, FEWEST_POPULATIONS) // 2 * 2 * size


def _long_run(
    model: Model, policies: list[Policy | Rule], steps: int | None, probe: Probe, ranks: Ranks, history: Any, noise: Any
) -> tuple[Model, range | None]:
    """A stationary model on the length to score, and with a given length, the steps that count in its average."""
    if steps is not None and model.members.discount:
        return model.over(steps), None
    if history is not None:  # the given paths may start further off than the problem's own
        whole = model if steps is None else model.over(steps)
        probe = probe._replace(history=_sampler(whole, None, 1, 0, "float64", history, noise)[0].draws(0, 1).history)
    settled = ranks.on_first(lambda: probe.settled_steps(model, policies))
    if steps is None:
        return model.over(max(settled, model.steps)), None
    counted = long_runs.counted_steps(settled, steps)
    return model.over(steps, counted), counted


class Test(NamedTuple):
    """Policies, made ready for a scorer's paths."""

    scorer: Scorer
    policy: Policy | Rule
    reference: Policy | Rule | None
    counted: range | None  # of a stationary problem's steps, if their number was given


def prepared(
    model: Model, policy: Policy | Rule, reference: Policy | Rule | None, ranks: Ranks, *, paths: int | None, seed: int,
    steps: int | None, risk: Risk | str | None, antithetic: bool, history: Any, noise: Any, device: str, dtype: str,
    threads: int | None,
) -> Test:  # fmt: skip
    """For the keywords of `evaluate`."""
    cover(model, policy, reference, history=history)
    chosen, risk, counted = choose_device(device, threads, ranks), as_risk(risk), None
    long_runs.check_risk(model, risk)
    steps = long_runs.asked_steps(model, steps, noise)
    if model.stationary:
        compared = [policy] if reference is None else [policy, reference]
        probe = Probe(checks.whole("seed", seed, 0), chosen)
        model, counted = _long_run(model, compared, steps, probe, ranks, history, noise)
    policy, reference = for_length(model, policy), reference and for_length(model, reference)
    sampler, paths = _sampler(model, paths, default_paths(model), seed, dtype, history, noise, antithetic)
    if (paths < 2 * sampler.bundle or paths % sampler.bundle) and not (paths == 1 and counted is not None):
        what = "paths" if model.population == 1 else f"populations of {model.population:,} paths"
        raise ValueError(f"A standard error needs at least 2 {what}, or 2 whole antithetic pairs, not {paths}.")
    return Test(Scorer(model, sampler, paths, chosen, risk, ranks), policy, reference, counted)


def evaluate(
    problem: Problem, policy: Any, *, paths: int | None = None, seed: int = 0, reference: Any = "solution",
    steps: int | None = None,
    risk: Risk | str | None = None, antithetic: bool = False, history: Any = None, noise: Any = None,
    device: str = "auto", dtype: str = "float64", threads: int | None = None, mpi: bool = False,
) -> Estimate:  # fmt: skip
    """The objective on fresh paths, 65,536 by default, with its standard error.

    `reference` is a second policy to compare with on the same paths: by default the problem's
    `solution`, and None for no comparison. A path that is not finite raises DivergenceError.

    A stationary problem runs until it has settled, or for `steps`, or for as long as the given `noise` lasts.
    """
    ranks = Ranks(mpi)
    with ranks.together():
        model = Model(problem)
        policy, own = as_policy(model, policy), isinstance(reference, str) and reference == "solution"
        reference = model.solution if own else None if reference is None else as_policy(model, reference)
        scorer, policy, reference, counted = prepared(
            model, policy, reference, ranks, paths=paths, seed=seed, steps=steps, risk=risk, antithetic=antithetic,
            history=history, noise=noise, device=device, dtype=dtype, threads=threads,
        )  # fmt: skip
        if scorer.paths == 1 and counted is not None:
            return long_runs.estimate_from_one_path(scorer, counted, policy, reference)
        scores = scorer.scores(policy)
        if own:
            return scorer.estimate(scores, scorer.solution_scores())
        other = None if reference is None else scorer.scores(reference, "the reference")
        return scorer.estimate(scores, other)


def trajectories(model: Model, policy: Policy | Rule, sampler: Sampler, paths: int, device: Device) -> Simulation:
    engine = new_engine(model, policy, device, sampler.dtype, paths)
    values = (model.steps + 1) * (model.n + model.m + model.noises) + (model.history_steps + 1) * model.n
    size = values * paths * engine.dtype.itemsize
    limits.require_memory(size, f"Simulating {paths:,} paths", "Use fewer, or sd.evaluate.")
    sensed = isinstance(policy, Policy) and model.members.sensor_noise is not None
    run = engine.record(sampler, range(paths), inputs=sensed)
    if model.bounds is not None and np.isnan(run.u).any():
        explain(engine, sampler, range(paths))  # which refuses bounds that cross
    steps_taken = np.full(paths, model.steps)
    if model.stated.stop:
        ended = run.extra[:, :, STOPPED] != 0  # from the step after the stop on
        run.u[ended[:, :-1]], steps_taken = 0.0, model.steps - ended.sum(axis=1)
    inputs = engine.plan.policy.inputs
    observations = np.hstack([run.earlier, run.inputs]) / inputs.inverse_scale + inputs.centre if sensed else None
    observations = None if observations is None else observations[..., : engine.plan.policy.reading_size]
    return Simulation(
        model.times, run.x, run.u, run.objective, run.penalty, run.history, run.noise, model.times[steps_taken],
        observations, model.family.by_name(run.parameters),
    )  # fmt: skip


def simulate(
    problem: Problem, policy: Any = None, *, paths: int | None = None, seed: int = 0, history: Any = None,
    noise: Any = None, steps: int | None = None, device: str = "auto", dtype: str = "float64",
    threads: int | None = None,
) -> Simulation:  # fmt: skip
    """Whole paths, 1,024 by default: the first of those that `evaluate` scores with the same seed.

    Without a policy the control is zero. Given `history` and `noise` arrays are used as they are.
    A stationary problem runs for `steps`, or for as long as the `noise` lasts, and its objective counts every step.
    """
    model = Model(problem)
    policy = as_policy(model, policy)
    cover(model, policy, history=history)
    steps = long_runs.asked_steps(model, steps, noise) or model.steps
    if model.stationary:
        model = model.over(steps, range(steps))
    sampler, paths = _sampler(model, paths, default_paths(model, 1024), seed, dtype, history, noise)
    result = trajectories(model, for_length(model, policy), sampler, paths, choose_device(device, threads))
    if bad := np.count_nonzero(~np.isfinite(result.objective)):
        message = f"{bad:,} of {paths:,} paths are not finite. sd.evaluate says where they fail."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result
