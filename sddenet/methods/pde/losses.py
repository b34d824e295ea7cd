"""What the backward schemes minimise, for one traced point.

From x, an Euler step leads to m ± s, with m = x + h drift and s = σΔW. The published loss is the
square of U' - U + hF - G·s, where (U, G) is the network at x, U' the next step's at m + s, and F is
`Equation.generator`. Over both signs of s, that is the square of an even part, which fits U, plus
that of an odd part, which fits G:

    even = mean(U' + θhF') - U + (1 - θ)hF        odd = half the difference of (U' + 2θhF') - G·s

θ = 0 is the published Euler rule, and θ = ½ the trapezoid rule. Nearly all the noise in the even
part is ½ sᵀ∇²u s, so an estimate of that, less its mean, is subtracted.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sddenet.model.pde import Equation
from sddenet.policies.feedforward import Feedforward

PROBE = 0.1  # of a step's shock: the length of a finite difference


def softened(square: Any, scale: float) -> Any:
    """`square` while it is below `scale`, and growing as its root beyond: a smooth Huber loss."""
    return 2 * square / (1 + np.sqrt(1 + square / scale))


def terminal_parts(equation: Equation, x: Any, outputs: Any, noise: Any) -> tuple[Any, Any]:
    """The errors in the terminal condition, and in its slope along a shock."""
    shock = equation.sigma_times(equation.horizon, x, noise * math.sqrt(equation.h))
    at, above, below = (equation.number("terminal", x + side * PROBE * shock) for side in (0.0, 1.0, -1.0))
    return at - outputs[0], (above - below) / (2 * PROBE) - outputs[1:] @ shock


class Step:
    """Step k, given the `later` network of step k + 1, where the obstacle counts if it `may_stop`."""

    def __init__(self, equation: Equation, quadrature: str, k: int, later: Feedforward, may_stop: bool = True) -> None:
        self.equation, self.later, self.t, self.last = equation, later, k * equation.h, k + 1 == equation.steps
        self.may_stop = may_stop and equation.pde.obstacle is not None
        # The driver need not exist at the horizon, and one Euler step keeps the second order.
        self.theta = 0.5 if quadrature == "trapezoid" and not self.last else 0.0

    def move(self, x: Any, noise: Any) -> tuple[Any, Any]:
        """m and s."""
        equation, h = self.equation, self.equation.h
        return x + h * equation.drift(self.t, x), equation.sigma_times(self.t, x, noise * math.sqrt(h))

    def _ahead(self, point: Any) -> tuple[Any, Any]:
        """U' and θhF'."""
        equation, t = self.equation, self.t + self.equation.h
        u, gradient = (equation.number("terminal", point), None) if self.last else self.later.value_and_gradient(point)
        if self.may_stop:
            u = np.maximum(u, equation.number("obstacle", t, point))
        return u, self.theta * equation.h * equation.generator(t, point, u, gradient) if self.theta else 0.0

    def _bend(self, x: Any, middle: Any, noise: Any) -> Any:
        """sᵀ∇²u s less its mean, from the Hessian's one row along σᵀ∇u, which costs the same in any dimension.

        Over exchangeable parts, the rest of the Hessian is all but diagonal. A probe along the noise's signs then
        finds that diagonal, and as they are independent of its sizes, the mean stays zero.
        """
        equation, root = self.equation, math.sqrt(self.equation.h)

        def z_at(point: Any) -> Any:
            return equation.sigma_times(self.t, x, self.later.gradient(point), transposed=True)

        def hessian_times(direction: Any) -> Any:
            return (z_at(middle + equation.sigma_times(self.t, x, direction * (PROBE * root))) - z) * (root / PROBE)

        z = z_at(middle)
        axis = z / np.sqrt(z @ z + (z @ z == 0))
        row, along = hessian_times(axis), axis @ noise
        bend = 2 * along * (row @ noise) - (row @ axis) * (along**2 + 1)
        if not self.later.network.exchanges_inputs:
            return bend
        signs = np.sign(noise)
        rest = hessian_times(signs - (axis @ signs) * axis)
        return bend + (signs * (rest - (axis @ rest) * axis)) @ (noise**2 - 1)

    def parts(self, x: Any, u: Any, gradient: Any, noise: Any) -> tuple[Any, Any]:
        """The even and the odd part, for standard normal `noise`."""
        equation, t, h = self.equation, self.t, self.equation.h
        middle, shock = self.move(x, noise)
        if equation.pde.hamiltonian is None:
            # Next to a jump in the terminal condition, the estimate would add noise.
            hessian, bend = None, 0.0 if self.last else self._bend(x, middle, noise)
        else:
            hessian = self.later.hessian(middle)
            bend = shock @ hessian @ shock - h * equation.curvature(t, x, hessian)
        (above, push_above), (below, push_below) = self._ahead(middle + shock), self._ahead(middle - shock)
        push = (1 - self.theta) * h * equation.generator(t, x, u, gradient, hessian)
        even = (above + below - bend) / 2 - u + (push_above + push_below) / 2 + push
        return even, (above - below) / 2 + push_above - push_below - gradient @ shock
