"""From the control that a policy requests to the one that is applied, as a rewrite of the step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import join, lift
from sddenet.tracing.graph import Node
from sddenet.tracing.interpret import values
from sddenet.tracing.outputs import StepOutputs
from sddenet.tracing.slopes import as_traced, detached, without_slope

from .alternatives import Alternative, changed, nodes_of, with_heights
from .control_sets import Choice, ControlSet, Interval, Projected, Room
from .envelope import envelope
from .trials import Trial

# Of the bounds' size: how far rounding may put a low bound above the high one, as when a stock has just been emptied.
SLACK_SINGLE, SLACK_DOUBLE = 2e-5, 1e-11
BELOW_SINGLE = 1e-10  # added to one, it is lost in float32 and kept in float64


class MovingBounds(NamedTuple):
    node: Node  # the lows and then the highs
    size: float  # of their finite values at the start


class Applied(NamedTuple):
    control: Any  # NaN where the bounds leave none
    choices: list[tuple[Any, Any]]  # for each Choice, whether it leads, and the whole control with its runner-up


def _spans(parts: Sequence[ControlSet]) -> list[slice]:
    ends = np.cumsum([part.size for part in parts]).tolist()
    return [slice(end - part.size, end) for part, end in zip(parts, ends, strict=True)]


def narrowed(parts: Sequence[ControlSet], low: Array, high: Array) -> tuple[ControlSet, ...]:
    """The parts within fixed bounds. Without any, the bounds themselves."""
    try:
        if not parts:
            return (Interval(low, high),)
        return tuple(part.within(low[span], high[span]) for part, span in zip(parts, _spans(parts), strict=True))
    except ValueError as error:
        raise ValueError(f"`control_bounds` leave no control{' in `control_set`' * bool(parts)}. {error}") from None


def outermost(bounds: Node) -> tuple[Array, Array]:
    """The fixed bounds that moving ones keep within."""
    least, greatest = envelope(bounds)
    return least[: bounds.size // 2], greatest[bounds.size // 2 :]


def measured(bounds: Node, starts: Sequence[Trial]) -> MovingBounds:
    with np.errstate(all="ignore"):
        sizes = abs(np.array([values(bounds, start.k, start.leaves) for start in starts]))
    return MovingBounds(bounds, float(sizes[np.isfinite(sizes)].max(initial=0.0)) or 1.0)


def box(parts: Sequence[ControlSet]) -> tuple[Array, Array]:
    lows, highs = zip(*(part.bounds() for part in parts), strict=True)
    return np.concatenate(lows), np.concatenate(highs)


def is_box(parts: Sequence[ControlSet]) -> bool:
    return all(isinstance(part, Interval) for part in parts)


def has_choice(parts: Sequence[ControlSet]) -> bool:
    return any(isinstance(part, Choice) for part in parts)


def _room(bounds: MovingBounds, parts: Sequence[ControlSet], request: Any) -> Room:
    fixed_low, fixed_high = box(parts)
    low, high = np.split(as_traced(bounds.node), 2)
    low, high = np.maximum(low, fixed_low), np.minimum(high, fixed_high)
    one = 1 + 0 * without_slope(request)
    share = np.where(one + BELOW_SINGLE == one, SLACK_SINGLE, SLACK_DOUBLE)
    nearer = np.minimum(abs(without_slope(low)), abs(without_slope(high)))
    return Room(low, high, share * (bounds.size + np.where(nearer < np.inf, nearer, 0.0)))


def applied(parts: Sequence[ControlSet], bounds: MovingBounds | None) -> Applied:
    """As a function of the input "u", which is the request."""
    request = as_traced(Node("input", sum(part.size for part in parts), (), "u"))
    room = None if bounds is None else _room(bounds, parts, request)
    projected: list[Projected] = [
        part.project(request[span], room and Room(*(side[span] for side in room)))
        for part, span in zip(parts, _spans(parts), strict=True)
    ]
    controls: list[Any] = [
        one.control if one.empty is None else np.where(one.empty, np.nan, one.control) for one in projected
    ]
    choices = [
        (one.lead >= 0, join([*controls[:i], one.runner_up, *controls[i + 1 :]]))
        for i, one in enumerate(projected)
        if one.lead is not None
    ]
    return Applied(join(controls), choices)


def _under(outputs: StepOutputs, control: Node, aside: bool = False) -> StepOutputs:
    """The step with this control in place of the request."""
    requests = [node for node in nodes_of(outputs) if node.op == "input" and node.detail == "u"]
    step = changed(outputs, dict.fromkeys(requests, control), aside)
    return step._replace(applied=detached(control) if aside else control)


def with_applied(outputs: StepOutputs, control: Applied, ended: Any = None) -> StepOutputs:
    """The step under the applied control. A path that has `ended` needs none, and so cannot fail for lack of one."""
    value = control.control
    if ended is not None:
        value = np.where(ended, np.where(without_slope(value) == without_slope(value), value, 0.0), value)
    runners_up = [Alternative(leads, _under(outputs, other.node, aside=True)) for leads, other in control.choices]
    taken = with_heights(_under(outputs, value.node), runners_up)
    # A missing control must show in the objective, whether or not the equations read it.
    return taken._replace(cost=lift(as_traced(taken.cost) + 0 * np.sum(without_slope(value))).node)
