"""Reading `control_bounds`, which is (lows, highs) and is easily taken for SciPy's pair for each control."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import Traced, join, lift

from .step import flattened, returned


def _side(side: Any, default: float, size: int) -> Array:
    values = [default if value is None else value for value in np.broadcast_to(np.array(side, object), size)]
    return np.array(values, float)


def _sides(low: Any, high: Any, size: int) -> tuple[Array, Array]:
    return _side(low, -math.inf, size), _side(high, math.inf, size)


def _leave_room(low: Array, high: Array) -> bool:
    return bool(np.all(low <= high) and np.all(low < math.inf) and np.all(high > -math.inf))


def _as_pairs(given: Any, size: int) -> tuple[Array, Array] | None:
    """The bounds, if `given` makes sense as a (low, high) for each control."""
    with suppress(TypeError, ValueError):
        pairs = np.array(given, object)
        if pairs.shape == (size, 2) and _leave_room(*(bounds := _sides(pairs[:, 0], pairs[:, 1], size))):
            return bounds
    return None


def control_bounds(given: Any, size: int) -> tuple[Array, Array]:
    """The lows and the highs. Only with two controls can pairs be mistaken for them."""
    pairs = _as_pairs(given, size)
    if pairs and size != 2:
        return pairs
    try:
        low, high = (None, None) if given is None else given
        low, high = _sides(low, high, size)
    except (TypeError, ValueError):
        raise ValueError(
            f"control_bounds must be (low, high), each a number or {size} numbers, not {given!r}."
        ) from None
    if pairs and not np.array_equal(pairs, (low, high)):
        of_tuples = all(isinstance(part, tuple) for part in given)
        like_scipy = isinstance(given, list) and of_tuples
        spelt_out = isinstance(given, tuple) and not of_tuples
        if like_scipy and not _leave_room(low, high):
            return pairs
        if like_scipy or (np.any(low == high) and not spelt_out):
            raise ValueError(
                f"control_bounds is (lows, highs), not a pair for each control, and {given!r} may mean either. "
                f"If these are pairs, write ({pairs[0].tolist()}, {pairs[1].tolist()}), "
                f"and otherwise ({low.tolist()}, {high.tolist()})."
            )
    if not _leave_room(low, high):
        raise ValueError(f"control_bounds is (low, high), and leaves no value between {low} and {high}.")
    return low, high


def _moving_side(side: Any, default: float, size: int) -> Traced:
    if isinstance(side, list | tuple):
        side = [default if item is None else item for item in side]
    values = flattened(default if side is None else side)
    if values.size not in (1, size):
        raise ValueError(f"it returned a bound with {values.size} values, and must give one, or control_dim = {size}.")
    return lift(values + np.zeros(size))


def moving_bounds(given: Any, size: int) -> Traced:
    """The lows and then the highs, from what a `control_bounds` method returns."""
    try:
        low, high = returned(given)
    except ValueError:
        raise ValueError(f"it must return (low, high), each a number or {size} numbers.") from None
    if size == 2 and isinstance(given, list) and all(isinstance(part, tuple) for part in given):
        raise ValueError("it returned a list of pairs, which may be one for each control. Return ([lows], [highs]).")
    return join([_moving_side(low, -math.inf, size), _moving_side(high, math.inf, size)])
