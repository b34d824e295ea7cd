"""The `evaluate` command."""

from __future__ import annotations

import time
import warnings
from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.options import COUNT
from sddenet.cli.output import aside, report


def scoring_options(command: Any) -> Any:
    """Those that `scored` takes, and --mpi."""
    for option in reversed([
        options.problem_options(required=False),
        click.option("--paths", type=COUNT, help="Default: as in the run's own test, or 65536."),
        click.option("--seed", type=COUNT, help="Default: the run's own, which repeats its test."),
        click.option("--steps", type=COUNT, help="For a stationary problem. Default: until it has settled."),
        click.option("--antithetic", is_flag=True, help="Draw Brownian paths in opposite pairs."),
        options.risk_option,
        click.option("--dtype", default="float64", metavar="TYPE", help="float64 (default) or float32."),
        options.device_options,
        options.mpi_option,
    ]):  # fmt: skip
        command = option(command)
    return command


def scored(
    file: str | None, spec: str | None, assignments: tuple[str, ...], **settings: Any
) -> tuple[Any, Any, dict[str, Any], list[str]]:
    """The problem, the policy, the keywords to score it with, and how the problem differs from the file's."""
    from sddenet.cli import loading, restoring
    from sddenet.model.traced import Model
    from sddenet.results.storage import load_kind

    saved = None if file is None else load_kind(file, "run")
    problem, changes = restoring.problem_of(saved, spec, loading.parse_assignments(assignments))
    if saved is None:
        if (solution := Model(problem).solution) is None:
            raise ValueError(
                f"{type(problem).__name__} has no known solution with these parameters. Give a results file."
            )
        return problem, solution, settings | {"seed": settings["seed"] or 0}, changes
    own = {"risk": saved.settings["risk"], "seed": saved.settings["seed"]}
    own["paths"] = saved.test.paths if saved.test else saved.settings["test_paths"]
    if saved.test and saved.test.population > 1 and settings["paths"] is None:  # its test had them in pairs
        own["paths"] = saved.test.paths if problem.population == saved.test.population else None
        settings["antithetic"] = True
    told = tuple(f"{known.name} was " for known in saved.policy.known)
    if others := [change for change in changes if not change.startswith(told)]:
        warnings.warn(f"This is not the problem that {file} was trained on: {'; '.join(others)}.", stacklevel=1)
    return problem, saved.policy, settings | {name: own[name] for name in own if settings[name] is None}, changes


@click.command()
@click.argument("file", required=False)
@click.option("--against", metavar="FILE.h5", help="Compare with this run's policy, on the same paths.")
@scoring_options
@options.json_option
def evaluate(against: str | None, mpi: bool | None, as_json: bool, **given: Any) -> None:
    """Score the policy in FILE on fresh paths, or without FILE, the problem's known solution."""
    from sddenet.cli import loading
    from sddenet.evaluation import scoring
    from sddenet.results.storage import load_kind
    from sddenet.support.mpi import Ranks
    from sddenet.support.progress import announcing

    began, ranks = time.perf_counter(), Ranks(loading.wants_mpi(mpi))
    with ranks.together(), announcing(), aside():
        problem, policy, settings, changes = scored(**given)
        reference = load_kind(against, "run").policy if against else "solution" if given["file"] else None
        estimate = scoring.evaluate(problem, policy, reference=reference, mpi=bool(mpi), **settings)
    if ranks.rank == 0:
        summary = estimate.summary() | ({"changes": changes} if changes else {})
        report(as_json, summary | {"seconds": time.perf_counter() - began}, str(estimate))
