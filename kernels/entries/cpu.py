"""What Python calls on the CPU: threads that take shares of a batch until none is left.

A share always covers the same tiles and has its own gradient, so the result does not depend on
which thread took it. The caller takes shares too, so it never waits for a thread that is asleep.

Populations run in *gangs* of tiles, which advance together. A gang holds whole populations if there are enough of
them to go round. Otherwise all the shares go in *lockstep*: the last to end a phase posts the next.
"""

from typing import Any, NamedTuple

import numpy as np

from sddenet.kernels.draws import draw_tile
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
    scalars,
    struct_at,
    tile_width,
)
from sddenet.kernels.layout import PHASE, PHASE_SIZE, PLAN, RESULT_ROWS, Job, Tile
from sddenet.kernels.rollout.loop import Function, own_paths, rollout
from sddenet.kernels.rollout.population import Pool, average, run_phase
from sddenet.kernels.rollout.tails import gathered, pays_to_gather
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
    "gang lockstep phases pool_size means_size program pool means "  # for populations
    "observe cell step terminal"  # and of functions
)
ORDER = np.dtype([(name, np.int64) for name in (*_CHANGING, *_STANDING.split())], align=True)
UNCLAIMED, UNFINISHED, ORDER_START = 0, 8, 16  # a cache line each
SPINS = 2_000  # about a millisecond: longer than the gap between two training steps


@inline
def _job(o: Any, backward: int) -> Job:
    return Job(o.key0, o.key1, o.first, o.count, o.paired, o.history_stride, o.source, o.risk, backward, o.recording)


@inline
def _tile(o: Any, slot: int, index: int, policy: int, results: Rows, reals: Rows, ints: Rows) -> Tile:
    """Tile number `index`. It works in the `slot`, and if it is recorded, leaves its paths in its own."""
    plan = struct_at(pointer(o.ints, ints), PLAN)
    return Tile(
        plan,
        pointer(o.ints, ints),
        pointer(o.reals, reals),
        pointer(o.weights, reals)[policy * plan.weight_count :],
        pointer(o.paths, results)[(index if o.recording else slot) * plan.paths_size :],
        pointer(o.scratch, results)[slot * plan.scratch_size :],
        results,
    )


@inline
def _tape(o: Any, share: int, slot: int, index: int, wanted: bool, rows: Rows) -> Tape:
    """Likewise. One that is not `wanted` keeps only the latest two frames."""
    frames, sums = pointer(o.frames, rows)[slot * o.frames_size :], pointer(o.sums, rows)[share * o.sums_size :]
    saved = pointer(o.saved, rows)[(index if o.recording else slot) * o.saved_size :]
    return Tape(frames, o.mask if wanted else 1, sums, saved, o.saved_rows if wanted else 0, o.shift)


@inline
def _begin_share(o: Any, share: int, rows: Rows) -> None:
    sums = pointer(o.sums, rows)[share * o.sums_size :]
    for i in range(o.sums_size if o.fresh else 0):
        sums[i] = 0.0


@inline
def _end_share(o: Any, share: int, slot: int, rows: Rows, ints: Rows) -> None:
    ints = pointer(o.ints, ints)
    plan = struct_at(ints, PLAN)
    if o.backward and plan.earliest > 0:
        gradient = as_numbers(pointer(o.gradients, rows))[share * plan.weight_count :]
        spare = pointer(o.scratch, rows)[slot * plan.scratch_size + plan.ring :]
        unpack(gradient, plan, ints, pointer(o.sums, rows)[share * o.sums_size :], spare)


