"""Gated recurrent unit, with the reset gate applied after the recurrent product:

r, z = sigmoid(W [h, x]);  g = tanh(U x + r * (V h));  h' = g + z * (h - g)
"""

from sddenet.kernels.language.elementary import sigmoid, tanh
from sddenet.kernels.language.primitives import Rows, features, inline, sync, unrolled
from sddenet.kernels.layout import Tile, layer_at

from .dense import dense_adjoint, dense_forward


@inline
def forward(tile: Tile, frame: Rows, following: Rows, k: int) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    units, hidden, old, new = plan.units, frame[plan.hidden :], frame[plan.carry :], following[plan.carry :]
    for index in unrolled(3):
        layer = layer_at(tile, index)
        dense_forward(tile, layer, frame, frame[layer.target :])
    sync()
    for j in features(units):
        r, z = sigmoid(gates[j]), sigmoid(gates[units + j])
        g = tanh(gates[2 * units + j] + r * gates[3 * units + j])
        gates[j], gates[units + j], gates[2 * units + j] = r, z, g
        output = g + z * (old[j] - g)
        hidden[j], new[j] = output, output
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, k: int) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    units, old, adj_hidden, adj_carry = plan.units, frame[plan.carry :], adj[plan.hidden :], adj[plan.carry :]
    for j in features(units):
        r, z, g, recurrent = gates[j], gates[units + j], gates[2 * units + j], gates[3 * units + j]
        adj_output = adj_hidden[j] + adj_carry[j]
        adj_candidate = adj_output * (1.0 - z) * (1.0 - g * g)
        gates[j] = adj_candidate * recurrent * r * (1.0 - r)
        gates[units + j] = adj_output * (old[j] - g) * z * (1.0 - z)
        gates[2 * units + j], gates[3 * units + j] = adj_candidate, adj_candidate * r
        adj_carry[j] = adj_output * z
    sync()
    for index in unrolled(3):
        dense_adjoint(tile, layer_at(tile, index), frame, adj, k)
        sync()
