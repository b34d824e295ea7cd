"""The CUDA target: a block owns a tile and keeps two frames, and if they fit the weights, on chip.

The tape in device memory is written once and read once. The host forms the weights' gradient from
it afterwards, with one large product per layer.
"""

from typing import NamedTuple

from .layout import Tile
from .primitives import (
    GROUP,
    Rows,
    features,
    inline,
    multiply,
    path_group,
    sync,
    thread_count,
    thread_index,
    tile_width,
)

THREAD_ROWS = 4  # with GROUP paths, 16 sums per thread for 5 loads


class Tape(NamedTuple):
    frames: Rows  # this thread's path in the [row, frame, path] array, whatever its order in memory
    row_stride: int
    frame_stride: int
    kept: int  # rows of a frame to keep
    weights: Rows  # in device memory: as stored, then with every matrix transposed
    staged: bool  # whether `tile.weights` is a copy on chip


@inline
def product(out: Rows, a: Rows, a_row: int, a_col: int, b: Rows, rows: int, depth: int, keep: bool) -> None:
    """Each thread takes a group of paths and, if there is enough work for all, several rows.

    Neighbouring threads take neighbouring rows, so that with a_row = 1 their loads coalesce.
    """
    groups = (tile_width(out) + GROUP - 1) // GROUP
    first, lane, lanes = thread_index() % groups * GROUP, thread_index() // groups, thread_count() // groups
    out, b = path_group(out, first), path_group(b, first)
    blocked = rows // THREAD_ROWS if rows > lanes else 0
    i = lane
    while i < blocked:
        multiply(out[i:], blocked, a[i * a_row :], blocked * a_row, a_col, b, THREAD_ROWS, depth, 1, 0, keep)
        i += lanes
    i = blocked * THREAD_ROWS + lanes - 1 - lane  # the rest, from the least busy threads up
    if blocked == 0:
        i = lane
    while i < rows:
        multiply(out[i:], 1, a[i * a_row :], a_row, a_col, b, 1, depth, 1, 0, keep)
        i += lanes


@inline
def frame_at(tile: Tile, tape: Tape, s: int) -> Rows:
    return tile.scratch[tile.plan.ring + (s & 1) * tile.plan.frame_size :]


@inline
def _store(tape: Tape, frame: Rows, s: int, first: int) -> None:
    for i in features(tape.kept - first):
        tape.frames[s * tape.frame_stride + (first + i) * tape.row_stride] = frame[first + i]


@inline
def save_frame(tile: Tile, tape: Tape, frame: Rows, s: int) -> None:
    _store(tape, frame, s, 0)


@inline
def restore_frame(tile: Tile, tape: Tape, s: int) -> Rows:
    frame = frame_at(tile, tape, s)
    for i in features(tape.kept):
        frame[i] = tape.frames[s * tape.frame_stride + i * tape.row_stride]
    return frame


@inline
def stage_weights(tile: Tile, tape: Tape, backward: bool) -> None:
    if tape.staged:
        count = tile.plan.weight_count
        i = thread_index()
        while i < count:
            tile.weights[i] = tape.weights[i if backward else count + i]
            i += thread_count()
    sync()


@inline
def finish_frame(tile: Tile, tape: Tape, frame: Rows, s: int) -> None:
    _store(tape, frame, s, tile.plan.adjoints)
