"""What a learned solution leaves unsatisfied over one step, and how an error one step later flows back.

With the equation linearised about the learned U, the error e = u - U obeys

    e(t, x) = E[defect + exp(growth) (1 + bent) (1 ± tilt) e(t + h, middle ± shock)]

up to terms in e². `growth`, `tilt` and `bent` come from the generator's slopes in u, ∇u and ∇²u. Each is one
finite difference along the noise, and so costs the same in any dimension.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sddenet.policies.feedforward import Feedforward
from sddenet.tracing.array import lift

from .losses import Step

NUDGE = 1e-5  # of the size of u: the length of a finite difference
RIDGE = 1e-9  # of each variance, so that a singular diffusion can be inverted
# The size of a step's terms in e², from the even and the odd part of its residual, which show how far U is off.
Curvature = Callable[[Any, Any], Any]


class Local(NamedTuple):
    """One number of each kind for each point. In a row, `middle` and `shock` follow them."""

    defect: Any
    neglected: Any  # the size of the terms in e²
    growth: Any
    tilt: Any
    bent: Any
    margin: Any  # of U over the obstacle
    steepness: Any  # |σᵀ∇U|, which is large where the defects are
    level: Any  # U after the step is about level ± rise, and exactly that if it is shot forward
    rise: Any


def _inverse(covariance: Any) -> Any:
    """Gauss-Jordan elimination, on a traced matrix too."""
    variances, identity = np.diagonal(covariance), np.eye(len(covariance))
    both = np.concatenate([covariance + identity * (RIDGE * variances + (variances == 0)), identity], axis=1)
    for i, unit in enumerate(identity):
        both = both - np.outer(both[:, i] - unit, both[i] / both[i, i])
    return both[:, len(identity) :]


@dataclass(frozen=True)
class Linearised:
    """Maps a traced row to a row of `Local`. It holds x, U as shot forward, and noise: twice for a Hamiltonian."""

    step: Step
    now: Feedforward
    size: float  # of u
    mismatch: float | None  # if U is shot forward: by how much it misses the terminal condition

    def _duals(self, x: Any, noises: Any) -> list[Any]:
        """For each noise, the gradient whose σᵀ∇u it is."""
        sigma = lift(self.step.equation.sigma(self.step.t, x))
        if sigma.ndim == 2:
            inverse = _inverse(sigma @ sigma.T) @ sigma
            return [inverse @ noise for noise in noises]
        return [sigma / (sigma**2 + (sigma == 0)) * noise for noise in noises]

    def _slopes(self, x: Any, u: Any, gradient: Any, z: Any, noises: Any) -> tuple[Any, Any, Any, Curvature]:
        """The generator's slopes times h: in u, and along the weights that give a step's mean's two derivatives."""
        equation, t, h, nudge = self.step.equation, self.step.t, self.step.equation.h, NUDGE * self.size
        if equation.pde.hamiltonian is None:
            name, given, (first, second) = "driver", [u, z], (noises[0], None)
        else:
            name, given = "hamiltonian", [u, gradient, self.step.later.hessian(self.step.move(x, noises[0])[0])]
            first, other = self._duals(x, noises)
            # With a second noise in place of its mean, the weight is symmetric, and clipping it moves no mass.
            second = np.outer(first, first) - np.outer(other, other)
        at = equation.number(name, t, x, *given)

        def change(index: int, by: Any) -> Any:
            return equation.number(name, t, x, *given[:index], given[index] + by, *given[index + 1 :]) - at

        growth, tilt, bent = change(0, nudge) * (h / nudge), change(1, first * (nudge / h**0.5)) * (h / nudge), 0.0
        if second is not None:  # the paths have their own drift and diffusion already
            tilt = tilt - h**0.5 * (equation.drift(t, x) @ first)
            bent = change(2, second * (nudge / h)) * (h / nudge) - equation.curvature(t, x, second) / 2

        def curvature(even: Any, odd: Any) -> Any:
            errors = [even * equation.steps**0.5, given[1] * (odd / (np.sqrt(h * (z @ z)) + nudge))]
            errors += [] if second is None else [second * (even / h)]
            return h / 2 * sum(abs(change(index, by) + change(index, -by)) for index, by in enumerate(errors))

        return growth, tilt, bent, curvature

    def __call__(self, row: Any) -> Any:
        step, equation, shot = self.step, self.step.equation, self.mismatch is not None
        t, x, noises = step.t, row[: equation.dim], row[equation.dim + 1 :].reshape(-1, equation.dim)
        noise = noises[0]
        u, gradient = self.now.value_and_gradient(x)
        u = row[equation.dim] if shot else u
        (middle, shock), z = step.move(x, noise), equation.sigma_times(t, x, gradient, transposed=True)
        growth, tilt, bent, curvature = self._slopes(x, u, gradient, z, noises)
        even, odd = (0.0, 0.0) if shot and not step.last else step.parts(x, u, gradient, noise)
        parts = (even, odd) if self.mismatch is None else [self.mismatch / math.sqrt(equation.steps)] * 2
        local = Local(
            defect=(even * (1 + bent) + odd * tilt) * np.exp((1 - step.theta) * growth),
            neglected=curvature(*parts),
            growth=growth,
            tilt=tilt,
            bent=bent,
            margin=1.0 if equation.pde.obstacle is None else u - equation.number("obstacle", t, x),
            steepness=np.sqrt(z @ z),
            level=u - equation.h * equation.generator(t, x, u, gradient) if shot else u,
            rise=gradient @ shock,
        )
        return np.concatenate([np.stack([lift(number) for number in local]), middle, shock])
