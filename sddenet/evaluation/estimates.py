"""Means with their error bars."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.support.text import plus_minus, table

WITHHELD = (
    "withheld: a few extreme paths decide the figure, so the sample has probably missed worse ones. "
    "Use many more paths, bound the cost, or lower the risk aversion."
)


def known(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value


def _violations(share: float, size: float, penalty: float) -> str:
    by = f", by {size:.3g} (size × time) on those" if size else ""
    return f"{100 * share:.3g} % of paths{by}; mean penalty {penalty:.3g}" if share else "none"


@dataclass(frozen=True)
class Comparison:
    """Another policy on the same paths. `difference` and `gap` count both penalties. Positive means ours is worse."""

    mean: float  # without its penalty
    stderr: float
    difference: float
    difference_stderr: float
    penalty: float = 0.0
    violations: float = 0.0
    violation_size: float = 0.0
    total: float | None = None  # with its penalty; files of format 1 have none

    def _relative(self, value: float) -> float | None:
        base = self.mean if self.total is None else self.total
        return value / abs(base) if base else None

    @property
    def gap(self) -> float | None:
        return self._relative(self.difference)

    @property
    def gap_stderr(self) -> float | None:
        return self._relative(self.difference_stderr)


@dataclass(frozen=True)
class Estimate:
    """The objective, or its `risk` criterion, in the problem's own sign and without the penalty.

    A standard error is NaN if the paths' tail is too heavy for one.
    """

    mean: float
    stderr: float
    paths: int
    penalty: float
    violations: float  # the share of paths that break the constraint
    risk: str = "mean"
    reference: Comparison | None = None
    violation_size: float = 0.0  # the shortfall's integral over time, on the paths that have one
    population: int = 1  # the standard errors are over whole populations

    @property
    def gap(self) -> float | None:
        """The paired shortfall against the reference policy, relative to its objective."""
        return self.reference.gap if self.reference else None

    @property
    def gap_stderr(self) -> float | None:
        return self.reference.gap_stderr if self.reference else None

    def rows(self) -> list[tuple[str, str]]:
        label = "objective" if self.risk == "mean" else f"objective ({self.risk})"
        count = f"{self.paths // self.population:,} populations of {self.population:,}"
        count = count if self.population > 1 else f"{self.paths:,} paths"
        rows = [(label, f"{plus_minus(self.mean, self.stderr)} on {count}")]
        if other := self.reference:
            rows.append(("reference policy", plus_minus(other.mean, other.stderr)))
            gap = plus_minus(other.difference, other.difference_stderr)
            if other.gap is not None and other.gap_stderr is not None:
                gap = f"{plus_minus(100 * other.gap, 100 * other.gap_stderr)} %"
            penalties = ", with both penalties" if self.penalty or other.penalty else ""
            rows.append(("paired gap", f"{gap} (positive is worse{penalties})"))
        rows.append(("constraint violations", _violations(self.violations, self.violation_size, self.penalty)))
        if other and (self.violations or other.violations) and other.total is not None:
            rows.append(("reference's violations", _violations(other.violations, other.violation_size, other.penalty)))
        errors = [self.stderr, other.stderr, other.difference_stderr] if other else [self.stderr]
        return [*rows, ("error bar", WITHHELD)] if np.isnan(errors).any() else rows

    def summary(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        other = self.reference
        return {
            "objective": self.mean, "stderr": known(self.stderr), "paths": self.paths, "risk": self.risk,
            "reference": other and other.mean, "reference_stderr": other and known(other.stderr),
            "gap": self.gap, "gap_stderr": known(self.gap_stderr), "penalty": self.penalty,
            "violations": self.violations, "violation_size": self.violation_size,
            "reference_penalty": other and other.penalty, "reference_violations": other and other.violations,
        }  # fmt: skip

    def __str__(self) -> str:
        return table(self.rows())
