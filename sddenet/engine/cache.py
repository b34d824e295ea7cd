"""Compiled kernels on disk.

An entry is named by a hash of all that went into it, so it cannot go stale, and begins with a hash
of its own contents, so damage is noticed. Without a writable folder, kernels are simply not kept.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from sddenet import kernels
from sddenet.support.files import replacing
from sddenet.support.interrupts import promptly
from sddenet.support.locks import has_flock

log = logging.getLogger("sddenet")
COMPILING = "Compiling kernels. They are kept for later runs."
DIGEST = 32
QUIET_WAIT = 10.0  # seconds, after which a process says what it is waiting for


def folder() -> Path:
    return Path(os.environ.get("SDDENET_CACHE") or platformdirs.user_cache_dir("sddenet", appauthor=False))


@functools.cache
def _kernel_sources() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(kernels.__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()


@functools.cache
def versions(*packages: str) -> tuple[str, ...]:
    return tuple(importlib.metadata.version(package) for package in packages)


def key(*ingredients: Any) -> str:
    """An entry's name. Machines may share a cache, and an object file suits only one operating system."""
    system = sys.platform, platform.machine()
    return hashlib.sha256(repr((_kernel_sources(), system, ingredients)).encode()).hexdigest()[:40]


def load_source(source: str, name: str) -> dict[str, Any]:
    """The globals of generated source. It holds only numbers and this package's own text."""
    namespace: dict[str, Any] = {"__name__": f"sddenet_{name}"}
    exec(compile(source, str(folder() / f"{name}.py"), "exec"), namespace)
    return namespace


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return data[DIGEST:] if hashlib.sha256(data[DIGEST:]).digest() == data[:DIGEST] else None


def holds(name: str) -> bool:
    return (folder() / f"{name}.bin").exists()


def _turn(path: Path) -> contextlib.AbstractContextManager[Any]:
    """Wait for any other process that is building an entry. Without `flock`, each builds its own."""
    import filelock

    if not has_flock(path.parent):
        return contextlib.nullcontext()
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(QUIET_WAIT)
    except filelock.Timeout:
        log.info("Waiting for another process, which is compiling the same kernels in %s.", path.parent)
        return lock.acquire()


def fetch(name: str, source: str, build: Callable[[dict[str, Any]], bytes]) -> bytes:
    """The entry `name`, built from `source` by whichever process gets there first."""
    path = folder() / f"{name}.bin"
    if binary := _read(path):
        return binary
    with promptly(), contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # the lock only saves double work
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(_turn(path.with_suffix(".lock")))
        if binary := _read(path):
            return binary
        log.info(COMPILING)
        binary = build(load_source(source, name))
        with contextlib.suppress(OSError):
            for target, data in (
                (path.with_suffix(".py"), source.encode()),
                (path, hashlib.sha256(binary).digest() + binary),
            ):
                with replacing(target) as temporary:
                    temporary.write_bytes(data)
        return binary
