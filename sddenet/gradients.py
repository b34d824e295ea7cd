"""Checking the adjoint against central differences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import checks
from .calibration import Pilot
from .checks import Array
from .divergence import REMEDY, DivergenceError, explain
from .engine import new_engine
from .engine.device import choose_device
from .evaluation import Trial, table
from .kernels import controls
from .model import Model
from .networks import LSTM, Network
from .policy import Policy, new_policy
from .problem import Problem
from .risk import Risk, as_risk
from .sampling import Sampler, fixed_history, generator

TOLERANCE = 1e-6
STEP_SIZES = (1e-5, 1e-6, 1e-4, 1e-7, 1e-3, 1e-8)  # small ones avoid kinks, and large ones rounding


@dataclass(frozen=True)
class GradientCheck:
    errors: dict[str, float]  # by weight matrix
    violations: float  # the share of paths on which the penalty was active

    @property
    def error(self) -> float:
        return float(np.max(list(self.errors.values())))

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        verdict += f": the worst relative error is {self.error:.1e}, the limit {TOLERANCE:g}"
        return table([*((name, f"{error:.1e}") for name, error in self.errors.items()), ("result", verdict)])


def _untrained(model: Model, network: Network, seed: int, risk: Risk | None, rng: np.random.Generator) -> Policy:
    """A policy near the one that training starts from."""
    policy = new_policy(model, network, fixed_history(model) is None, rng)
    if network.plain:  # on raw inputs, full-size weights can saturate gates, kill a ReLU output or blow paths up
        policy = policy.with_weights(0.1 * policy.flat_weights())
        policy.shift = policy.shift + (policy.maps == controls.RELU)
    else:
        pilot = Pilot(model, seed, risk)
        policy = pilot.aim(policy, *pilot.best_constant())
    # An output layer of zeros would hide the layers before it, and zero biases put ReLUs on their kinks.
    return policy.with_weights(policy.flat_weights() + 0.02 * rng.standard_normal(policy.parameter_count))


def gradcheck(
    problem: Problem, policy: Any = None, *, paths: int | None = None, seed: int = 0,
    risk: Risk | str | None = None, device: str = "auto", threads: int | None = None,
) -> GradientCheck:  # fmt: skip
    """Compare the adjoint with central differences in float64, for each weight matrix.

    The direction is random, with a part along the adjoint, so the slope is never small by accident.
    Each matrix reports its best step size: a wrong adjoint is wrong at all of them.
    """
    model, chosen, risk = Model(problem), choose_device(device, threads), as_risk(risk)
    model.require_control()
    paths = checks.whole("paths", (2 if chosen.simulated else 32) if paths is None else paths, 1, 2**20)
    seed = checks.whole("seed", seed, 0)
    rng = generator(seed, "gradcheck")
    policy = LSTM() if policy is None else getattr(policy, "policy", policy)
    if isinstance(policy, Network):
        policy = _untrained(model, policy, seed, risk, rng)
    elif not isinstance(policy, Policy):
        raise TypeError(f"gradcheck needs a network, such as sd.LSTM(), or a trained policy, not {policy!r}.")
    sampler = Sampler(model, seed, "gradcheck", "float64")
    engine = new_engine(model, policy, chosen, "float64", paths, training=True)
    trial, start = Trial(model, sampler, paths, chosen), policy.flat_weights()
    scores = trial.run(engine)
    if not np.isfinite(scores).all():
        raise DivergenceError(f"There is no gradient to check: {explain(engine, sampler, range(paths))}. {REMEDY}")
    level = float(np.mean(model.sign * scores[0]))  # any level has a gradient; the best may sit on a kink
    if risk:
        engine.set_risk(risk.kind, risk.slope, level)
    adjoint = engine.to_host(engine.gradient(sampler, range(paths))[0])

    def losses(weights: Array) -> Array:
        engine.weights[...] = engine.xp.asarray(weights)
        objective, penalty, _ = trial.run(engine)
        return np.asarray((risk.loss(model.sign * objective - level) if risk else model.sign * objective) + penalty)

    errors, flat = {}, True
    for name, part in policy.tensors(adjoint).items():
        direction = np.zeros_like(start)
        random = rng.standard_normal(part.shape)
        along = part / (np.linalg.norm(part) or 1.0)
        policy.tensors(direction)[name][...] = random / np.linalg.norm(random) + 2 * along
        slope, errors[name] = adjoint @ direction, np.inf
        for size in STEP_SIZES:
            estimate = np.sum(losses(start + size * direction) - losses(start - size * direction)) / (2 * size)
            error = abs(estimate - slope) / (max(abs(estimate), abs(slope)) or 1.0)
            errors[name] = float(np.fmin(errors[name], error))
            flat = flat and estimate == slope == 0
            if errors[name] < TOLERANCE / 10:
                break
    if flat:
        raise ValueError("There is no gradient to check: no weight affects the objective. Try another seed or policy.")
    return GradientCheck(errors, float(scores[2].mean()))
