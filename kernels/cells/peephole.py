"""Peephole LSTM as Han & Hu describe it: the gates read the memory c in place of the output h,
and the candidate reads the inputs alone. The memory is therefore the carry."""

from typing import Any

import numpy as np

from ..dense import dense_adjoint, dense_forward
from ..layout import Tile, layer_at
from ..primitives import Rows, features, inline, sync, unrolled
from . import Layer, Shape
from .lstm import unit_adjoint, unit_forward, unit_reference


def shape(width: int, inputs: int) -> Shape:
    gates = Layer("gates", 3 * width, width + inputs, 0, 0, gates=3)
    return Shape(width, width, 0, [gates, Layer("candidate", width, inputs, width, 3 * width)])


@inline
def forward(tile: Tile, frame: Rows, following: Rows, acting: bool) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    width, hidden, old, new = plan.width, frame[plan.hidden :], frame[plan.carry :], following[plan.carry :]
    for index in unrolled(2):
        dense_forward(tile, layer_at(tile, index), frame, gates[3 * width * index :])
    sync()
    for j in features(width):
        hidden[j], new[j] = unit_forward(gates[j:], width, old[j])
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, acting: bool) -> None:
    plan, gates = tile.plan, frame[tile.plan.adjoints :]
    width, old, adj_hidden, adj_carry = plan.width, frame[plan.carry :], adj[plan.hidden :], adj[plan.carry :]
    for j in features(width):
        adj_carry[j] = unit_adjoint(gates[j:], width, old[j], adj_hidden[j], adj_carry[j])
    sync()
    for index in unrolled(2):
        dense_adjoint(tile, layer_at(tile, index), frame, adj)
        sync()


def reference(weights: dict[str, Any], carry: Any, memory: Any, inputs: Any) -> tuple[Any, Any, Any]:
    gates = np.append(weights["gates"] @ np.append(carry, inputs), weights["candidate"] @ inputs)
    return *unit_reference(gates, carry), memory
