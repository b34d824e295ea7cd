"""Locks between processes that end with their holder, on file systems with and without `flock`."""

from __future__ import annotations

import errno
import itertools
import logging
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

log = logging.getLogger("sddenet")
BEAT = 0.5  # seconds between a lease's signs of life
SILENCE = 10.0  # seconds without one, after which its holder is taken for dead
_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL


class Held(Exception):
    """A living process has the lock."""


def has_flock(folder: Path) -> bool:
    """Whether the system can lock files here. Lustre and NFS can be mounted so that it cannot."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder) as probe:
            try:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in _NO_FLOCK
    return True


@contextmanager
def _system_lock(path: Path) -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Held from None
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


def _mark(path: Path) -> bytes | None:
    """What a lease's file holds. Opening it anew gets past a network file system's cache."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _take(path: Path, token: bytes) -> None:
    """Make the lease's file, or take over one that has stopped changing. No two machines' clocks are compared."""
    with suppress(FileExistsError), path.open("xb") as stream:
        stream.write(token)
        return
    log.warning("Watching %s for up to %g s, to see whether the run that made it is alive.", path, SILENCE)
    first, deadline = _mark(path), time.monotonic() + SILENCE
    while first is not None and time.monotonic() < deadline:
        time.sleep(BEAT)
        if (now := _mark(path)) is None:
            break
        if now != first:
            raise Held
    path.write_bytes(token)
    time.sleep(2 * BEAT)  # of several that take over at once, the last to write wins
    if _mark(path) != token:
        raise Held


def _beat(path: Path, token: bytes, ended: threading.Event) -> None:
    for count in itertools.count():
        if ended.wait(BEAT):
            return
        with suppress(OSError), path.open("r+b") as stream:
            if stream.read(len(token)) != token:
                log.warning("Another run took %s while this one was suspended. Stop one of them.", path)
                return
            stream.write(b" %d" % count)


@contextmanager
def _lease(path: Path) -> Iterator[None]:
    """A file that its holder keeps changing."""
    token, ended = secrets.token_hex().encode(), threading.Event()
    _take(path, token)
    heart = threading.Thread(target=_beat, args=(path, token, ended), daemon=True)
    heart.start()
    try:
        yield
    finally:
        ended.set()
        heart.join()
        with suppress(OSError):
            if path.read_bytes().startswith(token):
                path.unlink()


def exclusive(path: Path) -> AbstractContextManager[None]:
    """Hold the lock file `path`, or raise Held."""
    return _system_lock(path) if has_flock(path.parent) else _lease(path)
