"""Things that happen to a path once: it stops, or it breaks a constraint. Each has one of the library's own rows.

The stop's flag is read through `slopes.chosen`, so its adjoint is the difference that raising it makes to the rest of
the path. That is what the slope of the condition needs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import join, lift
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.outputs import EXTRA, StepOutputs
from sddenet.tracing.slopes import as_traced, chosen, held, hinge_of, substituted, without_slope
from sddenet.tracing.terms import STATE

STOPPED = 0  # the first of the rows, if the problem has a `stop`


class Ending(NamedTuple):
    """What is paid at the horizon."""

    cost: Node
    shortfall: Node


def starting_rows(stops: bool, counts_paths: bool) -> Array:
    return np.array([0.0] * stops + [-np.inf] * counts_paths)


def rows(count: int) -> Any:
    return as_traced(Node("term", count, (), EXTRA))


def _with_row(outputs: StepOutputs, following: Any) -> StepOutputs:
    before = [] if outputs.extra is None else [as_traced(outputs.extra)]
    return outputs._replace(extra=join([*before, following]).node)


def with_stop(outputs: StepOutputs, end: Ending, stop: Node, stopped: Any, h: float) -> tuple[StepOutputs, Ending]:
    """At its stop a path pays the terminal cost in place of the step's. From then on it pays nothing, and stays put."""
    now = as_traced(stop)
    # The payoff gets nodes of its own, as the paths meet its jumps elsewhere than at the horizon.
    leaves = {node: replace(node) for node in ordered([end.cost]) if not node.args}
    payoff = as_traced(substituted([end.cost], leaves)[0])
    following = chosen(now, 1.0, stopped)
    state = held(following, as_traced(Node("term", outputs.state.size, (), STATE)), as_traced(outputs.state))
    outputs = outputs._replace(
        cost=chosen(stopped, 0.0, chosen(now, payoff / h, as_traced(outputs.cost))).node,
        shortfall=chosen(stopped, 0.0, as_traced(outputs.shortfall)).node,
        state=state.node,
    )
    return _with_row(outputs, following), Ending(*(chosen(stopped, 0.0, as_traced(node)).node for node in end))


def readable(observation: Any, stop: Node, stopped: Any) -> Any:
    """The observation, with zeros where it is undefined on a path that has ended, as log(x) is after ruin."""
    reads_control = any(node.op == "input" and node.detail == "u" for node in ordered([stop]))
    ended = stopped != 0 if reads_control else (stopped != 0) | (as_traced(stop) != 0)
    return np.where(ended & ~(abs(without_slope(observation)) < np.inf), 0.0, observation)


def _breaches(shortfall: Node) -> Any:
    """How far each component of the constraint is broken, which unlike the shortfall is negative while it holds."""
    hinge = hinge_of(shortfall)
    return as_traced(shortfall if hinge is None else hinge.args[0])


def with_chance(
    outputs: StepOutputs, end: Ending, worst: Any, stop: Node | None, stopped: Any, steps: int, h: float
) -> tuple[StepOutputs, Ending]:
    """The shortfall becomes one for a path that has ever broken the constraint, and is paid as it ends.

    A row holds the `worst` breach from t_1 on, so the count is one jump however long a breach lasts.
    """
    begun = as_traced(Node("constant", 1, (), (np.arange(max(steps, 2)) > 0)[:, None].astype(float)))
    breaches = _breaches(outputs.shortfall)
    so_far = np.where(begun, np.maximum(np.max(breaches), worst), worst)
    during, at_end = lift(np.zeros(1)), (np.maximum(np.max(_breaches(end.shortfall)), worst) > 0) * (1 / h)
    if stop is not None:
        broken = np.any(breaches > 0) | (worst > 0)  # apart, as a component may lie on the stop's boundary
        during = chosen(stopped, 0.0, chosen(as_traced(stop), broken * (1 / h), 0.0))
        at_end = chosen(stopped, 0.0, at_end)
    return _with_row(outputs._replace(shortfall=during.node), so_far), end._replace(shortfall=at_end.node)
