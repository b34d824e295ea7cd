"""The parameters that a policy was told in training, and the range of them that it saw."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.model.family import Family
from sddenet.model.random import Drawn
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.errors import OutOfRangeWarning
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Node, constant
from sddenet.tracing.parameters import on_samples, parameters_in

SLACK = 0.01  # of a range, as a sample stops short of its law's ends
TAIL = 0.01  # of another family's draws, which may lie beyond the range at each end


@dataclass(frozen=True, eq=False)
class Known:
    name: str
    low: Array  # in the parameter's shape
    high: Array
    centre: float  # over all its components, as is `deviation`
    deviation: float

    @classmethod
    def of(cls, name: str, parameter: Drawn) -> Known:
        samples = parameter.samples.reshape(-1, *parameter.shape)
        return cls(name, samples.min(axis=0), samples.max(axis=0), float(samples.mean()), float(samples.std()) or 1.0)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.low)

    @property
    def size(self) -> int:
        return int(np.size(self.low))

    def stated(self, family: Family) -> Any:
        """Its value in a problem: real, or traced if it varies there too."""
        problem, owner = family.problem, type(family.problem).__name__
        if not hasattr(problem, self.name):
            raise ValueError(f"The policy reads the parameter `{self.name}`, which {owner} lacks.")
        if self.name not in family.attributes:
            return checks.real_array(f"{owner}.{self.name}", getattr(problem, self.name))
        value = lift(getattr(problem, self.name))
        if any(isinstance(one, Drawn) and not one.known for one in parameters_in([value.node])):
            raise ValueError(f"The policy reads `{self.name}`, which {owner} hides. Train one for this problem.")
        return value

    def node(self, family: Family) -> Node:
        """For a policy that reads each of its components."""
        value = self.stated(family)
        if value.size != self.size:
            raise ValueError(
                f"The policy was trained on a `{self.name}` of shape {self.shape}, and {type(family.problem).__name__} "
                f"has shape {value.shape}. Give it one of that shape."
            )
        return value.node if isinstance(value, Traced) else constant(value.ravel())

    def warn_if_outside(self, value: Any, stacklevel: int = 3) -> None:
        """`value` is one, several along a first axis, or a traced one."""
        if isinstance(value, Traced):
            value = np.quantile(on_samples(value.node), [TAIL, 1 - TAIL], axis=0).reshape(2, *value.shape)
        fits = np.shape(value)[np.ndim(value) - len(self.shape) :] == self.shape
        low, high = (self.low, self.high) if fits else (self.low.min(), self.high.max())
        excess = np.maximum(low - value, value - high) - SLACK * (high - low)
        if np.any(excess > 0):
            worst = np.unravel_index(np.argmax(excess), np.shape(excess))
            seen, low, high = (np.broadcast_to(array, np.shape(excess))[worst] for array in (value, low, high))
            warnings.warn(
                f"`{self.name}` {'reaches' if np.size(value) > 1 else 'is'} {seen:.6g}, and the policy was trained on "
                f"{low:.4g} to {high:.4g}, so it may do badly. Train it on a range that covers this.",
                OutOfRangeWarning, stacklevel=stacklevel,
            )  # fmt: skip
