"""The CPU quota and the memory limit that Linux's control groups set for a container or a batch job."""

from __future__ import annotations

import functools
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROCESS = Path("/proc/self")
_UNSET = OSError, ValueError  # the file is absent, or says "max"


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    prefix: str  # of the lines of memory.stat that count the groups below too


_QUOTA_FILES = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]  # of version 2, and of version 1
_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ""),
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


@functools.cache
def _folders(process: Path, controller: str) -> list[Path]:
    """The process's group and those above it, each of which may set a limit."""
    folders = []
    with suppress(*_UNSET):
        groups = [line.split(":", 2)[1:] for line in _text(process / "cgroup").splitlines()]
        by_controller = {name: Path(group) for names, group in groups for name in names.split(",")}
        for line in _text(process / "mountinfo").splitlines():
            _, _, _, root, mount, *_, system, _, options = line.split(" ")
            old = system == "cgroup" and controller in options.split(",")
            if (old or system == "cgroup2") and (group := by_controller.get(controller if old else "")):
                below = group.relative_to(root) if group.is_relative_to(root) else Path()
                folders += [mount / part for part in (below, *below.parents)]
    return folders


def cpu_quota() -> float:
    """How many cores' time this process may take, or infinity."""
    quotas = [math.inf]
    for folder in _folders(PROCESS, "cpu"):
        for names in _QUOTA_FILES:
            with suppress(*_UNSET):
                time, period = map(int, " ".join(_text(folder / name) for name in names).split())
                quotas.append(time / period if time > 0 else math.inf)
    return min(quotas)


def free_memory() -> float:
    """Bytes left under the tightest limit, or infinity. Cached files count as free, as the kernel drops them first."""
    free = [math.inf]
    for folder in _folders(PROCESS, "memory"):
        for files in _MEMORY_FILES:
            with suppress(*_UNSET):
                left = int(_text(folder / files.limit)) - int(_text(folder / files.usage))
                with suppress(*_UNSET):
                    counts = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
                    left += sum(int(counts.get(f"{files.prefix}{age}_file", 0)) for age in ("active", "inactive"))
                free.append(max(left, 0))
    return min(free)
