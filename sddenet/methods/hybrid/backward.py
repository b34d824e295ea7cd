"""One backward pass of Hybrid-Now: dynamic programming with an actor and a critic for each step.

From the horizon back, the actor minimises the step's cost plus the next critic's value, and the critic is
then fitted to that sum. Both start from the networks of the step after. Inside, lower values are better.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddenet.methods.fitting import Fit, Fitter, Loss, OneStep
from sddenet.model.sampling import generator
from sddenet.model.traced import Model
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.networks import MLP
from sddenet.policies.policy import Policy, new_policy
from sddenet.policies.scaling import Standardiser
from sddenet.policies.staged import StagedPolicy, control_of
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError

from .critic import fit_critic, rescaled
from .simulator import WindowSimulator
from .states import Stage, penalty_cap

FIRST_FIT = 10  # times the iterations of the later fits, which start warm
LATER_RATE = 0.3  # of the first fit's
REFITS, TRAVELLING = 3, 0.4  # an actor is fitted again if a weight went that share of the way that Adam could take it
HELD_OUT = 8  # one state in so many is kept from the critic, to measure its residual


class _Acting(OneStep):
    def __init__(self, rows: Array, read: Callable[[Any], Any], loss: Loss, model: Model) -> None:
        super().__init__(rows, 1, loss, outputs=model.m, noises=model.noises)
        self._read = read

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return self._read(x.copy())


@dataclass(frozen=True)
class Fitted:
    """The steps that a pass has fitted so far, in order of time, with the networks of the earliest."""

    actor: Policy
    critic: Policy
    actor_weights: Sequence[Array] = ()
    critic_weights: Sequence[Array] = ()
    residuals: Sequence[float] = ()


class BackwardPass:
    """`scaled` gives the actors their network and output map. `spread` is that of the paths' costs."""

    def __init__(
        self, simulator: WindowSimulator, fitter: Fitter, stages: list[Stage], scaled: Policy, spread: float
    ) -> None:
        self.simulator, self.stages, self.scaled, self.spread = simulator, stages, scaled, spread
        self.model, self.window, self.fitter = simulator.model, simulator.window, fitter
        self.seen = [simulator.for_actor(stage.rows, k) for k, stage in enumerate(stages)]
        self.brownian = self.model.problem.noise is None

    def _network(self, network: MLP, inputs: Sequence[Array], outputs: int) -> Policy:
        model = Model(OneStep(inputs[0], inputs[0].shape[1], lambda *step: 0.0, outputs=outputs))
        policy = new_policy(model, network, False, generator(self.fitter.seed, "weights", self.fitter.iteration))
        return replace(policy, inputs=Standardiser.of(*inputs), clock=np.zeros(1))

    def begin(self, network: MLP) -> Fitted:
        """A constant actor, and a critic that is exactly the terminal cost, which is its last input."""
        actor = replace(self._network(network, self.seen, self.model.m), outputs=self.scaled.outputs)
        critic = self._network(MLP(network.hidden, 0.0), [stage.inputs for stage in self.stages], 1)
        weights, layout = critic.flat_weights(), critic.layout
        layout.output_column(weights, self.window.size)[...] = 1 / critic.inputs.inverse_scale[-1]
        layout.output_column(weights, layout.one)[...] = critic.inputs.centre[-1]
        return Fitted(actor, critic.with_weights(weights).with_outputs(scale=np.array([self.model.sign])))

    def actor_problem(self, k: int, later: Feedforward) -> OneStep:
        """An actor would exploit the critic's errors away from its data, so it is held to the stage's band."""
        model, window, stage = self.model, self.window, self.stages[k]
        bands = np.mean(stage.high - stage.low, axis=0, dtype=float)
        stiffness = self.spread / model.steps / np.where(bands > 0, bands, 1.0) ** 2

        def cost(row: Any, control: Any, noise: Any) -> Any:
            _, low, high, own_noise = np.split(row, window.size + model.m * np.arange(3))
            inside = np.clip(control, low, high)
            following, cost, penalty = window.step(row, inside, noise * model.h**0.5 if self.brownian else own_noise, k)
            value = later.value(np.append(following, window.terminal(following, k + 1)))
            value = value if window.fade == 1 else window.fade * value
            return cost + penalty + value + stiffness @ (control - inside) ** 2

        rows = np.hstack([stage.rows, stage.low, stage.high, *([] if self.brownian else [stage.noise])])
        return _Acting(rows, lambda row: window.for_actor(row, k), cost, model)

    def _actor(self, k: int, actor: Policy, later: Policy, iterations: int, peak: float) -> Policy:
        """The best control may jump from one step to the next, and then a warm start needs higher rates."""
        problem = self.actor_problem(k, Feedforward(later))
        for rate in peak * 2.0 ** np.arange(1 + REFITS):
            before = actor.weights["output"]
            actor, _ = Fit(self.fitter, problem, actor, iterations, rate, f"the actor of step {k}").finish()
            if abs(actor.weights["output"] - before).max() < TRAVELLING * rate * iterations / 2:
                break
        return actor

    def _targets(self, k: int, actor: Policy, later: Feedforward) -> Array:
        """Each state's cost from here on. Opposite Brownian increments cancel most of its noise."""
        stage, noises = self.stages[k], [self.stages[k].noise]
        if self.brownian:
            fresh = generator(self.fitter.seed, "targets", self.fitter.iteration).standard_normal(stage.noise.shape)
            noises = [side * self.model.h**0.5 * fresh for side in (1, -1)]
        controls = np.clip(control_of(actor, self.seen[k]), stage.low, stage.high)
        rows, controls = (np.tile(part, (len(noises), 1)) for part in (stage.rows, controls))
        following, costs, penalties = self.simulator.step(rows, controls, np.vstack(noises), k)
        penalties = np.minimum(penalties, penalty_cap(penalties, self.spread))
        totals = costs + penalties + self.window.fade * later.value(self.simulator.for_critic(following, k + 1))
        return np.asarray(totals.reshape(len(noises), -1).mean(axis=0))

    def _critic(self, k: int, actor: Policy, later: Policy, iterations: int, peak: float) -> tuple[Policy, float]:
        """The critic of step k, and its residual."""
        inputs, targets = self.stages[k].inputs, self._targets(k, actor, Feedforward(later))
        finite = np.isfinite(targets)
        if 2 * finite.sum() < len(finite):
            raise DivergenceError(f"Under the actor of step {k}, most costs are not finite. {REMEDY}")
        inputs, targets, held = inputs[finite], targets[finite], max(finite.sum() // HELD_OUT, 1)
        critic = fit_critic(
            self.fitter, later, inputs[held:], targets[held:], iterations, peak, f"the critic of step {k}"
        )
        return critic, float(np.sqrt(np.mean((Feedforward(critic).value(inputs[:held]) - targets[:held]) ** 2)))

    def extended(self, fitted: Fitted, iterations: int, peak: float) -> Fitted:
        """With one more step."""
        k = self.model.steps - 1 - len(fitted.residuals)
        effort = (iterations, LATER_RATE * peak) if len(fitted.residuals) else (FIRST_FIT * iterations, peak)
        actor = self._actor(k, fitted.actor, fitted.critic, *effort)
        critic, residual = self._critic(k, actor, fitted.critic, *effort)
        actors = (actor.flat_weights(), *fitted.actor_weights)
        critics = (rescaled(critic, 1.0).flat_weights(), *fitted.critic_weights)
        return Fitted(actor, critic, actors, critics, (residual, *fitted.residuals))

    def policy(self, fitted: Fitted) -> StagedPolicy:
        """Once every step is fitted."""
        model, actor, terms = self.model, fitted.actor, self.window.terms
        critic = rescaled(fitted.critic, 1.0).with_outputs(scale=np.array([model.sign]))
        critic = replace(critic, terms=terms, state_dim=model.n, problem=None)
        first = replace(
            self.scaled, inputs=actor.inputs, weights=actor.weights, windowed=actor.windowed,
            terms=terms if model.observe is None else None, problem=model.problem, clock=np.zeros(model.steps),
        )  # fmt: skip
        return StagedPolicy(
            **first.fields(),
            actor_weights=np.stack(fitted.actor_weights),
            critic=critic,
            critic_weights=np.stack(fitted.critic_weights),
            residuals=np.array(fitted.residuals),
            start_value=float(Feedforward(critic).value(self.stages[0].inputs).mean()),
        )
