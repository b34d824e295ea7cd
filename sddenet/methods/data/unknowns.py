"""The parameters that a fit estimates, as one vector."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sddenet.model.parameters import constructor_arguments, parameters, rebuilt
from sddenet.model.problem import Problem
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.tracing.array import Traced

ENTRY = re.compile(r"(\w+)\[([-\d\s,]+)\]")
MOST = 1_000


class Unknown(NamedTuple):
    name: str  # as it was asked for: a parameter, or one entry of it
    parameter: str
    entries: Array  # its places in the flattened parameter, in the shape of its value
    place: slice  # in the vector


def _like(value: Array, example: Any) -> Any:
    """As the problem held it. A whole number stays an int if it was one, as it may count steps."""
    if not value.ndim:
        return int(value) if isinstance(example, int | np.integer) and not value % 1 else float(value)
    if isinstance(example, list | tuple):
        return (tuple if isinstance(example, tuple) else list)(value.tolist())
    return value


class Unknowns:
    def __init__(self, problem: Problem, names: Iterable[str]) -> None:
        self.problem, self.parts, self.labels = problem, list[Unknown](), list[str]()
        self._stated: dict[str, Array] = {}
        for name in names:
            self._add(name)
        if len(set(self.labels)) < len(self.labels):
            twice = next(label for label in self.labels if self.labels.count(label) > 1)
            raise ValueError(f"{twice} is named twice. Keep one.")
        if not 0 < len(self.labels) <= MOST:
            raise ValueError(f"A fit takes from 1 to {MOST:,} numbers, and `names` holds {len(self.labels):,}.")
        self.start = np.concatenate([self._stated[part.parameter].take(part.entries.ravel()) for part in self.parts])

    def _value(self, name: str) -> Array:
        problem = self.problem
        if name in Problem._settings:
            raise ValueError(f"`{name}` is a setting of sd.Problem, and cannot be fitted. Name parameters of your own.")
        if isinstance(getattr(type(problem), name, None), property):
            raise ValueError(f"{type(problem).__name__} derives {name} from other parameters. Fit those.")
        known = dict.fromkeys([*parameters(problem), *constructor_arguments(type(problem))])
        checks.choice(
            "parameter", name, [own for own in known if own not in Problem._settings and hasattr(problem, own)]
        )
        if isinstance(value := getattr(problem, name), bool | np.bool_ | Traced):
            raise TypeError(f"{name} is a {type(value).__name__}, and only numbers can be fitted. Give it one.")
        return checks.real_array(f"{name}, which is the first guess,", value)

    def _add(self, name: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"names must be those of the problem's parameters, such as ['sigma'], not {name!r}.")
        entry = ENTRY.fullmatch(name.strip())
        parameter = entry[1] if entry else name.strip()
        value = self._stated[parameter] = self._value(parameter)
        entries = np.arange(value.size).reshape(value.shape)
        try:
            entries = np.asarray(entries[tuple(map(int, entry[2].split(",")))]) if entry else entries
        except (IndexError, ValueError):
            raise ValueError(f"There is no {name}, as {parameter} has shape {value.shape}.") from None
        self.parts.append(Unknown(name, parameter, entries, slice(len(self.labels), len(self.labels) + entries.size)))
        for flat in entries.flat:
            index = ", ".join(map(str, np.unravel_index(flat, value.shape)))
            self.labels.append(f"{parameter}[{index}]" if index else parameter)

    def part(self, name: str) -> Unknown:
        return next(part for part in self.parts if part.name == name)

    def is_whole(self, place: int) -> bool:
        """Whether the problem states this number as an int."""
        part = next(part for part in self.parts if place < part.place.stop)
        return np.asarray(getattr(self.problem, part.parameter)).dtype.kind in "iu"

    def by_name(self, vector: Array) -> dict[str, Any]:
        found = {part.name: vector[part.place].reshape(part.entries.shape).copy() for part in self.parts}
        return {name: value if value.ndim else float(value) for name, value in found.items()}

    def problem_at(self, vector: Array) -> Problem:
        values = {name: value.copy() for name, value in self._stated.items()}
        for part in self.parts:
            values[part.parameter].put(part.entries.ravel(), vector[part.place])
        return rebuilt(self.problem, {name: _like(own, getattr(self.problem, name)) for name, own in values.items()})

    def limits(self, bounds: Mapping[str, Any]) -> tuple[Array, Array]:
        """The lows and the highs, from a (low, high) by name, with None for no bound."""
        low, high = np.full((2, len(self.start)), [[-np.inf], [np.inf]])
        for name, pair in bounds.items():
            place = self.part(checks.choice("name in bounds", name, [part.name for part in self.parts])).place
            try:
                for side, given in zip((low, high), pair, strict=True):
                    side[place] = side[place] if given is None else np.ravel(given)
            except (TypeError, ValueError):
                raise ValueError(f"The bounds of {name} must be (low, high), not {pair!r}.") from None
            if not np.all(low[place] < high[place]):
                raise ValueError(f"The bounds of {name} must have low < high, and are {pair!r}.")
        return low, high
