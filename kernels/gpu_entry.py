"""What a CUDA launch runs: block b takes tile b."""

from .gpu import Tape
from .layout import PLAN, RESULT_ROWS, Job, Tile
from .primitives import Rows, block_index, inline, on_chip, own_path, record, thread_index, tile_width
from .rollout import Function, rollout


@inline
def no_cell(tile: Tile, frame: Rows, other: Rows, acting: bool, backward: bool) -> None:
    """Stands in for the cell of a policy that has none; `plan.has_cell` keeps it from running."""


@inline
def run_block(
    ints: Rows, reals: Rows, weights: Rows, history: Rows, noise: Rows, frames: Rows,
    paths: Rows, scratch: Rows, results: Rows, row_stride: int, frame_stride: int, path_stride: int, kept: int,
    job: Job, scratch_on_chip: bool, weights_on_chip: bool,
    observe: Function, cell: Function, step: Function, terminal: Function,
) -> None:  # fmt: skip
    """The two flags are constants of the compiled kernel, so every access knows its memory space."""
    plan, block, width = record(ints, PLAN), block_index(), tile_width(paths)
    tile = Tile(
        plan,
        ints,
        reals,
        on_chip(weights, plan.scratch_size * width) if weights_on_chip else weights,
        own_path(paths[block * plan.paths_size :]),
        own_path(on_chip(scratch, 0) if scratch_on_chip else scratch[block * plan.scratch_size :]),
        own_path(results[block * RESULT_ROWS :]),
    )
    own_frames = frames[(block * width + thread_index() % width) * path_stride :]
    tape = Tape(own_frames, row_stride, frame_stride, kept, weights, weights_on_chip)
    rollout(tile, tape, job, history, noise, block * width, observe, cell, step, terminal)
