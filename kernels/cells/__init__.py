"""The hidden part of a policy network, one file per kind.

A frame lays the network out as

    carry | inputs, t, 1 | hidden | memory | other activations | adjoints of the layers' outputs

so that the cell reads `carry | inputs` and the output layer reads `inputs | hidden`, each in one
product. A cell's module provides:

    shape(width, inputs, ...)               its rows and layers, as a `Shape`
    forward(tile, frame, following, acting) fill `hidden`, and the next frame's carry and memory
    adjoint(tile, frame, adj, acting)       from adj's hidden, carry and memory to its inputs, carry
                                            and memory, leaving each layer's output adjoint in the frame
    reference(weights, ...)                 the same step in NumPy, for one path

`acting` is false while the history is read. Both kernels end on a barrier.
"""

from typing import NamedTuple


class Layer(NamedTuple):
    """A weight matrix: `gates` blocks of rows, applied to `cols` rows of the frame.

    `source` counts from the start of the carry, and `target` from the start of the adjoints.
    """

    name: str
    rows: int
    cols: int
    source: int
    target: int
    gates: int = 1
    warms_up: bool = True


class Shape(NamedTuple):
    carry: int
    hidden: int
    extra: int  # rows of memory and other activations
    layers: list[Layer]
