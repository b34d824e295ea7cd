"""The vocabulary of the kernels.

A tile is a group of paths stored `[row, path]`. `rows[i]` is row i of the caller's own paths: a
SIMD vector over the whole tile on the CPU, and one number on a GPU, where thread (x, y) owns path
x and every `blockDim.y`-th row from y on. A Python literal takes the precision of the value that
it meets.

The bodies here run in the CUDA simulator; `compiler.intrinsics` holds their compiled twins.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

Real = Any  # one floating-point number per path
Word = Any  # one uint32 per path
F = TypeVar("F", bound=Callable[..., Any])

# Each kernel function's (CPU body, GPU body, whether to inline it).
FUNCTIONS: dict[Callable[..., Any], tuple[Callable[..., Any], Callable[..., Any], bool]] = {}
thread = threading.local()  # the simulated thread: x, y, width, height, block, barrier, shared, cluster


def inline(function: F) -> F:
    """Mark a kernel function that is inlined into its callers."""
    FUNCTIONS[function] = function, function, True
    return function


def routine(function: F) -> F:
    """Mark a kernel function that is too large to copy into every caller on the CPU."""
    FUNCTIONS[function] = function, function, False
    return function


def per_target(cpu: Callable[..., Any], gpu: Callable[..., Any]) -> Callable[..., Any]:
    """One name for two bodies, chosen by the target that is being compiled."""

    def simulated(*args: Any) -> Any:
        return gpu(*args)

    FUNCTIONS[simulated] = cpu, gpu, FUNCTIONS[cpu][2]
    return simulated


class Rows:
    """A pointer that counts in rows: `rows[i]` reads or writes one and `rows[i:]` skips i.

    A buffer that all paths share, such as the weights, has a stride of one.
    """

    def __init__(self, data: Any, offset: int = 0, stride: int = 1) -> None:
        self.data, self.offset, self.stride = data, offset, stride

    def _address(self, row: int) -> int:
        address = self.offset + int(row) * self.stride
        if address < 0:
            raise IndexError(f"row {row} lies before the start of its buffer")
        return address

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return Rows(self.data, self._address(row.start), self.stride)
        return self.data[self._address(row)]

    def __setitem__(self, row: int, value: Any) -> None:
        self.data[self._address(row)] = value


# Threads and memory


def features(count: int) -> range:
    """The caller's share of `range(count)`. Row i always falls to the same thread."""
    return range(thread.y, count, thread.height)


def unrolled(count: int) -> range:
    """`range(count)`, over parts of the plan. A GPU's compiler knows the plan, and writes out each turn."""
    return range(count)


def sync() -> None:
    """Wait until the tile's other threads have finished their reads and writes."""
    thread.barrier()


def tile_width(rows: Rows) -> int:
    """Paths in a tile, a compile-time constant."""
    return int(thread.width)


def path_in_tile(rows: Rows) -> Word:
    """Each path's position in the tile."""
    return np.uint32(thread.x)


def struct_at(ints: Rows, kind: Any) -> Any:
    """The integers at `ints`, read as a record of the structured dtype `kind`."""
    return SimpleNamespace(**{name: int(ints[i]) for i, name in enumerate(kind.names)})


def gather(shared: Rows, index: Word) -> Real:
    """`shared[index]`, with an index of its own for each path."""
    return shared[index]


def scatter(shared: Rows, index: Word, value: Real) -> None:
    """`shared[index] = value`, with an index of its own for each path."""
    shared[index] = value


def row_of_each(rows: Rows, index: Word) -> Real:
    """`rows[index]`, with an index of its own for each path."""
    return rows[index]


def add_to_row(rows: Rows, index: Word, value: Real) -> None:
    """`rows[index] += value`, with an index of its own for each path."""
    rows[index] += value


def multiply(
    out: Rows, out_row: int, a: Rows, a_row: int, a_col: int, b: Rows, rows: int, depth: int,
    segments: int, a_jump: int, keep: bool,
) -> None:  # fmt: skip
    """The register-blocked core of a matrix product, for a few rows.

    out[r * out_row] (+)= Σ_s Σ_k a[s * a_jump + r * a_row + k * a_col] * b[s * depth + k]
    """
    for r in range(rows):
        out[r * out_row] = (out[r * out_row] if keep else 0) + sum(
            a[s * a_jump + r * a_row + k * a_col] * b[s * depth + k] for s in range(segments) for k in range(depth)
        )


# Arithmetic


def where(condition: Any, a: Real, b: Real) -> Real:
    """a where the condition holds and b elsewhere; the other value, even NaN, has no effect."""
    return next(type(v) for v in (a, b) if isinstance(v, np.generic))(a if condition else b)


