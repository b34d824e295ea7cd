"""Parameters that are searched on a grid, such as a delay's length, along which the likelihood has many peaks."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sddenet.results.fit import Profile
from sddenet.support.checks import Array
from sddenet.tracing.graph import Node
from sddenet.tracing.terms import FOREVER

from .dynamics import Transitions, terms_of
from .likelihood import Likelihood
from .scoring import Maximum

FURTHER, FEWEST_STEPS = 4, 40  # a delay is tried up to so many times its first guess, or to so many steps
NEARLY = 3.0  # in log-likelihood
ROUNDS = 4  # over several grids, one at a time


class Grid(NamedTuple):
    place: int  # in the vector of unknowns
    values: Array
    between: bool  # whether the parameter may also lie between them


class Ruler(NamedTuple):
    """How a delay's length, in steps, follows a parameter near its first guess."""

    length: float
    pace: float  # for a unit of the parameter


def _fixed_ruler(graphs: list[Node], change: float) -> Ruler | None:
    """From the steps at the first guess, and after one change and two. Terms of the same length may have merged."""
    before, after, further = (
        {round(term.steps - term.short, 9) for term in terms_of(graph) if term.steps != FOREVER and not term.delay}
        for graph in graphs
    )
    if not (after - before and further - before) or not (move := max(further - before) - max(after - before)):
        return None
    return Ruler(max(after - before) - move, move / change)


def _moving_ruler(graphs: list[Node], change: float, transitions: Transitions) -> Ruler | None:
    """Of a delay that changes along the paths, if its typical length is linear in the parameter."""
    delays = ([term.delay.output for term in terms_of(graph) if term.delay] for graph in graphs)
    for versions in zip(*delays, strict=False):
        before, after, further = (float(np.median(transitions.values(delay))) for delay in versions)
        if after != before and math.isclose(further - after, after - before, rel_tol=1e-3):
            return Ruler(round(before), (after - before) / change)
    return None


def delay_grid(likelihood: Likelihood, start: Array, place: int, low: float, high: float) -> Grid | None:
    """If this unknown sets the length of a delay, its values at which that is about a whole number of steps."""
    guess, h, whole = float(start[place]), likelihood.model.h, likelihood.unknowns.is_whole(place)
    transitions = likelihood.transitions
    for change in (1.0, h) if whole else (h, 1.0):
        found = (likelihood.defined_graph(_at(start, place, guess + count * change)) for count in range(3))
        graphs = [graph for graph in found if graph]
        if len(graphs) == 3 and (ruler := _fixed_ruler(graphs, change) or _moving_ruler(graphs, change, transitions)):
            break
    else:
        return None
    (length, pace), known = ruler, transitions.path.start
    most = max(FURTHER * length, FEWEST_STEPS, known) if math.isinf(high) else length + abs((high - guess) * pace)
    lengths = np.arange(math.floor(min(most + 1e-6, known + len(transitions.steps) // 2)) + 1)
    values = np.round(guess + (lengths - length) / pace, 9 + math.ceil(math.log10(abs(pace))))
    values = np.sort(values[(values >= low) & (values <= high)]) + 0.0
    return Grid(place, values, between=not (whole and math.isclose(abs(pace), 1))) if len(values) else None


def _held(bounds: tuple[Array, Array], grids: list[Grid], point: Array) -> tuple[Array, Array]:
    low, high, places = bounds[0].copy(), bounds[1].copy(), [grid.place for grid in grids]
    low[places] = high[places] = point[places]
    return low, high


def _at(point: Array, place: int, value: float) -> Array:
    moved = point.copy()
    moved[place] = value
    return moved


def profiled(
    likelihood: Likelihood, start: Array, bounds: tuple[Array, Array], grids: list[Grid]
) -> tuple[Array, dict[int, Profile]]:
    """The best point on the grids, and by place, each one's profile through it."""

    def outermost(place: int, values: Array) -> Node | None:
        return next(filter(None, (likelihood.defined_graph(_at(start, place, value)) for value in values)), None)

    graphs = (outermost(grid.place, grid.values[::way]) for grid in grids for way in (1, -1))
    transitions = likelihood.with_past_for(likelihood.graph(start), *filter(None, graphs))
    if transitions.count <= len(start):
        raise ValueError("The longest delay to be tried leaves too few rows of data. Give `profile` shorter ones.")
    best, profiles, settled = start, {}, 0
    for grid in grids * ROUNDS:
        levels, top = np.full(len(grid.values), -np.inf), None
        for i in np.argsort(abs(grid.values - best[grid.place])):  # likely ones first, which makes the rest cheap
            point = _at(best, grid.place, grid.values[i])
            if found := likelihood.maximum(transitions, point, *_held(bounds, grids, point), levels.max()):
                top = found if found.log_likelihood > levels.max() else top
                levels[i] = found.log_likelihood
        if top is None:
            raise ValueError(
                f"The problem has no likelihood at any value tried for {likelihood.unknowns.labels[grid.place]}."
            )
        settled = settled + 1 if top.point[grid.place] == best[grid.place] else 1
        best, profiles[grid.place] = top.point, Profile(grid.values, levels)
        if settled == len(grids):
            break
    return best, profiles


def refined(
    likelihood: Likelihood, point: Array, bounds: tuple[Array, Array], grids: list[Grid]
) -> tuple[Maximum | None, Transitions]:
    """The maximum near a point of the grids. It has a kink at each of their values, so each side is tried alone."""
    sides = {
        grid.place: [
            *grid.values[grid.values < point[grid.place]][-1:],
            *grid.values[grid.values > point[grid.place]][:1],
        ]
        for grid in grids
        if grid.between
    }
    graphs = (likelihood.defined_graph(_at(point, place, end)) for place, ends in sides.items() for end in ends)
    transitions = likelihood.with_past_for(likelihood.graph(point), *filter(None, graphs))
    low, high = _held(bounds, grids, point)
    best = likelihood.maximum(transitions, point, low, high)
    for place, ends in sides.items():
        tried = []
        for end in ends if best else ():
            assert best is not None
            near, far = sorted((point[place], end))
            cell = _at(low, place, near), _at(high, place, far)
            tried.append((likelihood.maximum(transitions, best.point, *cell) or best, cell))
        if tried:
            best, (low, high) = max(tried, key=lambda one: one[0].log_likelihood)
    return best, transitions


def variance(profile: Profile, value: float, between: bool) -> float:
    """About the value, with the likelihood as the weight.

    If it was fitted `between` the grid's values, the information covers its own peak, and this is what others add.
    """
    weights, distances = np.exp(profile.log_likelihood - profile.log_likelihood.max()), abs(profile.values - value)
    if between:
        distances[np.argsort(distances)[:2]] = 0
    return float(np.average(distances**2, weights=weights))


def peaks_alike(profile: Profile) -> list[float]:
    """If several peaks are nearly as high as the best, with valleys between, their values."""
    levels = profile.log_likelihood
    runs = np.split(np.arange(len(levels)), np.flatnonzero(np.diff(levels > levels.max() - NEARLY)) + 1)
    peaks = [run[levels[run].argmax()] for run in runs if levels[run[0]] > levels.max() - NEARLY]
    return [float(profile.values[peak]) for peak in peaks] if len(peaks) > 1 else []
