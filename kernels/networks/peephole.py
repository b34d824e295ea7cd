"""Peephole LSTM as Han & Hu describe it: the gates read the memory c in place of the output h,
and the candidate reads the inputs alone. The memory is therefore the carry."""

from sddenet.kernels.language.primitives import Rows, features, inline, sync, unrolled
from sddenet.kernels.layout import Tile, layer_at

from .dense import dense_adjoint, dense_forward
from .lstm import unit_adjoint, unit_forward


@inline
def forward(tile: Tile, frame: Rows, following: Rows, k: int) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    units, hidden, old, new = plan.units, frame[plan.hidden :], frame[plan.carry :], following[plan.carry :]
    for index in unrolled(2):
        dense_forward(tile, layer_at(tile, index), frame, gates[3 * units * index :])
    sync()
    for j in features(units):
        hidden[j], new[j] = unit_forward(gates[j:], units, old[j])
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, k: int) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    units, old, adj_hidden, adj_carry = plan.units, frame[plan.carry :], adj[plan.hidden :], adj[plan.carry :]
    for j in features(units):
        adj_carry[j] = unit_adjoint(gates[j:], units, old[j], frame[plan.hidden + j], adj_hidden[j], adj_carry[j])
    sync()
    for index in unrolled(2):
        dense_adjoint(tile, layer_at(tile, index), frame, adj, k)
        sync()
