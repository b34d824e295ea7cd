"""Checking the adjoint against central differences."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.device import Device
from sddenet.model.risk import Risk
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.model.variants import jumps_of
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError
from sddenet.support.text import table

from .divergence import explain
from .scorer import Scorer

TOLERANCE = 1e-6
JUMPS_LEFT_OUT = (
    "This is the gradient of each path. It leaves out the jumps that the control can move ({}), "
    "so it is not that of the objective. Training gives them a slope."
)
STEP_SIZES = (1e-5, 1e-6, 1e-4, 1e-7, 1e-3, 1e-8)  # small ones avoid kinks, and large ones rounding


@dataclass(frozen=True)
class GradientCheck:
    errors: dict[str, float]  # by weight matrix
    violations: float  # the share of paths on which the penalty was active
    jumps: int = 0  # comparisons and roundings that the control can change, which this gradient leaves out

    @property
    def error(self) -> float:
        return float(np.max(list(self.errors.values())))

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        verdict += f": the worst relative error is {self.error:.1e}, the limit {TOLERANCE:g}"
        rows = [*((name, f"{error:.1e}") for name, error in self.errors.items()), ("result", verdict)]
        return table([*rows, ("note", JUMPS_LEFT_OUT.format(self.jumps))] if self.jumps else rows)


def check_gradient(
    model: Model, policy: Policy, paths: int, seed: int, risk: Risk | None, device: Device, rng: np.random.Generator
) -> GradientCheck:
    """The direction is random, with a part along the adjoint, so the slope is never small by accident.

    Each matrix reports its best step size: a wrong adjoint is wrong at all of them.
    """
    policy = policy.on(model)
    sampler = Sampler(model, seed, "gradcheck", "float64")
    paths = sampler.whole(paths, 2)
    engine = new_engine(model, policy, device, "float64", paths, training=True)
    scorer, start = Scorer(model, sampler, paths, device), policy.flat_weights()
    scores = scorer.run(engine)
    if not scores.finite.all():
        raise DivergenceError(f"There is no gradient to check: {explain(engine, sampler, range(paths))}. {REMEDY}")
    level = float(np.mean(model.sign * scores.objective))  # any level has a gradient; the best may sit on a kink
    if risk:
        engine.set_risk(risk.kind, risk.slope, level)
    adjoint = engine.to_host(engine.gradient(sampler, range(paths)).gradient)

    def losses(weights: Array) -> Array:
        engine.weights[...] = engine.xp.asarray(weights)
        objective, penalty, _ = scorer.run(engine)
        return np.asarray((risk.loss(model.sign * objective - level) if risk else model.sign * objective) + penalty)

    errors, flat = {}, True
    for name, part in policy.layout.split(adjoint).items():
        direction = np.zeros_like(start)
        random = rng.standard_normal(part.shape)
        along = part / (np.linalg.norm(part) or 1.0)
        policy.layout.split(direction)[name][...] = random / np.linalg.norm(random) + 2 * along
        slope, errors[name] = adjoint @ direction, np.inf
        for size in STEP_SIZES:
            estimate = np.sum(losses(start + size * direction) - losses(start - size * direction)) / (2 * size)
            error = abs(estimate - slope) / (max(abs(estimate), abs(slope)) or 1.0)
            errors[name] = float(np.fmin(errors[name], error))
            flat = flat and estimate == slope == 0
            if errors[name] < TOLERANCE / 10:
                break
    jumps = sum(map(len, jumps_of(model)))
    if flat and not jumps:
        raise ValueError("There is no gradient to check: no weight affects the objective. Try another seed or policy.")
    return GradientCheck(errors, float(np.mean(scores.shortfall > 0)), jumps)
