"""Whether two implementations give the same loss and gradient on the same weights and noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.support.checks import Array

# Rounding builds up over hundreds of steps, and in float32 it moves a few units across a ReLU's kink.
TOLERANCE = {"float32": 2e-3, "float64": 1e-9}
ON_A_CARD = {"float32": 2e-4, "float64": 1e-9}  # against the CPU, where an H100 was within 8e-5
Outcome = tuple[float, dict[str, Array]]


def require_same(
    what: str, actual: Outcome, expected: Outcome, dtype: str, bounds: dict[str, float] = TOLERANCE
) -> float:
    """The worst relative error, over the loss and each tensor's gradient. A NaN or a zero gradient fails."""
    pairs: dict[str, tuple[Any, Any]] = {
        "loss": (actual[0], expected[0]),
        **{name: (actual[1][name], g) for name, g in expected[1].items()},
    }
    with np.errstate(all="ignore"):
        errors = {
            name: np.linalg.norm(np.subtract(a, b, dtype=float)) / np.linalg.norm(np.float64(b))
            for name, (a, b) in pairs.items()
        }
    for name, error in errors.items():
        if not error <= bounds[dtype]:
            raise AssertionError(f"{what}: the relative error of {name} is {error:.1e}, above {bounds[dtype]:g}.")
    return float(max(errors.values()))
