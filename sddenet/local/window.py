"""A problem with delay as one without: its state is a row that holds the window of the past and the delay terms."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..model import STATE, Model, _flattened, noise_shock, shaped
from ..past import FOREVER, Term
from ..staged import finite_or_zero
from ..tracing.array import lift
from ..tracing.graph import unique
from ..tracing.record import Signal

LARGEST = 600  # numbers in a row


class _Known(Signal):
    """A signal whose past is already worked out."""

    known: list[tuple[Term, Any]]

    def _read(self, term: Term) -> Any:
        if term == Term("u", "lag", 0):
            return self.copy()
        unused = np.full(term.size(self.size), np.nan)  # a term that is read but never used is not in the row
        return next((value for known, value in self.known if known.same(term)), unused).copy()


def _whole_past(signal: str, steps: int, width: int) -> Term:
    """The `steps` values before the current one, latest first."""
    size, current = steps * width, int(signal == "x")
    weights = np.eye(size, size + current * width, current * width).reshape(size, -1, width).swapaxes(0, 1)
    return Term(signal, "weighted", steps, weights=np.ascontiguousarray(weights)[None])


class Window:
    """A row holds `terms`: x, its past, the control's past, and every delay term. Methods take one traced row."""

    def __init__(self, model: Model) -> None:
        self.model, self.widths = model, {"x": model.n, "u": model.m}
        read = [*model.terms, *(model.observe.terms if model.observe else [])]
        reach = {name: max([0, *(term.steps for term in read if term.signal == name)]) for name in "xu"}
        size = sum(reach[name] * self.widths[name] for name in "xu")
        size += sum(term.size(self.widths[term.signal]) for term in unique(read))
        if size > LARGEST:
            raise ValueError(
                f"With its window of the past, the state of {model.name} has {size:,} numbers, and Hybrid-Now takes "
                f"up to {LARGEST:,}. Use fewer steps, or the global method."
            )
        if model.m + model.noises > LARGEST:
            raise ValueError(f"Hybrid-Now takes up to {LARGEST:,} controls and noises together. Use the global method.")
        self.pasts = [_whole_past(name, reach[name], self.widths[name]) for name in "xu" if reach[name]]
        self.terms = unique([STATE, *self.pasts, *read])
        self.ends = np.cumsum([0, *(term.size(self.widths[term.signal]) for term in self.terms)]).tolist()
        self.size = self.ends[-1]
        self._kernels: dict[Any, Any] = {}

    def _signal(self, name: str, current: Any, row: Any, k: int | None) -> _Known:
        """Without a step k, only terms whose weights never change can be read."""
        node = None if current is None else current.node
        signal = _Known(name, self.widths[name], self.model.h, node, self._kernels)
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
        return value if k == self.model.steps else finite_or_zero(value)

    def for_actor(self, row: Any, k: int) -> Any:
        model = self.model
        if model.observe is None:
            return row[: self.size]
        return _flattened(model.problem.observe(model.times[k], self._x(row, k), self._signal("u", None, row, k)))

    def _next_value(self, term: Term, before: Any, points: Any) -> Any:
        """A term one step on, from its value now and its signal's points then, latest first."""
        h = self.model.h
        if term.kind == "lag":
            return points[term.steps - (term.signal == "u")]
        if term.steps == FOREVER:
            newest = Term(term.signal, "memory", 1, term.decay, term.rule).memory_weights(h, 0)
            return np.exp(-term.decay * h) * before + newest @ points[: len(newest)]
        if any(term.same(past) for past in self.pasts):
            return points[int(term.signal == "x") :][: term.steps].ravel()
        weights = term.memory_weights(h, 0) if term.weights is None else term.weights[0]
        if weights.ndim == 1:
            return weights @ points[: len(weights)]
        return weights.swapaxes(0, 1).reshape(weights.shape[1], -1) @ points[: len(weights)].ravel()

    def step(self, row: Any, control: Any, noise: Any, k: int) -> tuple[Any, Any, Any]:
        """The next row, the step's cost, where lower is better, and its penalty."""
        model, problem, t, n = self.model, self.model.problem, self.model.times[k], self.model.n
        x, u = self._x(row, k), self._signal("u", control, row, k)
        shock = noise_shock(lift(problem.diffusion(t, x, u)), noise, n)
        change = model.h * shaped(problem.drift(t, x, u), n, "") + shock
        parts = {"x": [x + change, x.copy()], "u": [control]}
        for past in self.pasts:
            parts[past.signal].append(x._read(past))
        points = {name: np.concatenate(part).reshape(-1, self.widths[name]) for name, part in parts.items()}
        following = np.concatenate(
            [
                self._next_value(term.at(k + 1), before, points[term.signal])
                for term, (_, before) in zip(self.terms, x.known, strict=True)
            ]
        )
        cost, penalty = model.sign * model.h * shaped(problem.running(t, x, u), 1, "")[0], 0.0
        if problem.constraint is not None:
            then = model.times[k + 1] if k + 1 < model.steps else model.horizon
            margins = _flattened(problem.constraint(then, self._x(following, k + 1)))
            penalty = model.penalty * model.h * np.sum(np.maximum(-margins, 0.0))
        return following, cost, penalty
