"""Which methods apply to a PDE, and which of them is the most reliable for it."""

from __future__ import annotations

import numpy as np

from sddenet.engine.device import Device
from sddenet.model.pde import Equation
from sddenet.support import checks

from .paths import is_rare, pilot_paths
from .probing import has_constant_coefficients, typical_gain

METHODS = ("corrected", "deep-bsde", "dbdp1", "dbdp2", "pwg", "multistep")
MANY_DIMENSIONS = 64  # from which one network for all steps finds the gradient better than one for each
MILD = 0.5  # of the terminal condition's magnitude: what the driver may add, for Euler's rule to do


def _able(equation: Equation) -> tuple[list[str], str]:
    """The methods that apply, with the usual default first, and what rules out the others."""
    stops = equation.pde.obstacle is not None
    if equation.pde.hamiltonian is not None:
        return ["pwg"] if stops else ["pwg", "multistep"], "a Hessian"
    return [name for name in METHODS if not (stops and name in ("deep-bsde", "multistep"))], "an obstacle"


def _suits_shooting(equation: Equation) -> bool:
    """Whether it has many dimensions, little bias from Euler steps, and a value that ordinary paths decide."""
    if equation.dim < MANY_DIMENSIONS:
        return False
    pilot = pilot_paths(equation, Device("cpu", "", 1))
    ends = np.broadcast_to(pilot.x[:, -1:], pilot.x.shape)
    mild = typical_gain(equation, ends) < MILD * np.mean(abs(pilot.objective))
    return bool(mild) and has_constant_coefficients(equation, pilot.x) and not is_rare(pilot.objective)


def chosen_method(equation: Equation, method: str | None, symmetric: bool = False) -> str:
    """A `symmetric` network has few weights in any dimension, so one for each step is soon fitted."""
    able, reason = _able(equation)
    if not method:
        return "deep-bsde" if "deep-bsde" in able and not symmetric and _suits_shooting(equation) else able[0]
    if checks.choice("method", method, METHODS) not in able:
        raise ValueError(f"{equation.name} has {reason}, which {method} cannot handle. Use {' or '.join(able)}.")
    return method
