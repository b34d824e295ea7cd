"""What the recipe does differently for a problem's optional members."""

from __future__ import annotations

import numpy as np

from sddenet.model.problem import Problem
from sddenet.model.traced import LONGEST_RUN, Model
from sddenet.model.weighting import run_in
from sddenet.policies.networks import LSTM, MLP, Network
from sddenet.support import limits
from sddenet.tracing.graph import Node

# Shares of the paths' margins that a jump's slope takes in, when it is widest and when it is narrowest.
CHOICE_SHARES = 0.15, 0.05
CHANCE_SHARES = 3.0, 0.25  # times the chance
FEWEST_SPARED = 24  # steps of a window, below which none can be spared
FADED = 4.0  # discount × time, after which steps are there only for their costs


def default_network(problem: Problem) -> Network:
    """A stationary policy that sees everything needs no memory, and trains sooner without one."""
    sees_all = getattr(problem, "observe", None) is None and getattr(problem, "sensor_noise", None) is None
    stationary = getattr(problem, "stationary", False)
    return MLP() if sees_all and isinstance(stationary, bool | np.bool_) and stationary else LSTM()


def judged_on(model: Model) -> Model:
    """A stationary policy is judged beyond its window, where it pays for whatever it gained from the window's ends."""
    return model.over(min(2 * model.steps, LONGEST_RUN)) if model.stationary else model


def learned_steps(model: Model) -> range | None:
    """The steps of a stationary window whose controls the gradient may change, or None for all.

    Their effects all count alike, and have time to die out. So nothing is gained by telling where the window ends.
    """
    if not model.stationary or model.steps < FEWEST_SPARED:
        return None
    if model.members.discount:
        faded = model.members.discount * model.horizon / 2 > FADED
        return range(-limits.STEPS, model.steps // 2) if faded else None
    return range(run_in(model.steps), model.steps - run_in(model.steps) // 2)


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
