"""What is timed of a PDE solve: one fit on the HJB equation, with the default network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sddenet.engine.device import choose_device
from sddenet.methods.fitting import Fit, Fitter
from sddenet.methods.pde.backward import Backward
from sddenet.methods.pde.deep_bsde import Shooting
from sddenet.methods.pde.method import ASKED, Solve
from sddenet.methods.pde.paths import forward_paths
from sddenet.model.pde import Equation
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.optimisers.adam import clipped_adam
from sddenet.optimisers.soap import Soap
from sddenet.policies.policy import Policy
from sddenet.problems import HJB
from sddenet.support.checks import Array

from .cases import Case

RATE = 1e-5
STEP = 10  # the time step that DBDP1 fits


class Fitting(NamedTuple):
    fit: Fit
    rows: Array  # the points that a batch is drawn from
    h: float  # the PDE's time step


@dataclass(frozen=True)
class PdeCase(Case):
    """`name` is "method dimension"."""

    family: ClassVar[str] = "pde"

    @property
    def shooting(self) -> bool:
        return self.name.startswith("deep-bsde")

    def fit(self) -> Fitting:
        method, dim = self.name.split()
        equation, device = Equation(HJB(int(dim))), choose_device(self.device, self.threads)
        paths, fitter = forward_paths(equation, 4096, 0, device, self.dtype), Fitter(device, self.dtype, self.batch, 0)
        network = Solve(equation.pde, None, dict.fromkeys(ASKED) | {"method": method}).network
        backward = Backward(equation, method, "trapezoid", fitter, paths, 1)
        problem: Any = Shooting(equation) if self.shooting else backward.terminal_problem()
        policy = fitter.network(problem, network, paths.x[:, -1], paths.objective)
        nudge = 0.01 * np.random.default_rng(0).normal(size=policy.parameter_count)
        policy = policy.with_weights(policy.flat_weights() + nudge)
        if self.shooting:
            rows, optimiser = np.zeros((1, int(dim) + 1), self.dtype), clipped_adam
        else:
            problem, rows, optimiser = backward.step_problem(STEP, policy, None), paths.x[:, STEP], Soap
        return Fitting(Fit(fitter, problem, policy, 1, 0.0, method, optimiser, paired=self.shooting), rows, equation.h)

    def build(self) -> tuple[Model, Policy]:
        fit = self.fit().fit
        return fit.model, fit.stepper.policy

    def parity_inputs(self) -> tuple[Policy, Array, Array]:
        fit = self.fit().fit
        seen = fit.stepper.engine.record(Sampler(fit.model, 0, "parity", self.dtype), range(self.batch))
        return fit.stepper.policy, seen.x[:, :1].copy(), seen.noise.copy()
