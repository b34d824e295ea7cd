"""NumPy and SciPy functions on traced arrays, reduced to the graph's few operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .array import FUNCTIONS, Traced, elementwise, join, lift, take
from .graph import FORMULAS, Node, constant
from .parameters import is_parametric


def _named(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


# Moving and joining


def _moves(name: str) -> None:
    @_named(name)
    def moved(a: Any, *args: Any, **options: Any) -> Traced:
        return lift(a).rearranged(lambda index: getattr(np, name)(index, *args, **options))


def _widens(name: str) -> None:
    @_named(name)
    def widened(*arrays: Any) -> Any:
        results = tuple(lift(a).rearranged(getattr(np, name)) for a in arrays)
        return results if len(results) > 1 else results[0]


def _pads(name: str) -> None:
    @_named(name)
    def padded(a: Any, *args: Any, **options: Any) -> Traced:
        """These fill with zeros, so the indices count from one."""
        return lift(a).rearranged(lambda index: getattr(np, name)(index + 1, *args, **options) - 1)


def _joins(name: str) -> None:
    @_named(name)
    def joined(arrays: Any, *args: Any, dtype: Any = None, **options: Any) -> Traced:
        parts = [lift(part) for part in arrays]
        ends = np.cumsum([part.size for part in parts])
        indices = [np.arange(end - part.size, end).reshape(part.shape) for part, end in zip(parts, ends, strict=True)]
        result = take(join(parts), getattr(np, name)(indices, *args, **options))
        return result if dtype is None else result.astype(dtype)


for _name in (
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims broadcast_to "
    "flip roll tile repeat diagonal take delete copy"
).split():
    _moves(_name)
for _name in "atleast_1d", "atleast_2d":
    _widens(_name)
for _name in "diagflat", "triu", "tril":
    _pads(_name)
for _name in "concatenate", "stack", "hstack", "vstack", "column_stack":
    _joins(_name)


@_named("diag")
def _diag(a: Traced, k: int = 0) -> Any:
    return FUNCTIONS["diagflat" if a.ndim == 1 else "diagonal"](a, k)


@_named("block")
def _block(blocks: Any) -> Traced:
    parts: list[Traced] = []

    def indices(item: Any) -> Any:
        if isinstance(item, list):
            return [indices(inner) for inner in item]
        start = sum(part.size for part in parts)
        parts.append(lift(item))
        return start + np.arange(parts[-1].size).reshape(parts[-1].shape)

    index = np.block(indices(blocks))
    return take(join(parts), index)


@_named("append")
def _append(a: Any, b: Any, axis: int | None = None) -> Any:
    return FUNCTIONS["concatenate"]([a, b], axis=axis)


def _split(split: Any, a: Traced, sections: Any, axis: int = 0) -> list[Traced]:
    def part(i: int) -> Traced:
        return a.rearranged(lambda index: split(index, sections, axis)[i])

    return [part(i) for i in range(len(split(np.empty(a.shape), sections, axis)))]


@_named("full_like")
def _full_like(a: Traced, value: Any, dtype: Any = None, shape: Any = None) -> Traced:
    kind = np.dtype(a.dtype if dtype is None else dtype)
    if kind.kind not in "fb":
        raise TypeError(f"an array that is filled in from x or u cannot have dtype {kind}. Leave out `dtype`.")
    result = lift(np.zeros(a.shape if shape is None else shape, kind))
    result[...] = value
    result.layout = a.layout if shape is None else None
    return result


# Reductions


def _runs(a: Any, axis: Any, keepdims: bool) -> tuple[Traced, Any, tuple[int, ...]]:
    """The array, its indices with one row for each result, and the results' shape."""
    a = lift(a)
    axes = range(a.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, a.ndim)
    index = np.arange(a.size).reshape(a.shape)
    shape = index.sum(axis, keepdims=keepdims).shape
    index = index.transpose(*(i for i in range(a.ndim) if i not in axes), *axes)
    return a, index.reshape(math.prod(shape), math.prod(a.shape[i] for i in axes)), shape


