"""The program by which a population's tiles advance together; see `kernels.rollout.population`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sddenet.kernels.layout import LEG_SIZE, PHASE_SIZE, Leg, Phase, Sizes
from sddenet.support.checks import Array


class Exchanges(NamedTuple):
    """The rows that are averaged after each stage of each function."""

    observe: tuple[int, ...]
    cell: tuple[int, ...]
    step: tuple[int, ...]
    terminal: tuple[int, ...]

    @property
    def widest(self) -> int:
        return max([0, *(rows for function in self for rows in function)])


class Program(NamedTuple):
    ints: Array  # the phases, and then their legs
    phases: list[Phase]


def _legs(sizes: Sizes, exchanges: Exchanges, backward: bool) -> Iterator[tuple[Leg, int]]:
    """Each with the rows that are averaged after it."""
    end = sizes.warm + sizes.steps

    def between_parts(s: int, back: bool) -> list[int]:
        if s == end:
            return list(exchanges.terminal)
        observes, acts = not back or s - sizes.warm >= sizes.earliest, s >= sizes.warm
        return [
            *(rows * observes for rows in exchanges.observe),
            *(rows * acts for rows in exchanges.cell + exchanges.step),
        ]

    yield Leg(False, -1, 0), 0
    for s in range(end + 1):
        yield from ((Leg(False, s, part), rows) for part, rows in enumerate([*between_parts(s, False), 0]))
    if backward:
        for s in range(end, sizes.first_frame - 1, -1):
            yield from reversed([(Leg(True, s, part), rows) for part, rows in enumerate([0, *between_parts(s, True)])])
        yield Leg(True, -1, 0), 0


@functools.lru_cache(32)
def program(sizes: Sizes, exchanges: Exchanges, backward: bool) -> Program:
    legs, given = zip(*_legs(sizes, exchanges, backward), strict=True)
    ends = [*(np.flatnonzero(given) + 1).tolist(), len(legs)]
    start, phases = len(ends) * PHASE_SIZE, []
    for first, last in zip([0, *ends], ends, strict=False):
        phases.append(Phase(start + first * LEG_SIZE, start + last * LEG_SIZE, given[first - 1], given[last - 1]))
    return Program(np.concatenate([np.ravel(phases), np.ravel(legs)]).astype(np.int32), phases)
