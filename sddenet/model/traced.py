"""A problem, checked and traced: its grid, its bounds and the graphs of its equations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Graph, Node, constant, signals
from sddenet.tracing.terms import STATE, Term, unique
from sddenet.tracing.trace import trace
from sddenet.tracing.verify import Point, verify

from . import extent, trials
from .bounds import control_bounds
from .delays import Signal
from .drawing import draw_history, times_to_zero, unlike
from .parameters import check_spelling
from .problem import Problem, Recursion, Statement
from .step import Rule, euler, flattened, noise_shock, shaped
from .trajectory import Trajectory

Call = Callable[[float, Any, Any, Any], Any]  # (t, x, u, noise) -> what a method adds to the model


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
        self.low, self.high = control_bounds(problem.control_bounds, self.m)
        if problem.constraint is not None and problem.penalty is None:
            raise ValueError(f"{self.name} has a `constraint` but no `penalty`, the cost of a unit of violation.")
        self.penalty = checks.number("penalty", problem.penalty or 0.0, 0)
        self.state_names = self._names("state_names", "x", self.n)
        self.control_names = self._names("control_names", "u", self.m)
        self._kernels: dict[Any, Any] = {}
        self._rules: dict[Any, Graph] = {}
        self._unverified: list[tuple[Any, Node, Call, Array, int, bool]] = []
        self.examined: set[str] = set()  # the random methods that a sampler has found sound
        # See `variants` for these two.
        self.original, self.feedback = self, True
        self._trace()
        self.reach_back(self.read)
        self._verify()

    def is_default(self, name: str) -> bool:
        """Whether the problem leaves this method as it is in `Problem`."""
        method = getattr(self.problem, name)
        return getattr(method, "__func__", method) is getattr(Problem, name)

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

    def _traced_call(self, call: Call, acting: bool, t: float) -> Any:
        u = Signal("u", self.m, self.h, Node("input", self.m, (), "u") if acting else None, self._kernels)
        return call(t, self._x(), u, self._noise())

    def _record(self, method: Any, call: Call, times: Array, first: int = 0, acting: bool = True) -> Node:
        """Trace the call at these times, which belong to the steps from `first` on."""
        node = trace(method, partial(self._traced_call, call, acting), times)
        self._unverified.append((method, node, call, times, first, acting))
        return node

    def trace(self, method: Any, finish: Callable[[Any], Any], *, acting: bool = True) -> Node:
        """Trace `method(t, x, u)` over the grid; a policy is not `acting` yet when it is called."""
        noisy = acting and isinstance(self.problem, Recursion)

        def call(t: float, x: Any, u: Any, noise: Any) -> Any:
            return finish(method(t, x, u, noise) if noisy else method(t, x, u))

        return self._record(method, call, self.times[:-1], acting=acting)

    def _trials(self) -> list[trials.Trial]:
        rng, histories = np.random.default_rng(0), np.zeros((1, 1, self.n))
        with suppress(TypeError, ValueError):  # it is reported if it is drawn: arrays may be given in its place
            times = times_to_zero(self.history_steps, self.h)
            histories = draw_history(self.problem.history, times, self.n, rng, unlike(5, self.n, len(times)))
        found: list[trials.Trial] = []
        for i in range(trials.PATHS):
            path = Trajectory(self.h, self.steps, histories[i % len(histories)], self.past_controls(self.control_steps))
            with np.errstate(all="ignore"):
                found += trials.trials(path, self._motion, self.noises, (self.low, self.high), rng)
        return found

    def _verify(self) -> None:
        """Hold what has been traced to its results on real arrays. The library's own recursions need no check."""
        unverified, self._unverified = self._unverified, []
        if isinstance(self.problem, Recursion):
            return
        points = self._trials()
        for method, node, call, times, first, acting in unverified:
            for trial in points:
                if 0 <= trial.k - first < len(times):
                    t = times[trial.k - first]
                    real, traced = partial(call, t, *trial[1:]), partial(self._traced_call, call, acting, t)
                    verify(method, node, Point(trial.k - first, trial.leaves, real, traced))

    def _shortfall(self, t: float, x: Any) -> Any:
        margins = flattened(self.problem.constraint(t, x))
        if margins.boolean and margins.size:
            raise TypeError("it returned a comparison, and must return margins that should be ≥ 0: for x ≥ 1, x - 1.")
        return np.sum(np.maximum(-margins, 0.0))

    def _violation(self, times: Array, first: int) -> Node:
        method = self.problem.constraint
        if method is None:
            return constant(np.zeros(1))
        return self._record(method, lambda t, x, u, noise: self._shortfall(t, x), times, first)

    def _shock(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        return noise_shock(self.problem.diffusion(t, x, u), noise, self.n)

    def _dynamics(self) -> tuple[list[Node], Node]:
        """The problem's own equations of motion, and the next state."""
        problem, vector = self.problem, f"shape ({self.n},), as state_dim = {self.n}"
        if isinstance(problem, Recursion):
            return [], self.trace(problem.transition, lambda value: shaped(value, self.n, vector))
        drift = self.trace(problem.drift, lambda value: shaped(value, self.n, vector))
        shock = self._record(problem.diffusion, self._shock, self.times[:-1])
        return [drift, shock], euler(self._x(), self.h, Traced(drift, (self.n,)), Traced(shock, (self.n,))).node

    def _trace(self) -> None:
        problem, one = self.problem, "one number. Add the components up with np.sum"
        self._motion, following = self._dynamics()
        running = self.trace(problem.running, lambda value: shaped(value, 1, one))
        # The constraint holds from t_1 on, so its first row is never used.
        violation = self._violation(np.maximum(self.times[:-1], self.times[1]), 0)
        self.step = Graph([running, violation, following], f"A step of {self.name}")
        self.equations = [running, violation, *self._motion]  # as the user wrote them
        end = np.array([self.horizon]), self.steps
        final = self._record(problem.terminal, lambda t, x, u, noise: shaped(problem.terminal(x), 1, one), *end)
        self.terminal = Graph([final, self._violation(*end)], f"{self.name}.terminal")
        self.terms = unique([STATE, *Graph(self.equations, self.name).terms, *self.step.terms, *self.terminal.terms])
        self.observe = None
        if problem.observe is not None:
            self.observe = Graph([self.trace(problem.observe, flattened, acting=False)], f"{self.name}.observe")
        self.read = self.terms + (self.observe.terms if self.observe else [])
        self.reach = max(term.steps for term in self.read)
        self.history_steps = self.reach
        if problem.history_length is not None:
            self.history_steps = checks.whole_steps("history_length", problem.history_length, self.h, limits.STEPS)
        self.control_steps = max(self.history_steps, self.reach, 1)
        self._controls_known = self.control_steps  # the steps over which `control_history` is called

    def reach_back(self, terms: Iterable[Term], history_steps: int | None = None) -> None:
        """Lengthen the past as far as these terms would see it vary. Call it before sampling.

        A `history_length` is final. `history_steps` is the length of given histories, which replace the problem's.
        """
        problem, terms = self.problem, list(terms)
        if problem.history_length is not None or isinstance(problem, Recursion):
            return
        if history_steps is not None:
            self.history_steps = history_steps
        elif not self.is_default("history"):
            need = extent.Need.of(terms, "x", self.h)
            self.history_steps = extent.history_steps(problem.history, need, self.history_steps, self.h, self.n)
        if not self.is_default("control_history"):
            need, known = extent.Need.of(terms, "u", self.h), self._controls_known
            self._controls_known = extent.control_steps(problem.control_history, need, known, self.h, self.m)
            vars(self).pop("_control_history", None)
        self.control_steps = max(self.history_steps, self._controls_known)

    def next_state(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        """The step that `self.step` holds, on any signals."""
        shock = self._shock(t, x, u, noise)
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
            self._verify()
            self._rules[key] = Graph([control], "The policy")
            self._kernels[key] = rule  # keeps the ids alive
        return self._rules[key]

    def past_controls(self, count: int) -> Array:
        """The controls over the `count` steps before time 0, oldest first; constant before those that are read."""
        return self._control_history[np.maximum(np.arange(-count, 0), -self._controls_known)]

    @cached_property
    def _control_history(self) -> Array:
        return extent.controls_before(self.problem.control_history, self._controls_known, self.h, self.m)

    def require_control(self) -> None:
        """Refuse to train if no gradient leads from the objective to the control."""
        running, violation, following = self.step.outputs
        scored = signals([running, self.terminal.outputs[0], *([violation] if self.penalty else [])], self.steps)
        if "u" not in scored and not ("x" in scored and "u" in signals([following], self.steps)):
            raise ValueError(
                f"No control affects the objective of {self.name}, so there is nothing to train. "
                "Use u in `running`, or in `drift` or `diffusion` with x in `running` or `terminal`. "
                "A test for equality passes no gradient, and neither does a lag as long as the horizon. "
                "Comparisons pass one only in `train`'s default recipe."
            )
