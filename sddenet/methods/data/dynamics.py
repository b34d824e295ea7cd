"""A problem's next state as a graph, and that graph's values at every observed transition at once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.model.delays import traced_signal
from sddenet.model.recorder import Recorder
from sddenet.model.step import euler, noise_shock, shaped
from sddenet.model.traced import Model
from sddenet.model.trajectory import Trajectory
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Node, constant, ordered
from sddenet.tracing.interpret import node_value
from sddenet.tracing.terms import FOREVER, Term
from sddenet.tracing.trace import record

NOISE, TIME = "noise", "time"
LINEAR = "positive", "negative", "add", "subtract", "view", "join", "sum"
KEPT_TERMS = 16


def traced_step(model: Model, problem: Any, steps: int | None) -> Node:
    """The next state of a `problem` that differs from the model's in its parameters, over so many steps.

    Without `steps`, each method is called just once, with t as an input of the graph. Not every method allows that.
    """
    recorder, n = Recorder(model.n, model.m, model.noises, model.h, timeless=False), model.n

    def traced(method: Any, call: Callable[..., Any]) -> Traced:
        def state(*arguments: Any) -> Any:
            return shaped(call(*arguments), n, f"shape ({n},), as state_dim = {n}")

        def at_any_time() -> Any:
            t, noise = Traced(Node("input", 1, (), TIME), ()), Node("input", model.noises, (), NOISE)
            return state(t, recorder.x(), traced_signal("u", model.m, model.h, True, {}), Traced(noise, (noise.size,)))

        if steps is None:
            return Traced(record(method, at_any_time)[0][-1], (n,))
        return Traced(recorder.record(method, state, np.arange(steps) * model.horizon / model.steps), (n,))

    if model.members.transition:
        return traced(problem.transition, lambda t, x, u, noise: problem.transition(t, x, u, noise.copy())).node
    drift = traced(problem.drift, lambda t, x, u, noise: problem.drift(t, x, u))
    shock = traced(problem.diffusion, lambda t, x, u, noise: noise_shock(problem.diffusion(t, x, u), noise, n))
    following: Node = euler(recorder.x(), model.h, drift, shock).node
    return following


def terms_of(following: Node) -> list[Term]:
    return [node.detail for node in ordered([following]) if node.op == "term"]


def reach_of(following: Node) -> int:
    """The steps of the past that it reads. An infinite memory makes do with whatever there is."""
    reads = (read for term in terms_of(following) for read in term.reads())
    return max([0, *(read.steps for read in reads if read.steps != FOREVER)])


def reads_input(following: Node, name: str) -> bool:
    return any(node.op == "input" and node.detail == name for node in ordered([following]))


def noise_part(following: Node) -> Node | None:
    """The part that is proportional to the noise, or None if the next state is not linear in that."""
    parts: dict[Node, Node] = {}
    for node in ordered([following]):
        noisy = [arg in parts for arg in node.args]
        if node.op == "input" and node.detail == NOISE:
            parts[node] = node
        elif not any(noisy):
            continue
        elif node.op in LINEAR or (node.op == "where" and not noisy[0]):
            kept = node.args[: node.op == "where"]
            rest = (parts.get(arg) or constant(np.zeros(arg.size)) for arg in node.args[len(kept) :])
            parts[node] = replace(node, args=(*kept, *rest))
        elif (node.op in ("multiply", "matmul") and not all(noisy)) or (node.op == "divide" and not noisy[1]):
            parts[node] = replace(node, args=tuple(parts.get(arg, arg) for arg in node.args))
        else:
            return None
    return parts.get(following) or constant(np.zeros(following.size))


class Transitions:
    """Some of a trajectory's steps: those that are `used`, a mask of (paths, steps)."""

    def __init__(self, model: Model, path: Trajectory, used: Array) -> None:
        self.model, self.path, self.used, self.steps = model, path, used, range(used.shape[1])
        self.count, self.following = int(used.sum()), path.states[:, path.start + 1 :][used]
        self.current = path.states[:, path.start : -1][used]
        self._times = (np.arange(used.shape[1]) * model.horizon / model.steps)[:, None]
        self._terms: list[tuple[Term, Array]] = []

    def where(self, kept: Array) -> Transitions:
        """Those that are `kept`, a mask with an entry for each of these."""
        used = self.used.copy()
        used[self.used] = kept
        return Transitions(self.model, self.path, used)

    def after(self, first: int) -> Transitions:
        """Those from this step on."""
        return Transitions(self.model, self.path, self.used & (np.arange(len(self.steps)) >= first))

    def place(self, index: int) -> str:
        """Of the row that a transition starts from, in the data."""
        path, step = np.argwhere(self.used)[index]
        return f"row {self.path.start + step}" + (f" of path {path}" if len(self.used) > 1 else "")

    def _read(self, node: Node) -> Array:
        return np.asarray(self.path.over(node, self.steps, 0, **{TIME: self._times})[self.used])

    def _leaf(self, node: Node) -> Array:
        """Most delay terms are the same for all values of the parameters, and are kept."""
        if node.op != "term":
            return node.detail if node.fixed else self._read(node)
        place = next((i for i, (term, _) in enumerate(self._terms) if term.same(node.detail)), None)
        entry = (node.detail, self._read(node)) if place is None else self._terms.pop(place)
        self._terms = [entry, *self._terms[:KEPT_TERMS]]
        return entry[1]

    def functions(self, *outputs: Node) -> list[Callable[[Array], Array]]:
        """Each from the noise to the output, both (transitions or 1, size). The rest is worked out once."""
        known: dict[Node, Array] = {}
        for node in ordered(outputs):
            if not node.args and not (node.op == "input" and node.detail == NOISE):
                known[node] = self._leaf(node)
            elif node.args and all(arg in known for arg in node.args):
                args = [known[arg] for arg in node.args]
                known[node] = self._read(node) if node.op == "mean" else _operation(node, args)
            elif node.op == "mean":
                raise ValueError(f"{self.model.name} takes sd.mean of its noise, which a fit cannot follow.")

        def function(output: Node) -> Callable[[Array], Array]:
            noisy = [node for node in ordered([output]) if node not in known]

            def value(noise: Array) -> Array:
                found = known.copy()
                for node in noisy:
                    found[node] = _operation(node, [found[arg] for arg in node.args]) if node.args else noise
                return found[output]

            return value

        return [function(output) for output in outputs]

    def values(self, output: Node, noise: float = 0.0) -> Array:
        found = self.functions(output)[0](np.full((1, self.model.noises), noise))
        return np.broadcast_to(found, (self.count, output.size))

    def allows_open_time(self, problem: Any, following: Node) -> bool:
        """Whether the problem's step comes out the same with t as an input as it does when traced at every time."""
        with suppress(TypeError, ValueError, AttributeError):
            opened = traced_step(self.model, problem, None)
            one, other = (self.values(node, 0.1) - self.current for node in (opened, following))
            return bool(np.allclose(one, other, rtol=1e-9, atol=0.0, equal_nan=True))
        return False


def _operation(node: Node, args: list[Array]) -> Array:
    with np.errstate(all="ignore"):  # as in the unused branch of a `where`
        if node.op == "interp" and (len(args[1]) > 1 or len(args[2]) > 1):  # its knots change with the step
            rows = (np.broadcast_to(arg, (max(map(len, args)), arg.shape[1])) for arg in args)
            return np.array([np.interp(*row) for row in zip(*rows, strict=True)])
        return node_value(node, args, 0)
