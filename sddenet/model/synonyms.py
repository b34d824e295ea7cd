"""The names that other texts and libraries give to a problem's members, which would be ignored here."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

# By member, in lower case and without underscores.
_START = "x0 xinit xinitial xstart initial initialstate initialvalue initialcondition initstate initialx startstate"
_BOUNDS = (
    "bounds bound limits ubounds ulimits umin umax ulow uhigh controlmin controlmax mincontrol maxcontrol "
    "controllimits controlrange actionbounds lowerbound upperbound lowerbounds upperbounds"
)
DATA = {
    "history": _START + " start s0",
    "start": _START + " s0 spot",
    "control_history": "u0 initialcontrol pastcontrol pastcontrols",
    "control_bounds": _BOUNDS,
    "state_dim": "dim nx xdim dimx nstates numstates statesize",
    "control_dim": "udim dimu ncontrols numcontrols actiondim controlsize",
    "noise_dim": "wdim dimw nnoises browniandim",
    "dim": "statedim dimension",
    "maximize": "minimize minimise sense",
    "discount": "discountrate",
    "sensor_noise": "observationnoise measurementnoise obsnoise",
    "common_noise_dim": "commonnoise commondim ncommon",
    "control_set": "actionset actionspace controlspace",
}
METHODS = {
    "history": _START + " start reset",
    "drift": "dynamics mu",
    "diffusion": "volatility sigma",
    "transition": "nextstate",
    "stop": "stopping stopcondition stoppingcondition terminate",
    "running": "cost reward stagecost lagrangian",
    "terminal": "finalcost finalreward payoff",
    "control_bounds": _BOUNDS,
    "driver": "generator nonlinearity",
}
GRID = {
    "horizon": "T tf tend tfinal tmax finaltime endtime timehorizon maturity",
    "steps": "nsteps numsteps timesteps ntimesteps numtimesteps",
    "step": "dt deltat timestep",
}
# Values that ask for what happens anyway.
HARMLESS = dict.fromkeys(("history", "start", "control_history", "discount", "sensor_noise", "common_noise_dim"), 0)
HARMLESS |= dict.fromkeys(("state_dim", "control_dim", "dim"), 1)
HINTS = {
    "history": "Return the starting state from a method `history(self, t, rng, paths)`",
    "control_history": "Return the controls before time 0 from a method `control_history(self, t)`",
    "control_bounds": "Set `control_bounds = (low, high)`",
    "maximize": "Set `maximize`",
}


def _is_among(name: str, names: str) -> bool:
    return name in names.split() or name.lower().replace("_", "") in names.split()


def stands_for(name: str, value: Any, unset: list[str]) -> str | None:
    """The remedy, if `name` is another word for a member that was left at its default."""
    for member, names in (METHODS if callable(value) else DATA).items():
        if member in unset and _is_among(name, names):
            agrees = member == "maximize" and str(value).lower().startswith(("true", "min"))
            if not (agrees or (isinstance(value, Real) and value == HARMLESS.get(member))):
                return HINTS.get(member, f"Rename it to `{member}`")
    return None


def contradicts_grid(name: str, value: Any, holder: Any) -> str | None:
    """The remedy, if `name` is another word for the grid's horizon, steps or step, and disagrees with the holder's."""
    horizon, steps = getattr(holder, "horizon", None), getattr(holder, "steps", None)
    if not (isinstance(value, Real) and isinstance(horizon, Real) and isinstance(steps, Real) and steps):
        return None
    grid = {"horizon": float(horizon), "steps": float(steps), "step": float(horizon) / float(steps)}
    for part, names in GRID.items():
        if _is_among(name, names) and not math.isclose(value, grid[part], rel_tol=1e-6):
            return f"The grid has horizon = {horizon} and steps = {steps}, so set those"
    return None
