"""Pilot rollouts. They run in float64 on the CPU, so their outcome is the same wherever training then runs.

A path's own numbers do not depend on the threads. A gradient is a sum over paths, which does, and so has only one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from sddenet.engine.base import Recording, Scores
from sddenet.engine.cpu import CpuEngine
from sddenet.engine.device import DTYPES, Device
from sddenet.engine.plan import make_plan
from sddenet.evaluation.scorer import Scorer
from sddenet.model.risk import Risk
from sddenet.model.sampling import Sampler
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, constant_policy
from sddenet.support.checks import Array
from sddenet.tracing.graph import Graph, Node

VALUES = 2**17  # states and controls in one pilot, at most
ROUGH_PATHS, FEWEST_PATHS, MOST_PATHS, RECORDED_PATHS = 32, 64, 1024, 256
MOST_THREADS = 4  # more would take longer to start than they save
PAIRS, SCORED_MEMBERS, RECORDED_MEMBERS = (
    16,
    2**13,
    2**17,
)  # of populations, unless they would have more members than these


class Pilot:
    def __init__(
        self, model: Model, seed: int, risk: Risk | None, poll: Callable[[], None] = lambda: None, threads: int = 1
    ) -> None:
        self.model, self.seed, self.risk = model, seed, risk
        self._forward = Device("cpu", "", min(threads, MOST_THREADS))
        self.sampler = Sampler(model, seed, "pilot", "float64", paired=True)
        affordable = VALUES // (model.steps * (model.n + model.m)) // FEWEST_PATHS * FEWEST_PATHS
        self.paths, device = int(np.clip(affordable, FEWEST_PATHS, MOST_PATHS)), Device("cpu", "", 1)
        self.scorer = Scorer(
            model, self.sampler, self._with_populations(self.paths, SCORED_MEMBERS), device, risk, poll=poll
        )
        self.paths = self.scorer.paths

    def _with_populations(self, paths: int, most: int) -> int:
        """Enough to show how what members share varies."""
        return self.sampler.whole(paths, min(PAIRS, max(most // self.sampler.unit, 1)))

    @cached_property
    def engine(self) -> CpuEngine:
        """For constant controls."""
        return self._engine(constant_policy(self.model))

    @cached_property
    def _adjoint_engine(self) -> CpuEngine:
        engine = CpuEngine(self.engine.plan, self.scorer.device, self.paths, training=True)
        engine.poll = self.scorer.poll
        return engine

    @cached_property
    def in_each_precision(self) -> dict[str, Scorer]:
        """For the same few paths."""
        samplers = {dtype: Sampler(self.model, self.seed, "pilot", dtype) for dtype in DTYPES}
        return {
            dtype: Scorer(self.model, sampler, FEWEST_PATHS, self._forward, poll=self.scorer.poll)
            for dtype, sampler in samplers.items()
        }

    def _engine(self, policy: Policy | Rule | Graph) -> CpuEngine:
        engine = CpuEngine(make_plan(self.model, policy, "float64"), self._forward, self.paths, training=False)
        engine.poll = self.scorer.poll
        return engine

    def _biases(self, flat: Array) -> Array:
        layout = self.engine.plan.policy.layout
        return np.asarray(layout.output_column(flat, layout.one))

    def scores(self, control: Array) -> Scores:
        """Under a constant control, as are `losses`, `loss` and `slope`."""
        self._biases(self.engine.weights)[...] = control
        return self.scorer.run(self.engine)

    def losses(self, control: Array) -> Array:
        return self.scorer.losses(self.scores(control))

    def loss(self, control: Array) -> float:
        loss = float(self.losses(control).mean())
        return loss if math.isfinite(loss) else math.inf

    def rough_losses(self, controls: Array) -> Array:
        """The mean loss of each row on a few paths, or infinity."""
        weights = np.zeros((len(controls), len(self.engine.weights)))
        for row, control in zip(weights, controls, strict=True):
            self._biases(row)[...] = control
        scores = self.engine.scores_of_many(weights, self.sampler, ROUGH_PATHS, 0)
        return np.asarray(self.scorer.losses_of_many(scores).mean(axis=1))

    def slope(self, control: Array) -> Array:
        engine = self._adjoint_engine
        self._biases(engine.weights)[...] = control
        if self.risk:
            engine.fit_risk(self.risk, self.model.sign * self.scores(control).objective, self.scorer.tilts())
        return self._biases(engine.gradient(self.sampler, range(self.paths)).gradient) / self.paths

    def record(self, policy: Policy | Rule | Graph, fewest: int = 0) -> Recording:
        paths = self._with_populations(max(min(self.paths, RECORDED_PATHS), fewest), RECORDED_MEMBERS)
        return self._engine(policy).record(self.sampler, range(paths))

    def leaves(self, policy: Policy | Graph) -> Callable[[int, Node], Array]:
        return self._engine(policy).leaves(self.sampler, range(self.paths))
