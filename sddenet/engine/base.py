"""What both targets' engines share: cutting a batch into launches, and reading the outcome."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from sddenet.kernels import layout
from sddenet.kernels.rollout.risk import MEAN
from sddenet.model.sampling import Draws, Prefetch, Sampler
from sddenet.support.checks import Array

from . import cache
from .device import Device
from .plan import Plan

RECORD_BYTES = 2**26  # of trajectories in one launch


class Scores(NamedTuple):
    """One number of each kind for each path."""

    objective: Array
    penalty: Array
    shortfall: Array  # of the constraint, integrated over time

    @classmethod
    def joined(cls, parts: Iterable[Scores]) -> Scores:
        return cls(*np.hstack([np.zeros((len(cls._fields), 0)), *parts]))

    @property
    def finite(self) -> Array:
        return np.asarray(np.isfinite(self.objective + self.penalty))


class Sums(NamedTuple):
    """Over a batch, on the device."""

    gradient: Any  # of the loss
    totals: Any  # of each row of results


class Recording(NamedTuple):
    """Everything about some paths. The first axis is the path, and the second the time."""

    x: Array  # from time 0
    u: Array
    history: Array
    noise: Array
    inputs: Array  # the standardised observations at each step
    objective: Array
    penalty: Array
    shortfall: Array
    extra: Array  # the library's own rows, from time 0
    earlier: Array  # the inputs while the network read the history


@functools.cache
def cell_source(module: str) -> str:
    """It holds a hash of the module, which may lie outside `kernels/`, so that an edit there is compiled."""
    return f"""\
from {module} import adjoint, forward  # {cache.key(inspect.getsource(importlib.import_module(module)))}
from sddenet.kernels.language.primitives import inline

@inline
def cell(tile, frame, other, k, backward):
    if backward:
        adjoint(tile, frame, other, k)
    else:
        forward(tile, frame, other, k)
