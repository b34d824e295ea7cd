"""sddenet's own step, with the paper's plain Adam and no antithetic pairs, as the frameworks have it."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Sequence

from bench.harness.cases import RATE, Case
from bench.harness.parity import Outcome
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.methods.stepper import Stepper
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.optimisers.adam import textbook_adam
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from . import Rival, parameters


def engine_gradient(case: Case, model: Model, policy: Policy, history: Array, noise: Array) -> Outcome:
    device, paths = choose_device(case.device, case.threads), range(len(noise))
    engine = new_engine(model, policy, device, case.dtype, case.batch, training=True)
    sampler = Sampler(model, 0, "parity", case.dtype, history=history, noise=noise)
    gradient = engine.to_host(engine.gradient(sampler, paths).gradient) / len(paths)
    scores = engine.scores(sampler, paths)
    return float((model.sign * scores.objective + scores.penalty).mean()), policy.layout.split(gradient)


class Ours(Rival):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.device, self.iteration = choose_device(case.device, case.threads), 0
        if case.device == "cuda" and not self.device.simulated:  # the last case's tape would stay in the pool
            gc.collect()
            importlib.import_module("cupy").get_default_memory_pool().free_all_blocks()
        self.model, policy = case.build()
        self.stepper = Stepper(
            self.model,
            Sampler(self.model, 0, "train", case.dtype, traced=True),
            policy,
            self.device,
            case.batch,
            textbook_adam,
        )

    @classmethod
    def compile_ahead(cls, cases: Sequence[Case]) -> None:
        for case in cases:
            cls(case)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.stepper.step(self.iteration, RATE)
            self.iteration += 1
        engine = self.stepper.engine
        engine.to_host(engine.weights[:1])

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        loss, tensors = self.own_gradient(policy, history, noise)
        return loss, parameters(tensors)

    def own_gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        """In sddenet's layout, which also covers the cells that the frameworks' versions lack."""
        return engine_gradient(self.case, self.model, policy, history, noise)

    def device_bytes(self) -> int:
        return int(self.stepper.engine.xp.get_default_memory_pool().total_bytes())
