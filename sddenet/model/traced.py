"""A problem, checked and traced: its grid, its bounds and the graphs of its equations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.errors import blaming
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Graph, Node, constant, signals
from sddenet.tracing.terms import STATE, Term, unique
from sddenet.tracing.trace import trace

from .delays import Signal
from .parameters import check_spelling
from .problem import Problem, Recursion, Statement
from .step import Rule, euler, flattened, noise_shock, shaped


def _bound(side: Any, default: float, size: int) -> Array:
    values = [default if value is None else value for value in np.broadcast_to(np.array(side, object), size)]
    return np.array(values, float)


class Model:
    """Everything that the engine needs to know about a problem. Building one compiles nothing."""

    def __init__(self, problem: Problem) -> None:
        if not isinstance(problem, Problem):
            hint = f" Create one with {problem.__name__}()." if isinstance(problem, type) else ""
            hint = " A PDE is solved with `sddenet solve` or sd.solve." if isinstance(problem, Statement) else hint
            raise TypeError(f"Expected an instance of a subclass of sddenet.Problem, not {problem!r}.{hint}")
        check_spelling(problem, Problem)
        self.problem, self.name = problem, type(problem).__name__
        for name in "horizon", "steps":
            if not hasattr(problem, name):
                raise ValueError(f"{self.name} has no `{name}`. Give it `horizon` and `steps`, which set the grid.")
        for name in Problem._methods:
            member = getattr(problem, name)
            if not callable(member) and member is not getattr(Problem, name):
                raise TypeError(
                    f"{self.name}.{name} must be a method, not {repr(member)[:60]}. "
                    "If it is a parameter of your own, give it another name."
                )
        self.horizon = checks.number("horizon", problem.horizon, 0, strict=True)
        self.steps = checks.whole("steps", problem.steps, 1, limits.STEPS)
        self.n = checks.whole("state_dim", problem.state_dim, 1, limits.DIMENSION)
        self.m = checks.whole("control_dim", problem.control_dim, 1, limits.DIMENSION)
        noises = self.n if problem.noise_dim is None else problem.noise_dim
        self.noises = checks.whole("noise_dim", noises, 1, limits.DIMENSION)
        if not isinstance(problem.maximize, bool | np.bool_):
            raise TypeError(f"maximize must be True or False, not {problem.maximize!r}.")
        self.sign = -1.0 if problem.maximize else 1.0
        self.h = self.horizon / self.steps
        self.times = np.arange(self.steps + 1) * self.horizon / self.steps
        self.low, self.high = self._bounds()
        if problem.constraint is not None and problem.penalty is None:
            raise ValueError(f"{self.name} has a `constraint` but no `penalty`, the cost of a unit of violation.")
        self.penalty = checks.number("penalty", problem.penalty or 0.0, 0)
        self.state_names = self._names("state_names", "x", self.n)
        self.control_names = self._names("control_names", "u", self.m)
        self._kernels: dict[Any, Any] = {}
        self._rules: dict[Any, Graph] = {}
        self._trace()

    def _bounds(self) -> tuple[Array, Array]:
        given = self.problem.control_bounds
        try:
            low, high = (None, None) if given is None else given
            low, high = _bound(low, -math.inf, self.m), _bound(high, math.inf, self.m)
        except (TypeError, ValueError):
            raise ValueError(
                f"control_bounds must be (low, high), each a number or {self.m} numbers, not {given!r}."
            ) from None
        if not (np.all(low <= high) and np.all(low < math.inf) and np.all(high > -math.inf)):
            raise ValueError(f"control_bounds is (low, high), and leaves no value between {low} and {high}.")
        if self.m == 2 and np.all(low == high) and low[0] < low[1]:
            raise ValueError(
                f"control_bounds is (lows, highs), not a pair for each control. Write {tuple(low.tolist())}."
            )
        return low, high

    def _names(self, member: str, symbol: str, count: int) -> list[str]:
        given = getattr(self.problem, member)
        if given is None:
            return [symbol] if count == 1 else [f"{symbol}{i + 1}" for i in range(count)]
        names = [given] if isinstance(given, str) else [str(name) for name in given]
        if len(names) != count:
            raise ValueError(f"{member} has {len(names)} names for {count} components.")
        return names

    def _x(self) -> Signal:
        return Signal("x", self.n, self.h, Node("term", self.n, (), STATE), self._kernels)

    def _noise(self) -> Traced:
        return Traced(Node("input", self.noises, (), "noise"), (self.noises,))

    def trace(self, method: Any, finish: Callable[[Any], Any], *, acting: bool = True) -> Node:
        """Trace `method(t, x, u)` over the grid; a policy is not `acting` yet when it is called."""

        def call(t: float) -> Any:
            current = Node("input", self.m, (), "u") if acting else None
            u = Signal("u", self.m, self.h, current, self._kernels)
            if acting and isinstance(self.problem, Recursion):
                return finish(method(t, self._x(), u, self._noise()))
            return finish(method(t, self._x(), u))

        return trace(method, call, self.times[:-1])

    def _shortfall(self, t: float, x: Any) -> Any:
        margins = flattened(self.problem.constraint(t, x))
        if margins.boolean and margins.size:
            raise TypeError("it returned a comparison, and must return margins that should be ≥ 0: for x ≥ 1, x - 1.")
        return np.sum(np.maximum(-margins, 0.0))

    def _violation(self, times: Any) -> Node:
        method = self.problem.constraint
        if method is None:
            return constant(np.zeros(1))
        return trace(method, lambda t: self._shortfall(t, self._x()), times)

    def _dynamics(self) -> tuple[list[Node], Node]:
        """The problem's own equations of motion, and the next state."""
        problem, vector = self.problem, f"shape ({self.n},), as state_dim = {self.n}"
        if isinstance(problem, Recursion):
            return [], self.trace(problem.transition, lambda value: shaped(value, self.n, vector))
        drift = self.trace(problem.drift, lambda value: shaped(value, self.n, vector))
        shock = self.trace(problem.diffusion, lambda value: noise_shock(value, self._noise(), self.n))
        return [drift, shock], euler(self._x(), self.h, Traced(drift, (self.n,)), Traced(shock, (self.n,))).node

    def _trace(self) -> None:
        problem, one = self.problem, "one number. Add the components up with np.sum"
        motion, following = self._dynamics()
        running = self.trace(problem.running, lambda value: shaped(value, 1, one))
        # The constraint holds from t_1 on, so its first row is never used.
        violation = self._violation(np.maximum(self.times[:-1], self.times[1]))
        self.step = Graph([running, violation, following], f"A step of {self.name}")
        self.equations = [running, violation, *motion]  # as the user wrote them
        final = trace(problem.terminal, lambda t: shaped(problem.terminal(self._x()), 1, one), [self.horizon])
        self.terminal = Graph([final, self._violation([self.horizon])], f"{self.name}.terminal")
        self.terms = unique([STATE, *Graph(self.equations, self.name).terms, *self.step.terms, *self.terminal.terms])
        self.observe = None
        if problem.observe is not None:
            self.observe = Graph([self.trace(problem.observe, flattened, acting=False)], f"{self.name}.observe")
        read = self.terms + (self.observe.terms if self.observe else [])
        self.reach = max(term.steps for term in read)
        self.history_steps = self.reach
        if problem.history_length is not None:
            self.history_steps = checks.whole_steps("history_length", problem.history_length, self.h, limits.STEPS)
        self.control_steps = max(self.history_steps, self.reach, 1)

    def next_state(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        """The step that `self.step` holds, on any signals."""
        shock = noise_shock(self.problem.diffusion(t, x, u), noise, self.n)
        return euler(x.copy(), self.h, shaped(self.problem.drift(t, x, u), self.n, ""), shock)

    def step_penalty(self, t: float, x: Any) -> Any:
        """What the constraint adds to the cost at time t, on any signal."""
        return 0.0 if self.problem.constraint is None else self.penalty * self.h * self._shortfall(t, x)

    def components(self, signal: str) -> int:
        return self.n if signal == "x" else self.m

    def term_size(self, term: Term) -> int:
        return term.size(self.components(term.signal))

    def rule(self, rule: Rule) -> Graph:
        """The graph of a hand-written policy `(t, x, u) -> control`."""
        key = id(getattr(rule, "__func__", rule)), id(getattr(rule, "__self__", None))
        if key not in self._rules:
            shape = f"shape ({self.m},), as control_dim = {self.m}"
            control = self.trace(rule, lambda v: shaped(v, self.m, shape), acting=False)
            self._rules[key] = Graph([control], "The policy")
            self._kernels[key] = rule  # keeps the ids alive
        return self._rules[key]

    def past_controls(self, count: int) -> Array:
        """The controls over the `count` steps before time 0, oldest first; constant before `control_steps`."""
        return self._control_history[np.maximum(np.arange(-count, 0), -self.control_steps)]

    @cached_property
    def _control_history(self) -> Array:
        method, shape = self.problem.control_history, f"a number or shape ({self.m},)"
        with blaming(method):
            times = np.arange(-self.control_steps, 0) * self.h
            return np.array([shaped(checks.real_array("its result", method(t)), self.m, shape).value for t in times])

    def require_control(self) -> None:
        """Refuse to train if no gradient leads from the objective to the control."""
        running, violation, following = self.step.outputs
        scored = signals([running, self.terminal.outputs[0], *([violation] if self.penalty else [])], self.steps)
        if "u" not in scored and not ("x" in scored and "u" in signals([following], self.steps)):
            raise ValueError(
                f"No control affects the objective of {self.name}, so there is nothing to train. "
                "Use u in `running`, or in `drift` or `diffusion` with x in `running` or `terminal`. "
                "Comparisons and np.sign pass no gradient, and neither does a lag as long as the horizon."
            )
