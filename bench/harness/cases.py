"""What is timed: a problem, a network in the paper's style, and the sizes of a run."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from sddenet.engine.device import core_count
from sddenet.methods.direct.presets import paper_network
from sddenet.model.problem import Problem
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.networks import NETWORKS
from sddenet.policies.policy import Policy, new_policy
from sddenet.problems import BUILT_IN
from sddenet.support.checks import Array

RATE = 1e-4  # of Adam; it has no bearing on the time of a step
PAPER = [f"{problem}-{network}" for problem in ("portfolio", "consumption", "lq") for network in ("lstm", "mlp")]
SMALL: dict[str, dict[str, Any]] = {  # settings for quick checks; only lq's delay spans the horizon, as in the paper
    "portfolio": {"horizon": 1.5, "steps": 6, "history_length": 1.0},
    "consumption": {"steps": 10},
    "lq": {"steps": 4, "dim": 3},
    "markowitz": {"steps": 6},
}


@dataclass
class Markowitz(Problem):
    """A problem as a user would write it: steer wealth to 1 with orders that execute `delay` later."""

    horizon: float = 1.5
    steps: int = 60
    delay: float = 0.5
    premium: float = 0.5

    def history(self, t: Any, rng: np.random.Generator, paths: int) -> Any:
        return 0.0

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self.premium * u.lag(self.delay)

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return u.lag(self.delay)

    def terminal(self, x: Any) -> Any:
        return np.sum((x - 1) ** 2)


@dataclass(frozen=True)
class Case:
    """`name` is "problem-network". `settings` go to the problem, and `options` to the network."""

    family: ClassVar[str] = "control"  # which implementations race on it
    name: str
    batch: int = 128
    dtype: str = "float32"
    device: str = "cpu"
    threads: int = field(default_factory=core_count)
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def small(self) -> Case:
        problem, kind = self.name.split("-")
        return dataclasses.replace(self, settings=SMALL[problem], options={"hidden": (7, 5) if kind == "mlp" else 5})

    def build(self) -> tuple[Model, Policy]:
        """The model, and a policy whose weights are the same at every call."""
        name, kind = self.name.split("-")
        problem = {**BUILT_IN, "markowitz": Markowitz}[name](**self.settings)
        network = NETWORKS[kind](**self.options, inputs="state", plain=True)
        if name in BUILT_IN:
            network = paper_network(problem, network)
        model = Model(problem)
        return model, new_policy(model, network, True, np.random.default_rng(0))

    def parity_inputs(self) -> tuple[Policy, Array, Array]:
        """Weights, histories and noise. No bias is zero, and a ReLU output is live, so that every term counts."""
        (model, policy), rng, paths = self.build(), np.random.default_rng(1), min(self.batch, 128)
        paths = -(-paths // model.population) * model.population
        policy = policy.with_weights(policy.flat_weights() + 0.01 * rng.standard_normal(policy.parameter_count))
        if policy.network.output == "relu":
            output = policy.weights["output"]
            output[:, 0], output[:, 1:] = 1.0, 0.1 * np.abs(output[:, 1:])
        history = Sampler(model, 0, "parity", float).draws(0, paths).history
        noise = model.h**0.5 * rng.standard_normal((paths, model.steps, model.noises))
        return policy, np.broadcast_to(history, (paths, *history.shape[1:])), noise

    def operations(self) -> int:
        """In a step: each use of a weight is a multiply-add forward, and two more backward."""
        model, policy = self.build()
        uses = sum(
            part.rows * part.cols * (model.steps + policy.warm * part.warms_up) for part in policy.layout.matrices
        )
        return 6 * uses * self.batch
