"""What the recipe does differently for a problem's optional members."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.methods.pilot import Pilot
from sddenet.model.problem import Problem
from sddenet.model.traced import LONGEST_RUN, Model
from sddenet.policies.networks import LSTM, MLP, Network
from sddenet.support.checks import Array
from sddenet.tracing.graph import Graph, Node, constant
from sddenet.tracing.slopes import as_traced

# Shares of the paths' margins that a jump's slope takes in, when it is widest and when it is narrowest.
CHOICE_SHARES = 0.15, 0.05
CHANCE_SHARES = 3.0, 0.25  # times the chance
PINNED = 0.9  # of a control's values: with this many on a moving bound, a start has no gradient to speak of


def default_network(problem: Problem) -> Network:
    """A recurrent network learns to count a stationary window's steps, so it is kept for what only it can do."""
    sees_all = getattr(problem, "observe", None) is None and getattr(problem, "sensor_noise", None) is None
    stationary = getattr(problem, "stationary", False)
    return MLP() if sees_all and isinstance(stationary, bool | np.bool_) and stationary else LSTM()


def judged_on(model: Model) -> Model:
    """A stationary policy is judged beyond its window, where it pays for whatever it gained from the window's ends."""
    return model.over(min(2 * model.steps, LONGEST_RUN)) if model.stationary else model


def jump_shares(model: Model, jump: Node, usual: tuple[float, float]) -> tuple[float, float]:
    """A choice's height is exact however far off its boundary is, so a wide slope only takes away noise.

    A slope that takes in many more paths than a `chance` allows would measure another event.
    """
    control = model.stated.control
    if control and any(jump is condition.node for condition, _ in control.choices):
        return CHOICE_SHARES
    if (chance := model.members.chance) is not None:
        return min(usual[0], CHANCE_SHARES[0] * chance), min(usual[1], CHANCE_SHARES[1] * chance)
    return usual


def with_room(pilot: Pilot, control: Array, scales: Array) -> tuple[Array, Array]:
    """A start that moving bounds all but always clip, as in an empty store, goes to the mean middle between them."""
    model = pilot.model
    if model.bounds is None:
        return control, scales
    both: Any = np.split(as_traced(model.bounds), 2)
    with np.errstate(all="ignore"):
        held = Graph([constant(control), model.bounds])
        low, high = np.split(pilot.record(held).inputs[..., model.m :], 2, axis=2)
        pinned = np.mean((control <= low) | (control >= high), axis=(0, 1)) > PINNED
        middle = (np.maximum(both[0], model.low) + np.minimum(both[1], model.high)) / 2
        paths = pilot.record(Graph([np.where(pinned & (abs(middle) < np.inf), middle, control).node, model.bounds]))
        low, high = np.split(paths.inputs[..., model.m :], 2, axis=2)
        found, room = paths.u.mean(axis=(0, 1)), np.median(high - low, axis=(0, 1))
    moved = pinned & np.isfinite(found + room)
    return np.where(moved, found, control), np.where(moved, np.maximum(scales, room / 4), scales)