@inline
def run_paths(o: Any, share: int, later: int, rows: Rows, reals: Rows, ints: Rows) -> None:
    """The share's tiles, and then any that are gathered from their tail."""
    plan, width, results = struct_at(pointer(o.ints, ints), PLAN), tile_width(rows), pointer(o.results, rows)
    each = (o.count + width - 1) // width
    first, last = each * o.policies * share // o.shares, each * o.policies * (share + 1) // o.shares
    numbers = pointer(o.reals, reals)[plan.numbers :]
    gathering = o.backward and not o.recording and pays_to_gather(o.risk, numbers, last - first)
    spare = pointer(o.scratch, rows)[(share + 1) * plan.scratch_size - RESULT_ROWS :]
    _begin_share(o, share, rows)
    unseen = first * width
    for index in range(first, 2 * last - first if gathering else last):
        tail = index >= last
        wanted, own_results = tail or not gathering, spare if tail else results[index * RESULT_ROWS :]
        tile = _tile(o, share, index, 0 if tail else index // each, own_results, reals, ints)
        job = _job(o, o.backward if wanted else 0)
        path, part = own_paths(tile, job, index % each * width)
        if tail:
            path, part, count, unseen = gathered(results, unseen, min(last * width, o.count))
            if count == 0:
                break
        rollout(
            tile, _tape(o, share, share, index, wanted, rows), job, pointer(o.history, reals), pointer(o.noise, reals),
            path, part, function(o.observe), function(o.cell), function(o.step), function(o.terminal),
        )  # fmt: skip
    _end_share(o, share, share, rows, ints)


@inline
def _run_gang(
    o: Any, share: int, policy: int, begin: int, end: int, turn: int, rows: Rows, reals: Rows, ints: Rows
) -> None:
    """One phase of a policy's tiles from `begin` to `end`. Phases use the pool's two halves in turn."""
    members, width = struct_at(pointer(o.ints, ints), PLAN).population, tile_width(rows)
    program, each, populations = pointer(o.program, ints), (o.count + width - 1) // width, o.count // members
    phase, tiles = struct_at(program[turn * PHASE_SIZE :], PHASE), each * o.policies
    pool, means = pointer(o.pool, rows)[policy * each :], pointer(o.means, rows)[share * o.means_size :]
    numbers = as_numbers(means)
    for row in range(phase.taken):
        values = as_numbers(pool[(1 - turn % 2) * o.pool_size + row * tiles :])
        for p in range(begin * width // members, min((end * width - 1) // members + 1, populations)):
            average(
                numbers[row * populations + p :], numbers[phase.taken * populations :], values[p * members :], members
            )
    for own in range(begin, end):
        slot, index = share * o.gang + own - begin, policy * each + own
        tile = _tile(o, slot, index, policy, pointer(o.results, rows)[index * RESULT_ROWS :], reals, ints)
        run_phase(
            tile, _tape(o, share, slot, index, True, rows), _job(o, o.backward),
            pointer(o.history, reals), pointer(o.noise, reals), own * width, program, phase,
            Pool(pool[turn % 2 * o.pool_size + own :], tiles, scalars(means), populations),
            function(o.observe), function(o.cell), function(o.step), function(o.terminal),
        )  # fmt: skip


@inline
def run_populations(o: Any, share: int, later: int, rows: Rows, reals: Rows, ints: Rows) -> None:
    """In lockstep, only the one phase that has `later` more to follow it."""
    each = (o.count + tile_width(rows) - 1) // tile_width(rows)
    gangs, last = (each + o.gang - 1) // o.gang, o.phases - later
    first = last - 1 if o.lockstep else 0
    if first == 0:
        _begin_share(o, share, rows)
    for gang in range(gangs * o.policies * share // o.shares, gangs * o.policies * (share + 1) // o.shares):
        begin = gang % gangs * o.gang
        for turn in range(first, last):
            _run_gang(o, share, gang // gangs, begin, min(begin + o.gang, each), turn, rows, reals, ints)
    if later == 0:
        _end_share(o, share, share * o.gang, rows, ints)


@inline
def work(run_share: Function, board: Rows, post: int, helper: bool, rows: Rows, reals: Rows, ints: Rows) -> None:
    """Post all the shares `post` times over, and take some. The three pointers only carry their types.

    A helper stays until it has been idle for a while. The caller stays until all shares are done
    or it has waited as long.
    """
    mode, o = flush_subnormals(), struct_at(board[ORDER_START:], ORDER)
    if post:
        atomic_store(board[UNFINISHED:], post * o.shares)
        atomic_store(board[UNCLAIMED:], o.shares)
    idle = 0
    while idle < SPINS and (helper or atomic_load(board[UNFINISHED:]) > 0):
        left = atomic_add(board[UNCLAIMED:], -1) if atomic_load(board[UNCLAIMED:]) > 0 else 0
        if left > 0:
            later = (atomic_load(board[UNFINISHED:]) - 1) // o.shares
            run_share(o, left - 1, later, rows, reals, ints)
            if atomic_add(board[UNFINISHED:], -1) - 1 == later * o.shares and later:
                atomic_store(board[UNCLAIMED:], o.shares)
            idle = 0
        else:
            pause()
            idle += 1
    restore_mode(mode)


@inline
def run_draws(
    formula: Function, work: Rows, out: Rows, numbers: Rows, program: Rows, key0: int, key1: int, first: int,
    tiles: int, size: int,
) -> None:  # fmt: skip
    """On the calling thread alone."""
    width = tile_width(work)
    for index in range(tiles):
        draw_tile(formula, work, out[index * width * size :], numbers, program, key0, key1, first + index * width, size)
