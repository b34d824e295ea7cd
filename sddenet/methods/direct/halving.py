"""The same problem with half the time step."""

from __future__ import annotations

from sddenet.model.members import CONSTRUCTORS
from sddenet.model.parameters import names_read, rebuilt
from sddenet.model.problem import Problem
from sddenet.model.traced import Model
from sddenet.tracing.terms import Term


def _weighted_steps(terms: list[Term], signal: str) -> list[int]:
    return sorted(term.steps for term in terms if (term.signal, term.kind) == (signal, "weighted") and term.steps > 1)


def _shrinks(terms: list[Term], finer: list[Term]) -> bool:
    """Whether a weighted sum covers no more steps on the finer grid, and so less time."""
    reaches = ((_weighted_steps(terms, signal), _weighted_steps(finer, signal)) for signal in "xu")
    return any(new <= old for before, after in reaches for old, new in zip(before[::-1], after[::-1], strict=False))


def with_half_step(model: Model) -> Problem:
    problem = model.problem
    if isinstance(getattr(type(problem), "steps", None), property):
        raise ValueError(f"{model.name} derives `steps`, so it cannot be doubled. Train a finer problem yourself.")
    if model.members.transition and "steps" not in names_read(problem, ["transition", *CONSTRUCTORS]):
        raise ValueError(
            f"The `transition` of {model.name} does not read `self.steps`, so twice the steps would be another "
            "problem. Work its time step out from `self.horizon / self.steps`, or leave out the half step."
        )
    finer = Model(rebuilt(problem, {"steps": 2 * problem.steps}))
    if _shrinks(model.read, finer.read):
        raise ValueError(
            f"With half the step, a delay of {model.name} gets shorter, so it would be another problem. The weights "
            "of `weighted` go by steps: work them out from `self.steps`, or use `lag` or `integral`, which go by time."
        )
    return finer.problem
