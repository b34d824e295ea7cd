"""Linear feedback that holds an unstable problem, as a network's start.

It is fitted on longer and longer horizons. A network would learn to count the steps, and to give up before each ends.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from sddenet.engine.cpu import CpuEngine
from sddenet.engine.plan import make_plan
from sddenet.methods.calibration import restandardise
from sddenet.methods.pilot import Pilot
from sddenet.optimisers.bfgs import minimised
from sddenet.policies.networks import MLP
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .growth import TAME, distances, next_steps, over_steps
from .workshop import Workshop

PATHS = 64
MOST_GAINS = 1024


def _linear_part(policy: Policy) -> Policy:
    """A policy on the same inputs and outputs, with no hidden units, no clock and no weights but zeros."""
    linear = replace(policy, network=MLP((), 0.0, inputs=policy.network.inputs), clock=np.zeros(policy.steps))
    return linear.with_weights(np.zeros(linear.parameter_count))


def _fitted(workshop: Workshop, linear: Policy) -> Policy:
    """For the mean, whatever the criterion."""
    pilot, linear = workshop.pilot, over_steps(linear, workshop.model)
    engine = CpuEngine(make_plan(workshop.smoothed(linear), linear, "float64"), workshop.device, PATHS, True)
    engine.poll = workshop.poll

    def loss_at(weights: Array) -> float:
        engine.weights[...] = weights
        scores = engine.scores(pilot.sampler, range(PATHS))
        loss = float(np.mean(workshop.model.sign * scores.objective + scores.penalty))
        return loss if math.isfinite(loss) else math.inf

    def slope_at(weights: Array) -> Array:
        engine.weights[...] = weights
        return np.asarray(engine.gradient(pilot.sampler, range(PATHS)).gradient / PATHS)

    return restandardise(pilot, linear.with_weights(minimised(loss_at, slope_at, linear.flat_weights())))


def stabilised(workshop: Workshop, fresh: Policy, steps: int) -> Policy | None:
    """The untrained network, made to give the feedback that is found from `steps` on. None if it has too many gains."""
    linear, model = _linear_part(fresh), workshop.model
    if linear.parameter_count > MOST_GAINS or fresh.network.exchanges_inputs:
        return None
    while steps < model.steps:
        linear = over_steps(_fitted(workshop.until(steps), linear), model)
        steps = next_steps(workshop.pilot, linear, steps)
    linear, layout = _fitted(workshop, linear), fresh.layout
    output, first = np.zeros_like(fresh.weights["output"]), layout.cell.carry - layout.output.source
    output[:, first : first + layout.observed + 2] = linear.weights["output"]
    return replace(fresh, inputs=linear.inputs, outputs=linear.outputs, weights=fresh.weights | {"output": output})


def holds(pilot: Pilot, policy: Policy, steps: int) -> bool:
    """Whether its paths stay about where they are after twice the `steps` for which the problem itself is tame."""
    distance = distances(pilot.record(policy).x)
    early = distance[min(2 * steps, len(distance) // 2)]
    return bool(((distance[-1] <= TAME**2 * early) | (early == 0)).all() and np.isfinite(distance).all())
