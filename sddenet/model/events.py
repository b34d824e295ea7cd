"""Things that happen to a path once: it stops, or it breaks a constraint. Each is a flag in the library's own rows.

The flags are chosen with `slopes.chosen`, so a flag's adjoint is the difference that raising it makes to the rest of
the path. That is what the slope of the condition needs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sddenet.tracing.array import join, lift
from sddenet.tracing.graph import Node, constant, ordered
from sddenet.tracing.outputs import EXTRA, StepOutputs
from sddenet.tracing.slopes import as_traced, chosen, held, hinge_of, substituted, without_slope
from sddenet.tracing.terms import STATE

STOPPED = 0  # the first of the rows, if the problem has a `stop`


class Ending(NamedTuple):
    """What is paid at the horizon."""

    cost: Node
    shortfall: Node


def flags(count: int) -> Any:
    return as_traced(Node("term", count, (), EXTRA))


def _with_flag(outputs: StepOutputs, flag: Any) -> StepOutputs:
    before = [] if outputs.extra is None else [as_traced(outputs.extra)]
    return outputs._replace(extra=join([*before, flag]).node)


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
    return _with_flag(outputs, following), Ending(*(chosen(stopped, 0.0, as_traced(node)).node for node in end))


def readable(observation: Any, stop: Node, stopped: Any) -> Any:
    """The observation, with zeros where it is undefined on a path that has ended, as log(x) is after ruin."""
    reads_control = any(node.op == "input" and node.detail == "u" for node in ordered([stop]))
    ended = stopped != 0 if reads_control else (stopped != 0) | (as_traced(stop) != 0)
    return np.where(ended & ~(abs(without_slope(observation)) < np.inf), 0.0, observation)


def _breaks(shortfall: Node, stopped: Any) -> Any:
    """Whether the constraint is broken now. Its least margin is compared, which unlike the shortfall has two sides."""
    hinge = hinge_of(shortfall)
    broken = np.max(as_traced(shortfall if hinge is None else hinge.args[0])).reshape(1) > 0
    return broken if stopped is None else chosen(stopped, 0.0, broken)


def with_chance(
    outputs: StepOutputs, end: Ending, broken: Any, stopped: Any, steps: int, h: float
) -> tuple[StepOutputs, Ending]:
    """The shortfall becomes one for each path that ever breaks the constraint, which holds from t_1 on."""
    counts = as_traced(Node("constant", 1, (), (np.arange(max(steps, 2)) > 0)[:, None].astype(float)))
    following = chosen(chosen(counts, _breaks(outputs.shortfall, stopped), 0.0), 1.0, broken)
    ever = chosen(_breaks(end.shortfall, stopped), 1.0, broken)
    outputs = _with_flag(outputs._replace(shortfall=constant(np.zeros(1))), following)
    return outputs, end._replace(shortfall=lift(ever * (1 / h)).node)
