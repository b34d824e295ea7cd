"""What is measured once training ends: the test on fresh paths in float64, and sample paths.

It runs on the CPU, in less time than a GPU's kernels for it would take to compile.
"""

from __future__ import annotations

import contextlib

import numpy as np

from sddenet.engine.base import Scores
from sddenet.evaluation.scorer import Scorer, as_policy
from sddenet.evaluation.scoring import trajectories
from sddenet.model.sampling import Sampler
from sddenet.model.step import Rule
from sddenet.policies.policy import Policy, constant_policy
from sddenet.results.result import Result
from sddenet.support.checks import Array
from sddenet.support.errors import DivergenceError

from .descent import Descent

SAMPLE_PATHS, SAMPLE_VALUES, SAMPLE_OBJECTIVES = 256, 2**17, 4096


def _samples(scorer: Scorer, policies: dict[str, Policy | Rule], objective: Array) -> dict[str, Array]:
    model = scorer.model
    count = min(scorer.paths, SAMPLE_PATHS, max(SAMPLE_VALUES // (model.steps * (model.n + model.m)), 4))
    samples = {"t": model.times, "objective": objective[:SAMPLE_OBJECTIVES].copy()}
    for prefix, policy in policies.items():
        sample = trajectories(model, policy, scorer.sampler, count, scorer.device)
        with np.errstate(over="ignore"):
            samples |= {f"{prefix}x": sample.x.astype(np.float32), f"{prefix}u": sample.u.astype(np.float32)}
    return samples


def _curve_reference(descent: Descent) -> float | None:
    """The known solution on the validation paths, with its penalty, as a level for the training curve."""
    model, curve = descent.model, descent.validation.curve
    sampler = Sampler(model, descent.settings.seed, "validation", "float64", paired=curve.sampler.paired)
    scorer = Scorer(model, sampler, curve.paths, curve.device.host, curve.risk, poll=curve.poll)
    with contextlib.suppress(DivergenceError):
        return model.sign * float(scorer.losses(scorer.scores(model.problem.solution)).mean())
    return None


def add_evidence(result: Result, descent: Descent) -> tuple[Scorer, Scores]:
    """Returns the test's scorer, and the policy's scores on it."""
    model, settings, context = descent.model, descent.settings, descent.context
    sampler, policy = Sampler(model, settings.seed, "test", "float64"), as_policy(model, result.policy)
    scorer = Scorer(
        model, sampler, settings.test_paths, context.device.host, settings.risk, context.ranks, context.poll
    )
    scores = scorer.scores(policy, "the trained policy")
    context.pause()
    reference = scorer.solution_scores()
    result.test = scorer.estimate(scores, reference)
    context.pause()
    with contextlib.suppress(DivergenceError):  # the trained policy may be the only one that stays finite
        result.constant = scorer.compare(scores, scorer.scores(constant_policy(model, descent.state.constant)))
    shown = {"": policy}
    if reference is not None:
        shown["reference_"], result.curve_reference = model.problem.solution, _curve_reference(descent)
    result.samples = _samples(scorer, shown, scores.objective)
    return scorer, scores
