"""Trainable matrices in a graph. A network that is written with them also runs on real arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .array import Traced, lift
from .graph import Node


class Use(NamedTuple):
    """The `detail` of a "dense" node: a matrix among the flat weights, and how many vectors it is applied to."""

    weights: int
    rows: int
    cols: int
    repeats: int
    transposed: bool = False  # whether it takes vectors of its `rows` to vectors of its `cols`
    blocks: int = 1  # such matrices, which lie end to end, as do their vectors

    def parts(self) -> list[Use]:
        size = self.rows * self.cols
        return [self._replace(weights=self.weights + block * size, blocks=1) for block in range(self.blocks)]


class Weights:
    """It offers `W @ vector`, `vectors @ W.T` and `vectors @ W` along the last axis, and some rows as `W[a:b]`."""

    __array_ufunc__ = None

    def __init__(self, start: int, rows: int, cols: int, transposed: bool = False) -> None:
        self._start, self._rows, self._cols, self._transposed = start, rows, cols, transposed

    @property
    def shape(self) -> tuple[int, int]:
        return (self._cols, self._rows) if self._transposed else (self._rows, self._cols)

    @property
    def T(self) -> Weights:
        return Weights(self._start, self._rows, self._cols, not self._transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Weights:
        first, last, stride = rows.indices(self._rows)
        if self._transposed or stride != 1:
            raise TypeError("only a run of a trainable matrix's rows can be taken.")
        return Weights(self._start + first * self._cols, last - first, self._cols)

    def _applied(self, vectors: Any, transposed: bool, fits: bool = True, blocks: int = 1) -> Traced:
        array, rows = lift(vectors), self._rows // blocks
        taken, given = (rows, self._cols) if transposed else (self._cols, rows)
        if not fits or array.shape[-1:] != (taken,):
            raise ValueError(f"cannot multiply shape {array.shape} and a trainable matrix of shape {self.shape}.")
        node = base = array.node
        while base.op == "view":
            base = base.args[0]
        if base.op in ("constant", "parameter"):  # the gradient reads a layer's input among the function's own values
            node = Node("positive", node.size, (node,))
        use = Use(self._start, rows, self._cols, array.size // taken // blocks, transposed, blocks)
        return Traced(Node("dense", blocks * use.repeats * given, (node,), use), (*array.shape[:-1], given))

    def __matmul__(self, vector: Any) -> Traced:
        return self._applied(vector, self._transposed, lift(vector).ndim == 1)

    def __rmatmul__(self, vectors: Any) -> Traced:
        return self._applied(vectors, not self._transposed)

    def by_blocks(self, vectors: Any) -> Traced:
        return self._applied(vectors, False, not self._transposed and self._rows % len(vectors) == 0, len(vectors))


def by_blocks(vectors: Any, matrix: Any) -> Any:
    """`vectors[i] @ block.T` for each of as many equal runs of a real or a trainable matrix's rows."""
    if isinstance(matrix, Weights):
        return matrix.by_blocks(vectors)
    return np.stack([own @ block.T for own, block in zip(vectors, np.split(matrix, len(vectors)), strict=True)])
