"""Scoring any number of policies on one set of paths."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.base import Engine, Scores
from sddenet.engine.device import Device
from sddenet.engine.plan import make_plan
from sddenet.model.risk import Risk
from sddenet.model.sampling import Sampler
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy, constant_policy
from sddenet.policies.staged import StagedPolicy
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError
from sddenet.support.mpi import ALONE, Ranks
from sddenet.tracing.graph import Graph

from .divergence import explain
from .estimates import Comparison, Estimate
from .intervals import reported
from .relay import is_worth_relaying, relayed_scores


def as_policy(model: Model, policy: Any) -> Policy | Rule:
    """A Policy or a rule, from those, a result, a constant control, or None for no control."""
    policy = getattr(policy, "policy", policy)
    if isinstance(policy, Network) or (isinstance(policy, type) and issubclass(policy, Network)):
        raise TypeError(f"{policy!r} is not trained. Pass sd.train(problem, network).policy.")
    if isinstance(policy, StagedPolicy):
        return policy.rule(model)
    if isinstance(policy, Policy):
        policy.warn_if_outside(model)
    if isinstance(policy, Policy) or callable(policy):
        return policy
    name = "A policy that is neither trained nor a function (t, x, u)"
    control = checks.real_array(name, 0.0 if policy is None else policy)
    if control.shape not in ((), (model.m,)):
        raise ValueError(f"A constant control has shape {control.shape}, and must have ({model.m},).")
    return constant_policy(model, control)


class Scorer:
    """The ranks share out the `paths`, in whole populations. `poll` is called between launches, and may raise."""

    def __init__(
        self, model: Model, sampler: Sampler, paths: int, device: Device, risk: Risk | None = None,
        ranks: Ranks = ALONE, poll: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        limits.require_memory(limits.SCORE_BYTES * paths, f"Scoring {paths:,} paths", "Use fewer.")
        self.model, self.sampler, self.paths, self.device = model, sampler, sampler.whole(paths, 2), device
        self.risk, self.ranks, self.poll = risk, ranks, poll
        self._shares: list[tuple[Array, Array]] = []  # of the latest objectives, as a conditional risk takes time

    @property
    def own_paths(self) -> range:
        return self.ranks.share(self.paths, self.sampler.population)

    def tilts(self) -> Array | None:
        """Of each path's known parameters."""
        if self.model.tilts is None or (values := self.sampler.parameters(0, self.paths)) is None:
            return None
        return self.sampler.for_each_path(self.model.tilts(values), self.paths)

    def engine(self, policy: Policy | Rule | Graph) -> Engine:
        return new_engine(self.model, policy, self.device, self.sampler.dtype, self.paths)

    def run(self, engine: Engine) -> Scores:
        """The scores, finite or not."""
        engine.poll = self.poll
        return Scores.joined(self.ranks.collect(engine.scores(self.sampler, self.own_paths)))

    def run_all(self, policies: Sequence[Policy | Rule | Graph]) -> list[Scores]:
        """The same as `run` for each, from one draw of the histories and the noise."""
        if is_worth_relaying(self.sampler, self.own_paths, self.device):
            plans = [make_plan(self.model, policy, self.sampler.dtype) for policy in policies]
            found = relayed_scores(plans, self.sampler, self.own_paths, self.device, self.poll)
        else:
            found = self._in_turn([self.engine(policy) for policy in policies])
        return [Scores.joined(self.ranks.collect(scores)) for scores in found]

    def _in_turn(self, engines: Sequence[Engine]) -> list[Scores]:
        """Of this rank's paths, and for several engines as many at a time as the sampler keeps."""
        paths = self.own_paths
        parts: list[list[Scores]] = [[] for _ in engines]
        length = self.sampler.kept_paths if len(engines) > 1 else max(len(paths), 1)  # a card wants long launches
        for first in paths[::length]:
            for engine, own in zip(engines, parts, strict=True):
                engine.poll = self.poll
                own.append(engine.scores(self.sampler, range(first, min(first + length, paths.stop))))
        return [Scores.joined(own) for own in parts]

    def scores(self, policy: Policy | Rule | Graph, name: str = "the policy") -> Scores:
        """Raises DivergenceError if any path is not finite."""
        (scores,) = self.run_all([policy])
        if len(bad := np.flatnonzero(~scores.finite)):
            paths = range(bad[0] - bad[0] % (2 * self.sampler.population), bad[0] + 1)
            cause = explain(self.engine(policy), self.sampler, paths)
            count = f"{len(bad):,} of {self.paths:,} paths"
            raise DivergenceError(f"Under {name}, {count} are not finite. On path {bad[0]}, {cause}. {REMEDY}")
        return scores

    def costs(self, scores: Scores) -> Array:
        """One number per path, whose mean is the criterion, with lower being better."""
        costs = self.model.sign * scores.objective
        if self.risk is None:
            return costs
        if self.model.tilts is None or scores.objective.shape != (self.paths,):  # few paths of some other draw
            return self.risk.shares(costs)
        if not any(objective is scores.objective for objective, _ in self._shares):
            self._shares = [*self._shares[-2:], (scores.objective, self.risk.shares(costs, self.tilts()))]
        return next(shares for objective, shares in self._shares if objective is scores.objective)

    def losses(self, scores: Scores) -> Array:
        """What training minimises, path by path."""
        return np.asarray(self.costs(scores) + scores.penalty)

    def capped_losses(self, scores: Scores) -> Array:
        """Losses with the very largest penalties capped, or one path in thousands would decide every comparison."""
        with np.errstate(all="ignore"):
            cap = np.quantile(scores.penalty, 0.998, axis=-1, keepdims=True) if scores.penalty.any() else 0.0
            return self.losses(scores._replace(penalty=np.minimum(scores.penalty, cap)))

    def ranked_losses(self, scores: Scores) -> Array:
        """Capped losses, and infinity for those that are not finite."""
        losses = self.capped_losses(scores)
        return np.where(np.isfinite(losses), losses, np.inf)

    def losses_of_many(self, scores: Scores) -> Array:
        """Those, from scores of shape (policies, paths)."""
        if self.risk:
            return np.array([self.ranked_losses(Scores(*one)) for one in zip(*scores, strict=True)])
        return self.ranked_losses(scores)

    def compare(self, scores: Scores, other: Scores) -> Comparison:
        theirs, difference = (
            self.estimate(other),
            reported(self.losses(scores) - self.losses(other), self.sampler.bundle),
        )
        violations = theirs.penalty, theirs.violations, theirs.violation_size
        total = theirs.mean + self.model.sign * theirs.penalty
        return Comparison(theirs.mean, theirs.stderr, *difference, *violations, total)

    def estimate(self, scores: Scores, reference: Scores | None = None) -> Estimate:
        objective = reported(self.model.sign * self.costs(scores), self.sampler.bundle)
        comparison = None if reference is None else self.compare(scores, reference)
        penalty, violations = float(scores.penalty.mean()), float(np.mean(scores.shortfall > 0))
        size = float(scores.shortfall.mean()) / violations if violations else 0.0
        risk, population = str(self.risk or "mean"), self.sampler.population
        return Estimate(*objective, self.paths, penalty, violations, risk, comparison, size, population)

    def solution_scores(self) -> Scores | None:
        """The problem's own known policy, if it has one that stays finite here."""
        solution = self.model.solution
        try:
            return None if solution is None else self.scores(solution, "the problem's `solution`")
        except DivergenceError as error:
            warnings.warn(f"No gap is reported. {error}", RuntimeWarning, stacklevel=3)
            return None
