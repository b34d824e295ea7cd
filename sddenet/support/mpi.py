"""Sharing work among MPI ranks. A run without MPI is one rank alone."""

from __future__ import annotations

import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
REFUSALS = (ValueError, TypeError, ArithmeticError, OSError, MemoryError)  # their message says it all
PATIENCE = 3.0  # seconds that a failing rank waits to learn whether all the others fail too
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    """How many copies of this process mpiexec or srun started."""
    return max((int(size) for name in _SIZES if (size := os.environ.get(name, "")).isdigit()), default=1)


@functools.cache
def _communicators() -> tuple[Any, Any, Any]:
    """Our own, apart from the program's: for the work, for this machine, and for failures."""
    try:
        from mpi4py import MPI
        from mpi4py.util import pkl5
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f"MPI is not available ({error}). Load an MPI library, "
            'and run `pip install ".[mpi]"` from the sddenet folder.'
        ) from None
    world = MPI.COMM_WORLD
    work = pkl5.Intracomm(world.Dup())  # a plain one cannot pickle over 2 GiB before MPI 4
    return work, world.Split_type(MPI.COMM_TYPE_SHARED), world.Dup()


def speaks() -> bool:
    """Whether this process prints: it does unless it shares a run as a rank other than the first."""
    return not _communicators.cache_info().currsize or _communicators()[0].rank == 0


class Ranks:
    def __init__(self, mpi: bool = False) -> None:
        self.comm: Any = None
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        if mpi:
            self.comm, local, self._failures = _communicators()
            self.rank, self.size = self.comm.rank, self.comm.size
            self.local_rank, self.local_size = local.rank, local.size
            if self.size == 1 < launched_ranks():
                raise ValueError(
                    f"{launched_ranks()} copies were started, but MPI sees each alone. "
                    "Use the mpiexec, or srun's --mpi type, of the MPI library that mpi4py loads."
                )

    def share(self, paths: int, population: int = 1) -> range:
        """This rank's paths. Antithetic pairs of them, or of populations, stay together."""
        pairs = -(-paths // (2 * population))
        first, last = (min(2 * population * (pairs * rank // self.size), paths) for rank in (self.rank, self.rank + 1))
        return range(first, last)

    def add(self, to_host: Callable[[Any], Any], xp: Any, gradient: Any, totals: Any) -> None:
        """Sum both arrays over the ranks, in place: through the host, in one message."""
        if self.size == 1:
            return
        own = np.concatenate([to_host(gradient), to_host(totals)], dtype=float)
        summed = np.empty_like(own)
        self.comm.Allreduce(own, summed)
        with np.errstate(over="ignore"):
            gradient[...], totals[...] = map(xp.asarray, np.split(summed, [len(gradient)]))

    def largest(self, *values: int) -> tuple[int, ...]:
        """The largest of each value over the ranks, for decisions that all must take together."""
        if self.size == 1:
            return values
        own = np.array(values, np.int64)
        everyone = np.empty((self.size, len(own)), np.int64)
        self.comm.Allgather(own, everyone)
        return tuple(everyone.max(axis=0).tolist())

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value] if self.size == 1 else list(self.comm.allgather(value))

    def on_first(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the `work`. Every rank gets its result, or its refusal."""
        if self.size == 1:
            return work()
        result = refusal = None
        if self.rank == 0:
            try:
                result = work()
            except REFUSALS as error:
                refusal = error
        told = refusal and type(refusal)(*refusal.args)  # without what is attached, which may not travel
        result, told = self.comm.bcast((result, told))
        if told:
            raise refusal or told
        return result

    def _all_failed(self) -> bool:
        everyone, deadline = self._failures.Ibarrier(), time.monotonic() + PATIENCE
        while not everyone.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on every rank is raised as usual. On only some, it ends the job, which would otherwise hang."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if self.size == 1 or self._all_failed():
                raise
            cause = error if isinstance(error, REFUSALS) else traceback.format_exc()
            print(f"Error on rank {self.rank}: {cause}", file=sys.stderr, flush=True)
            time.sleep(0.1)  # for the launcher to pass the message on
            self.comm.Abort(1)


ALONE = Ranks()
