"""A problem's `history` and `noise`, which need real parameters, and may draw only whole populations."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.support.errors import location

from .drawing import unlike
from .family import Family
from .parameters import names_read

Call = Callable[[Any, np.random.Generator, int], Array]  # (the method, rng, paths) -> (paths or 1, times, components)
FamilyDraw = Callable[[np.random.Generator, Array], Array]  # the same, from each path's values
TRIAL_PATHS = 7


class Sources:
    """`population` may be smaller than the problem's own. Most problems' methods are left as they are."""

    def __init__(self, family: Family, population: int) -> None:
        self.family, self.population = family, population
        self._draws: dict[Any, FamilyDraw | None] = {}

    def _method(self, name: str, values: Array, axes: int = 0) -> Any:
        problem = self.family.member(values, axes)
        if self.population > 1 and problem.population != self.population:
            problem = copy.copy(problem)
            vars(problem)["population"] = self.population
        return getattr(problem, name)

    def typical(self, name: str) -> Any:
        """The method, for one path's values."""
        return self._method(name, self.family.typical)

    @property
    def history(self) -> Any:
        """The typical one, for any number of paths."""
        method, population = self.typical("history"), self.population

        @functools.wraps(method)
        def history(t: Array, rng: np.random.Generator, paths: int) -> Any:
            whole = unlike(
                -(-paths // population) * population, len(t), self.family.problem.state_dim, stride=population
            )
            drawn = method(t, rng, whole)
            return drawn[:paths] if np.shape(drawn)[:1] == (whole,) else drawn

        return method if population == 1 else history

    def reads_parameters(self, name: str) -> bool:
        return not names_read(self.family.problem, [name]).isdisjoint(self.family.attributes)

    def by_path(self, name: str, call: Call, shape: tuple[int, int]) -> FamilyDraw | None:
        """How to draw paths of this shape that each have values of their own, or None if no Random matters."""
        if (name, shape) not in self._draws:
            self._draws[name, shape] = self._by_path(name, call, shape) if self.family.drawn else None
        return self._draws[name, shape]

    def _by_path(self, name: str, call: Call, shape: tuple[int, int]) -> FamilyDraw | None:
        """The method is written for one value. It is given an array of them if that does the same for each path."""
        sizes = [size for parameter in self.family.drawn for size in parameter.shape]
        paths = unlike(TRIAL_PATHS * self.population, *shape, shape[0] - 1, *sizes, stride=self.population)
        values = self.family.draw(np.random.default_rng(0), paths)

        def tried(values: Array, axes: int) -> tuple[Array, float]:
            rng = np.random.default_rng(1)
            return np.broadcast_to(call(self._method(name, values, axes), rng, paths), (paths, *shape)), rng.random()

        picked = np.linspace(0, paths - 1, TRIAL_PATHS).astype(int)
        alone, states = zip(*(tried(values[path], 0) for path in picked), strict=True)
        if all(np.array_equal(alone[0], other) for other in alone) and not self.reads_parameters(name):
            return None
        wanted, given = np.array([drawn[path] for drawn, path in zip(alone, picked, strict=True)]), values
        if len(set(states)) > 1:  # the values decide how many random numbers it takes, so only equal ones compare
            wanted, given = alone[0][picked], np.tile(values[0], (paths, 1))
        for axes in 3, 2, 1:
            with suppress(TypeError, ValueError):
                if np.allclose(tried(given, axes)[0][picked], wanted, rtol=1e-12, atol=0):
                    return lambda rng, values, axes=axes: call(self._method(name, values, axes), rng, len(values))  # type: ignore[misc]
        if self.population > 1:
            raise ValueError(
                f"{location(self.typical(name))[0]}: it reads an sd.Random parameter, and must then work when that is "
                "an array with a value for each path. Use NumPy's operations on it, without `if` or `float`."
            )
        return lambda rng, values: np.concatenate([call(self._method(name, own), rng, 1) for own in values])
