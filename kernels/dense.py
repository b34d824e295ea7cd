"""A network's linear layers. Biases are the weights on a row of ones."""

from typing import Any

from .layout import Tile
from .primitives import Rows, inline
from .target import product


@inline
def dense_forward(tile: Tile, layer: Any, frame: Rows, out: Rows) -> None:
    weights = tile.weights[layer.forward :]
    product(out, weights, layer.row_stride, layer.col_stride, frame[layer.source :], layer.rows, layer.cols, False)


@inline
def dense_adjoint(tile: Tile, layer: Any, frame: Rows, adj: Rows) -> None:
    """Add the input's adjoint to `adj`, from the output's at `frame[layer.target:]`.

    That stays on the tape, from which the target forms the weights' gradient.
    """
    weights = tile.weights[layer.weights :]
    product(adj[layer.source :], weights, 1, layer.cols, frame[layer.target :], layer.cols, layer.rows, True)
