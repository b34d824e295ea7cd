"""Short descents and comparisons, of which a search is made. Like the pilots, the descents run on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.base import Engine
from sddenet.engine.device import Device
from sddenet.evaluation.intervals import mean_and_error
from sddenet.evaluation.scorer import Scorer
from sddenet.methods.calibration import restandardise
from sddenet.methods.pilot import Pilot
from sddenet.methods.stepper import Stepper
from sddenet.model.risk import Risk
from sddenet.model.sampling import Sampler, generator
from sddenet.model.traced import Model
from sddenet.model.variants import shortened
from sddenet.optimisers import OPTIMISERS
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array
from sddenet.tracing.graph import Graph

from .settings import Settings
from .smoothing import Smoother, Softness

COMPARED_PATHS = 2048
LEG_BATCH = 128
GENERATIONS = 50  # that one engine runs, roughly
ATTEMPTS, CAUTION = 3, 4.0


@dataclass(frozen=True)
class Workshop:
    """For one model, which may be a shortened one. `name` keeps its paths apart from all others."""

    model: Model
    settings: Settings
    device: Device
    poll: Callable[[], None]
    smoother: Smoother
    softness: Softness
    name: str
    card: Device | None = None  # for many candidates at once, if they are enough work

    @cached_property
    def pilot(self) -> Pilot:
        return Pilot(self.model, self.settings.seed, self.settings.risk, self.poll, self.device.threads)

    @cached_property
    def _scorer(self) -> Scorer:
        sampler = Sampler(self.model, self.settings.seed, "validation", "float64", paired=True, even=True)
        return Scorer(self.model, sampler, COMPARED_PATHS, self.device, self.settings.risk, poll=self.poll)

    def engine_for_many(self, model: Model, policy: Policy, dtype: str, paths: int) -> Engine:
        """For `scores_of_many`, on so many paths in all in each generation."""
        return new_engine(model, policy, self.card or self.device, dtype, paths, launches=GENERATIONS)

    def until(self, steps: int) -> Workshop:
        return replace(self, model=shortened(self.model.original, steps), name=f"{self.name}, {steps} steps")

    def rng(self, *key: Any) -> np.random.Generator:
        return generator(self.settings.seed, self.name, *key)

    def sampler(self, purpose: str, dtype: str, even: bool = False) -> Sampler:
        return Sampler(self.model, self.settings.seed, f"{self.name}, {purpose}", dtype, paired=True, even=even)

    def losses(self, policy: Policy | Graph) -> Array:
        """On fixed paths, and infinite where they are not finite."""
        return self._scorer.ranked_losses(self._scorer.run(self._scorer.engine(policy)))

    def loss(self, policy: Policy | Graph) -> float:
        with np.errstate(over="ignore"):
            return float(self.losses(policy).mean())

    def is_worse(self, policy: Policy, others: Array) -> bool:
        """Whether its losses are significantly above these."""
        return self.exceeds(self.losses(policy), others)

    def exceeds(self, losses: Array, others: Array) -> bool:
        with np.errstate(all="ignore"):
            excess, error = mean_and_error(losses - others, group=self._scorer.sampler.group)
        return bool(excess > 3 * error or excess == math.inf)

    def smoothed(self, policy: Policy | Graph) -> Model:
        """With the widest slopes, fitted to this policy's paths."""
        return self.smoother.smoothed(self.model, self.smoother.sharpened(self.softness, self.pilot, policy, 0.0))

    def descend(self, model: Model, policy: Policy, iterations: int, risk: Risk | None, attempt: int = 0) -> Policy:
        """One warm-up and decay. Each further attempt is more cautious."""
        batch = min(self.settings.batch_size, LEG_BATCH * (8 if risk else 1))
        sampler = self.sampler(f"{iterations} iterations", self.settings.dtype, even=True)
        new_optimiser, pace = OPTIMISERS["adam" if attempt else self.settings.optimiser]
        stepper = Stepper(model, sampler, policy, self.device, batch, new_optimiser, risk=risk, poll=self.poll)
        stepper.set_level(Scorer(model, sampler, batch, self.device, poll=self.poll))
        stepper.descend(iterations, pace * self.settings.schedule.peak / CAUTION**attempt)
        return stepper.policy

    def trained(self, policy: Policy, iterations: int) -> Policy:
        """The policy after a descent on the problem itself, unless every attempt made it worse."""
        model, before = self.smoothed(policy), self.loss(policy)
        for attempt in range(ATTEMPTS):
            after = self.descend(model, policy, iterations, self.settings.risk, attempt)
            if self.loss(after) < before:
                return restandardise(self.pilot, after)
        return policy
