"""Running a policy on a problem: `plan` lays out memory, and `cpu` or `cuda` launches the kernel."""

from __future__ import annotations

from typing import Any

from ..model import Model
from .base import Engine
from .cpu import CpuEngine
from .device import Device
from .plan import Plan


def new_engine(model: Model, policy: Any, device: Device, dtype: str, paths: int, *, training: bool = False) -> Engine:
    """An engine tuned for `paths` at a time. Only one made for `training` gives gradients."""
    if device.kind == "cuda":
        from .cuda import CudaEngine

        return CudaEngine(Plan(model, policy, dtype), device, paths, training)
    return CpuEngine(Plan(model, policy, dtype), device, paths, training)
