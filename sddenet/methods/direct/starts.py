"""What `start=` may be, and where a descent begins."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sddenet.evaluation.scorer import as_policy
from sddenet.evaluation.scoring import cover
from sddenet.methods.calibration import initialise_scaling
from sddenet.methods.constant import best_constant, reach_of
from sddenet.methods.pilot import Pilot
from sddenet.model.problem import Problem
from sddenet.model.sampling import generator, has_random_history
from sddenet.model.traced import Model
from sddenet.policies.networks import Network
from sddenet.policies.networks.base import FEWEST_UNITS
from sddenet.policies.policy import Policy, constant_policy, new_policy
from sddenet.policies.regrid import regridded
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.errors import DivergenceError
from sddenet.tracing.graph import Graph

from .growth import FEWEST_STEPS, over_steps, tame_steps
from .imitation import scaled_for
from .search import SearchState, is_searchable
from .stabilising import holds, stabilised
from .tailoring import default_network
from .widening import FIRST_UNITS
from .workshop import Workshop

OVERFLOWING = 1e50  # a state this large fails by its size, and not by leaving some function's range


class Start(NamedTuple):
    """At most one of these is given."""

    constant: Array | None = None
    rule: Graph | None = None
    policy: Policy | None = None


class Footing(NamedTuple):
    """What the pilots find out before any training."""

    constant: Array  # the best over the whole horizon, or as much of it as stays finite
    pilot: Pilot  # over the steps on which the problem is tame
    tame_constant: Array
    scales: Array


def name_of(start: Any) -> str | None:
    """What the file records of a start."""
    start = getattr(start, "policy", start)
    if isinstance(start, Network):
        raise TypeError(f"`start` is a rule, a constant or a trained policy. Give {start!r} as the network.")
    if start is None:
        return None
    if isinstance(start, Policy):
        return f"a policy of {start.steps} steps over {start.horizon:g}"
    if callable(start):
        return f"the rule {getattr(start, '__name__', type(start).__name__)}"
    return f"the constant {checks.real_array('start', start).tolist()}"


def network_of(problem: Problem, start: Any, asked: Any) -> Network:
    """The default network. A policy to start from brings its own."""
    start = getattr(start, "policy", start)
    if type(start) is not Policy:
        return default_network(problem)
    if asked:
        raise ValueError("A policy given as `start` keeps its own network. Leave the network out.")
    return start.network


def read_start(model: Model, given: Any) -> Start:
    """This lengthens the model's past to what a rule reads."""
    given = getattr(given, "policy", given)
    if given is None or type(given) is Policy:
        return Start(policy=given)
    start = as_policy(model, given)  # which checks a constant's shape
    if not isinstance(start, Policy):
        cover(model, start)
        return Start(rule=model.rule(start))
    control = np.broadcast_to(checks.real_array("start", given), model.m)
    if (control < model.low).any() or (control > model.high).any():
        raise ValueError(f"start = {control} lies outside the control's bounds, {model.low} to {model.high}.")
    return Start(constant=control)


def first_policy(workshop: Workshop, network: Network, start: Start, troubled: bool) -> tuple[Policy, int | None]:
    """With the units that it may be widened to. It starts narrow if its width was left open, and a search will come."""
    model, settings, random_history = workshop.model, workshop.settings, has_random_history(workshop.model)
    policy = new_policy(model, network, random_history, generator(settings.seed, "weights"))
    free = network.hidden is None and settings.schedule.iterations is None and all(part is None for part in start)
    units = FEWEST_UNITS if troubled else FIRST_UNITS
    if not (free and network.family == "recurrent" and is_searchable(policy)) or policy.network.hidden == units:
        return policy, None
    narrow = replace(policy.network, hidden=units)
    return new_policy(model, narrow, random_history, generator(settings.seed, "weights")), policy.network.hidden


def _finite_part(workshop: Workshop) -> tuple[Pilot, Array, Array]:
    """The best constant and its scales. If the paths overflow under all, the horizon is halved until they do not."""
    pilot = workshop.pilot
    try:
        return pilot, *best_constant(pilot)
    except DivergenceError:
        states = pilot.record(constant_policy(pilot.model)).x
        if (abs(states[np.isfinite(states)]) > OVERFLOWING).any() and pilot.model.steps >= 2 * FEWEST_STEPS:
            with suppress(DivergenceError):
                return _finite_part(workshop.until(pilot.model.steps // 2))
        raise


def footing(workshop: Workshop, may_grow: bool) -> Footing:
    pilot, constant, scales = _finite_part(workshop) if may_grow else (workshop.pilot, *best_constant(workshop.pilot))
    if may_grow and (steps := tame_steps(pilot, constant, scales)) < pilot.model.steps:
        pilot = workshop.until(steps).pilot
        return Footing(constant, pilot, *best_constant(pilot))
    return Footing(constant, pilot, constant, scales)


def opened(workshop: Workshop, fresh: Policy, start: Start, found: Footing) -> tuple[Policy, Array, SearchState]:
    """The untrained network made ready, its controls' scales, and what the search has to do for it."""
    model, pilot, smoother, scales = workshop.model, found.pilot, workshop.smoother, found.scales
    reach = reach_of(pilot, found.tame_constant, scales)
    state = SearchState(reach if is_searchable(fresh) else None, clipped=smoother.needs_exact_bounds(pilot))
    if smoother.jumps:  # a scale goes by the slope, which leaves the jumps out
        scales = np.maximum(scales, reach / 4)
    if start.policy is not None:
        return regridded(start.policy, fresh), scales, state
    if start.rule is not None:
        policy = scaled_for(workshop, fresh, start.rule, scales, state.clipped)
        return policy, scales, replace(state, lesson=0, rule_losses=workshop.losses(start.rule))
    control = found.tame_constant if start.constant is None else start.constant
    scales = np.maximum(scales, abs(control - found.tame_constant) / 2)
    policy = initialise_scaling(pilot, over_steps(fresh, pilot.model), control, scales, state.clipped)
    policy, steps = replace(over_steps(policy, model), clock=fresh.clock), pilot.model.steps
    if steps == model.steps:
        return policy, scales, state
    with np.errstate(all="ignore"):
        steady = stabilised(workshop, policy, steps) if is_searchable(fresh) else None
    if steady and holds(workshop.pilot, steady, steps):
        return steady, scales, state
    return policy, scales, replace(state, steps=steps, spare=steady and replace(steady, problem=None))
