"""One tile's rollout under a policy, and the adjoint back through it.

Frame s holds step k = s - warm. Before time 0 the network only reads the history. The traced
functions and the cell arrive as arguments, and each takes a flag for its own adjoint:

    observe   frame -> out[:observed]
    step      frame -> out = (running, violation, applied control if any, the tracks' next points, next state)
    terminal  frame -> out = (terminal, violation)

Going backward, `out` holds the outputs' adjoints, and those of the inputs are added to `adj`.
"""

from collections.abc import Callable
from typing import Any

from sddenet.kernels.language.primitives import Rows, Word, features, inline, like, path_in_tile, struct_at, sync, where
from sddenet.kernels.layout import (
    COST,
    EVEN,
    GRAPH,
    OBJECTIVE,
    PENALTY,
    RISK_LEVEL,
    RISK_SLOPE,
    SHORTFALL,
    SIGN,
    STEP_SIZE,
    VIOLATION,
    WEIGHT,
    Job,
    Tile,
    layer_at,
)
from sddenet.kernels.networks.dense import dense_adjoint, dense_forward
from sddenet.kernels.networks.trends import trends_adjoint, trends_forward
from sddenet.kernels.targets import (
    advance_frame,
    finish_frame,
    frame_at,
    next_frame,
    restore_frame,
    rewind,
    save_frame,
    segment_start,
)

from .controls import controls_adjoint, controls_forward
from .delays import delays_adjoint, delays_forward
from .lattice import load_even_noise
from .noise import load_noise, step_noise
from .risk import path_weight
from .tracks import clear_adjoints, load_history, tracks_adjoint, tracks_forward

Function = Callable[..., None]


@inline
def _run(function: Function, tile: Tile, index: int, frame: Rows, k: int, backward: bool) -> None:
    """Call a traced function, which ends on a barrier."""
    plan, scratch, graph = tile.plan, tile.scratch, struct_at(tile.ints[index:], GRAPH)
    function(
        frame,
        scratch[plan.adj :],
        scratch[plan.out :],
        scratch[plan.work + graph.work :],
        tile.reals[graph.table + max(k - graph.first, 0) * graph.table_stride :],
        tile.reals[graph.fixed :],
        tile.ints[graph.indices :],
        tile.paths,
        tile.paths[plan.adj_paths :],
        plan.origin + k,
        backward,
        backward and graph.kept != 0,
    )


@inline
def _clear(rows: Rows, count: int) -> None:
    for i in features(count):
        rows[i] = 0.0


@inline
def _first_frame(tile: Tile, job: Job, frame: Rows, path: Word) -> None:
    plan = tile.plan
    _clear(frame, plan.frame_size)
    sync()
    _past_forward(tile, frame, frame, -plan.warm)
    step_noise(tile, job, frame, path, -plan.warm)
    for i in features(plan.seeded):  # the paper starts a cell from the oldest state
        oldest = tile.paths[plan.x_path + (plan.origin - plan.warm - 1) * plan.n + i]
        frame[plan.carry + i] = oldest
        frame[plan.memory + i] = oldest
    for _ in features(1):
        tile.results[OBJECTIVE], tile.results[VIOLATION] = 0.0, 0.0
    sync()


@inline
def _past_forward(tile: Tile, previous: Rows, frame: Rows, k: int) -> None:
    """The delay terms, and the inputs of an open-loop policy: X up to time 0, and the sum of the noise so far."""
    plan = tile.plan
    delays_forward(tile, previous, frame, k)
    for i in features(plan.n if plan.open_loop else 0):
        frame[plan.open_loop + i] = tile.paths[plan.x_path + (plan.origin + min(k, 0)) * plan.n + i]
    for i in features(plan.noises if plan.open_loop else 0):
        row = plan.open_loop + plan.n + i
        frame[row] = previous[row] + previous[plan.noise + i] if k > 0 else like(tile.reals[0], 0.0)


@inline
def _inputs_forward(tile: Tile, frame: Rows, s: int) -> None:
    """Standardise the observation, and append the time and a one."""
    plan = tile.plan
    for i in features(plan.observed):
        frame[plan.inputs + i] = (tile.scratch[plan.out + i] - tile.reals[plan.centre + i]) * tile.reals[
            plan.inverse_scale + i
        ]
    for _ in features(1):
        frame[plan.inputs + plan.observed] = tile.reals[plan.times + s]
        frame[plan.inputs + plan.observed + 1] = 1.0
    sync()


@inline
def _inputs_adjoint(tile: Tile, adj: Rows) -> None:
    plan = tile.plan
    for i in features(plan.observed):
        tile.scratch[plan.out + i] = adj[plan.inputs + i] * tile.reals[plan.inverse_scale + i]
    sync()


@inline
def _score(tile: Tile, weight: Any, constrained: bool) -> None:
    """Add a step's share of the objective. The constraint holds from t_1 on."""
    out = tile.scratch[tile.plan.out :]
    for _ in features(1):
        tile.results[OBJECTIVE] += weight * out[COST]
        if constrained:
            tile.results[VIOLATION] += out[SHORTFALL]


@inline
def _score_adjoint(tile: Tile, weight: Any, share: Any, constrained: bool) -> None:
    """`share` is 1 for a path of the batch and 0 for one that only fills the tile."""
    out, numbers = tile.scratch[tile.plan.out :], tile.reals[tile.plan.numbers :]
    for _ in features(1):
        out[COST] = share * weight * numbers[SIGN] * tile.results[WEIGHT]
        out[SHORTFALL] = share * numbers[PENALTY] if constrained else like(share, 0.0)


