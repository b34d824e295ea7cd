"""The state of a training run, and its progress from one iteration to the next.

All that happens here depends on iteration counts and never on the clock, so a run that is saved
and restored between any two iterations goes on to the same bits.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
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
from .risk import Risk
from .sampling import Sampler, fixed_history, generator
from .schedule import FIRST_ROUND, Schedule, worthwhile
from .stepper import Stepper

log = logging.getLogger("sddenet")
CURVE = ("iteration", "seconds", "objective", "penalty")
VALIDATION_PATHS = 8192  # for judging a round, per thousand of its iterations
SETBACKS = 3  # rounds that may end worse than they began; each halves the rate
RETREATS = 3  # times that a diverging run goes back and lowers its rate before it gives up


@dataclass(frozen=True)
class Settings:
    seed: int
    batch_size: int
    dtype: str
    risk: Risk | None
    schedule: Schedule
    preset: str | None


class Run:
    # What a checkpoint holds, beside the optimiser:
    _SAVED = (
        "iteration",
        "skipped",
        "retreats",
        "setbacks",
        "revived",
        "best",
        "good",
        "constant",
        "start_loss",
        "levelled_off",
        "done",
    )

    def __init__(
        self, model: Model, settings: Settings, device: Device, ranks: Ranks, poll: Callable[[], None]
    ) -> None:
        self.model, self.settings, self.device, self.ranks, self.poll = model, settings, device, ranks, poll
        self.schedule, seed, risk = settings.schedule, settings.seed, settings.risk
        self.pilot = Pilot(model, seed, risk, poll)
        self.curve: dict[str, list[float]] = {name: [] for name in CURVE}
        self.iteration = self.skipped = self.retreats = self.setbacks = self.revived = 0
        self.levelled_off: bool | None = None
        self.done = False
        sampler = Sampler(model, seed, "validation", settings.dtype, paired=settings.preset is None)
        self.watch = Trial(
            model, sampler, 4 if device.simulated else 256 if settings.preset else 512, device, risk, ranks
        )

    def start(self, policy: Network | Policy) -> None:
        self.constant, scales = self.pilot.best_constant()
        if isinstance(policy, Network):
            policy = new_policy(
                self.model, policy, fixed_history(self.model) is None, generator(self.settings.seed, "weights")
            )
            if not policy.network.plain:
                policy = self.pilot.aim(policy, self.constant, scales)
        self.best = self.good = policy
        self._begin(policy)
        self.start_loss = float(self.watch.losses(self.watch.run(self.stepper.engine)).mean())

    def _begin(self, policy: Policy) -> None:
        """A fresh optimiser, with the risk's level set from the validation paths."""
        s, schedule = self.settings, self.schedule
        batch = s.batch_size * schedule.batch_factor(schedule.round_at(min(self.iteration, schedule.ends[-1] - 1)))
        self.stepper = Stepper(
            self.model,
            policy,
            self.device,
            s.dtype,
            batch,
            s.seed,
            paper=s.preset is not None,
            risk=s.risk,
            ranks=self.ranks,
        )
        if s.risk:
            sample = self.model.sign * self.watch.run(self.stepper.engine)[0]
            if len(sample := sample[np.isfinite(sample)]):
                self.stepper.level[...], self.stepper.spread = s.risk.level(sample), float(sample.std())

    def checkpoint(self) -> dict[str, Any]:
        stepper, adam = self.stepper, self.stepper.adam
        arrays = {"mean": adam.mean, "square": adam.square, "counters": adam.counters, "level": stepper.level}
        state = {name: getattr(self, name) for name in self._SAVED} | {"current": stepper.policy}
        return (
            state
            | {name: stepper.engine.to_host(a) for name, a in arrays.items()}
            | {"steps": adam.steps, "spread": stepper.spread}
        )

    def restore(self, state: dict[str, Any], curve: dict[str, Any]) -> None:
        for name in self._SAVED:
            setattr(self, name, state.get(name))
        self.curve = {name: curve[name].tolist() for name in CURVE}
        self._begin(state["current"])
        stepper, adam = self.stepper, self.stepper.adam
        for name, target in (
            ("mean", adam.mean),
            ("square", adam.square),
            ("counters", adam.counters),
            ("level", stepper.level),
        ):
            target[...] = stepper.engine.xp.asarray(state[name])
        adam.steps, stepper.spread = state["steps"], state["spread"]

    def advance(self, seconds: Callable[[], float]) -> bool:
        """One iteration. Returns whether it added a point to the curve."""
        if not self.curve["iteration"]:
            self._revive()
            self._add_point(self.watch.run(self.stepper.engine), seconds())
        span = self.schedule.round_at(self.iteration)
        self.stepper.engine.poll = self.poll
        self.stepper.step(
            self.iteration, self.schedule.rate(self.iteration, span) / 3**self.retreats / 2**self.setbacks
        )
        self.iteration += 1
        every = self.schedule.check_every(span)
        if (self.iteration - span.start) % every and self.iteration < span.stop:
            return False
        self._check(seconds(), (self.iteration - span.start - 1) % every + 1)
        if self.iteration == span.stop:
            self._end_round(span)
        return True

    def _add_point(self, scores: Any, seconds: float) -> None:
        with np.errstate(all="ignore"):
            objective = self.model.sign * costs(self.model, scores[0], self.settings.risk).mean()
        for name, value in zip(CURVE, (self.iteration, seconds, objective, scores[1].mean()), strict=True):
            self.curve[name].append(float(value))

    def _check(self, seconds: float, iterations: int) -> None:
        """Validate, and deal with batches that were not finite over the last `iterations`."""
        stepper = self.stepper
        skipped = int(stepper.adam.counters[SKIPPED])
        stepper.adam.counters[SKIPPED] = 0
        self.skipped += skipped
        scores = self.watch.run(stepper.engine)
        if 2 * skipped <= iterations:
            self._add_point(scores, seconds)
            if np.isfinite(scores).all():
                self.good = stepper.policy
            if self.iteration < self.schedule.ends[-1]:
                self._revive()
        elif self.retreats < RETREATS and self.settings.preset is None and self.iteration < self.schedule.ends[-1]:
            self.retreats += 1
            self._begin(self.good)
        else:
            batch = stepper.batch
            causes = (
                explain(stepper.engine, stepper.sampler, range(batch), self.iteration - 1 - i, batch)
                for i in range(min(iterations, 8))
            )
            cause = next(filter(None, causes), "the paths were finite, but the gradient through them overflowed")
            self._begin(self.good)
            raise DivergenceError(
                f"Training diverged by iteration {self.iteration:,}: {skipped} of the last {iterations} batches were not finite. In one, {cause}. {REMEDY}"
            )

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
            spread, worse = self._spread(losses), gain < -2 * error
            # A large error means that the policy is still moving, whatever the gain appears to be.
            self.levelled_off = not worthwhile((-gain if worse else max(gain, 0)) + error, spread, effort)
            log.debug("Round to %d: gain %.3g, spread %.3g, error %.3g", self.iteration, gain, spread, error)
        else:
            self.levelled_off, worse = False, bool(np.isfinite(before).all())
        self.best = self.best if worse else policy
        self.setbacks += worse and not self.levelled_off
        settled = (self.levelled_off and span.start > FIRST_ROUND) or self.setbacks > SETBACKS
        self.done |= schedule.iterations is None and settled
        if not self.done:
            self._begin(self.best if self.best.network.plain else self.pilot.restandardise(self.best))

    def _losses(self, policy: Policy, paths: int) -> Any:
        """The very largest penalties are capped, or one path in thousands would decide every comparison."""
        paths = self.watch.paths if self.device.simulated else min(paths, 16 * VALIDATION_PATHS)
        judge = Trial(self.model, self.watch.sampler, paths, self.device, self.settings.risk, self.ranks)
        scores = judge.run(new_engine(self.model, policy, self.device, self.settings.dtype, paths))
        with np.errstate(all="ignore"):
            scores[1] = np.minimum(scores[1], np.quantile(scores[1], 0.998))
            return judge.losses(scores)

    def _spread(self, losses: Any) -> float:
        """The scale that gains are measured on. Like them, it ignores a constant added to the cost."""
        low, high = np.quantile(losses, [0.05, 0.95])
        return float(high - low) / 3.3 or float(np.nan_to_num(self.start_loss - losses.mean(), posinf=0.0))

    @property
    def policy(self) -> Policy:
        return dataclasses.replace(self.best if self.done else self.stepper.policy, problem=self.model.problem)
