"""One step of time, and the shapes that a problem's methods must return for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.tracing.array import Traced, join, lift

Rule = Callable[[float, Any, Any], Any]  # a hand-written policy, (t, x, u) -> control


def euler(state: Any, h: float, drift: Any, shock: Any) -> Any:
    """X(t + h), for traced and for real arrays."""
    return state + (h * drift + shock)


def returned(value: Any) -> Any:
    if value is None:
        raise TypeError("it returned None. Add a `return`.")
    return value


def shaped(value: Any, size: int, what: str) -> Traced:
    """A vector of `size`, from one of that size or from a single constant."""
    array = lift(returned(value))
    if array.size == 1 and array.ndim == 0 and (size == 1 or array.value is not None):
        return lift(array + np.zeros(size)) if size > 1 else array.reshape(1)
    if array.size != size or (array.ndim > 1 and size not in array.shape):
        raise ValueError(f"it returned shape {array.shape}, and must return {what}.")
    return array.reshape(size)


def flattened(value: Any) -> Traced:
    """Every number in an array, or in a list of numbers and arrays."""
    if isinstance(value, list | tuple):
        return join([flattened(part) for part in value])
    return lift(returned(value)).flatten()


def condition(value: Any, may_be_number: bool) -> Traced:
    """What `stop` returns. A Choice of 0 and 1 is a condition too, and any other number is more likely a margin."""
    array = flattened(value)
    if array.size != 1:
        raise ValueError(f"it returned {array.size} conditions, and must return one. Join them with np.any or np.all.")
    if not (array.boolean or may_be_number):
        raise TypeError("it returned a number, and must return a condition, such as x[0] <= 0.")
    return array


def noise_shock(diffusion: Any, noise: Any, n: int) -> Any:
    """diffusion @ noise, as a traced array."""
    diffusion, noises = lift(returned(diffusion)), len(noise)
    if diffusion.shape == (n, noises):
        return diffusion @ noise
    if n == 1 and diffusion.shape == (noises,):
        return diffusion.reshape(1, noises) @ noise
    if noises in (1, n) and diffusion.shape in ((), (1,), (n,)):
        shock = diffusion * noise
        return shock if shock.size == n else shock * np.ones(n)
    raise ValueError(
        f"it returned shape {diffusion.shape}. With state_dim = {n} and noise_dim = {noises}, it must return shape "
        f"({n}, {noises}), or a vector or a number if the noise is diagonal. Set `noise_dim` if that is wrong."
    )
