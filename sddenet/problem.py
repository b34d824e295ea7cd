"""The base classes of control problems and of PDEs."""

from __future__ import annotations

import dataclasses
import difflib
import dis
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, TypeVar

import numpy as np

from .checks import Array

METHODS = "drift diffusion running terminal history control_history noise constraint observe solution".split()
SETTINGS = "horizon steps state_dim control_dim noise_dim maximize history_length control_bounds penalty".split()
GENERATED = "__repr__", "__eq__", "__hash__"  # a dataclass's, which read every field
Method = TypeVar("Method", bound=Callable[..., Any])


def thread_safe(method: Method) -> Method:
    """Mark a `history` or `noise` method that changes nothing but its `rng`, so that many threads may feed a GPU."""
    method.thread_safe = True  # type: ignore[attr-defined]
    return method


class Problem:
    """Optimise E[Σ h·running + terminal] subject to dX = drift dt + diffusion dW, on a fixed grid.

    Write the methods in NumPy, for one path. `t` is a number. `x` and `u` are arrays that also
    offer their past: `lag`, `memory`, `integral` and `weighted`. Parameters are ordinary
    attributes or dataclass fields, and `horizon` and `steps` must be among them.
    """

    horizon: float
    steps: int
    state_dim: int = 1
    control_dim: int = 1
    noise_dim: int | None = None  # state_dim
    maximize: bool = False
    history_length: float | None = None  # the longest finite lag or window
    control_bounds: tuple[Any, Any] = (-math.inf, math.inf)
    penalty: float | None = None  # needed with a constraint
    state_names: Sequence[str] | None = None
    control_names: Sequence[str] | None = None

    def drift(self, t: float, x: Any, u: Any) -> Any:
        """Shape `(state_dim,)`."""
        return 0.0

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        """Shape `(state_dim, noise_dim)`, or a vector or a number for diagonal noise."""
        return 0.0 if self.noise_dim is None else np.zeros((self.state_dim, self.noise_dim))

    def running(self, t: float, x: Any, u: Any) -> Any:
        """The cost, or the reward, per unit of time."""
        return 0.0

    def terminal(self, x: Any) -> Any:
        """The cost, or the reward, at the horizon."""
        return 0.0

    def history(self, t: Array, rng: np.random.Generator, paths: int) -> Any:
        """X at the times `t` ≤ 0, broadcastable to `(paths, len(t), state_dim)`."""
        return 0.0

    def control_history(self, t: float) -> Any:
        """The control at one time before 0."""
        return 0.0

    # Optional, and absent unless a subclass defines them:
    noise: Any = None  # (rng, paths) -> increments of shape (paths, steps, noise_dim)
    constraint: Any = None  # (t, x) -> components that should be ≥ 0
    observe: Any = None  # (t, x, u) -> what a policy may read
    solution: Any = None  # (t, x, u) -> a known policy's control


class PDE:
    """u_t + drift·∇u + ½ tr(σσᵀ ∇²u) + driver(t, x, u, σᵀ∇u) = 0, with u(horizon, x) = terminal(x).

    Write the methods in NumPy, for one point x of shape `(dim,)`. With a `hamiltonian`, the equation
    is u_t + H(t, x, u, ∇u, ∇²u) = 0, and `drift` and `diffusion` only say where it is learned.
    """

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


class SeesNoise(Problem):
    """For the local methods: `drift` and `running` get the step's noise as a last argument, in place of `diffusion`."""


def parameters(problem: Any) -> dict[str, Any]:
    """A problem's public data: its dataclass fields, and the attributes of it and its classes."""
    names = [field.name for field in dataclasses.fields(problem)] if dataclasses.is_dataclass(problem) else []
    for owner in (*reversed(type(problem).__mro__), problem):
        if owner not in (Problem, PDE, object):
            names += [
                name
                for name, value in getattr(owner, "__dict__", {}).items()
                if not name.startswith("_") and name not in METHODS and not hasattr(value, "__get__")
            ]
    return {name: getattr(problem, name) for name in names}


def _attributes_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _attributes_read(inner)


def _code(member: Any) -> CodeType | None:
    """Of a method or a property, under any decorators."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    return getattr(inspect.unwrap(function), "__code__", None)


def _is_used(name: str, members: dict[str, Any]) -> bool:
    """Whether one of a problem's methods reads `name`."""
    codes = [_code(value) for key, value in members.items() if key not in GENERATED and hasattr(value, "__get__")]
    return any(name in _attributes_read(code) for code in codes if code)


def check_spelling(
    problem: object, base: type = Problem, methods: Sequence[str] = METHODS, settings: Sequence[str] = SETTINGS
) -> None:
    """Refuse a near miss of a member that is left at its default, such as `difusion`, if nothing reads it."""
    own: dict[str, Any] = {}
    for owner in (*type(problem).__mro__, problem):
        if owner not in (base, object):
            own.update(getattr(owner, "__dict__", {}))
    for name, value in own.items():
        if name.startswith("_") or hasattr(base, name) or name in settings:
            continue
        unset = [known for known in (methods if callable(value) else settings) if known not in own]
        meant = difflib.get_close_matches(name.lower(), unset, n=1, cutoff=0.82)
        meant += [known for known in ("running", "terminal") if known in unset and name.startswith(known)]
        if meant and not _is_used(name, own):
            code = _code(value)
            place = f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
            raise ValueError(
                f"{place}{type(problem).__name__} defines `{name}` but not `{meant[0]}`. "
                f"Rename it to `{meant[0]}`, or to `_{name}` if it is something of your own."
            )
