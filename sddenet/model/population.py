"""Members that interact: the mean over a population, and what a problem's use of it implies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from sddenet.support import checks, limits
from sddenet.tracing import recording
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Node, copied, ordered
from sddenet.tracing.parameters import parameters_in
from sddenet.tracing.terms import Expression, Term, unique


def mean(expression: Any) -> Any:
    """Inside a method of a problem or in a rule, the average over the path's population, component by component."""
    array = lift(expression)
    if not array.node.fixed:
        return Traced(Node("mean", array.size, (array.node,)), array.shape)
    if not recording.in_method():
        raise ValueError(
            "sd.mean averages over a population inside a problem's equations or a rule. For simulated paths, which "
            "lie in whole populations, use x.reshape(-1, population, *x.shape[1:]).mean(axis=1)."
        )
    return array.value


def means_in(outputs: Iterable[Node]) -> Iterator[Node]:
    """With those inside delay terms."""
    for node in ordered(outputs):
        if node.op == "mean":
            yield node
        elif node.op == "term":
            yield from means_in(part.output for part in (node.detail.source, node.detail.delay) if part)


def averages(outputs: Iterable[Node]) -> list[Term]:
    """Each mean as a term that a policy could observe. Those of the noise or of parameters that vary are left out."""
    terms = []
    for node in means_in(outputs):
        source = Expression(tuple(copied(ordered([node]))))
        noisy = any(part.op == "input" and part.detail != "u" for part in source.nodes)
        if not (noisy or any(parameters_in([node]))):
            terms.append(Term("u" if source.reads_control else "x", "lag", 0, source=source))
    return unique(terms)


def read_population(problem: Any, noises: int, has_means: bool) -> tuple[int, int]:
    """Its size, and how many noises its members share. Where nothing interacts, `population` is the problem's own."""
    name, size = type(problem).__name__, getattr(problem, "population", None)
    common = checks.whole("common_noise_dim", getattr(problem, "common_noise_dim", None) or 0, 0)
    if common > noises:
        raise ValueError(
            f"common_noise_dim = {common} counts the last of the noises, and {name} has only {noises}. Raise noise_dim."
        )
    if not (has_means or common):
        return 1, 0
    if size is None:
        what = "takes sd.mean" if has_means else "has common noise"
        raise ValueError(
            f"{name} {what}, and has no `population`. Set it to the number of members"
            f"{'; or for the mean of an array of one path, use np.mean' if has_means else ''}."
        )
    return checks.whole("population", size, 1, limits.POPULATION), common


def require_population(model: Any, cause: str) -> None:
    """Refuse means on a problem whose paths come one by one, unless it says that its population is one."""
    if model.population == 1 and getattr(model.problem, "population", None) != 1:
        raise ValueError(f"{cause}, and {model.name} has no members that interact. Give it a `population` and sd.mean.")
