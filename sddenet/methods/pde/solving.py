"""`solve`: from a PDE and a method's name to a solution."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from sddenet.methods.method import CHECKPOINT_EVERY, Options, Progress
from sddenet.methods.runner import run
from sddenet.model.pde import PDE
from sddenet.policies.networks import Network
from sddenet.results.solution import Solution

from .method import Solve


def solve(
    pde: PDE, method: str | None = None, network: Network | str | None = None, *, rule: str | None = None,
    iterations: int | None = None, batch_size: int | None = None, learning_rate: float | None = None,
    seed: int | None = None, device: str = "auto", dtype: str | None = None, threads: int | None = None,
    progress: bool | None = None, callback: Callable[[Progress], Any] | None = None,
    out: str | os.PathLike[str] | None = None, overwrite: bool = False, resume: bool = False,
    checkpoint_every: float = CHECKPOINT_EVERY,
) -> Solution:  # fmt: skip
    """Learn u and its gradient along the PDE's forward diffusion. docs/pdes.md has the methods and the defaults.

    rule        How the driver is integrated over a step: "trapezoid" or "euler".
    iterations  All of Deep BSDE's, or those of each time step of a backward scheme.

    The other keywords are those of `train`. Ctrl-C returns a solution with `finished` false, which can be resumed.
    """
    asked = {
        "method": method, "rule": rule, "iterations": iterations, "batch_size": batch_size,
        "learning_rate": learning_rate, "seed": seed, "dtype": dtype,
    }  # fmt: skip
    options = Options(device, threads, progress, callback, out, overwrite, resume, checkpoint_every)
    return run(Solution, partial(Solve, pde, network, asked), options)
