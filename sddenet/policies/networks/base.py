"""The interface of a network. Nothing outside this package asks which kind one is."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sddenet.model.traced import Model
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.graph import Node

from .layout import Cell, Layout, Matrix

INPUTS = ("observed", "state", "noise")
FEWEST_UNITS = 16  # by default
OUTPUTS = ("smooth", "relu")


@dataclass(frozen=True)
class Network:
    """What all networks share. A size left as None is chosen from the problem.

    inputs  "observed": the problem's `observe`, or by default x and its delay terms.
            "state": x alone. "noise": the history, then the sum of the noise; an open loop.
    output  "smooth": softplus or sigmoid at the bounds. "relu": the paper's map for one bound.
    bounds  A (low, high) for the outputs that is tighter than the problem's.
    plain   As in the paper: raw inputs and outputs, no linear path from one to the other, Glorot
            weights throughout, and a recurrent state that starts from the oldest x.
    """

    hidden: Any = None
    _: dataclasses.KW_ONLY
    inputs: str = "observed"
    output: str = "smooth"
    bounds: tuple[float, float] | None = None
    plain: bool = False
    kind: ClassVar[str]  # its name in commands and files
    kernels: ClassVar[str]  # the module with its `forward` and `adjoint`, as `kernels.networks` describes them
    family: ClassVar[str]  # "recurrent", "feedforward" or "composed"
    reads_curves: ClassVar[bool] = False  # whether it takes known arrays whole, and not as part of its observation
    with_slopes: ClassVar[bool] = False  # whether its outputs are one value and then that value's gradient
    convex: ClassVar[bool] = False  # whether its value is convex in its observation, for all weights
    gives_controls: ClassVar[bool] = True  # or only a value

    def __post_init__(self) -> None:
        checks.choice("inputs", self.inputs, INPUTS)
        checks.choice("output", self.output, OUTPUTS)
        if not isinstance(self.plain, bool):
            raise TypeError(f"plain must be True or False, not {self.plain!r}.")
        if self.bounds is not None:
            bounds = checks.real_array("bounds", self.bounds)
            if bounds.shape != (2,) or bounds[0] >= bounds[1]:
                raise ValueError(f"bounds must be (low, high) with low < high, not {self.bounds!r}.")
            object.__setattr__(self, "bounds", tuple(bounds.tolist()))

    def resolved(self, model: Model, own_terms: bool, random_history: bool) -> tuple[Network, int]:
        """The network with its sizes filled in, and the number of steps of history that it reads.

        With `own_terms`, its observation holds every delay term of the problem.
        """
        raise NotImplementedError

    def arranged(self, model: Model, observation: list[Node]) -> Network:
        """The resolved network, with what it has to know of its observation filled in."""
        return self

    def cell(self, inputs: int, window: int) -> Cell:
        """Its rows and matrices. `inputs` counts the time and the one, and `window` the values in the history read."""
        raise NotImplementedError

    def step(self, weights: dict[str, Array], carry: Array, memory: Array, inputs: Array) -> tuple[Array, Array, Array]:
        """The cell in NumPy, for one path: its output and trends, carry and memory.

        The caller moves a window on.
        """
        raise NotImplementedError

    def initialised(self, weights: dict[str, Array], rng: np.random.Generator) -> None:
        """Change Glorot's weights and the zero biases in place, where they do not suit it."""

    def sloped(self) -> Network:
        """With the same weights as this one has for one output, which it follows with that output's gradient."""
        raise TypeError(f"{self!r} cannot give its own gradient. Use sd.MLP or sd.Convex.")

    @property
    def exchanges_inputs(self) -> bool:
        """Whether it treats some of its inputs alike, and some of its outputs, which must then be scaled alike."""
        return False

    def input_labels(self, observed: int) -> Array:
        """A number from 0 up for each input, which is the same for those that it treats alike."""
        return np.arange(observed)

    def output_rows(self, controls: int) -> Array:
        """For each control, the row of the output layer that gives it."""
        return np.arange(controls)

    def seeded(self, state_dim: int) -> int:
        """Units whose state starts from the oldest x."""
        return 0

    @property
    def heeds_lags(self) -> bool:
        """Whether its inputs and its clock allow for the lags of the control; see `policies.pipeline`."""
        return False

    @property
    def activation_code(self) -> int:
        return 0

    @property
    def slope_bound(self) -> float | None:
        """The Lipschitz bound that training keeps it within."""
        return None

    def layout(self, observed: int, window: int, controls: int) -> Layout:
        """The output layer reads the cell's output and, unless the network is plain, its inputs too."""
        cell = self.cell(observed + 2, window)
        one = cell.carry + observed + 1
        source = one if self.plain and cell.matrices else cell.carry - cell.window
        rows, target = 1 if self.with_slopes else controls, sum(matrix.rows for matrix in cell.matrices)
        end = one + 1 + cell.hidden + cell.trends
        return Layout(cell, observed, Matrix("output", rows, end - source, source, target, 1, False))

    def chosen(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        blank = type(self)().settings()
        return {name: value for name, value in self.settings().items() if value != blank.get(name)}

    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, **dataclasses.asdict(self)}


def checked_widths(hidden: Any, fewest: int = 0) -> tuple[int, ...]:
    """Of the hidden layers. One number is one layer."""
    widths = hidden if isinstance(hidden, list | tuple) else [hidden]
    checks.whole("the number of hidden layers", len(widths), fewest, limits.LAYERS)
    return tuple(checks.whole("hidden", width, 1, limits.WIDTH) for width in widths)


def default_units(model: Model) -> int:
    """16, and 16 more for every 16 states and controls beyond 4."""
    return FEWEST_UNITS * math.ceil((model.n + model.m + 12) / 16)
