"""Finding the penalty at which a policy just keeps to its constraint, or to its `chance` of breaking it.

Short descents, the *legs*, go on from one another under penalties that close in on it. Once one policy is a little too
safe and one a little too bold, a blend of their weights meets the target.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from sddenet.evaluation.intervals import mean_and_error
from sddenet.evaluation.scorer import Scorer
from sddenet.methods.pilot import Pilot
from sddenet.methods.stepper import Stepper
from sddenet.model.traced import Model
from sddenet.optimisers import OPTIMISERS
from sddenet.policies.policy import Policy, constant_policy
from sddenet.support.checks import Array
from sddenet.tracing.interpret import values_on_paths
from sddenet.tracing.slopes import hinge_of

from .workshop import Workshop

log = logging.getLogger("sddenet")

# Without a `chance`, a constraint is met if this share of the paths breaks it, or if the paths ride on it, and their
# worst breach is this share of its margin's size.
RARE, SLIGHT, RIDING = 1e-3, 1e-3, 0.05
STIFFNESS = 30.0  # of a first penalty: the cost of a breach of the margin's size throughout, over what is at stake
MOST_LEGS, LEG_ITERATIONS = 14, 400
CROSSINGS = 4  # of the target, after which the legs end. Each makes their steps smaller.
LEAST_GAIN = 0.5
LEG_RATE = 0.2  # of the peak rate
BATCH_BREACHES, FEWEST_IN_BATCH, MOST_IN_BATCH = 8, 256, 4096
MEASURED_BREACHES, FEWEST_MEASURED, MOST_MEASURED_STEPS = 2000, 2**13, 2**23
ELASTICITY = 2.0  # a guess: the breaches fall with this power of the penalty
SHORTEST_MOVE, LONGEST_MOVE = 0.1, math.log(5)  # of the penalty's logarithm
SLACK = -0.7  # an excess below which the constraint may cost nothing
BLENDS = 6


class Measure(NamedTuple):
    excess: float  # the logarithm of the breaches over their target
    costs: Array


@dataclass(frozen=True)
class PriceState:
    penalty: float
    excess: float = math.nan  # of the latest policy; NaN until it is measured
    legs: int = 0
    crossings: int = 0
    safe: Policy | None = None  # the latest that met the target
    safe_excess: float = -math.inf
    bold: Policy | None = None  # the latest that missed it
    bold_excess: float = math.inf
    done: bool = False


def _breaches(pilot: Pilot, policy: Policy) -> Array:
    """Minus the constraint's margins at t_1 to the horizon, (times, paths, size)."""
    model, leaves = pilot.model, pilot.leaves(policy)
    during, at_end = (hinge_of(node) for node in (model.stated.step.shortfall, model.stated.end.shortfall))
    if during is None or at_end is None:
        return np.zeros((1, 1, 1))
    nodes = [(k, (at_end if k == model.steps else during).args[0]) for k in range(1, model.steps + 1)]
    with np.errstate(all="ignore"):
        found = [values_on_paths(node, k, lambda leaf, k=k: leaves(k, leaf)) for k, node in nodes]  # type: ignore[misc]
    return np.nan_to_num(np.stack(np.broadcast_arrays(*found)), posinf=0.0, neginf=0.0)


def _sizes(breaches: Array) -> Array:
    sizes = np.sqrt(np.mean(breaches**2, axis=(0, 1)))
    return np.where(sizes > 0, sizes, 1.0)


def first_penalty(pilot: Pilot) -> float:
    """A guess from what a few constant controls put at stake. It errs high, so that a search goes round an obstacle."""
    model = pilot.model
    if model.problem.penalty:
        return float(model.problem.penalty)
    with np.errstate(invalid="ignore"):
        middle = (model.low + model.high) / 2
    middle = np.where(np.isfinite(middle), middle, np.clip(0, model.low, model.high))
    ends = (np.where(np.isfinite(bound), bound, middle + side) for bound, side in ((model.low, -1), (model.high, 1)))
    with np.errstate(all="ignore"):
        tried = [(control, pilot.losses(control)) for control in (middle, *ends)]
    finite = [(control, losses) for control, losses in tried if np.isfinite(losses).all()]
    if not finite:
        return 1.0  # the pilots will say why
    means = [losses.mean() for _, losses in finite]
    stake = float(max(np.ptp(means), np.median([losses.std() for _, losses in finite])) or abs(means[0]) or 1.0)
    if model.members.chance is not None:
        return stake / math.sqrt(model.members.chance)
    size = float(_sizes(_breaches(pilot, constant_policy(model, finite[0][0]))).min())
    per_unit_of_time = model.stationary and not model.members.discount
    return STIFFNESS * stake / (size * (1.0 if per_unit_of_time else model.horizon))


def _loosened(policy: Policy) -> Policy:
    """The same function, with gains that let it travel. A descent lowers those of controls that hardly vary."""
    factor = np.maximum(LEAST_GAIN / policy.outputs.gain, 1.0)
    changed = replace(policy, weights=policy.weights | {"output": policy.weights["output"] / factor[:, None]})
    return changed.with_outputs(gain=factor * policy.outputs.gain)


