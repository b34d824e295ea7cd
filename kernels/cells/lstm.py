"""Long short-term memory, equation (6) of Han & Hu. Gates: forget, input, output, candidate."""

from typing import Any

import numpy as np

from ..dense import dense_adjoint, dense_forward
from ..elementary import sigmoid, tanh
from ..layout import Tile, layer_at
from ..primitives import Real, Rows, features, inline, sync
from . import Layer, Shape


def shape(width: int, inputs: int) -> Shape:
    return Shape(width, width, width, [Layer("gates", 4 * width, width + inputs, 0, 0, gates=4)])


@inline
def unit_forward(gates: Rows, width: int, old: Real) -> tuple[Real, Real]:
    """One unit's output and new memory. Its four gates, `width` rows apart, are left activated."""
    f, i, o, g = sigmoid(gates[0]), sigmoid(gates[width]), sigmoid(gates[2 * width]), tanh(gates[3 * width])
    gates[0], gates[width], gates[2 * width], gates[3 * width] = f, i, o, g
    new = f * old + i * g
    return o * tanh(new), new


@inline
def unit_adjoint(gates: Rows, width: int, old: Real, adj_output: Real, adj_new: Real) -> Real:
    """The old memory's adjoint. The gates are overwritten with those of their pre-activations."""
    f, i, o, g = gates[0], gates[width], gates[2 * width], gates[3 * width]
    squashed = tanh(f * old + i * g)
    adj_new += adj_output * o * (1.0 - squashed * squashed)
    gates[0] = adj_new * old * f * (1.0 - f)
    gates[width] = adj_new * g * i * (1.0 - i)
    gates[2 * width] = adj_output * squashed * o * (1.0 - o)
    gates[3 * width] = adj_new * i * (1.0 - g * g)
    return adj_new * f


def unit_reference(gates: Any, old: Any) -> tuple[Any, Any]:
    f, i, o = 0.5 + 0.5 * np.tanh(0.5 * gates.reshape(4, -1)[:3])
    new = f * old + i * np.tanh(gates.reshape(4, -1)[3])
    return o * np.tanh(new), new


@inline
def forward(tile: Tile, frame: Rows, following: Rows, acting: bool) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    width, hidden, carry, old, new = (
        plan.width,
        frame[plan.hidden :],
        following[plan.carry :],
        frame[plan.memory :],
        following[plan.memory :],
    )
    dense_forward(tile, layer_at(tile, 0), frame, gates)
    sync()
    for j in features(width):
        output, new[j] = unit_forward(gates[j:], width, old[j])
        hidden[j], carry[j] = output, output
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, acting: bool) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    width, old, adj_hidden, adj_carry, adj_memory = (
        plan.width,
        frame[plan.memory :],
        adj[plan.hidden :],
        adj[plan.carry :],
        adj[plan.memory :],
    )
    for j in features(width):
        adj_memory[j] = unit_adjoint(gates[j:], width, old[j], adj_hidden[j] + adj_carry[j], adj_memory[j])
        adj_carry[j] = 0.0
    sync()
    dense_adjoint(tile, layer_at(tile, 0), frame, adj)
    sync()


def reference(weights: dict[str, Any], carry: Any, memory: Any, inputs: Any) -> tuple[Any, Any, Any]:
    hidden, memory = unit_reference(weights["gates"] @ np.append(carry, inputs), memory)
    return hidden, hidden, memory
