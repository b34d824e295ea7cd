"""The kinds of policy network, as a user asks for them."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from . import checks, limits
from .kernels import activations

INPUTS = ("observed", "state", "noise")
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
    kind: ClassVar[str]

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

    @property
    def cell(self) -> Any:
        """The module in `kernels.cells`."""
        return importlib.import_module(f"sddenet.kernels.cells.{self.kind}")

    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, **dataclasses.asdict(self)}


@dataclass(frozen=True)
class Recurrent(Network):
    """A cell of `hidden` units, which reads the last `warmup` of the history before it acts."""

    hidden: int | None = None
    warmup: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden is not None:
            object.__setattr__(self, "hidden", checks.whole("hidden", self.hidden, 1, limits.WIDTH))
        if self.warmup is not None:
            checks.number("warmup", self.warmup, 0)


class LSTM(Recurrent):
    """Long short-term memory."""

    kind = "lstm"


class GRU(Recurrent):
    """Gated recurrent unit."""

    kind = "gru"


class PeepholeLSTM(Recurrent):
    """An LSTM whose gates read its memory in place of its output."""

    kind = "peephole"


@dataclass(frozen=True)
class MLP(Network):
    """Feedforward layers of the `hidden` widths, on the observations of the last `window`.

    With `lipschitz`, no output changes by more than that times the largest change in an observation.
    """

    hidden: Sequence[int] | None = None
    window: float | None = None
    activation: str = "relu"
    lipschitz: float | None = None
    kind = "mlp"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("activation", self.activation, activations.NAMES)
        if self.hidden is not None:
            widths = self.hidden if isinstance(self.hidden, list | tuple) else [self.hidden]
            checks.whole("the number of hidden layers", len(widths), 0, limits.LAYERS)
            object.__setattr__(self, "hidden", tuple(checks.whole("hidden", w, 1, limits.WIDTH) for w in widths))
        if self.activation == "groupsort" and any(width % 2 for width in self.hidden or ()):
            raise ValueError(f"GroupSort sorts units in pairs, so the widths must be even, not {self.hidden}.")
        if self.lipschitz is not None:
            checks.number("lipschitz", self.lipschitz, 0, strict=True)
        if self.window is not None:
            checks.number("window", self.window, 0)


class SlopedMLP(MLP):
    """An MLP with one output, which it follows with that output's gradient. DBDP2 uses it."""

    kind = "sloped"


NETWORKS: dict[str, type[Network]] = {network.kind: network for network in (LSTM, GRU, PeepholeLSTM, MLP)}


def network_from(settings: dict[str, Any], kinds: dict[str, type[Network]] = NETWORKS) -> Network:
    """The inverse of `Network.settings`."""
    options = dict(settings)
    network = kinds[checks.choice("policy", options.pop("kind"), kinds)]
    for name in options:
        checks.choice(f"{network.kind} setting", name, [field.name for field in dataclasses.fields(network)])
    return network(**options)
