"""Three PDEs with known values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.model.pde import PDE
from sddenet.support import checks


@dataclass
class HJB(PDE):
    """Linear-quadratic control with a logarithmic terminal cost.

    u_t + Δu - |∇u|² = 0,  u(T, x) = log((1 + |x|²) / 2),  from x = 0
    """

    dim: int = 100
    horizon: float = 1.0
    steps: int = 20

    def diffusion(self, t: float, x: Any) -> float:
        return math.sqrt(2)

    def driver(self, t: float, x: Any, y: Any, z: Any) -> Any:
        return -(z @ z) / 2

    def terminal(self, x: Any) -> Any:
        return np.log((1 + x @ x) / 2)

    @property
    def exact(self) -> float | None:
        """-log E exp(-u(T, X_T)), where 1 / (1 + |X_T|²) is the Laplace transform of a χ² variable's, integrated."""
        from scipy.integrate import quad

        if np.any(self.start):
            return None
        rate = 1 + 2 * self.dim * self.horizon  # at which the integrand falls from s = 0

        def integrand(level: float) -> float:
            """In log(rate * s), where it is smooth for any dimension and horizon."""
            s = math.exp(level) / rate
            return math.exp(level - s - self.dim / 2 * math.log1p(4 * self.horizon * s))

        return -math.log(2 * quad(integrand, -40, math.log(40 * rate), points=[0], limit=200)[0] / rate)


@dataclass
class AllenCahn(PDE):
    """A reaction-diffusion equation.

    u_t + Δu + u - u³ = 0,  u(T, x) = 1 / (2 + 0.4 |x|²),  from x = 0
    """

    dim: int = 100
    horizon: float = 0.3
    steps: int = 20

    def diffusion(self, t: float, x: Any) -> float:
        return math.sqrt(2)

    def driver(self, t: float, x: Any, y: Any, z: Any) -> Any:
        return y - y**3

    def terminal(self, x: Any) -> Any:
        return 1 / (2 + 0.4 * (x @ x))


@dataclass
class Merton(PDE):
    """Investment with exponential utility, where the control sets the volatility.

    u_t - ½ sharpe² u_x² / u_xx = 0,  u(T, x) = -exp(-aversion x)
    """

    horizon: float = 1.0
    steps: int = 120
    sharpe: float = 0.6
    aversion: float = 0.5
    start: float = 1.0

    def __post_init__(self) -> None:
        checks.number("aversion", self.aversion, 0, strict=True)

    def drift(self, t: float, x: Any) -> float:
        return self.sharpe

    def hamiltonian(self, t: float, x: Any, u: Any, gradient: Any, hessian: Any) -> Any:
        """The true u_xx is -aversion u_x. A learned one is kept from straying near zero."""
        concavity = np.maximum(-hessian[0, 0], 0.2 * self.aversion * abs(gradient[0]) + 1e-12)
        return self.sharpe**2 * gradient[0] ** 2 / (2 * concavity)

    def terminal(self, x: Any) -> Any:
        return -np.exp(-self.aversion * x)

    @property
    def exact(self) -> float:
        return -math.exp(-self.aversion * self.start - self.sharpe**2 * self.horizon / 2)
