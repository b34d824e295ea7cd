"""Delay terms: lags, exponential memories and weighted sums over the past, with their adjoints.

Point k of the state's trajectory is X(t_k). Point k of the control's is u(t_{k-1}), the latest
control known at t_k, so that both are read in the same way.
"""

from typing import Any

from sddenet.kernels.language.primitives import Rows, features, inline, like, struct_at, sync, unrolled
from sddenet.kernels.layout import LAG, MATRIX, MEMORY, TERM, TERM_SIZE, Tile
from sddenet.kernels.targets import product


@inline
def _term(tile: Tile, index: int, k: int) -> tuple[Any, int, Rows]:
    """A term, the row of its trajectory at step k, and its weights then, oldest first."""
    term = struct_at(tile.ints[tile.plan.terms + index * TERM_SIZE :], TERM)
    weights = tile.reals[term.weights + min(max(k - term.first, 0), term.last_row) * term.weights_stride :]
    return term, term.path + (tile.plan.origin + k) * term.components, weights


@inline
def _term_forward(tile: Tile, index: int, previous: Rows, frame: Rows, k: int) -> None:
    """Once started, a memory costs O(1):

    Y_k = c0 Y_{k-1} + c1 S_k + c2 S_{k-1} + c3 S_{k-lag} + c4 S_{k-lag-1}
    """
    term, now, weights = _term(tile, index, k)
    out, components = frame[term.target :], term.components
    oldest = tile.paths[now - term.lag * components :]
    if term.kind == LAG:
        for i in features(components):
            out[i] = oldest[i]
    elif term.kind == MATRIX:
        depth = (term.lag + 1) * components
        product(out, weights, depth, 1, oldest, term.size, depth, False)
    elif term.kind == MEMORY and k > term.start:
        c, latest = tile.reals[term.recursion :], tile.paths[now:]
        for i in features(components):
            change = c[1] * latest[i] + c[2] * latest[i - components] + c[3] * oldest[i] + c[4] * oldest[i - components]
            out[i] = c[0] * previous[term.target + i] + change
    else:
        for i in features(components):
            total = like(weights[0], 0.0)
            for j in range(term.lag + 1):
                total += weights[j] * oldest[j * components + i]
            out[i] = total


@inline
def _term_adjoint(tile: Tile, index: int, adj: Rows, k: int) -> None:
    """Component i of a trajectory always falls to the same thread, so terms do not race."""
    term, now, weights = _term(tile, index, k)
    wanted = k + 1 - tile.plan.earliest  # of the latest points, whose adjoints are of use
    adj_out, components = adj[term.target :], term.components
    latest = tile.paths[tile.plan.adj_paths + now :]
    oldest = latest[-term.lag * components :]
    for i in features(components):
        if term.kind == MATRIX:
            for j in range(max(term.lag + 1 - wanted, 0), term.lag + 1):
                for r in range(term.size):
                    oldest[j * components + i] += weights[(r * (term.lag + 1) + j) * components + i] * adj_out[r]
            continue
        seed = adj_out[i]
        adj_out[i] = 0.0
        if term.kind == LAG:
            if wanted > term.lag:
                oldest[i] += seed
        elif term.kind == MEMORY and (tile.plan.earliest > 0 or k > term.start):
            c = tile.reals[term.recursion :]
            adj_out[i] = c[0] * seed
            latest[i] += c[1] * seed
            latest[i - components] += c[2] * seed
            if wanted > term.lag:
                oldest[i] += c[3] * seed
                oldest[i - components] += c[4] * seed
        else:
            for j in range(max(term.lag + 1 - wanted, 0), term.lag + 1):
                oldest[j * components + i] += weights[j] * seed


@inline
def delays_forward(tile: Tile, previous: Rows, frame: Rows, k: int) -> None:
    """Put the terms of step k in `frame`."""
    for index in unrolled(tile.plan.term_count):
        _term_forward(tile, index, previous, frame, k)


@inline
def delays_adjoint(tile: Tile, adj: Rows, k: int) -> None:
    """Move the terms' adjoints at step k onto the trajectories; a memory keeps Y_{k-1}'s."""
    for index in unrolled(tile.plan.term_count):
        _term_adjoint(tile, index, adj, k)
    sync()
    for index in unrolled(tile.plan.term_count):  # every thread had to read these before they go
        term = _term(tile, index, k)[0]
        for i in features(term.size if term.kind == MATRIX else 0):
            adj[term.target + i] = 0.0
