"""A network's linear layers. Biases are the weights on a row of ones."""

from typing import Any

from sddenet.kernels.language.primitives import Rows, inline
from sddenet.kernels.layout import Tile
from sddenet.kernels.targets import dense, dense_back


@inline
def dense_forward(tile: Tile, layer: Any, frame: Rows, out: Rows) -> None:
    dense(out, tile, layer, False, frame[layer.source :], False)


@inline
def settled_rows(tile: Tile, k: int) -> int:
    """The rows at the start of a window that hold, at step k, what was seen too early to have an adjoint."""
    return max(tile.plan.window - max(k - tile.plan.earliest, 0) * tile.plan.windowed, 0)


@inline
def wanted_rows(tile: Tile, layer: Any, k: int) -> tuple[int, int]:
    """Where among a layer's inputs an adjoint is of use: not for the history, the clock or the one after it."""
    plan = tile.plan
    if layer.source + layer.cols > plan.hidden:
        return 0, layer.cols
    first, last = plan.carry + settled_rows(tile, k), plan.inputs + (plan.observed if k >= plan.earliest else 0)
    return max(first - layer.source, 0), min(last - layer.source, layer.cols)


@inline
def dense_adjoint(tile: Tile, layer: Any, frame: Rows, adj: Rows, k: int) -> None:
    """Add the input's adjoint at step k to `adj`, from the output's at `frame[layer.target:]`.

    That stays on the tape, from which the target forms the weights' gradient.
    """
    first, last = wanted_rows(tile, layer, k)
    dense_back(adj[layer.source :], tile, layer, frame[layer.target :], first, last)
