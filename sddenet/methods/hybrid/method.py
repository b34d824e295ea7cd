"""Hybrid-Now, as the runner drives it: a guide, then backward passes until they agree, then the test."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from sddenet.engine.base import Scores
from sddenet.engine.device import Device
from sddenet.evaluation.estimates import Estimate
from sddenet.evaluation.intervals import mean_and_error
from sddenet.evaluation.scorer import Scorer, as_policy
from sddenet.evaluation.scoring import cover, trajectories
from sddenet.methods.calibration import initialise_scaling
from sddenet.methods.direct.descent import Descent
from sddenet.methods.direct.evidence import add_evidence
from sddenet.methods.direct.method import WIDENED
from sddenet.methods.direct.settings import BATCH, require_room, resolve
from sddenet.methods.direct.starts import Start
from sddenet.methods.direct.validation import spread_of
from sddenet.methods.fitting import Fitter, plain_mlp
from sddenet.methods.method import Context, Method, Progress, restored, with_saved
from sddenet.model.problem import Problem
from sddenet.model.risk import Entropic, Risk, as_risk
from sddenet.model.sampling import generator
from sddenet.model.step import Rule
from sddenet.model.traced import Model
from sddenet.optimisers.schedule import PEAK_RATE, Schedule
from sddenet.policies.networks import LSTM, MLP, Network, as_network, network_from
from sddenet.policies.networks.base import default_units
from sddenet.policies.policy import Policy, constant_policy, new_policy
from sddenet.policies.staged import StagedPolicy
from sddenet.results import provenance
from sddenet.results.result import CurvePoint, Result, curve_arrays, curve_points
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.errors import DivergenceError

from .backward import BackwardPass, Fitted
from .critic import SHARE
from .effort import FIRST_FIT, Effort
from .levels import levelled
from .simulator import WindowSimulator
from .states import explore
from .window import Window

DEFAULTS = {"iterations": 200, "batch_size": 256, "learning_rate": 0.01}
GUIDES = "global", "constant"
GUIDE_ITERATIONS = 500
PASSES, SETBACKS = 6, 1  # at most; a setback is a pass that ends worse than the policy it explored with
SHAKE, FINE_SHAKE = 0.5, 0.2  # of the first pass, in the control's scales; the second is around a trained guide
FADE, RETREAT = 0.7, 0.35  # what is left of the shake after a gain, and after a setback
# As shares of the spread of the paths' costs:
AGREEMENT = 1e-3  # a pass that loses less is as good as its guide
SMALL_GAIN = 5e-3  # after which another pass would gain next to nothing
DOUBT = 0.05  # an error of the value at time 0 that has the critics' levels mended
VALIDATION_PATHS, VALUED_PATHS = 16_384, 16
MOST_UNITS = 128  # in a default layer
SIGNIFICANT = 2.0  # standard errors
RETURNED = "So the policy is the guide's. If you need no value function, use the global method."
KEPT = "The guide cannot take its place, being a rule or free of the actors' limits."


def _refuse_risk(risk: Risk | None) -> None:
    if isinstance(risk, Entropic):
        raise ValueError(
            "Hybrid-Now adds up expected costs step by step, and entropic risk is not such a sum. "
            "Use the global method, or make the cost so far a state and put its exponential in `terminal`."
        )
    if risk is not None:
        raise ValueError(
            f"{type(risk).__name__} is not time-consistent: what is best from a later step on need not be part of the "
            "best policy from time 0, so Hybrid-Now cannot work backwards. Use the global method."
        )


def _refuse_members(model: Model) -> None:
    members = model.members
    reasons = {
        "`stationary`: it works back from a horizon, with a network for each step": members.stationary,
        "a `population`: its critics read one member, and a member's value depends on them all": model.population > 1,
        "an sd.Random parameter, which is no part of its critics' state": model.family.drawn,
        "`stop`: its critics know no ended paths": members.stop,
        "`chance`, which is no sum of expected costs over the steps": members.chance is not None,
        "a `constraint` without a `penalty`: it cannot search for one": model.finds_penalty,
        "`sensor_noise`: its actors have no memory with which to filter it": members.sensor_noise is not None,
        "`control_bounds` as a method, a Simplex or a Choice: it explores within fixed bounds": model.stated.control,
    }
    for reason, holds in reasons.items():
        if holds:
            raise ValueError(f"Hybrid-Now cannot take {reason}. Use the global method.")


def _network(model: Model, network: Any) -> MLP:
    if getattr(network, "kind", None) != MLP.kind:
        hint = " To learn around a trained policy, pass it as `guide`." if isinstance(network, Policy) else ""
        raise TypeError(f"Hybrid-Now's actors are sd.MLP networks, not {network!r}.{hint}")
    if not plain_mlp(network, "bounds"):
        raise ValueError(
            "Hybrid-Now needs an sd.MLP with hidden layers, which reads the whole state. "
            "Only hidden, activation, lipschitz and bounds may be set."
        )
    units = min(2 * default_units(model), MOST_UNITS)
    return cast(MLP, replace(network, hidden=network.hidden or (units, units), window=0.0))


def _critic(given: Any, actors: MLP) -> Network:
    """By default it has the actors' widths, and is smooth, as its slopes are what they learn from."""
    network = as_network(given, MLP(activation="tanh"))
    if isinstance(network, Network) and network.convex and set(network.chosen()) <= {"hidden"}:
        return network
    if not (plain_mlp(network) and network.lipschitz is None):
        raise ValueError(
            f"Hybrid-Now's critic cannot be {network!r}. Give sd.Convex(), or an sd.MLP with hidden layers, "
            "of which only hidden and activation are set."
        )
    return cast(Network, replace(network, hidden=network.hidden or actors.hidden, window=0.0))


