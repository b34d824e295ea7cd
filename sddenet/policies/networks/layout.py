"""Where a network's values lie among the rows of a frame, and its matrices among the flat weights.

`kernels.networks` has a picture of the rows. Here they count from the start of the carry.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Matrix(NamedTuple):
    """`gates` blocks of rows, applied to `cols` rows of the frame. `target` counts from the start of the adjoints."""

    name: str
    rows: int
    cols: int
    source: int
    target: int
    gates: int = 1
    warms_up: bool = True


class Cell(NamedTuple):
    """The hidden part of a network."""

    carry: int
    hidden: int
    extra: int  # rows of memory and other activations
    matrices: list[Matrix]
    window: int = 0  # rows of the carry that hold past observations, oldest first
    ones: tuple[int, ...] = ()  # extra rows that hold a one, for the biases of later layers
    trends: int = 0  # rows after its output that hold its inputs times powers of the clock


@dataclass(frozen=True)
class Layout:
    """A cell between its inputs and the output layer."""

    cell: Cell
    observed: int
    output: Matrix

    @property
    def matrices(self) -> list[Matrix]:
        return [*self.cell.matrices, self.output]

    @property
    def clock(self) -> int:
        """The row of the time."""
        return self.cell.carry + self.observed

    @property
    def one(self) -> int:
        """The row of the one that follows the inputs."""
        return self.clock + 1

    @property
    def trend_starts(self) -> range:
        """The first row of each power's copy of the inputs."""
        first = self.one + 1 + self.cell.hidden
        return range(first, first + self.cell.trends, self.observed + 2)

    @property
    def size(self) -> int:
        return sum(matrix.rows * matrix.cols for matrix in self.matrices)

    def split(self, flat: Any) -> dict[str, Any]:
        """Views of a flat NumPy or CuPy vector, such as the weights or their gradient, by matrix."""
        views, start = {}, 0
        for matrix in self.matrices:
            views[matrix.name] = flat[start : start + matrix.rows * matrix.cols].reshape(matrix.rows, matrix.cols)
            start += matrix.rows * matrix.cols
        return views

    def output_column(self, flat: Any, row: int) -> Any:
        """A view of the output layer's weights on one row, such as `one` for its biases."""
        return self.split(flat)["output"][:, row - self.output.source]
