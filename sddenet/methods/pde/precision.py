"""Choosing a floating-point type that resolves a PDE's paths and its values."""

from __future__ import annotations

import numpy as np

from sddenet.engine.device import DTYPES, Device
from sddenet.model.pde import Equation

from .paths import pilot_paths
from .probing import value_size

COARSEST = 1e-4  # the largest rounding error, as a share of what a value changes by in one step
POWER = 6  # the optimisers form products of up to about this many values, which must stay in range


def _unresolved(dtype: str, levels: dict[str, tuple[float, float]]) -> str | None:
    """What the type cannot resolve, given each quantity's magnitude and its change in one step."""
    limits = np.finfo(dtype)
    for name, (magnitude, change) in levels.items():
        if change > 0 and float(limits.eps) / 2 * magnitude > COARSEST * change:
            return f"{name} is near {magnitude:.3g} and changes by only {change:.3g} in a step"
        if change > 0 and abs(np.log(change)) > np.log(limits.max) / POWER:
            return f"{name} changes by {change:.3g} in a step, which is too far from 1"
    return None


def resolving_dtype(equation: Equation, asked: str | None, device: Device) -> str:
    """The type that was asked for, or else the narrowest that resolves float64 pilot paths. Refuses if none does."""
    pilot = pilot_paths(equation, device)
    moves, reaches = abs(np.diff(pilot.x, axis=1)).mean(axis=(0, 1)), abs(pilot.x).mean(axis=(0, 1))
    levels = {f"x[{i}]": pair for i, pair in enumerate(zip(reaches, moves, strict=True))}
    levels["u"] = abs(pilot.objective).mean(), value_size(equation, pilot) / equation.steps**0.5
    for dtype in [asked] if asked else sorted(DTYPES):
        if (reason := _unresolved(dtype, levels)) is None:
            return dtype
    remedy = "Shift or rescale it in the equation." if dtype == "float64" else "Leave out dtype, or use float64."
    raise ValueError(f"{dtype} cannot resolve {equation.name}: {reason}. {remedy}")
