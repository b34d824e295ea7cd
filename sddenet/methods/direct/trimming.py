"""A last adjustment of a policy without gradients, for problems whose jumps' slopes have proved misleading.

A slope sees what a jump does in its own step. It misses what follows, as when a path is absorbed for good.
"""

from __future__ import annotations

import numpy as np

from sddenet.optimisers.evolution import evolved
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .workshop import Workshop

GENERATIONS, CANDIDATES = 40, 48
PATH_STEPS, FEWEST_PATHS, MOST_PATHS = 2**15, 32, 1024  # of each candidate
DEVIATION = 0.5  # of each output, whose unit is its control's scale
MOST_DIRECTIONS = 128


def _directions(policy: Policy) -> Array:
    """(directions, weights): each output's gain on one input or trend, and each output's size."""
    layout, found = policy.layout, []
    rows = [*range(layout.cell.carry, layout.one + 1), *range(layout.trend_starts.start, layout.trend_starts.stop)]
    for output, weights in enumerate(policy.weights["output"]):
        for change in [weights / 2, *np.eye(len(weights))[np.array(rows) - layout.output.source]]:
            found.append(np.zeros(layout.size))
            layout.split(found[-1])["output"][output] = change
    return np.array(found)


def trimmed(workshop: Workshop, policy: Policy, dtype: str) -> Policy:
    """The policy itself, unless a change of its output layer scores better on other paths."""
    model, layout = workshop.model, policy.layout
    each = layout.observed + layout.cell.trends + 3
    if each * layout.output.rows > MOST_DIRECTIONS or policy.network.family == "composed":
        return policy
    directions, start = _directions(policy), policy.flat_weights()
    paths = int(np.clip(PATH_STEPS // model.steps // FEWEST_PATHS * FEWEST_PATHS, FEWEST_PATHS, MOST_PATHS))
    engine = workshop.engine_for_many(model, policy, dtype, CANDIDATES * paths)
    engine.poll, sampler = workshop.poll, workshop.sampler("trimming", dtype, even=True)

    def losses_of(candidates: Array, generation: int) -> Array:
        scores = engine.scores_of_many(start + candidates @ directions, sampler, paths, generation)
        return np.asarray(workshop.pilot.scorer.losses_of_many(scores).mean(axis=1))

    deviation = np.full(len(directions), DEVIATION / each**0.5)
    best = evolved(losses_of, 0 * deviation, deviation, workshop.rng("trimming"), GENERATIONS, CANDIDATES)
    found = policy.with_weights(start + best @ directions)
    return found if workshop.loss(found) < workshop.loss(policy) else policy
