"""One tile's rollout under a policy, and the adjoint back through it.

Frame s holds step k = s - warm. Before time 0 the network only reads the history. The traced
functions and the cell arrive as arguments, and each takes a flag for its own adjoint:

    observe   frame -> out[:observed]
    step      frame -> out = (running, violation, applied control if any, the tracks' next points, next state)
    terminal  frame -> out = (terminal, violation)

Going backward, `out` holds the outputs' adjoints, and those of the inputs are added to `adj`.

A function that takes means over a population runs in *stages*, and so cuts a frame's work into *parts*, which
`population` runs one at a time. Without means, a frame has the one part 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sddenet.kernels.language.primitives import Rows, Word, features, inline, like, path_in_tile, struct_at, sync, where
from sddenet.kernels.layout import (
    COST,
    EVEN,
    GRAPH,
    OBJECTIVE,
    OPENING,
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
    finish_opening,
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
from .noise import load_noise, noise_adjoint, step_noise
from .risk import path_weight
from .tracks import clear_adjoints, load_history, tracks_adjoint, tracks_forward

Function = Callable[..., None]


class Parts(NamedTuple):
    """Of a frame: those in which the observation, the network and the step end."""

    observed: int
    decided: int
    moved: int


@inline
def _run(function: Function, tile: Tile, index: int, frame: Rows, k: int, backward: bool, stage: int) -> None:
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
        stage,
    )


@inline
def _clear(rows: Rows, count: int) -> None:
    for i in features(count):
        rows[i] = 0.0


@inline
def start_forward(tile: Tile, job: Job, frame: Rows, path: Word, cell: Function) -> None:
    """Fill in the first frame."""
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
    if plan.opening_count:
        cell(tile, frame, frame, OPENING, False, 0)


@inline
def start_adjoint(tile: Tile, tape: Any, cell: Function) -> None:
    plan, adj = tile.plan, tile.scratch[tile.plan.adj :]
    if plan.earliest <= 0:
        sync()
        delays_adjoint(tile, adj, -plan.warm)
        sync()
    if plan.opening_count:
        sync()
        cell(tile, adj, adj, OPENING, True, 0)
        finish_opening(tile, tape)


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
def frame_forward(
    tile: Tile, tape: Any, job: Job, path: Word, s: int, part: int, parts: Parts, scoring: bool,
    observe: Function, cell: Function, step: Function,
) -> None:  # fmt: skip
    """From frame s, whose past and carry are in place, to those of the next."""
    plan, frame, following = tile.plan, frame_at(tile, tape, s), next_frame(tile, tape, s)
    k = s - plan.warm
    if part <= parts.observed:
        _run(observe, tile, plan.observe, frame, k, False, part)
    if part == parts.observed:
        _inputs_forward(tile, frame, s)
    if plan.has_cell and parts.observed <= part <= parts.decided:
        cell(tile, frame, following, k, False, part - parts.observed)
    if k >= 0 and part >= parts.decided:
        if part == parts.decided:
            if plan.layer_count:
                trends_forward(tile, frame)
                dense_forward(tile, layer_at(tile, plan.layer_count - 1), frame, frame[plan.raw :])
                sync()
            controls_forward(tile, frame)
            sync()
        _run(step, tile, plan.step, frame, k, False, part - parts.decided)
        if part == parts.moved:
            tracks_forward(tile, frame, k)
            if scoring:
                _score(tile, tile.reals[plan.numbers + STEP_SIZE], k > 0)
            sync()
    if part == parts.moved:
        _past_forward(tile, frame, following, k + 1)
        step_noise(tile, job, following, path, k + 1)
        save_frame(tile, tape, s)
        advance_frame(tile, tape, s)


@inline
def _output_adjoint(tile: Tile, frame: Rows, adj: Rows, k: int) -> None:
    """Without an output layer, the raw outputs are the cell's own, or a rule's observation."""
    plan = tile.plan
    if plan.layer_count:
        dense_adjoint(tile, layer_at(tile, plan.layer_count - 1), frame, adj, k)
        sync()
        trends_adjoint(tile, frame, adj)
    else:
        for i in features(plan.levels):
            adj[plan.raw + i] = frame[plan.raw + i]
        sync()


@inline
def frame_adjoint(
    tile: Tile,
    tape: Any,
    share: Any,
    s: int,
    part: int,
    parts: Parts,
    observe: Function,
    cell: Function,
    step: Function,
) -> None:
    """From the adjoints that the next frame has left, back through frame s."""
    plan, adj, frame = tile.plan, tile.scratch[tile.plan.adj :], frame_at(tile, tape, s)
    k = s - plan.warm
    if part == parts.moved:
        restore_frame(tile, tape, s)
        _clear(adj[plan.inputs :], plan.memory - plan.inputs)
        if k + 1 >= plan.earliest:
            delays_adjoint(tile, adj, k + 1)
            if k >= 0:
                tracks_adjoint(tile, adj, k)
                _score_adjoint(tile, tile.reals[plan.numbers + STEP_SIZE], share, k > 0)
        sync()
    if k >= 0 and part >= parts.decided:
        _run(step, tile, plan.step, frame, k, True, part - parts.decided)
        if part == parts.decided:
            noise_adjoint(tile, adj, k)
            controls_adjoint(tile, frame, adj)
            sync()
            _output_adjoint(tile, frame, adj, k)
    if plan.has_cell and parts.observed <= part <= parts.decided:
        cell(tile, frame, adj, k, True, part - parts.observed)
    if k >= plan.earliest and part <= parts.observed:
        if part == parts.observed:
            _inputs_adjoint(tile, adj)
        _run(observe, tile, plan.observe, frame, k, True, part)
    if part == 0:
        if k >= plan.learned_end:
            sync()
            _clear(frame[plan.adjoints :], plan.frame_size - plan.adjoints)
            sync()
        finish_frame(tile, tape, frame, s)


@inline
def end_forward(tile: Tile, tape: Any, job: Job, stage: int, last: int, terminal: Function) -> None:
    """Complete each path's score, and give it its weight in the gradient."""
    plan, numbers = tile.plan, tile.reals[tile.plan.numbers :]
    frame = frame_at(tile, tape, plan.warm + plan.steps)
    _run(terminal, tile, plan.terminal, frame, plan.steps, False, stage)
    if stage < last:
        return
    save_frame(tile, tape, plan.warm + plan.steps)
    _score(tile, 1.0, True)
    for _ in features(1):  # a state stays non-finite once it is, even if the objective hides that
        for i in range(plan.n):
            tile.results[OBJECTIVE] += 0.0 * frame[plan.x + i]
        excess = numbers[SIGN] * tile.results[OBJECTIVE] - numbers[RISK_LEVEL]
        for i in range(plan.tilts):
            excess -= numbers[RISK_LEVEL + 1 + i] * tile.paths[plan.parameters - plan.tilts + i]
        tile.results[WEIGHT] = path_weight(job.risk, numbers[RISK_SLOPE], excess)


