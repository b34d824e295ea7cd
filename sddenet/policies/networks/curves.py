"""Where in time the points of a known curve lie, which follows from how its problem reads it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sddenet.model.random import Drawn
from sddenet.model.traced import Model
from sddenet.support.checks import Array
from sddenet.tracing.graph import Node
from sddenet.tracing.interpret import node_value
from sddenet.tracing.operations import ELEMENTWISE

PROBES = 65  # steps at which the reading is examined, and the most knots of an uneven grid
DIGITS = 6  # of a place among points or steps, so that rounding does not part two grids that agree
DRAWS, FINEST = 512, 128  # the samples, and their points, that show how rich a curve is
EXPLAINED = 0.99  # of the variance


def interpolated(values: Any, places: Array) -> Any:
    """Rows of real or traced values at fractional places, which are held within the ends."""
    places = np.clip(places.round(DIGITS), 0, len(values) - 1)
    below = places.astype(int)
    if np.array_equal(places, np.arange(len(values))):
        return values
    lower, share = values[below], (places - below)[:, None]
    return lower + share * (values[np.ceil(places).astype(int)] - lower) if share.any() else lower


class Grid(NamedTuple):
    """Of one known array. The same curve may later come with another number of points between the same ends."""

    name: str
    shape: tuple[int, ...]  # in training
    axis: int  # along which time runs
    times: tuple[float, ...]  # in steps, of evenly spaced places from its first point to its last
    centres: tuple[float, ...]  # of each component, in the units of the whole array, as are `deviations`
    deviations: tuple[float, ...]

    @classmethod
    def restored(cls, fields: Any) -> Grid:
        """From the lists of a file."""
        return cls._make(tuple(field) if isinstance(field, list) else field for field in fields)

    @property
    def points(self) -> int:
        return self.shape[self.axis]

    @property
    def components(self) -> int:
        return len(self.centres)

    def table(self, curve: Any) -> Any:
        """(points, components), with each component on a scale of one."""
        shape, axis = tuple(curve.shape), self.axis
        if len(shape) != len(self.shape) or (*shape[:axis], self.points, *shape[axis + 1 :]) != self.shape:
            raise ValueError(
                f"The policy was trained on a curve `{self.name}` of shape {self.shape}, and this one has shape "
                f"{shape}. Only the number of its points, along axis {axis}, may differ."
            )
        table = np.moveaxis(curve, axis, 0).reshape(shape[axis], self.components)
        return table if self.components == 1 else (table - np.array(self.centres)) / np.array(self.deviations)

    def at_times(self, table: Any, times: Array) -> Any:
        return interpolated(table, np.interp(times, self.times, np.linspace(0, len(table) - 1, len(self.times))))


def resampled(table: Any, points: int) -> Any:
    return interpolated(table, np.linspace(0, len(table) - 1, points))


def _readings(model: Model, parameter: Drawn, trials: Array, steps: Array) -> dict[Node, Array]:
    """The step's values that follow from this array and the time alone, each (steps, trials, size).

    The rows of `trials` stand in for the array, or for any function that is applied to it before it is read.
    """
    static: dict[Node, Array] = {}
    moving: dict[Node, Array] = {}
    for node in model.step.nodes:
        derived = [static[arg] for arg in node.args if arg in static]
        if node.op == "parameter" and node.detail is parameter:
            static[node] = trials
        elif not derived and not any(arg in moving for arg in node.args):
            continue
        elif node.op in ELEMENTWISE and not any(arg in moving for arg in node.args):
            static[node] = derived[0]
        elif all(arg in static or arg in moving or arg.op == "constant" for arg in node.args):
            values = [
                node_value(node, [_value_at(arg, i, k, static, moving) for arg in node.args], k)
                for i, k in enumerate(steps)
            ]
            if all(arg in static or arg.fixed for arg in node.args):
                static[node] = values[0]
            else:
                moving[node] = np.array(values)
    return moving


def _value_at(node: Node, probe: int, k: int, static: dict[Node, Array], moving: dict[Node, Array]) -> Array:
    if node in moving:
        return np.asarray(moving[node][probe])
    return static[node] if node in static else node_value(node, [], k)


def _places_read(model: Model, parameter: Drawn, axis: int, steps: Array) -> Array | None:
    """Where along the axis each step reads, if some value is a point or lies between two, and moves on with time."""
    index = np.indices(parameter.shape)[axis].ravel()
    points = np.arange(parameter.shape[axis])
    with np.errstate(all="ignore"):
        readings = _readings(model, parameter, np.array([index**0, index, index**2], float), steps)
    for values in reversed(readings.values()):
        one, place, square = values[:, :, 0].T
        is_reading = np.allclose(one, 1) and np.allclose(square, np.interp(place, points, points**2), 1e-12, 1e-6)
        if is_reading and place[-1] > place[0] and np.all(np.diff(place) >= 0):
            return np.asarray(place)
    return None


def _times(places: Array, steps: Array, points: int) -> Array:
    """Of the curve's two ends if its points are evenly spaced, and otherwise of more places."""
    inside = (places > 0) & (places < points - 1)  # a reading beyond an end stays at that end
    if len(np.unique(places[inside])) > 1:
        places, steps = places[inside], steps[inside]
    slope, start = np.polyfit(steps, places, 1)
    if abs(start + slope * steps - places).max() < 1:
        return np.asarray((np.array([0, points - 1]) - start) / slope)
    known, which = np.unique(places, return_inverse=True)
    times, wanted = np.bincount(which, steps) / np.bincount(which), np.linspace(0, points - 1, min(points, PROBES))
    piece = np.clip(np.searchsorted(known, wanted) - 1, 0, len(known) - 2)
    return np.asarray(times[piece] + (wanted - known[piece]) * np.diff(times)[piece] / np.diff(known)[piece])


def grid_of(model: Model, parameter: Drawn) -> Grid:
    """An array that is not read in the order of time is spread over the horizon, along its first axis."""
    steps = np.unique(np.linspace(0, model.steps - 1, PROBES).round().astype(int))
    axis, times = 0, np.array([0.0, model.steps])
    for trial, points in enumerate(parameter.shape):
        if (places := _places_read(model, parameter, trial, steps)) is not None:
            axis, times = trial, _times(places, steps, points)
            break
    samples = parameter.samples.reshape(-1, *parameter.shape)
    samples = (samples - samples.mean()) / (samples.std() or 1.0)
    columns = np.moveaxis(samples, axis + 1, 1).reshape(len(samples) * parameter.shape[axis], -1)
    deviations = np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), 1.0)
    numbers = (tuple(part.tolist()) for part in (times.round(DIGITS), columns.mean(axis=0), deviations))
    return Grid(model.family.names[parameter], parameter.shape, axis, *numbers)


def richness(parameter: Drawn, grid: Grid) -> int:
    """How many shapes it takes to describe the draws of any one component."""
    samples = np.moveaxis(parameter.samples[:DRAWS].reshape(-1, *grid.shape), grid.axis + 1, 0)
    coarse = resampled(samples.reshape(grid.points, -1), min(grid.points, FINEST))
    draws = coarse.reshape(len(coarse), -1, grid.components).T
    variances = np.linalg.svd(draws - draws.mean(axis=1, keepdims=True), compute_uv=False) ** 2
    explained = variances.cumsum(axis=1)
    return int((explained < EXPLAINED * explained[:, -1:]).sum(axis=1).max()) + 1
