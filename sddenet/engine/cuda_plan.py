"""How a plan maps onto a GPU: the shape of a block, what stays on chip, and how the warps share out products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..kernels import layout, warps
from ..kernels.warps import BAND, MOST_BANDS, PATCH_COLS, WARP, Shape
from .plan import Plan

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
    shape: Shape
    resident: int  # blocks that a processor should hold at once, if the registers allow
    shared: int  # elements of shared memory
    fields: dict[str, int]  # of layout.BLOCK


def _fours(count: int) -> int:
    return -(-count // 4) * 4


def choose_block(plan: Plan, paths: int, training: bool, limits: Limits) -> Block:
    """Narrow tiles while each can have a processor nearly to itself, and otherwise wide ones. Completes the plan.

    There are few widths, and scoring always takes the widest, because each is compiled separately.
    """
    f, size = plan.fields, plan.dtype.itemsize
    frame, frame_size = _fours(f["ring"]), _fours(f["frame_size"])
    f["scratch_size"] = scratch = _fours(frame + frame_size + layout.RESULT_ROWS)
    f["paths_size"] = _fours(f["paths_size"])
    room, streamed = limits.shared // size, f["weight_count"] * size > CACHED
    width = WIDE
    if training and paths <= 8 * limits.processors:  # each block fetches all the weights, so large ones are shared more
        width = 1 if paths <= 2 * limits.processors and not streamed else 4
    while width > limits.threads or scratch <= room < scratch * width:
        width //= 2
    kept = frame_size if training else _fours(f["inputs"] + f["observed"])
    fields = {"frame": frame, "results": frame + frame_size, "kept": kept, "training": training}
    fields["reals_count"], shared = _fours(plan.reals.size), 0
    for name, count, most in [  # the rest of shared memory serves as a cache, or holds further blocks
        ("scratch_at", scratch * width, room),
        ("reals_at", fields["reals_count"], room // 8),
        ("paths_at", f["paths_size"] * width, room // 2 if width < 8 else 0),
    ]:
        fits = count <= min(most, room - shared)
        fields[name], shared = shared if fits else -1, shared + count * fits
    f["block"] = plan.ints.add([fields[name] for name in layout.BLOCK.names])
    fitting = int(np.clip(limits.shared // (shared * size + RESERVED), 1, 3 if size == 4 and width >= 8 else 2))
    threads = min(limits.threads, 512 if streamed or fitting == 1 else 256)
    # A block that is alone on its processor has the registers to keep small weights in.
    resident = 1 if streamed or (width == 1 and paths <= limits.processors) else fitting
    tensor_cores = size == 4 and limits.capability >= (8, 0)
    ahead = 8 if size == 4 and width < 8 else 4
    return Block(Shape(plan.dtype.name, width, threads, tensor_cores, ahead), resident, shared, fields)


def _bands(rows: int, shape: Shape) -> int:
    """For a warp to take at once: more of them share the right side's loads, and fewer keep more warps busy."""
    workers = max(shape.threads // WARP, 1)

    def cost(bands: int) -> float:
        return -(-rows // (BAND * bands * workers)) * (bands + 0.5)

    return min((1, 2) if shape.element == "float32" else (1,), key=cost)


def packing(plan: Plan, shape: Shape) -> Array:
    """For each packed number, its index among the weights, or their count for a zero. Completes the layers."""
    zero, parts, size = plan.fields["weight_count"], [], 0
    for layer in plan.layers[: plan.fields["layer_count"]]:
        matrix = layer["weights"] + np.arange(layer["rows"] * layer["cols"]).reshape(layer["rows"], -1)
        for suffix, indices in ("", matrix), ("_back", matrix.T):
            (rows, depth), bands = indices.shape, _bands(len(indices), shape)
            parts.append(np.full(np.prod(warps.packed_shape(rows, depth, bands)), zero))
            parts[-1][warps.packed_place(np.arange(rows)[:, None], np.arange(depth), depth)] = indices
            layer["packed" + suffix], layer["bands" + suffix], size = size, bands, size + len(parts[-1])
    return np.concatenate([*parts, np.full(warps.OVERRUN, zero)])


def patches(plan: Plan) -> Array:
    """Rows of `gpu_entry.PATCH` that cover the gradient, once for each use of the weights."""
    f, table = plan.fields, []
    for index, layer in enumerate(plan.layers):
        rows, cols, first = layer["rows"], layer["cols"], layer["first"] - f["first_frame"]
        start = layer["weights"] + index // f["layer_count"] * f["weight_count"]
        pieces = -(-rows // (BAND * MOST_BANDS))
        height = -(-rows // (BAND * pieces)) * BAND
        for i in range(0, rows, height):
            for j in range(0, cols, PATCH_COLS):
                sizes = min(height, rows - i), min(PATCH_COLS, cols - j)
                table.append([layer["target"] + i, layer["source"] + j, first, *sizes, start + i * cols + j, cols])
    return np.array(table, np.int32)
