"""What both targets' engines share: cutting a batch into launches, and reading the outcome."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..kernels import layout
from ..kernels.risk import MEAN
from ..sampling import Draws, Sampler, Supply
from .device import Device
from .plan import Plan

RECORD_BYTES = 2**26  # of trajectories in one launch


class Recording(NamedTuple):
    """Everything about some paths. The first axis is the path, and the second the time."""

    x: Array  # from time 0
    u: Array
    history: Array
    noise: Array
    inputs: Array  # the standardised observations at each step
    objective: Array
    penalty: Array
    violated: Array


def cell_source(kind: str) -> str:
    return f"""\
from sddenet.kernels.cells.{kind} import adjoint, forward
from sddenet.kernels.primitives import inline

@inline
def cell(tile, frame, other, acting, backward):
    if backward:
        adjoint(tile, frame, other, acting)
    else:
        forward(tile, frame, other, acting)
"""


class Engine:
    """A subclass sets `xp` (NumPy or CuPy), `width` (paths in a tile) and `chunk` (paths in a launch)."""

    xp: Any = np
    width: int
    chunk: int
    weights: Any  # flat, in the order of the policy's layers; change them in place
    reals: Any
    supply: Supply | None = None  # of random inputs, if not the calling thread

    def __init__(self, plan: Plan, device: Device, training: bool) -> None:
        self.plan, self.device, self.training, self.dtype = plan, device, training, plan.dtype
        self.risk = MEAN
        self.poll: Callable[[], None] = lambda: None  # called between launches, and may raise

    def _launch(self, job: layout.Job, draws: Draws, fresh: bool) -> Any:
        """Run the job, and return its results as (rows, paths). `fresh` restarts the sums."""
        raise NotImplementedError

    def _sums(self) -> tuple[Any, Any]:
        """Of the gradient and of each row of results, over all paths since the fresh launch."""
        raise NotImplementedError

    def _recorded(self, count: int) -> tuple[Array, Array]:
        """A recording launch's paths buffer, (path, row), and observed inputs, (path, step, row), on the host."""
        raise NotImplementedError

    def to_host(self, array: Any) -> Array:
        return np.array(array)

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        """Do `work`, which must be the same operations on the same arrays whenever the key is the same."""
        work()

    def set_risk(self, kind: int, slope: float, level: float) -> Any:
        """Returns the level as an array of one element, to be changed in place."""
        self.risk, start = kind, self.plan.fields["numbers"]
        self.reals[start + layout.RISK_SLOPE], self.reals[start + layout.RISK_LEVEL] = slope, level
        return self.reals[start + layout.RISK_LEVEL : start + layout.RISK_LEVEL + 1]

    def _launches(
        self,
        sampler: Sampler,
        paths: range,
        iteration: int = 0,
        batch: int = 0,
        *,
        backward: bool = False,
        record: bool = False,
    ) -> Iterator[Any]:
        """Yields (rows, paths) results, valid until the next launch. `paths` starts at an even number."""
        f, chunk = self.plan.fields, self.chunk
        if record:
            size = (f["paths_size"] + (f["warm"] + f["steps"] + 1) * f["frame_size"]) * self.dtype.itemsize
            chunk = min(chunk, max(RECORD_BYTES // size // (2 * self.width), 1) * 2 * self.width)
        for first in paths[::chunk]:
            self.poll()
            draws = sampler.draws(first, min(chunk, paths.stop - first), iteration, batch, self.supply)
            stride = f["history_points"] * f["n"] if len(draws.history) > 1 else 0
            job = layout.Job(
                *draws.key,
                first,
                draws.count,
                draws.paired,
                stride,
                draws.noise is not None,
                self.risk,
                backward,
                record,
            )
            yield self._launch(job, draws, first == paths.start)

    def gradient(self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> tuple[Any, Any]:
        """Sums over the paths, on the device: of the loss's gradient, and of each row of results.

        A GPU gives the same two arrays each time.
        """
        for _ in self._launches(sampler, paths, iteration, batch, backward=True):
            pass
        gradient, totals = self._sums()
        if not paths:
            gradient[...], totals[...] = 0, 0
        return gradient, totals

    def _scores(self, results: Any) -> Array:
        objective, violation = self.to_host(results[: layout.WEIGHT]).astype(float)
        model = self.plan.model
        return np.stack([objective, violation * (model.penalty * model.h), violation > 0])

    def scores(self, sampler: Sampler, paths: range) -> Array:
        """For each path, the objective, the penalty, and whether the constraint was violated."""
        return np.hstack([np.zeros((3, 0)), *(self._scores(results) for results in self._launches(sampler, paths))])

    def recordings(self, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> Iterator[Recording]:
        """The paths, a launch at a time; each is valid until the next."""
        f = self.plan.fields
        for results in self._launches(sampler, paths, iteration, batch, record=True):
            count, origin = results.shape[1], f["origin"]
            rows, inputs = self._recorded(count)
            x = rows[:, f["x_path"] : f["u_path"]].reshape(count, -1, f["n"])
            u = rows[:, f["u_path"] : f["noise_path"]].reshape(count, -1, f["m"])
            noise = rows[:, f["noise_path"] : f["adj_paths"] - 1].reshape(count, -1, f["noises"])
            history = x[:, origin + 1 - f["history_points"] : origin + 1]
            yield Recording(x[:, origin:], u[:, origin + 1 :], history, noise, inputs, *self._scores(results))

    def record(self, sampler: Sampler, paths: range, inputs: bool = True) -> Recording:
        whole, done = None, 0
        for part in self.recordings(sampler, paths):
            part = part if inputs else part._replace(inputs=part.inputs[:, :0])
            whole = whole or Recording(*(np.empty((len(paths), *array.shape[1:]), array.dtype) for array in part))
            for target, array in zip(whole, part, strict=True):
                target[done : done + len(array)] = array
            done += len(part.x)
        assert whole is not None
        return whole
