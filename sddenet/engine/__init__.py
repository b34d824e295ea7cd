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

WORTH_A_KERNEL = 0.25  # seconds that a sparing card has to save. Each plan is a kernel of its own there


def new_engine(
    model: Model, policy: Policy | Rule | Graph, device: Device, dtype: str, paths: int, *,
    training: bool = False, launches: int = 1,
) -> Engine:  # fmt: skip
    """An engine tuned for `paths` at a time, in about so many `launches`. Only one for `training` gives gradients."""
    plan = make_plan(model, policy, dtype)
    if device.sparing and not training and plan.workload(paths, launches / 3).saving(device.threads) < WORTH_A_KERNEL:
        device = device.host
    if device.kind == "cuda":
        from .cuda.engine import CudaEngine  # here, so that the CPU needs nothing of CUDA

        return CudaEngine(plan, device, paths, training)
    return CpuEngine(plan, device, paths, training)