def anywhere(condition: Any) -> bool:
    """Whether the condition holds on any of the caller's paths, so that work for a rare case can be skipped."""
    return bool(condition)


def like(x: Real, value: float) -> Real:
    """`value`, for every path, with the type of x."""
    return type(x)(value)


def is_single(x: Real) -> bool:
    """Whether x is float32, a compile-time constant."""
    return isinstance(x, np.float32)


def horner(x: Real, coefficients: tuple[float, ...]) -> Real:
    """The polynomial with these coefficients, constant term first."""
    total = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def quotient(a: Real, b: Real) -> Real:
    """a / b to two units in the last place, for a b of ordinary size."""
    return a / b


def sqrt(x: Real) -> Real:
    return np.sqrt(x)


def rint(x: Real) -> Real:
    return np.rint(x)


def two_to(n: Real) -> Real:
    """2**n for a whole n within the range of normal numbers."""
    return np.exp2(n)


def exponent(x: Real) -> Real:
    """floor(log2(x)) for a positive normal number."""
    return like(x, np.frexp(x)[1] - 1)


def to_real(x: Real, word: Word) -> Real:
    """A word below 2**31, with the type of x."""
    return like(x, word)


def to_word(x: Real) -> Word:
    """A whole number from 0 to 2**31."""
    return np.uint32(x)


def to_index(x: Real) -> int:
    """A whole number that is the same on every path."""
    return int(x)


def _library(function: Callable[[Any], Any]) -> Callable[[Real], Real]:
    def each_path(x: Real) -> Real:
        return like(x, function(x))

    return each_path


# These call the platform's maths library once per path. `circular` has faster ones for the first two.
sin, cos, tan = _library(np.sin), _library(np.cos), _library(np.tan)
asin, acos, atan = _library(np.arcsin), _library(np.arccos), _library(np.arctan)
erf, erfc = _library(math.erf), _library(math.erfc)


# GPU only


def thread_index() -> int:
    """This thread's place in its block, with paths running fastest."""
    return thread.y * thread.width + thread.x


def thread_count() -> int:
    return thread.width * thread.height


def block_index() -> int:
    return thread.block


def on_chip(rows: Rows, offset: int) -> Rows:
    """The block's shared memory from element `offset` on, with the stride of `rows`."""
    return Rows(thread.shared, offset, rows.stride)


def cluster_sync() -> None:
    """`sync`, for all the threads of a cluster of blocks."""
    thread.barrier()


def in_block(rows: Rows, rank: int) -> Rows:
    """The same place in the shared memory of the cluster's block number `rank`."""
    assert rows.data is thread.shared
    return Rows(thread.cluster[rank], rows.offset, rows.stride)


def own_path(start: Rows) -> Rows:
    """This thread's rows of the tile that lies at `start`."""
    return Rows(start.data, start.offset + thread.x, thread.width)


def all_paths(rows: Rows) -> Rows:
    """The reverse of `own_path`."""
    return Rows(rows.data, rows.offset - thread.x)


def copy_four(target: Rows, source: Rows) -> None:
    """Four numbers at once, between addresses that are multiples of four."""
    for i in range(4):
        target[i] = source[i]


def prefetch(numbers: Rows) -> None:
    """Start to bring a line of device memory into the cache."""


# CPU only: the simulator never reaches these.


def _compiled_only(name: str) -> Callable[..., Any]:
    def primitive(*args: Any) -> Any:
        raise NotImplementedError(f"{name} exists only in compiled CPU code")

    return primitive


scalars = _compiled_only("scalars")  # (rows): the same memory, one number at a time
as_numbers = _compiled_only("as_numbers")  # (rows): the same memory, as single numbers that can be written
as_rows = _compiled_only("as_rows")  # (numbers, rows): the reverse, from any number on, with the type of rows
as_ints = _compiled_only("as_ints")  # (rows): the same memory, as integers
# (rows, inner, *arguments): `multiply`, where the lists `rows` and `inner`, if that is not None, give each r and k
multiply_listed = _compiled_only("multiply_listed")
transpose = _compiled_only("transpose")  # (out, rows): a square block, as wide as the tile
block_rows = _compiled_only("block_rows")  # (rows): the most rows that `multiply` takes
pointer = _compiled_only("pointer")  # (address, rows): a pointer with the type of rows
function = _compiled_only("function")  # (address): a separately compiled kernel function
atomic_add = _compiled_only("atomic_add")  # (ints, amount): returns the value before
atomic_load = _compiled_only("atomic_load")  # (ints)
atomic_store = _compiled_only("atomic_store")  # (ints, value)
pause = _compiled_only("pause")  # (): one turn of a spin-wait
flush_subnormals = _compiled_only("flush_subnormals")  # (): returns the floating-point mode before
restore_mode = _compiled_only("restore_mode")  # (mode)
