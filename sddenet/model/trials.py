"""Two short paths of a problem, on which its methods are run on real arrays to verify their graphs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.graph import Node
from sddenet.tracing.interpret import values

from .trajectory import Trajectory

PATHS = 2
TIMES = 3  # on each path, after time 0
LARGEST_MOVE = 1e30  # a state that would blow up stays where it is


class Trial(NamedTuple):
    """The real arguments of a call at step k."""

    k: int
    x: Any
    u: Any
    noise: Array

    def leaves(self, node: Node) -> Any:
        if node.op == "term":
            return getattr(self, node.detail.signal).read(node.detail.at(self.k))
        return self.x.path.parameter(node) if node.op == "parameter" else getattr(self, node.detail)


def _control(low: Array, high: Array, rng: np.random.Generator) -> Array:
    """Anywhere between two bounds, and otherwise a few units from the one bound or from zero."""
    move = 2 * rng.standard_normal(len(low))
    free = np.where(np.isfinite(low), low + abs(move), np.where(np.isfinite(high), high - abs(move), move))
    return np.where(np.isfinite(high - low), low + (high - low) * rng.random(len(low)), free)


def _move(motion: list[Node], trial: Trial, span: float) -> Array:
    """One long Euler step of a drift and a shock, or one step of a transition."""
    found = [values(node, trial.k, trial.leaves) for node in motion]
    return np.asarray(span * found[0] + found[1] if len(found) == 2 else found[0] - trial.x)


def trials(
    path: Trajectory, motion: list[Node], noises: int, bounds: tuple[Array, Array], rng: np.random.Generator
) -> Iterator[Trial]:
    """Cross the horizon in a few moves under random controls."""
    steps = len(path.states) - path.start - 1
    stops = sorted({0, steps - 1, steps, *rng.integers(steps, size=TIMES - 1).tolist()})
    for k, end in pairwise(stops):
        span = (end - k) * path.h
        path.controls[path.control_start + k : path.control_start + end] = _control(*bounds, rng)
        trial = Trial(k, path.x(k), path.u(k), math.sqrt(span) * rng.standard_normal(noises))
        yield trial
        move = _move(motion, trial, span)
        move = np.where(abs(move) < LARGEST_MOVE, move, 0.0)
        shares = np.arange(1, end - k + 1)[:, None] / (end - k)
        path.states[path.start + k + 1 : path.start + end + 1] = path.states[path.start + k] + shares * move
    yield Trial(steps, path.x(steps), None, np.zeros(noises))
