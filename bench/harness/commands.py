"""Running `sddenet` as a user does, against the clock."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from sddenet.engine.cache import COMPILING


class Finished(NamedTuple):
    seconds: float  # from starting Python to its exit
    compiled: bool  # whether it said that it was compiling
    output: str


def sddenet(*arguments: object, cache: Path | None = None, checkout: Path | None = None) -> Finished:
    """`checkout` is the source of another release, to run in place of this one."""
    command = [sys.executable, "-m", "sddenet.cli.main", *map(str, arguments)]
    environment, started = {**os.environ, **({"SDDENET_CACHE": str(cache)} if cache else {})}, time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False, cwd=checkout)
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"`sddenet {' '.join(command[3:])}` failed:\n{done.stderr}")
    return Finished(seconds, COMPILING in done.stderr, done.stdout)
