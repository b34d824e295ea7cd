"""A value network that is convex whatever its weights are."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddenet.model.traced import Model
from sddenet.support import checks, limits
from sddenet.support.checks import Array

from .base import Network
from .composed import Valued

SHARPNESS = 4.0  # of the affine maps, so that a kink is within reach of weights of a few units
FEWEST_RIDGES, FEWEST_GROUPS, LARGEST_GROUP = 32, 4, 64
FIRST_HEIGHT = 0.25


@dataclass(frozen=True)
class Convex(Valued):
    """A value that is convex in the state for all weights, as a PDE's network or as Hybrid-Now's critic.

    It is an affine map plus a sum of convex units, each times a square. The units are `hidden` softplus ridges,
    soft maxima of groups of affine maps, and the squares of as many affine maps as there are inputs.
    """

    hidden: int | None = None
    kind, convex, gives_controls = "convex", True, False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden is not None:
            object.__setattr__(self, "hidden", checks.whole("hidden", self.hidden, 1, limits.WIDTH))

    def sized(self, dim: int) -> Convex:
        return replace(self, hidden=self.hidden or max(dim, FEWEST_RIDGES))

    def resolved(self, model: Model, own_terms: bool, random_history: bool) -> tuple[Network, int]:
        return self.sized(model.n), 0

    def sloped(self) -> Network:
        return SlopedConvex(**self.chosen())

    def _sizes(self, observed: int) -> tuple[int, int, int]:
        """The ridges, the groups, and the maps in a group: enough for the best of all inputs and a constant."""
        ridges, members = self.hidden or 0, min(observed + 2, LARGEST_GROUP)
        return ridges, max(ridges // members, min(ridges, FEWEST_GROUPS)), members

    def shapes(self, observed: int, controls: int) -> dict[str, tuple[int, int]]:
        ridges, groups, members = self._sizes(observed)
        return {
            "maps": (ridges + groups * members + observed, observed + 2),
            "heights": (ridges + groups + observed, 2),
            "output": (1, observed + 2),
        }

    def initialised(self, weights: dict[str, Array], rng: np.random.Generator) -> None:
        """Each ridge bends somewhere among the standardised inputs, and the squares start along their axes."""
        maps, observed = weights["maps"], weights["maps"].shape[1] - 2
        maps[:, :-2] = rng.standard_normal((len(maps), observed)) / math.sqrt(observed)
        maps[:, -2:] = rng.standard_normal((len(maps), 2)) * [0.0, 1.0]
        maps[-observed:] = np.eye(observed, observed + 2)
        weights["heights"][...] = 0.0, math.sqrt(FIRST_HEIGHT) - 1

    def value_and_slopes(self, weights: dict[str, Any], inputs: Any) -> tuple[Any, Any]:
        points, observed = inputs.shape[:-1], inputs.shape[-1] - 2
        ridges, groups, members = self._sizes(observed)
        sums = (SHARPNESS * inputs) @ weights["maps"].T
        ridge, square = sums[..., :ridges], sums[..., -observed:] / SHARPNESS
        group = sums[..., ridges:-observed].reshape(*points, groups, members)

        softplus, top = np.logaddexp(ridge, 0.0), group.max(axis=-1)
        shares = np.exp(group - top[..., None])
        totals = shares.sum(axis=-1)
        units = np.concatenate([softplus, top + np.log(totals), square**2 * (SHARPNESS / 2)], axis=-1)
        heights = (1 + inputs[..., -2:] @ weights["heights"].T) ** 2 / math.sqrt(units.shape[-1])
        value = (heights * units).sum(axis=-1) / SHARPNESS + (inputs @ weights["output"].T)[..., 0]

        of_groups = shares * (heights[..., ridges:-observed] / totals)[..., None]
        of_sums = [
            heights[..., :ridges] * np.exp(ridge - softplus),
            of_groups.reshape(*points, -1),
            heights[..., -observed:] * square,
        ]
        slopes = np.concatenate(of_sums, axis=-1) @ weights["maps"] + np.ones(1) @ weights["output"]
        return value, slopes[..., :-2]


class SlopedConvex(Convex):
    kind, with_slopes = "sloped-convex", True
