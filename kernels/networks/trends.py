"""A network's inputs times powers of its clock, through which the output layer's gains vary in time.

They lie between the cell's output and its memory, as one copy of the inputs for each power.
"""

from sddenet.kernels.language.primitives import Rows, features, inline, like, sync
from sddenet.kernels.layout import Tile

PACE = 0.68  # of the clock. Its higher powers fade below this, and above it they upset the first and last steps


@inline
def _places(tile: Tile) -> tuple[int, int, int]:
    """The first row, the rows of one power, and the number of powers."""
    plan = tile.plan
    first, size = plan.hidden + plan.units, plan.observed + 2
    return first, size, (plan.memory - first) // size


@inline
def trends_forward(tile: Tile, frame: Rows) -> None:
    first, size, powers = _places(tile)
    if powers:
        inputs = frame[tile.plan.inputs :]
        time = PACE * inputs[size - 2]
        for i in features(size):
            value = inputs[i]
            for power in range(powers):
                value *= time
                frame[first + power * size + i] = value
        sync()


@inline
def trends_adjoint(tile: Tile, frame: Rows, adj: Rows) -> None:
    first, size, powers = _places(tile)
    if powers:
        time = PACE * frame[tile.plan.inputs + size - 2]
        for i in features(size - 2):
            total = like(time, 0.0)
            for done in range(powers):
                total = (total + adj[first + (powers - 1 - done) * size + i]) * time
            adj[tile.plan.inputs + i] += total
        sync()
