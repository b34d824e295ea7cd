"""An array that records what is done to it."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sddenet.support import limits
from sddenet.support.checks import Array
from sddenet.support.errors import Untraceable

from .graph import Node, constant
from .operations import OPERATIONS
from .parameters import VARIES, assume, is_parametric, on_samples
from .recording import READ_AGAIN, STALE, current, is_counting, make_room, poses_to

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # by NumPy or SciPy name; `functions` fills it in
METHODS = "sum mean max min prod var std cumsum dot clip trace diagonal squeeze ravel repeat swapaxes any all round"
PAST_METHODS = "lag", "memory", "integral", "weighted"
KEEP_BOOLEAN = "multiply", "maximum", "minimum", "where", "absolute"


class Traced(NDArrayOperatorsMixin):
    """A shape on a graph node. A view follows its base, and writes through to it, as in NumPy."""

    is_traced = True
    writable = True
    layout: Array | None = None  # an array that lies in memory as the real one would, if that is not in C's order
    boxed = False  # whether it has been put in an array of objects, or is a condition made from one that has

    def __init__(self, node: Node, shape: tuple[int, ...], boolean: bool = False) -> None:
        if node.size > limits.VALUES and not current().unlimited:
            raise ValueError(f"an array of shape {shape} is above the limit of {limits.VALUES:,} values.")
        make_room(node.size)
        self._node, self.shape, self.boolean = node, shape, boolean
        self._base: tuple[Traced, Array, Node] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` falls back on: the type that the real value would have."""
        if not poses_to(sys._getframe(1)):
            return type(self)
        return np.ndarray if self.shape else np.bool_ if self.boolean else np.float64

    @property
    def node(self) -> Node:
        if self._base is not None and self._base[0].node is not self._base[2]:
            base, index, _ = self._base
            self._node, self._base = take(base, index).node, (base, index, base.node)
        return self._node

    @property
    def value(self) -> Array | None:
        """The numbers, if they do not depend on the path."""
        node = self.node
        return node.detail.reshape(self.shape).astype(self.dtype, copy=False) if node.fixed else None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return np.dtype(bool if self.boolean else float)

    @property
    def T(self) -> Traced:
        return self.transpose()

    def _positions(self) -> Array:
        positions = np.arange(self.size).reshape(self.shape)
        if self.layout is None:
            return positions
        laid_out = np.empty_like(self.layout, positions.dtype)
        laid_out[...] = positions
        return laid_out

    def laid_out_as(self, array: Array | None) -> Traced:
        self.layout = None if array is None or array.ndim < 2 or array.flags.c_contiguous else array
        return self

    def rearranged(self, arrange: Callable[[Array], Any]) -> Traced:
        """The result of a NumPy operation that only moves elements, found by applying it to their indices."""
        base, positions = self._base[:2] if self._base else (self, self._positions())
        index = arrange(positions)  # a view's indices have its strides, so NumPy decides what is a copy
        result = take(base, np.asarray(index))
        if isinstance(index, np.ndarray) and np.may_share_memory(index, positions):
            result._base = base, index, base.node
        return result

    def __getitem__(self, key: Any) -> Traced:
        if isinstance(key, np.ndarray) and is_parametric(self.node):  # even an index that moves nothing at this step
            return _picked(self, self._positions()[key])
        return self.rearranged(lambda index: index[_plain_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        value, index = lift(value), np.arange(self.size).reshape(self.shape)
        if isinstance(key, Traced) and key.boolean and key.shape == self.shape and value.size == 1:
            key, value = ..., elementwise("where", np.where, key, value.reshape(()), self)
        if self.boolean and not value.boolean:
            value = value != 0
        index[_plain_index(key)] = self.size + np.arange(value.size).reshape(value.shape)
        if not self.writable:
            raise ValueError("x, u and their past are read-only. Change a copy, such as `y = x.copy()`.")
        changed = take(join([self, value]), index)
        if self._base is None:
            self._node = changed.node
        else:
            base, positions, _ = self._base
            base[np.unravel_index(positions, base.shape) if base.shape else ...] = changed

    def __mul__(self, other: Any) -> Any:
        return _matrix_product(self, other) if isinstance(other, np.matrix) and self.shape else super().__mul__(other)

    def __rmul__(self, other: Any) -> Any:
        return _matrix_product(other, self) if isinstance(other, np.matrix) and self.shape else super().__rmul__(other)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a single number")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """Lets `np.array([a, b])` through, as an array of objects that `lift` takes back."""
        if dtype is not None and np.dtype(dtype) != object:
            raise Untraceable(
                f"{self.kind} cannot be stored in a plain array. "
                "Fill in np.zeros_like(x), or use np.stack, or np.array without `dtype`."
            )
        elements, self.boxed = np.empty(self.size, object), True
        for i in range(self.size):
            elements[i] = _Element(self, i)
        elements.flags.writeable = bool(copy)  # a write through np.asarray(y) could not reach y
        return elements.reshape(self.shape)

    @property
    def kind(self) -> str:
        return VARIES if is_parametric(self.node) else "a value that depends on x or u"

    def __bool__(self) -> bool:
        """A test of parameters alone, such as a check of their range, has an answer if all their draws agree."""
        if self.size == 1 and is_parametric(self.node) and len(answers := np.unique(on_samples(self.node) != 0)) == 1:
            assume((self != 0 if answers[0] else self == 0).node)
            return bool(answers[0])
        raise Untraceable(
            "`if`, `and`, `or`, `max` and `min` need one answer, and this value differs from path to path. "
            "Use np.where, &, |, np.maximum and np.minimum, and build arrays for them with np.stack."
        )

    def __float__(self) -> NoReturn:
        raise Untraceable(
            f"{self.kind} cannot become a Python number. Use np.exp in place of math.exp "
            "and the like, and build arrays with np.array([a, b]) or by filling in np.zeros_like(x)."
        )

    __int__ = __index__ = __complex__ = __round__ = item = __float__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name == "matmul" and out is not None:
            options.pop("axes", None)  # `@=` spells out the default
        result = _dispatch(name, getattr(ufunc, method), inputs, options)
        return result if out is None else _store(out[0], lift(result))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        if function.__module__ == "numpy.linalg" and name in ("diagonal", "trace"):  # these take the last two axes
            options = {**options, "axis1": -2, "axis2": -1}
        return _dispatch(name, function, args, options)

    def __getattr__(self, name: str) -> Any:
        """The methods of arrays, and the ufuncs, which NumPy looks for on the elements of object arrays."""
        if name in METHODS.split() or name in current().functions or isinstance(getattr(np, name, None), np.ufunc):
            return lambda *args, **options: getattr(np, name)(self, *args, **options)
        if name in PAST_METHODS:
            if (past_of := current().past_of) is None:
                raise AttributeError(f"`{name}` reads the past, which only the x and u of a control problem have.")
            return getattr(past_of(self), name)
        raise AttributeError(f"arrays that depend on x or u have no attribute {name!r}.")

    def reshape(self, *shape: Any) -> Traced:
        return self.rearranged(lambda index: index.reshape(*shape))

    def transpose(self, *axes: Any) -> Traced:
        return self.rearranged(lambda index: index.transpose(*axes))

    def flatten(self) -> Traced:
        return self.reshape(-1).copy()

    def tolist(self) -> Any:
        return [part.tolist() for part in self] if self.shape else self.copy()

    def copy(self) -> Traced:
        return Traced(self.node, self.shape, self.boolean)

    def __copy__(self, memo: Any = None) -> Traced:
        return self.copy()

    __deepcopy__ = __copy__

    def astype(self, dtype: Any) -> Traced:
        if np.dtype(dtype).kind != "f" and not self.boolean:
            if cast := current().functions.get("astype"):
                return lift(cast(self, dtype))
            raise TypeError(
                f"a value that depends on x or u cannot become {np.dtype(dtype)}. Use np.floor or np.where."
            )
        return Traced(self.node, self.shape, np.dtype(dtype).kind == "b").laid_out_as(self.layout)

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"


class _Element(NDArrayOperatorsMixin):
    """One number inside an object array. It has no length, so that NumPy does not look inside."""

    boxed = True

    def __init__(self, array: Traced, position: int) -> None:
        self.array, self.position = array.copy(), position

    def traced(self) -> Traced:
        return take(self.array, np.array(self.position))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self.array.__array_ufunc__(ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _dispatch(function.__name__, function, args, options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.traced(), name)

    def __bool__(self) -> bool:
        return bool(self.traced())

    __float__ = Traced.__float__


def _matrix_product(a: Any, b: Any) -> Any:
    """What `*` means beside an np.matrix."""
    return np.atleast_2d(lift(a)) @ np.atleast_2d(lift(b))


def _store(out: Any, result: Traced) -> Any:
    """Finish `out += ...`, which rebinds the name to what is returned."""
    if isinstance(out, Traced) and out.shape:
        out[...] = result
        return out
    if isinstance(out, np.ndarray) and out.dtype == object:
        out[...] = np.asarray(result)
        return out
    if isinstance(out, np.ndarray):
        if out.dtype.kind != "f":
            raise TypeError(f"an array of {out.dtype} cannot be updated in place from x or u. Write `a = a + b`.")
        state = current()
        if state.refusing:
            raise TypeError(READ_AGAIN)
        out[...], state.updated_plain = STALE.view(float) if state.filler is None else state.filler, True
    return result


def _plain_index(key: Any) -> Any:
    if any(isinstance(part, Traced) for part in (key if isinstance(key, tuple) else (key,))):
        raise TypeError("an index or mask cannot depend on x or u. Use np.where or np.interp.")
    return key


@functools.cache
def _takes(function: Callable[..., Any] | None, option: str) -> bool:
    known = inspect.signature(function).parameters if function else ()
    return option != "out" and (option in known or "options" in known)


def _dispatch(name: str, function: Any, args: Any, options: dict[str, Any]) -> Any:
    what = f"`{name}`"
    if own := current().functions.get(name):
        return own(*args, **options)
    if name in FUNCTIONS or name in OPERATIONS:
        unknown = [option for option in options if not _takes(FUNCTIONS.get(name), option)]
        if not unknown:
            return FUNCTIONS[name](*args, **options) if name in FUNCTIONS else elementwise(name, function, *args)
        what += f" with {', '.join(unknown)}"
    raise TypeError(
        f"{what} is not supported on values that depend on x or u, or on a parameter that varies. "
        "Write it with the operations listed in docs/problems.md."
    )


def lift(value: Any) -> Traced:
    """Anything array-like, which may hold traced values, as one traced array."""
    if isinstance(value, Traced):
        return value
    if isinstance(value, float) and not math.isnan(value):  # the commonest constant, which needs none of the checks
        return Traced(Node("constant", 1, (), np.array([[value]])), ())
    if isinstance(value, _Element):
        return value.traced()
    if isinstance(value, list | tuple) and not all(isinstance(v, int | float) for v in value):
        parts = [lift(part) for part in value]
        shapes = {part.shape for part in parts}
        if len(shapes) > 1 and any(part.size > 1 for part in parts):
            raise ValueError(f"the items of a list have shapes {sorted(shapes)}. Join them with np.concatenate.")
        return join(parts).reshape(len(parts), *min(shapes)).copy()
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and value.mask.any():
        raise TypeError(
            "a masked array's mask cannot follow a value that depends on x or u. "
            "Fill it in first, as with `a.filled(0)`, or index with `~a.mask`."
        )
    array = np.asarray(value)
    if array.dtype == object and value is not None and (array.ndim or isinstance(value, np.ndarray)):
        return _from_objects(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected real numbers, and got {repr(value)[:60]}.")
    node = constant(array)
    if (np.abs(node.detail).view(np.uint64) == STALE).any():
        raise TypeError(READ_AGAIN)
    return Traced(node, array.shape, array.dtype == bool).laid_out_as(array)


def _from_objects(array: Array) -> Traced:
    """Elements that came from one traced array are read from it in one operation."""
    parts: list[Traced] = []
    starts: dict[Node, int] = {}
    index, size = [], 0
    for item in array.flat:
        whole, position = (item.array, item.position) if isinstance(item, _Element) else (lift(item), None)
        if position is None and whole.size != 1:
            raise ValueError("the items of an array have different shapes. Join them with np.concatenate.")
        if whole.node not in starts:
            starts[whole.node], size = size, size + whole.size
            parts.append(whole)
        index.append(starts[whole.node] + (position or 0))
    return take(join(parts), np.reshape(index, array.shape))


def join(parts: list[Traced]) -> Traced:
    """The parts, flattened, end to end."""
    nodes = tuple(part.node for part in parts if part.size)
    size, boolean = sum(node.size for node in nodes), all(part.boolean for part in parts)
    if all(node.op == "constant" for node in nodes):
        return Traced(constant(np.concatenate([[], *(node.detail[0] for node in nodes)])), (size,), boolean)
    return Traced(nodes[0] if len(nodes) == 1 else Node("join", size, nodes), (size,), boolean)


def take(source: Traced, index: Array) -> Traced:
    """source.flat[index], with zero where the index is -1."""
    node, flat = source.node, index.ravel()
    if node.op == "constant" or not flat.size:
        values = np.append(node.detail if flat.size else [], 0.0)[index]
        return Traced(constant(values), index.shape, source.boolean).laid_out_as(index)
    start = int(flat[0])
    if node.size > 1 and is_parametric(node) and flat.min() >= 0 and not np.array_equal(flat, np.arange(node.size)):
        return _picked(source, index)
    if start < 0 or (flat.size > 1 and not np.array_equal(flat, np.arange(start, start + flat.size))):
        used = np.flatnonzero(flat >= 0)
        node = Node("sum", flat.size, (node,), np.stack([used, flat[used]]))
    elif flat.size < node.size:
        node = Node("view", flat.size, (node,), start)
    return Traced(node, index.shape, source.boolean).laid_out_as(index)


def _picked(source: Traced, index: Array) -> Traced:
    """The indices are a constant, so they may change with the time, as when a curve is read."""
    indices = constant(np.reshape(index, (1, -1)))
    node = Node("pick", indices.size, (source.node, indices))
    return Traced(node, np.shape(index), source.boolean).laid_out_as(np.asarray(index))


def elementwise(name: str, function: Any, *inputs: Any, formula: str | None = None) -> Traced:
    """`function` is applied if all inputs are fixed. Otherwise the operation `name` is recorded."""
    args = [lift(value) for value in inputs]
    if name == "add" and all(arg.boolean for arg in args) and is_counting(sys._getframe()):
        args[0] = args[0].astype(float)
    if all(arg.node.fixed for arg in args):
        return lift(function(*(arg.value for arg in args)))
    if name in ("maximum", "minimum") and args[0].node.op == "constant":
        args.reverse()
    logical = all(arg.boolean for arg in (args[1:] if name == "where" else args))
    boxed = logical and any(getattr(value, "boxed", False) for value in inputs)
    if logical and name == "add":
        if boxed:  # `cumsum` would count them, and `+` would not
            raise TypeError("comparisons in a list or np.array cannot be added. Join them with np.stack first.")
        name = "logical_or"
    shapes = {arg.shape for arg in args} - {()}
    shape = np.broadcast_shapes(*(arg.shape for arg in args)) if len(shapes) > 1 else min(shapes, default=())
    size = math.prod(shape)
    if not size:
        return lift(np.zeros(shape))
    # The kernel broadcasts a single constant by itself.
    nodes = tuple(
        arg.node if arg.size == size or (arg.size == 1 and arg.node.op == "constant") else broadcast(arg, shape).node
        for arg in args
    )
    boolean = OPERATIONS[name].boolean or (logical and name in KEEP_BOOLEAN)
    result = Traced(Node(name, size, nodes, formula=formula), shape, boolean)
    result.boxed = boxed and boolean
    if any(arg.layout is not None for arg in args):  # NumPy's iterator allocates the result, as for a ufunc
        operands: list[Any] = [np.empty(arg.shape) if arg.layout is None else arg.layout for arg in args]
        result.laid_out_as(np.nditer([*operands, None]).operands[-1])
    return result


def broadcast(source: Traced, shape: tuple[int, ...]) -> Traced:
    if math.prod(shape) > limits.VALUES and not current().unlimited:
        raise ValueError(f"an array of shape {shape} is above the limit of {limits.VALUES:,} values.")
    return take(source, np.broadcast_to(np.arange(source.size).reshape(source.shape), shape))
