"""How a rollout keeps the past: its graphs in the kernels' terms, the trajectories that they read, and their starts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from sddenet.kernels import layout
from sddenet.kernels.layout import TermPlaces, TrackPlaces
from sddenet.model.traced import Model
from sddenet.model.trajectory import Trajectory
from sddenet.support.checks import Array
from sddenet.tracing.graph import Graph
from sddenet.tracing.lowering import Lowering
from sddenet.tracing.outputs import EXTRA, StepOutputs
from sddenet.tracing.terms import FOREVER, STATE, Term, unique

from .buffer import Buffer

# A growing recursion amplifies its rounding errors. Beyond this growth, a memory is summed afresh.
LARGEST_GROWTH = 20.0


class Stored(NamedTuple):
    """A trajectory in the paths buffer."""

    path: int
    components: int


def _weighted(places: TermPlaces, weights: Array, reals: Buffer) -> TermPlaces:
    oldest_first = weights[:, ::-1].swapaxes(1, 2) if weights.ndim == 4 else weights[:, ::-1]
    places = places._replace(kind=layout.MATRIX if weights.ndim == 4 else layout.WEIGHTED, lag=weights.shape[1] - 1)
    return places._replace(weights=reals.add(oldest_first), weights_stride=weights[0].size, last_row=len(weights) - 1)


class Pasts:
    """For a policy that reads `observation` from `warm` steps before time 0, and `prepares` some rows for its steps.

    The paths buffer starts with a path's parameters, their tilts and those rows.
    """

    def __init__(self, model: Model, observation: Graph, warm: int, prepares: int = 0) -> None:
        self.tilts = len(model.tilts or ())
        self.parameters = model.family.size + self.tilts
        self.model, self.warm, outputs = model, warm, StepOutputs.of(model.step)
        self.extra_start = model.extra_start if outputs.extra else np.zeros(0)
        lowering = Lowering(model.h, outputs.applied)
        # An expression that changes with time is also read before time 0, and at the horizon.
        self.observe_first = -warm if any(term.source and term.varies for term in observation.terms) else 0
        self.terminal_first = model.steps if any(term.source for term in model.terminal.terms) else 0
        self.observe = lowering.graph(observation, self.observe_first)
        self.terminal = lowering.graph(model.terminal, self.terminal_first)
        self.step, self.tracks = lowering.graph(model.step), lowering.tracks
        if self.tracks:
            *before, state = self.step.outputs
            self.step = Graph([*before, *(track.node for track in self.tracks), state], f"A step of {model.name}")
        nodes = [node for graph in (self.step, self.terminal, self.observe) for node in graph.nodes]
        own = (term for term in model.terms if term.plain and term != EXTRA)
        self.terms = unique([STATE, *own, *(node.detail for node in nodes if node.op == "term")])
        reads = [*self.terms, *(node.detail for node in nodes if node.op == "lookup")]
        self.origin = max(warm + max(1, *(term.steps for term in reads)), model.control_steps)
        controls = [term.steps for term in reads if (term.signal, term.track) == ("u", 0)]
        self.control_points = self.origin + 1 if FOREVER in controls else warm + 1 + max(controls, default=-warm - 1)

        points = self.origin + model.steps + 1
        sizes = [model.n, model.m, self.extra_start.size, *(track.node.size for track in self.tracks)]
        *starts, self.size = (self.parameters + prepares + points * np.cumsum([0, *sizes])).tolist()
        self.x, self.u, self.extra, *self._stored = map(Stored, starts, sizes)
        self._points = [warm + 1] * len(self.tracks)  # of each track, up to time 0
        for node in nodes:
            if node.op in ("term", "lookup") and (term := node.detail).track:
                oldest = term.steps - (node.op == "term" and term.signal == "u")
                self._points[term.track - 1] = max(self._points[term.track - 1], warm + 1 + oldest)

    def stored(self, term: Term) -> Stored:
        return self._stored[term.track - 1] if term.track else {"x": self.x, "u": self.u, "z": self.extra}[term.signal]

    def term_size(self, term: Term) -> int:
        return term.size(self.stored(term).components)

    def term_places(self, term: Term, target: int, reals: Buffer) -> TermPlaces:
        model, warm, lag = self.model, self.warm, term.steps - (term.signal == "u")
        places = TermPlaces(*self.stored(term), target, self.term_size(term), layout.LAG, lag, first=term.first)
        if term.kind != "memory":
            return places if term.weights is None else _weighted(places, term.weights, reals)
        known = model.history_steps if term.signal == "x" else model.control_steps
        start = -min(warm, known) if term.steps == FOREVER else -warm
        places = _weighted(places, term.memory_weights(model.h, known + start)[None], reals)
        if term.steps == 0 or -term.decay * model.h * (warm + model.steps) > math.log(LARGEST_GROWTH):
            return places
        # A step adds the newest cell and, with a finite window, drops the one that has left it.
        fade, newest = term.recursion(model.h)
        newest = np.append(newest, 0.0)[:2]
        dropped = np.zeros(2) if term.steps == FOREVER else -(fade**term.steps) * newest
        recursion = reals.add(fade, newest, dropped if term.signal == "x" else dropped[::-1])
        return places._replace(kind=layout.MEMORY, start=start, recursion=recursion)

    def track_places(self, reals: Buffer) -> list[TrackPlaces]:
        """The step's outputs hold their next points in this order, just before the next state."""
        model, points, places = self.model, self.warm + 1, []
        output = self.step.size - model.n - sum(stored.components for stored in (self.extra, *self._stored))
        if self.extra.components:
            places.append(TrackPlaces(*self.extra, output, points, reals.add(np.tile(self.extra_start, points)), False))
        output, past = output + self.extra.components, (model.history_steps + 1) * model.n
        for stored, points in zip(self._stored, self._points, strict=True):
            places.append(TrackPlaces(*stored, output, points, past, True))
            output, past = output + stored.components, past + points * stored.components
        return places

    @property
    def history_size(self) -> int:
        """Numbers in a path's history and its tracks' pasts."""
        tracks = sum(points * stored.components for stored, points in zip(self._stored, self._points, strict=True))
        return (self.model.history_steps + 1) * self.model.n + tracks

    def trajectory(self, steps: int, history: Array, parameters: Array | None, model: Model) -> Trajectory:
        past = Trajectory(model.h, steps, history, model.past_controls(model.control_steps))
        past.parameters, past.population = (
            {} if parameters is None else model.family.split(parameters),
            model.population,
        )
        return past

    def starts(self, history: Array, parameters: Array | None, tilted: bool, model: Model, xp: Any = np) -> Array:
        """A row for each draw: its history, each track's points up to time 0, its parameters and their tilts.

        Tracks and tilts need `xp` to be NumPy.
        """
        count = max(len(history), 0 if parameters is None else len(parameters))
        parts = [xp.broadcast_to(xp.asarray(history), (count, *history.shape[1:]))]
        if self.tracks:
            past = self.trajectory(0, parts[0], parameters, model)
            for track, points in zip(self.tracks, self._points, strict=True):
                parts.append(past.over(track.latest, range(1 - points, 1)))
        if parameters is not None:
            tilts = model.tilts(parameters) if tilted and model.tilts else xp.zeros((1, self.tilts))
            parts += [xp.broadcast_to(xp.asarray(part), (count, part.shape[1])) for part in (parameters, tilts)]
        with np.errstate(over="ignore"):
            rows = xp.hstack([part.reshape(count, part[0].size) for part in parts])
            return cast(Array, xp.ascontiguousarray(rows, history.dtype))

    def start_adjoints(self, rows: Callable[[slice], Array]) -> tuple[Array, Array]:
        """From the adjoints of each path's rows, those of its history with its tracks', and of the past controls."""
        model, known = self.model, self.origin + 1

        def latest(stored: Stored, points: int) -> Array:
            return rows(
                slice(stored.path + (known - points) * stored.components, stored.path + known * stored.components)
            )

        history = latest(self.x, model.history_steps + 1).copy()
        earlier = latest(self.x, known)[:, : -history.shape[1]]  # which repeats the history's first point
        history[:, : model.n] += earlier.reshape(len(history), earlier.shape[1] // model.n, model.n).sum(axis=1)
        tracks = map(latest, self._stored, self._points)
        return np.hstack([history, *tracks]), latest(self.u, self.control_points)
