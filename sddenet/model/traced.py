"""A problem, checked and traced: its grid, its bounds and the graphs of its equations."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np

from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Graph, Node, constant, signals
from sddenet.tracing.outputs import StepOutputs
from sddenet.tracing.parameters import parameters_in
from sddenet.tracing.slopes import as_traced
from sddenet.tracing.terms import STATE, Term, unique

from . import controls, events, extent, sensors, trials, weighting
from .assembly import Equations, assembled
from .bounds import control_bounds, moving_bounds
from .conditioning import Tilts
from .drawing import draw_history, times_to_zero, unlike
from .family import Family
from .members import is_default, read_members
from .parameters import check_spelling
from .population import averages, means_in, read_population, require_population
from .problem import Problem, Statement
from .recorder import Recorder
from .sources import Sources
from .step import Rule, condition, euler, flattened, noise_shock, shaped
from .trajectory import Trajectory

log = logging.getLogger("sddenet")
LONGEST_RUN = 10**6  # steps of a stationary problem


def _checked_family(problem: Problem) -> Family:
    if not isinstance(problem, Problem):
        hint = f" Create one with {problem.__name__}()." if isinstance(problem, type) else ""
        hint = " A PDE is solved with `sddenet solve` or sd.solve." if isinstance(problem, Statement) else hint
        raise TypeError(f"Expected an instance of a subclass of sddenet.Problem, not {problem!r}.{hint}")
    check_spelling(problem, Problem)
    own_name = type(problem).__name__
    for name in "horizon", "steps":
        if not hasattr(problem, name):
            raise ValueError(f"{own_name} has no `{name}`. Give it `horizon` and `steps`, which set the grid.")
    family = Family(problem)
    for name in filter(vars(Problem).__contains__, Problem._methods):
        if name == "solution" and family.size:  # which may be a property that needs their values
            continue
        member = getattr(problem, name)
        if not callable(member) and member is not getattr(Problem, name):
            raise TypeError(
                f"{own_name}.{name} must be a method, not {repr(member)[:60]}. "
                "If it is a parameter of your own, give it another name."
            )
    if not isinstance(problem.maximize, bool | np.bool_):
        raise TypeError(f"maximize must be True or False, not {problem.maximize!r}.")
    return family


class Model:
    """Everything that the engine needs to know about a problem. Building one compiles nothing."""

    def __init__(self, problem: Problem) -> None:
        self.family = _checked_family(problem)
        self.problem, self.name, self.members = problem, type(problem).__name__, read_members(problem)
        self.horizon = checks.number("horizon", problem.horizon, 0, strict=True)
        self.steps = checks.whole("steps", problem.steps, 1, LONGEST_RUN if self.stationary else limits.STEPS)
        self.stated_steps = self.steps  # for which `noise` draws
        self.n = checks.whole("state_dim", problem.state_dim, 1, limits.DIMENSION)
        self.m = checks.whole("control_dim", problem.control_dim, 1, limits.DIMENSION)
        noises = self.n if problem.noise_dim is None else problem.noise_dim
        self.noises = checks.whole("noise_dim", noises, 1, limits.DIMENSION)
        self.sign = -1.0 if problem.maximize else 1.0
        self.h = self.horizon / self.steps
        self.times = np.arange(self.steps + 1) * self.horizon / self.steps
        self.penalty = checks.number("penalty", problem.penalty or 0.0, 0)
        # Whether training has to find the penalty. With a `chance`, a stated one is its first guess.
        self.finds_penalty = problem.constraint is not None and problem.penalty is None
        if self.members.chance is not None:
            self.finds_penalty, self.penalty = True, 0.0
        self.state_names = self._names("state_names", "x", self.n)
        self.control_names = self._names("control_names", "u", self.m)
        self._recorder = Recorder(self.n, self.m, self.noises, self.h, timeless=self.stationary)
        self._rules: dict[Any, tuple[Rule, Graph]] = {}
        self.examined: set[str] = set()  # the random methods that a sampler has found sound
        # See `variants` for these three.
        self.original, self.feedback, self.differentiated = self, True, False
        self.learned: range | None = None  # the steps whose use of the weights a gradient counts, if not all
        self._trace_bounds()
        self._trace()
        self._check_control_history()
        self.reach_back(self.read)
        points = self._trials()
        self._recorder.verify(points)
        self._assemble(points)

    @property
    def stationary(self) -> bool:
        return self.members.stationary

    @property
    def population(self) -> int:
        return self.sources.population

    def is_default(self, name: str) -> bool:
        return is_default(self.problem, name)

    def _names(self, member: str, symbol: str, count: int) -> list[str]:
        given = getattr(self.problem, member)
        if given is None:
            return [symbol] if count == 1 else [f"{symbol}{i + 1}" for i in range(count)]
        names = [given] if isinstance(given, str) else [str(name) for name in given]
        if len(names) != count:
            raise ValueError(f"{member} has {len(names)} names for {count} components.")
        return names

    def trace(self, method: Any, finish: Callable[[Any], Any], *, acting: bool = True) -> Node:
        """Trace `method(t, x, u)` over the grid; a policy is not `acting` yet when it is called."""
        return self._recorder.record(
            method, lambda t, x, u, noise: finish(method(t, x, u)), self.times[:-1], acting=acting
        )

    def _trials(self) -> list[trials.Trial]:
        if not self.problem._checked:
            return []
        rng, histories = np.random.default_rng(0), np.zeros((1, 1, self.n))
        with suppress(TypeError, ValueError):  # it is reported if it is drawn: arrays may be given in its place
            times = times_to_zero(self.history_steps, self.h)
            histories = draw_history(self.sources.history, times, self.n, rng, unlike(5, self.n, len(times)))
        found: list[trials.Trial] = []
        for i in range(trials.PATHS):
            path = Trajectory(self.h, self.steps, histories[i % len(histories)], self.past_controls(self.control_steps))
            with np.errstate(all="ignore"):
                found += trials.trials(path, list(self.motion.values()), self.noises, (self.low, self.high), rng)
        return found

    def _trace_bounds(self) -> None:
        """`low` and `high` bound the control that a policy requests, and hold whatever else bounds it."""
        given, parts = self.problem.control_bounds, self.members.control_set
        if parts and (size := sum(part.size for part in parts)) != self.m:
            raise ValueError(
                f"control_dim is {self.m}, and `control_set` holds {size} controls. Leave out control_dim."
            )
        self.bounds = (
            self.trace(given, lambda both: moving_bounds(both, self.m), acting=False) if callable(given) else None
        )
        fixed = control_bounds(given, self.m) if self.bounds is None else controls.outermost(self.bounds)
        self.control_set = controls.narrowed(parts, *fixed)
        self.low, self.high = controls.box(self.control_set)

    def _shortfall(self, t: float, x: Any) -> Any:
        margins = flattened(self.problem.constraint(t, x))
        if margins.boolean and margins.size:
            raise TypeError("it returned a comparison, and must return margins that should be ≥ 0: for x ≥ 1, x - 1.")
        return np.sum(np.maximum(-margins, 0.0))

    def _violation(self, times: Array, first: int) -> Node:
        method = self.problem.constraint
        if method is None:
            return constant(np.zeros(1))
        return self._recorder.record(method, lambda t, x, u, noise: self._shortfall(t, x), times, first)

    def _state(self, value: Any) -> Traced:
        return shaped(value, self.n, f"shape ({self.n},), as state_dim = {self.n}")

    def _shock(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        return noise_shock(self.problem.diffusion(t, x, u), noise, self.n)

    def next_state(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        """The problem's `transition`, or else Euler's, on any signals."""
        if self.members.transition:
            return self._state(self.members.transition(t, x, u, noise.copy()))
        return euler(x.copy(), self.h, self._state(self.problem.drift(t, x, u)), self._shock(t, x, u, noise))

    def _dynamics(self) -> tuple[dict[str, Node], Node]:
        """The problem's own equations of motion by name, and the next state. Euler's are traced one by one."""
        problem, record, times = self.problem, self._recorder.record, self.times[:-1]
        if self.members.transition:
            following = record(self.members.transition, self.next_state, times)
            return {"transition": following}, following
        drift, shock = self.trace(problem.drift, self._state), record(problem.diffusion, self._shock, times)
        following = euler(self._recorder.x(), self.h, Traced(drift, (self.n,)), Traced(shock, (self.n,))).node
        return {"drift": drift, "diffusion": shock}, following

    def _trace(self) -> None:
        problem, stop, one = self.problem, self.members.stop, "one number. Add the components up with np.sum"
        self.motion, following = self._dynamics()
        running = self.trace(problem.running, lambda value: shaped(value, 1, one))
        # The constraint holds from t_1 on, so its first row is never used.
        violation = self._violation(np.maximum(self.times[:-1], self.times[1]), 0)
        end = np.array([self.horizon]), self.steps
        final = self._recorder.record(problem.terminal, lambda t, x, u, _: shaped(problem.terminal(x), 1, one), *end)
        stops = stop and self.trace(stop, lambda value: condition(value, controls.has_choice(self.control_set)))
        ending = events.Ending(final, self._violation(*end))
        self.stated = Equations(StepOutputs(running, violation, following), ending, stops, None)
        self.equations = [running, violation, *self.motion.values()]  # as the user wrote them
        written = [*self.equations, *ending, *(node for node in (stops, self.bounds) if node)]
        self.terms = unique([STATE, *(term for node in written for term in Graph([node], self.name).terms)])
        self.readings = None  # what `observe` gives, before any noise
        if problem.observe is not None:
            self.readings = Graph([self.trace(problem.observe, flattened, acting=False)], f"{self.name}.observe")
        self.read = self.terms + (self.readings.terms if self.readings else [])
        written += self.readings.outputs if self.readings else []
        self.family.require_named(written)
        self.averages = averages(written)
        population, self.common = read_population(problem, self.noises, any(means_in(written)))
        self.sources, self.tilts = Sources(self.family, population), Tilts(self.family) if self.family.known else None
        self.reach = max(term.steps for term in self.read)
        self.history_steps = self.reach
        if problem.history_length is not None:
            self.history_steps = checks.whole_steps("history_length", problem.history_length, self.h, limits.STEPS)
        self.control_steps = max(self.history_steps, self.reach, 1)
        self._controls_known = self.control_steps  # the steps over which `control_history` is called

    def _check_control_history(self) -> None:
        if self.family.drawn and self.sources.reads_parameters("control_history"):
            raise ValueError(
                f"{self.name}.control_history reads a parameter that varies, and all paths share the controls before "
                "time 0. Give it a fixed value, or carry what is pending in further states that `history` sets."
            )

    def _assemble(self, points: list[trials.Trial]) -> None:
        if self.bounds is not None or not controls.is_box(self.control_set):
            starts = [one for one in points if one.k == 0]
            moving = controls.measured(self.bounds, starts) if self.bounds else None
            self.stated = self.stated._replace(control=controls.applied(self.control_set, moving))
        self._compose(counts_paths=False)

    def _compose(self, counts_paths: bool) -> None:
        self._unweighted = assembled(self.stated, self.steps, self.h, counts_paths)
        self.extra_start = events.starting_rows(self.stated.stop is not None, counts_paths)
        self._weigh(weighting.usual(self.members, self.steps, self.h))
        self.observe = self.readings
        if self.readings and (self.stated.stop or self.members.sensor_noise is not None):
            seen = as_traced(self.readings.outputs[0])
            if (given := self.members.sensor_noise) is not None:
                seen = sensors.sensed(seen, sensors.deviations_for(given, seen.size, f"{self.name}.observe gives"))
            if self.stated.stop:
                seen = events.readable(seen, self.stated.stop, events.rows(len(self.extra_start))[events.STOPPED])
            self.observe = Graph([seen.node], f"{self.name}.observe")
        elif self.members.sensor_noise is not None:
            sensors.deviations_for(self.members.sensor_noise, self.n, "state_dim is")

    def _weigh(self, weights: weighting.Weights | None) -> None:
        step, end = weighting.weighted(*self._unweighted, weights)
        self.step, self.terminal = step.graph(f"A step of {self.name}"), Graph(list(end), f"{self.name}.terminal")

    def _copy(self) -> Model:
        """A model in its own right, which shares this one's nodes."""
        other = copy.copy(self)
        other.original = other
        return other

    def over(self, steps: int, counted: range | None = None) -> Model:
        """The model on fewer steps, or if it is stationary, on any number, of which only the `counted` may count."""
        other = self._copy()
        other.steps = checks.whole("steps", steps, 1, LONGEST_RUN if self.stationary else self.steps)
        other.times = self.times[: steps + 1] if steps <= self.steps else np.arange(steps + 1) * self.h
        other.horizon = float(other.times[-1])
        if counted is not None:
            other._weigh(weighting.over_span(self.members, counted, steps, self.h))
        elif weights := weighting.usual(self.members, steps, self.h):
            other._weigh(weights)
        return other

    def drawing_from(self, sources: Sources) -> Model:
        """The same equations, for a smaller population or with the parameters shifted."""
        other = self._copy()
        other.sources, other.family = sources, sources.family
        vars(other).pop("_control_history", None)
        return other

    def priced(self, penalty: float) -> Model:
        """The model with this penalty. Under a `chance`, it is the cost of a path that breaks the constraint."""
        other = self._copy()
        other.penalty = penalty
        if self.members.chance is not None and not self.penalty:
            other._compose(counts_paths=True)
        return other

    def reach_back(self, terms: Iterable[Term], history_steps: int | None = None) -> None:
        """Lengthen the past as far as these terms would see it vary. Call it before sampling.

        A `history_length` is final. `history_steps` is the length of given histories, which replace the problem's.
        """
        problem, terms = self.problem, list(terms)
        if problem.history_length is not None or not problem._checked:
            return
        if history_steps is not None:
            self.history_steps = history_steps
        elif not self.is_default("history"):
            need = extent.Need.of(terms, "x", self.h)
            self.history_steps = extent.history_steps(self.sources.history, need, self.history_steps, self.h, self.n)
        if not self.is_default("control_history"):
            need, known = extent.Need.of(terms, "u", self.h), self._controls_known
            self._controls_known = extent.control_steps(
                self.sources.typical("control_history"), need, known, self.h, self.m
            )
            vars(self).pop("_control_history", None)
        self.control_steps = max(self.history_steps, self._controls_known)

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
            self._check_rule(control)
            self._recorder.verify(self._trials())
            self._rules[key] = rule, Graph([control], "The policy")  # the rule keeps the ids alive
        return self._rules[key][1]

    @cached_property
    def solution(self) -> Rule | None:
        """The problem's known policy, unless that was worked out for parameters that do not vary."""
        if not self.family.drawn:
            return cast("Rule | None", self.problem.solution)
        try:
            if (solution := self.problem.solution) is not None:
                self.rule(solution)
            return cast("Rule | None", solution)
        except (TypeError, ValueError) as error:
            log.info("No gap is reported, as `solution` fails on the sd.Random parameters. %s", error)
            return None

    def _check_rule(self, control: Node) -> None:
        if any(parameter not in self.family.names for parameter in parameters_in([control])):
            raise ValueError(f"The rule reads an sd.Random that {self.name} lacks. Take it from this problem itself.")
        if any(means_in([control])):
            require_population(self, "The rule takes sd.mean")

    def past_controls(self, count: int) -> Array:
        """The controls over the `count` steps before time 0, oldest first; constant before those that are read."""
        return self._control_history[np.maximum(np.arange(-count, 0), -self._controls_known)]

    @cached_property
    def _control_history(self) -> Array:
        return extent.controls_before(self.sources.typical("control_history"), self._controls_known, self.h, self.m)

    def require_control(self) -> None:
        """Refuse to train if no gradient leads from the objective to the control."""
        step, constrained = StepOutputs.of(self.step), self.penalty or self.finds_penalty
        scored = signals([step.cost, self.terminal.outputs[0], *([step.shortfall] if constrained else [])], self.steps)
        if self.penalty and self.members.chance is not None:
            scored |= signals(self.terminal.outputs[1:], self.steps)
        for signal, following in ("z", step.extra), ("x", step.state):
            if signal in scored and following:
                scored |= signals([following], self.steps)
        if "u" not in scored:
            raise ValueError(
                f"No control affects the objective of {self.name}, so there is nothing to train. "
                "Use u in `running`, or in `drift`, `diffusion` or `transition` with x in `running` or `terminal`. "
                "A test for equality passes no gradient, and neither does a lag as long as the horizon. "
                "Comparisons pass one only in `train`'s default recipe."
            )
