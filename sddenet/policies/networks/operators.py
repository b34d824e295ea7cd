"""Neural operators: policies that read whole known curves, so that one training serves every curve.

An operator maps the curves to a few *channels*, which are functions of time. A feedforward *head* turns the
channels' present values and the observation into the control.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from sddenet.model.traced import Model
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.weights import by_blocks

from .base import Network, checked_widths, default_units
from .composed import Composed
from .curves import Grid, grid_of, interpolated, resampled, richness

CLOCK_RANGE = 12**0.5  # from time 0 to the horizon, about zero
MOST_SENSORS, FEWEST_BASIS, BRANCH_UNITS = 128, 16, 32  # by default
FEWEST_MODES = 16  # by default
PADDING = 1.5  # the transform's period over the curve's length, so that its end does not wrap round to its start
COARSEST, FINEST = 64, 4  # the points of a Fourier operator's grid: over its length, and in a step


@dataclass(frozen=True)
class Operator(Composed):
    """What both share. `hidden` has the widths of the head's tanh layers, and `resolved` fills in `curves`."""

    hidden: Sequence[int] | None = None
    _: KW_ONLY
    channels: int | None = None
    curves: tuple[Grid, ...] = field(default=(), repr=False)
    reads_curves = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden is not None:
            object.__setattr__(self, "hidden", checked_widths(self.hidden))
        self._check_size("channels")
        object.__setattr__(self, "curves", tuple(map(Grid.restored, self.curves)))

    def _check_size(self, name: str, most: int = limits.WIDTH) -> None:
        if (size := getattr(self, name)) is not None:
            object.__setattr__(self, name, checks.whole(name, size, 1, most))

    def resolved(self, model: Model, own_terms: bool, random_history: bool) -> tuple[Network, int]:
        name, arrays = type(self).__name__, [parameter for parameter in model.family.known if parameter.shape]
        if not arrays:
            raise ValueError(
                f"sd.{name} reads a known curve, and {model.name} has none. Make the curve a parameter such as "
                "sd.Random(lambda rng, paths: rng.normal(size=(paths, points))), or use sd.LSTM()."
            )
        if model.stationary:
            raise ValueError(f"sd.{name} reads curves in time, and {model.name} is `stationary`. Use sd.MLP().")
        grids, units = tuple(grid_of(model, parameter) for parameter in arrays), default_units(model)
        network = replace(self, hidden=(2 * units, units) if self.hidden is None else self.hidden, curves=grids)
        signals = max(model.m, sum(grid.components for grid in grids))
        return network.sized(model.steps, signals, max(map(richness, arrays, grids))), 0

    def sized(self, steps: int, signals: int, rich: int) -> Operator:
        """With its own sizes filled in, for so many curves or controls, of which the richest has so many shapes."""
        raise NotImplementedError

    def operator_shapes(self, channels: int) -> dict[str, tuple[int, int]]:
        raise NotImplementedError

    def shapes(self, observed: int, controls: int) -> dict[str, tuple[int, int]]:
        """The output layer reads the head's inputs too, so a linear rule needs no hidden unit."""
        assert self.channels is not None
        shapes = self.operator_shapes(self.channels)
        cols = inputs = self.channels + observed + 2
        units = 0
        for index, units in enumerate(self.hidden or ()):
            shapes[f"hidden{index}"], cols = (units, cols), units + 1
        return shapes | {"output": (controls, units + inputs)}

    def head(self, weights: dict[str, Any], inputs: Any, channels: Any) -> Any:
        """Each layer's input ends with the one that `inputs` ends with."""
        read = features = np.concatenate([channels, inputs])
        for index in range(depth := len(self.hidden or ())):
            units = np.tanh(weights[f"hidden{index}"] @ read)
            read = np.concatenate([units, features if index + 1 == depth else inputs[-1:]])
        return weights["output"] @ read

    def tables(self, curves: list[Any]) -> list[Any]:
        return [grid.table(curve) for grid, curve in zip(self.curves, curves, strict=True)]


