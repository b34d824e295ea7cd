"""A feedforward network on a sliding window, equation (5) of Han & Hu.

The carry is the window's older part, oldest first; the first `windowed` inputs shift into it.
Each hidden layer but the last lies among the extra rows, followed by a one for the next bias.
"""

from sddenet.kernels.language.primitives import Rows, features, inline, sync, unrolled
from sddenet.kernels.layout import Tile, layer_at

from .activations import GROUPSORT, activate, chain
from .dense import dense_adjoint, dense_forward


@inline
def output_row(tile: Tile, index: int) -> int:
    return tile.plan.hidden if index + 2 == tile.plan.layer_count else layer_at(tile, index + 1).source


@inline
def forward(tile: Tile, frame: Rows, following: Rows, acting: bool) -> None:
    plan, kind = tile.plan, tile.plan.activation
    newer, window = frame[plan.carry + plan.windowed :], following[plan.carry :]
    for j in features(plan.inputs - plan.carry):
        window[j] = newer[j]
    if not acting:
        return
    for index in unrolled(plan.layer_count - 1):
        layer, out = layer_at(tile, index), frame[output_row(tile, index) :]
        z = frame[layer.target :] if kind == GROUPSORT else out  # a sort cannot be undone from its output
        dense_forward(tile, layer, frame, z)
        sync()
        activate(kind, out, z, layer.rows)
        for j in features(1 if index + 2 < plan.layer_count else 0):
            out[layer.rows + j] = 1.0
        sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, acting: bool) -> None:
    """`passed`, just beyond the adjoint frame, hands the window's adjoint to the step before."""
    plan, kind = tile.plan, tile.plan.activation
    for done in unrolled(plan.layer_count - 1):
        index = plan.layer_count - 2 - done
        layer, row = layer_at(tile, index), output_row(tile, index)
        out, adj_out, adj_z = frame[row:], adj[row:], frame[layer.target :]
        chain(kind, adj_z, out, adj_z, adj_out, layer.rows)
        sync()
        for j in features(layer.rows):
            adj_out[j] = 0.0
        dense_adjoint(tile, layer, frame, adj)
        sync()
    size, step = plan.inputs - plan.carry, plan.windowed
    if size > 0:
        window, passed = adj[plan.carry :], adj[plan.adjoints :]
        for j in features(size):
            window[step + j] += passed[j]
        sync()
        for j in features(size):
            passed[j], window[j] = window[j], 0.0
        sync()
