"""How a plan maps onto a GPU: the shape of a block, what stays on chip, and how the warps share out products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sddenet.engine.plan import Plan
from sddenet.kernels import layout
from sddenet.kernels.layout import BlockPlaces, LayerStorage
from sddenet.kernels.targets.cuda import warps
from sddenet.kernels.targets.cuda.warps import BAND, MOST_BANDS, PATCH_COLS, WARP, Tiling
from sddenet.support.checks import Array

WIDE = 16
CACHED = 96 * 1024  # bytes of weights that a processor's own cache can be counted on to hold
RESERVED = 1024  # bytes of shared memory that the driver takes for each block


class Limits(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared: int  # bytes that one block may have
    memory: int  # bytes free on the device
    threads: int = 512  # in a block, at most
    warp: int = WARP  # in the simulator, a thread does a whole warp's work


class Block(NamedTuple):
    """A GPU's own layout of a plan."""

    tiling: Tiling
    resident: int  # blocks that a processor should hold at once, if the registers allow
    shared: int  # elements of shared memory
    places: BlockPlaces
    paths_size: int
    scratch_size: int


def _fours(count: int) -> int:
    return -(-count // 4) * 4


def _first_taped(plan: Plan) -> int:
    """In training. The adjoint needs no earlier frame, and a recording needs all from time 0."""
    return min(plan.sizes.first_frame, plan.sizes.warm)


def choose_block(plan: Plan, paths: int, training: bool, limits: Limits) -> Block:
    """Narrow tiles while each can have a processor nearly to itself, and otherwise wide ones.

    There are few widths, and scoring always takes the widest, because each is compiled separately.
    """
    sizes, size = plan.sizes, plan.dtype.itemsize
    frame, frame_size = _fours(plan.rows.ring), _fours(plan.frame.frame_size)
    scratch, paths_size = _fours(frame + frame_size + layout.RESULT_ROWS), _fours(plan.paths_size)
    room, streamed = limits.shared // size, sizes.weight_count * size > CACHED
    width = WIDE
    if training and paths <= 8 * limits.processors:  # each block fetches all the weights, so large ones are shared more
        width = 1 if paths <= 2 * limits.processors and not streamed else 4
    while width > limits.threads or scratch <= room < scratch * width:
        width //= 2
    kept = frame_size if training else _fours(plan.frame.inputs + sizes.observed)
    reals_count, starts, shared = _fours(plan.reals.size), [], 0
    wanted = (scratch * width, room), (reals_count, room // 8), (paths_size * width, room // 2 if width < 8 else 0)
    for count, most in wanted:  # the rest of shared memory serves as a cache, or holds further blocks
        fits = count <= min(most, room - shared)
        starts.append(shared if fits else -1)
        shared += count if fits else 0
    places = BlockPlaces(frame, frame + frame_size, _first_taped(plan) * training, kept, training, reals_count, *starts)
    fitting = int(np.clip(limits.shared // (shared * size + RESERVED), 1, 3 if size == 4 and width >= 8 else 2))
    threads = min(limits.threads, 512 if streamed or fitting == 1 else 256)
    # A block that is alone on its processor has the registers to keep small weights in.
    resident = 1 if streamed or (width == 1 and paths <= limits.processors) else fitting
    tensor_cores = size == 4 and limits.capability >= (8, 0)
    ahead = 8 if size == 4 and width < 8 else 4
    return Block(
        Tiling(plan.dtype.name, width, threads, tensor_cores, ahead), resident, shared, places, paths_size, scratch
    )


def _bands(rows: int, tiling: Tiling) -> int:
    """For a warp to take at once: more of them share the right side's loads, and fewer keep more warps busy."""
    workers = max(tiling.threads // WARP, 1)

    def cost(bands: int) -> float:
        return -(-rows // (BAND * bands * workers)) * (bands + 0.5)

    return min((1, 2) if tiling.element == "float32" else (1,), key=cost)


def packing(plan: Plan, tiling: Tiling) -> tuple[Array, list[LayerStorage]]:
    """For each packed number, its index among the weights, or their count for a zero. Also each layer's place."""
    zero, parts, storage, size = plan.sizes.weight_count, [], [], 0
    for layer in plan.layers[: plan.sizes.layer_count]:
        matrix, places = layer.weights + np.arange(layer.rows * layer.cols).reshape(layer.rows, -1), []
        for indices in matrix, matrix.T:
            (rows, depth), bands = indices.shape, _bands(len(indices), tiling)
            parts.append(np.full(np.prod(warps.packed_shape(rows, depth, bands)), zero))
            parts[-1][warps.packed_place(np.arange(rows)[:, None], np.arange(depth), depth)] = indices
            places.append((size, bands))
            size += len(parts[-1])
        (start, bands), (start_back, bands_back) = places
        storage.append(LayerStorage(packed=start, bands=bands, packed_back=start_back, bands_back=bands_back))
    storage += [LayerStorage()] * (len(plan.layers) - len(storage))  # mirror images read the same weights
    return np.concatenate([*parts, np.full(warps.OVERRUN, zero)]), storage


def patches(plan: Plan) -> Array:
    """Rows of `PATCH` that cover the gradient, once for each use of the weights."""
    sizes, table = plan.sizes, []
    for index, layer in enumerate(plan.layers):
        rows, cols, first = layer.rows, layer.cols, layer.first - _first_taped(plan)
        start = layer.weights + index // sizes.layer_count * sizes.weight_count
        pieces = -(-rows // (BAND * MOST_BANDS))
        height = -(-rows // (BAND * pieces)) * BAND
        for i in range(0, rows, height):
            for j in range(0, cols, PATCH_COLS):
                extent = min(height, rows - i), min(PATCH_COLS, cols - j)
                table.append([layer.target + i, layer.source + j, first, *extent, start + i * cols + j, cols])
    return np.array(table, np.int32)
