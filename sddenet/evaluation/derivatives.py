"""Each path's share of the objective's derivatives: from one adjoint pass, or where that misses a jump, by differences.

The kernels differentiate by the parameters, the history and the noise. How the last two follow from a parameter is
found on the host, by drawing them again with the same random numbers.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.base import Engine, Scores
from sddenet.model.sampling import Sampler
from sddenet.model.sources import Sources
from sddenet.model.step import Rule
from sddenet.model.variants import variant
from sddenet.policies.policy import Policy
from sddenet.support import limits
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError
from sddenet.tracing.graph import ordered
from sddenet.tracing.slopes import JUMPS

from .economy import resized
from .scorer import Scorer

# Shares of a parameter's size: for a smooth function, for finding jumps, and the least and the most for bridging them.
SLIGHT, PROBING, NARROWEST, WIDEST = 1e-5, 0.02, 1e-3, 0.064
BRIDGED = 0.2  # of the costs' variance: that of their differences, once a bump takes in enough jumps
TRIAL_DRAWS, TRIAL_PATHS = 64, 4096
SUSPECTS, HALVINGS = 3, 8


class Given(NamedTuple):
    """What the host gives some paths, or its derivative. Each has a row for every path, or one for all."""

    history: Array
    past_controls: Array
    noise: Array

    def slope(self, below: Given, span: float) -> Given:
        return Given(*((high - low) / span for high, low in zip(self, below, strict=True)))

    @property
    def size(self) -> float:
        return max(abs(part).max(initial=0.0) for part in self)


class Derivatives:
    """Of the scorer's criterion, in the problem's own sign."""

    def __init__(self, scorer: Scorer, policy: Policy | Rule) -> None:
        self.scorer, self.policy, self.model = scorer, policy, scorer.model
        family = self.model.family
        sizes = [np.broadcast_to(abs(one.samples).mean(), one.samples.shape[1]) for one in family.names]
        self.sizes = np.where(np.concatenate(sizes) > 0, np.concatenate(sizes), 1.0)
        differentiated = variant(self.model, differentiated=True, penalty=0.0)
        self.engine: Engine = new_engine(
            differentiated, policy, scorer.device, scorer.sampler.dtype, scorer.paths, training=True
        )

    def _bump(self, column: int, share: float) -> Array:
        return np.asarray(share * self.sizes[column] * (np.arange(len(self.sizes)) == column))

    def _shifted(self, shift: Array, dtype: str | None = None) -> Scorer:
        """The same paths, with this added to the parameters."""
        model, sampler, other = self.model, self.scorer.sampler, copy.copy(self.scorer)
        other.model = model.drawing_from(Sources(model.family.shifted(shift), model.population))
        history = sampler.history if sampler.given_history else None
        other.sampler = Sampler(
            other.model,
            *sampler.key,
            dtype or sampler.dtype,
            paired=sampler.paired,
            history=history,
            noise=sampler.noise,
        )
        return other

    def _given(self, sampler: Sampler, paths: range) -> Given:
        pasts, draws = self.engine.plan.pasts, sampler.draws(paths.start, len(paths))
        history = draws.history.reshape(len(draws.history), -1)
        if pasts.tracks:
            history = pasts.starts(draws.history, draws.parameters, False, sampler.model)[:, : pasts.history_size]
        history = history if len(history) == 1 else sampler.for_each_path(history, draws.count)
        noise = np.zeros((1, 0)) if draws.noise is None else draws.noise.reshape(draws.count, -1)
        return Given(history, sampler.model.past_controls(pasts.control_points).reshape(1, -1), noise)

    def _slope(self, bump: Array) -> Callable[[range], Given]:
        """Along the bump, for each unit of its size."""
        above, below = (self._shifted(sign * bump, "float64").sampler for sign in (1, -1))
        return lambda paths: self._given(above, paths).slope(self._given(below, paths), 2 * abs(bump).max())

    def _drawn_slopes(self, columns: Array) -> tuple[dict[int, Callable[[range], Given]], list[int]]:
        """For the columns that bear on what the host gives; and those under which that jumps."""
        trial = range(min(self.scorer.sampler.whole(TRIAL_DRAWS), self.scorer.paths))
        together = np.zeros(len(self.sizes))
        together[columns] = self.sizes[columns] * np.random.default_rng(0).uniform(1, 2, len(columns))
        if not self._slope(WIDEST / 2 * together)(trial).size:
            return {}, []
        if len(columns) > 1:
            first, second = map(self._drawn_slopes, np.array_split(columns, 2))
            return first[0] | second[0], first[1] + second[1]
        column = int(columns[0])
        slope, wide = self._slope(self._bump(column, SLIGHT)), self._slope(self._bump(column, WIDEST / 2))(trial)
        near = slope(trial)
        if wide.slope(near, 1.0).size > wide.size / 2:
            return {}, [column]
        shared = Given(*(part[:1] for part in near))
        if near.slope(shared, 1.0).size <= 1e-9 * near.size:  # as for a start that is added to the draws
            return {column: lambda paths: shared}, []
        return {column: slope}, []

    def _pathwise(self, columns: Array, slopes: dict[int, Callable[[range], Given]]) -> tuple[Scores, Array]:
        """The scores, and the derivatives of each path's cost as (columns, paths)."""
        scorer, plan, scores, parts = self.scorer, self.engine.plan, [], []
        start, noise = plan.rows.adj_paths, plan.rows.noise_path
        for paths, own, rows in self.engine.adjoints(scorer.sampler, scorer.own_paths):
            found = rows(slice(start, start + self.model.family.size))[:, columns].T.astype(float)
            if slopes:
                past = plan.pasts.start_adjoints(lambda part: rows(slice(start + part.start, start + part.stop)))  # noqa: B023
                adjoints = Given(*past, rows(slice(noise, start - 1 if self.model.problem.noise else noise)))
            for column, slope in slopes.items():
                for adjoint, change in zip(adjoints, slope(paths), strict=True):
                    if change.any():
                        product = adjoint @ change[0] if len(change) == 1 else np.einsum("ij,ij->i", adjoint, change)
                        found[np.searchsorted(columns, column)] += product
            scores.append(own)
            parts.append(found)
        whole = np.hstack(scorer.ranks.collect(np.hstack([np.zeros((len(columns), 0)), *parts])))
        return Scores.joined(scorer.ranks.collect(Scores.joined(scores))), whole

    def _under_risk(self, costs: Array, derivatives: Array) -> Array:
        """With a term that has no mean, for what the level's own error does."""
        if (risk := self.scorer.risk) is None:
            return derivatives
        tilts = self.scorer.tilts()
        terms = np.ones((len(costs), 1)) if tilts is None else risk.terms(tilts)
        excess = costs - risk.levels(costs, tilts)
        weights, bent = risk.weights(excess), terms * risk.curvatures(excess)[:, None]
        moves = np.linalg.lstsq(terms.T @ bent, (derivatives @ bent).T)[0]
        return np.asarray(derivatives * weights - (terms @ moves).T * (weights - 1))

    def _ends(self, bump: Array, paths: int, raw: bool = False) -> Array:
        """The change in each path's cost, or unless it is `raw` in its share of the criterion, across the bump."""
        scorers = [resized(self._shifted(sign * bump), paths) for sign in (1, -1)]
        scores = [scorer.scores(self.policy, "the policy, with a parameter moved") for scorer in scorers]
        if raw:
            return np.asarray(self.model.sign * (scores[0].objective - scores[1].objective))
        return np.asarray(scorers[0].costs(scores[0]) - scorers[1].costs(scores[1]))

    def _costs(self, shift: Array, paths: range) -> Array:
        """Finite or not."""
        scorer = self._shifted(shift)
        return np.asarray(self.model.sign * scorer.engine(self.policy).scores(scorer.sampler, paths).objective)

    def _path_jumps(self, path: int, bump: Array, ends: Array, smooth: float) -> bool:
        """Whether most of what its cost departs from its `smooth` change by lies in one of the bump's many parts."""
        own = range(path - path % (2 * self.model.population), path + 1)
        places, bends = [-1.0, 1.0], []
        for _ in range(HALVINGS):
            places.insert(1, sum(places) / 2)
            ends = np.insert(ends, 1, self._costs(places[1] * bump, own)[-1])
            changes = np.diff(ends) - smooth * np.diff(places) / 2
            bends.append(abs(changes[0] - changes[1]))
            half = slice(0, 2) if abs(changes[0]) > abs(changes[1]) else slice(1, 3)
            places, ends = places[half], ends[half]
        return bool(bends[-1] > max(bends) / 4 and bends[-1] > 1e3 * np.finfo(self.engine.dtype).eps * abs(ends).max())

    def _jumping(self, columns: Array, derivatives: Array) -> list[int]:
        """The columns under which some path's cost jumps. The suspects are those that their slopes explain least."""
        bump = np.zeros(len(self.sizes))
        bump[columns] = PROBING * self.sizes[columns] * np.random.default_rng(0).uniform(1, 2, len(columns))
        smooth, scorer = 2 * bump[columns] @ derivatives, self.scorer
        ends = np.array(
            [np.concatenate(scorer.ranks.collect(self._costs(sign * bump, scorer.own_paths))) for sign in (-1, 1)]
        )
        missed = np.nan_to_num(
            abs(ends[1] - ends[0] - smooth) / (abs(smooth) + abs(smooth).mean() + 1e-300), posinf=0.0
        )
        if not any(
            missed[path] and self._path_jumps(path, bump, ends[:, path], smooth[path])
            for path in np.argsort(-missed)[:SUSPECTS]
        ):
            return []
        if len(columns) == 1:
            return [int(columns[0])]
        halves = np.array_split(np.arange(len(columns)), 2)
        return [column for half in halves for column in self._jumping(columns[half], derivatives[half])]

    def _bridged(self, column: int, costs: Array) -> Array:
        """Central differences, as wide as it takes for enough paths to cross a jump."""
        share, paths = NARROWEST, min(TRIAL_PATHS, self.scorer.paths)
        while share < WIDEST and self._ends(self._bump(column, share), paths, raw=True).var() < BRIDGED * costs.var():
            share *= 2
        return self._differences(column, share)

    def _differences(self, column: int, share: float) -> Array:
        return np.asarray(self._ends(self._bump(column, share), self.scorer.paths) / (2 * share * self.sizes[column]))

    def _may_jump(self) -> bool:
        pasts = self.engine.plan.pasts
        outputs = [pasts.step.outputs[0], *pasts.step.outputs[2:], pasts.terminal.outputs[0], *pasts.observe.outputs]
        return any(node.op in JUMPS and any(arg.op != "constant" for arg in node.args) for node in ordered(outputs))

    def _beyond_the_adjoint(self, drawn: bool) -> bool:
        """Members' risk weights are known only at the end. Some networks read the history or the noise directly."""
        plan = self.engine.plan
        direct = plan.sizes.seeded or plan.frame.open_loop
        return bool((self.scorer.risk and plan.sizes.population > 1) or (direct and drawn))

    def by_path(self, columns: Array) -> tuple[Array, Array]:
        """(columns, paths), whose means are the derivatives; and for each column, whether it is the adjoint's."""
        size = 32 * len(columns) * self.scorer.paths
        limits.require_memory(size, f"{len(columns):,} derivatives on {self.scorer.paths:,} paths", "Use fewer paths.")
        slopes, jumping = self._drawn_slopes(columns)
        scores, derivatives = self._pathwise(columns, slopes)
        if not scores.finite.all():
            self.scorer.scores(self.policy)  # which says why
        if not np.isfinite(derivatives).all():
            raise DivergenceError(f"The paths are finite, but the derivatives through them are not. {REMEDY}")
        costs, smooth = self.model.sign * scores.objective, ~np.isin(columns, jumping)
        if smooth.any() and self._may_jump():
            jumping += self._jumping(columns[smooth], derivatives[smooth])
        shares, beyond = self._under_risk(costs, derivatives), self._beyond_the_adjoint(bool(slopes))
        for index, column in enumerate(columns):
            if column in jumping or beyond:
                shares[index] = (
                    self._bridged(column, costs) if column in jumping else self._differences(column, SLIGHT / 10)
                )
        return self.model.sign * shares, ~np.isin(columns, jumping) & (not beyond)
