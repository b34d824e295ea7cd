"""The CUDA kernels: the rollout, in which a block or a cluster takes a tile; the weights' gradient; the draws; and
the optimiser's small products.

A population's rollout is a launch for each phase, with a launch that takes the means between them.
"""

from typing import Any, NamedTuple

import numpy as np

from sddenet.kernels.draws import draw_tile
from sddenet.kernels.language.primitives import (
    Rows,
    all_paths,
    block_index,
    features,
    inline,
    like,
    on_chip,
    own_path,
    struct_at,
    sync,
    thread_count,
    thread_index,
    tile_width,
)
from sddenet.kernels.layout import BLOCK, PHASE, PLAN, RESULT_ROWS, Job, Tile
from sddenet.kernels.rollout.loop import Function, own_paths, rollout
from sddenet.kernels.rollout.population import Pool, average, chain_count, run_phase
from sddenet.kernels.targets.cuda.tiles import Tape, copy_tile, forget_weights
from sddenet.kernels.targets.cuda.warps import outer_products, warp_count, warp_index

# A warp's part of a gradient: rows `left` and `right` of the frames from `first` on give `rows` by `cols` sums.
PATCH = np.dtype([(name, np.int32) for name in "left right first rows cols out out_row".split()], align=True)
PATCH_SIZE = PATCH.itemsize // 4


@inline
def no_cell(tile: Tile, frame: Rows, other: Rows, k: int, backward: bool, stage: int) -> None:
    """Stands in for the cell of a policy that has none; `plan.has_cell` keeps it from running."""


class Place(NamedTuple):
    """Of a block in its launch. Only scoring runs several policies, and only training has clusters."""

    policy: int
    tile: int
    rank: int  # in its cluster
    tiles: int  # of each policy


