"""What a training run will come to compile, so that other cores can start on it at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sddenet.kernels.targets.cpu.simd import host_simd
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, new_policy

from . import ahead, loading
from .cpu import rollout_piece
from .device import Device
from .plan import make_plan


def foresee(
    model: Model, policy: Policy, device: Device, dtype: str, batches: Sequence[int], units: int | None = None
) -> None:
    """The run takes the first of the `batches`, and may go on to the others, or widen its network to so many `units`.

    Whatever the device, its pilots take the CPU's rollout in float64 and in its own precision.
    """
    if device.threads == 1:
        return
    rollout, tile = rollout_piece(model.population > 1), host_simd().tile
    pilots = [[loading.task(*rollout, one, tile // np.dtype(one).itemsize)] for one in sorted({dtype, "float64"})]
    if pilots[-1][0].is_built:  # guesses are made only in a run that is long enough for them to be built
        pilots = []
    if device.kind == "cpu" or device.simulated:
        return ahead.start(pilots, device.threads)
    from .cuda import building, card, engine  # here, as they need CuPy

    limits, plans = card.current_limits(), [make_plan(model, policy, dtype)]
    needed = engine.kernels_for(plans[0], batches[0], True, limits)
    if building.is_built(needed[0], limits.capability):
        return ahead.start(pilots, device.threads)
    longest, *others = building.chores(needed, limits.capability)
    ahead.start([longest, *pilots, *others], device.threads)
    if units:
        wider = replace(policy.network, hidden=units)
        plans.append(make_plan(model, new_policy(model, wider, True, np.random.default_rng(0)), dtype))
    uses = [(batches[0], True), (batches[0], False), *((batch, True) for batch in batches[1:])]
    later = [kernel for use in uses for plan in plans for kernel in engine.kernels_for(plan, *use, limits)]
    ahead.start(building.chores(later, limits.capability), device.threads - 1)
