"""From a problem's traced methods to the graphs of its step and its end. Each optional member is one rewrite."""

from __future__ import annotations

from typing import NamedTuple

from sddenet.tracing.graph import Node
from sddenet.tracing.outputs import StepOutputs

from .alternatives import with_shared_boundaries
from .controls import Applied, with_applied
from .events import STOPPED, Ending, rows, with_chance, with_stop


class Equations(NamedTuple):
    """As the user wrote them, so that the input "u" is the applied control."""

    step: StepOutputs
    end: Ending
    stop: Node | None
    control: Applied | None  # None if the request is applied as it is


def assembled(equations: Equations, steps: int, h: float, counts_paths: bool = False) -> tuple[StepOutputs, Ending]:
    """Before any weights. With `counts_paths`, the shortfall is one for a path that breaks the constraint."""
    step, end, stop, control = equations
    own = rows(int(stop is not None) + counts_paths)
    stopped = None if stop is None else own[STOPPED : STOPPED + 1]
    if stop is not None:
        step, end = with_stop(step, end, stop, stopped, h)
    if counts_paths:
        step, end = with_chance(step, end, own[-1:], stop, stopped, steps, h)
    if stop is not None:
        step = with_shared_boundaries(step, stop, steps)
    if control is not None:
        step = with_applied(step, control, stopped)
    return step, end
