"""A `Window`'s methods on whole arrays of rows, through the engine, in float64."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks import Array
from ..engine import new_engine
from ..model import Model
from ..policy import constant_policy
from ..sampling import Sampler
from .fitting import Fitter, OneStep
from .window import Window


class _Mapping(OneStep):
    """Its one step adds `function(row)` to the zeros that end the row."""

    def __init__(self, rows: Array, function: Callable[[Any], Any], size: int) -> None:
        super().__init__(np.zeros((1, rows.shape[1] + size)), 1, lambda *step: 0.0)
        self._function, self._given = function, rows.shape[1]

    def drift(self, *step: Any) -> Any:
        return np.append(np.zeros(self._given), self._function(step[1][: self._given]))


class Mover:
    def __init__(self, window: Window, fitter: Fitter) -> None:
        self.window, self.model, self.fitter = window, window.model, fitter

    def _map(self, rows: Array, function: Callable[[Any], Any], size: int) -> Array:
        model = Model(_Mapping(rows, function, size))
        engine = new_engine(model, constant_policy(model), self.fitter.device, "float64", len(rows))
        sampler = Sampler(model, 0, "rows", "float64", history=np.pad(rows, ((0, 0), (0, size)))[:, None])
        return np.concatenate([part.x[:, 1, -size:].copy() for part in engine.recordings(sampler, range(len(rows)))])

    def start(self, sampler: Sampler, paths: int) -> Array:
        """The rows at time 0."""
        model, size = self.model, self.window.size
        reader = dataclasses.replace(
            constant_policy(model), terms=self.window.terms, centre=np.zeros(size), spread=np.ones(size),
            weights={"output": np.zeros((model.m, size + 2))},
        )  # fmt: skip
        engine = new_engine(model, reader, self.fitter.device, "float64", paths)
        return np.concatenate([part.inputs[:, 0].copy() for part in engine.recordings(sampler, range(paths))])

    def step(self, rows: Array, controls: Array, noise: Array, k: int) -> tuple[Array, Array, Array]:
        """The next rows, the costs and the penalties."""
        size, m = self.window.size, self.model.m

        def moved(row: Any) -> Any:
            return np.hstack(self.window.step(row, row[size : size + m], row[size + m :], k))

        result = self._map(np.hstack([rows, controls, noise]), moved, size + 2)
        return result[:, :size], result[:, size], result[:, size + 1]

    def for_actor(self, rows: Array, k: int) -> Array:
        own = self.model.observe
        return rows if own is None else self._map(rows, lambda row: self.window.for_actor(row, k), own.size)

    def for_critic(self, rows: Array, k: int) -> Array:
        return np.column_stack([rows, self.fitter.each(rows, 1, lambda row: self.window.terminal(row, k))])
