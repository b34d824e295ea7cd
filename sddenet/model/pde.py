"""The base class of PDEs, and a PDE checked and made ready for tracing."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.errors import blaming
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.trace import trace
from sddenet.tracing.verify import verify_on

from .parameters import check_spelling
from .problem import Problem, Statement
from .sampling import generator
from .step import noise_shock, shaped


class PDE(Statement):
    """u_t + drift·∇u + ½ tr(σσᵀ ∇²u) + driver(t, x, u, σᵀ∇u) = 0, with u(horizon, x) = terminal(x).

    Write the methods in NumPy, for one point x of shape `(dim,)`. With a `hamiltonian`, the equation
    is u_t + H(t, x, u, ∇u, ∇²u) = 0, and `drift` and `diffusion` only say where it is learned.
    """

    _methods = "drift diffusion driver terminal obstacle hamiltonian".split()
    _settings = "horizon steps dim start".split()

    horizon: float
    steps: int
    dim: int = 1
    start: Any = 0.0  # the point x₀ whose value is wanted
    exact: Any = None  # u(0, x₀), if it is known

    def drift(self, t: float, x: Any) -> Any:
        return 0.0

    def diffusion(self, t: float, x: Any) -> Any:
        """σ: shape `(dim, dim)`, or a vector or a number if it is diagonal."""
        return 1.0

    def driver(self, t: float, x: Any, y: Any, z: Any) -> Any:
        return 0.0

    terminal: Any = None  # (x) -> u at the horizon; required
    obstacle: Any = None  # (t, x) -> what stopping pays, which u never falls below
    hamiltonian: Any = None  # (t, x, u, gradient, hessian) -> H


class _Call(NamedTuple):
    """A user's method, the checked call of it, and the shapes of that call's inputs after t, by name."""

    method: Any
    call: Callable[..., Any]
    shapes: dict[str, tuple[int, ...]]

    def traced(self, t: float) -> Any:
        inputs = (Traced(Node("input", math.prod(shape), (), name), shape) for name, shape in self.shapes.items())
        return self.call(t, *inputs)


class Equation:
    """A PDE, checked. Its methods take traced arrays, and report mistakes at the user's own line."""

    def __init__(self, pde: PDE) -> None:
        if not isinstance(pde, PDE):
            hint = " Train a control problem with sd.train." if isinstance(pde, Problem) else ""
            raise TypeError(f"Expected an instance of a subclass of sddenet.PDE, not {pde!r}.{hint}")
        check_spelling(pde, PDE)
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

    def with_steps(self, steps: int) -> Equation:
        other = copy.copy(self)
        other.steps, other.h = steps, self.horizon / steps
        return other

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

    def _calls(self) -> dict[str, _Call]:
        """The methods that the PDE has."""
        x, y, z, hessian = ("x", (self.dim,)), ("y", ()), ("z", (self.dim,)), ("hessian", (self.dim, self.dim))
        calls: dict[str, tuple[Callable[..., Any], list[tuple[str, tuple[int, ...]]]]] = {
            "drift": (self.drift, [x]),
            "diffusion": (self.sigma_times, [x, z]),
            "driver": (partial(self.number, "driver"), [x, y, z]),
            "terminal": (lambda t, x: self.number("terminal", x), [x]),
            "obstacle": (partial(self.number, "obstacle"), [x]),
            "hamiltonian": (partial(self.number, "hamiltonian"), [x, y, z, hessian]),
        }
        return {
            name: _Call(method, call, dict(inputs))
            for name, (call, inputs) in calls.items()
            if (method := getattr(self.pde, name)) is not None
        }

    def graphs(self, t: float) -> dict[str, Graph]:
        """Each method that the PDE has, traced at time t."""
        return {name: Graph([trace(call.method, call.traced, [t])], name) for name, call in self._calls().items()}

    def verify(self) -> None:
        """Refuse a method whose graph differs from its result on real arrays, at the first, middle or last step."""
        rng = generator("trials")
        for k in sorted({0, self.steps // 2, self.steps - 1}):
            t = k * self.h
            for method, call, shapes in self._calls().values():
                inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
                inputs["x"] = self.start + math.sqrt(t) * inputs["x"]
                if "hessian" in inputs:
                    inputs["hessian"] = (inputs["hessian"] + inputs["hessian"].T) / 2
                verify_on(method, partial(call, t), list(inputs.values()))
