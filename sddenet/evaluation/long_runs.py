"""Scoring a stationary problem over a length that the user sets, such as that of a stored series."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sddenet.engine.base import Scores
from sddenet.model.risk import Risk
from sddenet.model.step import Rule
from sddenet.model.traced import LONGEST_RUN, Model
from sddenet.model.weighting import run_in
from sddenet.policies.policy import Policy
from sddenet.support import checks

from .estimates import Estimate
from .scorer import Scorer
from .settling import for_length

STRETCHES = 16  # into which a single path is cut for an error bar


def asked_steps(model: Model, steps: int | None, noise: Any) -> int | None:
    """The length that `steps` or given noise sets, which only a stationary problem may have."""
    if not model.stationary:
        if steps is not None:
            raise ValueError(f"Only a `stationary` problem runs for any `steps`. Change {model.name}'s own instead.")
        return None
    if steps is None and noise is not None:
        shape = checks.real_array("noise", noise).shape
        if len(shape) < 2:
            raise ValueError(
                f"noise has shape {shape}, and must be (paths, steps, noise_dim). For one path, use noise[None]."
            )
        steps = shape[1]
    return None if steps is None else checks.whole("steps", steps, 1, LONGEST_RUN)


def check_risk(model: Model, risk: Risk | None) -> None:
    if risk and model.stationary and not model.members.discount:
        raise ValueError(
            f"{model.name} is `stationary`, and a long-run average is the same on every path, so it has no risk. "
            "Put the aversion in `running`, or give it a `discount`."
        )


def counted_steps(settled: int, steps: int) -> range:
    """Those after the run-in that the problem needs, but at least half."""
    return range(min(run_in(settled), steps // 2), steps)


def estimate_from_one_path(
    scorer: Scorer, counted: range, policy: Policy | Rule, other: Policy | Rule | None
) -> Estimate:
    """Long stretches of a path are all but independent, so they stand in for paths."""
    length = len(counted) // STRETCHES
    if not length:
        raise ValueError(f"A standard error needs 2 paths, or one of at least {2 * STRETCHES} steps.")
    ends = range(counted.stop, counted.stop - STRETCHES * length, -length)
    models = [scorer.model.over(end, range(end - length, end)) for end in ends]

    def scores(one: Policy | Rule) -> Scores:
        scorers = (Scorer(model, scorer.sampler, 1, scorer.device) for model in models)
        return Scores.joined(stretch.scores(for_length(stretch.model, one)) for stretch in scorers)

    return replace(scorer.estimate(scores(policy), None if other is None else scores(other)), paths=1)
