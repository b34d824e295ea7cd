"""Long short-term memory, equation (6) of Han & Hu. Gates: forget, input, output, candidate."""

from sddenet.kernels.language.elementary import sigmoid, tanh
from sddenet.kernels.language.primitives import Real, Rows, features, inline, quotient, sync, where
from sddenet.kernels.layout import Tile, layer_at

from .dense import dense_adjoint, dense_forward


@inline
def unit_forward(gates: Rows, units: int, old: Real) -> tuple[Real, Real]:
    """One unit's output and new memory. Its four gates, `units` rows apart, are left activated."""
    f, i, o, g = sigmoid(gates[0]), sigmoid(gates[units]), sigmoid(gates[2 * units]), tanh(gates[3 * units])
    gates[0], gates[units], gates[2 * units], gates[3 * units] = f, i, o, g
    new = f * old + i * g
    return o * tanh(new), new


@inline
def unit_adjoint(gates: Rows, units: int, old: Real, output: Real, adj_output: Real, adj_new: Real) -> Real:
    """The old memory's adjoint. The gates are overwritten with those of their pre-activations."""
    f, i, o, g = gates[0], gates[units], gates[2 * units], gates[3 * units]
    squashed = where(o == 0.0, 0.0, quotient(output, o))  # which costs less than the tanh again
    adj_new += adj_output * (o - output * squashed)
    gates[0] = adj_new * old * f * (1.0 - f)
    gates[units] = adj_new * g * i * (1.0 - i)
    gates[2 * units] = adj_output * output * (1.0 - o)
    gates[3 * units] = adj_new * i * (1.0 - g * g)
    return adj_new * f


@inline
def forward(tile: Tile, frame: Rows, following: Rows, k: int) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    units, hidden, carry, old, new = (
        plan.units,
        frame[plan.hidden :],
        following[plan.carry :],
        frame[plan.memory :],
        following[plan.memory :],
    )
    dense_forward(tile, layer_at(tile, 0), frame, gates)
    sync()
    for j in features(units):
        output, new[j] = unit_forward(gates[j:], units, old[j])
        hidden[j], carry[j] = output, output
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, k: int) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    units, old, adj_hidden, adj_carry, adj_memory = (
        plan.units,
        frame[plan.memory :],
        adj[plan.hidden :],
        adj[plan.carry :],
        adj[plan.memory :],
    )
    for j in features(units):
        output, adj_output = frame[plan.hidden + j], adj_hidden[j] + adj_carry[j]
        adj_memory[j] = unit_adjoint(gates[j:], units, old[j], output, adj_output, adj_memory[j])
        adj_carry[j] = 0.0
    sync()
    dense_adjoint(tile, layer_at(tile, 0), frame, adj, k)
    sync()
