"""The CUDA target: a block owns a tile, and works on one frame that stays on chip.

The tape in device memory is ordered [frame, tile, row, path], so a frame goes there and back as one
straight copy. A second kernel forms the weights' gradient from it.

The blocks of a *cluster* all run one tile, but share out the rows of its large products, so that each reads only a
part of the weights. The first of them writes the tape.
"""

from typing import Any, NamedTuple

from sddenet.kernels.language.primitives import (
    Rows,
    all_paths,
    block_index,
    cluster_sync,
    copy_four,
    features,
    in_block,
    inline,
    multiply,
    on_chip,
    prefetch,
    struct_at,
    sync,
    thread_count,
    thread_index,
    tile_width,
    to_index,
    unrolled,
)
from sddenet.kernels.layout import BLOCK, Tile, layer_at

from .warps import BAND, STRIP, rows_of_block, warp_count, warp_index, warp_multiply

THREAD_ROWS = 4
LINE = 32  # numbers in a line of the cache, in float32


class Tape(NamedTuple):
    block: Any
    frames: Rows  # this tile's part of the first frame that is kept
    stride: int  # from one frame to the next
    wanted: bool  # whether this block writes it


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
def forget_weights(tile: Tile, block: Any) -> None:
    """At the start, shared memory holds no layer's."""
    for index in unrolled(tile.plan.product_count if block.holds else 0):
        held = layer_at(tile, index).held
        if held >= 0 and thread_index() == 0:
            on_chip(tile.weights, held)[0] = -1.0


@inline
def _held(tile: Tile, layer: Any, transposed: bool, packed: Rows, count: int) -> Rows:
    """A layer's place in shared memory holds its weights on the way forward, and their transpose on the way back."""
    place, which = on_chip(tile.weights, layer.held), 1 if transposed else 0
    if to_index(place[0]) != which:
        sync()
        copy_tile(place[4:], packed, 0, count)
        if thread_index() == 0:
            place[0] = which
        sync()
    return place[4:]


@inline
def _exchange(out: Rows, rows: int, each: int, cluster: int) -> None:
    """Fetch the rows that the cluster's other blocks have computed."""
    cluster_sync()
    for turn in unrolled(cluster - 1):
        rank = (block_index() + turn + 1) % cluster
        theirs, own = in_block(out[rank * each :], rank), out[rank * each :]
        for i in features(min(each, rows - rank * each)):
            own[i] = theirs[i]
    cluster_sync()


@inline
def _rows_of_product(
    out: Rows, tile: Tile, layer: Any, transposed: bool, b: Rows, keep: bool, first: int, last: int
) -> None:
    """At least those from `first` to `last`, as the packed weights come in whole bands."""
    block = struct_at(tile.ints[tile.plan.block :], BLOCK)
    rows, depth, start, bands = layer.rows, layer.cols, layer.packed, layer.bands
    if transposed:
        rows, depth, start, bands = layer.cols, layer.rows, layer.packed_back, layer.bands_back
    padded, each, turn = (depth + STRIP - 1) // STRIP * STRIP, rows_of_block(rows, bands, block.cluster), 0
    begin = block_index() % block.cluster * each if each < rows else 0
    own, weights = min(each, rows - begin), tile.weights[start + begin * padded :]
    if block.holds and layer.held >= 0:
        weights = _held(tile, layer, transposed, weights, rows_of_block(max(own, 0), bands, 1) * padded)
    while turn < min(each, rows):
        row = turn + warp_index() * bands * BAND
        if row < own and (not block.trims or first - bands * BAND < begin + row < last):
            target = all_paths(out[begin + row :])
            warp_multiply(target, weights[row * padded :], all_paths(b), own - row, depth, bands, keep)
        turn += warp_count() * bands * BAND
    if block.cluster > 1 and each < rows:
        _exchange(out, rows, each, block.cluster)


@inline
def dense(out: Rows, tile: Tile, layer: Any, transposed: bool, b: Rows, keep: bool) -> None:
    _rows_of_product(out, tile, layer, transposed, b, keep, 0, layer.cols if transposed else layer.rows)


@inline
def dense_back(adj_source: Rows, tile: Tile, layer: Any, adj_out: Rows, first: int, last: int) -> None:
    if first < last:
        _rows_of_product(adj_source, tile, layer, True, adj_out, True, first, last)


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
    if tape.block.cluster > 1 and s + 1 == tile.plan.warm + tile.plan.steps:
        cluster_sync()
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
    if tape.block.cluster > 1:
        cluster_sync()
    if tape.block.cluster == 1 or tape.wanted:
        copy_tile(_taped(tile, tape, s), all_paths(frame), tile.plan.adjoints * width, tape.block.kept * width)


@inline
def finish_opening(tile: Tile, tape: Tape) -> None:
    """The gradient's kernel reads its rows where they are."""
