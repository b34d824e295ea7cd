"""White noise on what a policy observes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import join
from sddenet.tracing.graph import Node
from sddenet.tracing.outputs import sensor_noise
from sddenet.tracing.slopes import as_traced
from sddenet.tracing.terms import Term


def deviations_for(given: Array, size: int, what: str) -> Array:
    if given.size not in (1, size):
        raise ValueError(
            f"sensor_noise has {given.size} deviations, and {what} {size}. Give one for each, or one for all."
        )
    return np.broadcast_to(given, size)


def reads_state(term: Term) -> bool:
    return any(read.signal == "x" for read in term.reads())


def sensed(observation: Any, deviations: Array) -> Any:
    """The noise of each reading has rows of its own, up to the last one that has any."""
    count = int(np.flatnonzero(deviations).max(initial=-1)) + 1
    if not count:
        return observation
    noisy = observation[:count] + deviations[:count] * as_traced(sensor_noise(count))
    return np.concatenate([noisy, observation[count:]])


def sensed_terms(terms: Sequence[Node], given: Array) -> Node:
    """An observation made of delay terms. A policy knows its own controls exactly."""
    deviations = [
        deviations_for(given, node.size, "a term of x has") if reads_state(node.detail) else np.zeros(node.size)
        for node in terms
    ]
    return cast(Node, sensed(join([as_traced(node) for node in terms]), np.concatenate(deviations)).node)
