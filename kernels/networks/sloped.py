"""An MLP with one output U, followed in the raw outputs by U's gradient in the inputs.

The gradient is a backward pass run as part of the forward one, so its adjoint, which holds the
mixed derivative, is a forward pass of tangents. Both use a mirror image of the network's rows,
`plan.mirror` further on. Each layer's mirror adds a second term to that layer's weight gradient.
"""

from sddenet.kernels.language.primitives import Rows, features, inline, sync, unrolled
from sddenet.kernels.layout import Tile, layer_at
from sddenet.kernels.targets import dense

from . import mlp
from .activations import bend, chain
from .mlp import output_row


@inline
def forward(tile: Tile, frame: Rows, following: Rows, k: int) -> None:
    plan, mirror = tile.plan, frame[tile.plan.mirror :]
    for j in features(plan.adjoints - plan.inputs):
        mirror[plan.inputs + j] = 0.0
    for j in features(1):
        mirror[plan.raw + j] = 1.0
    mlp.forward(tile, frame, following, k)
    sync()
    for done in unrolled(plan.layer_count):
        index = plan.layer_count - 1 - done
        layer = layer_at(tile, index)
        if index + 1 < plan.layer_count:
            row = output_row(tile, index)
            chain(plan.activation, mirror[layer.target :], frame[row:], frame[layer.target :], mirror[row:], layer.rows)
            sync()
        dense(mirror[layer.source :], tile, layer, True, mirror[layer.target :], True)
        sync()
    for j in features(plan.observed):
        frame[plan.raw + 1 + j] = mirror[plan.inputs + j]
    sync()


@inline
def adjoint(tile: Tile, frame: Rows, adj: Rows, k: int) -> None:
    plan, mirror = tile.plan, frame[tile.plan.mirror :]
    tangent = mirror[plan.inputs + plan.mirror :]  # spare rows, after the mirror image
    for j in features(plan.observed):
        mirror[plan.inputs + j] = frame[plan.raw + 1 + j]
    for j in features(2):  # the clock and the one
        mirror[plan.inputs + plan.observed + j] = 0.0
    sync()
    for index in unrolled(plan.layer_count - 1):
        layer, row = layer_at(tile, index), output_row(tile, index)
        dense(tangent, tile, layer, False, mirror[layer.source :], False)
        sync()
        for j in features(layer.rows):
            adj[row + j] += tangent[j] * mirror[row + j] * bend(plan.activation, frame[row + j])
        sync()
        chain(plan.activation, mirror[row:], frame[row:], frame[layer.target :], tangent, layer.rows)
        for j in features(1 if index + 2 < plan.layer_count else 0):
            mirror[row + layer.rows + j] = 0.0
        sync()
    mlp.adjoint(tile, frame, adj, k)
