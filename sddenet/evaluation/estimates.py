"""Means with their error bars."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from sddenet.support.checks import Array
from sddenet.support.text import plus_minus, table


@dataclass(frozen=True)
class Comparison:
    """Another policy on the same paths. A positive `difference` or `gap` means that ours is worse."""

    mean: float
    stderr: float
    difference: float
    difference_stderr: float

    @property
    def gap(self) -> float | None:
        return self.difference / abs(self.mean) if self.mean else None

    @property
    def gap_stderr(self) -> float | None:
        return self.difference_stderr / abs(self.mean) if self.mean else None


@dataclass(frozen=True)
class Estimate:
    """The objective, or its `risk` criterion, in the problem's own sign and without the penalty."""

    mean: float
    stderr: float
    paths: int
    penalty: float
    violations: float  # the share of paths that break the constraint
    risk: str = "mean"
    reference: Comparison | None = None

    @property
    def gap(self) -> float | None:
        """The paired shortfall against the reference policy, relative to its objective."""
        return self.reference.gap if self.reference else None

    @property
    def gap_stderr(self) -> float | None:
        return self.reference.gap_stderr if self.reference else None

    def rows(self) -> list[tuple[str, str]]:
        label = "objective" if self.risk == "mean" else f"objective ({self.risk})"
        rows = [(label, f"{plus_minus(self.mean, self.stderr)} on {self.paths:,} paths")]
        if other := self.reference:
            rows.append(("reference policy", plus_minus(other.mean, other.stderr)))
            gap = plus_minus(other.difference, other.difference_stderr)
            if other.gap is not None and other.gap_stderr is not None:
                gap = f"{plus_minus(100 * other.gap, 100 * other.gap_stderr)} %"
            rows.append(("paired gap", f"{gap} (positive is worse)"))
        violations = f"{100 * self.violations:.3g} % of paths, mean penalty {self.penalty:.3g}"
        return [*rows, ("constraint violations", violations if self.violations else "none")]

    def summary(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        other = self.reference
        return {
            "objective": self.mean, "stderr": self.stderr, "paths": self.paths, "risk": self.risk,
            "reference": other and other.mean, "reference_stderr": other and other.stderr,
            "gap": self.gap, "gap_stderr": self.gap_stderr, "penalty": self.penalty, "violations": self.violations,
        }  # fmt: skip

    def __str__(self) -> str:
        return table(self.rows())


def mean_and_error(values: Array, paired: bool = False) -> tuple[float, float]:
    """The two paths of an antithetic pair count as one draw."""
    draws = values.reshape(-1, 2).mean(axis=1) if paired else values
    return float(draws.mean()), float(draws.std(ddof=1) / math.sqrt(len(draws)))
