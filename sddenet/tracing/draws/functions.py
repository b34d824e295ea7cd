"""What draws need beyond the equations' functions. It adds these kinds of node:

input    `detail` is a `Basic`
scan     `detail` is (operation, length): the running results of each run of the argument
stored   `detail` is a `Reading`
search   how many of the sorted numbers in `detail` are at most the argument
poisson  the count whose cumulative chance first reaches the first argument, at the rate that is the second
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sddenet.kernels.draws import NEGLIGIBLE
from sddenet.support.checks import Array
from sddenet.support.errors import Untraceable
from sddenet.tracing import functions  # noqa: F401  (it registers the usual functions)
from sddenet.tracing.array import FUNCTIONS, Traced, broadcast, lift, take
from sddenet.tracing.graph import Node

from .ranges import value_range

LARGEST_RATE = 256.0  # that is counted up to; the time grows with it, and near 700 the first chance would underflow
MOST_STORED = 2**24  # numbers in one array of data


class Basic(NamedTuple):
    """Independent standard numbers, from this counter of a path's stream on."""

    kind: str  # "normal" or "uniform"
    counter: int


class Reading(NamedTuple):
    """data.flat[argument + offsets]."""

    data: Array
    offsets: Array


def poisson_counts(chance: Any, rate: Any) -> Any:
    """The inverse of the cumulative distribution, as `kernels.draws` finds it."""
    low, high = value_range(lift(rate).node) if isinstance(rate, Traced) else (np.min(rate), np.max(rate))
    if not 0 <= low <= high <= LARGEST_RATE:
        raise Untraceable(f"a Poisson rate that varies is not known to lie between 0 and {LARGEST_RATE:g}.")
    if isinstance(chance, Traced):
        return Traced(
            Node("poisson", chance.size, (chance.node, broadcast(lift(rate), chance.shape).node)), chance.shape
        )
    term, counts, k = np.exp(-rate), np.zeros(np.shape(chance)), 0
    left = chance - term
    while (going := (left > 0) & ((term > NEGLIGIBLE) | (counts < rate))).any():
        counts, k = counts + going, k + 1
        term = term * rate / k
        left = left - term
    return counts


def _read(data: Array, key: tuple[Any, ...]) -> Traced:
    """NumPy lays out the result, from an array in which each traced index runs over its own elements."""
    if data.size > MOST_STORED:
        raise Untraceable(f"its data hold more than {MOST_STORED:,} numbers.")
    if any(getattr(part, "dtype", None) == np.dtype(bool) for part in key):
        raise Untraceable("it reads stored data through a mask.")
    shape, plain, drawn, axis = list(data.shape), list(key), {}, 0
    for place, part in enumerate(key):
        if isinstance(part, Traced):
            low, high = value_range(part.node)
            if not 0 <= low <= high < data.shape[axis]:
                raise Untraceable("an index is not known to lie within its data.")
            drawn[axis], shape[axis], plain[place] = part, part.size, np.arange(part.size).reshape(part.shape)
        axis += data.ndim + 1 - sum(other is not None for other in key) if part is ... else part is not None
    places = [np.asarray(np.broadcast_to(along, shape)[tuple(plain)]) for along in np.indices(shape, sparse=True)]
    strides = [math.prod(data.shape[axis + 1 :]) for axis in range(data.ndim)]
    first, *others = (take(part * float(strides[axis]), places[axis]) for axis, part in drawn.items())
    index = sum(others, first)
    offsets = sum((places[axis] * strides[axis] for axis in range(data.ndim) if axis not in drawn), 0 * places[0])
    return Traced(
        Node("stored", index.size, (index.node,), Reading(data, np.ravel(offsets))), index.shape, data.dtype == bool
    )


class Stored(np.ndarray[Any, Any]):
    """An ordinary array that also takes traced indices, as do those that are computed from it."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, Traced) for part in parts):
            return _read(self.view(np.ndarray), parts)
        return super().__getitem__(key)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        if not isinstance(indices, Traced):
            return super().take(indices, axis, out, mode)
        data, axis = (self.ravel(), 0) if axis is None else (self, axis % self.ndim)
        return data[(*[slice(None)] * axis, indices % data.shape[axis] if mode == "wrap" else indices)]


def _scan(operation: str, a: Any, axis: int | None = None) -> Traced:
    a, axis = (lift(a).ravel(), 0) if axis is None else (lift(a), axis)
    runs = np.moveaxis(a, axis, -1)
    scanned: Any = Traced(Node("scan", a.size, (runs.node,), (operation, runs.shape[-1])), runs.shape)
    return lift(np.moveaxis(scanned, -1, axis)).copy()


def _accumulated(operation: str, a: Any, axis: int = 0) -> Traced:
    return _scan(operation, a, axis)


def _searchsorted(a: Any, v: Any, side: str = "left") -> Traced:
    table, v = np.asarray(a, float), lift(v)
    return Traced(Node("search", v.size, (v.node,), table if side == "right" else np.nextafter(table, np.inf)), v.shape)


def _interp(x: Any, xp: Any, fp: Any) -> Any:
    knots, values = lift(xp).value, lift(fp).value
    if lift(x).value is not None or knots is None or values is None:
        return FUNCTIONS["interp"](x, xp, fp)
    if not np.all(np.diff(knots) > 0):
        raise Untraceable("the knots of np.interp do not rise.")
    x = np.clip(x, knots[0], knots[-1])
    piece, slopes = _searchsorted(knots[1:-1], x, "right"), np.diff(values) / np.diff(knots)
    return values.view(Stored)[piece] + slopes.view(Stored)[piece] * (x - knots.view(Stored)[piece])


def _matmul(a: Any, b: Any) -> Any:
    """The first factor may be a stack of matrices."""
    a, b = lift(a), lift(b)
    if a.ndim < 3:
        return FUNCTIONS["matmul"](a, b)
    return FUNCTIONS["matmul"](a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], *b.shape[1:])


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor(lift(a) / b)


def _remainder(a: Any, b: Any) -> Any:
    if (divisor := lift(b).value) is None or np.any(divisor <= 0):
        raise Untraceable("a remainder is traced only for a fixed, positive divisor.")
    return np.clip(a - divisor * _floor_divide(a, divisor), 0.0, np.nextafter(divisor.astype(float), 0.0))


def _astype(a: Any, dtype: Any) -> Any:
    if np.dtype(dtype) == bool:
        return a != 0
    if np.dtype(dtype).kind != "i" or np.dtype(dtype).itemsize < 4:
        raise Untraceable(f"{np.dtype(dtype)} could overflow.")
    return np.floor(a) if value_range(a.node)[0] >= 0 else np.where(a < 0, np.ceil(a), np.floor(a))


DRAWING: dict[str, Callable[..., Any]] = {
    "cumsum": partial(_scan, "add"),
    "cumprod": partial(_scan, "multiply"),
    **{f"{name}.accumulate": partial(_accumulated, name) for name in ("add", "multiply", "maximum", "minimum")},
    "searchsorted": _searchsorted,
    "interp": _interp,
    "matmul": _matmul,
    "dot": lambda a, b: _matmul(a, b) if lift(a).ndim and lift(b).ndim else lift(a) * b,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "astype": _astype,
}
