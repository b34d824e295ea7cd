"""The backward schemes: one network for each step, fitted from the horizon back, each starting from the last.

    dbdp1, dbdp2  The target is the next step's network. In dbdp2, the gradient G is U's own.
    pwg           As dbdp1. The Hessian is the Jacobian of the next network's G.
    multistep     As pwg, but U's target also has the residuals of all later steps along the point's path.
                  In the mean, that is the terminal condition carried back, so errors of fit do not add up.

`losses` has the formulas.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..checks import Array
from ..evaluation import Simulation
from ..networks import MLP
from ..policy import Policy
from .equation import Equation
from .fitting import Fitter, OneStep
from .frozen import Frozen
from .losses import Step, softened, terminal_parts
from .probing import aim

FIRST_FIT = 60  # times the iterations of the later fits, which start warm
SETTLING = 20  # the j-th fit after it is longer by SETTLING / j, to grow what the terminal condition lacks
LATER_RATE = 0.2  # of the first fit's
TERMINAL_SCALE = 1e-3  # of the terminal condition's spread: the error at which its loss softens
SLOPE_WEIGHT = 4.0  # of the odd part, which is of order √h, and would otherwise leave G behind


def schedule(steps: int, iterations: int) -> list[int]:
    """The iterations of each fit, from the terminal condition's back to that of step 0."""
    return [FIRST_FIT * iterations, *(round(iterations * (1 + SETTLING / j)) for j in range(1, steps + 1))]


class Backward:
    def __init__(self, equation: Equation, method: str, rule: str, fitter: Fitter, paths: Simulation) -> None:
        self.equation, self.rule, self.fitter, self.paths, self.dim = equation, rule, fitter, paths, equation.dim
        self.residuals = np.zeros(len(paths.x)) if method == "multistep" else None  # each path's, summed
        # The weight changes what is learned only where G is tied to U and the parts disagree at first order.
        self.weight = 1.0 if (method, rule) == ("dbdp2", "euler") else SLOPE_WEIGHT

    def _loss(self, even: Any, odd: Any, scale: float) -> Any:
        return softened(even**2 + self.weight * odd**2, scale)

    def rows(self, k: int) -> Array:
        x = self.paths.x[:, k]
        return np.ascontiguousarray(x) if self.residuals is None else np.column_stack([x, self.residuals])

    def start(self, network: MLP) -> tuple[OneStep, Policy]:
        """The fit of the terminal condition, and a fresh network for it."""
        equation, points = self.equation, np.ascontiguousarray(self.paths.x[:, -1])
        scale = (TERMINAL_SCALE * float(self.paths.objective.std() or 1.0)) ** 2
        ends = OneStep(points, self.dim, lambda *given: self._loss(*terminal_parts(equation, *given), scale))
        policy = self.fitter.network(ends, network, points, self.paths.objective)
        aim(equation, policy, points[::2])  # the paths come in mirrored pairs
        return ends, policy

    def problem(self, k: int, later: Policy, scale: float = math.inf) -> OneStep:
        """Step k's fit, with a loss that softens at `scale`."""
        step = Step(self.equation, self.rule, k, Frozen(later))

        def loss(row: Any, outputs: Any, noise: Any) -> Any:
            even, odd = step.parts(row[: self.dim], outputs[0], outputs[1:], noise)
            return self._loss(even if self.residuals is None else even + row[-1], odd, scale)

        return OneStep(self.rows(k), self.dim, loss)

    def _residuals(self, k: int, policy: Policy, later: Policy) -> Array:
        """What step k's fit leaves on each path. The odd part has mean zero, and would only add noise."""
        step, now, dim = Step(self.equation, self.rule, k, Frozen(later)), Frozen(policy), self.dim
        rows = np.column_stack([self.paths.x[:, k], self.paths.noise[:, k] / math.sqrt(self.equation.h)])
        return self.fitter.each(
            rows, dim, lambda row: step.parts(row[:dim], *now.value_and_gradient(row[:dim]), row[dim:])[0]
        )

    def run(self, network: MLP, iterations: int, peak: float) -> tuple[list[Policy], list[float]]:
        """Each step's network and loss, from time 0 on."""
        first, *counts = schedule(self.equation.steps, iterations)
        later, _ = self.fitter.fit(*self.start(network), first, peak, "the terminal condition")
        fitted, scale = [], math.inf
        for k, count in zip(reversed(range(self.equation.steps)), counts, strict=True):
            policy, loss = self.fitter.fit(self.problem(k, later, scale), later, count, LATER_RATE * peak, f"step {k}")
            if self.residuals is not None and k:
                self.residuals += self._residuals(k, policy, later)
            # A Hamiltonian can be wild at a few far points. Softening the loss there keeps them from steering
            # the fit, and adds no bias to speak of only because the whole Hessian has taken out the skewed noise.
            if self.equation.pde.hamiltonian is not None:
                scale = loss
            fitted.append((policy, loss))
            later = policy
        return [policy for policy, _ in fitted[::-1]], [loss for _, loss in fitted[::-1]]
