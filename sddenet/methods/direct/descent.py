"""Gradient descent on a policy, from one iteration to the next, with a review now and then."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sddenet.engine import new_engine
from sddenet.evaluation.divergence import explain
from sddenet.kernels.rollout import controls
from sddenet.methods.calibration import initialise_scaling, restandardise
from sddenet.methods.constant import best_constant
from sddenet.methods.method import Context, restored
from sddenet.methods.pilot import Pilot
from sddenet.methods.precision import needs_float64
from sddenet.methods.stepper import Stepper
from sddenet.model.sampling import Sampler, fixed_history, generator
from sddenet.model.traced import Model
from sddenet.optimisers.adam import clipped_adam, textbook_adam
from sddenet.optimisers.schedule import FIRST_ROUND
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy, new_policy
from sddenet.results.result import CurvePoint
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError

from .settings import Settings
from .validation import Validation

SETBACKS = 3  # rounds that may end worse than they began; each halves the rate
RETREATS = 3  # times that a diverging run goes back and cuts its rate to a third, before it gives up


@dataclass
class DescentState:
    """What a checkpoint holds, beside the stepper's own state. These names are the file format."""

    best: Policy  # of the finished rounds
    good: Policy  # the latest that was finite on every validation path
    constant: Array  # the best constant control
    scales: Array | None = None  # of its components
    start_loss: float = math.nan
    iteration: int = 0
    reviewed: int = 0  # the iteration of the last review
    skipped: int = 0  # batches that were not finite, up to then
    retreats: int = 0
    setbacks: int = 0
    revived: int = 0
    levelled_off: bool | None = None
    done: bool = False
    widened: bool = False  # whether float32 gave way to float64


