"""One whole training step: draw paths, roll out, run the adjoint, update the weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.device import Device
from sddenet.evaluation.scorer import Scorer
from sddenet.kernels import layout
from sddenet.model.risk import Risk
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.optimisers.base import NewOptimiser
from sddenet.optimisers.schedule import cosine_rate
from sddenet.policies.lipschitz import projection
from sddenet.policies.policy import Policy
from sddenet.support.mpi import ALONE, Ranks


class Stepper:
    """Trains a policy on batches of the `sampler`'s paths, in its precision."""

    def __init__(
        self, model: Model, sampler: Sampler, policy: Policy, device: Device, batch: int, new_optimiser: NewOptimiser,
        *, risk: Risk | None = None, ranks: Ranks = ALONE, poll: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        self.sampler, self.batch, self.risk, self.ranks = sampler, sampler.whole(batch), risk, ranks
        self.paths = ranks.share(self.batch, sampler.population)
        self.engine = new_engine(model, policy, device, sampler.dtype, max(len(self.paths), 1), training=True)
        self.engine.poll, self.optimiser = poll, new_optimiser(self.engine)
        self.level = self.engine.set_risk(risk.kind, risk.slope, 0.0) if risk else self.engine.xp.zeros(1)
        self._project = projection(policy, self.engine.xp, self.engine.weights)
        self._project()
        self.spread = 1.0  # of the cost, which sets the pace of a quantile's level

    @property
    def policy(self) -> Policy:
        return self.engine.plan.policy.with_weights(self.engine.to_host(self.engine.weights))

    def state(self) -> dict[str, Any]:
        """All that changes from step to step, on the host."""
        own = self.optimiser.state() | {"level": self.level, "spread": self.spread}
        on_host = {name: value if np.isscalar(value) else self.engine.to_host(value) for name, value in own.items()}
        return on_host | {"current": self.policy}

    def restore(self, state: dict[str, Any]) -> None:
        """Into a stepper whose policy differs from the state's `current` one in its weights alone."""
        self.engine.weights[...] = self.engine.xp.asarray(state["current"].flat_weights())
        self.level[...], self.spread = self.engine.xp.asarray(state["level"]), state["spread"]
        self.optimiser.restore(state)

    def set_level(self, scorer: Scorer) -> None:
        """Start the risk's level from the policy's costs on the scorer's paths."""
        if self.risk:
            costs = self.engine.plan.model.sign * scorer.run(self.engine).objective
            self.spread = self.engine.fit_risk(self.risk, costs, scorer.tilts(), self.spread)

    def descend(self, iterations: int, peak: float) -> None:
        """One warm-up and decay."""
        for iteration in range(iterations):
            self.step(iteration, peak * cosine_rate(iteration, iterations))

    def step(self, iteration: int, rate: float) -> None:
        self._sums = self.engine.gradient(self.sampler, self.paths, iteration, self.batch)
        self.ranks.add(self.engine.to_host, self.engine.xp, *self._sums)
        with np.errstate(all="ignore"):
            self.optimiser.prepare(rate, self._sums.gradient)
            self.engine.repeat(("update", self.spread), self._update)
        if self.ranks.size > 1 and not self.optimiser.portable:  # its linear algebra may differ among machines
            weights = self.ranks.on_first(lambda: self.engine.to_host(self.engine.weights))
            self.engine.weights[...] = self.engine.xp.asarray(weights)

    def _update(self) -> None:
        xp, (gradient, totals) = self.engine.xp, self._sums
        good = self.optimiser.step(gradient, 1 / self.batch, totals.sum())
        self._project()
        if self.risk:
            means = totals[layout.WEIGHT :] / self.batch
            if len(means) > 1:  # a tilt moves as the level would for that much more weight
                means[1:] = 1 + xp.clip(means[1:], -0.5, 0.5)
            move = self.risk.level_step(xp, means, self.spread)
            self.level += xp.where(good, move, 0.0)