@_named("sum")
def _sum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    a, runs, shape = _runs(a, axis, keepdims)
    if a.value is not None:
        return lift(a.value.sum(axis, float, keepdims=keepdims))
    if runs.shape[1] == 1:
        return Traced(a.node, shape)
    pairs = np.stack([np.arange(runs.size) // runs.shape[1], runs.ravel()])
    return Traced(Node("sum", len(runs), (a.node,), pairs), shape)


@_named("mean")
def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _sum(a, axis, keepdims=keepdims)
    share = total.size / lift(a).size
    return elementwise("multiply", lambda s, _: s / round(1 / share), total, share, formula=FORMULAS["mean"])


@_named("trace")
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    return _sum(a.diagonal(offset, axis1, axis2), -1)


@_named("var")
def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = _sum((a - _mean(a, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return squares / (a.size / squares.size - ddof)


@_named("max", "amax")
def _max(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    a, runs, shape = _runs(a, axis, keepdims)
    if a.value is not None:
        return lift(a.value.max(axis, keepdims=keepdims))
    return Traced(Node("largest", len(runs), (take(a, runs).node,)), shape, a.boolean)


@_named("min", "amin")
def _min(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = lift(a)
    return ~_max(~a, axis, keepdims=keepdims) if a.boolean else -_max(-a, axis, keepdims=keepdims)


@_named("average")
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return _mean(a, axis)
    a, weights = lift(a), lift(weights)
    if weights.shape != a.shape:
        raise ValueError(f"np.average needs weights of the array's shape {a.shape}, not {weights.shape}.")
    return _sum(a * weights, axis) / _sum(weights, axis)


@_named("prod")
def _prod(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a, runs, shape = _runs(a, axis, keepdims)
    if not a.size:
        return lift(np.ones(shape))
    factors: Any = take(a, runs.T).astype(float)
    while len(factors) > 1:
        half = len(factors) // 2
        factors = FUNCTIONS["concatenate"]([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    return factors.reshape(shape)


@_named("norm")
def _norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    of_vectors = a.ndim == 1 or isinstance(axis, int)
    if ord in (None, "fro") or (ord == 2 and of_vectors):
        return np.sqrt(_sum(a**2, axis, keepdims=keepdims))
    if not of_vectors or ord <= 0:
        raise TypeError(f"np.linalg.norm with ord={ord} is not supported. Use the Frobenius norm or a vector's p-norm.")
    if ord == math.inf:
        return _max(abs(a), axis, keepdims=keepdims)
    return _sum(abs(a) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@_named("cumsum")
def _cumsum(a: Any, axis: int | None = None) -> Any:
    if axis is None:
        a, axis = a.ravel(), 0
    if a.value is not None:
        return lift(a.value.cumsum(axis))
    index = np.moveaxis(np.arange(a.size).reshape(a.shape), axis, -1)
    pairs = np.stack([index[..., places].ravel() for places in np.tril_indices(a.shape[axis])])
    return Traced(Node("sum", a.size, (a.node,), pairs), a.shape)


@_named("diff")
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = np.swapaxes(a, axis, 0)
    for _ in range(n):
        a = a[1:] != a[:-1] if a.boolean else a[1:] - a[:-1]
    return np.swapaxes(a, axis, 0)


# Products


@_named("matmul")
def _matmul(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    if not (0 < a.ndim < 3 and 0 < b.ndim < 3) or a.shape[-1] != b.shape[0]:
        raise ValueError(
            f"cannot multiply shapes {a.shape} and {b.shape} as vectors or matrices. For numbers, use `*`."
        )
    depth, shape = b.shape[0], a.shape[:-1] + b.shape[1:]
    if a.value is not None and b.value is not None:
        return lift(a.value @ b.value)
    if a.boolean and b.boolean:
        return _matmul(a.astype(float), b) > 0
    if a.size == depth and b.value is not None:  # the fast kernel has its constant on the left
        a, b = b.T, a
    sizes = a.size // depth, depth, b.size // depth
    return Traced(Node("matmul", math.prod(shape), (a.node, b.node), sizes), shape)


@_named("dot")
def _dot(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    return _matmul(a, b) if a.ndim and b.ndim else a * b


@_named("solve")
def _solve(a: Any, b: Any) -> Any:
    matrix = lift(a).value
    if matrix is None:
        raise TypeError("np.linalg.solve needs a matrix that does not depend on x or u.")
    return _matmul(np.linalg.inv(matrix), b)


@_named("einsum")
def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    """The product over every letter's axis, summed over those that the result lacks."""
    arrays = [lift(operand) for operand in operands]
    np.einsum(subscripts, *(np.zeros(array.shape) for array in arrays))  # NumPy checks the shapes
    if "." in subscripts:
        raise TypeError("np.einsum needs a letter for every axis, in place of `...`.")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    letters = sorted(set(inputs) - {","})
    output = output if arrow else "".join(c for c in letters if inputs.count(c) == 1)
    axes = [*output, *(c for c in letters if c not in output)]
    if len(arrays) == 1 and len(axes) == len(output):  # nothing is summed, so the result is a view
        return arrays[0].rearranged(partial(np.einsum, subscripts))
    product: Any = 1.0
    for word, array in zip(inputs.split(","), arrays, strict=True):
        index = np.einsum(
            f"{word}->{''.join(c for c in axes if c in word)}", np.arange(array.size).reshape(array.shape)
        )
        product = product * take(array, np.expand_dims(index, [i for i, c in enumerate(axes) if c not in word]))
    total = _sum(product, tuple(range(len(output), len(axes))))
    return total > 0 if all(array.boolean for array in arrays) else total


# Elementwise


@_named("power", "float_power")
def _power(a: Any, b: Any) -> Any:
    """A small integer exponent is taken as part of the equation, and any other as a parameter."""
    a = lift(a)
    if isinstance(b, int | np.integer) and abs(int(b)) <= 16:
        if b < 2:
            return 1 / _power(a, -b) if b < 0 else (a.astype(float) if b else lift(np.ones(a.shape)))
        half = np.square(_power(a, b // 2))
        return half * a if b % 2 else half
    return elementwise("power", np.power, a, b)


@_named("where")
def _where(condition: Any, a: Any, b: Any) -> Traced:
    return elementwise("where", np.where, condition, a, b)


@_named("select")
def _select(conditions: Any, choices: Any, default: Any = 0.0) -> Any:
    for condition, value in zip(conditions[::-1], choices[::-1], strict=True):
        default = _where(condition, value, default)
    return default


@_named("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = lift(a).copy()
    for function, limit in (np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max):
        a = a if limit is None else function(a, limit)
    return a


def _interp_of_traced(x: Any, knots: Any, values: Any) -> Any:
    """A curve that is read at a given time costs two of its points, and anything else all of them."""
    np.interp(0.0, knots, np.zeros(values.shape))  # NumPy checks the shapes
    if x.value is not None and is_parametric(values.node):
        place = np.interp(x.value, knots, np.arange(len(knots)))
        below = np.asarray(place, int)
        lower, upper = values[below], values[np.asarray(np.minimum(below + 1, len(knots) - 1))]
        return lower + (place - below) * (upper - lower)
    gaps = np.diff(knots)
    passed = np.where(
        gaps > 0, np.clip((x[..., None] - knots[:-1]) / np.where(gaps > 0, gaps, 1), 0, 1), x[..., None] >= knots[1:]
    )
    return values[0] + _sum(passed * _diff(values), -1)


@_named("interp")
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, knots, values = lift(x), lift(xp).value, lift(fp).value
    if knots is None:
        raise TypeError("np.interp needs knots that do not depend on x or u, or on a parameter that varies.")
    if np.any(np.diff(knots) < 0):
        raise ValueError("np.interp needs its knots in increasing order.")
    if values is None:
        inside: Any = _interp_of_traced(x, knots, lift(fp))
    else:
        inside = lift(np.interp(0.0 if x.value is None else x.value, knots, values))  # NumPy checks the tables
    if x.value is None and values is not None:
        tables = constant(knots[None]), constant(values[None])
        inside = Traced(Node("interp", x.size, (x.node, *tables)), x.shape)
    inside = inside if left is None else _where(x < knots[0], left, inside)
    return inside if right is None else _where(x > knots[-1], right, inside)


@_named("logaddexp")
def _logaddexp(a: Any, b: Any) -> Any:
    larger = _where(np.greater(a, b), a, b)
    smaller = _where(np.greater(a, b), b, a)
    gap = elementwise("subtract", lambda p, q: np.where(p == q, 0.0, p - q), smaller, larger, formula=FORMULAS["gap"])
    return larger + np.log1p(np.exp(gap))


@_named("round")
def _round(a: Any, decimals: int = 0) -> Any:
    unit = 10.0 ** abs(decimals)
    return np.rint(a * unit) / unit if decimals >= 0 else np.rint(a / unit) * unit


@_named("polyval")
def _polyval(coefficients: Any, x: Any) -> Any:
    total: Any = np.zeros(lift(x).shape)
    for coefficient in lift(coefficients):
        total = total * lift(x) + coefficient
    return total


def _bitwise(logical: Any, *inputs: Any) -> Any:
    args = [lift(value) for value in inputs]
    if not all(arg.boolean for arg in args):
        raise TypeError("&, |, ^ and ~ combine comparisons. Put each in brackets, as in (x > 0) & (x < 1).")
    return logical(*args)


def _special(name: str, a: Any) -> Traced:
    import scipy.special

    return elementwise(name, getattr(scipy.special, name), a)


FUNCTIONS.update(
    shape=lambda a: a.shape,
    ndim=lambda a: a.ndim,
    size=lambda a, axis=None: a.size if axis is None else a.shape[axis],
    zeros_like=lambda a, dtype=None, shape=None: _full_like(a, 0.0, dtype, shape),
    ones_like=lambda a, dtype=None, shape=None: _full_like(a, 1.0, dtype, shape),
    empty_like=lambda a, dtype=None, shape=None: _full_like(a, 0.0, dtype, shape),
    split=partial(_split, np.split),
    array_split=partial(_split, np.array_split),
    std=lambda a, axis=None, **options: np.sqrt(_var(a, axis, **options)),
    any=lambda a, axis=None: _sum(a != 0, axis) > 0,
    all=lambda a, axis=None: _sum(a == 0, axis) == 0,
    inner=lambda a, b: _dot(a, lift(b).T if lift(a).ndim else b),
    vdot=lambda a, b: _matmul(lift(a).ravel(), lift(b).ravel()),
    outer=lambda a, b: lift(a).reshape(-1, 1) * lift(b).ravel(),
    fabs=lambda a: abs(lift(a)),
    conjugate=lambda a: lift(a).copy(),
    reciprocal=lambda a: 1 / lift(a),
    ceil=lambda a: -np.floor(-lift(a)),
    exp2=lambda a: _power(2.0, lift(a)),
    sinh=lambda a: (np.expm1(lift(a)) - np.expm1(-lift(a))) / 2,
    cosh=lambda a: (np.exp(lift(a)) + np.exp(-lift(a))) / 2,
    heaviside=lambda a, b: _where(lift(a) == 0, b, np.maximum(np.sign(lift(a)), 0.0)),
    ndtr=lambda a: 0.5 * _special("erfc", lift(a) * -math.sqrt(0.5)),
    logit=lambda a: np.log(lift(a) / (1 - lift(a))),
    bitwise_and=partial(_bitwise, np.logical_and),
    bitwise_or=partial(_bitwise, np.logical_or),
    bitwise_xor=partial(_bitwise, np.logical_xor),
    invert=partial(_bitwise, np.logical_not),
)
