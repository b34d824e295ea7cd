"""The backward schemes: one network for each step, fitted from the horizon back, each starting from the last.

At step k the network's (U, G) at X_k minimises E (target - U + h F - G·σΔW)², with F from `Equation.generator`.

    dbdp1, dbdp2  The target is the next network's U at X_{k+1}. In dbdp2, G is U's own gradient.
    pwg           As dbdp1. F's Hessian is the next network's Jacobian of G, at X_{k+1} kept within a box.
    multistep     As pwg, but the target is the terminal condition, carried back along the whole path.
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
from .fitting import Fitter, Loss, OneStep
from .frozen import Frozen

BOX = (0.001, 0.999)  # quantiles of X beyond which a network's Jacobian is not trusted
FIRST_FIT = 20  # times the iterations of the later fits, which start warm
LATER_RATE = 0.07  # of the first fit's


class Backward:
    def __init__(self, equation: Equation, method: str, fitter: Fitter, paths: Simulation) -> None:
        self.equation, self.multistep, self.fitter, self.paths = equation, method == "multistep", fitter, paths
        self.dim, self.targets = equation.dim, paths.objective

    def terminal_loss(self, row: Any, outputs: Any, noise: Any) -> Any:
        """Fits the terminal condition, and through a small symmetric step its gradient."""
        equation = self.equation
        shock = equation.sigma_times(equation.horizon, row, noise) * math.sqrt(equation.h)
        at, above, below = (equation.number("terminal", row + side * shock) for side in (0.0, 1.0, -1.0))
        return (at - outputs[0]) ** 2 + equation.steps * ((above - below) / 2 - outputs[1:] @ shock) ** 2

    def _residual(self, k: int, later: Frozen) -> Loss:
        equation, dim, t = self.equation, self.dim, k * self.equation.h
        box = np.quantile(self.paths.x[:, k + 1], BOX, axis=0) if equation.pde.hamiltonian is not None else None

        def residual(row: Any, outputs: Any, noise: Any) -> Any:
            x, u, gradient = row[:dim], outputs[0], outputs[1:]
            shock = equation.sigma_times(t, x, row[dim:-1] if self.multistep else noise * math.sqrt(equation.h))
            following = x + equation.h * equation.drift(t, x) + shock
            if self.multistep:
                target = row[-1]
            else:
                last = k + 1 == equation.steps
                target = equation.number("terminal", following) if last else later.value(following)
                if equation.pde.obstacle is not None:
                    target = np.maximum(target, equation.number("obstacle", t + equation.h, following))
            hessian = None if box is None else later.hessian(np.clip(following, *box))
            return target - u + equation.h * equation.generator(t, x, u, gradient, hessian) - gradient @ shock

        return residual

    def rows(self, k: int) -> Array:
        x = self.paths.x[:, k]
        return np.column_stack([x, self.paths.noise[:, k], self.targets]) if self.multistep else np.ascontiguousarray(x)

    def problem(self, k: int, later: Policy) -> OneStep:
        residual = self._residual(k, Frozen(later))
        return OneStep(self.rows(k), self.dim, lambda *step: residual(*step) ** 2)

    def start(self, network: MLP) -> tuple[OneStep, Policy]:
        ends = OneStep(np.ascontiguousarray(self.paths.x[:, -1]), self.dim, self.terminal_loss)
        return ends, self.fitter.network(ends, network, self.paths.x[:, -1], self.paths.objective)

    def _carry_back(self, k: int, policy: Policy, later: Policy) -> None:
        residual, now = self._residual(k, Frozen(later)), Frozen(policy)

        def target(row: Any) -> Any:
            u = now.value(row[: self.dim])
            return u + residual(row, np.append(u, now.gradient(row[: self.dim])), None)

        self.targets = self.fitter.each(self.rows(k), self.dim, target)

    def run(self, network: MLP, iterations: int, peak: float) -> tuple[list[Policy], list[float]]:
        """Each step's network and loss, from time 0 on."""
        later, _ = self.fitter.fit(*self.start(network), FIRST_FIT * iterations, peak, "the terminal condition")
        fitted = []
        for k in reversed(range(self.equation.steps)):
            fitted.append(self.fitter.fit(self.problem(k, later), later, iterations, LATER_RATE * peak, f"step {k}"))
            if self.multistep and k:
                self._carry_back(k, fitted[-1][0], later)
            later = fitted[-1][0]
        return [policy for policy, _ in fitted[::-1]], [loss for _, loss in fitted[::-1]]