@inline
def _place(ints: Rows, job: Job, width: int) -> Place:
    block, tiles = struct_at(ints[struct_at(ints, PLAN).block :], BLOCK), (job.count + width - 1) // width
    if block.training:
        return Place(0, block_index() // block.cluster, block_index() % block.cluster, tiles)
    return Place(block_index() // tiles, block_index() % tiles, 0, tiles)


@inline
def _memory(ints: Rows, reals: Rows, weights: Rows, frames: Rows, paths: Rows, scratch: Rows, job: Job) -> Any:
    """The block's tile and tape.

    `ints` is a constant of the compiled kernel, so every size is known, and every access's memory space.
    """
    plan, width = struct_at(ints, PLAN), tile_width(paths)
    block, place = struct_at(ints[plan.block :], BLOCK), _place(ints, job, width)
    if block.reals_at >= 0:
        copy_tile(on_chip(reals, block.reals_at), reals, 0, block.reals_count)
        reals = on_chip(reals, block.reals_at)
        sync()
    index = (place.policy + place.rank) * place.tiles + place.tile
    paths, scratch = paths[index * plan.paths_size * width :], scratch[index * plan.scratch_size * width :]
    own_rows = own_path(on_chip(paths, block.paths_at) if block.paths_at >= 0 else paths)
    own_scratch = own_path(on_chip(scratch, block.scratch_at) if block.scratch_at >= 0 else scratch)
    weights = weights[place.policy * block.packed_size :]
    tile = Tile(plan, ints, reals, weights, own_rows, own_scratch, own_scratch[block.results :])
    forget_weights(tile, block)
    wanted = job.backward + job.recording > 0 and place.rank == 0
    return tile, Tape(block, frames[place.tile * block.kept * width :], block.kept * place.tiles * width, wanted)


@inline
def _report(tile: Tile, tape: Tape, job: Job, paths: Rows, results: Rows) -> None:
    """The results are [policy, row, path]."""
    width = tile_width(paths)
    place, size = _place(tile.ints, job, width), tile.plan.paths_size * width
    if place.rank > 0:
        return
    for _ in features(1):
        for row in range(RESULT_ROWS):
            first = ((place.policy * RESULT_ROWS + row) * place.tiles + place.tile) * width
            results[first + thread_index()] = tile.results[row]
    if job.recording and tape.block.paths_at >= 0:
        copy_tile(paths[place.tile * size :], all_paths(tile.paths), 0, size)


@inline
def run_block(
    ints: Rows, reals: Rows, weights: Rows, history: Rows, noise: Rows, frames: Rows, paths: Rows, scratch: Rows,
    results: Rows, key0: int, key1: int, first: int, count: int, paired: int, history_stride: int, source: int,
    risk: int, backward: int, recording: int, observe: Function, cell: Function, step: Function, terminal: Function,
) -> None:  # fmt: skip
    training = struct_at(ints[struct_at(ints, PLAN).block :], BLOCK).training
    job = Job(key0, key1, first, count, paired, history_stride, source, risk, backward * training, recording)
    tile, tape = _memory(ints, reals, weights, frames, paths, scratch, job)
    path, share = own_paths(tile, job, _place(ints, job, tile_width(paths)).tile * tile_width(paths))
    rollout(tile, tape, job, history, noise, path, share, observe, cell, step, terminal)
    _report(tile, tape, job, paths, results)


@inline
def run_block_phase(
    ints: Rows, reals: Rows, weights: Rows, history: Rows, noise: Rows, frames: Rows, paths: Rows, scratch: Rows,
    results: Rows, key0: int, key1: int, first: int, count: int, paired: int, history_stride: int, source: int,
    risk: int, backward: int, recording: int, values: Rows, means: Rows, program: Rows, at: int,
    observe: Function, cell: Function, step: Function, terminal: Function,
) -> None:  # fmt: skip
    """The phase `at` this place of the program. Nothing stays on chip, as a tile's work spans launches."""
    job = Job(key0, key1, first, count, paired, history_stride, source, risk, backward, recording)
    tile, tape = _memory(ints, reals, weights, frames, paths, scratch, job)
    width, phase = tile_width(paths), struct_at(program[at:], PHASE)
    start = block_index() * width
    pool = Pool(own_path(values[start:]), (count + width - 1) // width, means, count // tile.plan.population)
    run_phase(tile, tape, job, history, noise, start, program, phase, pool, observe, cell, step, terminal)
    if phase.given == 0:
        _report(tile, tape, job, paths, results)


@inline
def take_means(means: Rows, sums: Rows, values: Rows, members: int, populations: int, padded: int) -> None:
    """Each block averages one row over one population."""
    index = block_index()
    start = index // populations * padded + index % populations * members
    average(means[index:], sums[index * chain_count(members) :], values[start:], members)


@inline
def add_up_gradient(
    patches: Rows, tape: Rows, parts: Rows, patch_count: int, shares: int, size: int, kept: int, frames: int, paths: int
) -> None:
    """Each warp sums one patch over one share of the tape's frames and paths, into that share's row of `parts`."""
    warp = block_index() * warp_count() + warp_index()
    share, width = warp // patch_count, tile_width(tape)
    if share < shares:
        patch = struct_at(patches[(warp - share * patch_count) * PATCH_SIZE :], PATCH)
        first, last = patch.first * paths, frames * paths
        length = ((last - first - 1) // (16 * shares) + 1) * 16
        start = first + share * length
        outer_products(
            parts[share * size + patch.out :], patch.out_row, tape[patch.left * width :], patch.rows,
            tape[patch.right * width :], patch.cols, kept * width, start, min(start + length, last),
        )  # fmt: skip


@inline
def run_draws(
    formula: Function, work: Rows, out: Rows, numbers: Rows, program: Rows, key0: int, key1: int, first: int,
    tiles: int, size: int, rows: int, blocks: int,
) -> None:  # fmt: skip
    """The `blocks` take the tiles in turn, each in its own `rows` of the work."""
    index, width = block_index(), tile_width(work)
    own = own_path(work[index * rows * width :])
    while index < tiles:
        draw_tile(formula, own, out[index * width * size :], numbers, program, key0, key1, first + index * width, size)
        index += blocks


@inline
def multiply_matrices(
    out: Rows, a: Rows, b: Rows, rows: int, depth: int, cols: int, a_row: int, a_col: int, b_row: int, b_col: int
) -> None:
    """out = a @ b, with a thread for each entry. Unlike CuPy's product, it can be recorded in a graph."""
    cell = block_index() * thread_count() + thread_index()
    if cell < rows * cols:
        left, right, total = a[cell // cols * a_row :], b[cell % cols * b_col :], like(a[0], 0.0)
        for k in range(depth):
            total += left[k * a_col] * right[k * b_row]
        out[cell] = total