class Descent:
    """Call `start` or `restore` first."""

    state: DescentState
    stepper: Stepper
    curve: tuple[CurvePoint, ...] = ()

    def __init__(self, model: Model, settings: Settings, context: Context) -> None:
        self.model, self.settings, self.context, self.schedule = model, settings, context, settings.schedule
        self._validations: dict[str, Validation] = {}

    @property
    def dtype(self) -> str:
        return "float64" if self.state.widened else self.settings.dtype

    @property
    def validation(self) -> Validation:
        if self.dtype not in self._validations:
            self._validations[self.dtype] = Validation(
                self.model, replace(self.settings, dtype=self.dtype), self.context
            )
        return self._validations[self.dtype]

    @cached_property
    def pilot(self) -> Pilot:
        return Pilot(self.model, self.settings.seed, self.settings.risk, self.context.poll)

    def start(self, start: Network | Policy) -> None:
        model, policy = self.model, start
        if isinstance(policy, Network):
            policy = new_policy(model, policy, fixed_history(model) is None, generator(self.settings.seed, "weights"))
        # Before the pilots, refuse a policy that does not fit the problem or the memory.
        new_engine(model, policy, self.context.device, self.settings.dtype, self.settings.batch_size, training=True)
        constant, scales = best_constant(self.pilot)
        if isinstance(start, Network) and not policy.network.plain:
            policy = initialise_scaling(self.pilot, policy, constant, scales)
        self.state = DescentState(policy, policy, constant, scales)
        self._check_precision(policy)
        self._begin(policy)
        watch = self.validation.curve
        with np.errstate(all="ignore"):
            self.state.start_loss = float(watch.losses(watch.run(self.stepper.engine)).mean())
        self._revive()
        self.curve = (self.validation.point(0, watch.run(self.stepper.engine)),)

    def checkpoint(self) -> dict[str, Any]:
        return vars(self.state) | self.stepper.state()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.state = restored(DescentState, checkpoint)
        self.stepper = self._new_stepper(checkpoint["current"], self.state.reviewed)
        self.stepper.restore(checkpoint)

    def _new_stepper(self, policy: Policy, iteration: int) -> Stepper:
        """For the round of that iteration. The paper has textbook Adam, and no antithetic pairs."""
        settings, context, paper = self.settings, self.context, self.settings.preset is not None
        batch = settings.batch_size * self.schedule.batch_factor(self.schedule.round_at(iteration))
        sampler = Sampler(self.model, settings.seed, "train", self.dtype, paired=not paper)
        return Stepper(
            sampler, policy, context.device, batch, textbook_adam if paper else clipped_adam,
            risk=settings.risk, ranks=context.ranks, poll=context.poll,
        )  # fmt: skip

    def _check_precision(self, policy: Policy) -> None:
        if self.dtype == "float32" and self.settings.preset is None:
            self.state.widened = self.context.ranks.on_first(lambda: needs_float64(self.pilot, policy))

    def _begin(self, policy: Policy) -> None:
        """A fresh optimiser, with the risk's level set from the validation paths."""
        # Pilots may round differently on different machines, and the ranks must hold the same weights.
        shared = self.context.ranks.on_first(lambda: replace(policy, problem=None))
        self.stepper = self._new_stepper(shared, self.state.iteration)
        if risk := self.settings.risk:
            sample = self.model.sign * self.validation.curve.run(self.stepper.engine).objective
            if len(sample := sample[np.isfinite(sample)]):
                self.stepper.level[...], self.stepper.spread = risk.level(sample), float(sample.std())

    @property
    def planned(self) -> int:
        """The run's length, or if that is automatic, the end of this round."""
        state = self.state
        return self.schedule.iterations or (
            state.iteration if state.done else self.schedule.round_at(state.reviewed).stop
        )

    @property
    def policy(self) -> Policy:
        return replace(self.state.best if self.state.done else self.stepper.policy, problem=self.model.problem)

    def advance(self) -> bool:
        """One iteration, or the review that is due. Returns whether that added a point to the curve."""
        state, span = self.state, self.schedule.round_at(self.state.reviewed)
        if state.iteration == min(state.reviewed + self.schedule.check_every(span), span.stop):
            return self._review(span)
        rate = self.schedule.rate(state.iteration, span) / 3**state.retreats / 2**state.setbacks
        self.stepper.step(state.iteration, rate)
        state.iteration += 1
        return False

    def _review(self, span: range) -> bool:
        """Validate, and judge a round that has ended. If this is cut short, it leaves no trace."""
        state, stepper, curve = self.state, self.stepper, self.curve
        self.state, skipped = replace(state), int(stepper.optimiser.skipped)
        try:
            self._check(skipped, self.schedule.check_every(span))
            if state.iteration == span.stop:
                self._end_round(span)
        except BaseException:
            self.state, self.stepper, self.curve = state, stepper, curve
            raise
        stepper.optimiser.skipped[...] = 0
        self.state.skipped, self.state.reviewed = state.skipped + skipped, state.iteration
        return self.curve is not curve

    def _check(self, skipped: int, interval: int) -> None:
        """Go on, go back or give up. A short last interval is not held to a stricter count than a whole one."""
        state = self.state
        going_on = state.iteration < self.schedule.ends[-1]
        if 2 * skipped <= min(interval, state.iteration):
            scores = self.validation.curve.run(self.stepper.engine)
            self.curve += (self.validation.point(state.iteration, scores),)
            if scores.finite.all():
                state.good = self.stepper.policy
            if going_on:
                self._revive()
        elif going_on and state.retreats < RETREATS and self.settings.preset is None:
            state.retreats += 1
            self._begin(state.good)
        else:
            raise DivergenceError(
                f"Training diverged by iteration {state.iteration:,}: {skipped} of the last "
                f"{state.iteration - state.reviewed} batches were not finite. In one, {self._cause()}. {REMEDY}"
            )

    def _cause(self) -> str:
        stepper, latest = self.stepper, range(self.state.iteration - 1, self.state.reviewed - 1, -1)[:8]
        causes = (explain(stepper.engine, stepper.sampler, range(stepper.batch), i, stepper.batch) for i in latest)
        return next(filter(None, causes), "the paths were finite, but the gradient through them was not")

    def dead_outputs(self, policy: Policy) -> Array:
        """The ReLU outputs that are at their bound on every pilot path, and so get no gradient."""
        relu = policy.outputs.maps == controls.RELU
        return relu & (self.pilot.record(policy).u == policy.outputs.offset).all(axis=(0, 1)) if relu.any() else relu

    def _revive(self) -> None:
        """Flip the sign of a dead output's weights, which a Glorot draw was as likely to give."""
        if controls.RELU not in self.state.best.outputs.maps:
            return
        # A lone output that still has momentum is alive, which spares a pilot.
        if self.model.m == 1 and float(abs(self.stepper.optimiser.state()["mean"][-1])) > 1e-12:
            return
        policy = self.stepper.policy
        if (dead := self.dead_outputs(policy)).any():
            policy.weights["output"][dead] *= -1
            self.state.revived += 1
            self._begin(policy)

    def _end_round(self, span: range) -> None:
        state, policy, schedule = self.state, self.stepper.policy, self.schedule
        if schedule.steps:
            judgement = self.validation.judge_curve(self.curve, self.stepper.engine)
        else:
            effort = len(span) * schedule.batch_factor(span)
            judgement = self.validation.judge_round(state.best, policy, effort, state.start_loss)
        state.levelled_off = judgement.levelled_off
        if not judgement.worse:
            state.best = policy
        elif not judgement.levelled_off:
            state.setbacks += 1
        settled = (judgement.levelled_off and span.start > FIRST_ROUND) or state.setbacks > SETBACKS
        state.done = state.iteration == schedule.ends[-1] or (schedule.iterations is None and settled)
        if not state.done:
            fixed = policy.network.plain or policy.network.slope_bound  # a bound goes by the scales
            self._check_precision(state.best)
            self._begin(state.best if fixed else restandardise(self.pilot, state.best))
