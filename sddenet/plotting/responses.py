"""A policy's control as a function of one or two states, at one step.

A policy with delay reads a whole past, so each point is given the one that is typical there: the past and the other
states are regressed on the plotted ones, over the sample paths. Known parameters are at the middle of their ranges.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sddenet.policies.automaton import lacks_problem
from sddenet.policies.controller import Controller
from sddenet.results.result import Result
from sddenet.support import checks
from sddenet.support.checks import Array

POINTS = {1: 201, 2: 41}  # along each axis, by the number of axes
MOST_TIMES = 10
DEFAULT_TENTHS = 1, 5, 9  # of the horizon
TAIL = 0.5  # percent of the sample paths, at each end, that lie outside an axis's range
STILL = 1e-5  # a state that varies by a smaller share of its size does so only by rounding
COLLINEAR = 0.1  # a direction in which the plotted states vary by less, beside the widest, predicts nothing
Range = tuple[float, float]


class Response(NamedTuple):
    time: float
    axes: list[Array]  # the values of each state
    controls: Array | None  # (*points along each axis, control_dim), if the policy can be run
    sample_states: Array  # (paths, axes)
    sample_controls: Array  # (paths, control_dim)


def steps_at(result: Result, times: Sequence[float] | float | None) -> list[int]:
    """The steps that begin nearest to these times."""
    grid = result.samples["t"]
    if times is None:
        return sorted(
            {(len(grid) - 1) * tenths // 10 for tenths in DEFAULT_TENTHS[-1 if result.policy.stationary else 0 :]}
        )
    wanted = np.ravel(checks.real_array("times", times))
    checks.whole("the number of times", len(wanted), 1, MOST_TIMES)
    return sorted({int(abs(grid[:-1] - checks.number("a time", t, 0, grid[-1])).argmin()) for t in wanted.tolist()})


def checked_range(name: str, given: Any) -> Range:
    ends = checks.real_array(f"the range of {name}", given)
    if ends.shape != (2,) or ends[0] >= ends[1]:
        raise ValueError(f"The range of {name} must be (low, high) with low < high, not {given!r}.")
    return ends[0], ends[1]


def _visited(now: Array, ever: Array) -> Range:
    """Where the paths are now. If they are all at one point, where they ever are, or else around that point."""
    for values in now, ever:
        low, high = np.percentile(values, [TAIL, 100 - TAIL]) if values.size else (0.0, 0.0)
        if high - low > STILL * max(abs(low), abs(high)):
            return low, high
    return low - (abs(low) / 2 or 1.0), low + (abs(low) / 2 or 1.0)


class _Probe(Controller):
    def _require_room(self, control: Array, k: int) -> None:
        """Where the bounds cross, the plot has a gap."""

    @property
    def pools(self) -> bool:
        return self._automaton.pools


class Responses:
    """`states` are the components that vary, and `ranges` has the ends of any of them."""

    def __init__(self, result: Result, states: Sequence[int], ranges: Mapping[int, Range]) -> None:
        self.result, self.states, self.ranges = result, list(states), ranges
        self.x = result.samples["x"].astype(float)
        self.before = result.policy.history_steps
        history = result.samples.get("history", self.x[:, :1])[:, -self.before - 1 :]
        history = np.pad(history, ((0, 0), (self.before + 1 - history.shape[1], 0), (0, 0)), "edge")
        self.pasts = np.concatenate([history[:, :-1], self.x], axis=1)  # step k is at `before + k`

    @functools.cached_property
    def _controller(self) -> Controller | None:
        policy = self.result.policy
        if policy.network.inputs == "noise" or lacks_problem(policy):
            return None
        probe = _Probe(policy, paths=POINTS[len(self.states)] ** len(self.states))
        return None if probe.pools else probe  # which would take the points for a population

    def _typical(self, k: int, pasts: Array, points: Array) -> Iterator[Array]:
        """The states on the way to each of the points, from the oldest up to step k, within those ever seen."""
        now = pasts[:, self.before + k, self.states]
        centre, spread = now.mean(axis=0), now.std(axis=0)
        spread[spread <= STILL * abs(centre)] = np.inf
        shares = (points - centre) / spread @ np.linalg.pinv((now - centre) / spread, COLLINEAR)
        low, high = self.pasts.min(axis=(0, 1)), self.pasts.max(axis=(0, 1))
        low[self.states] = np.minimum(low[self.states], points.min(axis=0))
        high[self.states] = np.maximum(high[self.states], points.max(axis=0))
        for step, states in enumerate(pasts.swapaxes(0, 1)[: self.before + k + 1], -self.before):
            typical = np.clip(states.mean(axis=0) + shares @ (states - states.mean(axis=0)), low, high)
            if step == k:
                typical[:, self.states] = points
            yield typical

    def _controls(self, k: int, pasts: Array, axes: Sequence[Array]) -> Array | None:
        if (controller := self._controller) is None:
            return None
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        typical = self._typical(k, pasts, points.reshape(-1, len(axes)))
        history = list(itertools.islice(typical, self.before + 1))
        middles = {known.name: (known.low + known.high) / 2 for known in controller.policy.known}
        controller.reset(np.stack(history, axis=1), parameters=middles)
        for states in itertools.chain(history[-1:], typical):
            controls = controller.step(states)
        return controls.reshape(*points.shape[:-1], -1)

    def at(self, k: int) -> Response:
        """Paths that have stopped before step k do not count."""
        samples = self.result.samples
        time = samples["t"][k]
        going = np.broadcast_to(samples.get("stopped", np.inf) >= time, len(self.x))
        now = self.x[going, k]
        ranges = [self.ranges.get(state) or _visited(now[:, state], self.x[:, :, state]) for state in self.states]
        axes = [np.linspace(*ends, POINTS[len(ranges)]) for ends in ranges]
        controls = self._controls(k, self.pasts[going] if going.any() else self.pasts, axes)
        return Response(time, axes, controls, now[:, self.states], samples["u"][going, k])
