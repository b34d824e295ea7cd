"""Fitting a network to a loss, on the engine that trains policies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..adam import SKIPPED
from ..checks import Array
from ..divergence import DivergenceError
from ..engine import new_engine
from ..engine.device import Device
from ..model import Model
from ..networks import MLP, SlopedMLP
from ..policy import Policy, constant_policy, new_policy
from ..problem import SeesNoise
from ..sampling import Sampler, generator
from ..schedule import cosine_rate
from ..stepper import Stepper
from .rotated import RotatedAdam

Loss = Callable[[Any, Any, Any], Any]  # (a row of data, the network's outputs, standard normal noise) -> a number
CHECK_PATHS = 4096


class OneStep(SeesNoise):
    """E loss(row, outputs, noise) over random `rows`, whose first `dim` columns the network reads.

    Unless their sizes are given, the outputs are (u, ∇u) and the noise has `dim` components.
    """

    horizon, steps = 1.0, 1

    def __init__(self, rows: Array, dim: int, loss: Loss, *, outputs: int = 0, noises: int = 0) -> None:
        self._rows, self._dim, self._loss = rows, dim, loss
        self.state_dim, self.control_dim, self.noise_dim = rows.shape[1], outputs or dim + 1, noises or dim

    def history(self, t: Any, rng: np.random.Generator, paths: int) -> Array:
        return self._rows[rng.integers(len(self._rows), size=paths), None]

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return x[: self._dim]

    def drift(self, *step: Any) -> float:
        return 0.0

    def running(self, t: float, x: Any, u: Any, noise: Any = None) -> Any:
        return self._loss(x.copy(), u.copy(), noise)


@dataclass
class Fitter:
    device: Device
    dtype: str
    batch: int
    seed: int
    report: Callable[[int], None]  # told of iterations done
    iteration: int = 0  # counts on from fit to fit, so that no two see the same noise

    def network(self, problem: SeesNoise, network: MLP, points: Array, values: Array) -> Policy:
        """A fresh network for (u, ∇u), scaled for u to be like `values` on `points`."""
        policy = new_policy(Model(problem), network, False, generator(self.seed, "weights"))
        deviation, size = points.std(axis=0, dtype=float), float(values.std()) or float(abs(values.mean())) or 1.0
        spread = 1 / np.where(deviation > 0, deviation, 1.0)
        slopes = size * spread / (1 if isinstance(network, SlopedMLP) else math.sqrt(len(spread)))
        offset, scale = np.append(values.mean(), 0 * spread), np.append(size, slopes)
        clock = policy.clock * (policy.steps > 1)
        return dataclasses.replace(
            policy, centre=points.mean(axis=0, dtype=float), spread=spread, offset=offset, scale=scale, clock=clock
        )

    def stepper(self, model: Model, policy: Policy) -> Stepper:
        policy = dataclasses.replace(policy, state_dim=model.n, problem=None)  # it reads only the first columns
        return Stepper(model, policy, self.device, self.dtype, self.batch, self.seed)

    def fit(self, problem: SeesNoise, policy: Policy, iterations: int, peak: float, what: str) -> tuple[Policy, float]:
        """The trained network, and its loss on fresh paths."""
        model = Model(problem)
        stepper = self.stepper(model, policy)
        for done in range(iterations):
            stepper.step(self.iteration + done, peak * cosine_rate(done, iterations))
            if done % 100 == 99:
                self.report(self.iteration + done)
        self.iteration += iterations
        fresh = Sampler(model, self.seed, f"residual {self.iteration}", self.dtype)
        loss = stepper.engine.scores(fresh, range(2 if self.device.simulated else CHECK_PATHS))[0].mean()
        if not math.isfinite(loss) or 2 * stepper.adam.counters[SKIPPED] > iterations:
            raise DivergenceError(
                f"The loss is not finite in {what}. Keep logs, roots and divisions in range with np.maximum, "
                "or use more steps or a lower learning rate."
            )
        return stepper.policy, float(loss)

    def each(self, rows: Array, dim: int, function: Callable[[Any], Any]) -> Array:
        """A traced function's value on every row."""
        model = Model(OneStep(rows, dim, lambda row, outputs, noise: function(row)))
        engine = new_engine(model, constant_policy(model), self.device, "float64", len(rows))
        return engine.scores(Sampler(model, 0, "rows", "float64", history=rows[:, None]), range(len(rows)))[0]


@dataclass
class Tracker(Fitter):
    """Fits one network to a sequence of similar losses, each of which takes its noise with both signs."""

    _adam: RotatedAdam | None = None

    def stepper(self, model: Model, policy: Policy) -> Stepper:
        stepper = super().stepper(model, policy)
        stepper.adam = self._adam = (self._adam or RotatedAdam(stepper.engine)).bound(stepper.engine)
        stepper.sampler = Sampler(model, self.seed, "train", self.dtype)  # a pair would be one point twice
        return stepper
