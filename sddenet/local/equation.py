"""A PDE, checked and made ready for tracing."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import checks, limits
from ..checks import Array
from ..model import noise_shock, shaped
from ..problem import PDE, Problem, check_spelling
from ..tracing.array import lift
from ..tracing.record import blaming

METHODS = ("drift", "diffusion", "driver", "terminal", "obstacle", "hamiltonian")
SETTINGS = ("horizon", "steps", "dim", "start")


class Equation:
    """A PDE, checked. Its methods take traced arrays, and report mistakes at the user's own line."""

    def __init__(self, pde: PDE) -> None:
        if not isinstance(pde, PDE):
            hint = " Train a control problem with sd.train." if isinstance(pde, Problem) else ""
            raise TypeError(f"Expected an instance of a subclass of sddenet.PDE, not {pde!r}.{hint}")
        check_spelling(pde, PDE, METHODS, SETTINGS)
        self.pde, self.name = pde, type(pde).__name__
        for name in "horizon", "steps", "terminal":
            if getattr(pde, name, None) is None:
                raise ValueError(f"{self.name} has no `{name}`. A PDE needs `horizon`, `steps` and `terminal`.")
        self.horizon = checks.number("horizon", pde.horizon, 0, strict=True)
        self.steps = checks.whole("steps", pde.steps, 1, limits.STEPS)
        self.dim = checks.whole("dim", pde.dim, 1, limits.DIMENSION // 2 - 2)
        self.h, start = self.horizon / self.steps, checks.real_array("start", pde.start)
        if start.shape not in ((), (self.dim,)):
            raise ValueError(f"start has shape {start.shape}, and must be a number or have ({self.dim},).")
        self.start = np.broadcast_to(start, self.dim)
        self.widening: Array | None = None  # multiplies each coordinate's noise

    def number(self, name: str, *args: Any) -> Any:
        """The result of one of the methods that give one number."""
        method = getattr(self.pde, name)
        with blaming(method):
            return shaped(method(*args), 1, "one number. Add the components up with np.sum")[0]

    def drift(self, t: float, x: Any) -> Any:
        with blaming(self.pde.drift):
            return shaped(self.pde.drift(t, x), self.dim, f"shape ({self.dim},), as dim = {self.dim}")

    def sigma(self, t: float, x: Any) -> Any:
        sigma = self.pde.diffusion(t, x)
        if self.widening is None:
            return sigma
        return lift(sigma) * (self.widening[:, None] if lift(sigma).ndim == 2 else self.widening)

    def sigma_times(self, t: float, x: Any, vector: Any, transposed: bool = False) -> Any:
        with blaming(self.pde.diffusion):
            sigma = lift(self.sigma(t, x))
            return noise_shock(sigma.T if transposed else sigma, vector, self.dim)

    def curvature(self, t: float, x: Any, hessian: Any) -> Any:
        """tr(σσᵀ hessian)."""
        sigma = lift(self.sigma(t, x))
        return np.sum(sigma * (hessian @ sigma)) if sigma.ndim == 2 else np.sum(sigma**2 * np.diagonal(hessian))

    def generator(self, t: float, x: Any, u: Any, gradient: Any, hessian: Any = None) -> Any:
        """What the equation has beyond the training diffusion's own terms."""
        if self.pde.hamiltonian is None:
            return self.number("driver", t, x, u, self.sigma_times(t, x, gradient, transposed=True))
        own = self.drift(t, x) @ gradient + self.curvature(t, x, hessian) / 2
        return self.number("hamiltonian", t, x, u, gradient, hessian) - own


class Forward(Problem):
    """The training diffusion, as an uncontrolled problem whose objective is the terminal condition."""

    def __init__(self, equation: Equation) -> None:
        self._equation = equation
        self.horizon, self.steps, self.state_dim = equation.horizon, equation.steps, equation.dim

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return self._equation.start[None, None]

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self._equation.drift(t, x.copy())

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self._equation.sigma(t, x.copy())

    def terminal(self, x: Any) -> Any:
        return self._equation.number("terminal", x.copy())
