"""The `train` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.options import COUNT
from sddenet.cli.output import aside, free_name, report_saved


@click.command()
@options.problem_options()
@click.option("--method", metavar="NAME", help="global (default), or hybrid for Hybrid-Now.")
@click.option(
    "--start", metavar="WHAT", help="Begin from a constant, FILE.h5, a method of the problem, or FILE.py:function."
)
@click.option(
    "--guide", metavar="NAME", help="Whose paths Hybrid-Now starts on: global (default), constant or FILE.h5."
)
@options.network_options
@options.training_options
@click.option("--seed", type=COUNT, help="Default: 0.")
@options.device_options
@options.file_options
@click.option("--half-step", is_flag=True, help="Solve again with half the time step, to show the grid's bias.")
@options.mpi_option
@options.json_option
def train(
    spec: str, assignments: tuple[str, ...], out: str | None, mpi: bool | None, as_json: bool, **settings: Any
) -> None:
    """Train a policy, test it on fresh paths and save the run."""
    from sddenet.cli import loading
    from sddenet.methods import training
    from sddenet.problems import BUILT_IN
    from sddenet.results.storage import load_kind
    from sddenet.support.mpi import Ranks
    from sddenet.support.progress import announcing

    ranks = Ranks(loading.wants_mpi(mpi))
    with ranks.together(), announcing(), aside():
        values = loading.parse_assignments(assignments)
        problem = loading.build_problem(loading.find_problem(spec), values)
        network = loading.network_settings(values, settings)
        settings["start"] = settings["start"] and loading.find_start(settings["start"], problem)
        if (guide := settings["guide"]) and (guide.endswith(".h5") or Path(guide).is_file()):
            settings["guide"] = load_kind(guide, "run").policy
        if out is None and not settings["resume"]:
            name = spec.strip().lower()
            out = free_name(name if name in BUILT_IN else type(problem).__name__.lower())
        result = training.train(problem, network, out=out, mpi=bool(mpi), **settings)
    report_saved(as_json, result, out)