@dataclass(frozen=True, kw_only=True)
class DeepONet(Operator):
    """A branch network reads the curves at fixed sensors, and a trunk network reads the time (Lu et al., 2021).

    channel_c(t) = Σ_j branch_cj(curves) · trunk_j(t), for j below `basis`.

    sensors  evenly spaced points of each curve. One that comes with another number is interpolated to them.
    branch   the width of the branch's tanh layer, beside which it has a linear path.
    basis    the trunk's units, which are cosines with learned frequencies and phases.
    """

    sensors: int | Sequence[int] | None = None
    branch: int = BRANCH_UNITS
    basis: int | None = None
    kind = "deeponet"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("branch")
        self._check_size("basis")
        if isinstance(self.sensors, list | tuple):
            object.__setattr__(
                self, "sensors", tuple(checks.whole("sensors", n, 1, limits.WIDTH) for n in self.sensors)
            )
        else:
            self._check_size("sensors")

    def sized(self, steps: int, signals: int, rich: int) -> Operator:
        sensors = self.sensors or [min(grid.points, MOST_SENSORS) for grid in self.curves]
        if not isinstance(sensors, int) and len(sensors) != len(self.curves):
            names = ", ".join(grid.name for grid in self.curves)
            raise ValueError(f"sensors = {sensors} must be one number, or one for each of the curves: {names}.")
        sensors = np.broadcast_to(sensors, len(self.curves)).tolist()
        basis = self.basis or max(FEWEST_BASIS, min(2 * rich, steps))
        return replace(self, sensors=sensors, basis=basis, channels=self.channels or signals + 3)

    def _sensors(self) -> list[int]:
        return list(np.broadcast_to(self.sensors or 0, len(self.curves)).tolist())

    def operator_shapes(self, channels: int) -> dict[str, tuple[int, int]]:
        read = sum(count * grid.components for count, grid in zip(self._sensors(), self.curves, strict=True)) + 1
        basis = self.basis or 0
        return {
            "branch": (self.branch, read),
            "coefficients": (channels * basis, self.branch + read),
            "trunk": (basis, 2),
        }

    def initialised(self, weights: dict[str, Array], rng: np.random.Generator) -> None:
        """The trunk starts as the cosine series over the horizon, and the channels start small."""
        orders = np.arange(len(weights["trunk"]))
        weights["trunk"][...] = np.pi * np.outer(orders, [1 / CLOCK_RANGE, 0.5])
        weights["coefficients"] *= 0.1

    def prepared(self, weights: dict[str, Any], curves: list[Any], steps: int) -> Any:
        readings = [resampled(table, count) for table, count in zip(self.tables(curves), self._sensors(), strict=True)]
        sensed = np.concatenate([*(reading.ravel() for reading in readings), [1.0]])
        coefficients = weights["coefficients"] @ np.concatenate([np.tanh(weights["branch"] @ sensed), sensed])
        return coefficients[None] / len(weights["trunk"]) ** 0.5

    def outputs(self, weights: dict[str, Any], inputs: Any, channels: Any) -> Any:
        trunk = np.cos(weights["trunk"] @ inputs[-2:])
        return self.head(weights, inputs, channels.reshape(self.channels, self.basis) @ trunk)


def fourier_matrices(points: int, modes: int) -> tuple[Array, Array]:
    """From a curve padded by zeros to each mode's real and imaginary part, by the trapezoid rule; and back."""
    angles = 2 * np.pi / PADDING * np.outer(np.arange(modes), np.linspace(0, 1, points))
    waves = np.stack([np.cos(angles), -np.sin(angles)], axis=1).reshape(2 * modes, points)
    widths = np.full(points, 1 / (PADDING * (points - 1)))
    widths[[0, -1]] /= 2
    conjugates = np.where(np.arange(2 * modes) < 2, 1.0, 2.0)  # each mode but the mean stands for two
    return waves * widths, waves.T * conjugates


