"""One sweep of Hybrid-Now: dynamic programming with an actor and a critic for each step.

From the horizon back, the actor minimises the step's cost plus the next critic's value, and the critic is
then fitted to that sum. Both start from the networks of the step after. Inside, lower values are better.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..checks import Array
from ..divergence import REMEDY, DivergenceError
from ..model import Model
from ..networks import MLP
from ..policy import Policy, new_policy
from ..sampling import generator
from ..staged import StagedPolicy, control_of
from .critic import fit_critic, rescaled
from .fitting import Loss, OneStep
from .frozen import Frozen
from .mover import Mover
from .pool import Stage, moments, penalty_cap

FIRST_FIT = 10  # times the iterations of the later fits, which start warm
LATER_RATE = 0.3  # of the first fit's
REFITS, TRAVELLING = 3, 0.4  # an actor is fitted again if a weight went that share of the way that Adam could take it
HELD_OUT = 8  # one state in so many is kept from the critic, to measure its residual
OUTPUT_MAP = "maps", "offset", "scale", "gain", "shift", "low", "high"


class _Acting(OneStep):
    def __init__(self, rows: Array, read: Callable[[Any], Any], loss: Loss, model: Model) -> None:
        super().__init__(rows, 1, loss, outputs=model.m, noises=model.noises)
        self._read = read

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return self._read(x.copy())


class Sweep:
    """`aimed` gives the actors their network and output map. `spread` is that of the paths' costs."""

    def __init__(self, mover: Mover, stages: list[Stage], aimed: Policy, spread: float) -> None:
        self.mover, self.stages, self.aimed, self.spread = mover, stages, aimed, spread
        self.model, self.window, self.fitter = mover.model, mover.window, mover.fitter
        self.seen = [mover.for_actor(stage.rows, k) for k, stage in enumerate(stages)]
        self.brownian = self.model.problem.noise is None

    def _network(self, network: MLP, inputs: Sequence[Array], outputs: int) -> Policy:
        model = Model(OneStep(inputs[0], inputs[0].shape[1], lambda *step: 0.0, outputs=outputs))
        policy = new_policy(model, network, False, generator(self.fitter.seed, "weights", self.fitter.iteration))
        centre, spread = moments(inputs)
        return dataclasses.replace(policy, centre=centre, spread=spread, clock=np.zeros(1))

    def _last_networks(self) -> tuple[Policy, Policy]:
        """A constant actor, and a critic that is exactly the terminal cost."""
        network, size = self.aimed.network, self.window.size
        assert isinstance(network, MLP)
        actor = self._network(network, self.seen, self.model.m)
        critic = self._network(MLP(network.hidden, 0.0), [stage.inputs for stage in self.stages], 1)
        critic.weights["output"][0, [size, size + 2]] = 1 / critic.spread[size], critic.centre[size]
        actor = dataclasses.replace(actor, **{name: getattr(self.aimed, name) for name in OUTPUT_MAP})
        return actor, dataclasses.replace(critic, scale=np.array([self.model.sign]))

    def actor_problem(self, k: int, later: Frozen) -> OneStep:
        """An actor would exploit the critic's errors away from its data, so it is held to the stage's band."""
        model, window, stage = self.model, self.window, self.stages[k]
        widths = np.mean(stage.high - stage.low, axis=0, dtype=float)
        stiffness = self.spread / model.steps / np.where(widths > 0, widths, 1.0) ** 2

        def cost(row: Any, control: Any, noise: Any) -> Any:
            _, low, high, own_noise = np.split(row, window.size + model.m * np.arange(3))
            inside = np.clip(control, low, high)
            following, cost, penalty = window.step(row, inside, noise * model.h**0.5 if self.brownian else own_noise, k)
            value = later.value(np.append(following, window.terminal(following, k + 1)))
            return cost + penalty + value + stiffness @ (control - inside) ** 2

        rows = np.hstack([stage.rows, stage.low, stage.high, *([] if self.brownian else [stage.noise])])
        return _Acting(rows, lambda row: window.for_actor(row, k), cost, model)

    def _actor(self, k: int, actor: Policy, later: Policy, iterations: int, peak: float) -> Policy:
        """The best control may jump from one step to the next, and then a warm start needs higher rates."""
        problem = self.actor_problem(k, Frozen(later))
        for rate in peak * 2.0 ** np.arange(1 + REFITS):
            before = actor.weights["output"]
            actor, _ = self.fitter.fit(problem, actor, iterations, rate, f"the actor of step {k}")
            if abs(actor.weights["output"] - before).max() < TRAVELLING * rate * iterations / 2:
                break
        return actor

    def _targets(self, k: int, actor: Policy, later: Frozen) -> Array:
        """Each state's cost from here on. Opposite Brownian increments cancel most of its noise."""
        stage, noises = self.stages[k], [self.stages[k].noise]
        if self.brownian:
            fresh = generator(self.fitter.seed, "targets", self.fitter.iteration).standard_normal(stage.noise.shape)
            noises = [side * self.model.h**0.5 * fresh for side in (1, -1)]
        controls = np.clip(control_of(actor, self.seen[k]), stage.low, stage.high)
        rows, controls = (np.tile(part, (len(noises), 1)) for part in (stage.rows, controls))
        following, costs, penalties = self.mover.step(rows, controls, np.vstack(noises), k)
        penalties = np.minimum(penalties, penalty_cap(penalties, self.spread))
        totals = costs + penalties + later.value(self.mover.for_critic(following, k + 1))
        return np.asarray(totals.reshape(len(noises), -1).mean(axis=0))

    def _critic(self, k: int, actor: Policy, later: Policy, iterations: int, peak: float) -> tuple[Policy, float]:
        """The critic of step k, and its residual."""
        inputs, targets = self.stages[k].inputs, self._targets(k, actor, Frozen(later))
        finite = np.isfinite(targets)
        if 2 * finite.sum() < len(finite):
            raise DivergenceError(f"Under the actor of step {k}, most costs are not finite. {REMEDY}")
        inputs, targets, held = inputs[finite], targets[finite], max(finite.sum() // HELD_OUT, 1)
        critic = fit_critic(
            self.fitter, later, inputs[held:], targets[held:], iterations, peak, f"the critic of step {k}"
        )
        return critic, float(np.sqrt(np.mean((Frozen(critic).value(inputs[:held]) - targets[:held]) ** 2)))

    def _staged(self, actors: Sequence[Policy], critics: Sequence[Policy], residuals: Sequence[float]) -> StagedPolicy:
        model, first, terms = self.model, actors[0], self.window.terms
        critics = [rescaled(critic, 1.0) for critic in critics]
        critic = dataclasses.replace(critics[0], terms=terms, scale=np.array([model.sign]), problem=None)
        fields = vars(self.aimed) | {name: getattr(first, name) for name in ("centre", "spread", "weights", "windowed")}
        fields |= {"terms": terms if model.observe is None else None, "problem": model.problem}
        fields["clock"] = np.zeros(model.steps)
        return StagedPolicy(
            **fields,
            actor_weights=np.stack([actor.flat_weights() for actor in actors]),
            critic=dataclasses.replace(critic, state_dim=model.n),
            critic_weights=np.stack([one.flat_weights() for one in critics]),
            residuals=np.array(residuals),
            start_value=float(Frozen(critic).value(self.stages[0].inputs).mean()),
        )

    def run(self, iterations: int, peak: float) -> StagedPolicy:
        actor, critic = self._last_networks()
        fitted: list[tuple[Policy, Policy, float]] = []
        for k in reversed(range(self.model.steps)):
            effort = (iterations, LATER_RATE * peak) if fitted else (FIRST_FIT * iterations, peak)
            actor = self._actor(k, actor, critic, *effort)
            critic, residual = self._critic(k, actor, critic, *effort)
            fitted.append((actor, critic, residual))
        return self._staged(*zip(*fitted[::-1], strict=True))
