"""The states that Hybrid-Now learns on: a guide's paths, with its controls shaken."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sddenet.evaluation.scoring import trajectories
from sddenet.methods.fitting import Fitter
from sddenet.model.sampling import Sampler, generator
from sddenet.model.step import Rule
from sddenet.policies.policy import Policy
from sddenet.policies.scaling import Standardiser
from sddenet.support import limits
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError

from .simulator import WindowSimulator

FEWEST_BATCHES, MOST_BATCHES = 16, 32  # of paths, that a pass learns on
VALUES = 2**16  # between those, it has as many batches as paths fit in so many numbers
LASTING = 0.5  # of a shake: the part that stays the same along a path
WIDEST_BAND = 100.0  # in shakes
PROBED = 8  # one path in so many also steps without its shake, to show how far a shake moves the state
RARE = 0.005  # of the paths
RIDGE = 1e-6


def gram(features: Array) -> Array:
    """Of standardised features, kept invertible where they repeat each other or do not vary."""
    return np.asarray(features.T @ features / len(features) + RIDGE * np.eye(features.shape[1]))


def _penalty_cap(penalties: Array, spread: float) -> float:
    """Rare penalties are left out, as a few states would otherwise decide a critic's shape."""
    penalties = np.where(np.isfinite(penalties), penalties, 0.0)
    return max(spread, float(np.quantile(penalties, 0.9))) if np.mean(penalties > 0) >= RARE else 0.0


def _feedback(rows: Array, controls: Array) -> Array:
    """The slopes of the controls' best linear fit, (row size, control_dim)."""
    standardise = Standardiser.of(rows)
    z = standardise(rows)
    return np.asarray(standardise.inverse_scale[:, None] * np.linalg.solve(gram(z), z.T @ controls / len(z)))


def _visibility(rows: Array, moves: Array) -> float:
    """The root mean square length of the moves, in standard deviations of the rows (Mahalanobis')."""
    standardise = Standardiser.of(rows)
    moves = moves[np.isfinite(moves).all(axis=1)] * standardise.inverse_scale
    return float(np.sum(moves.T * np.linalg.solve(gram(standardise(rows)), moves.T)) / len(moves)) ** 0.5


@dataclass
class Stage:
    """One step's states. Controls within `band` of `middle` lead to states like the next stage's."""

    inputs: Array  # the critic's: each row, and then its terminal cost
    noise: Array
    middle: Array
    band: Array  # (control_dim,)
    bounds: tuple[Array, Array]
    penalty_cap: float  # a penalty beyond this would drown all that a critic has to learn

    @property
    def rows(self) -> Array:
        return self.inputs[:, :-1]

    def ends(self, widening: float) -> list[Array]:
        """The lowest and the highest controls of a band so many times as wide."""
        return [np.clip(self.middle + side * widening * self.band, *self.bounds) for side in (-1, 1)]


def _replacements(good: Array, k: int, rng: np.random.Generator) -> Array:
    """For each path, its own number if it is `good`, and otherwise that of a random one that is."""
    if 2 * good.sum() < len(good):
        raise DivergenceError(f"Most paths are not finite at step {k}, once their controls are shaken. {REMEDY}")
    return np.where(good, np.arange(len(good)), rng.choice(np.flatnonzero(good), len(good)))


def path_count(simulator: WindowSimulator, fitter: Fitter) -> int:
    model = simulator.model
    values = model.steps * (simulator.window.size + model.noises + 2 * model.m)
    paths = fitter.batch * int(np.clip(VALUES // values, FEWEST_BATCHES, MOST_BATCHES))
    limits.require_memory(16 * paths * values, f"Learning on {paths:,} paths", "Use fewer steps or a smaller batch.")
    return paths


def explore(
    simulator: WindowSimulator, fitter: Fitter, guide: Policy | Rule, shake: Array, bounds: tuple[Array, Array],
    spread: float, index: int,
) -> list[Stage]:  # fmt: skip
    """The states of pass `index`. `spread` is that of the paths' costs, and `shake` is (control_dim,).

    A shaken path takes the control of its unperturbed twin, and the guide's linear response to their
    difference. That works for any guide, even one with a state of its own.
    """
    model, paths = simulator.model, path_count(simulator, fitter)
    sampler, rng = Sampler(model, fitter.seed, f"pool {index}", "float64"), generator(fitter.seed, "shake", index)
    guided = trajectories(model, guide, sampler, paths, fitter.device)
    rows = unperturbed = simulator.start(sampler, paths)  # each (paths, row size)
    twins = np.arange(paths)  # the guided path that each one shadows
    lasting = LASTING * rng.standard_normal((paths, model.m))
    probed = slice(max(paths // PROBED, 2))
    kept, stages = _replacements(np.isfinite(guided.objective), 0, rng), []
    for k in range(model.steps):
        fitter.poll()
        rows, unperturbed, twins = rows[kept], unperturbed[kept], twins[kept]
        planned, noise = guided.u[twins, k], guided.noise[twins, k]
        middle = np.clip(planned + (rows - unperturbed) @ _feedback(unperturbed, planned), *bounds)
        shaken = np.clip(middle + shake * (lasting + rng.standard_normal(middle.shape)), *bounds)
        inputs = simulator.for_critic(rows)

        # One launch moves the shaken paths, their twins, and the probed ones without their shake.
        starts, controls = np.vstack([rows, unperturbed, rows[probed]]), np.vstack([shaken, planned, middle[probed]])
        moved = simulator.step(starts, controls, np.vstack([noise, noise, noise[probed]]), k)
        rows, unperturbed, unshaken = np.split(moved.rows, [paths, 2 * paths])
        penalties = moved.penalties[:paths]
        cap = _penalty_cap(penalties, spread)
        kept = _replacements(np.isfinite(rows).all(axis=1) & (penalties <= cap), k, rng)

        # The less a shake shows in the next states, the further an actor may stray and still land among them.
        visibility = _visibility(rows[kept], rows[probed] - unshaken) / model.m**0.5
        band = shake / np.clip(visibility, 1 / WIDEST_BAND, 1.0)
        inputs, noise, middle = (part.astype(fitter.dtype) for part in (inputs, noise, middle))
        stages.append(Stage(inputs, noise, middle, band, bounds, cap))
    return stages
