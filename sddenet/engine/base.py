"""What both targets' engines share: cutting a batch into launches, and reading the outcome."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sddenet.kernels import layout
from sddenet.kernels.rollout.risk import MEAN
from sddenet.model.risk import Risk
from sddenet.model.sampling import Draws, Sampler, Supply
from sddenet.support.checks import Array

from .device import Device
from .drawing import ON_CPU
from .plan import Plan

RECORD_BYTES, ADJOINT_BYTES = 2**26, 2**22  # of trajectories in one launch


class Scores(NamedTuple):
    """One number of each kind for each path."""

    objective: Array
    penalty: Array
    shortfall: Array  # of the constraint, integrated over time

    @classmethod
    def joined(cls, parts: Iterable[Scores]) -> Scores:
        parts = list(parts) or [cls(*np.zeros((len(cls._fields), 0)))]
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def finite(self) -> Array:
        return np.asarray(np.isfinite(self.objective + self.penalty))


class Sums(NamedTuple):
    """Over a batch, on the device."""

    gradient: Any  # of the loss
    totals: Any  # of each row of results, and then of the paths' weights times each tilt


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
    parameters: Array


class Engine:
    """A subclass sets `xp` (NumPy or CuPy), `width` (paths in a tile) and `chunk` (paths in a launch)."""

    xp: Any = np
    width: int
    chunk: int
    weights: Any  # flat, in the order of the policy's layers; change them in place
    reals: Any
    supply: Supply
    runs_many = True  # whether a launch can take several candidates

    def __init__(self, plan: Plan, device: Device, training: bool) -> None:
        self.plan, self.device, self.training, self.dtype = plan, device, training, plan.dtype
        self.risk = MEAN
        self._started: tuple[Any, Any] = None, None
        self._tilted: Any = None
        self._candidates: Any = None  # sets of weights that a launch runs in place of the engine's own
        self.poll: Callable[[], None] = lambda: None  # called between launches, and may raise

    def _launch(self, job: layout.Job, draws: Draws, fresh: bool) -> Any:
        """Run the job, and return its results as (rows, paths), candidate by candidate. `fresh` restarts the sums."""
        raise NotImplementedError

    def _sums(self) -> Sums:
        """Of the gradient and of each row of results, over all paths since the fresh launch."""
        raise NotImplementedError

    def _inputs(self, count: int) -> Array:
        """A recording launch's observed inputs, (path, frame, row), on the host."""
        raise NotImplementedError

    def _rows(self, count: int, rows: slice) -> Array:
        """Likewise, some rows of its paths buffer, (path, row)."""
        raise NotImplementedError

    def to_host(self, array: Any) -> Array:
        return np.array(array)

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        """Do `work`, which must be the same operations on the same arrays whenever the key is the same."""
        work()

    def product(self, a: Any, b: Any) -> Any:
        """a @ b, for matrices that are each contiguous or the transpose of one. It may be part of a `repeat`."""
        return a @ b

    def squared_length(self, vector: Any) -> Any:
        """It too may be part of a `repeat`."""
        return vector @ vector

    def set_risk(self, kind: int, slope: float, level: float) -> Any:
        """Returns the level and its weights on the tilts, as an array to be changed in place."""
        self.risk, start = kind, self.plan.offsets.numbers
        self.reals[start + layout.RISK_SLOPE], self.reals[start + layout.RISK_LEVEL] = slope, level
        return self.reals[start + layout.RISK_LEVEL : start + layout.RISK_LEVEL + 1 + self.plan.sizes.tilts]

    def fit_risk(self, risk: Risk, costs: Array, tilts: Array | None, spread: float = 1.0) -> float:
        """Set the best level for a sample. Returns the costs' spread about it, or if none is finite, `spread`."""
        if not (finite := np.isfinite(costs)).any():
            return spread
        costs, level = costs[finite], np.zeros(1 + self.plan.sizes.tilts)
        if tilts is None or not np.isfinite(costs @ costs):
            level[0] = risk.level(costs)
        else:
            terms = risk.terms(tilts[finite])
            level[: terms.shape[1]] = risk.fitted(costs, terms)
            costs = costs - terms @ level[: terms.shape[1]]
        self.set_risk(risk.kind, risk.slope, 0.0)[...] = self.xp.asarray(level)
        return float(costs.std())

    def draws(self, sampler: Sampler, first: int, count: int, iteration: int = 0, batch: int = 0) -> Draws:
        """As the kernels take them: joined to the history are parameters, and the host's tracks and tilts."""
        pasts, steps, tilted = self.plan.pasts, self.plan.sizes.steps, self.risk != MEAN
        on_host = pasts.tracks or (pasts.tilts and tilted)
        supply, xp = (Supply(ON_CPU, spare=self.supply.spare), np) if on_host else (self.supply, self.xp)
        draws = sampler.draws(first, count, iteration, batch, supply)
        if draws.noise is not None and draws.noise.shape[1] > steps:  # for a shortened model
            draws = draws._replace(noise=draws.noise[:, :steps].copy())
        if not (pasts.tracks or pasts.parameters):
            return draws
        if pasts.parameters or draws.history is not self._started[0]:  # one that all paths share is the same array
            self._started = draws.history, pasts.starts(draws.history, draws.parameters, tilted, pasts.model, xp)
        return draws._replace(history=self._started[1])

    def _launches(
        self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0, *,
        backward: bool = False, recording: bool = False,
    ) -> Iterator[tuple[Any, Draws]]:  # fmt: skip
        """Yields (rows, paths) results, valid until the next launch.

        `paths` starts at a whole pair. The last population runs whole, and has results for all its members.
        """
        plan, sizes, chunk = self.plan, self.plan.sizes, self.chunk
        if recording:
            frames = 0 if backward else (sizes.warm + sizes.steps + 1) * plan.frame.hidden
            size, room = (plan.paths_size + frames) * self.dtype.itemsize, ADJOINT_BYTES if backward else RECORD_BYTES
            chunk = min(chunk, max(room // size // (2 * self.width), 2) * 2 * self.width)
        if sizes.population > 1:
            chunk = math.ceil(chunk / sampler.unit) * sampler.unit
        for first in paths[::chunk]:
            self.poll()
            draws = self.draws(sampler, first, min(chunk, paths.stop - first), iteration, batch)
            source = layout.GIVEN if draws.noise is not None else layout.EVEN if draws.even else layout.INDEPENDENT
            stride = draws.history.size // len(draws.history) if len(draws.history) > 1 else 0
            job = layout.Job(
                *draws.key, draws.first, draws.count, draws.paired, stride, source, self.risk, backward, recording
            )
            yield self._launch(job, draws, first == paths.start), draws

    def gradient(self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> Sums:
        """A GPU gives the same two arrays each time."""
        tilts, xp = self.plan.sizes.tilts * (self.risk != MEAN), self.xp
        if tilts and self._tilted is None:
            self._tilted = xp.zeros(layout.RESULT_ROWS + tilts)
        moments = 0.0
        for results, draws in self._launches(sampler, paths, iteration, batch, backward=True):
            if tilts:
                own = sampler.for_each_path(xp.asarray(draws.history[:, -tilts:]), draws.count, xp)
                moments = moments + ((results[layout.WEIGHT] - 1)[:, None] * own).sum(axis=0)
        sums = self._sums()
        if not paths:
            sums.gradient[...], sums.totals[...] = 0, 0
        if not tilts:
            return sums
        self._tilted[:-tilts], self._tilted[-tilts:] = sums.totals, moments
        return sums._replace(totals=self._tilted)

    def adjoints(self, sampler: Sampler, paths: range) -> Iterator[tuple[range, Scores, Callable[[slice], Array]]]:
        """For a model that is `differentiated`, a launch at a time: its paths, their scores, and their rows.

        In a population, a path's adjoints are those of all the members' costs.
        """
        first = paths.start
        for results, draws in self._launches(sampler, paths, backward=True, recording=True):
            yield range(first, first + draws.count), self._scores(results), partial(self._rows, draws.count)
            first += draws.count

    def _scores(self, results: Any) -> Scores:
        objective, violation = self.to_host(results[: layout.WEIGHT]).astype(float, copy=False)
        model = self.plan.model
        return Scores(objective, violation * (model.penalty * model.h), violation * model.h)

    def scores(self, sampler: Sampler, paths: range) -> Scores:
        whole = Scores.joined(self._scores(results) for results, _ in self._launches(sampler, paths))
        return Scores(*(part[: len(paths)] for part in whole))

    def scores_of_many(self, weights: Array, sampler: Sampler, paths: int, iteration: int) -> Scores:
        """Each row of `weights` on the same few paths of an iteration. The scores are (policies, paths)."""
        parts, paths = list[Scores](), sampler.whole(paths)
        chunk, at_once = self.chunk, max(self.chunk // paths * self.runs_many, 1)
        try:
            self.chunk = paths
            for first in range(0, len(weights), at_once):
                self._candidates = np.ascontiguousarray(weights[first : first + at_once], self.dtype)
                parts += (self._scores(found) for found, _ in self._launches(sampler, range(paths), iteration, paths))
        finally:
            self._candidates, self.chunk = None, chunk
        return Scores(*(part.reshape(len(weights), paths) for part in Scores.joined(parts)))

    def recordings(self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> Iterator[Recording]:
        """The paths, a launch at a time; each is valid until the next."""
        sizes, places, pasts = self.plan.sizes, self.plan.rows, self.plan.pasts
        for results, _ in self._launches(sampler, paths, iteration, batch, recording=True):
            count, origin = results.shape[1], sizes.origin
            rows, inputs = self._rows(count, slice(places.adj_paths - 1)), self._inputs(count)
            earlier, inputs = inputs[:, : -sizes.steps], inputs[:, -sizes.steps :]
            points = origin + sizes.steps + 1
            x, u, extra = (
                rows[:, path : path + points * size].reshape(count, points, size)
                for path, size in (pasts.x, pasts.u, pasts.extra)
            )
            noise = rows[:, places.noise_path : places.adj_paths - 1].reshape(count, -1, sizes.noises)
            history, parameters = (
                x[:, origin + 1 - sizes.history_points : origin + 1],
                rows[:, : self.plan.model.family.size],
            )
            x, u, extra = x[:, origin:], u[:, origin + 1 :], extra[:, origin:]
            yield Recording(x, u, history, noise, inputs, *self._scores(results), extra, earlier, parameters)

    def record(self, sampler: Sampler, paths: range, inputs: bool = True) -> Recording:
        whole, done = None, 0
        for part in self.recordings(sampler, paths):
            part = part if inputs else part._replace(inputs=part.inputs[:, :0], earlier=part.earlier[:, :0])
            whole = whole or Recording(*(np.empty((len(paths), *array.shape[1:]), array.dtype) for array in part))
            for target, array in zip(whole, part, strict=True):
                target[done : done + len(array)] = array[: len(paths) - done]
            done += len(part.x)
        assert whole is not None
        return whole
