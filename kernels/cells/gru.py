"""Gated recurrent unit, with the reset gate applied after the recurrent product:

r, z = sigmoid(W [h, x]);  g = tanh(U x + r * (V h));  h' = g + z * (h - g)
"""

from typing import Any

import numpy as np

from ..dense import dense_adjoint, dense_forward
from ..elementary import sigmoid, tanh
from ..layout import Tile, layer_at
from ..primitives import Rows, features, inline, sync, unrolled
from . import Layer, Shape


def shape(width: int, inputs: int) -> Shape:
    gates = Layer("gates", 2 * width, width + inputs, 0, 0, gates=2)
    candidate, recurrent = (
        Layer("candidate", width, inputs, width, 2 * width),
        Layer("recurrent", width, width, 0, 3 * width),
    )
    return Shape(width, width, 0, [gates, candidate, recurrent])


@inline
def forward(tile: Tile, frame: Rows, following: Rows, acting: bool) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    width, hidden, old, new = plan.width, frame[plan.hidden :], frame[plan.carry :], following[plan.carry :]
    for index in unrolled(3):
        layer = layer_at(tile, index)
        dense_forward(tile, layer, frame, frame[layer.target :])
    sync()
    for j in features(width):
        r, z = sigmoid(gates[j]), sigmoid(gates[width + j])
        g = tanh(gates[2 * width + j] + r * gates[3 * width + j])
        gates[j], gates[width + j], gates[2 * width + j] = r, z, g
        output = g + z * (old[j] - g)
        hidden[j], new[j] = output, output
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, acting: bool) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    width, old, adj_hidden, adj_carry = plan.width, frame[plan.carry :], adj[plan.hidden :], adj[plan.carry :]
    for j in features(width):
        r, z, g, recurrent = gates[j], gates[width + j], gates[2 * width + j], gates[3 * width + j]
        adj_output = adj_hidden[j] + adj_carry[j]
        adj_candidate = adj_output * (1.0 - z) * (1.0 - g * g)
        gates[j] = adj_candidate * recurrent * r * (1.0 - r)
        gates[width + j] = adj_output * (old[j] - g) * z * (1.0 - z)
        gates[2 * width + j], gates[3 * width + j] = adj_candidate, adj_candidate * r
        adj_carry[j] = adj_output * z
    sync()
    for index in unrolled(3):
        dense_adjoint(tile, layer_at(tile, index), frame, adj)
        sync()


def reference(weights: dict[str, Any], carry: Any, memory: Any, inputs: Any) -> tuple[Any, Any, Any]:
    r, z = (0.5 + 0.5 * np.tanh(0.5 * weights["gates"] @ np.append(carry, inputs))).reshape(2, -1)
    g = np.tanh(weights["candidate"] @ inputs + r * (weights["recurrent"] @ carry))
    hidden = g + z * (carry - g)
    return hidden, hidden, memory
