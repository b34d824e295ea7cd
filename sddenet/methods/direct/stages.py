"""Descents in a row, for problems that leave something to be found: a long enough window, enough members, or a penalty.

Any other problem has one descent, on its own model.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from sddenet.evaluation.long_runs import check_risk
from sddenet.evaluation.settling import Probe, Window, first_steps
from sddenet.methods.calibration import held_at
from sddenet.methods.method import Context, restored
from sddenet.methods.pilot import Pilot
from sddenet.model.traced import LONGEST_RUN, Model
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy
from sddenet.results.result import Result

from .descent import Descent
from .pricing import PriceState, Pricing, first_penalty
from .settings import Settings
from .starts import Start
from .thinning import FIRST_MEMBERS, GROWTH, members_from, misleads, thinned

RESTARTS = 3
# Of the objective: a window that errs by less does not mislead the policy. It is cheaper to lengthen it early.
EARLY_PRECISION, LATE_PRECISION = 0.01, 0.02
FAR, SLIGHT_GAIN = 4, 0.01  # a long run, in windows; and a gain, as a share of the objective
LONGEST_GROWTH = 16  # of the window, from one descent to the next
HOPELESS = 30.0  # with breaches this many times their target, training starts again under as many times the penalty

FOUND = "Training found a penalty of {:.3g}, which the figures above leave out."
LENGTHENED = "The problem takes longer than its horizon to settle, so training ran on {:,} steps at a time."
SHORT_WINDOW = "The horizon is too short for the problem to settle, which may bias the policy. Give it more `steps`."
THINNED = "Training ran on populations of {:,}."
TOO_FEW = "Training ran on populations of {:,}, which behave unlike the problem's own. Leave out `iterations`."
UNMET = (
    "No penalty made the policy keep to the constraint{}. Check that it can be met, "
    "or give a rule that meets it as `start`."
)


@dataclass(frozen=True)
class StageState:
    steps: int
    penalty: float  # of the descent
    goes_on: bool = False  # whether the run began from a trained policy
    restarts: int = 0
    previewed: bool = False  # whether the window was checked after this descent's rough rounds
    settled: bool | None = None  # whether the window is long enough, once that has been checked for the last time
    members: int = 0  # of the descent's populations, if those are smaller than the problem's
    enough: bool | None = None  # whether they are, once that has been checked


class Stages:
    """Call `start` or `restore` first. `descent` is the latest."""

    descent: Descent
    state: StageState
    price: PriceState | None = None

    def __init__(self, model: Model, settings: Settings, context: Context, origin: Start) -> None:
        check_risk(model, settings.risk)
        self.model, self.settings, self.context, self.origin = model, settings, context, origin
        self.probe = Probe(settings.seed, context.device, poll=context.poll)

    def _model(self, state: StageState) -> Model:
        model = thinned(self.model.over(state.steps) if self.model.stationary else self.model, state.members)
        return model.priced(state.penalty) if model.finds_penalty else model

    def _begin(self, state: StageState, first: Network | Policy, origin: Start) -> None:
        descent = Descent(self._model(state), self.settings, self.context, origin)
        descent.start(first.on(descent.model) if isinstance(first, Policy) else first)
        self.descent, self.state = descent, state
        self.price = PriceState(state.penalty) if self.model.finds_penalty else None

    def start(self, first: Network | Policy) -> None:
        members = members_from(self.model, FIRST_MEMBERS) % self.model.population
        model, penalty = thinned(self.model, members), self.model.penalty
        steps = first_steps(model) if model.stationary else model.steps
        if model.finds_penalty:
            pilot = Pilot(
                model.over(steps),
                self.settings.seed,
                self.settings.risk,
                self.context.poll,
                self.context.device.threads,
            )
            penalty = self.context.ranks.on_first(lambda: first_penalty(pilot))
        self._begin(StageState(steps, penalty, isinstance(first, Policy), members=members), first, self.origin)

    def checkpoint(self) -> dict[str, Any]:
        return self.descent.checkpoint() | {"stage": vars(self.state), "price": self.price and vars(self.price)}

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint of format 1 has no stages."""
        self.state = restored(StageState, checkpoint.get("stage", {"steps": self.model.steps, "penalty": 0.0}))
        self.price = restored(PriceState, checkpoint["price"]) if "price" in checkpoint else None
        self.descent = Descent(self._model(self.state), self.settings, self.context, self.origin)
        self.descent.restore(checkpoint)

    @property
    def _checks_window(self) -> bool:
        return self.model.stationary and self.state.settled is None

    @property
    def _checks_members(self) -> bool:
        return self.state.members > 0 and self.state.enough is None

    @property
    def done(self) -> bool:
        checking = self._checks_window or self._checks_members
        return self.descent.state.done and not checking and (self.price is None or self.price.done)

    @property
    def label(self) -> str | None:
        """What is being done between descents."""
        if self.done or not self.descent.state.done:
            return None
        if self._checks_members:
            return "checking the population"
        return "checking the window" if self._checks_window else "finding the penalty"

    def advance(self) -> bool:
        """Returns whether the curve has a new point. Work that is cut short leaves no trace."""
        if self._previews:
            self._preview_window()
        elif not self.descent.state.done:
            return self.descent.advance()
        elif self._checks_members:
            self._check_members()
        elif self._checks_window:
            self._check_window()
        elif self.price is not None:
            self._move_price(self.price)
        return False

    @property
    def _may_restart(self) -> bool:
        return self.state.restarts < RESTARTS and self.settings.schedule.iterations is None

    def _restart(self, **changes: Any) -> None:
        state, best = self.state, self.descent.state.best
        changed = replace(state, restarts=state.restarts + 1, previewed=False, **changes)
        self._begin(changed, best if state.goes_on else self.descent.full_network, self.origin)

    def _check_members(self) -> None:
        state, context, best = self.state, self.context, self.descent.state.best
        whole = self._model(replace(state, members=0))
        if not context.ranks.on_first(
            lambda: misleads(whole, state.members, best, self.settings, context.device.host, context.poll)
        ):
            self.state = replace(state, enough=True)
        elif self.settings.schedule.iterations is None:
            more = members_from(self.model, GROWTH * state.members) % self.model.population
            self._begin(replace(state, members=more), best if state.goes_on else self.descent.full_network, self.origin)
        else:
            self.state = replace(state, enough=False)

    def _window(self, policy: Policy, precision: float) -> Window:
        model, steps = self.descent.model, self.state.steps
        return self.context.ranks.on_first(
            lambda: self.probe.window(model, policy, steps, LONGEST_GROWTH * steps, precision)
        )

    @property
    def _previews(self) -> bool:
        due = self._checks_window and self._may_restart and not self.state.previewed
        return due and self.descent.state.reviewed >= self.settings.schedule.rough_end

    def _preview_window(self) -> None:
        """Under a rough policy, so paths that never settle say nothing yet."""
        steps, settled = self._window(self.descent.state.best, EARLY_PRECISION)
        if settled and self.state.steps < steps <= LONGEST_RUN // FAR:
            self._restart(steps=steps)
        else:
            self.state = replace(self.state, previewed=True)

    def _gains_from_the_ends(self, best: Policy) -> bool:
        """Whether it only matches the best constant in its window, and does worse than that in a long run."""
        descent, model = self.descent, self.descent.model.over(min(FAR * self.state.steps, LONGEST_RUN))
        held, far = held_at(best, descent.state.constant), replace(descent.workshop, model=model, name="far")
        gain = descent.workshop.loss(held) - (loss := descent.workshop.loss(best))
        return gain < SLIGHT_GAIN * abs(loss) and far.is_worse(best.on(model), far.losses(held.on(model)))

    def _check_window(self) -> None:
        state, descent, best = self.state, self.descent, self.descent.state.best
        if self.context.ranks.on_first(lambda: self._gains_from_the_ends(best)):
            descent.state.best, descent.state.held = (best := held_at(best, descent.state.constant)), True
        steps, settled = self._window(best, LATE_PRECISION)
        steps = steps if settled else 2 * state.steps  # the policy may be at fault, and not the window
        if steps > state.steps and self._may_restart and FAR * steps <= LONGEST_RUN:
            self._restart(steps=steps)
        else:
            self.state = replace(state, settled=steps == state.steps)

    def _move_price(self, price: PriceState) -> None:
        descent, state = self.descent, self.state
        pricing = Pricing(replace(descent.workshop, softness=descent.softness, name="pricing"), descent.dtype)
        if not price.legs and price.excess > math.log(HOPELESS) and self._may_restart:
            self._restart(penalty=state.penalty * HOPELESS)
            return
        best = replace(descent.state.best, problem=None)
        descent.state.best, self.price = self.context.ranks.on_first(lambda: pricing.move(best, price))

    def tested(self, policy: Policy) -> Model:
        """The model to test on: with no penalty but its own, and if it is stationary, for as long as it must run."""
        if not self.model.stationary:
            return self.model
        steps = self.context.ranks.on_first(lambda: self.probe.settled_steps(self.model, [policy]))
        return self.model.over(max(steps, self.model.steps))

    def conclude(self, result: Result) -> None:
        """Add what was found to a tested result."""
        chance = self.model.members.chance
        if self.state.members:
            result.levelled_off = result.levelled_off if self.state.enough else None
            result.notes.append((TOO_FEW if self.state.enough is False else THINNED).format(self.state.members))
        if self.state.settled is False:
            result.levelled_off = None
            result.notes.append(SHORT_WINDOW)
        elif self.model.stationary and self.state.steps > first_steps(self.model):
            result.notes.append(LENGTHENED.format(self.state.steps))
        if self.price is None or result.test is None:
            return
        result.settings = result.settings | {"penalty": self.price.penalty}
        result.notes.append(FOUND.format(self.price.penalty))
        if self.price.done and self.price.safe is None:
            result.levelled_off = None
            result.notes.append(UNMET.format(" within its `chance`" if chance else ""))
        if result.constant and result.constant.violations > max(result.test.violations, chance or 0.0):
            result.constant = None  # without the penalty, it is no fair rival
