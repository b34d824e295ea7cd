"""Running independent jobs side by side, in processes or on MPI ranks."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any

from sddenet.support.mpi import Ranks

Job = Callable[..., Any]  # takes an optional `callback`, which it calls now and then as it works
Keep = Callable[[Any, Any], None]  # gets a job's key and what the job returned
WINDOWS_WORKERS = 61  # the most that a ProcessPoolExecutor takes there


def pool_size(wanted: int) -> int:
    return max(min(wanted, WINDOWS_WORKERS) if sys.platform == "win32" else wanted, 1)


@contextmanager
def _safe_path() -> Iterator[None]:
    """A new worker would look in the current folder first, where a `signal.py` could displace Python's own."""
    name = "PYTHONSAFEPATH"
    ours = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if ours:
            os.environ.pop(name, None)


def _follow(lifeline: Any) -> None:
    """End this worker when the parent closes the pipe, whether by choice or by dying."""

    def watch() -> None:
        wait([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def in_processes(jobs: Mapping[Any, Job], count: int, keep: Keep) -> None:
    """Workers are spawned, as a fork would inherit locked mutexes and an unusable CUDA context."""
    try:
        pickle.dumps(list(jobs.values()))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"The problem cannot be sent to other processes ({error}). Define it at the top of a file, or pass jobs=1."
        ) from None
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    with _safe_path(), lifeline, held, ProcessPoolExecutor(count, context, _follow, (lifeline,)) as pool:
        try:
            keys = {pool.submit(job): key for key, job in jobs.items()}
            for future in as_completed(keys):
                keep(keys[future], future.result())
        except BrokenExecutor:
            raise ChildProcessError(
                "A worker process ended early. If memory ran out, use fewer --jobs. In a script, start the sweep "
                "under `if __name__ == '__main__':`. In a notebook, import the problem from a file or pass jobs=1."
            ) from None
        except BaseException:
            held.close()
            raise


def lead(jobs: Mapping[Any, Job], ranks: Ranks, keep: Keep) -> None:
    """Rank 0 works through the jobs itself, and meanwhile hands them to any other rank that is free."""
    waiting, busy = list(reversed(jobs)), {}

    def assign(rank: int) -> None:
        key = waiting.pop() if waiting else None
        ranks.comm.send(key, rank)
        if key is not None:
            busy[rank] = key

    def serve(progress: object = None) -> None:
        for rank in [rank for rank in busy if ranks.comm.iprobe(rank)]:
            key, outcome = busy.pop(rank), ranks.comm.recv(source=rank)
            assign(rank)
            keep(key, outcome)

    for rank in range(1, ranks.size):
        assign(rank)
    while waiting or busy:
        if waiting:
            key = waiting.pop()
            keep(key, jobs[key](callback=serve))
        else:
            time.sleep(0.02)
        serve()


def assist(jobs: Mapping[Any, Job], ranks: Ranks) -> None:
    """The other ranks' side of `lead`. Ctrl-C is left to rank 0, which has the results to save."""
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        while (key := ranks.comm.recv(source=0)) is not None:
            ranks.comm.send(jobs[key](), 0)
    finally:
        signal.signal(signal.SIGINT, previous)
