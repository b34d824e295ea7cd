"""The `sensitivities` command."""

from __future__ import annotations

import time
from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.output import aside, report

from .evaluate import scored, scoring_options


@click.command()
@click.argument("file", required=False)
@click.option(
    "--to", "names", multiple=True, required=True, metavar="NAME[,NAME...]", help="A parameter. May be repeated."
)
@scoring_options
@options.json_option
def sensitivities(names: tuple[str, ...], mpi: bool | None, as_json: bool, **given: Any) -> None:
    """Differentiate the objective of the policy in FILE, or of the problem's known solution, by parameters."""
    from sddenet.cli import loading
    from sddenet.evaluation.sensitivities import sensitivities as differentiate
    from sddenet.support.mpi import Ranks
    from sddenet.support.progress import announcing

    began, ranks = time.perf_counter(), Ranks(loading.wants_mpi(mpi))
    with ranks.together(), announcing(), aside():
        problem, policy, settings, _ = scored(**given)
        wanted = [name.strip() for text in names for name in text.split(",") if name.strip()]
        found = differentiate(problem, policy, wanted, mpi=bool(mpi), **settings)
    if ranks.rank == 0:
        report(as_json, {"sensitivities": found.summary(), "seconds": time.perf_counter() - began}, str(found))
