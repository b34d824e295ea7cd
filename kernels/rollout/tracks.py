"""What a step hands on: the next state, the control that was applied, and the further *tracks*.

A track is a trajectory of the library's own rows, or of an expression whose past is read. Each takes its
next point from the step's outputs.
"""

from typing import Any

from sddenet.kernels.language.primitives import Rows, Word, features, gather, inline, struct_at, unrolled
from sddenet.kernels.layout import APPLIED, TRACK, TRACK_SIZE, Job, Tile


@inline
def _track(tile: Tile, index: int) -> Any:
    return struct_at(tile.ints[tile.plan.tracks + index * TRACK_SIZE :], TRACK)


@inline
def _copy(target: Rows, source: Rows, count: int) -> None:
    for i in features(count):
        target[i] = source[i]


@inline
def load_history(tile: Tile, job: Job, history: Rows, draw: Word) -> None:
    """Fill in the parameters, and the trajectories up to time 0. X is constant before its history starts."""
    plan = tile.plan
    start, earlier = draw * job.history_stride, plan.origin + 1 - plan.history_points
    for i in features(plan.parameters):
        tile.paths[i] = gather(history[plan.parameters_at + i :], start)
    for j in features(plan.origin + 1):
        for i in range(plan.n):
            tile.paths[plan.x_path + j * plan.n + i] = gather(history[max(j - earlier, 0) * plan.n + i :], start)
    for i in features(plan.control_points * plan.m):
        tile.paths[plan.u_path + (plan.origin + 1 - plan.control_points) * plan.m + i] = tile.reals[
            plan.past_controls + i
        ]
    for index in unrolled(plan.track_count):
        track = _track(tile, index)
        past = tile.paths[track.path + (plan.origin + 1 - track.points) * track.components :]
        for i in features(track.points * track.components):
            past[i] = gather(history[track.past + i :], start) if track.drawn else tile.reals[track.past + i]


@inline
def _clear_future(tile: Tile, path: int, components: int) -> None:
    plan = tile.plan
    future = tile.paths[plan.adj_paths + path + (plan.origin + 1) * components :]
    for i in features(plan.steps * components):
        future[i] = 0.0


@inline
def clear_adjoints(tile: Tile) -> None:
    """Of the trajectories after time 0. Whatever is added to their earlier points is seldom read."""
    plan = tile.plan
    if plan.earliest <= 0:
        for i in features(plan.noise_path):
            tile.paths[plan.adj_paths + i] = 0.0
        return
    for i in features(plan.x_path - plan.parameters):
        tile.paths[plan.adj_paths + plan.parameters + i] = 0.0
    _clear_future(tile, plan.x_path, plan.n)
    _clear_future(tile, plan.u_path, plan.m)
    for index in unrolled(plan.track_count):
        _clear_future(tile, _track(tile, index).path, _track(tile, index).components)


@inline
def tracks_forward(tile: Tile, frame: Rows, k: int) -> None:
    """Append the outputs of step k to their trajectories."""
    plan, out, point = tile.plan, tile.scratch[tile.plan.out :], tile.plan.origin + k + 1
    _copy(tile.paths[plan.x_path + point * plan.n :], out[plan.next_state :], plan.n)
    if plan.applies:
        _copy(tile.paths[plan.u_path + point * plan.m :], out[APPLIED:], plan.m)
    else:
        _copy(tile.paths[plan.u_path + point * plan.m :], frame[plan.u :], plan.m)
    for index in unrolled(plan.track_count):
        track = _track(tile, index)
        _copy(tile.paths[track.path + point * track.components :], out[track.output :], track.components)


@inline
def tracks_adjoint(tile: Tile, adj: Rows, k: int) -> None:
    """Seed the adjoints of step k's outputs, and start that of the policy's."""
    plan, out, point = tile.plan, tile.scratch[tile.plan.out :], tile.plan.origin + k + 1
    adj_paths = tile.paths[plan.adj_paths :]
    _copy(out[plan.next_state :], adj_paths[plan.x_path + point * plan.n :], plan.n)
    if plan.applies:
        _copy(out[APPLIED:], adj_paths[plan.u_path + point * plan.m :], plan.m)
        for i in features(plan.levels):
            adj[plan.u + i] = 0.0
    else:
        _copy(adj[plan.u :], adj_paths[plan.u_path + point * plan.m :], plan.m)
    for index in unrolled(plan.track_count):
        track = _track(tile, index)
        _copy(out[track.output :], adj_paths[track.path + point * track.components :], track.components)
