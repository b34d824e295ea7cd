"""Criteria beyond the mean, as optimised certainty equivalents: min over w of w + E loss(cost - w).

For a problem that is maximised, the cost is minus the objective, and so the tail that matters is
the low one. Results are in the problem's own sign.

Given known parameters, the criterion is conditional on them: w is then a function, a constant plus weights on *tilts*.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sddenet.kernels.rollout import risk as kernel
from sddenet.support import checks
from sddenet.support.checks import Array

PACE = 0.05  # the share of the way to its best value that the level w moves in one step
PATHS_EACH = 25  # that bear on the level, for each tilt that is fitted to a sample
NEWTON_STEPS, SETTLED = 12, 1e-7  # the latter of the costs' spread


@dataclass(frozen=True)
class Risk:
    kind: ClassVar[int]

    @property
    def slope(self) -> float:
        """The number that `kernels.risk.path_weight` needs."""
        raise NotImplementedError

    def level(self, costs: Array) -> float:
        """The best w for a sample."""
        raise NotImplementedError

    def loss(self, excess: Array) -> Array:
        raise NotImplementedError

    def weights(self, excess: Array) -> Array:
        """loss'(excess), whose mean is 1 at the best w."""
        raise NotImplementedError

    def curvatures(self, excess: Array) -> Array:
        """loss''(excess)."""
        raise NotImplementedError

    @property
    def tail(self) -> float:
        """The share of the paths that bears on the level."""
        return 0.25

    def level_step(self, xp: Any, mean_weight: Any, spread: float) -> Any:
        """How far to move w, given a batch's mean of loss'(cost - w), which is 1 at the best w."""
        raise NotImplementedError

    def terms(self, tilts: Array) -> Array:
        """The columns that a level is made of: a one, and as many of the `tilts` as their paths can pin down."""
        return np.column_stack([np.ones(len(tilts)), tilts[:, : int(len(tilts) * self.tail / PATHS_EACH)]])

    def fitted(self, costs: Array, terms: Array) -> Array:
        """The best weights on the terms, by Newton's method from a regression."""

        def levelled(weights: Array) -> tuple[Array, Array, float]:
            excess = costs - terms @ weights
            shift = self.level(excess)
            value = np.mean(costs - excess + shift + self.loss(excess - shift))
            return weights + shift * np.eye(len(weights))[0], excess - shift, float(value)

        weights, excess, value = levelled(np.linalg.lstsq(terms.T @ terms, terms.T @ costs)[0])
        for _ in range(NEWTON_STEPS if terms.shape[1] > 1 else 0):
            hessian = terms.T @ (terms * self.curvatures(excess)[:, None])
            step = np.linalg.lstsq(hessian, terms.T @ (self.weights(excess) - 1), rcond=1e-6)[0]
            trials = (levelled(weights + step / 4**cuts) for cuts in range(3))
            if not (better := next((one for one in trials if one[2] < value - SETTLED * excess.std()), None)):
                break
            weights, excess, value = better
        return weights

    def levels(self, costs: Array, tilts: Array | None) -> Any:
        """The best w, or with (paths, tilts), one for each path."""
        if tilts is None or not np.isfinite(costs @ costs):
            return self.level(costs)
        terms = self.terms(tilts)
        return terms @ self.fitted(costs, terms)

    def shares(self, costs: Array, tilts: Array | None = None) -> Array:
        """One number per path, whose mean is the criterion. As w is optimal, so is its standard error."""
        level = self.levels(costs, tilts)
        return np.asarray(level + self.loss(costs - level))

    def __str__(self) -> str:
        return f"{type(self).__name__.lower()}:{dataclasses.astuple(self)[0]!r}"


