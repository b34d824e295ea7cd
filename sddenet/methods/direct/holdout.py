"""Following a descent on held-out data, which decides when it stops and which policy it ends on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddenet.evaluation.intervals import mean_and_error
from sddenet.evaluation.scorer import Scorer
from sddenet.evaluation.scoring import default_paths
from sddenet.evaluation.settling import for_length
from sddenet.methods.calibration import held_at
from sddenet.methods.method import restored
from sddenet.model.problem import Problem
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, constant_policy
from sddenet.results import provenance
from sddenet.results.result import Result
from sddenet.support.checks import Array

from .descent import Descent
from .pricing import RARE
from .resampling import independent_paths
from .stages import Stages
from .tailoring import judged_on
from .thinning import thinned

WATCHED_PATHS = 2048
EVIDENCE = 1.0  # standard errors of the held-out gain. More would often throw a real gain away with few data
MILDER = np.linspace(1, 0.1, 10)  # factors on a policy's output layer, which take it towards its start

EARLIER = "The policy is that of iteration {:,}, which did best on the held-out data."
UNPRICED = "The search for a penalty fitted the training data alone, so an earlier or milder policy was kept."
NO_GAIN = (
    "No policy beat the best constant control on the held-out data by more than its error bar, so the constant has "
    "taken its place. Any gain needs more data to be learned or shown."
)


def holdout_model(problem: Any, model: Model) -> Model:
    if not isinstance(problem, Problem):
        raise TypeError(
            "holdout must be the same problem made with other data, such as MyProblem(returns=later), "
            f"not {repr(problem)[:60]}."
        )
    other = Model(problem)
    facts = {"horizon": "horizon", "steps": "steps", "state_dim": "n", "control_dim": "m", "noise_dim": "noises"}
    facts |= {"maximize": "sign", "stationary": "stationary", "penalty or chance": "finds_penalty"}
    facts |= {"population": "population"}
    if changed := [name for name, fact in facts.items() if getattr(model, fact) != getattr(other, fact)]:
        raise ValueError(
            f"The holdout differs from the problem in its {' and '.join(changed)}. Give it only other data."
        )
    return other


def described(holdout: Model, problem: dict[str, Any]) -> dict[str, Any]:
    """What the file records of the holdout, given what it records of the problem."""
    description = provenance.describe(holdout)
    if not provenance.problem_differences(problem, description):
        raise ValueError(
            "The holdout draws the same paths as the problem, so it holds nothing out. "
            "Split the data, and give each its own part."
        )
    return description


def changes(saved: dict[str, Any] | None, now: dict[str, Any] | None) -> list[str]:
    """Between the descriptions of a saved run's holdout and of this one's."""
    if saved is None or now is None:
        return [] if saved is now else [f"it had {'no' if now else 'a'} holdout"]
    return [f"in the holdout, {change}" for change in provenance.problem_differences(saved, now)]


@dataclass(frozen=True)
class HoldoutState:
    restarts: int = 0  # tells which of the stages' descents this is about
    losses: tuple[float, ...] = ()  # at each point of its curve
    kept: Policy | None = None  # the latest with the least of them
    kept_at: int = 0
    kept_loss: float = math.inf
    concluded: bool = False
    no_gain: bool = False
    priced: bool | None = None  # once a penalty has been found, whether the policy that came with it stands


class Holdout:
    """While it is `due`, `advance` it before the stages."""

    def __init__(self, model: Model, stages: Stages, checkpoint: dict[str, Any] | None) -> None:
        self.model, self.stages, self._state = model, stages, restored(HoldoutState, checkpoint or {})
        self._watch: tuple[Descent, Scorer] | None = None

    @property
    def state(self) -> HoldoutState:
        restarts = self.stages.state.restarts
        return self._state if self._state.restarts == restarts else HoldoutState(restarts)

    @property
    def due(self) -> bool:
        descent, state = self.stages.descent, self.state
        unseen = len(state.losses) < len(descent.curve) and not descent.search_state.opening
        return unseen or (descent.state.done and not state.concluded) or self._price_is_found

    @property
    def _price_is_found(self) -> bool:
        return self.stages.price is not None and self.stages.done and self.state.concluded and self.state.priced is None

    def curve(self) -> Array:
        """The objective with its penalty, at each point of the descent's curve."""
        missing = len(self.stages.descent.curve) - len(self.state.losses)
        return np.append(self.model.sign * np.array(self.state.losses), [math.nan] * missing)

    def _like(self, trained: Model) -> Model:
        model = thinned(self.model.over(trained.steps) if self.model.stationary else self.model, trained.population)
        return model.priced(trained.penalty) if model.finds_penalty and trained.penalty else model

    def _scorer(self, model: Model, purpose: str, dtype: str, paths: int) -> Scorer:
        settings, context = self.stages.settings, self.stages.context
        sampler = Sampler(model, settings.seed, f"held-out {purpose}", dtype)
        return Scorer(model, sampler, paths, context.device.for_scoring, settings.risk, context.ranks, context.poll)

    def _losses(self, policy: Policy) -> Array:
        descent = self.stages.descent
        if self._watch is None or self._watch[0] is not descent or self._watch[1].sampler.dtype != descent.dtype:
            model = judged_on(self._like(descent.model))
            self._watch = descent, self._scorer(model, "validation", descent.dtype, WATCHED_PATHS)
        scorer = self._watch[1]
        return scorer.ranked_losses(scorer.run(scorer.engine(policy.on(scorer.model))))

    def _widening(self, trained: Model, paths: int) -> float:
        """Of an error bar from so many paths, for it to cover the luck of the held-out data too."""
        return math.sqrt(1 + paths / independent_paths(self._like(trained), trained))

    def advance(self) -> None:
        """Score the latest policy, and end the descent if that is due. Work that is cut short leaves no trace."""
        descent, state = self.stages.descent, self.state
        if self._price_is_found:
            self._state = self._after_pricing(state)
            return
        if len(state.losses) < len(descent.curve):
            policy = replace(descent.policy, problem=None)
            with np.errstate(all="ignore"):
                loss = float(self._losses(policy).mean())
            state = replace(state, losses=(*state.losses, loss))
            if loss <= state.kept_loss:
                state = replace(state, kept=policy, kept_at=descent.state.iteration, kept_loss=loss)
        self._state = self._concluded(state) if descent.state.done or self._round_was_idle(state) else state

    def _round_was_idle(self, state: HoldoutState) -> bool:
        """Whether a round that may be the last has just ended, and none of its policies did best."""
        descent, schedule = self.stages.descent, self.stages.settings.schedule
        span = schedule.round_at(descent.state.iteration - 1)
        ended = descent.state.iteration == span.stop and descent.may_end(span)
        return ended and state.kept_at <= span.start and not descent.searching

    def _concluded(self, state: HoldoutState) -> HoldoutState:
        descent, kept = self.stages.descent, state.kept
        assert kept is not None
        no_gain, held = False, held_at(kept, descent.state.constant)
        if not kept.network.plain:
            with np.errstate(all="ignore"):
                gain, error = mean_and_error(self._losses(held) - self._losses(kept), descent.model.population)
            no_gain = gain <= EVIDENCE * error * self._widening(judged_on(descent.model), WATCHED_PATHS)
        if no_gain or state.kept_at < descent.state.iteration:
            descent.state.levelled_off, descent.state.held = True, False
        descent.state.best, descent.state.done = held if no_gain else kept, True
        return replace(state, concluded=True, no_gain=no_gain)

    def _after_pricing(self, state: HoldoutState) -> HoldoutState:
        """That search trains on, unwatched. Of its policy and earlier ones, keep the best that meets the constraint."""
        descent, kept = self.stages.descent, state.kept
        assert kept is not None
        milder = [replace(kept, weights=kept.weights | {"output": share * kept.weights["output"]}) for share in MILDER]
        held = held_at(kept, descent.state.constant)
        policies = [held] if state.no_gain else [descent.state.best, *milder, held]
        model = judged_on(self._like(descent.model))
        scorer = self._scorer(model, "pricing", descent.dtype, 4 * WATCHED_PATHS)
        target, paths = model.members.chance or RARE, min(independent_paths(model, descent.model), scorer.paths)
        allowed, ranks = target + EVIDENCE * math.sqrt(target / paths), []
        for scores in scorer.run_all([policy.on(model) for policy in policies]):
            excess = max(np.mean(scores.shortfall > 0) - allowed, 0.0)
            ranks.append((excess, scorer.costs(scores).mean()) if scores.finite.all() else (math.inf, 0.0))
        chosen = ranks.index(min(ranks))
        descent.state.best = policies[chosen]
        return replace(state, priced=chosen == 0, no_gain=policies[chosen] is held)

    def add_evidence(self, result: Result, tested: Model) -> None:
        """The test again, on the held-out data. `tested` is the model of the first."""
        model, state = self._like(tested), self.state
        scorer = self._scorer(model, "test", "float64", self.stages.settings.test_paths or default_paths(model))
        scores = scorer.scores(for_length(model, result.policy), "the trained policy, on the held-out data")
        held = scorer.run(scorer.engine(constant_policy(model, self.stages.descent.state.constant)))
        estimate, widening = scorer.estimate(scores), self._widening(tested, scorer.paths)
        result.holdout = replace(estimate, stderr=widening * estimate.stderr)
        if held.finite.all() and result.constant:
            other = scorer.compare(scores, held)
            errors = {"stderr": widening * other.stderr, "difference_stderr": widening * other.difference_stderr}
            result.holdout_constant = replace(other, **errors)
        if state.no_gain:
            result.notes.append(NO_GAIN)
        elif state.priced is False:
            result.notes.append(UNPRICED)
        elif state.concluded and state.kept_at < result.iterations and not state.priced:
            result.notes.append(EARLIER.format(state.kept_at))
