"""The CUDA target: a block owns a tile, and works on one frame that stays on chip.

The tape in device memory is ordered [frame, tile, row, path], so a frame goes there and back as one
straight copy. A second kernel forms the weights' gradient from it.
"""

from typing import Any, NamedTuple

from sddenet.kernels.language.primitives import (
    Rows,
    all_paths,
    copy_four,
    features,
    inline,
    multiply,
    prefetch,
    sync,
    thread_count,
    thread_index,
    tile_width,
)
from sddenet.kernels.layout import Tile

from .warps import BAND, STRIP, warp_count, warp_index, warp_multiply

THREAD_ROWS = 4
LINE = 32  # numbers in a line of the cache, in float32


class Tape(NamedTuple):
    block: Any
    frames: Rows  # this tile's part of the first frame that is kept
    stride: int  # from one frame to the next
    wanted: bool


@inline
def product(out: Rows, a: Rows, a_row: int, a_col: int, b: Rows, rows: int, depth: int, keep: bool) -> None:
    """A thread takes several rows at once if there is enough work for all."""
    blocked = rows // THREAD_ROWS if rows * tile_width(out) > 2 * thread_count() else 0
    for i in features(blocked):
        multiply(out[i:], blocked, a[i * a_row :], blocked * a_row, a_col, b, THREAD_ROWS, depth, 1, 0, keep)
    for i in features(rows - blocked * THREAD_ROWS):
        row = blocked * THREAD_ROWS + i
        multiply(out[row:], 1, a[row * a_row :], a_row, a_col, b, 1, depth, 1, 0, keep)


@inline
def dense(out: Rows, tile: Tile, layer: Any, transposed: bool, b: Rows, keep: bool) -> None:
    rows, depth, start, bands = layer.rows, layer.cols, layer.packed, layer.bands
    if transposed:
        rows, depth, start, bands = layer.cols, layer.rows, layer.packed_back, layer.bands_back
    padded, turn = (depth + STRIP - 1) // STRIP * STRIP, 0
    while turn < rows:
        row = turn + warp_index() * bands * BAND
        if row < rows:
            packed = tile.weights[start + row * padded :]
            warp_multiply(all_paths(out[row:]), packed, all_paths(b), rows - row, depth, bands, keep)
        turn += warp_count() * bands * BAND


@inline
def dense_back(adj_source: Rows, tile: Tile, layer: Any, adj_out: Rows, first: int, last: int) -> None:
    """The packed weights come in whole bands, so it takes all rows if any is needed."""
    if first < last:
        dense(adj_source, tile, layer, True, adj_out, True)


@inline
def sparse_dense(out: Rows, tile: Tile, layer: Any, b: Rows) -> None:
    dense(out, tile, layer, False, b, False)


@inline
def sparse_dense_back(
    adj_source: Rows, tile: Tile, layer: Any, adj_out: Rows, first: int, last: int, source: Rows
) -> None:
    dense_back(adj_source, tile, layer, adj_out, first, last)


@inline
def copy_tile(target: Rows, source: Rows, start: int, stop: int) -> None:
    """At least the numbers from `start` to `stop`. Each address always falls to the same thread."""
    size, own = 4 * thread_count(), 4 * thread_index()
    for turn in range(start // size, (stop + size - 1) // size):
        at = turn * size + own
        if (turn * size >= start or at + 4 > start) and (turn * size + size <= stop or at < stop):
            copy_four(target[at:], source[at:])


@inline
def frame_at(tile: Tile, tape: Tape, s: int) -> Rows:
    return tile.scratch[tape.block.frame :]


@inline
def next_frame(tile: Tile, tape: Tape, s: int) -> Rows:
    """The adjoint's rows, which the forward pass has no other use for."""
    return tile.scratch[tile.plan.adj :]


@inline
def _taped(tile: Tile, tape: Tape, s: int) -> Rows:
    return tape.frames[(s - tape.block.first) * tape.stride :]


@inline
def advance_frame(tile: Tile, tape: Tape, s: int) -> Rows:
    frame = frame_at(tile, tape, s)
    sync()
    if tape.wanted and s >= tape.block.first:
        copy_tile(_taped(tile, tape, s), all_paths(frame), 0, tape.block.kept * tile_width(frame))
    copy_tile(all_paths(frame), all_paths(next_frame(tile, tape, s)), 0, tile.plan.adjoints * tile_width(frame))
    sync()
    return frame


@inline
def segment_start(tape: Tape, s: int) -> int:
    return 0


@inline
def leave_frame(tile: Tile, tape: Tape, s: int) -> None:
    """Every frame is on the tape, so none is saved or brought back."""


@inline
def restore_frame(tile: Tile, tape: Tape, s: int) -> Rows:
    frame = frame_at(tile, tape, s)
    count, earlier = tape.block.kept * tile_width(frame), _taped(tile, tape, max(s - 1, tape.block.first))
    copy_tile(all_paths(frame), _taped(tile, tape, s), 0, count)
    for turn in range((count - 1) // (LINE * thread_count()) + 1):
        at = (turn * thread_count() + thread_index()) * LINE
        if at < count:
            prefetch(earlier[at:])
    return frame


@inline
def finish_frame(tile: Tile, tape: Tape, frame: Rows, s: int) -> None:
    width = tile_width(frame)
    copy_tile(_taped(tile, tape, s), all_paths(frame), tile.plan.adjoints * width, tape.block.kept * width)


@inline
def finish_opening(tile: Tile, tape: Tape) -> None:
    """The gradient's kernel reads its rows where they are."""
