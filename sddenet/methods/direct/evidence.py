"""What is measured once training ends: the test on fresh paths, and sample paths."""

from __future__ import annotations

import contextlib

import numpy as np

from sddenet.engine.base import Scores
from sddenet.evaluation.economy import FLOAT32_SHARE, Control, control_for, in_float32, is_costly, resized
from sddenet.evaluation.scorer import Scorer, as_policy
from sddenet.evaluation.scoring import default_paths, trajectories
from sddenet.evaluation.settling import for_length
from sddenet.model.sampling import Sampler
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, constant_policy
from sddenet.results.result import PERCENTS, Result
from sddenet.support.checks import Array
from sddenet.support.errors import DivergenceError

from .descent import Descent

SAMPLE_PATHS, SAMPLE_VALUES, SAMPLE_OBJECTIVES = 256, 2**17, 4096
FEWEST_TEST_PATHS = 4096
SHOWN_POPULATIONS, SHOWN_VALUES = 8, 2**22  # the first, unless their paths would hold more than the second


def _samples(scorer: Scorer, policies: dict[str, Policy | Rule], objective: Array) -> dict[str, Array]:
    model = scorer.model
    values = model.steps * (model.n + model.m) + model.history_steps * model.n
    count = min(scorer.paths, SAMPLE_PATHS, max(SAMPLE_VALUES // values, 4))
    samples = {"t": model.times, "objective": objective[:SAMPLE_OBJECTIVES].copy()}
    for prefix, policy in policies.items():
        sample = trajectories(model, policy, scorer.sampler, count, scorer.device)
        with np.errstate(over="ignore"):
            samples |= {f"{prefix}x": sample.x.astype(np.float32), f"{prefix}u": sample.u.astype(np.float32)}
            if not prefix:
                samples["history"] = sample.history.astype(np.float32)
        if model.stated.stop:
            samples[f"{prefix}stopped"] = sample.stopped
    return samples | (_population_samples(scorer, policies[""]) if model.population > 1 else {})


def _population_samples(scorer: Scorer, policy: Policy | Rule) -> dict[str, Array]:
    """The first populations' means, and the first's percentiles."""
    model, samples = scorer.model, {}
    count = int(np.clip(SHOWN_VALUES // (model.population * model.steps * (model.n + model.m)), 1, SHOWN_POPULATIONS))
    paths = trajectories(model, policy, scorer.sampler, min(count * model.population, scorer.paths), scorer.device)
    for name, values in ("x", paths.x), ("u", paths.u):
        whole = values.reshape(-1, model.population, *values.shape[1:])
        samples[f"mean_{name}"] = whole.mean(axis=1)
        samples[f"percentiles_{name}"] = np.percentile(whole[0], PERCENTS, axis=0)
    return samples


def _curve_reference(descent: Descent, solution: Rule) -> float | None:
    """The known solution on the validation paths, with its penalty, as a level for the training curve."""
    model, curve = descent.model, descent.validation.curve
    own = descent.settings.preset is None
    sampler = Sampler(model, descent.settings.seed, "validation", "float64", paired=own, even=own)
    scorer = Scorer(model, sampler, curve.paths, curve.device.for_scoring, curve.risk, poll=curve.poll)
    with contextlib.suppress(DivergenceError):
        return model.sign * float(scorer.losses(scorer.scores(solution)).mean())
    return None


def _cheapened(
    scorer: Scorer, policies: list[Policy | Rule], constant: Policy, descent: Descent
) -> tuple[Scorer, Control | None]:
    """A test whose size was not asked for runs the policy on at most twice the paths that it was trained on."""
    if descent.settings.test_paths or not is_costly(policies[0], scorer.paths, FLOAT32_SHARE):
        return scorer, None
    if descent.dtype == "float32":
        scorer = in_float32(scorer, policies)
    if not is_costly(policies[0], scorer.paths):
        return scorer, None
    fewest = max(2 * descent.state.iteration * descent.settings.batch_size, FEWEST_TEST_PATHS)
    control = control_for(scorer, policies[0], constant, fewest)
    return resized(scorer, control.paths) if control else scorer, control


def add_evidence(result: Result, descent: Descent, model: Model) -> tuple[Scorer, Scores]:
    """Returns the test's scorer, and the policy's scores on it. `model` is the one to test on."""
    settings, context, policy = descent.settings, descent.context, for_length(model, as_policy(model, result.policy))
    sampler = Sampler(model, settings.seed, "test", "float64", paired=model.population > 1)
    paths, solution = settings.test_paths or default_paths(model), model.solution
    exact = Scorer(model, sampler, paths, context.device.for_scoring, settings.risk, context.ranks, context.poll)
    constant = constant_policy(model, descent.state.constant)
    policies = [policy, constant, *([] if solution is None else [solution])]
    scorer, control = _cheapened(exact, policies, constant, descent)
    context.pause()
    found = scorer.run_all(policies)
    if scorer is not exact and not all(scores.finite.all() for scores in found):
        scorer, control, found = exact, None, exact.run_all(policies)
    context.pause()
    scores, held, reference = found[0], found[1], None if solution is None else found[2]
    if not scores.finite.all():
        scorer.scores(policy, "the trained policy")  # which says why
    if reference is not None and not reference.finite.all():
        reference = scorer.solution_scores()  # likewise
    result.test = scorer.estimate(scores, reference)
    if held.finite.all():  # the trained policy may be the only one that stays finite
        result.constant = scorer.compare(scores, held)
    if control:
        result.test = control.sharpened(scorer, result.test, scores, reference)
        result.constant = control.compared(scorer, scorer.compare(scores, held), held)
    shown = {"": policy}
    if solution is not None and reference is not None:
        shown["reference_"], result.curve_reference = solution, _curve_reference(descent, solution)
    result.samples = _samples(exact, shown, scores.objective)
    return scorer, scores
