"""A step's cost plus the next critic's value: what the step's actor minimises, and what its critic learns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sddenet.methods.fitting import Loss, OneStep, RowMap
from sddenet.model.traced import Model
from sddenet.policies.critic import Critic
from sddenet.policies.policy import Policy
from sddenet.policies.staged import control_of
from sddenet.support.checks import Array
from sddenet.tracing.derivative import value_and_slope

from .simulator import WindowSimulator
from .states import Stage

NUDGE = 0.01  # of the way to another state
UNSEEN = 0.01  # of the values' changes: if slopes miss more, the values jump


class Labels(NamedTuple):
    """For each of some states, under one draw of the noise."""

    values: Array
    slopes: Array  # of the values
    terminal_slopes: Array

    def part(self, which: Any) -> Labels:
        return Labels(*(array[which] for array in self))


class _Acting(OneStep):
    def __init__(self, rows: Array, read: Callable[[Any], Any], loss: Loss, model: Model) -> None:
        super().__init__(rows, 1, loss, outputs=model.m, noises=model.noises)
        self._read = read

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return self._read(x.copy())


class Lookahead:
    """Step k, up to the `later` critic. Lower values are better, and `spread` is that of the paths' costs.

    An actor would exploit the critic's errors away from its data, so it is held to `widening` times the stage's band.
    A *case* is a row of the state, that band's two ends, and a draw of the noise.
    """

    def __init__(
        self, simulator: WindowSimulator, stage: Stage, k: int, later: Critic, spread: float, widening: float
    ) -> None:
        self.simulator, self.model, self.window = simulator, simulator.model, simulator.window
        self.stage, self.k, self.later = stage, k, later
        self.stake = spread / self.model.steps  # the step's part in the spread
        self.brownian = self.model.problem.noise is None
        self.width = self.window.size + 2 * self.model.m + self.model.noises  # of a case
        self.ends = stage.ends(widening)
        low, high = stage.ends(1.0)
        bands = np.mean(high - low, axis=0, dtype=float)
        self.stiffness = self.stake / np.where(bands > 0, bands, 1.0) ** 2

    def cases(self, count: int, rng: np.random.Generator) -> Array:
        """Of the stage's first states. A problem's own noise may depend on the path, so it is not drawn again."""
        noise = self.stage.noise[:count]
        noise = self.model.h**0.5 * rng.standard_normal(noise.shape) if self.brownian else noise
        return np.hstack([part[:count] for part in (self.stage.rows, *self.ends, noise)], dtype=float)

    def _parts(self, case: Any) -> list[Any]:
        return list(np.split(case[: self.width], self.window.size + self.model.m * np.arange(3)))

    def _total(self, row: Any, control: Any, noise: Any, cap: float | None = None) -> Any:
        window = self.window
        following, cost, penalty = window.step(row, control, noise, self.k)
        value = self.later.value(np.append(following, window.terminal(following, self.k + 1)))
        return cost + (penalty if cap is None else np.minimum(penalty, cap)) + window.fade * value

    def _mean_of(self, function: Callable[[Any], Any], extra: int, size: int) -> Callable[[Array], Array]:
        """The function on cases with `extra` numbers. Opposite Brownian increments cancel most of its noise."""
        row_map = RowMap(function, self.width + extra, size, self.simulator.device)

        def mean(cases: Array) -> Array:
            mirrored = cases.copy()
            mirrored[:, self.width - self.model.noises : self.width] *= -1
            found = row_map(cases)
            found += row_map(mirrored)
            found /= 2
            return found

        return mean if self.brownian else row_map

    def _held(self, control: Any, low: Any, high: Any) -> tuple[Any, Any]:
        """The control within the band, and the cost of having left it."""
        inside = np.clip(control, low, high)
        return inside, self.stiffness @ (control - inside) ** 2

    def actor_problem(self, dtype: str) -> OneStep:
        """For a descent, which draws Brownian increments afresh."""

        def cost(case: Any, control: Any, noise: Any) -> Any:
            row, low, high, own_noise = self._parts(case)
            inside, straying = self._held(control, low, high)
            return self._total(row, inside, noise * self.model.h**0.5 if self.brownian else own_noise) + straying

        cases = np.hstack([self.stage.rows, *self.ends, self.stage.noise], dtype=dtype)
        return _Acting(cases, lambda case: self.window.for_actor(case, self.k), cost, self.model)

    def control_costs(self, cases: Array) -> Callable[[Array], tuple[Array, Array]]:
        """From controls for the first of these cases, to what an actor would pay for them, and its slopes in them."""

        def cost_and_slopes(given: Any) -> Any:
            row, low, high, noise = self._parts(given)

            def cost(control: Any) -> Any:
                inside, straying = self._held(control, low, high)
                return self._total(row, inside, noise) + straying

            return np.append(*value_and_slope(cost, given[self.width :]))

        mean = self._mean_of(cost_and_slopes, self.model.m, 1 + self.model.m)

        def costs(controls: Array) -> tuple[Array, Array]:
            found = mean(np.hstack([cases[: len(controls)], controls]))
            return found[:, 0], found[:, 1:]

        return costs

    def _costs(self, actor: Policy) -> Callable[[Array], Array]:
        """From a case to its cost under the actor, and then that cost's slopes, which include the actor's response."""

        def cost_and_slopes(case: Any) -> Any:
            row, low, high, noise = self._parts(case)

            def cost(row: Any) -> Any:
                control = np.clip(control_of(actor, self.window.for_actor(row, self.k)), low, high)
                return self._total(row, control, noise, self.stage.penalty_cap)

            return np.append(*value_and_slope(cost, row))

        return self._mean_of(cost_and_slopes, 0, 1 + self.window.size)

    def _has_jumps(self, costs: Callable[[Array], Array], cases: Array, found: Array) -> bool:
        """Whether the costs change in a way that their slopes do not show. A comparison alone may only make a kink."""
        if not (self.window.may_jump or self.stage.penalty_cap):  # a stiff penalty is all but a jump to its cap
            return False
        size, nudged = self.window.size, cases.copy()
        moves = NUDGE * (np.roll(cases[:, :size], 1, axis=0) - cases[:, :size])
        nudged[:, :size] += moves
        other = costs(nudged)
        with np.errstate(invalid="ignore"):
            changes = other[:, 0] - found[:, 0]
            unseen = changes - np.sum(moves * (other[:, 1:] + found[:, 1:]), axis=1) / 2
        finite = np.isfinite(unseen)
        return bool(abs(unseen[finite]).sum() > UNSEEN * abs(changes[finite]).sum())

    def labels(self, actor: Policy, cases: Array) -> tuple[Labels, bool]:
        """What a critic learns from, and whether the slopes can be trusted."""
        costs = self._costs(actor)
        found, terminal_slopes = costs(cases), self.simulator.terminal_slopes(cases[:, : self.window.size])
        return Labels(found[:, 0], found[:, 1:], terminal_slopes), not self._has_jumps(costs, cases, found)
