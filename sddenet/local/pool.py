"""The states that Hybrid-Now learns on: a guide's paths, with its controls shaken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import limits
from ..checks import Array
from ..divergence import REMEDY, DivergenceError
from ..evaluation import as_policy, trajectories
from ..sampling import Sampler, generator
from .mover import Mover

BATCHES, FEWEST_BATCHES, VALUES = 128, 16, 2**16  # a pool has as many batches as paths fit in VALUES numbers
LASTING = 0.5  # of a shake: the part that stays the same along a path
WIDEST = 100.0  # a band, in shakes
RIDGE = 1e-6


def moments(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The centre and spread that standardise the columns of all the arrays together."""
    centre = np.mean([rows.mean(axis=0, dtype=float) for rows in arrays], axis=0)
    deviation = np.sqrt(np.mean([np.mean((rows - centre) ** 2, axis=0) for rows in arrays], axis=0))
    size = np.where(deviation > 1e-6 * abs(centre), deviation, abs(centre))
    return centre, 1 / np.where(size > 0, size, 1.0)


def gram(features: Array) -> Array:
    """Of standardised features, kept invertible where they repeat each other or do not vary."""
    return np.asarray(features.T @ features / len(features) + RIDGE * np.eye(features.shape[1]))


def penalty_cap(penalties: Array, spread: float) -> float:
    """A rare penalty beyond this would drown all that a critic has to learn."""
    return max(spread, float(np.quantile(np.where(np.isfinite(penalties), penalties, 0.0), 0.9)))


def _feedback(rows: Array, controls: Array) -> Array:
    """The slopes of the controls' best linear fit."""
    centre, spread = moments([rows])
    z = (rows - centre) * spread
    return np.asarray(spread[:, None] * np.linalg.solve(gram(z), z.T @ controls / len(z)))


def _visibility(rows: Array, moves: Array) -> float:
    """The root mean square length of the moves, in standard deviations of the rows (Mahalanobis')."""
    centre, spread = moments([rows])
    moves = moves[np.isfinite(moves).all(axis=1)] * spread
    return float(np.sum(moves.T * np.linalg.solve(gram((rows - centre) * spread), moves.T)) / len(moves)) ** 0.5


@dataclass
class Stage:
    """One step's states. Controls from `low` to `high` lead to states like the next stage's."""

    inputs: Array  # the critic's: each row, and then its terminal cost
    noise: Array
    low: Array
    high: Array

    @property
    def rows(self) -> Array:
        return self.inputs[:, :-1]


def explore(
    mover: Mover, guide: Any, shake: Array, bounds: tuple[Array, Array], spread: float, sweep: int
) -> list[Stage]:
    """A shaken path takes the control of its unshaken twin, and the guide's linear response to their difference.

    That works for any guide, even one with a state of its own. `spread` is that of the paths' costs.
    """
    model, fitter = mover.model, mover.fitter
    values = model.steps * (mover.window.size + model.noises + 2 * model.m)
    paths = fitter.batch * int(np.clip(VALUES // values, FEWEST_BATCHES, BATCHES))
    limits.require_memory(16 * paths * values, f"Learning on {paths:,} paths", "Use fewer steps or a smaller batch.")
    sampler, rng = Sampler(model, fitter.seed, f"pool {sweep}", "float64"), generator(fitter.seed, "shake", sweep)
    guided = trajectories(model, as_policy(model, guide), sampler, paths, fitter.device)
    twins = np.arange(paths)
    rows = calm = mover.start(sampler, paths)
    lasting, stages = LASTING * rng.standard_normal((paths, model.m)), []

    def replacements(good: Array, k: int) -> Array:
        """Paths that are not `good` give way to copies of others."""
        if 2 * good.sum() < paths:
            raise DivergenceError(f"Most paths are not finite at step {k}, once their controls are shaken. {REMEDY}")
        return np.where(good, np.arange(paths), rng.choice(np.flatnonzero(good), paths))

    kept = replacements(np.isfinite(guided.objective), 0)
    for k in range(model.steps):
        rows, calm, twins = rows[kept], calm[kept], twins[kept]
        planned, noise = guided.u[twins, k], guided.noise[twins, k]
        middle = np.clip(planned + (rows - calm) @ _feedback(calm, planned), *bounds)
        shaken = np.clip(middle + shake * (lasting + rng.standard_normal(middle.shape)), *bounds)
        few = slice(max(paths // 8, 2))
        following, _, penalties = mover.step(
            np.vstack([rows, calm, rows[few]]), np.vstack([shaken, planned, middle[few]]),
            np.vstack([noise, noise, noise[few]]), k,
        )  # fmt: skip
        inputs, (rows, calm, unshaken) = mover.for_critic(rows, k), np.split(following, [paths, 2 * paths])
        finite = np.isfinite(rows).all(axis=1) & (penalties[:paths] <= penalty_cap(penalties[:paths], spread))
        kept = replacements(finite, k)
        seen = _visibility(rows[kept], rows[few] - unshaken) / model.m**0.5
        band = shake / np.clip(seen, 1 / WIDEST, 1.0)
        parts = inputs, noise, np.clip(middle - band, *bounds), np.clip(middle + band, *bounds)
        stages.append(Stage(*(part.astype(fitter.dtype) for part in parts)))
    return stages
