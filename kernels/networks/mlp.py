"""A feedforward network on a sliding window, equation (5) of Han & Hu.

The carry is the window's older part, oldest first; the first `windowed` inputs shift into it.
Each hidden layer but the last lies among the extra rows, followed by a one for the next bias.
"""

from sddenet.kernels.language.primitives import Rows, features, inline, sync, unrolled
from sddenet.kernels.layout import Tile, layer_at
from sddenet.kernels.targets import sparse_dense, sparse_dense_back

from .activations import GROUPSORT, activate, chain
from .dense import dense_adjoint, dense_forward, settled_rows, wanted_rows


@inline
def output_row(tile: Tile, index: int) -> int:
    return tile.plan.hidden if index + 2 == tile.plan.layer_count else layer_at(tile, index + 1).source


@inline
def forward(tile: Tile, frame: Rows, following: Rows, k: int) -> None:
    plan, kind = tile.plan, tile.plan.activation
    unseen = max(-k - 1, 0) * plan.windowed  # rows that are still to be filled as the history is read
    newer, window = frame[plan.carry + unseen + plan.windowed :], following[plan.carry + unseen :]
    for j in features(plan.window - unseen):
        window[j] = newer[j]
    if k < 0:
        return
    for index in unrolled(plan.layer_count - 1):
        layer, out = layer_at(tile, index), frame[output_row(tile, index) :]
        z = frame[layer.target :] if kind == GROUPSORT else out  # a sort cannot be undone from its output
        if layer.rectified_source:
            sparse_dense(z, tile, layer, frame[layer.source :])
        else:
            dense_forward(tile, layer, frame, z)
        sync()
        activate(kind, out, z, layer.rows)
        for j in features(1 if index + 2 < plan.layer_count else 0):
            out[layer.rows + j] = 1.0
        sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, k: int) -> None:
    """`passed`, just beyond the adjoint frame, hands the window's adjoint to the step before."""
    plan, kind = tile.plan, tile.plan.activation
    for done in unrolled(plan.layer_count - 1):
        if plan.earliest < 0 and k < 0:
            break
        index = plan.layer_count - 2 - done
        layer, row = layer_at(tile, index), output_row(tile, index)
        out, adj_out, adj_z = frame[row:], adj[row:], frame[layer.target :]
        chain(kind, adj_z, out, adj_z, adj_out, layer.rows)
        sync()
        for j in features(layer.rows):
            adj_out[j] = 0.0
        if layer.rectified:
            first, last = wanted_rows(tile, layer, k)
            sparse_dense_back(adj[layer.source :], tile, layer, adj_z, first, last, frame[layer.source :])
        else:
            dense_adjoint(tile, layer, frame, adj, k)
        sync()
    first, step = settled_rows(tile, k + 1), plan.windowed
    size = plan.window - first
    if size > 0:
        window, passed = adj[plan.carry + first :], adj[plan.adjoints + first :]
        for j in features(size):
            window[step + j] += passed[j]
        sync()
        for j in features(size):
            passed[j], window[j] = window[j], 0.0
        sync()
