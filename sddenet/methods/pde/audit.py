"""The error of a solve: its defects, summed along fresh paths of the linearised equation.

That sum is a Newton step, and takes out the networks' error. It is made on two grids, one twice as
fine as the other, and the difference gives the bias of the time step. Nothing is trained, and all is in float64.

The paths are resampled at every step, to keep their weights even and to send more of them to where u is steep.
Groups of paths do that apart from each other, so their spread gives the sampling error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sddenet.methods.fitting import Fitter, map_rows
from sddenet.model.pde import Equation
from sddenet.model.sampling import generator
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .defects import Linearised, Local
from .losses import Step

GROUPS = 32
FEWEST, MOST = 64, 256  # paths in a group
VALUES = 2**12  # coordinates in a group, between those limits
MANY_STEPS = 64  # beyond which the second grid is the coarser one, unless that would drop times of stopping
NOISY, EFFORT = 0.02, 8  # a share of the value, and how many times the paths a correction takes if it is noisier
DEVIATIONS = 2.5  # standard errors that count as noise
# Halving the step changes the value by D. The bias left is about D at first order, and D / 3 at second.
BIAS_LEFT = 2 / 3  # times D is taken out, and all of D counts as doubt


class Verdict(NamedTuple):
    """The audit's own u(0, x₀)."""

    value: float
    noise: float  # what sampling and the terms in the error's square may have added to it
    bias: float  # what may be left of the time step's

    def corrected(self, value: float) -> float:
        """`value`, or this one if their difference stands out of the noise."""
        return self.value if abs(self.value - value) > self.noise else value

    def error_of(self, value: float) -> float:
        return abs(self.value - value) + self.noise + self.bias


def _resampled(chances: Array, rng: np.random.Generator) -> Array:
    """Half as many indices in each row, drawn systematically. A row of chances sums to 1."""
    count = chances.shape[1] // 2
    marks = (np.arange(count) + rng.random((len(chances), 1))) / count
    found = [np.searchsorted(total, row, "right") for total, row in zip(chances.cumsum(axis=1), marks, strict=True)]
    return np.minimum(found, 2 * count - 1)


def _ratio(above: Array, below: Array, otherwise: float = 0.0) -> Array:
    return np.asarray(np.where(below > 0, above / below, otherwise))


def _total(values: Array) -> Array:
    return np.asarray(values.sum(axis=1, keepdims=True))


def _advanced(local: Local, moves: Array, weights: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Each path goes on with either sign of its shock, or both, or neither. Returns the rows (x, U) and weights."""
    signs, grown = np.array([1.0, -1.0]), weights * np.exp(local.growth)
    shaped = grown * (1 + np.clip(local.bent, -1, 1))
    children = shaped[..., None] * (1 + np.clip(local.tilt, -1, 1)[..., None] * signs) / 2
    interest = 1 + _ratio(local.steepness * _total(shaped), _total(shaped * local.steepness))
    chances = (children * interest[..., None]).reshape(GROUPS, -1)
    chances = _ratio(chances, _total(chances), 1 / chances.shape[1])
    group, levels = (
        np.arange(GROUPS)[:, None],
        (local.level[..., None] + local.rise[..., None] * signs).reshape(GROUPS, -1),
    )
    order = levels.argsort(axis=1)  # so that the draw is stratified in U
    chosen = order[group, _resampled(chances[group, order], rng)]
    weights = _ratio(children.reshape(GROUPS, -1), chances)[group, chosen]
    weights *= _ratio(_total(grown), _total(weights))
    parent, sign = (group, chosen // 2), signs[chosen % 2]
    middle, shock = np.split(moves[parent], 2, axis=-1)
    return np.dstack([middle + sign[..., None] * shock, levels[group, chosen]]), weights


@dataclass(frozen=True)
class Audit:
    equation: Equation
    networks: Sequence[Policy]  # one for each time of the grid, or Deep BSDE's one for all
    mismatch: float | None  # Deep BSDE's, at the horizon
    fitter: Fitter

    def _network(self, position: float) -> Feedforward:
        """At a time in steps of the solve. Between two, any smooth guess serves, as its defects are counted too."""
        below, share = math.floor(position), position % 1
        if self.mismatch is not None:
            return Feedforward(self.networks[0], min(below, self.equation.steps - 1))
        first, second = self.networks[below], self.networks[math.ceil(position)]
        return Feedforward(first.with_weights((1 - share) * first.flat_weights() + share * second.flat_weights()))

    def _sums(self, steps: int, effort: int) -> tuple[Array, float]:
        """Each group's estimate of u(0, x₀) on a grid of `steps`, and the size of what it neglects."""
        equation, rng = self.equation.with_steps(steps), generator(self.fitter.seed, "audit", steps, effort)
        dim, size, later = equation.dim, abs(float(self.networks[0].outputs.scale[0])), self._network(0)
        quadrature = "trapezoid" if equation.pde.hamiltonian is None and self.mismatch is None else "euler"
        count, value = effort * int(np.clip(VALUES // dim, FEWEST, MOST)), float(later.value(equation.start))
        noises = dim if equation.pde.hamiltonian is None else 2 * dim
        rows = np.tile(np.append(equation.start, value), (GROUPS, count, 1))
        weights, sums, neglected = np.full((GROUPS, count), 1 / count), np.zeros(GROUPS), 0.0
        stops = equation.pde.obstacle is not None
        for k in range(steps):
            self.fitter.poll()
            begin, end = (index * self.equation.steps / steps for index in (k, k + 1))
            now, later = later, self._network(end)
            step = Step(equation, quadrature, k, later, may_stop=end.is_integer())
            given = np.dstack([rows, rng.standard_normal((GROUPS, count, noises))]).reshape(GROUPS * count, -1)
            linearised, numbers = Linearised(step, now, size, self.mismatch), len(Local._fields)
            found = map_rows(given, linearised, numbers + 2 * dim, self.fitter.device.host).reshape(GROUPS, count, -1)
            local = Local(*np.moveaxis(found[..., :numbers], -1, 0))
            if stops and k > 0 and begin.is_integer():
                weights = weights * (local.margin > 0)
            sums += np.sum(weights * local.defect, axis=1)
            neglected += float(np.nansum(weights * local.neglected)) / GROUPS
            if not np.isfinite(sums).all():
                break
            rows, weights = _advanced(local, found[..., numbers:], weights, rng)
        return value + sums, neglected

    def verdict(self, effort: int = 1) -> Verdict:
        """Its numbers are not finite if the equation is not, somewhere along the paths."""
        steps = self.equation.steps
        if steps > MANY_STEPS and self.equation.pde.obstacle is None:
            steps = math.ceil(steps / 2)
        with np.errstate(all="ignore"):
            (coarse, _), (fine, neglected) = self._sums(steps, effort), self._sums(2 * steps, effort)
            values = fine + BIAS_LEFT * (fine - coarse)
            noise = DEVIATIONS * values.std(ddof=1) / math.sqrt(GROUPS) + neglected
            return Verdict(float(values.mean()), float(noise), abs(float(np.mean(fine - coarse))))

    def precise_verdict(self) -> Verdict:
        """For a value that is to be corrected: made again with more paths, if it is noisy."""
        verdict = self.verdict()
        return self.verdict(EFFORT) if verdict.noise > NOISY * abs(verdict.value) else verdict
