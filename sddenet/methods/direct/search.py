"""What comes before the long descent: the opening finds a start, and the race challenges the first rounds.

Both go in short *moves*. A move takes the best policy so far and the search's state, and returns new ones.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from sddenet.evaluation.intervals import mean_and_error
from sddenet.methods.calibration import initialise_scaling
from sddenet.model.sampling import has_random_history
from sddenet.optimisers.schedule import SHORT_ROUND
from sddenet.policies.networks import Network
from sddenet.policies.networks.base import FEWEST_UNITS
from sddenet.policies.policy import Policy, constant_policy, new_policy
from sddenet.support.checks import Array
from sddenet.tracing.graph import Graph

from .feedback import compared, is_chaotic, with_feedback
from .growth import grown, next_steps, over_steps, with_clock
from .imitation import LESSONS, has_learned, scaled_for, taught
from .scouts import Orders, Scouts
from .smoothing import Softness
from .widening import Gains, needed_units, widened
from .workshop import Workshop

log = logging.getLogger("sddenet")

FIRST_SCOUTS = (
    Orders(curve=0.45, generations=20),
    Orders(curve=0.45, feedback=0.3, generations=20),
    Orders(feedback=1.0, generations=12),
    Orders(push=1.0),
    Orders(push=-1.0),
)
LATER_SCOUTS = Orders(curve=0.5, feedback=0.5, generations=50), Orders(curve=0.5, generations=50)
LATER_HORIZONS = 2 / 3, 1 / 2, 1, 2 / 3, 1 / 2, 1 / 3  # shares of the steps that they cover
FIRST_RIVALS, FEWEST_RIVALS, MOST_RIVALS = 2, 8, 14  # on rugged ground; the first come from the first scouts
RIVAL_LESSONS, RIVAL_GROWTH = 2, 1.3
RESTARTS, RESTART_LEGS = 3, (100, 150, 250)  # where there are jumps; without a race, there is one
PROMISING = 0.02  # of the stake: a scout's lead that earns a race
RIDGE = 0.03  # of the same: how far a blend of two scouts is worse than both
OUTCLASSED = 100.0  # times the same: scouts so far behind the network say nothing about the ground that it is on
MATCH = 0.01  # of the same: two starts this close agree
MOST_GAINS = 2**15  # in a scout's feedback; with more, a search without gradients finds nothing
RARE = 0.02  # of the paths
LEAD = 0.005  # of the same: that a rival needs over the first start, whose scales suit it better


@dataclass(frozen=True)
class SearchState:
    """A checkpoint of format 1 has none, and its defaults mean that there is nothing to do."""

    reach: Array | None = None  # how far each control is worth searching; None once the search has ended
    lesson: int | None = None  # the next, while the user's rule is being taught
    steps: int | None = None  # of the next stage, while the horizon grows
    spare: Policy | None = None  # linear feedback, in case the network does no better by the end of that
    units: int | None = None  # that the network may still be widened to
    clipped: bool = False  # whether the bounds must be met by clipping
    rule_losses: Array | None = None  # of the user's rule, path by path
    losses: Sequence[float] = ()  # of the first round, and then of each rival
    rivals: int | None = None  # that will run at least, once the scouts are back
    compared: bool = True  # whether there is no more need to try the gradient without feedback
    hard: bool = False  # whether it found a race, jumps or a stiff penalty

    @property
    def opening(self) -> bool:
        return self.lesson is not None or self.steps is not None

    @property
    def plain(self) -> bool:
        """Whether it ended without a need for scouts, or for another gradient."""
        return self.rivals == 0 and not (len(self.losses) or self.hard)

    @property
    def adapts(self) -> bool:
        return self.units is not None or not self.compared

    @property
    def stage(self) -> str:
        if self.opening:
            return "learning the rule" if self.steps is None else f"growing the horizon, {self.steps} steps"
        return "scouting" if self.rivals is None else f"racing start {len(self.losses) + 1}"


def is_searchable(policy: Policy) -> bool:
    """Scouts would break the promise of a network that is blind to the state, or whose slope is bounded."""
    network, gains = policy.network, policy.control_dim * len(policy.inputs)
    return gains <= MOST_GAINS and not (network.plain or network.slope_bound or network.inputs == "noise")


class Move(NamedTuple):
    policy: Policy
    state: SearchState
    softness: Softness


def _stake(loss: float, constant_loss: float) -> float:
    """What differences are measured against: the gain over the best constant, or the loss itself if that is less."""
    return min(abs(constant_loss - loss), abs(loss))


def agreed(losses: Sequence[float], constant_loss: float) -> bool:
    """Whether a second start came to about the loss of the best."""
    best, second = sorted(losses)[:2]
    return bool(second - best <= MATCH * _stake(best, constant_loss))


class Search:
    def __init__(
        self, workshop: Workshop, network: Network, constant: Array, scales: Array, rule: Graph | None
    ) -> None:
        self.workshop, self.network, self.constant, self.scales, self.rule = workshop, network, constant, scales, rule
        self._scouts: Scouts | None = None
        self._found: Array | None = None

    def fresh(self, workshop: Workshop) -> Policy:
        model = workshop.model
        return over_steps(new_policy(model.original, self.network, has_random_history(model), workshop.rng()), model)

    @cached_property
    def constant_loss(self) -> float:
        return self.workshop.loss(constant_policy(self.workshop.model, self.constant))

    def move(self, best: Policy, state: SearchState, softness: Softness) -> Move:
        self.workshop, self.network = replace(self.workshop, softness=softness), best.network
        if state.lesson is not None:
            return Move(*self._learn(best, state, state.lesson), softness)
        if state.steps is not None:
            return Move(*self._grow(best, state, state.steps), softness)
        if state.rivals is None:
            return Move(*self._scout(best, state), softness)
        unsettled = state.rivals >= FEWEST_RIVALS and not agreed([*state.losses, math.inf], self.constant_loss)
        if state.rivals and len(state.losses) <= (MOST_RIVALS if unsettled else state.rivals):
            return Move(*self._race(best, state), softness)
        return self._conclude(best, replace(state, reach=None), softness)

    def _learn(self, best: Policy, state: SearchState, lesson: int) -> tuple[Policy, SearchState]:
        workshop, rule = self.workshop, self.rule
        if rule is None:
            raise ValueError("The run was stopped while it learned the rule to start from. Give `start` again.")
        pupil = taught(workshop, best, rule, self.scales, lesson)
        done = lesson + 1 == len(LESSONS) or has_learned(workshop.loss(pupil), workshop.loss(rule), self.constant_loss)
        return pupil, replace(state, lesson=None if done else lesson + 1)

    def _grow(self, best: Policy, state: SearchState, steps: int) -> tuple[Policy, SearchState]:
        """Without a clock, so that the policy cannot learn to give up as a short horizon ends."""
        model = self.workshop.model
        policy = over_steps(grown(self.workshop, replace(best, clock=0 * best.clock), steps), model)
        if steps < model.steps:
            return policy, replace(state, steps=next_steps(self.workshop.pilot, policy, steps))
        policy = with_clock(policy, self.fresh(self.workshop).clock)
        return min(policy, state.spare or policy, key=self.workshop.loss), replace(state, steps=None, spare=None)

    def _whole_scouts(self, state: SearchState) -> Scouts:
        if self._scouts is None:
            self._scouts = Scouts(self.workshop, self.fresh(self.workshop), self.constant, cast(Array, state.reach))
        return self._scouts

    def _first_scouts(self, state: SearchState) -> tuple[Scouts, Array]:
        """The best comes first."""
        scouts = self._whole_scouts(state)
        if self._found is None:
            found = np.stack([scouts.send(orders, f"scout {i}") for i, orders in enumerate(FIRST_SCOUTS)])
            self._found = found[np.argsort(scouts.losses(found).mean(axis=1))]
        return scouts, self._found

    def _is_plain(self, best: Policy, state: SearchState) -> bool:
        """Whether the first round gained, on a smooth problem that shows no sign of a second valley."""
        workshop = self.workshop
        if workshop.smoother.jumps or (workshop.model.penalty and not self._all_but_keeps(best)):
            return False
        gained = workshop.is_worse(constant_policy(workshop.model, self.constant), workshop.losses(best))
        return gained and self._whole_scouts(state).shows_one_valley()

    def _is_rugged(self, scouts: Scouts, found: Array, gain: float) -> bool:
        """Whether a ridge parts the best scout from the best constant, or from another that is about as good.

        With one valley, no blend is worse than both its ends.
        """
        others = np.vstack([found[1:], scouts.holding(self.constant)])
        lowest, ends = scouts.losses(found[:1]).mean(), scouts.losses(others)
        if not lowest < (level := ends[-1].mean()) - RIDGE * gain:
            return False
        fair = ends.mean(axis=1) <= 2 * level - lowest
        blends = np.stack(
            [found[0] + share * (other - found[0]) for other in others[fair] for share in (0.3, 0.5, 0.7)]
        )
        with np.errstate(all="ignore"):
            rises = scouts.losses(blends) - np.repeat(ends[fair], 3, axis=0)
            return any(rise - 3 * error > RIDGE * gain for rise, error in (mean_and_error(one) for one in rises))

    def _all_but_keeps(self, policy: Policy) -> bool:
        """To the constraint."""
        return bool(np.mean(self.workshop.pilot.record(policy).shortfall > 0) < RARE)

    def _is_wary(self, best: Policy, loss: float, gain: float) -> bool:
        """Whether the first round gained while it all but kept to a constraint.

        A penalty that few paths pay slows a descent, but a scout's pupil would break it on paths too rare to train on.
        """
        gained = self.constant_loss - loss > PROMISING * gain
        return bool(self.workshop.model.penalty) and gained and self._all_but_keeps(best)

    def _scout(self, best: Policy, state: SearchState) -> tuple[Policy, SearchState]:
        if self._is_plain(best, state):
            return best, replace(state, rivals=0)
        scouts, found = self._first_scouts(state)
        loss, scouted = self.workshop.loss(best), self.workshop.loss(scouts.rule(found[0]))
        gain = _stake(min(loss, scouted), self.constant_loss)
        rivals = int(loss - scouted > PROMISING * gain and not self._is_wary(best, loss, gain))
        if scouted - loss < OUTCLASSED * gain and self._is_rugged(scouts, found, gain):
            rivals = FEWEST_RIVALS
        log.debug("The best scout: %.6g against %.6g; %d rivals", scouted, loss, rivals)
        if rivals:  # who get lessons as well as a round
            best, state = self._widened(best, state, FEWEST_UNITS)
            best = self.workshop.trained(best, SHORT_ROUND)
        return best, replace(state, losses=(self.workshop.loss(best),), rivals=rivals)

    def _rival(self, index: int, state: SearchState) -> Policy:
        """A network that learns from a scout, on its horizon, and is then trained up to the whole one."""
        whole = workshop = replace(self.workshop, name=f"rival {index}")
        steps = whole.model.steps
        if index < FIRST_RIVALS:
            scouts, found = self._first_scouts(state)
            rule = scouts.rule(found[index])
        else:
            later = index - FIRST_RIVALS
            workshop = whole.until(math.ceil(steps * LATER_HORIZONS[later % len(LATER_HORIZONS)]))
            scouts = Scouts(workshop, self.fresh(workshop), self.constant, cast(Array, state.reach))
            rule = scouts.rule(scouts.send(LATER_SCOUTS[later // 2 % len(LATER_SCOUTS)], "scout"))
        scales = cast(Array, state.reach) / 4
        policy = scaled_for(workshop, self.fresh(workshop), rule, scales, state.clipped)
        goal, constant_loss = workshop.loss(rule), workshop.loss(constant_policy(workshop.model, self.constant))
        for lesson in range(RIVAL_LESSONS):
            policy = taught(workshop, policy, rule, scales, lesson)
            if has_learned(workshop.loss(policy), goal, constant_loss):
                break
        reached = workshop.model.steps
        while reached < steps:
            policy, reached = grown(whole, policy, reached), min(math.ceil(RIVAL_GROWTH * reached), steps)
        return whole.trained(over_steps(policy, whole.model), SHORT_ROUND)

    def _race(self, best: Policy, state: SearchState) -> tuple[Policy, SearchState]:
        rival = self._rival(len(state.losses) - 1, state)
        loss = self.workshop.loss(rival)
        log.debug("Rival %d: %.6g against %.6g", len(state.losses), loss, min(state.losses))
        wins = loss < min(state.losses) and state.losses[0] - loss > LEAD * _stake(loss, self.constant_loss)
        return rival if wins else best, replace(state, losses=(*state.losses, loss))

    def _restart(self, index: int, state: SearchState) -> Policy:
        """From the best constant again, without feedback, whose noise may have led the first rounds astray."""
        workshop = replace(with_feedback(self.workshop, False), name=f"restart {index}")
        policy = initialise_scaling(workshop.pilot, self.fresh(workshop), self.constant, self.scales, state.clipped)
        for iterations in RESTART_LEGS:
            policy = workshop.trained(policy, iterations)
        return policy

    def _conclude(self, best: Policy, state: SearchState, softness: Softness) -> Move:
        """Choose the gradient for the rest of the run."""
        workshop, losses = self.workshop, state.losses
        if workshop.smoother.is_stiff(workshop.pilot, best):
            softness = replace(softness, hinge_widths=np.zeros(0))
        if workshop.smoother.jumps:
            restarts = [self._restart(index, state) for index in range(RESTARTS if state.rivals else 1)]
            best, feedback = compared(workshop, best, *restarts)
            softness = replace(softness, feedback=feedback)
            losses = (*losses, *map(workshop.loss, restarts))
        hard = bool(state.rivals) or bool(workshop.smoother.jumps) or softness.hinge_widths is not None
        return Move(best, replace(state, hard=hard, losses=losses, compared=bool(workshop.smoother.jumps)), softness)

    def _widened(self, best: Policy, state: SearchState, units: int) -> tuple[Policy, SearchState]:
        """To so many units, if it has fewer and may have more."""
        if state.units is None or best.network.hidden >= units:
            return best, state
        self.network = replace(best.network, hidden=units)
        return widened(best, self.fresh(self.workshop)), replace(
            state, units=None if units == state.units else state.units
        )

    def adapt(self, best: Policy, state: SearchState, softness: Softness, gains: Gains) -> Move:
        """Between rounds: widen a network that needs it, and try without feedback if its paths are chaotic."""
        workshop = replace(self.workshop, softness=softness)
        if state.units is not None:
            best, state = self._widened(best, state, needed_units(workshop.pilot, best, state.units, gains))
        if state.compared or not is_chaotic(workshop, best):
            return Move(best, state, softness)
        best, feedback = compared(workshop, best)
        return Move(best, replace(state, hard=True, compared=True), replace(softness, feedback=feedback))
