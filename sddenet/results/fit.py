"""What `fit` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sddenet.model.problem import Problem
from sddenet.support.checks import Array
from sddenet.support.text import plus_minus, table


class Profile(NamedTuple):
    """The best log-likelihood at each value of one parameter, on the same observations."""

    values: Array
    log_likelihood: Array


@dataclass(eq=False)
class Fit:
    values: dict[str, Any]  # by name, each a number or an array
    stderr: dict[str, Any]  # likewise. Infinite where the data do not determine the value
    log_likelihood: float
    problem: Problem  # with the values in place
    labels: list[str]  # of every number in the values, such as "gain[1]"
    covariance: Array  # in the order of the labels
    residuals: Array  # (transitions, noisy components): standard normal and independent, if the model is right
    unidentified: list[list[str]]  # each a group of labels that the data cannot tell apart
    profiles: dict[str, Profile]
    notes: list[str]

    def rows(self) -> list[tuple[str, str]]:
        values, errors = (
            np.concatenate([np.ravel(one) for one in part.values()]) for part in (self.values, self.stderr)
        )
        rows = [
            (label, f"{value:.6g}, not determined" if math.isinf(error) else plus_minus(value, error))
            for label, value, error in zip(self.labels, values, errors, strict=True)
        ]
        rows.append(("log-likelihood", f"{self.log_likelihood:.2f} on {len(self.residuals):,} transitions"))
        return rows + [("note", note) for note in self.notes]

    def __repr__(self) -> str:
        return table(self.rows())
