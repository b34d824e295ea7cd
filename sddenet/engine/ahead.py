"""Filling the cache from other processes while this one goes on, as Numba holds the interpreter.

Nothing relies on them. Whoever needs an entry asks the cache, which waits for a process that is building it and
otherwise builds it there, and so reports any mistake.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from . import cache


class Task(NamedTuple):
    name: str  # of the entry that the call builds
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    @property
    def is_built(self) -> bool:
        return cache.holds(self.name)


Chore = list[Task]  # for one process, in order
_workers: list[subprocess.Popen[bytes]] = []
_dealt: set[tuple[Path, str]] = set()  # once is enough, as a cache that is not writable stays empty
_starting = threading.Lock()


def _work_through(chore: Chore) -> None:
    for task in chore:
        task.function(*task.arguments)


def _launch(chore: Chore) -> subprocess.Popen[bytes]:
    script = f"import pickle, sys, {__name__} as ahead; ahead._work_through(pickle.load(sys.stdin.buffer))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "SDDENET_CACHE": str(cache.folder())}
    with tempfile.TemporaryFile() as given:
        pickle.dump(chore, given)
        given.seek(0)
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            [sys.executable, "-P", "-c", script], env=environment, stdin=given, stdout=quiet, stderr=quiet
        )


def start(chores: Iterable[Chore], cores: int) -> None:
    """Deal out what is not yet built or dealt, so that at most `cores` processes run. A lone core takes none."""
    folder = cache.folder()
    with _starting:
        _workers[:] = (worker for worker in _workers if worker.poll() is None)
        left = ([task for task in chore if not ((folder, task.name) in _dealt or task.is_built)] for chore in chores)
        wanted = [chore for chore in left if chore]
        count = min(cores - len(_workers), len(wanted)) if cores > 1 else 0
        for first in range(count):
            own = [task for chore in wanted[first::count] for task in chore]
            _dealt.update((folder, task.name) for task in own)
            with contextlib.suppress(OSError):
                _workers.append(_launch(own))
    if count > 0:
        cache.log.info(cache.COMPILING)


def wait() -> None:
    for worker in list(_workers):
        worker.wait()


@atexit.register
def stop() -> None:
    for worker in list(_workers):
        worker.kill()
    wait()
