"""The state of a training run, and its progress from one iteration to the next.

All that happens here depends on iteration counts and never on the clock, so a run that is saved
and restored between any two calls of `advance` goes on to the same bits.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from .adam import SKIPPED
from .calibration import Pilot
from .divergence import REMEDY, DivergenceError, explain
from .engine import new_engine
from .engine.device import Device
from .evaluation import Trial, costs, mean_and_error
from .kernels import controls
from .model import Model
from .networks import Network
from .policy import Policy, new_policy
from .ranks import Ranks
from .sampling import Sampler, fixed_history, generator
from .schedule import FIRST_ROUND, worthwhile
from .settings import Settings
from .stepper import Stepper

log = logging.getLogger("sddenet")
CURVE = ("iteration", "seconds", "objective", "penalty")
VALIDATION_PATHS = 8192  # for judging a round, per thousand of its iterations
SETBACKS = 3  # rounds that may end worse than they began; each halves the rate
RETREATS = 3  # times that a diverging run goes back and lowers its rate before it gives up


class Run:
    """Call `start` or `restore` first. `poll` is called often, and may raise to stop the run."""

    # What a checkpoint holds, beside the optimiser:
    _SAVED = "iteration reviewed skipped retreats setbacks revived best good constant start_loss levelled_off done"

    def __init__(
        self, model: Model, settings: Settings, device: Device, ranks: Ranks,
        poll: Callable[[], None], clock: Callable[[], float],
    ) -> None:  # fmt: skip
        self.model, self.settings, self.device, self.ranks = model, settings, device, ranks
        self.schedule, self.poll, self.clock = settings.schedule, poll, clock
        self.curve: dict[str, list[float]] = {name: [] for name in CURVE}
        self.iteration = self.reviewed = self.skipped = self.retreats = self.setbacks = self.revived = 0
        self.levelled_off: bool | None = None
        self.done = self.updating = False
        self._span = self._round()
        sampler = Sampler(model, settings.seed, "validation", settings.dtype, paired=settings.preset is None)
        paths = 4 if device.simulated else 256 if settings.preset else 512
        self.watch = Trial(model, sampler, paths, device, settings.risk, ranks, poll)

    @functools.cached_property
    def pilot(self) -> Pilot:
        return Pilot(self.model, self.settings.seed, self.settings.risk, self.poll)

    def start(self, start: Network | Policy) -> None:
        model, policy = self.model, start
        if isinstance(policy, Network):
            policy = new_policy(model, policy, fixed_history(model) is None, generator(self.settings.seed, "weights"))
        self._new_stepper(policy)  # refuses a policy that does not fit the problem or the memory, before the pilots
        self.constant, self.scales = self.pilot.best_constant()
        if isinstance(start, Network) and not policy.network.plain:
            policy = self.pilot.aim(policy, self.constant, self.scales)
        self.best = self.good = policy
        self._begin(policy)
        with np.errstate(all="ignore"):
            self.start_loss = float(self.watch.losses(self.watch.run(self.stepper.engine)).mean())
        self._revive()
        self._add_point(self.watch.run(self.stepper.engine))

    def _round(self) -> range:
        """The round of the next iteration, or at the very end, of the last."""
        return self.schedule.round_at(min(self.iteration, self.schedule.ends[-1] - 1))

    def _new_stepper(self, policy: Policy) -> Stepper:
        s, batch = self.settings, self.settings.batch_size * self.schedule.batch_factor(self._span)
        options: dict[str, Any] = {"paper": s.preset is not None, "risk": s.risk, "ranks": self.ranks}
        stepper = Stepper(self.model, policy, self.device, s.dtype, batch, s.seed, **options)
        stepper.engine.poll = self.poll
        return stepper

    def _begin(self, policy: Policy) -> None:
        """A fresh optimiser, with the risk's level set from the validation paths."""
        # Pilots may round differently on different machines, and the ranks must hold the same weights.
        stepper = self._new_stepper(self.ranks.on_first(lambda: dataclasses.replace(policy, problem=None)))
        if risk := self.settings.risk:
            sample = self.model.sign * self.watch.run(stepper.engine)[0]
            if len(sample := sample[np.isfinite(sample)]):
                stepper.level[...], stepper.spread = risk.level(sample), float(sample.std())
        self.stepper = stepper

    def checkpoint(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SAVED.split()} | self.stepper.state()

    def restore(self, state: dict[str, Any], curve: dict[str, Any]) -> None:
        for name in self._SAVED.split():
            setattr(self, name, state.get(name))
        self.curve = {name: curve[name].tolist() for name in CURVE}
        self._span = self.schedule.round_at(min(self.reviewed, self.schedule.ends[-1] - 1))
        self.stepper = self._new_stepper(state["current"])
        self.stepper.restore(state)

    @property
    def planned(self) -> int:
        """The run's length, or if that is automatic, the end of this round."""
        return self.schedule.iterations or (self.iteration if self.done else self._span.stop)

    @property
    def newly_skipped(self) -> int:
        """Batches that were not finite since the last review."""
        return int(self.stepper.adam.counters[SKIPPED])

    def advance(self) -> bool:
        """One iteration, or the review that is due. Returns whether that added a point to the curve."""
        span = self._span
        if self.iteration == min(self.reviewed + self.schedule.check_every(span), span.stop):
            return self._review(span)
        rate = self.schedule.rate(self.iteration, span) / 3**self.retreats / 2**self.setbacks
        self.updating = True
        self.stepper.step(self.iteration, rate)
        self.iteration += 1
        self.updating = False
        return False

    def _review(self, span: range) -> bool:
        """Validate, and judge a round that has ended. If this is cut short, it leaves no trace.

        For that, nothing in a review changes an attribute in place; it assigns a new value.
        """
        before, skipped = dict(vars(self)), self.newly_skipped
        try:
            self._span = self._round()
            self._check(skipped, self.schedule.check_every(span))
            if self.iteration == span.stop:
                self._end_round(span)
        except BaseException:
            vars(self).update(before)
            raise
        self.updating = True
        self.stepper.adam.counters[SKIPPED] = 0
        self.skipped, self.reviewed, self.updating = self.skipped + skipped, self.iteration, False
        return self.curve is not before["curve"]

    def _add_point(self, scores: Any) -> None:
        with np.errstate(all="ignore"):
            objective = self.model.sign * costs(self.model, scores[0], self.settings.risk).mean()
            point = self.iteration, self.clock(), objective, scores[1].mean()
        self.curve = {name: [*self.curve[name], float(value)] for name, value in zip(CURVE, point, strict=True)}

    def _check(self, skipped: int, interval: int) -> None:
        """Go on, go back or give up. A short last interval is not held to a stricter count than a whole one."""
        going_on = self.iteration < self.schedule.ends[-1]
        if 2 * skipped <= min(interval, self.iteration):
            scores = self.watch.run(self.stepper.engine)
            self._add_point(scores)
            if np.isfinite(scores).all():
                self.good = self.stepper.policy
            if going_on:
                self._revive()
        elif going_on and self.retreats < RETREATS and self.settings.preset is None:
            self.retreats += 1
            self._begin(self.good)
        else:
            raise DivergenceError(
                f"Training diverged by iteration {self.iteration:,}: {skipped} of the last "
                f"{self.iteration - self.reviewed} batches were not finite. In one, {self._cause()}. {REMEDY}"
            )

    def _cause(self) -> str:
        stepper, latest = self.stepper, range(self.iteration - 1, self.reviewed - 1, -1)[:8]
        causes = (explain(stepper.engine, stepper.sampler, range(stepper.batch), i, stepper.batch) for i in latest)
        return next(filter(None, causes), "the paths were finite, but the gradient through them was not")

    def dead_outputs(self, policy: Policy) -> Any:
        """The ReLU outputs that are at their bound on every pilot path, and so get no gradient."""
        relu = policy.maps == controls.RELU
        return relu & (self.pilot.record(policy).u == policy.offset).all(axis=(0, 1)) if relu.any() else relu

    def _revive(self) -> None:
        """Flip the sign of a dead output's weights, which a Glorot draw was as likely to give."""
        stepper = self.stepper
        if controls.RELU not in self.best.maps or (
            self.iteration and float(abs(stepper.adam.mean[-1:]).max()) > 1e-12 and self.model.m == 1
        ):
            return
        policy = stepper.policy
        if (dead := self.dead_outputs(policy)).any():
            policy.weights["output"][dead] *= -1
            self.revived += 1
            self._begin(policy)

    def _end_round(self, span: range) -> None:
        policy, schedule = self.stepper.policy, self.schedule
        self.done = self.iteration == schedule.ends[-1]
        if schedule.steps:  # a preset ends on its last weights; its curve says whether it was still gaining
            losses = self.model.sign * np.array(self.curve["objective"]) + self.curve["penalty"]
            quarter = max(len(losses) // 4, 1)
            gain = losses[-2 * quarter : -quarter].mean() - losses[-quarter:].mean()
            spread = self.watch.losses(self.watch.run(self.stepper.engine)).std()
            self.best, self.levelled_off = policy, bool(gain <= 1e-4 * max(spread, abs(losses[0] - losses[-1])))
            return
        effort = len(span) * schedule.batch_factor(span)
        before, losses = (
            self._losses(candidate, VALIDATION_PATHS * max(effort // 1000, 1)) for candidate in (self.best, policy)
        )
        if np.isfinite(before).all() and np.isfinite(losses).all():
            gain, error = mean_and_error(before - losses, self.watch.sampler.paired)
            spread, worse = self.spread(losses), gain < -2 * error
            # The next round may bring half as much. A large error means that the policy is still moving.
            self.levelled_off = not worthwhile((-gain if worse else max(gain, 0) / 2) + error, spread, effort)
            log.debug("Round to %d: gain %.3g, spread %.3g, error %.3g", self.iteration, gain, spread, error)
        else:
            self.levelled_off, worse = False, bool(np.isfinite(before).all())
        self.best = self.best if worse else policy
        self.setbacks += worse and not self.levelled_off
        settled = (self.levelled_off and span.start > FIRST_ROUND) or self.setbacks > SETBACKS
        self.done |= schedule.iterations is None and settled
        if not self.done:
            fixed = self.best.network.plain or getattr(self.best.network, "lipschitz", None)  # bounds go by the scales
            self._begin(self.best if fixed else self.pilot.restandardise(self.best))

    def _losses(self, policy: Policy, paths: int) -> Any:
        paths = self.watch.paths if self.device.simulated else min(paths, 16 * VALIDATION_PATHS)
        judge = Trial(self.model, self.watch.sampler, paths, self.device, self.settings.risk, self.ranks, self.poll)
        return judge.capped_losses(judge.run(new_engine(self.model, policy, self.device, self.settings.dtype, paths)))

    def spread(self, losses: Any) -> float:
        """The scale that gains are measured on. Like them, it ignores a constant added to the cost."""
        low, high = np.quantile(losses, [0.05, 0.95])
        return float(high - low) / 3.3 or float(np.nan_to_num(self.start_loss - losses.mean(), posinf=0.0))

    @property
    def policy(self) -> Policy:
        return dataclasses.replace(self.best if self.done else self.stepper.policy, problem=self.model.problem)

    @property
    def last_good(self) -> Policy:
        """The latest policy that was finite on every validation path."""
        return dataclasses.replace(self.best if self.done else self.good, problem=self.model.problem)
