"""The laws of a problem's histories, noise and parameters as programs, where those can be traced and shown right.

A method is traced for one path. It is then called as it is, for a whole block, with a generator that notes its
standard numbers. The program is kept only if, from each path's share of those alone, it gives that path's draw.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sddenet.support.checks import Array
from sddenet.support.errors import Untraceable
from sddenet.tracing.array import Traced, join, lift, take
from sddenet.tracing.draws.functions import DRAWING, Basic
from sddenet.tracing.draws.generator import Generator
from sddenet.tracing.draws.program import Program
from sddenet.tracing.draws.surroundings import Surroundings
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.parameters import Parameter
from sddenet.tracing.recording import Recording, recording

from .drawing import calling
from .random import sample_of
from .sources import Call, Sources

log = logging.getLogger("sddenet")
COUNTERS = {"parameters": 0, "history": 2**28, "noise": 2**29}  # where each starts in a path's stream
ROOM = 2**23  # of a recording: about half a second's tracing
TRIAL_VALUES, FEWEST_PATHS, MOST_PATHS, COMPARED_PATHS = 2**16, 16, 2048, 128
MOST_VALUES = 2**16  # in a path's draw, as a tile works on all of them at once
TOLERANCE = 1e-12
_known: WeakKeyDictionary[Sources, dict[Any, Program | None]] = WeakKeyDictionary()


class _Tracing:
    """One attempt at one path's draws."""

    def __init__(self, sources: Sources, filling: bool) -> None:
        self.family, self.stand_in = sources.family, Surroundings(filling, self._varying)
        self.calls: list[tuple[Basic, tuple[int, ...]]] = []
        self.rng, self.counter = Generator(self._basic), 0
        self.values: dict[Parameter, Traced] = {}

    def _basic(self, kind: str, shape: tuple[int, ...]) -> Traced:
        basic, size = Basic(kind, self.counter), math.prod(shape)
        self.calls.append((basic, shape))
        self.counter += size
        return Traced(Node("input", size, (), basic), shape) if size else lift(np.zeros(shape))

    def _varying(self, value: Traced) -> Traced:
        """With each parameter's draw in its place."""
        copies: dict[Node, Node] = {}
        for node in ordered([value.node]):
            own = tuple(copies[arg] for arg in node.args)
            copies[node] = self.values[node.detail].node if node.op == "parameter" else replace(node, args=own)
        return Traced(copies[value.node], value.shape, value.boolean)

    def parameters(self) -> Traced:
        family = self.family
        for parameter, columns in family.columns.items():
            self.values[parameter] = lift(family.typical[columns])
        for parameter in family.drawn:
            with calling(parameter.law):
                drawn = lift(sample_of(self.stand_in(parameter.law), self.rng, 1))
            self.values[parameter] = drawn.reshape(-1) + family.shift[family.columns[parameter]]
        return join(list(self.values.values()))

    def method(self, name: str, method: Any, call: Call) -> Traced:
        """`call` puts the result into shape, and so is given its elements' positions to do that to."""
        parts, self.counter = list[Traced](), COUNTERS[name]

        def positions(*arguments: Any) -> Array:
            start = sum(part.size for part in parts)
            parts.append(lift(self.stand_in(method)(*arguments)).copy())
            return start + np.arange(parts[-1].size).reshape(parts[-1].shape)

        index = call(positions, self.rng, 1).astype(int)
        return take(join(parts), index)


class _Trial:
    """Supplies real numbers for the `calls` of a trace, and keeps those of some paths, half from the tails."""

    def __init__(self, calls: list[tuple[Basic, tuple[int, ...]]], size: int, population: int) -> None:
        self.calls, self._rng, self._noted = calls[::-1], np.random.default_rng(0), dict[Basic, Array]()
        self.paths = -(-int(np.clip(TRIAL_VALUES // size, FEWEST_PATHS, MOST_PATHS)) // population) * population
        while any(length % self.paths == 0 for _, shape in calls for length in shape if length):
            self.paths += population
        self.compared = np.linspace(0, self.paths - 1, min(self.paths, COMPARED_PATHS)).astype(int)

    def basic(self, kind: str, shape: tuple[int, ...]) -> Array:
        (basic, traced), rng = self.calls.pop(), self._rng
        axes = [axis for axis, length in enumerate(shape) if length % self.paths == 0]
        if kind != basic.kind or not axes or math.prod(shape) != self.paths * math.prod(traced):
            raise Untraceable("it does not draw the same numbers afresh for each path.")
        own, wild = (self.paths, math.prod(traced)), self.compared[::2]
        numbers = rng.standard_normal(own) if kind == "normal" else rng.random(own)
        far = rng.uniform(-1, 1, numbers[wild].shape)
        numbers[wild] = 5 * far if kind == "normal" else np.copysign(0.5 * 1e-7 ** abs(far), far) % 1
        self._noted[basic] = numbers[self.compared].T
        return numbers.reshape(self.paths, math.prod(shape[: axes[0]]), -1).swapaxes(0, 1).reshape(shape).copy()

    def noted(self, basic: Basic, count: int) -> Array:
        return np.resize(self._noted[basic], (count, len(self.compared)))  # normals come in pairs


def _verified(
    sources: Sources,
    filling: bool,
    trace: Callable[[_Tracing], Traced],
    real: Callable[[np.random.Generator, int], Array],
) -> Program:
    tracing = _Tracing(sources, filling)
    with recording(Recording(refusing=True, functions=DRAWING, room=ROOM)):
        program = Program(trace(tracing).node)
    trial = _Trial(tracing.calls, program.size, sources.population)
    real(np.random.default_rng(0), FEWEST_PATHS * sources.population)  # NumPy's own generator checks its arguments
    wanted = real(Generator(trial.basic), trial.paths).reshape(trial.paths, program.size)[trial.compared]
    errors = abs(program.run(trial.noted, len(wanted)) - wanted)
    if trial.calls or not np.all(errors <= TOLERANCE * (abs(wanted) + abs(wanted).mean(axis=0))):
        raise Untraceable("its trace does not give what it gives.")
    return program


def _law(
    sources: Sources, key: tuple[Any, ...], trace: Callable[[_Tracing], Traced], real: Callable[..., Array]
) -> Program | None:
    known = _known.setdefault(sources, {})
    if key not in known:
        known[key] = None
        for filling in False, True:
            try:
                known[key] = _verified(sources, filling, trace, real)
                break
            except Exception as error:  # a mistake of the method's own is reported when it is called for its draws
                reason = str(error)
        else:
            log.debug("NumPy draws the %s, as %s", key[0], reason)
    return known[key]


def law_of_parameters(sources: Sources) -> Program | None:
    """For a path's values, as `Family.draw` gives them."""
    return _law(sources, ("parameters",), _Tracing.parameters, sources.family.draw)


def law_of(sources: Sources, name: str, call: Call, shape: tuple[int, int]) -> Program | None:
    """Of `history` or `noise`. One that reads Random parameters draws them again, from the same counters."""
    by_path, family = sources.by_path(name, call, shape), sources.family
    if math.prod(shape) > MOST_VALUES or (by_path and not law_of_parameters(sources)):
        return None

    def trace(tracing: _Tracing) -> Traced:
        if by_path:
            tracing.parameters()
        return tracing.method(name, getattr(family.problem, name) if by_path else sources.typical(name), call)

    def real(rng: np.random.Generator, paths: int) -> Array:
        drawn = by_path(rng, family.draw(rng, paths)) if by_path else call(sources.typical(name), rng, paths)
        return np.broadcast_to(drawn, (paths, *shape))

    return _law(sources, (name, shape), trace, real)
