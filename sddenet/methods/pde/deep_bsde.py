"""Deep BSDE (E, Han & Jentzen): shoot Y forward from u(0, x₀), and match the terminal condition.

One network with the time among its inputs serves all steps.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.evaluation.scoring import Simulation
from sddenet.methods.fitting import Fit, Fitter
from sddenet.model.pde import Equation
from sddenet.model.problem import Problem
from sddenet.model.step import euler
from sddenet.optimisers.base import Optimiser
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .probing import value_size
from .scheme import SolveState


class Shooting(Problem):
    """The state is (X, Y), and the control the network's (u, ∇u), whose u counts only at time 0."""

    _checked = False

    def __init__(self, equation: Equation) -> None:
        self._equation, self.horizon, self.steps = equation, equation.horizon, equation.steps
        self.noise_dim, self.state_dim, self.control_dim = equation.dim, equation.dim + 1, equation.dim + 1

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return np.append(self._equation.start, 0.0)[None, None]

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return x[:-1]

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        equation, point, gradient = self._equation, x[:-1], u[1:]
        start = float(t == 0) * u[0]
        shock = equation.sigma_times(t, point, noise)
        change = start + gradient @ shock - equation.h * equation.generator(t, point, x[-1] + start, gradient)
        return np.append(euler(point, equation.h, equation.drift(t, point), shock), x[-1] + change)

    def terminal(self, x: Any) -> Any:
        return (x[-1] - self._equation.number("terminal", x[:-1])) ** 2


class DeepBsde:
    """A `Scheme` of one fit."""

    carried: Array | None = None

    def __init__(self, equation: Equation, fitter: Fitter, paths: Simulation, iterations: int) -> None:
        self.problem, self.fitter, self.paths, self.lengths = Shooting(equation), fitter, paths, [iterations]
        self.size = value_size(equation, paths)

    def first_network(self, network: Network) -> Policy:
        return self.fitter.network(self.problem, network, self.paths.x[:, -1], self.paths.objective, self.size)

    def fit(self, state: SolveState, later: Policy, peak: float, earlier: Optimiser | None) -> Fit:
        return Fit(self.fitter, self.problem, later, self.lengths[0], peak, "the rollout")

    def carried_on(self, state: SolveState, policy: Policy, later: Policy) -> None:
        return None
