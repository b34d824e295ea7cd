"""Changed copies of a model, which training solves on its way to the real one. They share its random paths.

A copy's `original` is the real one. Without `feedback`, no gradient passes through what the policy observes.
In one that is `differentiated`, the adjoint goes to the parameters, the history and the noise, and not to the weights.
"""

from __future__ import annotations

import copy
from typing import Any

from sddenet.tracing.graph import Node, smooth_args
from sddenet.tracing.influence import under_control
from sddenet.tracing.outputs import EXTRA
from sddenet.tracing.slopes import JUMPS
from sddenet.tracing.terms import unique

from .traced import Model


def variant(model: Model, **changes: Any) -> Model:
    changed = copy.copy(model)
    vars(changed).update(changes)
    changed.terms = unique([*model.terms, *(term for term in changed.step.terms if term != EXTRA)])
    return changed


def shortened(model: Model, steps: int) -> Model:
    """It ends early, and pays the terminal cost then."""
    return variant(model.over(steps), original=model.original)


def jumps_of(model: Model) -> tuple[list[Node], list[Node]]:
    """The comparisons and roundings that the control can change; then the tests for equality, which have no margin.

    Those that only combine or count others are left out.
    """
    nodes = [*model.step.nodes, *model.terminal.nodes]
    if not (found := [node for node in nodes if node.op in (*JUMPS, "equal", "not_equal")]):
        return [], []
    flags = under_control(model.step, nodes)
    smooth: set[Node] = set()  # those that vary continuously with the control
    for node in nodes:
        if flags[node].any() and (not node.args or not smooth.isdisjoint(smooth_args(node))):
            smooth.add(node)
    found = [node for node in found if not smooth.isdisjoint(node.args)]
    return [node for node in found if node.op in JUMPS], [node for node in found if node.op not in JUMPS]
