"""How a plan maps onto a GPU: the shape of a block, what stays on chip, and how the warps share out products."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sddenet.engine.plan import Plan
from sddenet.kernels import layout
from sddenet.kernels.layout import BlockPlaces, Layer, LayerStorage
from sddenet.kernels.targets.cuda import warps
from sddenet.kernels.targets.cuda.warps import BAND, PATCH_COLS, WARP, Tiling
from sddenet.support.checks import Array

WIDE = 16
CACHED = 96 * 1024  # bytes of weights that a processor's own cache can be counted on to hold
RESERVED = 1024  # bytes of shared memory that the driver takes for each block
Matrix = tuple[int, int, int]  # its first weight, its rows and its columns


class Limits(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared: int  # bytes that one block may have
    memory: int  # bytes free on the device
    threads: int = 512  # in a block, at most
    warp: int = WARP  # in the simulator, a thread does a whole warp's work


class Shape(NamedTuple):
    """What tuning may choose."""

    width: int
    threads: int
    cluster: int = 1
    held: bool = False  # whether a block keeps its weights in shared memory, for as many layers as fit
    trims: bool = False  # whether products leave out the adjoints of the history, as of a window that still holds it


class Block(NamedTuple):
    """A GPU's own layout of a plan."""

    tiling: Tiling
    resident: int  # blocks that a processor should hold at once, if the registers allow
    shared: int  # elements of shared memory
    places: BlockPlaces
    paths_size: int
    scratch_size: int
    storage: list[LayerStorage]

    @property
    def shape(self) -> Shape:
        tiling = self.tiling
        return Shape(tiling.width, tiling.threads, tiling.cluster, tiling.held, bool(self.places.trims))


