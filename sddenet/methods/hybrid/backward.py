"""One backward pass of Hybrid-Now: dynamic programming with an actor and a critic for each step.

From the horizon back, the actor minimises the step's cost plus the next critic's value, and the critic is
then fitted to that sum. Both start from those of the step after. Inside, lower values are better.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sddenet.methods.fitting import Fitter, OneStep
from sddenet.model.sampling import generator
from sddenet.model.traced import Model
from sddenet.policies.critic import Critic, Quadratic
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy, new_policy
from sddenet.policies.scaling import Standardiser
from sddenet.policies.staged import StagedPolicy
from sddenet.support.checks import Array

from .actor import Acting
from .critic import fit_critic
from .effort import Effort
from .lookahead import Lookahead
from .simulator import WindowSimulator
from .states import Stage

MOST_AXES = 128  # of a critic's sum of squares
TRUSTED = 100.0  # times the band, for an actor whose critic needs no network, and so should hold beyond its data


@dataclass(frozen=True)
class Fitted:
    """The steps that a pass has fitted so far, in order of time, with the networks of the earliest."""

    actor: Policy
    critic: Policy
    actor_weights: Sequence[Array] = ()
    critic_weights: Sequence[Array] = ()
    quadratics: Sequence[Array] = ()
    residuals: Sequence[float] = ()


@dataclass
class BackwardPass:
    simulator: WindowSimulator
    fitter: Fitter
    stages: list[Stage]
    scaled: Policy  # it gives the actors their network and output map
    spread: float  # of the paths' costs
    index: int  # among all passes begun
    trusting: bool  # whether a band may be widened

    def __post_init__(self) -> None:
        self.model, self.window = self.simulator.model, self.simulator.window
        self.seen = [self.simulator.for_actor(stage.rows, k) for k, stage in enumerate(self.stages)]

    def _network(self, network: Network, inputs: Sequence[Array], outputs: int) -> Policy:
        model = Model(OneStep(inputs[0], inputs[0].shape[1], lambda *step: 0.0, outputs=outputs))
        policy = new_policy(model, network, False, generator(self.fitter.seed, "weights", self.index))
        return replace(policy, inputs=Standardiser.of(*inputs), clock=np.zeros(1))

    def begin(self, actor: Network, critic: Network) -> Fitted:
        """A convex critic does not read the terminal cost, which need not be convex."""
        first = replace(self._network(actor, self.seen, self.model.m), outputs=self.scaled.outputs)
        inputs = [stage.rows if critic.convex else stage.inputs for stage in self.stages]
        return Fitted(first, self._network(critic, inputs, 1))

    def _earliest(self, fitted: Fitted) -> Critic:
        """Before any step is fitted, it is exactly the terminal cost."""
        size = self.window.size
        if len(fitted.quadratics):
            return Critic(fitted.critic, Quadratic.from_flat(fitted.quadratics[0], size + 1))
        rank = 1 if fitted.critic.network.convex else min(size, MOST_AXES)  # a convex critic uses none
        return Critic(fitted.critic, Quadratic.of_terminal(size + 1, rank).times(self.model.sign))

    def extended(self, fitted: Fitted, effort: Effort) -> Fitted:
        """With one more step."""
        k, later = self.model.steps - 1 - len(fitted.residuals), self._earliest(fitted)
        widening = TRUSTED if self.trusting and not later.quadratic.gain else 1.0
        lookahead = Lookahead(self.simulator, self.stages[k], k, later, self.spread, widening)
        rng = generator(self.fitter.seed, "labels", self.index, k)
        actor = Acting(lookahead, self.seen[k], self.fitter, effort, rng).fitted(fitted.actor)
        critic, residual = fit_critic(lookahead, actor, self.fitter, effort, rng)
        return Fitted(
            actor,
            critic.network,
            (actor.flat_weights(), *fitted.actor_weights),
            (critic.network.flat_weights(), *fitted.critic_weights),
            (critic.quadratic.flat(), *fitted.quadratics),
            (residual, *fitted.residuals),
        )

    def policy(self, fitted: Fitted) -> StagedPolicy:
        """Once every step is fitted. Its values have the objective's own sign."""
        model, actor, terms = self.model, fitted.actor, self.window.terms
        quadratics = [Quadratic.from_flat(flat, self.window.size + 1).times(model.sign) for flat in fitted.quadratics]
        first = replace(
            self.scaled, inputs=actor.inputs, weights=actor.weights, windowed=actor.windowed,
            terms=terms if model.observe is None else None, problem=model.problem, clock=np.zeros(model.steps),
        )  # fmt: skip
        return StagedPolicy(
            **first.fields(),
            actor_weights=np.stack(fitted.actor_weights),
            critic=replace(fitted.critic, terms=terms, state_dim=model.n, problem=None),
            critic_weights=np.stack(fitted.critic_weights),
            quadratics=np.stack([quadratic.flat() for quadratic in quadratics]),
            residuals=np.array(fitted.residuals),
            start_value=model.sign * float(self._earliest(fitted).value(self.stages[0].inputs).mean()),
        )
