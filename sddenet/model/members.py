"""A problem's optional members: reading them, telling them from its own parameters, and refusing contradictions."""

from __future__ import annotations

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.support import checks
from sddenet.support.checks import Array

from .control_sets import ControlSet, as_parts, is_control_set
from .parameters import names_read
from .problem import Problem

ARGUMENTS = {"transition": "t, x, u, noise", "stop": "t, x, u"}
KINDS = {
    **{name: f"a method of ({arguments})" for name, arguments in ARGUMENTS.items()},
    "control_set": "sd.Simplex(n), sd.Choice(values), sd.Interval(low, high) or a list of them",
    "chance": "a number, the share of paths that may break the constraint",
    "discount": "a number, the rate",
    "stationary": "True or False",
    "sensor_noise": "a deviation, or one for each observation",
}
CONSTRUCTORS = "__init__", "__post_init__"
COSTS = "running", "terminal"


@dataclass(frozen=True)
class Members:
    transition: Any = None
    stop: Any = None
    control_set: tuple[ControlSet, ...] = ()
    chance: float | None = None
    discount: float = 0.0
    stationary: bool = False
    sensor_noise: Array | None = None


def is_default(problem: Problem, name: str) -> bool:
    """Whether the problem leaves this method as it is in `Problem`."""
    method = getattr(problem, name)
    return getattr(method, "__func__", method) is getattr(Problem, name)


def _takes(method: Any, count: int) -> bool:
    try:
        inspect.signature(method).bind(*range(count))
    except TypeError:
        return False
    return True


def _is_of_its_kind(name: str, value: Any) -> bool:
    if name in ARGUMENTS:
        return callable(value) and _takes(value, len(ARGUMENTS[name].split()))
    if name == "control_set":
        return is_control_set(value)
    if name == "stationary":
        return isinstance(value, bool | np.bool_)
    array = np.asarray(value, object)
    numbers = all(isinstance(item, int | float | np.number) and not isinstance(item, bool) for item in array.flat)
    return numbers and (name == "sensor_noise" or array.size == 1)


def _read_by_its_equations(problem: Problem, stated: dict[str, Any]) -> set[str]:
    """Those that may be parameters of the problem's own. The rest can only be meant for the library."""
    equations = [name for name in Problem._methods if name not in ("solution", *ARGUMENTS)]
    read = names_read(problem, [*equations, *CONSTRUCTORS]) & (stated.keys() - {"control_set"})
    if is_default(problem, "drift") and is_default(problem, "diffusion"):
        read.discard("transition")
    if problem.constraint is None:
        return read
    return read - {"chance"} if problem.penalty is None else read


def _without_own_parameters(problem: Problem, stated: dict[str, Any]) -> dict[str, Any]:
    """A problem may use a member's name for something that it applies itself, and that must not be applied twice."""
    doubtful, name_of_problem = _read_by_its_equations(problem, stated), type(problem).__name__
    knows_members = bool(stated.keys() - doubtful) or callable(problem.control_bounds)
    own = set() if knows_members else set(doubtful)
    if "discount" in doubtful and not stated.get("stationary"):
        if "discount" in names_read(problem, COSTS):
            own.add("discount")
        elif "discount" in own and "discount" not in names_read(problem, CONSTRUCTORS):
            raise ValueError(  # it may be the riskless rate in a drift, or a rebate
                f"The dynamics of {name_of_problem} read its `discount`, so it is not clear whether that should also "
                "discount the costs. If it should, read the rate under another name; if not, rename it."
            )
    for name in sorted(own):
        _warn(
            f"{name_of_problem} reads its `{name}` itself, so that is taken for something of its own, and is not "
            f"applied as sd.Problem's `{name}`. Rename it; or to have it applied, read it under another name."
        )
    return {name: value for name, value in stated.items() if name not in own}


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=1)


def _stated(problem: Problem) -> dict[str, Any]:
    stated = {}
    for name, kind in KINDS.items():
        value = getattr(problem, name, None)
        if value is None or value is False:
            continue
        if _is_of_its_kind(name, value):
            stated[name] = value
        elif name not in names_read(problem):
            raise TypeError(
                f"{type(problem).__name__}.{name} must be {kind}, not {repr(value)[:60]}. "
                "If it is something of your own, give it another name."
            )
    return _without_own_parameters(problem, stated) if stated else stated


def _deviations(given: Any) -> Array | None:
    deviations = checks.real_array("sensor_noise", given)
    if deviations.ndim > 1 or (deviations < 0).any():
        raise ValueError(f"sensor_noise must be a deviation ≥ 0, or one for each observation, not {given!r}.")
    return deviations if deviations.any() else None


def _contradiction(problem: Problem, members: Members) -> str | None:
    for name in "drift", "diffusion":
        if members.transition and not is_default(problem, name):
            return f"both `transition` and `{name}`. `transition` gives the whole next state, so keep only one of them"
    if members.chance is not None and problem.constraint is None:
        return "a `chance` but no `constraint`. `chance` is the share of paths that may break one"
    if not members.stationary:
        return None
    if members.chance is not None:
        return (
            "a `chance` and is `stationary`, where sooner or later every path breaks a constraint that any can. "
            "Leave out `chance`, or give it a horizon"
        )
    if members.stop and not members.discount:
        return (
            "a `stop` and is `stationary`, but a path that ends has no long-run cost per unit of time. "
            "Give it a `discount`, or a long horizon in place of `stationary`"
        )
    if not members.stop and not is_default(problem, "terminal"):
        return "a `terminal` and is `stationary`, so it never ends and would never pay it. Leave one of them out"
    return None


def read_members(problem: Problem) -> Members:
    stated = _stated(problem)
    chance = checks.number("chance", stated["chance"], 0, 1) if "chance" in stated else None
    members = Members(
        transition=stated.get("transition"),
        stop=stated.get("stop"),
        control_set=as_parts(stated.get("control_set", ())),
        chance=chance or None,  # no chance at all is a plain constraint
        discount=checks.number("discount", stated.get("discount", 0.0), 0 if "stationary" in stated else -np.inf),
        stationary="stationary" in stated,
        sensor_noise=_deviations(stated.get("sensor_noise", 0.0)),
    )
    if chance == 1:
        raise ValueError("chance is a share of the paths and must be below 1. For 1%, write 0.01.")
    if contradiction := _contradiction(problem, members):
        raise ValueError(f"{type(problem).__name__} has {contradiction}.")
    return members
