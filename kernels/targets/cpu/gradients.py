"""The weights' gradient on the CPU: sums of outer products over a tile's paths, a few frames at a time.

A layer's sums are stored as it is or transposed. Their columns form *panels* as wide as the tile, each [row, column].
A few columns that would not fill a last panel are *loose*: each is [row, path], and its paths are added up at the end.
"""

from typing import Any

from sddenet.kernels.language.primitives import (
    Rows,
    anywhere,
    as_ints,
    as_numbers,
    as_rows,
    block_rows,
    inline,
    multiply_listed,
    routine,
    scalars,
    struct_at,
    tile_width,
    transpose,
)
from sddenet.kernels.layout import GRADIENT_FRAMES, LAYER, LAYER_SIZE, Tile, layer_at

from .products import next_block


@inline
def _list_live(listed: Rows, left: Rows, rows: int, frames: int, stride: int, sift: bool) -> int:
    """All rows, or with `sift` those that are not zero throughout. Returns their count."""
    count = 0
    for i in range(rows):
        listed[count], live = i, not sift
        for s in range(frames if sift else 0):
            live |= anywhere(left[s * stride + i] != 0.0)
        count += int(live)
    return count


@routine
def _add_outer_products(
    out: Rows, layer: Any, left: Rows, rows: int, stride: int, right: Rows, cols: int, right_stride: int, frames: int,
    panel: Rows,
) -> None:  # fmt: skip
    """out[i, j] += Σ left[i] * right[j] over the paths of several frames, which lie a stride of rows apart."""
    width, sift = tile_width(out), layer.rectified_source if layer.flipped else layer.rectified
    listed, panels = as_ints(panel[GRADIENT_FRAMES * width :]), (cols - layer.loose + width - 1) // width
    count = _list_live(listed, left, rows, frames, stride, sift != 0)
    for j in range(panels):
        for s in range(frames):  # the last panel may run past `cols`, into columns that nobody reads
            transpose(panel[s * width :], right[s * right_stride + j * width :])
        sums, i = out[j * rows :], 0
        while i < count:
            some = next_block(count - i, block_rows(out))
            multiply_listed(
                listed[i:], None, sums, 1, scalars(left), width, 1, panel, some, width, frames, stride * width, True
            )
            i += some
    for j in range(layer.loose):
        sums, column = out[(panels + j) * rows :], right[panels * width + j :]
        for i in range(count):
            row = listed[i]
            total = sums[row]
            for s in range(frames):
                total += left[s * stride + row] * column[s * right_stride]
            sums[row] = total


@inline
def _add_layer(tile: Tile, sums: Rows, layer: Any, frame: Rows, frames: int) -> None:
    """A layer that is repeated takes its repeats for frames, and so goes one frame at a time."""
    left, rows, right, cols = frame[layer.target :], layer.rows, frame[layer.source :], layer.cols
    if layer.flipped:
        left, rows, right, cols = right, cols, left, rows
    out, size, panel = sums[layer.gradient :], tile.plan.frame_size, tile.scratch[tile.plan.ring :]
    if layer.repeats == 1:
        _add_outer_products(out, layer, left, rows, size, right, cols, size, frames, panel)
        return
    for s in range(frames):
        for r in range(0, layer.repeats, GRADIENT_FRAMES):
            some, own_left, own_right = min(layer.repeats - r, GRADIENT_FRAMES), left[s * size :], right[s * size :]
            _add_outer_products(
                out, layer, own_left[r * rows :], rows, rows, own_right[r * cols :], cols, cols, some, panel
            )


@inline
def add_frames(tile: Tile, sums: Rows, frame: Rows, s: int) -> None:
    """Frame s is done. Each layer takes in the frames from there to the next multiple of GRADIENT_FRAMES at once."""
    plan, done = tile.plan, s & (GRADIENT_FRAMES - 1)
    for index in range(plan.product_count if plan.earliest > 0 else 0):
        layer = layer_at(tile, index)
        if s == layer.first or (s > layer.first and done == 0):
            _add_layer(tile, sums, layer, frame, min(GRADIENT_FRAMES - done, plan.warm + plan.steps - s))


@inline
def add_opening(tile: Tile, sums: Rows) -> None:
    for index in range(tile.plan.opening_count if tile.plan.earliest > 0 else 0):
        _add_layer(tile, sums, layer_at(tile, tile.plan.product_count + index), tile.paths, 1)


@inline
def _unpack_panel(target: Rows, panel: Rows, rows: int, cols: int, row_step: int, col_step: int) -> None:
    """Whole rows go as vectors where they lie side by side in the target."""
    width, numbers = tile_width(panel), as_numbers(panel)
    if col_step == 1 and cols == width:
        for i in range(rows):
            as_rows(target[i * row_step :], panel)[0] += panel[i]
        return
    for j in range(cols):
        for i in range(rows):
            target[i * row_step + j * col_step] += numbers[i * width + j]


@inline
def unpack(gradient: Rows, plan: Any, ints: Rows, sums: Rows, spare: Rows) -> None:
    """Write the sums out in the order of the weights. Layers that share weights add to each other's."""
    width = tile_width(sums)
    for i in range(plan.weight_count):
        gradient[i] = 0.0
    for index in range(plan.product_count + plan.opening_count):
        layer = struct_at(ints[plan.layers + index * LAYER_SIZE :], LAYER)
        rows, cols, row_step, col_step = layer.rows, layer.cols, layer.cols, 1
        if layer.flipped:
            rows, cols, row_step, col_step = cols, rows, col_step, row_step
        panels = (cols - layer.loose + width - 1) // width
        for j in range(panels):
            target, panel = gradient[layer.weights + j * width * col_step :], sums[layer.gradient + j * rows :]
            count, turned = min(width, cols - j * width), rows // width * width if layer.flipped else 0
            for i in range(0, turned, width):
                transpose(spare, panel[i:])
                _unpack_panel(target[i:], spare, count, width, col_step, 1)
            _unpack_panel(target[turned:], panel[turned:], rows - turned, count, row_step, col_step)
        for j in range(layer.loose):
            target = gradient[layer.weights + (panels * width + j) * col_step :]
            _unpack_panel(target, sums[layer.gradient + (panels + j) * rows :], rows, width, row_step, 0)
