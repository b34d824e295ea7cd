"""Under CVaR only the paths in the tail have a gradient. So a CPU's share of the batch first runs forward alone.

The tail's paths are then gathered into tiles of their own, which run forward again and back.
"""

from typing import Any

from sddenet.kernels.language.primitives import (
    Rows,
    Word,
    anywhere,
    as_numbers,
    inline,
    like,
    path_in_tile,
    tile_width,
    where,
)
from sddenet.kernels.layout import PENALTY, RESULT_ROWS, RISK_SLOPE, WEIGHT

from .risk import CVAR

FORWARD_SHARE = 0.45  # of a tile's whole work


@inline
def pays_to_gather(risk: int, numbers: Rows, tiles: int) -> bool:
    """The tail is 1 / slope of the paths, and leaves up to one tile unfilled. A penalty may fall on any path."""
    if risk != CVAR or anywhere(numbers[PENALTY] != 0.0):
        return False
    return anywhere(tiles / numbers[RISK_SLOPE] + 1.0 < (1 - FORWARD_SHARE) * tiles)


@inline
def gathered(results: Rows, first: int, end: int) -> tuple[Word, Any, int, int]:
    """The next tile of paths with a weight, from `first` up to `end`.

    Returns each one's number and share, as `own_paths` does; then how many they are, and where to look next.
    """
    width, lane = tile_width(results), path_in_tile(results)
    path, count = lane, 0
    while first < end and count < width:
        if anywhere(as_numbers(results[first // width * RESULT_ROWS + WEIGHT :])[first % width] != 0.0):
            path, count = where(lane >= count, like(lane, first), path), count + 1
        first += 1
    return path, where(lane < count, like(results[0], 1.0), 0.0), count, first
