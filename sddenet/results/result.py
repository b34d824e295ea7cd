"""What a training run leaves behind."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from sddenet.evaluation.estimates import Comparison, Estimate, known
from sddenet.model.problem import Problem
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy
from sddenet.policies.staged import StagedPolicy
from sddenet.support.checks import Array
from sddenet.support.text import plus_minus, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PERCENTS = 1, 5, 15, 25, 35, 50, 65, 75, 85, 95, 99  # of a population's members, in the samples


class CurvePoint(NamedTuple):
    iteration: int
    seconds: float
    objective: float  # on fixed validation paths
    penalty: float


def curve_arrays(points: Sequence[CurvePoint]) -> dict[str, Array]:
    return {name: np.array([getattr(point, name) for point in points]) for name in CurvePoint._fields}


def curve_points(arrays: dict[str, Array]) -> tuple[CurvePoint, ...]:
    return tuple(map(CurvePoint, *(arrays[name].tolist() for name in CurvePoint._fields)))


def _gain(other: Comparison) -> str:
    return plus_minus(0.0 - other.difference, other.difference_stderr)  # which is never minus zero


@dataclass(eq=False)
class Result:
    kind: ClassVar[str] = "run"

    policy: Policy
    problem: dict[str, Any]  # name, parameters, maximize, state_names, control_names, fingerprint
    settings: dict[str, Any]  # as resolved, with the seed
    versions: dict[str, str]
    curve: dict[str, Array]  # by the fields of a CurvePoint, and "holdout" if there is one
    iterations: int
    seconds: float = 0.0
    finished: bool = False
    skipped: int = 0  # batches that were not finite, and so left out of training
    levelled_off: bool | None = None
    notes: list[str] = field(default_factory=list)
    test: Estimate | None = None  # on fresh paths, in float64
    constant: Comparison | None = None  # the best constant control, on the same paths
    holdout: Estimate | None = None  # on the held-out data, with an error bar that allows for their number
    holdout_constant: Comparison | None = None  # likewise
    guide: Comparison | None = None  # the policy whose paths Hybrid-Now started from, likewise
    half_step: Estimate | None = None  # the same problem, solved again with half the step
    curve_reference: float | None = None  # the reference policy on the validation paths
    samples: dict[str, Array] = field(default_factory=dict)  # t, x, u, objective; reference_x, reference_u; value
    checkpoint: dict[str, Any] | None = None  # what an unfinished run needs to go on
    stages: StagedPolicy | None = None  # Hybrid-Now's, if its guide was better and so is the policy

    @property
    def staged(self) -> StagedPolicy | None:
        """Hybrid-Now's actors and critics."""
        return self.policy if isinstance(self.policy, StagedPolicy) else self.stages

    def value(self, t: float, x: Any, u: Any = None) -> Array:
        """Hybrid-Now's value function at one time of the grid. See `StagedPolicy.value`."""
        if self.staged is None:
            raise ValueError("The global method learns no value function. Train with method='hybrid' for one.")
        return self.staged.value(t, x, u)

    @property
    def residuals(self) -> Array | None:
        """The root mean square error of each step's critic, or None for the global method."""
        return None if self.staged is None else self.staged.residuals

    def attach(self, problem: Problem) -> None:
        """Check the policy against the problem, and give it the code that a file cannot hold."""
        model = Model(problem)
        self.policy.on(model).observation(model)
        self.policy = replace(self.policy, problem=problem)
        self.stages = self.stages and replace(self.stages, problem=problem)

    def measures(self) -> dict[str, Any]:
        """What a sweep tabulates."""
        return self.summary()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one HDF5 file, atomically. An existing file is replaced only with `overwrite`."""
        from .storage import save

        save(self, path, overwrite)

    def plot(self, path: str | os.PathLike[str] | None = None, kind: str | None = None, **options: Any) -> Figure:
        """The training curve, the paths and the objective's distribution, or one `kind`. See `sddenet.plot`."""
        from sddenet.plotting.figures import plot

        return plot(self, path, kind, **options)

    def rows(self) -> list[tuple[str, str]]:
        rows = self.test.rows() if self.test else [("objective", "not estimated, as the run is unfinished")]
        if self.constant:
            rows.append(("gain over best constant", _gain(self.constant)))
        if self.holdout:
            rows = [(f"training data: {label}", text) for label, text in rows]
            rows += [(f"held-out data: {label}", text) for label, text in self.holdout.rows()]
        if self.holdout_constant:
            rows.append(("held-out data: gain over best constant", _gain(self.holdout_constant)))
        if self.guide:
            rows.append(("gain over the guide", _gain(self.guide)))
        if self.staged:
            rows.append(("critic's value at time 0", f"{self.staged.start_value:.6g}"))
            rows.append(("largest residual", f"{self.staged.residuals.max():.3g}"))
        if self.half_step and self.test:
            sign, finer = -1 if self.problem["maximize"] else 1, self.half_step
            moved = finer.mean - self.test.mean + sign * (finer.penalty - self.test.penalty)
            change = plus_minus(moved, math.hypot(finer.stderr, self.test.stderr))
            rows.append(
                ("at half the step", f"{plus_minus(self.half_step.mean, self.half_step.stderr)}, a change of {change}")
            )
        states = {True: ", levelled off", False: ", still improving: more iterations may help", None: ""}
        state = states[self.levelled_off] if self.finished else ", unfinished"
        rows.append(("training", f"{self.iterations:,} iterations in {self.seconds:.1f} s{state}"))
        if self.skipped:
            rows.append(("skipped batches", f"{self.skipped:,} were not finite"))
        return rows + [("note", note) for note in self.notes]

    def summary(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        estimate = self.test.summary() if self.test else dict.fromkeys(("objective", "stderr", "gap"))
        constant, half_step = self.constant, self.half_step
        if self.staged:
            estimate |= {"value": self.staged.start_value, "residual": float(self.staged.residuals.max())}
            estimate |= {"gain_over_guide": self.guide and -self.guide.difference}
        if self.holdout:
            other = self.holdout_constant
            estimate["holdout"] = self.holdout.summary() | {
                "gain_over_constant": other and -other.difference,
                "gain_stderr": other and known(other.difference_stderr),
            }
        return estimate | {
            "method": self.settings.get("method", "global"),
            "seconds": self.seconds,
            "iterations": self.iterations,
            "finished": self.finished,
            "levelled_off": self.levelled_off,
            "skipped": self.skipped,
            "notes": self.notes,
            "gain_over_constant": constant and -constant.difference,
            "gain_stderr": constant and known(constant.difference_stderr),
            "half_step": half_step and half_step.summary(),
            "parameters": self.policy.parameter_count,
            "problem": self.problem["name"],
            "seed": self.settings["seed"],
            "device": self.settings["device"],
        }

    def __repr__(self) -> str:
        return table(self.rows())
