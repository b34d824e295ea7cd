"""sddenet's own step of a PDE solve."""

from __future__ import annotations

from bench.harness.pde_cases import RATE, PdeCase
from sddenet.engine.cpu import single_threaded_blas
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from . import Rival
from .ours import engine_gradient


class OursPde(Rival):
    def __init__(self, case: PdeCase) -> None:
        super().__init__(case)
        self.fit, self.iteration = case.fit().fit, 0

    def run(self, steps: int) -> None:
        with single_threaded_blas():  # as in `solve`
            for _ in range(steps):
                self.fit.stepper.step(self.iteration, RATE)
                self.iteration += 1

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        return engine_gradient(self.case, self.fit.model, policy, history, noise)