def mixed_modes(spectrum: Any, matrices: Any) -> Any:
    """Each mode times a complex matrix A + iB of its own, which is stored as [A B]. Spectra are (2 modes, channels)."""
    parts = spectrum.reshape(-1, 2, spectrum.shape[1])
    turned = parts[:, [0, 1, 1, 0]] * np.array([1.0, -1.0, 1.0, 1.0])[:, None]
    return by_blocks(turned.reshape(len(parts), 2, -1), matrices).reshape(len(spectrum), -1)


@dataclass(frozen=True, kw_only=True)
class FourierOperator(Operator):
    """Each of its `layers` adds a pointwise linear map to one that acts on the lowest `modes` (Li et al., 2021).

    The first lifts the curves, the place and a one to the channels. Each later one reads their tanh, and adds to them.
    No weight depends on the number of points, so it works on a curve at the resolution in which that comes.
    `span` holds the first and the last step that the transform covers, and `resolved` fills it in.
    """

    modes: int | None = None
    layers: int = 2
    span: tuple[float, ...] = field(default=(), repr=False)
    kind = "fourier"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size("modes")
        self._check_size("layers", limits.LAYERS)
        object.__setattr__(self, "span", tuple(self.span))

    def sized(self, steps: int, signals: int, rich: int) -> Operator:
        """It covers the steps, and the curves as far as a horizon beyond them on each side."""
        ends = [0, max(steps - 1, 1), *(time for grid in self.curves for time in (grid.times[0], grid.times[-1]))]
        span = float(max(min(ends), -steps)), float(min(max(ends), 2 * steps))
        modes = self.modes or max(FEWEST_MODES, int(PADDING * (rich - 1) / 2) + 1)
        return replace(self, span=span, modes=modes, channels=self.channels or 8 * math.ceil(signals / 4))

    def operator_shapes(self, channels: int) -> dict[str, tuple[int, int]]:
        shapes, cols = {}, sum(grid.components for grid in self.curves) + 2
        for index in range(self.layers):
            shapes[f"pointwise{index}"] = channels, cols
            shapes[f"spectral{index}"], cols = ((self.modes or 0) * channels, 2 * cols), channels
        return shapes

    def times(self, points: Sequence[int]) -> Array:
        """In steps, for curves of so many points: as fine as the finest, and enough for the steps and the modes."""
        length = self.span[1] - self.span[0]
        finest = max(
            (count - 1) * length / (grid.times[-1] - grid.times[0])
            for grid, count in zip(self.curves, points, strict=True)
        )
        gaps = round(np.clip(finest, min(length, COARSEST), FINEST * length))
        return np.linspace(self.span[0], self.span[1], max(gaps, int(2 * ((self.modes or 0) - 1) / PADDING) + 1) + 1)

    def prepared(self, weights: dict[str, Any], curves: list[Any], steps: int) -> Any:
        tables = self.tables(curves)
        times = self.times([len(table) for table in tables])
        forward, inverse = fourier_matrices(len(times), self.modes or 0)

        def layer(index: int, values: Any) -> Any:
            spectral = inverse @ mixed_modes(forward @ values, weights[f"spectral{index}"])
            return values @ weights[f"pointwise{index}"].T + spectral

        place = np.stack([np.linspace(-0.5, 0.5, len(times)) * CLOCK_RANGE, np.ones(len(times))], axis=1)
        sampled = [grid.at_times(table, times) for grid, table in zip(self.curves, tables, strict=True)]
        channels = layer(0, np.concatenate([*sampled, place], axis=1))
        for index in range(1, self.layers):
            channels = channels + layer(index, np.tanh(channels))
        return interpolated(channels, np.interp(np.arange(steps), times, np.arange(len(times))))

    def outputs(self, weights: dict[str, Any], inputs: Any, channels: Any) -> Any:
        return self.head(weights, inputs, channels)
