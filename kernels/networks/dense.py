"""A network's linear layers. Biases are the weights on a row of ones."""

from typing import Any

from sddenet.kernels.language.primitives import Rows, inline
from sddenet.kernels.layout import Tile
from sddenet.kernels.targets import dense


@inline
def dense_forward(tile: Tile, layer: Any, frame: Rows, out: Rows) -> None:
    dense(out, tile, layer, False, frame[layer.source :], False)


@inline
def dense_adjoint(tile: Tile, layer: Any, frame: Rows, adj: Rows) -> None:
    """Add the input's adjoint to `adj`, from the output's at `frame[layer.target:]`.

    That stays on the tape, from which the target forms the weights' gradient.
    """
    dense(adj[layer.source :], tile, layer, True, frame[layer.target :], True)