@inline
def end_adjoint(tile: Tile, tape: Any, share: Any, stage: int, last: int, terminal: Function) -> None:
    plan, adj = tile.plan, tile.scratch[tile.plan.adj :]
    if stage == last:
        _clear(adj, plan.out - plan.adj)
        clear_adjoints(tile)
        _score_adjoint(tile, 1.0, share, True)
        sync()
    _run(terminal, tile, plan.terminal, frame_at(tile, tape, plan.warm + plan.steps), plan.steps, True, stage)


@inline
def own_paths(tile: Tile, job: Job, start: int) -> tuple[Word, Any]:
    """Each path's number in the launch, and its share. One that only fills the tile repeats the last."""
    path = path_in_tile(tile.paths) + start
    share = where(path < job.count, like(tile.reals[0], 1.0), 0.0)
    return where(path < job.count, path, job.count - 1), share


@inline
def rollout(
    tile: Tile, tape: Any, job: Job, history: Rows, noise: Rows, path: Word, share: Any,
    observe: Function, cell: Function, step: Function, terminal: Function,
) -> None:  # fmt: skip
    """Run a tile of the launch's paths. `path` and `share` are as from `own_paths`."""
    plan, parts = tile.plan, Parts(0, 0, 0)
    load_history(tile, job, history, path >> job.paired)
    if job.source == EVEN:
        load_even_noise(tile, job, path)
    else:
        load_noise(tile, job, noise, path)
    sync()  # without it, a wide MLP spills a register on sm_80
    start_forward(tile, job, frame_at(tile, tape, 0), path, cell)
    first, last = 0, plan.warm + plan.steps
    while True:  # the whole horizon, and then each segment that the tape no longer holds
        whole = last == plan.warm + plan.steps
        for s in range(first, last):
            frame_forward(tile, tape, job, path, s, 0, parts, whole, observe, cell, step)
        if whole:
            end_forward(tile, tape, job, 0, 0, terminal)
            if not job.backward:
                return
            end_adjoint(tile, tape, share, 0, 0, terminal)
        first, s = segment_start(tape, last - 1), last - 1
        while s >= max(first, plan.first_frame):
            frame_adjoint(tile, tape, share, s, 0, parts, observe, cell, step)
            s -= 1
        if first <= plan.first_frame:
            start_adjoint(tile, tape, cell)
            return
        first, last = segment_start(tape, first - 1), first
        rewind(tile, tape, first)
