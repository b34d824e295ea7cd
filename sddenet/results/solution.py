"""What `solve` leaves behind."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from sddenet.evaluation.estimates import known
from sddenet.model.pde import PDE, Equation
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.policy import Policy
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.text import table


@dataclass(eq=False)
class Solution:
    """u and ∇u are accurate where the forward diffusion goes, which at time 0 is x₀ alone."""

    kind: ClassVar[str] = "solution"

    value: float  # u(0, x₀), or NaN while it is unfinished
    networks: list[Policy]  # one for each step, or Deep BSDE's one for all
    residuals: Array  # the root mean square of each network's loss, on fresh paths
    problem: dict[str, Any]
    settings: dict[str, Any]
    versions: dict[str, str]
    seconds: float
    pde: PDE | None = None  # only for its obstacle
    finished: bool = True
    checkpoint: dict[str, Any] | None = None  # what an unfinished solve needs to go on
    notes: list[str] = field(default_factory=list)
    error_estimate: float = math.nan  # of |value - u(0, x₀)|, from the time step and the networks; NaN if not known

    def attach(self, pde: PDE) -> None:
        self.pde = Equation(pde).pde

    def measures(self) -> dict[str, Any]:
        """What a sweep tabulates: the value is its objective, and the error its gap."""
        exact, estimate = self.problem["exact"], self.error_estimate
        gap = {"reference": exact, "gap": self.error, "gap_stderr": known(estimate / abs(exact)) if exact else None}
        return {"objective": self.value, "stderr": known(estimate), "seconds": self.seconds, **gap}

    def network_at(self, t: float, x: Any) -> tuple[Feedforward, Array]:
        """The network for time t, and x as an array of points."""
        if not self.finished:
            raise ValueError("The solve is unfinished. Continue it with --resume (resume=True in Python).")
        steps, dim = self.problem["steps"], len(self.problem["start"])
        k = checks.whole_steps("t", t, self.problem["horizon"] / steps, 10 * steps)
        if k >= steps:
            raise ValueError(
                f"t must be a time of the grid before the horizon, {self.problem['horizon']:g}, not {t:g}."
            )
        points = checks.real_array("x", x)
        points = points[..., None] if dim == 1 and points.shape[-1:] != (1,) else points
        if points.shape[-1:] != (dim,):
            raise ValueError(f"x has shape {points.shape}, and its last axis must have length {dim}.")
        return Feedforward(self.networks[0], k) if len(self.networks) < steps else Feedforward(self.networks[k]), points

    def u(self, t: float, x: Any) -> Array:
        """u at one time of the grid, for points of shape (..., dim)."""
        network, points = self.network_at(t, x)
        if self.settings["method"] == "deep-bsde" and (t > 0 or np.any(points != self.problem["start"])):
            raise ValueError("Deep BSDE learns u only at (0, x₀), and its gradient everywhere. Use dbdp1 for u.")
        if not self.problem["obstacle"]:
            return np.asarray(network.value(points))
        if self.pde is None:
            raise ValueError("This solution has an obstacle, which is code. Load it with sd.load(path, pde).")
        stopping = [np.sum(self.pde.obstacle(t, point)) for point in points.reshape(-1, points.shape[-1])]
        return np.maximum(network.value(points), np.reshape(stopping, points.shape[:-1]))

    def gradient(self, t: float, x: Any) -> Array:
        """∇u, with the shape of x. With an obstacle, it holds where it is best not to stop."""
        network, points = self.network_at(t, x)
        return np.asarray(network.gradient(points))

    @property
    def error(self) -> float | None:
        """The value's relative error, if the PDE knows its `exact` one."""
        exact = self.problem["exact"]
        return (self.value - exact) / abs(exact) if exact else None

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one HDF5 file, atomically. An existing file is replaced only with `overwrite`."""
        from .storage import save

        save(self, path, overwrite)

    def plot(self, path: str | os.PathLike[str] | None = None, **options: Any) -> Any:
        """u and its slope along the first axis, and the residuals. See `sddenet.plot`."""
        from sddenet.plotting.figures import plot

        return plot(self, path, **options)

    def rows(self) -> list[tuple[str, str]]:
        if not self.finished:
            return [("value", "not known, as the solve is unfinished")]
        rows = [("value", f"{self.value:.7g}")]
        if not math.isnan(self.error_estimate):
            share = f", or {100 * self.error_estimate / abs(self.value):.2g} %" if self.value else ""
            rows.append(("error estimate", f"{self.error_estimate:.2g}{share}"))
        if self.error is not None:
            rows.append(("exact value", f"{self.problem['exact']:.7g}, an error of {100 * self.error:+.3f} %"))
        rows.append(("largest residual", f"{self.residuals.max():.3g}"))
        rows.append(("method", f"{self.settings['method']}, in {self.seconds:.1f} s"))
        return rows + [("note", note) for note in self.notes]

    def summary(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        facts = {"value": self.value, "exact": self.problem["exact"], "error": self.error, "finished": self.finished}
        facts |= {
            "error_estimate": known(self.error_estimate),
            "notes": self.notes,
        }
        return facts | {"residual": float(self.residuals.max(initial=0)), "seconds": self.seconds, **self.settings}

    def __repr__(self) -> str:
        return table(self.rows())
