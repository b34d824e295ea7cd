"""Calling a problem's `history` and `noise`, and reading the shapes that they return."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.errors import blaming

Draw = Callable[[np.random.Generator, int], Array]
_drawing = threading.RLock()


@contextmanager
def calling(method: Any) -> Iterator[None]:
    """Unless it is marked as thread-safe, a method may keep state, and so runs on one thread at a time."""
    with nullcontext() if getattr(method, "thread_safe", False) else _drawing, blaming(method):
        yield


def unlike(paths: int, *sizes: int, stride: int = 1) -> int:
    """A number of paths, from `paths` on, that cannot be mistaken for another axis."""
    while paths in sizes:
        paths += stride
    return paths


def shaped_history(name: str, value: Any, paths: int, points: int, n: int) -> Array:
    """As `(paths or 1, points, n)`, by broadcasting or with axes left out. A shape with two meanings is refused."""
    array = checks.real_array(name, value)
    readings = [array]
    if n == 1:
        readings.append(array[..., None])
    if array.shape == (paths, n) or (n == 1 and array.shape == (paths,)):
        readings.append(array.reshape(paths, 1, n))
    fitting = []
    for reading in readings:
        shape = (1,) * (3 - reading.ndim) + reading.shape
        if len(shape) == 3 and all(size in (1, full) for size, full in zip(shape, (paths, points, n), strict=True)):
            fitting.append(np.broadcast_to(reading, (shape[0], points, n)))
    if not fitting:
        raise ValueError(
            f"{name} has shape {array.shape}, and must broadcast to (paths, times, state_dim) = "
            f"({paths}, {points}, {n}). To resample stored paths, use data[rng.integers(len(data), size=paths)]."
        )
    if any(np.any(other != fitting[0]) for other in fitting[1:]):
        raise ValueError(
            f"{name} has shape {array.shape}, which may be one path at {points} times or the starts of {paths} paths. "
            f"Reshape it to (1, {points}, {n}) for the first, with `paths` for their number, "
            f"or to ({paths}, 1, {n}) for the second."
        )
    return fitting[0]


def times_to_zero(steps: int, h: float) -> Array:
    return np.arange(-steps, 1) * h


def draw_history(method: Any, times: Array, n: int, rng: np.random.Generator, paths: int) -> Array:
    with calling(method):
        return shaped_history("the history", method(times, rng, paths), paths, len(times), n)


def check_time_axis(method: Any, times: Array, n: int) -> None:
    """With as many times as components, refuse a history whose last axis is the time."""
    if not len(times) == n > 1:
        return
    with calling(method):
        try:
            last = np.shape(method(times[1:], np.random.default_rng(0), unlike(5, n, n - 1)))[-1:]
            whole = np.shape(method(times, np.random.default_rng(0), unlike(5, n, n - 1)))[-1:]
        except Exception:  # it is made for these times alone
            return
        if (last, whole) == ((n - 1,), (n,)):
            raise ValueError(
                "its last axis runs over the times, and must run over the state's components, as in "
                "(paths, times, state_dim). Use t[:, None], or np.stack([...], axis=-1)."
            )
