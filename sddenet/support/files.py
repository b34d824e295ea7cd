"""Writing files so that a crash, a full disk or a second writer cannot harm what is there."""

from __future__ import annotations

import glob
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from . import locks

RENAME_PAUSES = 0.01, 0.03, 0.1, 0.3, 0.5, 1.0, 1.0  # seconds between attempts


def _exists(path: Path) -> ValueError:
    return ValueError(f"{path} exists. Choose another name, or replace it with --force (overwrite=True in Python).")


def _hidden(path: Path, ending: str) -> Path:
    """A file beside `path`, whose name is never too long."""
    name = os.fsencode(path.name)
    return path.with_name(f".{path.name if len(name) <= 200 else hashlib.sha256(name).hexdigest()}.{ending}")


def _beside(path: Path) -> Path:
    return _hidden(path, f"{secrets.token_hex(4)}.tmp")


def destination(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """The file that `path` names, once it is known that it can be written."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a regular file. Give the name of a file to write.")
    if target.exists() and not overwrite:
        raise _exists(Path(path))
    probe = _beside(target)
    try:
        probe.touch(exist_ok=False)
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from None
    return target


@contextmanager
def claimed(path: Path) -> Iterator[Path]:
    """Keep other runs away from `path`. The claim ends with the process, however that ends."""
    with ExitStack() as held:
        try:
            held.enter_context(locks.exclusive(_hidden(path, "lock")))
        except locks.Held:
            raise ValueError(f"Another run is writing {path}. Wait for it, or choose another name.") from None
        for leftover in path.parent.glob(f"{glob.escape(_hidden(path, '').name)}{'[0-9a-f]' * 8}.tmp"):
            with suppress(OSError):  # of a run that was killed as it wrote
                leftover.unlink()
        yield path


def _rename(temporary: Path, path: Path) -> None:
    """Windows refuses while any program has either file open, as a reader or a virus scanner does for a moment."""
    for pause in RENAME_PAUSES:
        with suppress(PermissionError):
            temporary.replace(path)
            return
        time.sleep(pause)
    try:
        temporary.replace(path)
    except PermissionError as error:
        cause = "it is protected, or another program has it open and must close it"
        raise PermissionError(error.errno, cause, str(path)) from None


@contextmanager
def replacing(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """A temporary file to fill, which then becomes `path` in one step."""
    temporary = _beside(path)
    try:
        yield temporary
        with temporary.open("r+b") as stream:
            os.fsync(stream.fileno())
        if not overwrite:
            try:
                os.link(temporary, path)  # unlike a rename, this fails if another writer got there first
                return
            except OSError:  # some file systems have no links
                if path.exists():
                    raise _exists(path) from None
        _rename(temporary, path)
    finally:
        with suppress(OSError):  # the next claim clears it
            temporary.unlink()
