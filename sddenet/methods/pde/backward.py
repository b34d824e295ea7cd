"""The backward schemes: one network for each step, fitted from the horizon back, each starting from the last.

    dbdp1, dbdp2  The target is the next step's network. In dbdp2, the gradient G is U's own.
    corrected     As dbdp1. The solve's audit then corrects the value.
    pwg           As dbdp1. The Hessian is the Jacobian of the next network's G.
    multistep     As pwg, but U's target also has the residuals of all later steps along the point's path.
                  In the mean, that is the terminal condition carried back, so errors of fit do not add up.

`losses` has the formulas.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from sddenet.evaluation.scoring import Simulation
from sddenet.methods.fitting import Fit, Fitter, OneStep, map_rows
from sddenet.model.pde import Equation
from sddenet.optimisers.base import Optimiser
from sddenet.optimisers.soap import Soap
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .losses import Step, softened, terminal_parts
from .probing import align_first_layer, value_size
from .scheme import SolveState

FIRST_FIT = 60  # times the iterations of the later fits, which start warm
SETTLING = 20  # the j-th fit after it is longer by SETTLING / j, to grow what the terminal condition lacks
LATER_RATE = 0.2  # of the first fit's
MOMENTUM = 0.9  # of the last step's change of a DeepSet's weights, with which the next fit starts
TERMINAL_SCALE = 1e-3  # of the terminal condition's spread: the error at which its loss softens
HEADROOM = 1e8  # times the smallest number: the least scale that a loss can be divided by
SLOPE_WEIGHT = 4.0  # of the odd part, which is of order √h, and would otherwise leave G behind


class Backward:
    """A `Scheme`. Fit 0 is of the terminal condition, and fit j of the step j before the horizon."""

    def __init__(
        self, equation: Equation, method: str, quadrature: str, fitter: Fitter, paths: Simulation, iterations: int
    ) -> None:
        self.equation, self.quadrature, self.fitter, self.paths, self.dim = (
            equation,
            quadrature,
            fitter,
            paths,
            equation.dim,
        )
        self.size = value_size(equation, paths)
        later = (round(iterations * (1 + SETTLING / j)) for j in range(1, equation.steps + 1))
        self.lengths = [FIRST_FIT * iterations, *later]
        self.carried = np.zeros(len(paths.x)) if method == "multistep" else None  # each path's residuals, summed
        # The weight changes what is learned only where G is tied to U and the parts disagree at first order.
        self.weight = 1.0 if (method, quadrature) == ("dbdp2", "euler") else SLOPE_WEIGHT

    def _loss(self, even: Any, odd: Any, scale: float) -> Any:
        return softened(even**2 + self.weight * odd**2, max(scale, HEADROOM * float(np.finfo(self.fitter.dtype).tiny)))

    def terminal_problem(self) -> OneStep:
        scale = (TERMINAL_SCALE * self.size) ** 2
        points = np.ascontiguousarray(self.paths.x[:, -1])
        return OneStep(points, self.dim, lambda *given: self._loss(*terminal_parts(self.equation, *given), scale))

    def first_network(self, network: Network) -> Policy:
        points = np.ascontiguousarray(self.paths.x[:, -1])
        policy = self.fitter.network(self.terminal_problem(), network, points, self.paths.objective, self.size)
        if network.family == "feedforward":
            align_first_layer(self.equation, policy, points[::2])  # the paths come in mirrored pairs
        return policy

    def step_problem(self, k: int, later: Policy, carried: Array | None, scale: float = math.inf) -> OneStep:
        """Step k's fit, with a loss that softens at `scale`."""
        step, x = Step(self.equation, self.quadrature, k, Feedforward(later)), self.paths.x[:, k]

        def loss(row: Any, outputs: Any, noise: Any) -> Any:
            even, odd = step.parts(row[: self.dim], outputs[0], outputs[1:], noise)
            return self._loss(even if carried is None else even + row[-1], odd, scale)

        return OneStep(np.ascontiguousarray(x) if carried is None else np.column_stack([x, carried]), self.dim, loss)

    def fit(self, state: SolveState, later: Policy, peak: float, earlier: Optimiser | None) -> Fit:
        index, k = len(state.losses), self.equation.steps - len(state.losses)
        if index == 0:
            problem, what = self.terminal_problem(), "the terminal condition"
        else:
            # A Hamiltonian can be wild at a few far points. Softening the loss there keeps them from steering
            # the fit, and adds no bias to speak of only because the whole Hessian has taken out the skewed noise.
            scale = state.losses[-1] if self.equation.pde.hamiltonian is not None and index > 1 else math.inf
            problem, what, peak = self.step_problem(k, later, state.carried, scale), f"step {k}", LATER_RATE * peak
        if later.network.exchanges_inputs and index > 2:
            # Its pooled means drift by many of their deviations, which a short fit could not follow from rest.
            later = later.with_weights(state.weights[-1] + MOMENTUM * (state.weights[-1] - state.weights[-2]))
        # The loss takes its noise with both signs, so an antithetic pair would be one point twice.
        optimiser = partial(Soap.following, earlier)
        return Fit(self.fitter, problem, later, self.lengths[index], peak, what, optimiser, paired=False)

    def carried_on(self, state: SolveState, policy: Policy, later: Policy) -> Array | None:
        """Adds what a step's fit leaves on each path. The odd part has mean zero, and would only add noise."""
        k, dim, now = self.equation.steps - len(state.losses), self.dim, Feedforward(policy)
        if state.carried is None or k in (0, self.equation.steps):
            return state.carried
        step = Step(self.equation, self.quadrature, k, Feedforward(later))
        rows = np.column_stack([self.paths.x[:, k], self.paths.noise[:, k] / math.sqrt(self.equation.h)])

        def even(row: Any) -> Any:
            return step.parts(row[:dim], *now.value_and_gradient(row[:dim]), row[dim:])[0]

        return np.asarray(state.carried + map_rows(rows, even, 1, self.fitter.device)[:, 0])
