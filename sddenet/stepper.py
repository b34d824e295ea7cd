"""One whole training step: draw paths, roll out, run the adjoint, update the weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from .adam import Adam
from .engine import new_engine
from .engine.device import Device
from .kernels import layout
from .lipschitz import projection
from .model import Model
from .policy import Policy
from .ranks import ALONE, Ranks
from .risk import Risk
from .sampling import Sampler


class Stepper:
    """With `paper`, Adam has its textbook settings, and there is no clipping and no antithetic pairing."""

    def __init__(
        self,
        model: Model,
        policy: Policy,
        device: Device,
        dtype: str,
        batch: int,
        seed: int,
        *,
        paper: bool = False,
        risk: Risk | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self.batch, self.risk, self.ranks, self.paths = batch, risk, ranks, ranks.share(batch)
        self.engine = new_engine(model, policy, device, dtype, max(len(self.paths), 1), training=True)
        self.sampler = Sampler(model, seed, "train", dtype, paired=not paper)
        xp, weights = self.engine.xp, self.engine.weights
        self.adam = Adam(xp, weights) if paper else Adam(xp, weights, beta2=0.99, clip=True)
        self.level = self.engine.set_risk(risk.kind, risk.slope, 0.0) if risk else xp.zeros(1)
        self._project = projection(policy, xp, weights)
        self._project()
        self.spread = 1.0  # of the cost, which sets the pace of a quantile's level

    @property
    def policy(self) -> Policy:
        return self.engine.plan.policy.with_weights(self.engine.to_host(self.engine.weights))

    def _arrays(self) -> dict[str, Any]:
        return {"mean": self.adam.mean, "square": self.adam.square, "counters": self.adam.counters, "level": self.level}

    def state(self) -> dict[str, Any]:
        """All that changes from step to step, on the host."""
        arrays = {name: self.engine.to_host(array) for name, array in self._arrays().items()}
        return arrays | {"current": self.policy, "steps": self.adam.steps, "spread": self.spread}

    def restore(self, state: dict[str, Any]) -> None:
        """Into a stepper that was made with the state's `current` policy."""
        self.engine.weights[...] = self.engine.xp.asarray(state["current"].flat_weights())
        for name, array in self._arrays().items():
            array[...] = self.engine.xp.asarray(state[name])
        self.adam.steps, self.spread = state["steps"], state["spread"]

    def step(self, iteration: int, rate: float) -> None:
        self._sums = self.engine.gradient(self.sampler, self.paths, iteration, self.batch)
        self.ranks.add(self.engine, *self._sums)
        self.adam.prepare(rate)
        with np.errstate(all="ignore"):
            self.engine.repeat(("update", self.spread), self._update) if self.adam.repeatable else self._update()

    def _update(self) -> None:
        xp, (gradient, totals) = self.engine.xp, self._sums
        good = self.adam.step(gradient, 1 / self.batch, totals.sum())
        self._project()
        if self.risk:
            move = self.risk.level_step(xp, totals[layout.WEIGHT] / self.batch, self.spread)
            self.level += xp.where(good, move, 0.0)
