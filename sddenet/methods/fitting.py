"""Fitting a network to a loss, on the engine that trains policies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.device import Device
from sddenet.model.problem import Problem
from sddenet.model.sampling import Sampler, generator
from sddenet.model.step import flattened
from sddenet.model.traced import Model
from sddenet.optimisers.adam import clipped_adam
from sddenet.optimisers.base import NewOptimiser
from sddenet.optimisers.schedule import cosine_rate
from sddenet.policies.networks import MLP, Network
from sddenet.policies.policy import Policy, new_policy
from sddenet.policies.scaling import OutputMap, Standardiser
from sddenet.support.checks import Array
from sddenet.support.errors import DivergenceError
from sddenet.tracing.array import Traced
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.terms import STATE
from sddenet.tracing.trace import record

from .stepper import Stepper

Loss = Callable[[Any, Any, Any], Any]  # (a row of data, the network's outputs, standard normal noise) -> a number
CHECK_PATHS = 4096


class OneStep(Problem):
    """E loss(row, outputs, noise) over random `rows`, whose first `dim` columns the network reads.

    Unless their sizes are given, the outputs are (u, ∇u) and the noise has `dim` components.
    """

    horizon, steps, _checked = 1.0, 1, False

    def __init__(self, rows: Array, dim: int, loss: Loss, *, outputs: int = 0, noises: int = 0) -> None:
        self._rows, self._dim, self._loss = rows, dim, loss
        self.state_dim, self.control_dim, self.noise_dim = rows.shape[1], outputs or dim + 1, noises or dim

    def history(self, t: Any, rng: np.random.Generator, paths: int) -> Array:
        return self._rows[rng.integers(len(self._rows), size=paths), None]

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return x[: self._dim]

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        """The loss takes the place of the row's first number."""
        return flattened([self._loss(x.copy(), u.copy(), noise), x[1:]])

    def terminal(self, x: Any) -> Any:
        return x[0]


@functools.lru_cache(16)
def _mapping_model(width: int, size: int) -> Model:
    return Model(OneStep(np.zeros((1, width)), 1, lambda *step: 0.0, outputs=size))


class RowMap:
    """A traced function's `size` values on rows of a `width`, in float64. It runs as a rule, which needs no adjoint."""

    def __init__(self, function: Callable[[Any], Any], width: int, size: int, device: Device) -> None:
        nodes, _ = record(function, lambda: flattened(function(Traced(Node("term", width, (), STATE), (width,)))))
        self.model = _mapping_model(width, size)
        self.engine = new_engine(self.model, Graph(nodes[-1:]), device, "float64", CHECK_PATHS)

    def __call__(self, rows: Array) -> Array:
        sampler = Sampler(self.model, 0, "rows", "float64", history=rows[:, None])
        return np.concatenate([part.u[:, 0].copy() for part in self.engine.recordings(sampler, range(len(rows)))])


def map_rows(rows: Array, function: Callable[[Any], Any], size: int, device: Device) -> Array:
    return RowMap(function, rows.shape[1], size, device)(rows)


def sloped(policy: Policy) -> Policy:
    """A network with one raw output, as one that follows that with its gradient in the observation."""
    network, far = policy.network.sloped(), np.full(len(policy.inputs) + 1, np.inf)
    outputs = replace(OutputMap.clipping(-far, far), scale=np.append(1.0, policy.inputs.inverse_scale))
    return replace(policy, network=network, outputs=outputs, past_controls=np.zeros((1, len(far))))


def plain_mlp(network: Any, *allowed: str) -> bool:
    """Whether it is an MLP with hidden layers and no window, that sets only what is `allowed` beside their form."""
    if getattr(network, "kind", None) != MLP.kind or network.hidden == () or network.window:
        return False
    return set(network.chosen()) <= {"hidden", "activation", "lipschitz", "window", *allowed}


@dataclass
class Fitter:
    """What a sequence of fits shares."""

    device: Device
    dtype: str
    batch: int
    seed: int
    poll: Callable[[], None] = lambda: None
    iteration: int = 0  # at which the next fit starts, so that no two see the same noise

    def network(self, problem: Problem, network: Network, points: Array, values: Array, size: float = 0.0) -> Policy:
        """A fresh network for (u, ∇u), scaled for u to be like `values` on `points`, or to vary by `size`."""
        policy = new_policy(Model(problem), network, False, generator(self.seed, "weights"))
        policy = replace(policy, inputs=Standardiser.of(points), clock=policy.clock * (policy.steps > 1))
        inputs, size = policy.inputs, size or float(values.std()) or float(abs(values.mean())) or 1.0
        slopes = size * inputs.inverse_scale / (1 if network.with_slopes else math.sqrt(len(inputs)))
        return policy.with_outputs(offset=np.append(values.mean(), 0 * slopes), scale=np.append(size, slopes))


class Fit:
    """One network's descent on one problem, with a warm-up to the `peak` rate and a cosine decay."""

    def __init__(
        self, fitter: Fitter, problem: Problem, policy: Policy, iterations: int, peak: float, what: str,
        new_optimiser: NewOptimiser = clipped_adam, paired: bool = True,
    ) -> None:  # fmt: skip
        self.fitter, self.iterations, self.peak, self.what = fitter, iterations, peak, what
        self.model, self.first, self.done = Model(problem), fitter.iteration, 0
        policy = replace(policy, state_dim=self.model.n, problem=None)  # it reads only the first columns
        sampler = Sampler(self.model, fitter.seed, "train", fitter.dtype, paired=paired)
        self.stepper = Stepper(
            sampler.model, sampler, policy, fitter.device, fitter.batch, new_optimiser, poll=fitter.poll
        )

    def advance(self, count: int) -> None:
        for _ in range(min(count, self.iterations - self.done)):
            self.stepper.step(self.first + self.done, self.peak * cosine_rate(self.done, self.iterations))
            self.done += 1

    def finish(self) -> tuple[Policy, float]:
        """The trained network, and its loss on fresh paths."""
        self.advance(self.iterations)
        self.fitter.iteration = self.first + self.iterations
        fresh = Sampler(self.model, self.fitter.seed, f"residual {self.fitter.iteration}", self.fitter.dtype)
        loss = self.stepper.engine.scores(fresh, range(CHECK_PATHS)).objective.mean()
        if not math.isfinite(loss) or 2 * self.stepper.optimiser.skipped > self.iterations:
            raise DivergenceError(
                f"The loss is not finite in {self.what}. Keep logs, roots and divisions in range with np.maximum, "
                "or use more steps or a lower learning rate."
            )
        return self.stepper.policy, float(loss)
