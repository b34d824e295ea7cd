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
    allowed = [not plan.in_phases] * 2 + [not (plan.in_phases or sizes.opening_count)]  # others outlive the launch
    for (count, most), may in zip(wanted, allowed, strict=True):  # the rest serves as a cache, or holds further blocks
        fits = may and count <= min(most, room - shared)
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
    zero, parts, size = plan.sizes.weight_count, [], 0
    storage: dict[tuple[int, int], LayerStorage] = {}  # layers that read the same weights share it
    for first, count, cols in dict.fromkeys((layer.weights, layer.rows, layer.cols) for layer in plan.layers):
        matrix, places = first + np.arange(count * cols).reshape(count, cols), []
        for indices in matrix, matrix.T:
            (rows, depth), bands = indices.shape, _bands(len(indices), tiling)
            parts.append(np.full(np.prod(warps.packed_shape(rows, depth, bands)), zero))
            parts[-1][warps.packed_place(np.arange(rows)[:, None], np.arange(depth), depth)] = indices
            places.append((size, bands))
            size += len(parts[-1])
        (start, bands), (start_back, bands_back) = places
        storage[first, count] = LayerStorage(packed=start, bands=bands, packed_back=start_back, bands_back=bands_back)
    indices = np.concatenate([*parts, np.full(warps.OVERRUN, zero)])
    return indices, [storage[layer.weights, layer.rows] for layer in plan.layers]


def patches(plan: Plan) -> tuple[Array, Array, int]:
    """Rows of `PATCH` that cover the gradient, from the tape and from an opening, and the most uses of any weight.

    Each further use of a weight goes to a further copy of the gradient.
    """
    sizes, tables = plan.sizes, (list[list[int]](), list[list[int]]())
    uses = np.zeros(sizes.weight_count, int)
    for index, layer in enumerate(plan.layers):
        rows, cols, opens = layer.rows, layer.cols, index >= sizes.product_count
        first, own = 0 if opens else layer.first - _first_taped(plan), uses[layer.weights :][: rows * cols]
        pieces = -(-rows // (BAND * MOST_BANDS))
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
