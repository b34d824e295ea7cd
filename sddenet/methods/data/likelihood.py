"""A problem's likelihood on observed transitions, as a function of its unknowns, and where there is none."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.graph import Node, ordered
from sddenet.tracing.terms import Expression

from .density import Gaussian, Step, pivots
from .dynamics import Transitions, reach_of, traced_step
from .scoring import Maximum, Scoring
from .unknowns import Unknowns

NOT_ONE_TO_ONE = (
    "The `transition` of {} clips its noise, or gives the same state for different noises, so its steps have no "
    "density. Fit a subclass whose `transition` lacks the clip, on stretches of the data that stay clear of it."
)


def _nudged(values: Array) -> Array:
    return np.where(values == 0, 1e-3, 1.001 * values)


def _noisy_share(step: Step) -> float:
    return float(pivots(step.at_rest().covariance).mean())


class Likelihood:
    """Of the `components` that have noise of their own, on the transitions where they have it at the first guess."""

    def __init__(self, unknowns: Unknowns, transitions: Transitions, start: Array) -> None:
        self.unknowns, self.model = unknowns, transitions.model
        self._steps: int | None = len(transitions.steps)
        following = self.graph(start)
        nearby = self.defined_graph(_nudged(start)) or following  # a first guess of zero can hide a term
        self.reads_time = Expression(tuple(ordered([nearby]))).varies
        problem = unknowns.problem_at(start if nearby is following else _nudged(start))
        if transitions.allows_open_time(problem, nearby):
            self._steps = None
        step, other = Step(following, transitions), Step(nearby, transitions)
        self.start = start
        if _noisy_share(other) > _noisy_share(step):  # as with a first guess of zero for a deviation
            self.start, step = np.where(start == 0, _nudged(start), start), other
        residuals, covariance = step.at_rest()
        finite = np.isfinite(residuals).all(axis=1) & np.isfinite(covariance).all(axis=(1, 2))
        if not finite.all():
            self._refuse_row(transitions, int(finite.argmin()), "is not finite")
        own = np.broadcast_to(pivots(covariance), residuals.shape)
        self.components = np.flatnonzero(own.mean(axis=0) >= own.mean(axis=0).max() / 2)
        if not own.any():
            raise ValueError(
                f"{self.model.name} has no noise at these values of its parameters, so it has no likelihood. "
                "Give it some, with a deviation that is fitted too."
            )
        if not step.linear and len(self.components) != self.model.noises:
            raise ValueError(
                f"The `transition` of {self.model.name} is not linear in its {self.model.noises} noises, and they move "
                f"only {len(self.components)} of the state's components apart, so the states do not show what they "
                "were. Use as many noises as that, or let them enter linearly."
            )
        noisy = pivots(covariance[:, self.components[:, None], self.components]).all(axis=1)
        if not step.linear and not noisy.all() and step.folds(self.components):
            raise ValueError(NOT_ONE_TO_ONE.format(self.model.name))
        self.transitions = transitions.where(np.broadcast_to(noisy, transitions.count))
        self.noiseless = transitions.count - self.transitions.count

    def _refuse_row(self, transitions: Transitions, index: int, cause: str) -> None:
        raise ValueError(
            f"At {transitions.place(index)} of data, where the state is {transitions.current[index]}, the step of "
            f"{self.model.name} {cause}. Check the data's units and columns, and the first guesses."
        )

    def graph(self, point: Array) -> Node:
        return traced_step(self.model, self.unknowns.problem_at(point), self._steps)

    def defined_graph(self, point: Array) -> Node | None:
        """None for values that the problem refuses, such as a negative delay."""
        with suppress(TypeError, ValueError):
            return self.graph(point)
        return None

    def with_past_for(self, *graphs: Node) -> Transitions:
        """The transitions whose past is in the data, as far as these steps read it."""
        reach = max(reach_of(graph) for graph in graphs)
        return self.transitions.after(reach - self.transitions.path.start)

    def require_density(self, point: Array, transitions: Transitions, at_maximum: bool = False) -> None:
        step = Step(self.graph(point), transitions)
        if step.linear:
            return
        unsolved = ~np.isfinite(step.solved(self.components)[0]).all(axis=1)
        if (at_maximum or unsolved.any()) and step.folds(self.components):
            raise ValueError(NOT_ONE_TO_ONE.format(self.model.name))
        if unsolved.any():
            self._refuse_row(transitions, int(unsolved.argmax()), "cannot lead to the next row under any noise")

    def maximum(
        self, transitions: Transitions, start: Array, low: Array, high: Array, rival: float | None = None
    ) -> Maximum | None:
        """None if there is no likelihood at the start."""

        def density(point: Array) -> Gaussian | None:
            graph = self.defined_graph(point)
            return Step(graph, transitions).gaussian(self.components) if graph else None

        if (here := density(start)) is None or here.log_likelihood() == -np.inf:
            return None
        return Scoring(density, low, high, abs(self.unknowns.start)).maximum(start, here, rival)

    def moves_other_components(self, point: Array, place: slice) -> bool:
        """Whether these unknowns change the step at all."""
        moved = point.copy()
        moved[place] = _nudged(point[place])
        graph, values = self.defined_graph(moved), self.transitions.values
        return graph is not None and not np.array_equal(values(graph, 0.1), values(self.graph(point), 0.1))
