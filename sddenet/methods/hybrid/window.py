"""A problem with delay as one without: its state is a row that holds the window of the past and the delay terms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sddenet.model.delays import Signal
from sddenet.model.step import flattened, shaped
from sddenet.model.traced import Model
from sddenet.policies.staged import LARGEST_TERMINAL
from sddenet.tracing.interpret import STEPS
from sddenet.tracing.terms import FOREVER, STATE, Term, unique

LARGEST = 600  # numbers in a row


class _Known(Signal):
    """A signal whose past is already worked out."""

    known: list[tuple[Term, Any]]

    def read(self, term: Term) -> Any:
        if term == Term("u", "lag", 0):
            return self.copy()
        unused = np.full(term.size(self.size), np.nan)  # a term that is read but never used is not in the row
        return next((value for known, value in self.known if known.same_sum(term, self.h)), unused).copy()


def _whole_past(signal: str, steps: int, components: int) -> Term:
    """The `steps` values before the current one, latest first."""
    size, current = steps * components, int(signal == "x")
    weights = (
        np.eye(size, size + current * components, current * components).reshape(size, -1, components).swapaxes(0, 1)
    )
    return Term(signal, "weighted", steps, weights=np.ascontiguousarray(weights)[None])


class Window:
    """A row holds `terms`: x, its past, the control's past, and every delay term. Methods take one traced row."""

    def __init__(self, model: Model) -> None:
        self.model = model
        read = [*model.terms, *(model.observe.terms if model.observe else [])]
        if any(term.source or term.on_path or term.reads_control for term in read):
            raise ValueError(
                f"{model.name} reads the past of an expression, a delay that depends on the state, or the control less "
                "than a step ago. Hybrid-Now's window holds only sums of earlier points. Use the global method."
            )
        reach = {name: max([0, *(term.steps for term in read if term.signal == name)]) for name in "xu"}
        size = sum(reach[name] * model.components(name) for name in "xu")
        size += sum(model.term_size(term) for term in unique(read))
        if size > LARGEST:
            raise ValueError(
                f"With its window of the past, the state of {model.name} has {size:,} numbers, and Hybrid-Now takes "
                f"up to {LARGEST:,}. Use fewer steps, or the global method."
            )
        if model.m + model.noises > LARGEST:
            raise ValueError(f"Hybrid-Now takes up to {LARGEST:,} controls and noises together. Use the global method.")
        self.pasts = [_whole_past(name, reach[name], model.components(name)) for name in "xu" if reach[name]]
        self.terms = unique([STATE, *self.pasts, *read])
        self.ends = np.cumsum([0, *(model.term_size(term) for term in self.terms)]).tolist()
        self.size = self.ends[-1]
        self.fade = math.exp(-model.members.discount * model.h)  # what the next step's value is worth now
        graphs = [model.step, model.terminal, *([model.observe] if model.observe else [])]
        self.may_jump = any(node.op in STEPS for graph in graphs for node in graph.nodes)
        self._kernels: dict[Any, Any] = {}

    def _signal(self, name: str, current: Any, row: Any, k: int | None) -> _Known:
        """Without a step k, only terms whose weights never change can be read."""
        node = None if current is None else current.node
        signal = _Known(name, self.model.components(name), self.model.h, node, self._kernels)
        signal.known = [
            (term if k is None else term.at(k), row[a:b])
            for term, a, b in zip(self.terms, self.ends, self.ends[1:], strict=False)
        ]
        return signal

    def _x(self, row: Any, k: int | None) -> _Known:
        return self._signal("x", row[: self.model.n], row, k)

    def terminal(self, row: Any, k: int) -> Any:
        """The terminal cost, were step k the horizon."""
        value = shaped(self.model.problem.terminal(self._x(row, None)), 1, "")[0]
        limit, otherwise = (np.inf, np.nan) if k == self.model.steps else (LARGEST_TERMINAL, 0.0)
        return np.where(abs(value) < limit, value, otherwise)  # one form at all steps, so one kernel

    def for_actor(self, row: Any, k: int) -> Any:
        model = self.model
        if model.observe is None:
            return row[: self.size]
        return flattened(model.problem.observe(model.times[k], self._x(row, k), self._signal("u", None, row, k)))

    def _next_value(self, term: Term, before: Any, points: Any) -> Any:
        """A term one step on, from its value now and its signal's points then, latest first."""
        h = self.model.h
        if term.kind == "lag" and term.plain:
            return points[term.steps - (term.signal == "u")]
        if term.steps == FOREVER:
            fade, newest = term.recursion(h)
            return fade * before + newest @ points[: len(newest)]
        if any(term.same(past) for past in self.pasts):
            return points[int(term.signal == "x") :][: term.steps].ravel()
        weights = term.point_weights(h)
        if weights.ndim == 1:
            return weights @ points[: len(weights)]
        return weights.swapaxes(0, 1).reshape(weights.shape[1], -1) @ points[: len(weights)].ravel()

    def step(self, row: Any, control: Any, noise: Any, k: int) -> tuple[Any, Any, Any]:
        """The next row, the step's cost, where lower is better, and its penalty, at their worth at step k."""
        model, t = self.model, self.model.times[k]
        x, u = self._x(row, k), self._signal("u", control, row, k)
        parts = {"x": [model.next_state(t, x, u, noise), x.copy()], "u": [control]}
        for past in self.pasts:
            parts[past.signal].append(x.read(past))
        points = {name: np.concatenate(part).reshape(-1, self.model.components(name)) for name, part in parts.items()}
        following = np.concatenate(
            [
                self._next_value(term.at(k + 1), before, points[term.signal])
                for term, (_, before) in zip(self.terms, x.known, strict=True)
            ]
        )
        cost = model.sign * model.h * shaped(model.problem.running(t, x, u), 1, "")[0]
        then = model.times[k + 1] if k + 1 < model.steps else model.horizon
        penalty = model.step_penalty(then, self._x(following, k + 1))
        return following, cost, penalty if self.fade == 1 else penalty / self.fade**k  # it is not discounted
