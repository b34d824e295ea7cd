"""ReLU outputs that have died at their bound, and so get no gradient."""

from __future__ import annotations

from sddenet.kernels.rollout import controls
from sddenet.methods.pilot import Pilot
from sddenet.methods.stepper import Stepper
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

STILL = 1e-12  # a momentum below this is none


def dead_outputs(pilot: Pilot, policy: Policy) -> Array:
    """Which are at their bound on every pilot path."""
    relu = policy.outputs.maps == controls.RELU
    return relu & (pilot.record(policy).u == policy.outputs.offset).all(axis=(0, 1)) if relu.any() else relu


def revived(pilot: Pilot, stepper: Stepper) -> Policy | None:
    """Its policy with each dead output's weights negated, as Glorot's draw might have been. None if none is dead."""
    if controls.RELU not in stepper.engine.plan.policy.outputs.maps:
        return None
    # A lone output that still has momentum is alive, which spares a pilot.
    if pilot.model.m == 1 and float(abs(stepper.optimiser.state()["mean"][-1])) > STILL:
        return None
    policy = stepper.policy
    dead = dead_outputs(pilot, policy)
    policy.weights["output"][dead] *= -1
    return policy if dead.any() else None
