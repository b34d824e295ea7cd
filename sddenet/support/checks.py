"""Checks of user-supplied values, with messages that name the cause and the remedy."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import Unknown

Array = NDArray[Any]


def _refuse_traced(name: str, value: Any) -> None:
    if getattr(value, "is_traced", False):
        raise TypeError(f"{name} cannot be {value.kind}. Give it one fixed value.")


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False) -> float:
    """A finite number in [low, high], or in (low, high) if `strict`."""
    _refuse_traced(name, value)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    result = float(value)
    if not (math.isfinite(result) and (low < result < high if strict else low <= result <= high)):
        above, below = ("above", "below") if strict else ("at least", "at most")
        limits = [f"{word} {limit:,.12g}" for word, limit in ((above, low), (below, high)) if math.isfinite(limit)]
        raise ValueError(f"{name} must be {' and '.join(limits) or 'finite'}, not {value}.")
    return result


def whole(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    if number(name, value, low, high) % 1:
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(value)


def suggestion(word: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        error = Unknown(f"Unknown {name} {value!r}.{suggestion(value, options)} Choose from: {', '.join(options)}.")
        error.word = str(value)
        raise error
    return value


def _masked(value: Any, axes: int) -> bool:
    """Whether an array, or one in nested lists, has masked entries, whose mask `np.asarray` would drop."""
    if isinstance(value, list | tuple):
        return axes > 1 and any(_masked(item, axes - 1) for item in value)
    return bool(np.ma.is_masked(value))


def real_array(name: str, value: Any) -> Array:
    """Finite real numbers, as float64."""
    _refuse_traced(name, value)
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO" or value is None:
            raise TypeError
        array = array.astype(float, copy=False)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of real numbers, not {repr(value)[:60]}.") from None
    if _masked(value, array.ndim):
        raise ValueError(f"{name} has masked entries. Fill them in, as with `a.filled(0)`, or remove them.")
    finite = np.isfinite(array)
    if not finite.all():
        index = tuple(int(i) for i in np.argwhere(~finite)[0])
        place = f" at index {index}" if index else ""
        raise ValueError(f"{name} holds {array[index]}{place}. Fill in or remove the missing values.")
    return array


def whole_steps(name: str, length: Any, h: float, limit: int) -> int:
    """How many steps of h make `length`, which must be a whole number of them up to rounding."""
    exact = number(name, length, 0) / h
    if exact > limit + 0.5:
        raise ValueError(
            f"{name} = {length:g} spans {exact:,.0f} steps, above the limit of {limit:,}. Use fewer steps."
        )
    steps = round(exact)
    if abs(exact - steps) > 1e-9 + 1e-7 * steps:
        below = math.floor(exact)
        raise ValueError(
            f"{name} = {length:.10g} spans {exact:.8g} steps of h = {h:.10g}. Choose a whole number of steps, "
            f"such as {below * h:.10g} or {(below + 1) * h:.10g}, or change `steps`."
        )
    return steps
