"""What the generated kernels of a network that is written in NumPy are made of.

Its cell keeps all its values in the frame, and its *opening*, which runs once for each path, keeps them in the paths
buffer. Both leave the adjoints of their layers' outputs there too, from which the target forms the weights' gradient.
"""

from collections.abc import Callable

from sddenet.kernels.language.primitives import Rows, features, inline, struct_at, sync
from sddenet.kernels.layout import GRAPH, Tile, layer_at
from sddenet.kernels.targets import dense

Function = Callable[..., None]


@inline
def apply_layers(out: Rows, source: Rows, tile: Tile, first: int, count: int, transposed: bool, keep: bool) -> None:
    """Layers of one shape, each on its own run of vectors. The adjoint is the same, transposed and added."""
    for block in range(count):
        layer = layer_at(tile, first + block)
        taken, given = (layer.rows, layer.cols) if transposed else (layer.cols, layer.rows)
        for r in range(block * layer.repeats, (block + 1) * layer.repeats):
            dense(out[r * given :], tile, layer, transposed, source[r * taken :], keep)


@inline
def _run(function: Function, tile: Tile, index: int, frame: Rows, k: int, backward: bool, stage: int) -> None:
    plan, scratch, graph = tile.plan, tile.scratch, struct_at(tile.ints[index:], GRAPH)
    table = tile.reals[graph.table + k * graph.table_stride :]
    function(
        tile, frame, scratch[plan.adj :], scratch[plan.out :], scratch[plan.work :], table, tile.reals[graph.fixed :],
        tile.ints[graph.indices :], tile.paths, tile.paths[plan.adj_paths :], plan.origin + k, backward, backward,
        stage,
    )  # fmt: skip


@inline
def _copy(target: Rows, source: Rows, count: int) -> None:
    for i in features(count):
        target[i] = source[i]
    sync()


@inline
def run_cell(function: Function, tile: Tile, frame: Rows, k: int, backward: bool, stage: int) -> None:
    """Its results are the network's raw outputs."""
    plan, out = tile.plan, tile.scratch[tile.plan.out :]
    is_last = stage == struct_at(tile.ints[plan.cell :], GRAPH).last
    if backward and is_last:
        _copy(out, tile.scratch[plan.adj + plan.raw :], plan.levels)
    _run(function, tile, plan.cell, frame, k, backward, stage)
    if is_last and not backward:
        _copy(frame[plan.raw :], out, plan.levels)


@inline
def run_opening(function: Function, tile: Tile, frame: Rows, backward: bool) -> None:
    """Its results follow the parameters in the paths buffer, where the cell reads them."""
    plan, out = tile.plan, tile.scratch[tile.plan.out :]
    if backward:
        _copy(out, tile.paths[plan.adj_paths + plan.parameters :], plan.x_path - plan.parameters)
    _run(function, tile, plan.opening, frame, 0, backward, 0)
    if not backward:
        _copy(tile.paths[plan.parameters :], out, plan.x_path - plan.parameters)
