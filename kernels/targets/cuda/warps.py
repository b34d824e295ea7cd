"""A GPU's matrix products, in which the 32 threads of a warp work as one.

The bodies here run in the simulator, where a warp is one thread; `compiler.warps` holds their twins.

Weights are *packed* as the tensor cores take them: in bands of 16 rows, each a run of strips of 8
columns, and in a strip four adjacent numbers for each thread.
"""

from typing import Any, NamedTuple

import numpy as np

from sddenet.kernels.language.primitives import Rows, inline, thread, thread_count, thread_index

WARP, BAND, STRIP = 32, 16, 8
PATCH_COLS = 32
OVERRUN = 16 * BAND * STRIP  # numbers that a warp may fetch, and not use, beyond the last band


class Tiling(NamedTuple):
    """How a block is laid over its tile."""

    element: str
    width: int
    threads: int
    tensor_cores: bool
    ahead: int  # strips of weights that a warp has on their way
    cluster: int = 1  # blocks that each run the whole tile, but only their share of its products
    held: bool = False  # whether weights may lie in shared memory

    @property
    def most_bands(self) -> int:
        """That a warp takes at once. Without tensor cores, the factors that threads exchange need registers too."""
        return 4 if self.tensor_cores else 2


def packed_shape(rows: int, depth: int, bands: int) -> tuple[int, int]:
    return -(-rows // (BAND * bands)) * BAND * bands, -(-depth // STRIP) * STRIP


@inline
def rows_of_block(rows: int, bands: int, cluster: int) -> int:
    """Each block's share of a product's rows. It is all of them if they are too few to share out."""
    return (rows + bands * BAND * cluster - 1) // (bands * BAND * cluster) * bands * BAND


def packed_place(row: Any, k: Any, depth: int) -> Any:
    """Where entry (row, k) of a matrix lies once packed."""
    strip = row // BAND * packed_shape(1, depth, 1)[1] // STRIP + k // STRIP
    return strip * BAND * STRIP + (row % 8 * 4 + k % 4) * 4 + k % STRIP // 4 * 2 + row % BAND // 8


def warp_index() -> int:
    return thread_index()


def warp_count() -> int:
    return thread_count()


def warp_multiply(out: Rows, packed: Rows, b: Rows, rows: int, depth: int, bands: int, keep: bool) -> None:
    """out (+)= packed @ b for every path of the tile, and up to `rows` rows from `bands` bands."""
    for row, path in np.ndindex(min(rows, bands * BAND), thread.width):
        total = sum(packed[packed_place(row, k, depth)] * b[k * thread.width + path] for k in range(depth))
        out[row * thread.width + path] = total + (out[row * thread.width + path] if keep else 0)


def outer_products(
    out: Rows, out_row: int, left: Rows, rows: int, right: Rows, cols: int, jump: int, start: int, stop: int
) -> None:
    """out[i * out_row + j] = Σ left[i] * right[j] over paths `start` to `stop` of tiles that lie `jump` apart."""
    places = [path // thread.width * jump + path % thread.width for path in range(start, stop)]
    for i, j in np.ndindex(rows, cols):
        out[i * out_row + j] = sum(left[at + i * thread.width] * right[at + j * thread.width] for at in places)
