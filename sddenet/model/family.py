"""The parameters of a problem that vary, and the problem with real values in their place."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.array import Traced, lift
from sddenet.tracing.graph import Node
from sddenet.tracing.parameters import VARIES, Parameter, evaluated, parameters_in

from .parameters import own_members
from .problem import Problem
from .random import Drawn

REMEDIES = {
    "control_bounds": "Make `control_bounds` a method of (t, x, u), which may read it",
    "discount": "Discount the costs themselves, with np.exp(-rate * t)",
    "horizon": "Keep it at 1, and multiply the drift and the running cost by the length and the diffusion by its root",
}


def _traced_in(value: Any) -> list[Traced]:
    """The traced arrays that an attribute is, or holds."""
    if isinstance(value, Traced):
        return [value]
    if isinstance(value, np.ndarray):
        holds = value.dtype == object and any(getattr(item, "boxed", None) is not None for item in value.flat)
        return [lift(value)] if holds else []
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return [part for item in items if not isinstance(item, int | float) for part in _traced_in(item)]


def _replaced(value: Any, real: Callable[[Traced], Any]) -> Any:
    if not _traced_in(value):
        return value
    if isinstance(value, dict):
        return {key: _replaced(item, real) for key, item in value.items()}
    return (
        type(value)(_replaced(item, real) for item in value) if isinstance(value, list | tuple) else real(lift(value))
    )


class Family:
    """A path's *values* are those of all the parameters, end to end. Most problems have none."""

    def __init__(self, problem: Any) -> None:
        self.problem, self.names = problem, dict[Parameter, str]()
        self.attributes = {name: value for name, value in own_members(problem).items() if _traced_in(value)}
        for name, value in sorted(self.attributes.items(), key=lambda item: (item[0].startswith("_"), item[0])):
            if name in Problem._settings:
                raise ValueError(
                    f"{type(problem).__name__}.{name} cannot vary, and is or depends on {VARIES}. "
                    f"{REMEDIES.get(name, 'Give it one value, and compare others with sd.sweep')}."
                )
            if isinstance(value, Traced | np.ndarray) and (node := lift(value).node).op == "parameter":
                self.names.setdefault(node.detail, name)
        self.require_named(part.node for value in self.attributes.values() for part in _traced_in(value))
        ends = np.cumsum([0, *(parameter.samples.shape[1] for parameter in self.names)]).tolist()
        self.columns = {parameter: slice(*ends[i : i + 2]) for i, parameter in enumerate(self.names)}
        self.drawn = [parameter for parameter in self.names if isinstance(parameter, Drawn)]
        self.known = [parameter for parameter in self.drawn if parameter.known]
        self.size, self.shift = ends[-1], np.zeros(ends[-1])
        self.nodes = {name: parameter.node() for parameter, name in self.names.items()}

    def require_named(self, outputs: Iterable[Node]) -> None:
        if any(parameter not in self.names for parameter in parameters_in(outputs)):
            raise ValueError(
                f"{type(self.problem).__name__} uses an sd.Random that is not one of its parameters. Give each an "
                "attribute of its own, and derive other values from it in a method or in __post_init__."
            )

    def shifted(self, shift: Array) -> Family:
        """With this added to every path's values."""
        other = copy.copy(self)
        other.shift = shift
        return other

    @property
    def typical(self) -> Array:
        """One path's values."""
        return np.concatenate([[], *(parameter.samples[0] for parameter in self.names)]) + self.shift

    def draw(self, rng: np.random.Generator, paths: int) -> Array:
        """(paths, size)."""
        values = np.tile(self.typical, (paths, 1))
        for parameter in self.drawn:
            values[:, self.columns[parameter]] = parameter.draw(rng, paths) + self.shift[self.columns[parameter]]
        self.check_assumptions(self.split(values))
        return values

    def split(self, values: Array) -> dict[Parameter, Array]:
        return {parameter: values[..., columns] for parameter, columns in self.columns.items()}

    def by_name(self, values: Array) -> dict[str, Array]:
        """Each in its own shape."""
        return {self.names[one]: part.reshape(len(part), *one.shape) for one, part in self.split(values).items()}

    def check_assumptions(self, values: dict[Parameter, Array]) -> None:
        for parameter in self.drawn:
            for condition in parameter.assumptions:
                read = set(parameters_in([condition.output]))
                if read <= values.keys() and len(broken := np.flatnonzero(evaluated(condition.output, values) == 0)):
                    drawn = ", ".join(f"{self.names[one]} = {values[one][broken[0]].squeeze()}" for one in read)
                    raise ValueError(
                        f"{type(self.problem).__name__} tests or delays by a parameter in a way that held for its "
                        f"first {len(parameter.samples):,} draws, but not for {drawn}. Bound its distribution, "
                        "use np.where in place of `if`, or give the lag a `longest`."
                    )

    def member(self, values: Array, axes: int = 0) -> Any:
        """The problem with one path's values; or with those of many, in arrays of at least this many axes."""
        if not self.size:
            return self.problem
        given = self.split(np.atleast_2d(values))

        def real(array: Traced) -> Any:
            found = evaluated(array.node, given).astype(array.dtype)
            if axes:
                return found.reshape(len(found), *[1] * (axes - 1 - array.ndim), *array.shape)
            return found.reshape(array.shape) if array.shape else found.item()

        twin = copy.copy(self.problem)
        for name, value in (self.attributes | vars(self.problem)).items():  # with what it has cached since
            vars(twin)[name] = _replaced(value, real)
        return twin
