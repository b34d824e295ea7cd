"""Whether a run has levelled off. That takes positive evidence, and any doubt withholds it and says what to try."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from sddenet.evaluation.estimates import Estimate
from sddenet.model.controls import has_choice
from sddenet.results.result import Result
from sddenet.support.checks import Array

from .descent import SETBACKS, Descent
from .growth import distances
from .search import FEWEST_RIVALS, agreed

LEAST_TRAVEL = 0.25  # that the last round's rates must let a weight move, for a lack of gain to mean anything
EXPLOSION = 1e3  # the growth of the state's distance from its start over the second half of the horizon
TAIL_SHARE = 0.02  # of the loss, that the worst path in a thousand adds
NUDGE = 0.01  # of a control's scale
STUCK = 0.1  # of the objective: a penalty this large on most paths

START = "Give a rule that roughly works as `start`"
SLOW = "The learning rate was too small to tell whether the policy can improve. Raise it, or leave it out."
UNMOVED = f"The policy never moved: near it, the objective does not respond to the control. {START}."
BELOW_RULE = (
    "The policy is worse than the rule that it started from, so keep the rule. "
    "Check that the network observes all that the rule reads, or try a larger one."
)
ROLLED_BACK = f"Training kept making the policy worse, and was undone. Try a lower learning rate. {START}."
NOISY = "The last round's gain was lost in the noise. Try a larger batch_size."
DISAGREE = (
    f"The problem has several local optima, and only one start reached this one, so a better may exist. "
    f"Compare seeds. {START}."
)
EXPLODING = f"The paths still explode under this policy. {START}, or check that the bounds let it hold them."
TAIL = "A few extreme paths decide the objective, and training rarely sees them. Bound the cost, or raise batch_size."
PENALISED = (
    "Most paths still break the constraint. Check that it can be met. If it can, raise `penalty`, "
    "or give a rule that meets it as `start`."
)
EQUALITY = (
    "The problem tests a controlled value for equality, which a network almost never meets. "
    "Write a band in its place, such as abs(u) > smallest."
)


def _explodes(states: Array) -> bool:
    distance = distances(states)
    halfway, end = distance[len(distance) // 2], distance[-1]
    return bool(((halfway > 0) & ~(end <= EXPLOSION * halfway)).any())


def _tail_decides(losses: Array) -> bool:
    excess = np.maximum(losses - np.quantile(losses, 0.999), 0).mean()
    return bool(excess > TAIL_SHARE * abs(losses.mean()))


def _is_a_dip(descent: Descent) -> bool:
    """Whether every small change of the best constant makes it worse, so that no gradient is to be expected."""
    pilot, constant = descent.pilot, descent.state.constant
    steps = NUDGE * np.diag(cast(Array, descent.state.scales))
    tried = np.clip(constant + np.vstack([steps, -steps]), pilot.model.low, pilot.model.high)
    with np.errstate(all="ignore"):
        level, *others = pilot.rough_losses(np.vstack([constant, tried[(tried != constant).any(axis=1)]]))
    return all(other > level for other in others)


def doubts(result: Result, descent: Descent, losses: Array) -> list[str]:
    """Reasons to doubt that the policy is near the best, whatever its last round gained. `losses` are the test's."""
    state, test = descent.state, cast(Estimate, result.test)
    rugged = (descent.search_state.rivals or 0) >= FEWEST_RIVALS
    rule_losses = descent.search_state.rule_losses
    found = {
        EXPLODING: _explodes(result.samples["x"]),
        UNMOVED: state.flat and not _is_a_dip(descent),
        BELOW_RULE: rule_losses is not None and descent.workshop.is_worse(state.best, rule_losses),
        ROLLED_BACK: state.setbacks > SETBACKS,
        PENALISED: test.violations > 0.5 and test.penalty > STUCK * abs(test.mean),
        DISAGREE: rugged and not agreed(descent.search_state.losses, descent.search.constant_loss),
        EQUALITY: bool(descent.smoother.equalities) and not has_choice(descent.model.control_set),
        TAIL: math.isnan(test.stderr) and _tail_decides(losses),
        SLOW: state.levelled_off is True and state.travel < LEAST_TRAVEL,
        NOISY: state.levelled_off is None,
    }
    reasons = [reason for reason, holds in found.items() if holds]
    return reasons[:1] + [reason for reason in reasons[1:] if reason not in (TAIL, NOISY)]  # those follow from others
