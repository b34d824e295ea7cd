"""`train`: from a problem and some settings to a tested policy."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from sddenet.model.problem import Problem
from sddenet.model.risk import Risk
from sddenet.results import provenance
from sddenet.results.result import Result
from sddenet.support import checks

from .direct.method import GlobalMethod
from .method import CHECKPOINT_EVERY, Method, Options, Progress
from .runner import run

METHODS = "global", "hybrid"


def training_method(
    problem: Problem, policy: Any, asked: dict[str, Any], saved: Result | None = None, *,
    method: str | None = None, start: Any = None, guide: Any = None, half_step: bool = False, mpi: bool = False,
    holdout: Problem | None = None, critic: Any = None,
) -> Method[Result]:  # fmt: skip
    """`asked` has each of `direct.settings.ASKED`, with None for the default."""
    before = saved.settings.get("method", "global") if saved else None
    method = checks.choice("method", method or before or "global", METHODS)
    provenance.refuse_changes("the run", provenance.differences({"method": before or method}, {"method": method}))
    if method == "global":
        if guide is not None or critic is not None:
            raise ValueError(
                f"Only Hybrid-Now has a {'critic' if guide is None else 'guide'}. "
                "Add --method hybrid (method='hybrid' in Python), or leave it out."
            )
        return GlobalMethod(problem, policy, start, asked, half_step, saved, holdout)
    unused = {"preset": asked["preset"], "start": start is not None, "half_step": half_step, "mpi": mpi}
    unused["optimiser"] = asked["optimiser"]
    if holdout is not None:
        raise ValueError("Only the global method takes a holdout. Use that, or score the result with sd.evaluate.")
    if given := [name for name, value in unused.items() if value]:
        raise ValueError(f"Hybrid-Now has no use for {' or '.join(given)}. Leave that out, or use the global method.")
    from .hybrid.method import HybridNow  # here, as few runs need its modules

    return HybridNow(problem, policy, guide, critic, asked, saved)


def train(
    problem: Problem,
    policy: Any = None,
    *,
    method: str | None = None,
    start: Any = None,
    guide: Any = None,
    critic: Any = None,
    holdout: Problem | None = None,
    iterations: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    dtype: str | None = None,
    risk: Risk | str | None = None,
    progress: bool | None = None,
    learning_rate: float | None = None,
    optimiser: str | None = None,
    preset: str | None = None,
    threads: int | None = None,
    test_paths: int | None = None,
    half_step: bool = False,
    callback: Callable[[Progress], Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    checkpoint_every: float = CHECKPOINT_EVERY,
    mpi: bool = False,
) -> Result:
    """Find a policy, and estimate its objective on fresh paths. docs/reference.md has the defaults.

    policy         A network, its name, or a trained policy to go on from.
    start          Where to begin: a rule `(t, x, u)`, a constant, or a policy for another horizon or grid.
    method, guide  "global", or "hybrid" for Hybrid-Now, which learns around the `guide`.
    critic         Hybrid-Now's value network, or its name.
    holdout        The same problem on held-out data. It decides when to stop, and the result shows both figures.
    iterations, batch_size, learning_rate, optimiser, dtype, preset
                   How to train. By default, until training levels off.
    risk           The criterion, if not the mean.
    test_paths, half_step
                   The final test's size, and whether to solve again with twice the steps.
    callback       Gets each new point of the training curve, and stops the run by returning True.
    out, overwrite, resume, checkpoint_every
                   The results file, which is a checkpoint until the run ends.

    Ctrl-C returns what has been learned so far, with `finished` false.
    """
    asked = {
        "iterations": iterations, "batch_size": batch_size, "seed": seed, "dtype": dtype, "risk": risk,
        "learning_rate": learning_rate, "optimiser": optimiser, "preset": preset, "test_paths": test_paths,
    }  # fmt: skip
    new_method = partial(
        training_method, problem, policy, asked, method=method, start=start, guide=guide, half_step=half_step, mpi=mpi,
        holdout=holdout, critic=critic,
    )  # fmt: skip
    options = Options(device, threads, progress, callback, out, overwrite, resume, checkpoint_every, mpi)
    return run(Result, new_method, options)
