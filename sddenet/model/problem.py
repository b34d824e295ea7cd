"""The base class of control problems."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from sddenet.support.checks import Array

from .control_sets import as_parts, is_control_set

Method = TypeVar("Method", bound=Callable[..., Any])


def thread_safe(method: Method) -> Method:
    """Mark a `history` or `noise` method that changes nothing but its `rng`, so that many threads may feed a GPU."""
    method.thread_safe = True  # type: ignore[attr-defined]
    return method


class Statement:
    """What a user subclasses. A direct subclass lists the names of its methods and of its settings."""

    _methods: ClassVar[list[str]]
    _settings: ClassVar[list[str]]


class _SizeOfControlSet:
    """The default of `control_dim`."""

    def __get__(self, problem: Any, kind: type) -> int:
        given = getattr(kind if problem is None else problem, "control_set", None)
        return sum(part.size for part in as_parts(given)) if is_control_set(given) else 1


class Problem(Statement):
    """Optimise E[Σ h·running + terminal] subject to dX = drift dt + diffusion dW, on a fixed grid.

    Write the methods in NumPy, for one path. `t` is a number. `x` and `u` are arrays that also
    offer their past: `lag`, `memory`, `integral` and `weighted`. Parameters are ordinary
    attributes or dataclass fields, and `horizon` and `steps` must be among them.
    """

    _methods = "drift diffusion running terminal history control_history noise constraint observe solution".split()
    _methods += "transition stop".split()
    _settings = "horizon steps state_dim control_dim noise_dim maximize history_length control_bounds penalty".split()
    _settings += "control_set chance discount stationary sensor_noise population common_noise_dim".split()
    _checked: ClassVar[bool] = True  # the library's own problems skip the trials of their methods and their draws

    horizon: float
    steps: int
    state_dim: int = 1
    control_dim: int = _SizeOfControlSet()  # type: ignore[assignment]
    noise_dim: int | None = None  # state_dim
    maximize: bool = False
    history_length: float | None = None  # as far back as the past is read
    control_bounds: Any = (-math.inf, math.inf)  # or a method, (t, x, u) -> (low, high)
    penalty: float | None = None  # of a constraint; training finds one if it is left out
    state_names: Sequence[str] | None = None
    control_names: Sequence[str] | None = None

    # These have no value here, which a dataclass would take for the default of a field of the same name.
    control_set: Any  # a Simplex, a Choice or an Interval, or a list of them
    chance: float | None  # the share of paths that may break the constraint
    discount: float  # a rate
    stationary: bool  # whether it goes on for ever, so that `horizon` is only the length simulated at a time
    sensor_noise: Any  # the deviation of white noise on each observation
    population: int  # members that interact through sd.mean; paths come in whole populations, side by side
    common_noise_dim: int  # how many of the last noises they share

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
    transition: Any  # (t, x, u, noise) -> the next state, in place of `drift` and `diffusion`
    stop: Any  # (t, x, u) -> whether the path ends now, and pays `terminal`