@dataclass(frozen=True)
class CVaR(Risk):
    """The mean of the worst 1 - alpha of the costs."""

    alpha: float = 0.95
    kind = kernel.CVAR

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", checks.number("CVaR's alpha", self.alpha, 0, 1, strict=True))

    @property
    def slope(self) -> float:
        return 1 / (1 - self.alpha)

    def level(self, costs: Array) -> float:
        return float(np.quantile(costs, self.alpha, method="inverted_cdf"))

    def loss(self, excess: Array) -> Array:
        return np.maximum(excess, 0) * self.slope

    def weights(self, excess: Array) -> Array:
        """The paths on the kink share what the others leave."""
        weights, on_kink = self.slope * (excess > 0), abs(excess) <= abs(excess).min()
        weights[on_kink] = 0.0
        return np.where(on_kink, np.clip((len(excess) - weights.sum()) / on_kink.sum(), 0, self.slope), weights)

    def curvatures(self, excess: Array) -> Array:
        """The kink is spread over the paths that are nearest to it."""
        width = np.quantile(abs(excess), min(self.alpha, self.tail) / 2)
        return np.asarray(self.slope * (abs(excess) <= width) / (2 * width or 1.0))

    @property
    def tail(self) -> float:
        return 1 - self.alpha

    def level_step(self, xp: Any, mean_weight: Any, spread: float) -> Any:
        return PACE * spread * xp.minimum(mean_weight - 1, 10.0) / 2


@dataclass(frozen=True)
class Entropic(Risk):
    """log E exp(aversion * cost) / aversion."""

    aversion: float = 1.0
    kind = kernel.ENTROPIC

    def __post_init__(self) -> None:
        object.__setattr__(self, "aversion", checks.number("Entropic's aversion", self.aversion, 0, strict=True))

    @property
    def slope(self) -> float:
        return self.aversion

    def level(self, costs: Array) -> float:
        worst = costs.max()
        return float(worst + np.log1p(np.mean(np.expm1(self.aversion * (costs - worst)))) / self.aversion)

    def loss(self, excess: Array) -> Array:
        return np.expm1(self.aversion * excess) / self.aversion

    def weights(self, excess: Array) -> Array:
        return np.exp(self.aversion * excess)

    def curvatures(self, excess: Array) -> Array:
        return self.aversion * self.weights(excess)

    def level_step(self, xp: Any, mean_weight: Any, spread: float) -> Any:
        return PACE * xp.log(xp.maximum(mean_weight, 1e-30)) / self.aversion


@dataclass(frozen=True)
class MeanVariance(Risk):
    """E cost + lam * Var cost."""

    lam: float = 1.0
    kind = kernel.MEAN_VARIANCE

    def __post_init__(self) -> None:
        object.__setattr__(self, "lam", checks.number("MeanVariance's lam", self.lam, 0, strict=True))

    @property
    def slope(self) -> float:
        return self.lam

    def level(self, costs: Array) -> float:
        return float(costs.mean())

    def loss(self, excess: Array) -> Array:
        return excess + self.lam * excess**2

    def weights(self, excess: Array) -> Array:
        return 1 + 2 * self.lam * excess

    def curvatures(self, excess: Array) -> Array:
        return np.full_like(excess, 2 * self.lam)

    def level_step(self, xp: Any, mean_weight: Any, spread: float) -> Any:
        return 2 * PACE * (mean_weight - 1) / (2 * self.lam)


RISKS: dict[str, Any] = {risk.__name__.lower(): risk for risk in (CVaR, Entropic, MeanVariance)}


def as_risk(risk: Risk | str | None) -> Risk | None:
    """A criterion from itself or from text such as "cvar:0.95". None and "mean" are the plain mean."""
    if risk is None or isinstance(risk, Risk):
        return risk
    if not isinstance(risk, str):
        raise TypeError(f"risk must be sd.CVaR(alpha), sd.Entropic(a) or sd.MeanVariance(lam), not {risk!r}.")
    name, _, value = risk.lower().replace("=", ":").partition(":")
    name = checks.choice("risk", name.strip().replace("-", "").replace("_", ""), ["mean", *RISKS])
    if name == "mean":
        return None
    try:
        number = float(value)
    except ValueError:
        raise ValueError(f"Give the risk as name:number, such as cvar:0.95, not {risk!r}.") from None
    return RISKS[name](number)
