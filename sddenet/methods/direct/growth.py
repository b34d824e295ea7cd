"""Training an unstable problem on a short horizon first, where its paths and gradients are still tame."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sddenet.methods.pilot import Pilot
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, constant_policy
from sddenet.support.checks import Array

from .workshop import Workshop

NUDGE = 1e-4  # of a control's scale
# A nudge's effect grows by 2, 4 or 8 when the time doubles, through one, two or three integrations.
TAME, EXPLOSIVE = 5.0, 10.0
FEWEST_STEPS = 4
STAGE_ITERATIONS = 150
LEAST_GROWTH, MOST_GROWTH = 1.25, 2.0  # of the horizon, from one stage to the next


def tame_steps(pilot: Pilot, control: Array, scales: Array) -> int:
    """All the steps, unless a nudge to this constant control grows exponentially. Then, those before it takes off."""
    model = pilot.model
    inwards = np.where(control < model.high, 1.0, -1.0)
    base, nudged = (pilot.record(constant_policy(model, control + size * inwards * scales)).x for size in (0, NUDGE))
    with np.errstate(all="ignore"):
        effects = np.median(np.nan_to_num(abs(nudged - base), nan=np.inf, posinf=np.inf), axis=0)  # (times, states)
        found = model.steps
        for effect in effects.T[effects.any(axis=0)]:
            first = int(np.argmax(effect > 0)) - 1
            spans = np.arange(FEWEST_STEPS, (model.steps - first) // 4 + 1)
            # The largest effect so far, so that an oscillation's zeros do not count as growth.
            peak = np.maximum.accumulate(effect[first:])
            growth = peak[2 * spans] / peak[spans]
            if (growth > EXPLOSIVE).any():
                found = min(found, first + 2 * int(spans[np.argmax(growth > TAME)]))
    return found


def distances(states: Array) -> Array:
    """(times, state_dim): the furthest that the typical one of these paths has been from its start so far."""
    with np.errstate(all="ignore"):
        return np.maximum.accumulate(np.mean(abs(states - states[:, :1]), axis=0, dtype=float))


def next_steps(pilot: Pilot, policy: Policy, steps: int) -> int:
    """A policy that was trained on `steps` goes on for as long as its paths stay tame."""
    distance = distances(pilot.record(policy).x)
    tame = ((distance <= TAME * distance[steps]) | (distance[steps] == 0)).all(axis=1).sum() - 1
    return min(int(np.clip(tame, math.ceil(LEAST_GROWTH * steps), MOST_GROWTH * steps)), pilot.model.steps)


def over_steps(policy: Policy, model: Model) -> Policy:
    """The policy on a shortened or a lengthened model. Beyond its own horizon, its clock stands still."""
    clock = policy.clock[np.minimum(np.arange(policy.warm + model.steps), len(policy.clock) - 1)]
    return replace(policy, steps=model.steps, horizon=model.horizon, clock=clock)


def with_clock(policy: Policy, clock: Array) -> Policy:
    """A policy whose clock was zero, made to read this one, at first to no effect."""
    changed, layout = policy.with_weights(policy.flat_weights()), policy.layout
    for matrix in layout.matrices:
        if 0 <= layout.clock - matrix.source < matrix.cols:
            changed.weights[matrix.name][:, layout.clock - matrix.source] = 0.0
    changed.weights["output"][:, layout.trend_starts.start - layout.output.source :] = 0.0
    return replace(changed, clock=clock)


def grown(workshop: Workshop, policy: Policy, steps: int) -> Policy:
    """One stage: the policy, trained on the first `steps`."""
    stage = workshop.until(steps)
    return stage.trained(over_steps(policy, stage.model), STAGE_ITERATIONS)
