"""The CPU target: a thread owns a tile, whose paths are SIMD lanes, and works on the tape itself.

A tape that is too long to keep is a ring that holds two *segments*. The first frame of every segment is
saved, and the adjoint computes the others again from it.
"""

from typing import NamedTuple

from sddenet.kernels.language.primitives import Rows, inline
from sddenet.kernels.layout import Tile

from .gradients import add_frames, add_opening


class Tape(NamedTuple):
    frames: Rows
    mask: int  # -1 keeps every frame. 1 alternates between two, which is all that a forward pass needs.
    sums: Rows  # of the weights' gradient
    saved: Rows  # the first rows of some frames: those that start a segment, or all of a recording's
    saved_rows: int
    shift: int  # those frames are 2**shift apart


@inline
def frame_at(tile: Tile, tape: Tape, s: int) -> Rows:
    return tape.frames[(s & tape.mask) * tile.plan.frame_size :]


@inline
def next_frame(tile: Tile, tape: Tape, s: int) -> Rows:
    return frame_at(tile, tape, s + 1)


@inline
def segment_start(tape: Tape, s: int) -> int:
    return s >> tape.shift << tape.shift


@inline
def save_frame(tile: Tile, tape: Tape, s: int) -> None:
    frame, saved = frame_at(tile, tape, s), tape.saved[(s >> tape.shift) * tape.saved_rows :]
    for i in range(tape.saved_rows if s == segment_start(tape, s) else 0):
        saved[i] = frame[i]


@inline
def rewind(tile: Tile, tape: Tape, s: int) -> None:
    frame, saved = frame_at(tile, tape, s), tape.saved[(s >> tape.shift) * tape.saved_rows :]
    for i in range(tape.saved_rows):
        frame[i] = saved[i]


@inline
def finish_frame(tile: Tile, tape: Tape, frame: Rows, s: int) -> None:
    add_frames(tile, tape.sums, frame, s)


@inline
def finish_opening(tile: Tile, tape: Tape) -> None:
    add_opening(tile, tape.sums)
