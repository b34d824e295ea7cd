"""The `evaluate` command."""

from __future__ import annotations

import time
import warnings
from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.options import COUNT
from sddenet.cli.output import aside, report


@click.command()
@click.argument("file", required=False)
@options.problem_options(required=False)
@click.option("--paths", type=COUNT, help="Default: as in the run's own test, or 65536.")
@click.option("--seed", type=COUNT, help="Default: the run's own, which repeats its test.")
@click.option("--steps", type=COUNT, help="For a stationary problem. Default: until it has settled.")
@click.option("--against", metavar="FILE.h5", help="Compare with this run's policy, on the same paths.")
@click.option("--antithetic", is_flag=True, help="Draw Brownian paths in opposite pairs.")
@options.risk_option
@click.option("--dtype", default="float64", metavar="TYPE", help="float64 (default) or float32.")
@options.device_options
@options.mpi_option
@options.json_option
def evaluate(
    file: str | None,
    spec: str | None,
    assignments: tuple[str, ...],
    seed: int | None,
    against: str | None,
    risk: str | None,
    mpi: bool | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Score the policy in FILE on fresh paths, or without FILE, the problem's known solution."""
    from sddenet.cli import loading, restoring
    from sddenet.evaluation import scoring
    from sddenet.results.storage import load_kind
    from sddenet.support.mpi import Ranks
    from sddenet.support.progress import announcing

    began, ranks = time.perf_counter(), Ranks(loading.wants_mpi(mpi))
    with ranks.together(), announcing(), aside():
        saved = None if file is None else load_kind(file, "run")
        problem, changes = restoring.problem_of(saved, spec, loading.parse_assignments(assignments))
        if saved:
            policy, risk = saved.policy, risk or saved.settings["risk"]
            seed = saved.settings["seed"] if seed is None else seed
            if settings["paths"] is None:
                settings["paths"] = saved.test.paths if saved.test else saved.settings["test_paths"]
                if saved.test and saved.test.population > 1:  # its test had them in pairs, and perhaps another size
                    settings["paths"] = settings["paths"] // saved.test.population * problem.population
                    settings["antithetic"] = True
            if changes:
                warnings.warn(
                    f"This is not the problem that {file} was trained on: {'; '.join(changes)}.", stacklevel=1
                )
        elif (policy := problem.solution) is None:
            raise ValueError(
                f"{type(problem).__name__} has no known solution with these parameters. Give a results file."
            )
        reference = load_kind(against, "run").policy if against else "solution" if saved else None
        estimate = scoring.evaluate(
            problem, policy, seed=seed or 0, reference=reference, risk=risk, mpi=bool(mpi), **settings
        )
    if ranks.rank == 0:
        summary = estimate.summary() | ({"changes": changes} if changes else {})
        report(as_json, summary | {"seconds": time.perf_counter() - began}, str(estimate))