@inline
def _forward(
    tile: Tile, tape: Any, job: Job, path: Word, first: int, last: int, scoring: bool,
    observe: Function, cell: Function, step: Function,
) -> None:  # fmt: skip
    """From frame `first`, whose past and carry are in place, to those of frame `last`."""
    plan, frame = tile.plan, frame_at(tile, tape, first)
    for s in range(first, last):
        k, following = s - plan.warm, next_frame(tile, tape, s)
        _run(observe, tile, plan.observe, frame, k, False)
        _inputs_forward(tile, frame, s)
        if plan.has_cell:
            cell(tile, frame, following, k, False)
        if k >= 0:
            if plan.layer_count:
                trends_forward(tile, frame)
                dense_forward(tile, layer_at(tile, plan.layer_count - 1), frame, frame[plan.raw :])
                sync()
            controls_forward(tile, frame)
            sync()
            _run(step, tile, plan.step, frame, k, False)
            tracks_forward(tile, frame, k)
            if scoring:
                _score(tile, tile.reals[plan.numbers + STEP_SIZE], k > 0)
            sync()
        _past_forward(tile, frame, following, k + 1)
        step_noise(tile, job, following, path, k + 1)
        save_frame(tile, tape, s)
        frame = advance_frame(tile, tape, s)


@inline
def _end(tile: Tile, tape: Any, job: Job, terminal: Function) -> None:
    """Complete each path's score, and give it its weight in the gradient."""
    plan, numbers = tile.plan, tile.reals[tile.plan.numbers :]
    frame = frame_at(tile, tape, plan.warm + plan.steps)
    save_frame(tile, tape, plan.warm + plan.steps)
    _run(terminal, tile, plan.terminal, frame, plan.steps, False)
    _score(tile, 1.0, True)
    for _ in features(1):  # a state stays non-finite once it is, even if the objective hides that
        for i in range(plan.n):
            tile.results[OBJECTIVE] += 0.0 * frame[plan.x + i]
        excess = numbers[SIGN] * tile.results[OBJECTIVE] - numbers[RISK_LEVEL]
        tile.results[WEIGHT] = path_weight(job.risk, numbers[RISK_SLOPE], excess)


@inline
def _end_adjoint(tile: Tile, tape: Any, share: Any, terminal: Function) -> None:
    plan, adj = tile.plan, tile.scratch[tile.plan.adj :]
    _clear(adj, plan.out - plan.adj)
    clear_adjoints(tile)
    _score_adjoint(tile, 1.0, share, True)
    sync()
    _run(terminal, tile, plan.terminal, frame_at(tile, tape, plan.warm + plan.steps), plan.steps, True)


@inline
def _backward(
    tile: Tile, tape: Any, share: Any, first: int, last: int, observe: Function, cell: Function, step: Function
) -> None:
    """From the adjoints that frame `last` has left, back through frame `first`."""
    plan, adj, s = tile.plan, tile.scratch[tile.plan.adj :], last - 1
    while s >= first:
        k, frame = s - plan.warm, restore_frame(tile, tape, s)
        _clear(adj[plan.inputs :], plan.memory - plan.inputs)
        if k >= 0:
            delays_adjoint(tile, adj, k + 1)
            tracks_adjoint(tile, adj, k)
            _score_adjoint(tile, tile.reals[plan.numbers + STEP_SIZE], share, k > 0)
        sync()
        if k >= 0:
            _run(step, tile, plan.step, frame, k, True)
            controls_adjoint(tile, frame, adj)
            sync()
            dense_adjoint(tile, layer_at(tile, plan.layer_count - 1), frame, adj, k)
            sync()
            trends_adjoint(tile, frame, adj)
        if plan.has_cell:
            cell(tile, frame, adj, k, True)
        if k > 0:
            _inputs_adjoint(tile, adj)
            _run(observe, tile, plan.observe, frame, k, True)
        if k >= plan.learned_end:
            sync()
            _clear(frame[plan.adjoints :], plan.frame_size - plan.adjoints)
            sync()
        finish_frame(tile, tape, frame, s)
        s -= 1


@inline
def rollout(
    tile: Tile, tape: Any, job: Job, history: Rows, noise: Rows, start: int,
    observe: Function, cell: Function, step: Function, terminal: Function,
) -> None:  # fmt: skip
    """Run the tile whose first path is number `start` of the launch."""
    plan, numbers = tile.plan, tile.reals[tile.plan.numbers :]
    path = path_in_tile(tile.paths) + start
    share = where(path < job.count, like(numbers[SIGN], 1.0), 0.0)
    path = where(path < job.count, path, job.count - 1)
    load_history(tile, job, history, path)
    if job.source == EVEN:
        load_even_noise(tile, job, path)
    else:
        load_noise(tile, job, noise, path)
    sync()  # without it, a wide MLP spills a register on sm_80
    _first_frame(tile, job, frame_at(tile, tape, 0), path)
    first, last = 0, plan.warm + plan.steps
    while True:  # the whole horizon, and then each segment that the tape no longer holds
        whole = last == plan.warm + plan.steps
        _forward(tile, tape, job, path, first, last, whole, observe, cell, step)
        if whole:
            _end(tile, tape, job, terminal)
            if not job.backward:
                return
            _end_adjoint(tile, tape, share, terminal)
        first = segment_start(tape, last - 1)
        _backward(tile, tape, share, max(first, plan.first_frame), last, observe, cell, step)
        if first <= plan.first_frame:
            return
        first, last = segment_start(tape, first - 1), first
        rewind(tile, tape, first)