"""


class Engine:
    """A subclass sets `xp` (NumPy or CuPy), `width` (paths in a tile) and `chunk` (paths in a launch)."""

    xp: Any = np
    width: int
    chunk: int
    weights: Any  # flat, in the order of the policy's layers; change them in place
    reals: Any
    prefetch: Prefetch | None = None  # of random inputs, if not the calling thread
    spare: Executor | None = None  # a thread that may draw them a block ahead, without that

    def __init__(self, plan: Plan, device: Device, training: bool) -> None:
        self.plan, self.device, self.training, self.dtype = plan, device, training, plan.dtype
        self.risk = MEAN
        self._started: tuple[Any, Any] = None, None
        self.poll: Callable[[], None] = lambda: None  # called between launches, and may raise

    def _launch(self, job: layout.Job, draws: Draws, fresh: bool) -> Any:
        """Run the job, and return its results as (rows, paths). `fresh` restarts the sums."""
        raise NotImplementedError

    def _sums(self) -> Sums:
        """Of the gradient and of each row of results, over all paths since the fresh launch."""
        raise NotImplementedError

    def _recorded(self, count: int) -> tuple[Array, Array]:
        """A recording launch's paths buffer, (path, row), and observed inputs, (path, frame, row), on the host."""
        raise NotImplementedError

    def to_host(self, array: Any) -> Array:
        return np.array(array)

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        """Do `work`, which must be the same operations on the same arrays whenever the key is the same."""
        work()

    def set_risk(self, kind: int, slope: float, level: float) -> Any:
        """Returns the level as an array of one element, to be changed in place."""
        self.risk, start = kind, self.plan.offsets.numbers
        self.reals[start + layout.RISK_SLOPE], self.reals[start + layout.RISK_LEVEL] = slope, level
        return self.reals[start + layout.RISK_LEVEL : start + layout.RISK_LEVEL + 1]

    def _draws(self, sampler: Sampler, first: int, count: int, iteration: int, batch: int) -> Draws:
        """Tracks start from the history, so it must then be drawn on the host."""
        pasts, steps = self.plan.pasts, self.plan.sizes.steps
        draws = sampler.draws(first, count, iteration, batch, None if pasts.tracks else self.prefetch, self.spare)
        if draws.noise is not None and draws.noise.shape[1] > steps:  # for a shortened model
            draws = draws._replace(noise=draws.noise[:, :steps].copy())
        if not pasts.tracks:
            return draws
        if draws.history is not self._started[0]:  # a history that all paths share is the same array each time
            self._started = draws.history, pasts.with_tracks(draws.history)
        return draws._replace(history=self._started[1])

    def _launches(
        self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0, *,
        backward: bool = False, recording: bool = False,
    ) -> Iterator[Any]:  # fmt: skip
        """Yields (rows, paths) results, valid until the next launch. `paths` starts at an even number."""
        plan, sizes, chunk = self.plan, self.plan.sizes, self.chunk
        if recording:
            size = (plan.paths_size + (sizes.warm + sizes.steps + 1) * plan.frame.hidden) * self.dtype.itemsize
            chunk = min(chunk, max(RECORD_BYTES // size // (2 * self.width), 1) * 2 * self.width)
        for first in paths[::chunk]:
            self.poll()
            draws = self._draws(sampler, first, min(chunk, paths.stop - first), iteration, batch)
            source = layout.GIVEN if draws.noise is not None else layout.EVEN if draws.even else layout.INDEPENDENT
            job = layout.Job(
                *draws.key, first=draws.first, count=draws.count, paired=draws.paired, source=source,
                history_stride=draws.history[0].size if len(draws.history) > 1 else 0,
                risk=self.risk, backward=backward, recording=recording,
            )  # fmt: skip
            yield self._launch(job, draws, first == paths.start)

    def gradient(self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> Sums:
        """A GPU gives the same two arrays each time."""
        for _ in self._launches(sampler, paths, iteration, batch, backward=True):
            pass
        sums = self._sums()
        if not paths:
            sums.gradient[...], sums.totals[...] = 0, 0
        return sums

    def _scores(self, results: Any) -> Scores:
        objective, violation = self.to_host(results[: layout.WEIGHT]).astype(float)
        model = self.plan.model
        return Scores(objective, violation * (model.penalty * model.h), violation * model.h)

    def scores(self, sampler: Sampler, paths: range) -> Scores:
        return Scores.joined(map(self._scores, self._launches(sampler, paths)))

    def recordings(self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> Iterator[Recording]:
        """The paths, a launch at a time; each is valid until the next."""
        sizes, places, pasts = self.plan.sizes, self.plan.rows, self.plan.pasts
        for results in self._launches(sampler, paths, iteration, batch, recording=True):
            count, origin = results.shape[1], sizes.origin
            rows, inputs = self._recorded(count)
            earlier, inputs = inputs[:, : -sizes.steps], inputs[:, -sizes.steps :]
            points = origin + sizes.steps + 1
            x, u, extra = (
                rows[:, path : path + points * size].reshape(count, points, size)
                for path, size in (pasts.x, pasts.u, pasts.extra)
            )
            noise = rows[:, places.noise_path : places.adj_paths - 1].reshape(count, -1, sizes.noises)
            history = x[:, origin + 1 - sizes.history_points : origin + 1]
            x, u, extra = x[:, origin:], u[:, origin + 1 :], extra[:, origin:]
            yield Recording(x, u, history, noise, inputs, *self._scores(results), extra, earlier)

    def record(self, sampler: Sampler, paths: range, inputs: bool = True) -> Recording:
        whole, done = None, 0
        for part in self.recordings(sampler, paths):
            part = part if inputs else part._replace(inputs=part.inputs[:, :0], earlier=part.earlier[:, :0])
            whole = whole or Recording(*(np.empty((len(paths), *array.shape[1:]), array.dtype) for array in part))
            for target, array in zip(whole, part, strict=True):
                target[done : done + len(array)] = array
            done += len(part.x)
        assert whole is not None
        return whole
