"""Teaching a network a rule. The network steers, and learns what the rule would do wherever that leads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.methods.calibration import starting_map
from sddenet.model.traced import Model
from sddenet.model.variants import variant
from sddenet.policies.policy import Policy
from sddenet.policies.scaling import Standardiser
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError
from sddenet.tracing.array import join
from sddenet.tracing.graph import Graph, Node, constant
from sddenet.tracing.outputs import StepOutputs
from sddenet.tracing.slopes import as_traced, detached

from .workshop import Workshop

LESSONS = 300, 600, 1200, 2400  # iterations
SOFT = 0.1  # of a control's scale: the loss is the distance, rounded off below this
CLOSE = 0.02  # of the rule's gain over the best constant: a pupil this near has learned enough


def observation_of(model: Model, policy: Policy) -> Any:
    return join([as_traced(node) for node in policy.observation(model).outputs])


def scaled_for(workshop: Workshop, fresh: Policy, rule: Graph, scales: Array, clipped: bool) -> Policy:
    """The untrained network, in the units of the rule's own paths."""
    model = workshop.model
    paths = workshop.pilot.record(Graph([*rule.outputs, observation_of(model, fresh).node]))
    finite = np.isfinite(paths.inputs).all(axis=2)
    if not finite.any():
        raise DivergenceError(f"The rule to start from has no finite control. {REMEDY}")
    controls, seen = paths.u[finite], paths.inputs[finite][:, model.m :]
    mean = np.clip(controls.mean(axis=0), fresh.outputs.low, fresh.outputs.high)
    outputs = starting_map(fresh, mean, np.maximum(controls.std(axis=0), scales), clipped)
    return replace(fresh, inputs=Standardiser.of(seen), outputs=outputs)


def taught(workshop: Workshop, pupil: Policy, rule: Graph, scales: Array, lesson: int) -> Policy:
    """No gradient passes through the state, so each step is a plain regression."""
    model, zero = workshop.model, constant(np.zeros(1))
    wanted = np.clip(as_traced(detached(rule.outputs[0])), pupil.outputs.low, pupil.outputs.high)
    error = (as_traced(Node("input", model.m, (), "u")) - wanted) / scales
    cost = np.sum(np.sqrt(SOFT**2 + error**2)).node
    step = StepOutputs.of(model.step).detached()._replace(cost=cost, shortfall=zero).graph()
    lessons = variant(model, step=step, terminal=Graph([zero, zero]), sign=1.0, feedback=False)
    return workshop.descend(lessons, pupil, LESSONS[lesson], None)


def has_learned(pupil_loss: float, rule_loss: float, constant_loss: float) -> bool:
    return pupil_loss <= rule_loss + CLOSE * min(abs(constant_loss - rule_loss), abs(rule_loss))
