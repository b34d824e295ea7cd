"""Sharing work among MPI ranks. A run without MPI is one rank alone."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    """How many copies of this process mpiexec or srun started."""
    return max((int(size) for name in _SIZES if (size := os.environ.get(name, "")).isdigit()), default=1)


class Ranks:
    def __init__(self, mpi: bool = False) -> None:
        self.comm: Any = None
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        if mpi:
            try:
                from mpi4py import MPI
            except (ImportError, RuntimeError) as error:
                raise ValueError(
                    f'MPI is not available ({error}). Load an MPI library and run `pip install ".[mpi]"` from the sddenet folder.'
                ) from None
            self.comm, local = MPI.COMM_WORLD, MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
            self.rank, self.size, self.local_rank, self.local_size = (
                self.comm.rank,
                self.comm.size,
                local.rank,
                local.size,
            )
            local.Free()

    def share(self, paths: int) -> range:
        """This rank's paths. Antithetic pairs stay together."""
        pairs = (paths + 1) // 2
        first, last = (min(2 * (pairs * rank // self.size), paths) for rank in (self.rank, self.rank + 1))
        return range(first, last)

    def add(self, engine: Any, gradient: Any, totals: Any) -> tuple[Any, Any]:
        """Both arrays summed over the ranks, through the host, in one message."""
        if self.size == 1:
            return gradient, totals
        own = np.concatenate([engine.to_host(gradient), engine.to_host(totals)], dtype=float)
        summed = np.empty_like(own)
        self.comm.Allreduce(own, summed)
        return engine.xp.asarray(summed[: len(gradient)], gradient.dtype), engine.xp.asarray(summed[len(gradient) :])

    def largest(self, *values: int) -> list[int]:
        """The largest of each value over the ranks, for decisions that all must take together."""
        from mpi4py import MPI

        array = np.array(values, np.int64)
        self.comm.Allreduce(MPI.IN_PLACE, array, MPI.MAX)
        return list(array.tolist())

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value] if self.size == 1 else list(self.comm.allgather(value))

    @contextmanager
    def together(self) -> Iterator[None]:
        """End the whole job if this rank fails: the others would wait for it for ever."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            expected = isinstance(error, ValueError | TypeError | OSError | ArithmeticError)
            print(
                f"Error on rank {self.rank}: {error if expected else traceback.format_exc()}",
                file=sys.stderr,
                flush=True,
            )
            self.comm.Abort(1)


ALONE = Ranks()
