"""How far back a history is needed, when an infinite memory or a policy reads beyond the problem's finite delays."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.errors import blaming, location
from sddenet.tracing.tables import FADED
from sddenet.tracing.terms import FOREVER, Term

from .drawing import draw_history, times_to_zero, unlike
from .step import shaped

NEGLIGIBLE = 1e-6  # of all that a past's changes add to a memory, the share that may be left out
EXAMINED = (
    0.9  # the share of a memory's span, to where it has FADED, within which its changes must have become negligible
)
FEW_PATHS, MANY_PATHS = 5, 256
MOST_VALUES = 2**23  # in a trial draw
CHANCE = 5.0  # standard errors by which two draws' statistics may differ


class Need(NamedTuple):
    """What is read of one signal's past."""

    steps: int  # by lags and windows
    fade: float  # the least decay of an infinite memory over one step, or infinity

    @classmethod
    def of(cls, terms: Iterable[Term], signal: str, h: float) -> Need:
        own = [read for term in terms for read in term.reads() if read.signal == signal]
        fades = [term.decay * h for term in own if term.steps == FOREVER]
        return cls(max([0, *(term.steps for term in own)]), min(fades, default=math.inf))

    @property
    def depth(self) -> int:
        """Steps to examine."""
        return max(self.steps, math.ceil(min(FADED / self.fade, limits.STEPS)))

    def within(self, past: Array) -> int | None:
        """The steps before which (paths, times, components) may be taken as constant, or None if there are none."""
        changes = abs(np.diff(past[:, ::-1], axis=1)).max(axis=0)
        steps = int(np.flatnonzero(changes[: self.steps].any(axis=1)).max(initial=-1)) + 1
        if self.fade < math.inf:
            weighted = changes * np.exp(-self.fade * np.arange(len(changes)))[:, None]
            left_out = np.cumsum(weighted[::-1], axis=0)[::-1]
            felt = int(np.count_nonzero((left_out > NEGLIGIBLE * left_out[0]).any(axis=1)))
            if felt > EXAMINED * len(changes) + 1:
                return None
            steps = max(steps, felt)
        return steps


def _refuse(method: Any, known: float, cause: str) -> NoReturn:
    raise ValueError(
        f"{location(method)[0]}: an infinite memory or a policy reads the past before t = {0.0 - known:g}, "
        f"but {cause}. Set `history_length` to say how far back the past goes; it is constant before that."
    )


def _same_law(a: Array, b: Array) -> bool:
    """Whether two samples, (paths, components), have the same centre and spread, for all that they show."""
    centre = np.median([a, b], axis=(0, 1))
    for p, q in (a - centre, b - centre), (abs(a - centre), abs(b - centre)):
        if np.any(abs(p.mean(0) - q.mean(0)) > CHANCE * np.sqrt((p.var(0) + q.var(0)) / len(a))):
            return False
    return True


def history_steps(method: Any, need: Need, known: int, h: float, n: int) -> int:
    """The steps of `history` to draw, at least `known`."""
    if need.depth <= known:
        return known

    def draw(steps: int, paths: int, asked: int | None = None) -> Array:
        def history(t: Array, rng: np.random.Generator, paths: int) -> Any:
            return method(t if asked is None else times_to_zero(asked, h), rng, paths)

        paths = unlike(paths, n, known + 1, need.depth + 1)
        return draw_history(
            method if asked is None else history, times_to_zero(steps, h), n, np.random.default_rng(0), paths
        )

    try:
        past = draw(need.depth, FEW_PATHS)
    except (TypeError, ValueError) as error:
        with suppress(TypeError, ValueError):  # stored paths of the known length are all that there is
            draw(known, FEW_PATHS, asked=need.depth)
            return known
        draw(known, FEW_PATHS)  # any mistake that is not about the length
        _refuse(method, known * h, f"it fails for the times back to {-need.depth * h:g} ({error.__cause__})")
    steps = need.within(past)
    if steps is None:
        _refuse(method, known * h, f"its changes still count at t = {-need.depth * h:g}")
    if steps <= known:
        return known
    if not np.array_equal(past[:, -1], draw(known, FEW_PATHS)[:, -1]):
        paths = int(np.clip(MOST_VALUES // ((steps + 1) * n), FEW_PATHS, MANY_PATHS))
        if not _same_law(draw(steps, paths)[:, -1], draw(known, paths)[:, -1]):
            _refuse(method, known * h, "the state that it gives for time 0 depends on how early it starts")
    return steps


def controls_before(method: Any, steps: int, h: float, m: int) -> Array:
    """The `control_history` over `steps` steps, oldest first."""
    with blaming(method):
        controls = [method(t) for t in times_to_zero(steps, h)[:-1]]
        with suppress(TypeError, ValueError):
            array = checks.real_array("its result", controls)
            if array.shape[1:] in ((), (m,)):
                return np.array(np.broadcast_to(array.reshape(steps, -1), (steps, m)))
        shape = f"a number or shape ({m},)"
        return np.array([shaped(checks.real_array("its result", control), m, shape).value for control in controls])


def control_steps(method: Any, need: Need, known: int, h: float, m: int) -> int:
    """The steps of `control_history` to keep, at least `known`."""
    if need.depth <= known:
        return known
    try:
        past = controls_before(method, need.depth, h, m)
    except (TypeError, ValueError) as error:
        controls_before(method, known, h, m)  # any mistake that is not about the length
        _refuse(method, known * h, f"it fails for the times back to {-need.depth * h:g} ({error.__cause__})")
    steps = need.within(past[None])
    if steps is None:
        _refuse(method, known * h, f"its changes still count at t = {-need.depth * h:g}")
    return max(known, steps + 1)