def _sample_values(scorer: Scorer, result: Result, staged: StagedPolicy) -> Array:
    """The critics along the first sample paths."""
    model, count = scorer.model, min(len(result.samples["x"]), VALUED_PATHS)
    sample = trajectories(model, as_policy(model, result.policy), scorer.sampler, count, scorer.device)
    pasts = (np.concatenate([sample.history[:, :-1], sample.x[:, : k + 1]], axis=1) for k in range(model.steps))
    return np.column_stack([staged.value(model.times[k], x, sample.u[:, :k]) for k, x in enumerate(pasts)])


@dataclass(frozen=True)
class HybridState:
    iteration: int = 0  # of the fits; the guide's do not count
    guide_loss: float | None = None  # the first guide's, once it is ready
    passes: int = 0  # that reached time 0
    setbacks: int = 0
    shake: float = SHAKE
    agreed: bool = False
    best: StagedPolicy | None = None
    best_loss: float = math.inf
    behind: float = 0.0  # by how much the best pass is worse than the first guide, if that is significant
    fitted: Fitted | None = None  # of the pass under way
    notes: list[str] = field(default_factory=list)


class HybridNow(Method[Result]):
    """Each pass explores with the best policy so far. A short global descent supplies pilots and the default guide."""

    problem: Problem
    small = True

    def __init__(
        self, problem: Problem, policy: Any, guide: Any, critic: Any, asked: dict[str, Any], saved: Result | None
    ) -> None:
        self.problem, self.model, asked = problem, Model(problem), with_saved(asked, saved)
        _refuse_risk(as_risk(asked["risk"]))
        _refuse_members(self.model)
        default = network_from(saved.settings["network"]) if saved else MLP()
        self.network = _network(self.model, as_network(policy, default))
        self.critic = _critic(saved.settings.get("critic") if saved and critic is None else critic, self.network)
        asked |= {name: value for name, value in DEFAULTS.items() if asked[name] is None}
        _, self.resolved, self.settings = resolve(problem, self.network, asked)
        self.given = None if guide is None or isinstance(guide, str) else as_policy(self.model, guide)
        self.trained = getattr(guide, "policy", guide)  # as it was given, since a staged policy runs as a rule
        named = saved.settings["guide"] if saved and guide is None else "given"
        if self.given is None and (guide is not None or not saved):
            named = checks.choice("guide", guide or "global", GUIDES)
        self.settings |= {"method": "hybrid", "guide": named, "critic": self.critic.settings(), "half_step": False}

    def describe(self, device: Device) -> dict[str, Any]:
        self.model.require_control()
        self.window = Window(self.model)
        require_room(self.problem, self.network, self.resolved, device)
        described = provenance.describe(self.model)
        cover(self.model, self.given, self.model.solution)
        return described

    def start(self, context: Context, saved: Result | None) -> None:
        settings = self.resolved
        if self.settings["guide"] == "given" and self.given is None:
            provenance.refuse_changes(context.options.out, ["its guide is not given again"])
        brief = replace(settings, batch_size=BATCH, schedule=Schedule(GUIDE_ITERATIONS, PEAK_RATE))
        self.context, self.descent = context, Descent(self.model, brief, context, Start())
        self.fitter = Fitter(context.device, settings.dtype, settings.batch_size, settings.seed, context.poll)
        self.current, self.curve = HybridState(), cast(tuple[CurvePoint, ...], ())
        self._pass: BackwardPass | None = None
        if not (saved and saved.checkpoint):
            self.descent.start(LSTM(bounds=self.network.bounds))
            return
        self.descent.restore(saved.checkpoint["descent"])
        self.descent.curve = curve_points(saved.checkpoint["guide_curve"])
        fitted = restored(Fitted, saved.checkpoint["fitted"]) if "fitted" in saved.checkpoint else None
        self.current = replace(restored(HybridState, saved.checkpoint), fitted=fitted)
        self.curve, self.fitter.iteration = curve_points(saved.curve), self.current.iteration
        if self.current.guide_loss is not None:
            if not math.isclose(self._validated(self.first_guide)[0].mean(), self.current.guide_loss, rel_tol=1e-4):
                provenance.refuse_changes(context.options.out, ["its guide has changed"])
            self.losses = self._validated(self.guide)[0]

    @property
    def first_guide(self) -> Policy | Rule:
        if self.settings["guide"] == "constant":
            return constant_policy(self.model, self.descent.state.constant)
        return self.given or self.descent.policy

    @property
    def guide(self) -> Policy | Rule:
        """The best policy so far, whose validation losses are in `losses`."""
        state = self.current
        improved = state.guide_loss is not None and state.best_loss < state.guide_loss
        return as_policy(self.model, state.best) if improved else self.first_guide

    @property
    def spread(self) -> float:
        """Of the paths' costs under the guide. Without noise, a share of their size stands in for it."""
        return max(spread_of(self.losses, self.descent.state.start_loss), 0.05 * abs(float(self.losses.mean()))) or 1.0

    def _validated(self, policy: Policy | Rule, name: str = "the guide") -> tuple[Array, CurvePoint]:
        validation = self.descent.validation
        scorer = validation.scorer(VALIDATION_PATHS)
        scores = scorer.scores(as_policy(self.model, policy), name)
        on_curve = Scores(*(part[: validation.curve.paths] for part in scores))
        return scorer.capped_losses(scores), validation.point(self.fitter.iteration, on_curve)

    def _new_pass(self) -> BackwardPass:
        pilot, guide, state = self.descent.pilot, self.guide, self.current
        controls, self.fitter.dtype = pilot.record(guide).u, self.descent.dtype
        scales = np.maximum(cast(Array, self.descent.state.scales), controls.std(axis=(0, 1)))
        fresh = new_policy(self.model, self.network, False, generator(0))
        bounds, simulator = (fresh.outputs.low, fresh.outputs.high), WindowSimulator(self.window, self.context.device)
        scaled = initialise_scaling(pilot, fresh, np.clip(controls.mean(axis=(0, 1)), *bounds), scales)
        stages = explore(simulator, self.fitter, guide, state.shake * scales, bounds, self.spread, state.passes)
        return BackwardPass(
            simulator, self.fitter, stages, scaled, self.spread, state.passes + state.setbacks, not state.setbacks
        )

    def _advance_pass(self) -> CurvePoint | None:
        """Fit one step, or judge a pass that has fitted them all."""
        state, self._pass = self.current, self._pass or self._new_pass()
        fitted = state.fitted or self._pass.begin(self.network, self.critic)
        if len(fitted.residuals) < self.model.steps:
            fitted = self._pass.extended(fitted, Effort(self.settings["iterations"], self.settings["learning_rate"]))
            self.current = replace(state, fitted=fitted, iteration=self.fitter.iteration)
            return None
        policy = self._pass.policy(fitted)
        losses, point = self._validated(policy, "a pass's policy")
        gain, error = mean_and_error(self.losses - losses, group=self.descent.validation.sampler.group)
        state = replace(state, passes=state.passes + 1, agreed=-AGREEMENT <= gain / self.spread <= SMALL_GAIN)
        if (loss := float(losses.mean())) < state.best_loss:  # so only the first guide can still be better
            is_behind = -gain > max(AGREEMENT * self.spread, SIGNIFICANT * error)
            state = replace(state, best=policy, best_loss=loss, behind=-gain if is_behind else 0.0)
        gained = loss < self.losses.mean()
        self.losses = losses if gained else self.losses
        self._end_pass(state, gained)
        return point

    def _end_pass(self, state: HybridState, gained: bool) -> None:
        shake, setbacks = (
            (FADE * state.shake, state.setbacks) if gained else (RETREAT * state.shake, state.setbacks + 1)
        )
        self.current = replace(state, shake=shake, setbacks=setbacks, fitted=None, iteration=self.fitter.iteration)
        self._pass = None

    def advance(self) -> Progress | None:
        state, point = self.current, None
        if self.settings["guide"] == "global" and not self.descent.state.done:
            self.descent.advance()
        elif state.guide_loss is None:
            self.losses, point = self._validated(self.first_guide)
            is_trained = self.settings["guide"] == "global" or isinstance(self.trained, Policy)
            self.current = replace(
                state, guide_loss=float(self.losses.mean()), shake=FINE_SHAKE if is_trained else SHAKE
            )
        else:
            try:
                point = self._advance_pass()
            except DivergenceError as error:
                if state.setbacks == SETBACKS and state.best is None:
                    raise
                self._end_pass(
                    replace(state, notes=[*state.notes, f"A pass diverged and was left out. {error}"]), False
                )
        if point is None:
            return None
        self.curve += (point,)
        return Progress(planned=self.status()[1], policy=self.policy, **point._asdict())

    @property
    def _substitute(self) -> Policy | None:
        """The first guide, if the passes are worse and it can take their place.

        A rule cannot be saved, and a guide need not keep to the limits that were set for the actors.
        """
        limited = self.network.lipschitz is not None or (self.network.bounds and self.settings["guide"] != "global")
        guide = self.trained if isinstance(self.trained, StagedPolicy) else self.first_guide
        return guide if self.current.behind and isinstance(guide, Policy) and not limited else None

    @property
    def policy(self) -> Policy:
        """Until a pass has ended, that of the global descent."""
        return replace(self._substitute or self.current.best or self.descent.policy, problem=self.problem)

    @property
    def done(self) -> bool:
        return self.current.agreed or self.current.passes == PASSES or self.current.setbacks > SETBACKS

    def status(self) -> tuple[int, int, str]:
        """A pass plans for every descent, though least squares may make some needless."""
        state, done = self.current, self.fitter.iteration
        left = self.model.steps - len(state.fitted.residuals) if state.fitted else self.model.steps + FIRST_FIT - 1
        planned = done + math.ceil((1 + SHARE) * self.settings["iterations"]) * left
        return done, done if self.done else planned, "guide" if state.guide_loss is None else f"pass {state.passes + 1}"

    def state(self) -> dict[str, Any]:
        fitted = self.current.fitted
        guide = {"descent": self.descent.checkpoint(), "guide_curve": curve_arrays(self.descent.curve)}
        return vars(self.current) | {"fitted": fitted and vars(fitted)} | guide

    def result(self, problem: dict[str, Any]) -> Result:
        state, versions = self.current, provenance.library_versions()
        notes = [WIDENED, *state.notes] if self.descent.state.widened else [*state.notes]
        policy = self.policy
        if state.behind:
            outcome = RETURNED if self._substitute else KEPT
            notes.append(f"The best pass is worse than the guide, by {state.behind:.2g} on validation paths. {outcome}")
        stages = None if isinstance(policy, StagedPolicy) else state.best and replace(state.best, problem=self.problem)
        return Result(
            policy, problem, self.settings, versions, curve_arrays(self.curve), state.iteration,
            levelled_off=state.agreed or None, notes=notes, stages=stages,
        )  # fmt: skip

    def _mend_levels(self, outcome: Result, staged: StagedPolicy, test: Estimate) -> StagedPolicy:
        """If the value at time 0 is clearly not what the policy achieves."""
        error = staged.start_value - test.mean - self.model.sign * test.penalty
        if abs(error) <= DOUBT * self.spread + 4 * test.stderr or staged.quadratics is None:
            return staged
        outcome.notes.append(
            f"The critics' value was {error:+.2g} from the simulated one, so each was moved by a constant to agree "
            "with the policy's paths. They may be as far off in single states. Try a larger batch."
        )
        simulator = WindowSimulator(self.window, self.context.device)
        return levelled(staged, as_policy(self.model, outcome.policy), simulator, self.fitter)

    def finish(self, outcome: Result) -> None:
        scorer, scores = add_evidence(outcome, self.descent, self.model)
        outcome.guide = scorer.compare(scores, scorer.scores(self.first_guide, "the guide"))
        if outcome.staged and outcome.test:
            staged = self._mend_levels(outcome, outcome.staged, outcome.test)
            outcome.policy, outcome.stages = (outcome.policy, staged) if outcome.stages else (staged, None)
            outcome.samples["value"] = _sample_values(scorer, outcome, staged)