class Pricing:
    """`workshop` is the descent's, whose model has the penalty that the search starts from."""

    def __init__(self, workshop: Workshop, dtype: str) -> None:
        self.workshop, self.model, self.dtype = workshop, workshop.model, dtype
        self.target = self.model.members.chance or RARE
        wanted = min(MEASURED_BREACHES / self.target, MOST_MEASURED_STEPS / self.model.steps)
        paths, sampler = max(int(wanted) // 2 * 2, FEWEST_MEASURED), workshop.sampler("pricing", "float64")
        self.scorer = Scorer(self.model, sampler, paths, workshop.device, workshop.settings.risk, poll=workshop.poll)
        self.margin = 1 / math.sqrt(max(self.target * paths, 16))  # the aim lies a standard error below the target

    def measure(self, policy: Policy) -> Measure:
        scores = self.scorer.run(self.scorer.engine(policy))
        if not scores.finite.all():
            return Measure(math.inf, np.full(self.scorer.paths, math.inf))
        share = max(float(np.mean(scores.shortfall > 0)), 0.5 / self.scorer.paths)
        ratio = share / self.target
        if self.model.members.chance is None and share > RIDING:
            breaches = _breaches(self.workshop.pilot, policy)
            worst = np.maximum(breaches / _sizes(breaches), 0).max(axis=(0, 2))
            ratio = min(ratio, max(float(worst.mean()), 1e-12) / SLIGHT)
        return Measure(math.log(ratio) + self.margin, self.scorer.costs(scores))

    def _leg(self, policy: Policy, state: PriceState) -> Policy:
        workshop, settings = self.workshop, self.workshop.settings
        softness = workshop.smoother.sharpened(workshop.softness, workshop.pilot, policy, 1.0)
        model: Model = workshop.smoother.smoothed(self.model.priced(state.penalty), softness)
        wanted = BATCH_BREACHES / self.target if self.model.members.chance else 0
        batch = max(2 * int(np.clip(wanted, FEWEST_IN_BATCH, MOST_IN_BATCH) // 2), settings.batch_size)
        new_optimiser, pace = OPTIMISERS[settings.optimiser]
        sampler = workshop.sampler(f"leg {state.legs}", self.dtype, even=True)
        stepper = Stepper(
            model, sampler, policy, workshop.device, batch, new_optimiser, risk=settings.risk, poll=workshop.poll
        )
        stepper.set_level(workshop.pilot.scorer)
        iterations = min(LEG_ITERATIONS, settings.schedule.iterations or LEG_ITERATIONS)
        stepper.descend(iterations, pace * LEG_RATE * settings.schedule.peak / (1 + state.crossings))
        return stepper.policy

    def _noted(self, policy: Policy, state: PriceState, excess: float) -> PriceState:
        log.debug("Leg %d: penalty %.4g, breaches %.3g times the target", state.legs, state.penalty, math.exp(excess))
        state = replace(state, crossings=state.crossings + (excess * state.excess < 0))
        if excess <= 0:
            return replace(state, excess=excess, safe=policy, safe_excess=excess)
        return replace(state, excess=excess, bold=policy, bold_excess=excess)

    def _blend(self, state: PriceState) -> Policy:
        """The boldest blend that is found to meet the target, by false position on the breaches."""
        safe, bold = cast(Policy, state.safe), cast(Policy, state.bold)
        (near, below), (far, above), best = (0.0, state.safe_excess), (1.0, state.bold_excess), safe
        for _ in range(BLENDS):
            if below > -self.margin / 2:
                break
            share = near + (far - near) * float(np.clip((below + self.margin / 4) / (below - above), 0.1, 0.9))
            blend = safe.with_weights((1 - share) * safe.flat_weights() + share * bold.flat_weights())
            if (excess := self.measure(blend).excess) <= 0:
                near, below, best = share, excess, blend
            else:
                far, above = share, excess
        return best if self.measure(best).costs.mean() <= self.measure(safe).costs.mean() else safe

    def move(self, policy: Policy, state: PriceState) -> tuple[Policy, PriceState]:
        """One measurement, one leg, or the final blend."""
        if math.isnan(state.excess):
            policy = _loosened(policy)
            return policy, self._noted(policy, state, self.measure(policy).excess)
        if state.legs == MOST_LEGS or state.crossings == CROSSINGS:
            found = self._blend(state) if state.safe and state.bold else state.safe or policy
            return found, replace(state, done=True)
        length = np.clip(abs(state.excess) / ELASTICITY / (1 + state.crossings / 2), SHORTEST_MOVE, LONGEST_MOVE)
        change = math.copysign(length, state.excess)
        moved = replace(state, penalty=state.penalty * math.exp(change), legs=state.legs + 1)
        trained = self._leg(policy, moved)
        after = self.measure(trained)
        if after.excess == math.inf:
            return policy, replace(state, legs=moved.legs)
        if max(state.excess, after.excess) < SLACK and state.legs:
            gain, error = mean_and_error(self.measure(policy).costs - after.costs, self.scorer.sampler.bundle)
            if gain <= 2 * error:  # the constraint costs nothing
                return policy, replace(state, done=True)
        return trained, self._noted(trained, moved, after.excess)
