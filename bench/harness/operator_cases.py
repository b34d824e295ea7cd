"""The neural operators, at their default sizes, on the problem of tracking with preview."""

from __future__ import annotations

import functools
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from sddenet.model.traced import Model
from sddenet.policies.networks import NETWORKS
from sddenet.policies.policy import Policy, new_policy

from .cases import Case

OPERATORS = "deeponet", "fourier"


@functools.cache
def example() -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "robust_control.py"))


@dataclass(frozen=True)
class OperatorCase(Case):
    """`name` is one of `OPERATORS`."""

    family: ClassVar[str] = "operator"

    def build(self) -> tuple[Model, Policy]:
        model = Model(example()["Preview"](**self.settings))
        return model, new_policy(model, NETWORKS[self.name](**self.options), False, np.random.default_rng(0))
