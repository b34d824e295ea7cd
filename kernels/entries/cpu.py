"""What Python calls on the CPU: threads that take shares of a batch until none is left.

A share always covers the same tiles and has its own gradient, so the result does not depend on
which thread took it. The caller takes shares too, so it never waits for a thread that is asleep.
"""

from typing import NamedTuple

import numpy as np

from sddenet.kernels.language.primitives import (
    Rows,
    as_numbers,
    atomic_add,
    atomic_load,
    atomic_store,
    flush_subnormals,
    function,
    inline,
    pause,
    pointer,
    restore_mode,
    struct_at,
    tile_width,
)
from sddenet.kernels.layout import PLAN, RESULT_ROWS, Job, Tile
from sddenet.kernels.rollout.loop import rollout
from sddenet.kernels.targets.cpu.gradients import unpack
from sddenet.kernels.targets.cpu.tiles import Tape


class LaunchInputs(NamedTuple):
    fresh: int  # whether the gradient starts from zero
    history: int  # an address, as are the next two
    noise: int
    weights: int
    policies: int  # sets of weights, end to end, that each run on all the job's paths


_CHANGING = *Job._fields, *LaunchInputs._fields
_STANDING = (
    "shares sums_size frames_size mask saved_size saved_rows shift "
    "ints reals paths frames saved scratch results sums gradients "  # addresses of buffers
    "observe cell step terminal"  # and of functions
)
ORDER = np.dtype([(name, np.int64) for name in (*_CHANGING, *_STANDING.split())], align=True)
UNCLAIMED, UNFINISHED, ORDER_START = 0, 8, 16  # a cache line each
SPINS = 2_000  # about a millisecond: longer than the gap between two training steps


@inline
def _run_share(board: Rows, share: int, rows: Rows, reals: Rows, ints: Rows) -> None:
    o = struct_at(board[ORDER_START:], ORDER)
    job = Job(o.key0, o.key1, o.first, o.count, o.paired, o.history_stride, o.source, o.risk, o.backward, o.recording)
    ints = pointer(o.ints, ints)
    plan, width = struct_at(ints, PLAN), tile_width(rows)
    sums, frames = pointer(o.sums, rows)[share * o.sums_size :], pointer(o.frames, rows)[share * o.frames_size :]
    scratch = pointer(o.scratch, rows)[share * plan.scratch_size :]
    for i in range(o.sums_size if o.fresh else 0):
        sums[i] = 0.0
    each = (job.count + width - 1) // width
    tiles = each * o.policies
    for index in range(tiles * share // o.shares, tiles * (share + 1) // o.shares):
        slot = index if job.recording else share
        tile = Tile(
            plan,
            ints,
            pointer(o.reals, reals),
            pointer(o.weights, reals)[index // each * plan.weight_count :],
            pointer(o.paths, rows)[slot * plan.paths_size :],
            scratch,
            pointer(o.results, rows)[index * RESULT_ROWS :],
        )
        saved = pointer(o.saved, rows)[slot * o.saved_size :]
        rollout(
            tile, Tape(frames, o.mask, sums, saved, o.saved_rows, o.shift), job,
            pointer(o.history, reals), pointer(o.noise, reals), index % each * width,
            function(o.observe), function(o.cell), function(o.step), function(o.terminal),
        )  # fmt: skip
    if job.backward:
        unpack(
            as_numbers(pointer(o.gradients, rows))[share * plan.weight_count :], plan, ints, sums, scratch[plan.ring :]
        )


@inline
def work(board: Rows, post: int, helper: bool, rows: Rows, reals: Rows, ints: Rows) -> None:
    """Post `post` shares, if any, and take some. The three pointers only carry their types.

    A helper stays until it has been idle for a while. The caller stays until all shares are done
    or it has waited as long.
    """
    mode = flush_subnormals()
    if post:
        atomic_store(board[UNFINISHED:], post)
        atomic_store(board[UNCLAIMED:], post)
    idle = 0
    while idle < SPINS and (helper or atomic_load(board[UNFINISHED:]) > 0):
        left = atomic_add(board[UNCLAIMED:], -1) if atomic_load(board[UNCLAIMED:]) > 0 else 0
        if left > 0:
            _run_share(board, left - 1, rows, reals, ints)
            atomic_add(board[UNFINISHED:], -1)
            idle = 0
        else:
            pause()
            idle += 1
    restore_mode(mode)
