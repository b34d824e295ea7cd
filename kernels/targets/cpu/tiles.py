"""The CPU target: a thread owns a tile, whose paths are SIMD lanes, and works on the tape itself."""

from typing import Any, NamedTuple

from sddenet.kernels.language.primitives import (
    Rows,
    block_rows,
    inline,
    multiply,
    routine,
    scalars,
    tile_width,
    transpose,
)
from sddenet.kernels.layout import GRADIENT_FRAMES, Tile, layer_at

DEPTH_BLOCK = 224  # rows of a product's right side at a time: 28 KB at most, within any L1 cache


class Tape(NamedTuple):
    frames: Rows
    mask: int  # -1 keeps every frame; 1 alternates between two, which is all that a forward pass needs
    gradient: Rows  # per layer, panels of [row, tile_width columns]


@routine
def product(out: Rows, a: Rows, a_row: int, a_col: int, b: Rows, rows: int, depth: int, keep: bool) -> None:
    most = block_rows(out)
    blocks = (depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK
    for block in range(blocks):
        k = depth * block // blocks
        part = depth * (block + 1) // blocks - k
        i = 0
        while i < rows:
            count = min(most, rows - i)
            multiply(out[i:], 1, a[i * a_row + k * a_col :], a_row, a_col, b[k:], count, part, 1, 0, keep or block > 0)
            i += most


@inline
def dense(out: Rows, tile: Tile, layer: Any, transposed: bool, b: Rows, keep: bool) -> None:
    if transposed:
        product(out, tile.weights[layer.weights :], 1, layer.cols, b, layer.cols, layer.rows, keep)
    else:
        product(out, tile.weights[layer.weights :], layer.cols, 1, b, layer.rows, layer.cols, keep)


@routine
def _add_outer_products(
    out: Rows, left: Rows, rows: int, right: Rows, cols: int, frames: int, stride: int, panel: Rows
) -> None:
    """out[i, j] += Σ left[i] * right[j] over the paths of several frames, `stride` rows apart."""
    width, most = tile_width(out), block_rows(out)
    for j in range((cols + width - 1) // width):
        for s in range(frames):  # the last panel runs past `cols`, into columns that nobody reads
            transpose(panel[s * width :], right[s * stride + j * width :])
        i = 0
        while i < rows:
            count = min(most, rows - i)
            multiply(
                out[j * rows + i :], 1, scalars(left[i:]), width, 1, panel, count, width, frames, stride * width, True
            )
            i += most


@inline
def frame_at(tile: Tile, tape: Tape, s: int) -> Rows:
    return tape.frames[(s & tape.mask) * tile.plan.frame_size :]


@inline
def next_frame(tile: Tile, tape: Tape, s: int) -> Rows:
    return frame_at(tile, tape, s + 1)


@inline
def finish_frame(tile: Tile, tape: Tape, frame: Rows, s: int) -> None:
    plan = tile.plan
    for index in range(plan.product_count):
        layer = layer_at(tile, index)
        if s >= layer.first and (s - layer.first) % GRADIENT_FRAMES == 0:
            left, rows, right, cols = frame[layer.target :], layer.rows, frame[layer.source :], layer.cols
            if layer.flipped:
                left, rows, right, cols = right, cols, left, rows
            frames = min(GRADIENT_FRAMES, plan.warm + plan.steps - s)
            out, panel = tape.gradient[layer.gradient :], tile.scratch[plan.ring :]
            _add_outer_products(out, left, rows, right, cols, frames, plan.frame_size, panel)
