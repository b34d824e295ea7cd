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

CACHED_ROWS = 192  # of a small layer's repeats at a time: 24 KB at most, within any L1 cache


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


@inline
def _add_loose(
    sums: Rows, listed: Rows, count: int, left: Rows, stride: int, column: Rows, column_stride: int, frames: int
) -> None:
    """Four rows share each load of the column, and their sums do not wait for each other."""
    for i in range(0, count - 3, 4):
        r0, r1, r2, r3 = listed[i], listed[i + 1], listed[i + 2], listed[i + 3]
        t0, t1, t2, t3 = sums[r0], sums[r1], sums[r2], sums[r3]
        for s in range(frames):
            rows, value = left[s * stride :], column[s * column_stride]
            t0, t1, t2, t3 = t0 + rows[r0] * value, t1 + rows[r1] * value, t2 + rows[r2] * value, t3 + rows[r3] * value
        sums[r0], sums[r1], sums[r2], sums[r3] = t0, t1, t2, t3
    for i in range(count // 4 * 4, count):
        row = listed[i]
        total = sums[row]
        for s in range(frames):
            total += left[s * stride + row] * column[s * column_stride]
        sums[row] = total


@routine
def _add_outer_products(
    out: Rows, layer: Any, left: Rows, rows: int, stride: int, right: Rows, cols: int, right_stride: int, frames: int,
    panel: Rows,
) -> None:  # fmt: skip
    """out[i, j] += Σ left[i] * right[j] over the paths of several frames, which lie a stride of rows apart.

    With any panels, they are at most GRADIENT_FRAMES.
    """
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
        column = right[panels * width + j :]
        _add_loose(out[(panels + j) * rows :], listed, count, left, stride, column, right_stride, frames)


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
    most = max(CACHED_ROWS // (rows + cols), GRADIENT_FRAMES) if layer.loose == cols else GRADIENT_FRAMES
    for s in range(frames):
        own_left, own_right, r = left[s * size :], right[s * size :], 0
        while r < layer.repeats:
            some = min(layer.repeats - r, most)
            _add_outer_products(
                out, layer, own_left[r * rows :], rows, rows, own_right[r * cols :], cols, cols, some, panel
            )
            r += some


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
def _unpack_loose(target: Rows, sums: Rows, rows: int, cols: int, row_step: int, col_step: int, spare: Rows) -> None:
    """Add up each row's paths. Transposed, as many rows as a tile has paths are added up at once."""
    width, i, j = tile_width(sums), 0, 0
    turned = rows * cols // width * width
    for first in range(0, turned, width):
        transpose(spare, sums[first:])
        total = spare[0]
        for path in range(1, width):
            total += spare[path]
        spare[0] = total
        for row in range(width):
            target[i * row_step + j * col_step] += as_numbers(spare)[row]
            i, j = (i + 1, j) if i + 1 < rows else (0, j + 1)
    for row in range(turned, rows * cols):
        for path in range(width):
            target[i * row_step + j * col_step] += as_numbers(sums[row:])[path]
        i, j = (i + 1, j) if i + 1 < rows else (0, j + 1)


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
        target, loose = gradient[layer.weights + panels * width * col_step :], sums[layer.gradient + panels * rows :]
        _unpack_loose(target, loose, rows, layer.loose, row_step, col_step, spare)
