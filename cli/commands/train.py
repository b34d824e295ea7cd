"""The `train` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.options import COUNT
from sddenet.cli.output import aside, free_name, report_saved
from sddenet.cli.starting import importing


def _held_out(source: Any, values: dict[str, Any], words: tuple[str, ...]) -> Any:
    """The problem that --holdout names, or the trained one, with --holdout's values over those of --set."""
    from sddenet.cli import loading

    specs = [word for word in words if "=" not in word]
    if len(specs) > 1:
        raise ValueError(f"--holdout names {len(specs)} problems. Give one FILE.py:name, or values as NAME=VALUE.")
    changed = loading.parse_assignments(word for word in words if "=" in word)
    return loading.build_problem(loading.find_problem(specs[0]) if specs else source, values | changed, changed)


@click.command()
@options.problem_options()
@click.option("--method", metavar="NAME", help="global (default), or hybrid for Hybrid-Now.")
@click.option(
    "--start", metavar="WHAT", help="Begin from a constant, FILE.h5, a method of the problem, or FILE.py:function."
)
@click.option(
    "--guide", metavar="NAME", help="Whose paths Hybrid-Now starts on: global (default), constant or FILE.h5."
)
@click.option("--critic", metavar="NAME", help="Hybrid-Now's value network: mlp (default) or convex.")
@click.option(
    "--holdout",
    multiple=True,
    metavar="NAME=VALUE",
    help="What gives the problem its held-out data, or FILE.py:name of that problem. It decides when to stop.",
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
    with importing():
        from sddenet.cli import loading
        from sddenet.methods import training
        from sddenet.problems import PROBLEMS
        from sddenet.results.storage import load_kind
        from sddenet.support.mpi import Ranks
        from sddenet.support.progress import announcing

    ranks = Ranks(loading.wants_mpi(mpi))
    with ranks.together(), announcing(), aside():
        values, source = loading.parse_assignments(assignments), loading.find_problem(spec)
        problem = loading.build_problem(source, values)
        settings["holdout"] = _held_out(source, values, settings["holdout"]) if settings["holdout"] else None
        network = loading.network_settings(values, settings)
        settings["start"] = settings["start"] and loading.find_start(settings["start"], problem)
        if (guide := settings["guide"]) and (guide.endswith(".h5") or Path(guide).is_file()):
            settings["guide"] = load_kind(guide, "run").policy
        if out is None and not settings["resume"]:
            name = spec.strip().lower()
            out = free_name(name if name in PROBLEMS else type(problem).__name__.lower())
        result = training.train(problem, network, out=out, mpi=bool(mpi), **settings)
    report_saved(as_json, result, out)
