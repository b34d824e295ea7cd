"""Gradient descent on a policy, from one iteration to the next, with a review now and then."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.foresight import foresee
from sddenet.evaluation.divergence import explain
from sddenet.methods.calibration import held_at, restandardise
from sddenet.methods.method import Context, restored
from sddenet.methods.pilot import Pilot
from sddenet.methods.precision import needs_float64
from sddenet.methods.stepper import Stepper
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.optimisers import OPTIMISERS, Choice
from sddenet.optimisers.adam import textbook_adam
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy, constant_policy
from sddenet.results.result import CurvePoint
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError

from .revival import revived
from .search import Move, Search, SearchState, is_searchable
from .settings import Settings
from .smoothing import Smoother, Softness
from .starts import Start, first_policy, footing, opened
from .state import DescentState
from .thinning import first_batch
from .trimming import trimmed
from .validation import Round, Validation
from .widening import Gains, crawls
from .workshop import Workshop

WILD = 3.0  # times the loss's size: once SOAP makes it this much worse than at the start, Adam takes over again
SETBACKS = 3  # rounds that may end worse than they began; each halves the rate
RETREATS = 3  # times that a diverging run goes back and cuts its rate to a third, before it gives up


class Descent:
    """Call `start` or `restore` first."""

    state: DescentState
    stepper: Stepper
    curve: tuple[CurvePoint, ...] = ()
    search_state, softness = SearchState(), Softness()

    def __init__(self, model: Model, settings: Settings, context: Context, start: Start) -> None:
        self.model, self.settings, self.context, self.schedule = model, settings, context, settings.schedule
        self.given, self.smoother = start, Smoother(model)
        self.workshop = Workshop(
            model,
            settings,
            context.device.host,
            context.poll,
            self.smoother,
            Softness(),
            "search",
            context.device.for_scoring,
        )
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

    @property
    def pilot(self) -> Pilot:
        return self.workshop.pilot

    @cached_property
    def search(self) -> Search:
        state = self.state
        return Search(self.workshop, state.best.network, state.constant, cast(Array, state.scales), self.given.rule)

    @property
    def full_network(self) -> Network:
        """With the units that it may yet be widened to."""
        network = self.state.best.network
        return replace(network, hidden=self.search_state.units or network.hidden)

    def start(self, first: Network | Policy) -> None:
        settings, policy, units = self.settings, first, None
        if isinstance(policy, Network):
            policy, units = first_policy(self.workshop, policy, self.given, bool(self.smoother.jumps))
        self._foresee(policy, units)
        # Before the pilots, refuse a policy that does not fit the problem or the memory.
        new_engine(self.model, policy, self.context.device, settings.dtype, settings.batch_size, training=True)
        found = footing(self.workshop, may_grow=not policy.network.plain)
        scales = found.scales
        if isinstance(first, Network) and not first.plain:
            if found.pilot.model.steps < self.model.steps:
                policy, units = first_policy(self.workshop, first, self.given, troubled=True)
            policy, scales, search_state = opened(self.workshop, policy, self.given, found)
            self.search_state = replace(search_state, units=units)
        optimiser, even = settings.optimiser, settings.preset is None
        self.state = DescentState(policy, policy, found.constant, scales, optimiser=optimiser, even=even)
        self.state.gentle = self.given.constant is not None
        self._open(policy)

    def _foresee(self, policy: Policy, units: int | None) -> None:
        settings, context, schedule = self.settings, self.context, self.schedule
        factors = [self._batch_factor(schedule.round_at(end - 1), noisy=False) for end in schedule.ends]
        batches = [math.ceil(settings.batch_size * factor / context.ranks.size) for factor in factors]
        foresee(self.model, policy, context.device, settings.dtype, batches, units)

    def _open(self, policy: Policy) -> None:
        """Make this the policy at iteration 0."""
        if not self.search_state.opening:
            self._check_precision(policy)
        self._begin(policy)
        watch = self.validation.curve
        scores = watch.run(self.stepper.engine)
        with np.errstate(all="ignore"):
            self.state.start_loss = float(watch.losses(scores).mean())
        if self._revive():
            scores = watch.run(self.stepper.engine)
        self.curve = (self.validation.point(0, scores),)

    def checkpoint(self) -> dict[str, Any]:
        return (
            vars(self.state)
            | self.stepper.state()
            | {"search": vars(self.search_state), "softness": vars(self.softness)}
        )

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.state = restored(DescentState, checkpoint)
        self.search_state = restored(SearchState, checkpoint.get("search", {}))
        self.softness = restored(Softness, checkpoint.get("softness", {}))
        self.stepper = self._new_stepper(checkpoint["current"], self.state.reviewed)
        self.stepper.restore(checkpoint)

    def _batch_factor(self, span: range, noisy: bool) -> float:
        return self.schedule.batch_factor(span, bool(self.smoother.jumps), noisy and not self.search_state.hard)

    def _optimiser(self, iteration: int) -> Choice:
        return OPTIMISERS["adam" if self.state.gentle and iteration < self.schedule.ends[0] else self.state.optimiser]

    def _new_stepper(self, policy: Policy, iteration: int) -> Stepper:
        """For the round of that iteration. The paper has textbook Adam, and independent paths."""
        settings, context, paper = self.settings, self.context, self.settings.preset is not None
        sampler = Sampler(self.model, settings.seed, "train", self.dtype, paired=not paper, even=self.state.even)
        factor = self._batch_factor(self.schedule.round_at(iteration), self.state.noisy)
        batch = math.ceil(first_batch(settings.batch_size, sampler) * factor)
        new_optimiser = textbook_adam if paper else self._optimiser(iteration).new
        return Stepper(
            self.smoother.smoothed(self.model, self.softness), sampler, policy, context.device, batch, new_optimiser,
            risk=settings.risk, ranks=context.ranks, poll=context.poll,
        )  # fmt: skip

    def _check_precision(self, policy: Policy) -> None:
        if self.dtype == "float32" and self.settings.preset is None:
            self.state.widened = self.context.ranks.on_first(lambda: needs_float64(self.pilot, policy))

    def _sharpened(self, policy: Policy) -> Softness:
        if self.settings.preset or not (self.smoother.jumps or self.softness.hinge_widths is not None):
            return self.softness
        sharpness = self.schedule.sharpness(self.state.iteration)
        return self.context.ranks.on_first(
            lambda: self.smoother.sharpened(self.softness, self.pilot, policy, sharpness)
        )

    def _begin(self, policy: Policy) -> None:
        """A fresh optimiser, with the risk's level set from the validation paths."""
        # Pilots may round differently on different machines, and the ranks must hold the same weights.
        shared = self.context.ranks.on_first(lambda: replace(policy, problem=None))
        self.softness = self._sharpened(shared)
        self.stepper = self._new_stepper(shared, self.state.iteration)
        self.stepper.set_level(self.validation.curve)

    def _narrow_slopes(self) -> None:
        if (softness := self._sharpened(self.stepper.policy)) is not self.softness:
            self.softness, saved = softness, self.stepper.state()
            self.stepper = self._new_stepper(saved["current"], self.state.iteration)
            self.stepper.restore(saved)

    def _rate(self, iteration: int, span: range) -> float:
        pace = self._optimiser(iteration).pace
        return pace * self.schedule.rate(iteration, span) / 3.0**self.state.retreats / 2.0**self.state.setbacks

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
        """One iteration, or the review or the search's move that is due. Returns whether the curve has a new point."""
        if self.searching:
            self._move()
            return False
        state, span = self.state, self.schedule.round_at(self.state.reviewed)
        if state.iteration >= min(state.reviewed + self.schedule.check_every(span), span.stop):
            return self._review(span)
        self.stepper.step(state.iteration, self._rate(state.iteration, span))
        state.iteration += 1
        return False

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Work that is cut short leaves no trace."""
        before = self.state, self.stepper, self.curve, self.search_state, self.softness
        self.state = replace(self.state)
        try:
            yield
        except BaseException:
            self.state, self.stepper, self.curve, self.search_state, self.softness = before
            raise

    @property
    def searching(self) -> bool:
        """The opening comes before the first round, and the race after the rough ones, or once a start proves flat."""
        due = self.state.reviewed >= self.schedule.rough_end or self.state.flat
        racing = due and self.search_state.reach is not None
        return self.search_state.opening or (racing and not self.state.done)

    def _make(self, move: Callable[[Policy, SearchState, Softness], Move]) -> None:
        def made() -> Move:
            with np.errstate(all="ignore"):  # a search tries policies under which the paths overflow
                outcome = move(self.state.best, self.search_state, self.softness)
            return outcome._replace(policy=replace(outcome.policy, problem=None))

        self.state.best, self.search_state, self.softness = self.context.ranks.on_first(made)

    def _move(self) -> None:
        with self._all_or_nothing():
            opening = self.search_state.opening
            self._make(self.search.move)
            self.state.good = self.state.best
            if opening and not self.search_state.opening:
                self._open(self.state.best)
            elif not self.searching:
                self._next_round()

    def _review(self, span: range) -> bool:
        """Validate, and judge a round that has ended."""
        stepper, curve, skipped = self.stepper, self.curve, int(self.stepper.optimiser.skipped)
        with self._all_or_nothing():
            self._check(skipped, self.schedule.check_every(span))
            if self.state.iteration >= span.stop:
                self._end_round(span)
        stepper.optimiser.skipped[...] = self.stepper.optimiser.skipped[...] = 0
        self.state.skipped, self.state.reviewed = self.state.skipped + skipped, self.state.iteration
        return self.curve is not curve

    def _check(self, skipped: int, interval: int) -> None:
        """Go on, go back or give up. A short last interval is not held to a stricter count than a whole one."""
        state = self.state
        going_on = state.iteration < self.schedule.ends[-1]
        finite = 2 * skipped <= min(interval, state.iteration)
        state.flat = not self.stepper.optimiser.state()["square"].sum()  # CuPy would compile `any` for seconds
        scores = self.validation.curve.run(self.stepper.engine)
        point = self.validation.point(state.iteration, scores)
        if finite and going_on and state.optimiser != "adam" and self._is_wild(point):
            state.optimiser = "adam"
            self._begin(state.best)
        elif finite:
            self.curve += (point,)
            if scores.finite.all():
                state.good = self.stepper.policy
            if going_on:
                self._revive()
                self._narrow_slopes()
        elif going_on and state.retreats < RETREATS and self.settings.preset is None:
            state.retreats, state.optimiser = state.retreats + 1, "adam"
            self._begin(state.good)
        else:
            raise DivergenceError(
                f"Training diverged by iteration {state.iteration:,}: {skipped} of the last "
                f"{state.iteration - state.reviewed} batches were not finite. In one, {self._cause()}. {REMEDY}"
            )

    def _is_wild(self, point: CurvePoint) -> bool:
        losses = [self.model.sign * one.objective + one.penalty for one in (*self.curve, point)]
        return not losses[-1] - losses[0] <= WILD * max(abs(losses[0]), abs(min(losses[:-1])))

    def _cause(self) -> str:
        stepper, latest = self.stepper, range(self.state.iteration - 1, self.state.reviewed - 1, -1)[:8]
        causes = (explain(stepper.engine, stepper.sampler, range(stepper.batch), i, stepper.batch) for i in latest)
        return next(filter(None, causes), "the paths were finite, but the gradient through them was not")

    def _revive(self) -> bool:
        if policy := revived(self.pilot, self.stepper):
            self.state.revived += 1
            self._begin(policy)
        return policy is not None

    def may_end(self, span: range) -> bool:
        """Whether the run may end with this round, before its longest."""
        sharp = not self.softness.applies or self.schedule.sharpness(span.stop) == 1
        return self.schedule.iterations is None and span.stop > self.schedule.rough_end and sharp

    def _end_round(self, span: range) -> None:
        state, policy, schedule = self.state, self.stepper.policy, self.schedule
        automatic, last = schedule.iterations is None, state.iteration >= schedule.ends[-1]
        may_end = last or self.may_end(span)
        if schedule.steps:
            judgement = self.validation.judge_curve(self.curve, self.stepper.engine)
        else:
            effort = len(span) * self._batch_factor(span, state.noisy)
            round_ = Round(effort, self.search_state.hard, may_end, automatic and last, state.sure_gain)
            judgement = self.validation.judge_round(state.best, policy, state.start_loss, round_)
        state.crawling = crawls(state.sure_gain, judgement.sure_gain)
        state.levelled_off, state.sure_gain, state.far = judgement.levelled_off, judgement.sure_gain, judgement.far
        if automatic and span.stop == schedule.rough_end:
            state.noisy = judgement.noisy
        state.travel = sum(self._rate(iteration, span) for iteration in span)
        if not judgement.worse:
            state.best = policy
        elif not judgement.levelled_off:
            state.setbacks += 1
        if last or (may_end and judgement.levelled_off) or (automatic and state.setbacks > SETBACKS):
            self._end()
        else:
            self._next_round()

    def _end(self) -> None:
        state = self.state
        state.done = True
        if not state.best.network.plain:
            state.best, state.held = self.context.ranks.on_first(self._final_policy)

    def _final_policy(self) -> tuple[Policy, bool]:
        """And whether that is the best constant, because it beat the trained one."""
        best = self.state.best
        if self.state.setbacks and self.smoother.jumps and is_searchable(best):
            best = trimmed(self.workshop, best, self.dtype)
        constant = self.state.constant
        if self.workshop.is_worse(best, self.workshop.losses(constant_policy(self.model, constant))):
            return held_at(best, constant), True
        return best, False

    @property
    def _settled_early(self) -> bool:
        """Whether the last rough round has levelled off already, on a problem in which the search found no trouble."""
        state, schedule = self.state, self.schedule
        due = schedule.iterations is None and state.iteration == schedule.rough_end
        return due and bool(state.levelled_off) and self.search_state.plain

    def _next_round(self) -> None:
        iteration, rough_end = self.state.iteration, self.schedule.rough_end
        if iteration >= rough_end and self.search_state.adapts and not self.searching:
            lasting = iteration > rough_end or self.state.levelled_off is False or self.search_state.hard
            self._make(partial(self.search.adapt, gains=Gains(lasting, self.state.crawling, self.state.far)))
            if self._settled_early:
                self._end()
                return
        best = self.state.best
        fixed = best.network.plain or best.network.slope_bound  # a bound goes by the scales
        self._check_precision(best)
        self._begin(best if fixed else restandardise(self.pilot, best))
