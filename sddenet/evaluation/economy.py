"""Two ways to make a costly test cheap, at the same error bar: float32, and a cheap policy as a control variate."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sddenet.engine.base import Scores
from sddenet.model.sampling import Sampler
from sddenet.model.step import Rule
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .estimates import Comparison, Estimate
from .intervals import mean_and_error, reported
from .scorer import Scorer

COSTLY = 2e9  # weights × steps × paths: a smaller test takes under a tenth of a second
FLOAT32_SHARE = 0.25  # of that, from which float32 saves more than its probe takes
PROBE_PATHS = 2048
ROUNDING = 0.1  # of the smallest error bar: what float32 may add to a mean
FINEST = 5e-3  # of the objective's error bar: no difference needs a smaller one


def is_costly(policy: Policy | Rule, paths: int, share: float = 1.0) -> bool:
    frames = len(policy.clock) * policy.parameter_count if isinstance(policy, Policy) else 0
    return frames * paths > share * COSTLY and paths > 4 * PROBE_PATHS


def resized(scorer: Scorer, paths: int) -> Scorer:
    """The same first paths."""
    changed = copy.copy(scorer)
    changed.paths = scorer.sampler.whole(paths)
    return changed


def in_float32(scorer: Scorer, policies: Sequence[Policy | Rule]) -> Scorer:
    """The same paths in float32, if on the first of them that changes no figure of a test. Otherwise the scorer."""
    single = copy.copy(scorer)
    single.sampler = Sampler(scorer.model, *scorer.sampler.key, "float32", paired=scorer.sampler.paired)
    exact, rough = (resized(one, PROBE_PATHS).run_all(policies) for one in (scorer, single))
    if not all(scores.finite.all() for scores in (*exact, *rough)):
        return scorer
    if any(((one.shortfall > 0) != (other.shortfall > 0)).any() for one, other in zip(exact, rough, strict=True)):
        return scorer

    def figures(scores: Sequence[Scores]) -> list[Array]:
        own, *others = map(scorer.losses, scores)
        return [own, *(own - other for other in others)]

    least = FINEST * scorer.losses(exact[0]).std()
    for wanted, got in zip(figures(exact), figures(rough), strict=True):
        bias, error = mean_and_error(got - wanted)
        if not abs(bias) + error < ROUNDING * max(wanted.std(), least) / math.sqrt(scorer.paths):
            return scorer
    return single


class Control(NamedTuple):
    """A cheap policy's costs on many paths, the first `paths` of which the costly one runs on too."""

    costs: Array
    paths: int

    def estimate(self, values: Array) -> tuple[float, float]:
        """The mean of values on the first paths, and its error, with what the other paths say about them."""
        slope = _slope(values, self.costs[: self.paths])
        own, own_error = reported(values - slope * self.costs[: self.paths])
        rest, rest_error = reported(slope * self.costs)
        return own + rest, math.hypot(own_error, rest_error)

    def sharpened(self, scorer: Scorer, estimate: Estimate, scores: Scores, reference: Scores | None) -> Estimate:
        mean, stderr = self.estimate(scorer.model.sign * scorer.costs(scores))
        other = estimate.reference and reference and self.compared(scorer, estimate.reference, reference)
        return replace(estimate, mean=mean, stderr=stderr, reference=other or None)

    def compared(self, scorer: Scorer, comparison: Comparison, theirs: Scores) -> Comparison:
        mean, stderr = self.estimate(scorer.model.sign * scorer.costs(theirs))
        return replace(comparison, mean=mean, stderr=stderr, total=mean + scorer.model.sign * comparison.penalty)


def _slope(values: Array, control: Array) -> float:
    return float(np.cov(values, control)[0, 1] / (control.var(ddof=1) or math.inf))


def control_for(scorer: Scorer, policy: Policy | Rule, cheap: Policy, fewest: int) -> Control | None:
    """With which the policy needs at most half the scorer's paths, and at least `fewest`, for the same error bar."""
    if 2 * fewest > scorer.paths or scorer.sampler.bundle > 1 or (scorer.risk and scorer.model.tilts):
        return None
    both = resized(scorer, PROBE_PATHS).run_all([policy, cheap])
    if not all(scores.finite.all() for scores in both):
        return None
    own, other = map(scorer.costs, both)
    unexplained = float(np.var(own - _slope(own, other) * other) / (own.var() or math.nan))
    if not unexplained < 1 / 4:
        return None
    paths = 2 * math.ceil(max(fewest / 2, unexplained * scorer.paths))
    many = max((1 - unexplained) / (1 / scorer.paths - unexplained / paths), scorer.paths)
    (scores,) = resized(scorer, 2 * math.ceil(many / 2)).run_all([cheap])
    return Control(scorer.costs(scores), paths) if scores.finite.all() else None
