"""Running a policy on a problem: `plan` lays out memory, and `cpu` or `cuda` launches the kernel."""

from __future__ import annotations

from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy
from sddenet.tracing.graph import Graph

from .base import Engine
from .cpu import CpuEngine
from .device import Device
from .plan import make_plan

# Seconds that a sparing card has to save. Each plan is a kernel of its own there, but a run's network in float32 is
# built beside its training, and then costs only the making of an engine.
WORTH_A_KERNEL, WORTH_AN_ENGINE = 0.25, 0.005


def new_engine(
    model: Model, policy: Policy | Rule | Graph, device: Device, dtype: str, paths: int, *,
    training: bool = False, launches: int = 1,
) -> Engine:  # fmt: skip
    """An engine tuned for `paths` at a time, in about so many `launches`. Only one for `training` gives gradients."""
    plan = make_plan(model, policy, dtype)
    if device.sparing and not training:
        least = WORTH_AN_ENGINE if plan.sizes.has_cell and dtype == "float32" else WORTH_A_KERNEL
        device = device if plan.workload(paths, launches / 3).saving(device.threads) >= least else device.host
    if device.kind == "cuda":
        from .cuda.engine import CudaEngine  # here, so that the CPU needs nothing of CUDA

        return CudaEngine(plan, device, paths, training)
    return CpuEngine(plan, device, paths, training)
