"""How much each step counts: a discount, and the part of a stationary problem's window that stands for all time."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.graph import Node, constant
from sddenet.tracing.outputs import StepOutputs

from .events import Ending
from .members import Members

RUN_IN = 1 / 3  # the share of a stationary window in which the paths forget their start


class Weights(NamedTuple):
    steps: Array  # of each step's cost
    end: float  # of the terminal cost
    shortfalls: bool  # whether the constraint at the end of a step is weighted as the step is


def run_in(steps: int) -> int:
    return math.floor(RUN_IN * steps)


def _discounts(members: Members, steps: int, h: float) -> Array:
    return np.exp(-members.discount * h * np.arange(steps))


def over_span(members: Members, span: range, steps: int, h: float) -> Weights:
    """For a stationary problem: the mean over these steps alone, or their part of the discounted total."""
    counted = np.zeros(steps)
    counted[span.start : span.stop] = 1.0
    return Weights(
        counted * _discounts(members, steps, h) if members.discount else counted / (len(span) * h), 0.0, True
    )


def usual(members: Members, steps: int, h: float) -> Weights | None:
    """None if all are one. A stationary problem's mean after the run-in also stands for what follows the window."""
    if not members.stationary:
        end = math.exp(-members.discount * h * steps)
        return Weights(_discounts(members, steps, h), end, False) if members.discount else None
    settled = range(run_in(steps), steps)
    if not members.discount:
        return over_span(members, settled, steps, h)
    weights = _discounts(members, steps, h)
    if not members.stop:
        beyond = math.exp(-members.discount * h * steps) / -math.expm1(-members.discount * h)
        weights[settled.start :] += beyond / len(settled)
    return Weights(weights, 0.0, True)


def _times(node: Node, weights: Array) -> Node:
    return Node("multiply", 1, (node, Node("constant", 1, (), np.reshape(weights, (-1, 1)).astype(float))))


def weighted(outputs: StepOutputs, end: Ending, weights: Weights | None) -> tuple[StepOutputs, Ending]:
    """The same nodes under new ones, so that whatever is known of those still holds."""
    if weights is None:
        return outputs, end
    outputs = outputs._replace(cost=_times(outputs.cost, weights.steps))
    end = end._replace(cost=_times(end.cost, np.array(weights.end)) if weights.end else constant(np.zeros(1)))
    if weights.shortfalls and not outputs.shortfall.fixed:
        outputs = outputs._replace(shortfall=_times(outputs.shortfall, np.append(0.0, weights.steps[:-1])))
        end = end._replace(shortfall=_times(end.shortfall, weights.steps[-1]))
    return outputs, end
