"""Matrix products on the CPU, whole or without the rows that are zero on all of a tile's paths."""

from typing import Any

from sddenet.kernels.language.primitives import (
    Rows,
    anywhere,
    as_ints,
    block_rows,
    inline,
    multiply,
    multiply_listed,
    routine,
)
from sddenet.kernels.layout import Tile

DEPTH_BLOCK = 224  # rows of a product's right side at a time: 28 KB at most, within any L1 cache


@inline
def next_block(left: int, most: int) -> int:
    """Of the rows that are left. The last two blocks share theirs, as a thin one would wait for its own sums."""
    return min(left, most) if left <= most or left >= 2 * most else (left + 1) // 2


@routine
def product(out: Rows, a: Rows, a_row: int, a_col: int, b: Rows, rows: int, depth: int, keep: bool) -> None:
    blocks, k = (depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK, 0
    while blocks > 0:
        part, i = depth - k if blocks == 1 else (depth - k) // blocks, 0
        while i < rows:
            count = next_block(rows - i, block_rows(out))
            multiply(out[i:], 1, a[i * a_row + k * a_col :], a_row, a_col, b[k:], count, part, 1, 0, keep or k > 0)
            i += count
        blocks, k = blocks - 1, k + part


@inline
def dense(out: Rows, tile: Tile, layer: Any, transposed: bool, b: Rows, keep: bool) -> None:
    if transposed:
        product(out, tile.weights[layer.weights :], 1, layer.cols, b, layer.cols, layer.rows, keep)
    else:
        product(out, tile.weights[layer.weights :], layer.cols, 1, b, layer.rows, layer.cols, keep)


@inline
def dense_back(adj_source: Rows, tile: Tile, layer: Any, adj_out: Rows, first: int, last: int) -> None:
    weights = tile.weights[layer.weights + first :]
    product(adj_source[first:], weights, 1, layer.cols, adj_out, last - first, layer.rows, True)


@inline
def list_rows(listed: Rows, rows: Rows, first: int, last: int, sift: bool) -> int:
    """List the numbers from `first` to `last`, or with `sift` those whose row is not all zeros. Returns their count."""
    count = 0
    for i in range(first, last):
        listed[count] = i
        count += 1 if not sift else int(anywhere(rows[i] != 0.0))
    return count


@routine
def _listed_product(
    out: Rows, a: Rows, a_row: int, a_col: int, b: Rows, rows: Rows, count: int, inner: Rows, depth: int, keep: bool
) -> None:
    """As `product`, for the listed `rows` of `out` and the `inner` rows of b."""
    k = 0
    while k < depth or k == 0:  # a sum of nothing is written too
        part, i = next_block(depth - k, DEPTH_BLOCK), 0
        while i < count:
            some = next_block(count - i, block_rows(out))
            multiply_listed(rows[i:], inner[k:], out, 1, a, a_row, a_col, b, some, part, 1, 0, keep or k > 0)
            i += some
        k += max(part, 1)


@inline
def sparse_dense(out: Rows, tile: Tile, layer: Any, b: Rows) -> None:
    inner = as_ints(tile.scratch[tile.plan.ring :])
    depth, rows = list_rows(inner, b, 0, layer.cols, True), inner[layer.cols :]
    count = list_rows(rows, out, 0, layer.rows, False)
    _listed_product(out, tile.weights[layer.weights :], layer.cols, 1, b, rows, count, inner, depth, False)


@inline
def sparse_dense_back(
    adj_source: Rows, tile: Tile, layer: Any, adj_out: Rows, first: int, last: int, source: Rows
) -> None:
    inner = as_ints(tile.scratch[tile.plan.ring :])
    depth, rows = list_rows(inner, adj_out, 0, layer.rows, True), inner[layer.rows :]
    count = list_rows(rows, source, first, last, layer.rectified_source != 0)
    _listed_product(adj_source, tile.weights[layer.weights :], 1, layer.cols, adj_out, rows, count, inner, depth, True)