def _fours(count: int) -> int:
    return -(-count // 4) * 4


def _first_taped(plan: Plan) -> int:
    """In training. The adjoint needs no earlier frame, and a recording needs all from time 0."""
    return min(plan.sizes.first_frame, plan.sizes.warm)


def _scratch_size(plan: Plan) -> int:
    return _fours(_fours(plan.rows.ring) + _fours(plan.frame.frame_size) + layout.RESULT_ROWS)


def _usual_width(plan: Plan, paths: int, training: bool, limits: Limits) -> int:
    """Narrow tiles while each can have a processor nearly to itself, and otherwise wide ones.

    There are few widths, and scoring always takes the widest, because each is compiled separately.
    """
    scratch, room, width = _scratch_size(plan), limits.shared // plan.dtype.itemsize, WIDE
    if training and paths <= 8 * limits.processors:  # each block fetches all the weights, so large ones are shared more
        width = 1 if paths <= 2 * limits.processors and not _is_streamed(plan) else 4
    while width > limits.threads or scratch <= room < scratch * width:
        width //= 2
    return width


def _is_streamed(plan: Plan) -> bool:
    return bool(plan.sizes.weight_count * plan.dtype.itemsize > CACHED)


def _tiling(plan: Plan, shape: Shape, limits: Limits) -> Tiling:
    single = plan.dtype.itemsize == 4
    tensor_cores, ahead = single and limits.capability >= (8, 0), 8 if single and shape.width < 8 else 4
    return Tiling(plan.dtype.name, shape.width, shape.threads, tensor_cores, ahead, shape.cluster, shape.held)


def choose_block(plan: Plan, paths: int, training: bool, limits: Limits, shape: Shape | None = None) -> Block:
    """Without a `shape`, the one that has been measured on a card."""
    sizes, size, streamed = plan.sizes, plan.dtype.itemsize, _is_streamed(plan)
    frame, frame_size = _fours(plan.rows.ring), _fours(plan.frame.frame_size)
    scratch, paths_size, room = _scratch_size(plan), _fours(plan.paths_size), limits.shared // size
    width = shape.width if shape else _usual_width(plan, paths, training, limits)
    kept = frame_size if training else _fours(plan.frame.inputs + sizes.observed)
    reals_count, starts, shared, held = _fours(plan.reals.size), [], 0, dict[Matrix, int]()
    if shape and shape.held:
        held, shared = _held_places(plan, _tiling(plan, shape, limits), room - scratch * width)
    wanted = (scratch * width, room), (reals_count, room // 8), (paths_size * width, room // 2 if width < 8 else 0)
    allowed = [not plan.in_phases] * 2 + [not (plan.in_phases or sizes.opening_count)]  # others outlive the launch
    for (count, most), may in zip(wanted, allowed, strict=True):  # the rest serves as a cache, or holds further blocks
        fits = may and count <= min(most, room - shared)
        starts.append(shared if fits else -1)
        shared += count if fits else 0
    fitting = int(np.clip(limits.shared // (shared * size + RESERVED), 1, 3 if size == 4 and width >= 8 else 2))
    shape = shape or Shape(width, min(limits.threads, 512 if streamed or fitting == 1 else 256))
    # A block that is alone on its processor has the registers to keep small weights in.
    alone = streamed or shape.cluster > 1 or (width == 1 and paths <= limits.processors)
    resident, tiling = 1 if alone else min(fitting, max(768 // shape.threads, 1)), _tiling(plan, shape, limits)
    storage, packed_size = _storage(plan, tiling, held)
    taped = _first_taped(plan) * training, kept, training
    places = BlockPlaces(frame, frame + frame_size, *taped, reals_count, packed_size, *shape[2:], *starts)
    return Block(tiling, resident, shared, places, paths_size, scratch, storage)


def _bands(rows: int, tiling: Tiling) -> int:
    """For a warp to take at once: more of them share the right side's loads, and fewer keep more warps busy."""
    workers = max(tiling.threads // WARP, 1) * tiling.cluster

    def cost(bands: int) -> float:
        return -(-rows // (BAND * bands * workers)) * (bands + 0.5)

    return min((1, 2) if tiling.element == "float32" and tiling.width < 32 else (1,), key=cost)


def _matrix(layer: Layer) -> Matrix:
    """Layers that read the same weights share their storage."""
    return layer.weights, layer.rows, layer.cols


def _held_places(plan: Plan, tiling: Tiling, room: int) -> tuple[dict[Matrix, int], int]:
    """Of the matrices whose shares fit, the largest first, and the room that they take."""

    def size(matrix: Matrix) -> int:
        sides = matrix[1:], matrix[:0:-1]
        return 4 + max(
            warps.rows_of_block(rows, _bands(rows, tiling), tiling.cluster) * warps.packed_shape(rows, depth, 1)[1]
            for rows, depth in sides
        )

    places, used = {}, 0
    for matrix in sorted(dict.fromkeys(map(_matrix, plan.layers[: plan.sizes.product_count])), key=size, reverse=True):
        if used + size(matrix) + warps.OVERRUN <= room:
            places[matrix], used = used, used + size(matrix)
    return places, used and used + warps.OVERRUN


def _storage(plan: Plan, tiling: Tiling, held: dict[Matrix, int]) -> tuple[list[LayerStorage], int]:
    """Each layer's, and the size of all the packed weights."""
    found, size = {}, 0
    for matrix in dict.fromkeys(map(_matrix, plan.layers)):
        _, rows, cols = matrix
        bands, bands_back = _bands(rows, tiling), _bands(cols, tiling)
        back = size + math.prod(warps.packed_shape(rows, cols, bands))
        found[matrix] = LayerStorage(0, 0, 0, size, bands, back, bands_back, held.get(matrix, -1))
        size = back + math.prod(warps.packed_shape(cols, rows, bands_back))
    return [found[_matrix(layer)] for layer in plan.layers], size + warps.OVERRUN


def packing(plan: Plan, block: Block) -> Array:
    """For each packed number, its index among the weights, or their count for a zero."""
    indices = np.full(block.places.packed_size, plan.sizes.weight_count)
    for (first, rows, cols), stored in dict(zip(map(_matrix, plan.layers), block.storage, strict=True)).items():
        matrix = first + np.arange(rows * cols).reshape(rows, cols)
        for start, side in (stored.packed, matrix), (stored.packed_back, matrix.T):
            depth = side.shape[1]
            indices[start + warps.packed_place(np.arange(len(side))[:, None], np.arange(depth), depth)] = side
    return indices


def patches(plan: Plan, tiling: Tiling) -> tuple[Array, Array, int]:
    """Rows of `PATCH` that cover the gradient, from the tape and from an opening, and the most uses of any weight.

    Each further use of a weight goes to a further copy of the gradient.
    """
    sizes, tables = plan.sizes, (list[list[int]](), list[list[int]]())
    uses = np.zeros(sizes.weight_count, int)
    for index, layer in enumerate(plan.layers):
        rows, cols, opens = layer.rows, layer.cols, index >= sizes.product_count
        first, own = 0 if opens else layer.first - _first_taped(plan), uses[layer.weights :][: rows * cols]
        pieces = -(-rows // (BAND * tiling.most_bands))
        height = -(-rows // (BAND * pieces)) * BAND
        for r in range(layer.repeats):
            start, target, source = (
                layer.weights + own.max() * sizes.weight_count,
                layer.target + r * rows,
                layer.source + r * cols,
            )
            own[...] = own.max() + 1
            for i in range(0, rows, height):
                for j in range(0, cols, PATCH_COLS):
                    extent = min(height, rows - i), min(PATCH_COLS, cols - j)
                    tables[opens].append([target + i, source + j, first, *extent, start + i * cols + j, cols])
    return np.array(tables[0], np.int32), np.array(tables[1], np.int32), int(uses.max(initial=0))
