"""Derivatives of the objective by named parameters, with the policy held as it is."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.model.parameters import parameters, rebuilt
from sddenet.model.problem import Problem
from sddenet.model.risk import Risk
from sddenet.model.traced import Model
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.mpi import Ranks
from sddenet.support.text import plus_minus, table
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.parameters import Parameter

from .derivatives import Derivatives
from .estimates import known
from .intervals import reported
from .scorer import as_policy
from .scoring import prepared

NUDGE = 1e-9  # of a value: a branch on it must go the same way on both sides
SHOWN = 12  # components of an array


@dataclass(frozen=True)
class Sensitivity:
    """Numbers, or arrays of the parameter's shape. A standard error is NaN if the paths' tail is too heavy for one."""

    mean: Any
    stderr: Any
    method: str  # "adjoint", or "differences" where the parameter moves a jump


class Sensitivities(dict[str, Sensitivity]):
    def rows(self) -> list[tuple[str, str]]:
        rows = []
        for name, found in self.items():
            means, errors = np.asarray(found.mean), np.asarray(found.stderr)
            how = " (by differences)" * (found.method != "adjoint")
            for index in list(np.ndindex(means.shape))[:SHOWN]:
                rows.append((f"{name}{list(index) or ''}", plus_minus(means.item(index), errors.item(index)) + how))
            if means.size > SHOWN:
                rows.append((name, f"and {means.size - SHOWN:,} more components"))
        return rows

    def summary(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        plain = np.vectorize(known, [object])
        return {
            name: {"mean": np.asarray(one.mean).tolist(), "stderr": plain(one.stderr).tolist(), "method": one.method}
            for name, one in self.items()
        }

    def __str__(self) -> str:
        return table(self.rows())


def _as_parameter(problem: Problem, name: str) -> Any:
    value = getattr(problem, checks.choice("parameter", name, [*parameters(problem)]))
    if isinstance(value, Traced):
        return value
    if isinstance(value, bool | np.bool_ | str) or value is None or callable(value):
        raise TypeError(f"{name} is {repr(value)[:60]}, which has no derivative. Name a number or an array.")
    array = checks.real_array(name, value)
    nudge = NUDGE * np.where(array != 0, abs(array), 1.0).ravel()
    traced = Traced(Parameter(array.shape, array.ravel() + np.outer([0, -1, 1], nudge)).node(), array.shape)
    traced.writable = False
    return traced


def _columns(model: Model, name: str) -> Array:
    """Of the family's values, in the parameter's shape."""
    value = lift(getattr(model.problem, name))
    if value.node.op != "parameter":
        raise ValueError(
            f"{model.name} derives {name} from other values. Name one of those, or keep it as it is given."
        )
    return np.asarray(np.r_[model.family.columns[value.node.detail]].reshape(value.shape))


def sensitivities(
    problem: Problem, policy: Any, names: str | Iterable[str], *, paths: int | None = None, seed: int = 0,
    steps: int | None = None, risk: Risk | str | None = None, antithetic: bool = False, history: Any = None,
    noise: Any = None, device: str = "auto", dtype: str = "float64", threads: int | None = None, mpi: bool = False,
) -> Sensitivities:  # fmt: skip
    """By name, the derivative of what `evaluate` estimates with the same keywords, on the same paths.

    For an sd.Random parameter, it is the effect of adding to every draw.
    """
    ranks, names = Ranks(mpi), list(dict.fromkeys([names] if isinstance(names, str) else names))
    with ranks.together():
        if not names:
            raise ValueError("Name at least one parameter.")
        if not isinstance(problem, Problem):
            Model(problem)  # which says why
        model = Model(rebuilt(problem, {name: _as_parameter(problem, name) for name in names}))
        places = {name: _columns(model, name) for name in names}
        test = prepared(
            model, as_policy(model, policy), None, ranks, paths=paths, seed=seed, steps=steps, risk=risk,
            antithetic=antithetic, history=history, noise=noise, device=device, dtype=dtype, threads=threads,
        )  # fmt: skip
        if test.scorer.paths == 1:
            raise ValueError("A standard error needs at least 2 paths.")
        columns = np.unique(np.concatenate([place.ravel() for place in places.values()]))
        shares, pathwise = Derivatives(test.scorer, test.policy).by_path(columns)
    figures = np.array([reported(row, test.scorer.sampler.bundle) for row in shares])
    found = Sensitivities()
    for name, place in places.items():
        own = np.searchsorted(columns, place)
        mean, stderr = (part if part.shape else float(part) for part in np.moveaxis(figures[own], -1, 0))
        found[name] = Sensitivity(mean, stderr, "adjoint" if pathwise[own].all() else "differences")
    return found
