"""The `sweep` command."""

from __future__ import annotations

import functools
from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.output import aside, report


@functools.cache
def _source(spec: str) -> Any:
    from sddenet.cli import loading

    return loading.find_problem(spec)


def _problem(spec: str, fixed: dict[str, Any], /, **values: Any) -> Any:
    """Worker processes call this too, and so load the user's file for themselves."""
    from sddenet.cli import loading

    return loading.assemble(_source(spec), fixed | values)


def _listed(value: Any) -> list[Any]:
    """A list with words in it was parsed as one text."""
    from sddenet.cli.loading import parse_value

    if isinstance(value, str):
        return [parse_value(part) for part in value.split(",") if part.strip()]
    return value if isinstance(value, list) else [value]


@click.command()
@options.problem_options()
@click.option(
    "--grid",
    "axes",
    multiple=True,
    metavar="NAME=V1,V2",
    help="Values of a parameter, of policy.NAME or of train.NAME. Repeat it for every combination.",
)
@click.option("--seeds", default="3", metavar="N|S1,S2", help="How many seeds, from 0, or a list of them. Default: 3.")
@click.option("--method", metavar="NAME", help="As for train or, with a PDE, for solve.")
@click.option("--guide", type=click.Choice(["global", "constant"]), help="For Hybrid-Now.")
@options.rule_option
@options.network_options
@options.training_options
@options.device_options
@click.option(
    "--jobs",
    type=options.COUNT,
    help="Runs at a time, which share the threads. Default: one per thread, or 1 on a GPU.",
)
@click.option("--out", default="sweep.h5", metavar="FILE.h5", help="The file for all runs. Default: sweep.h5.")
@click.option("--csv", metavar="FILE.csv", help="Also write one row for each run.")
@options.force_option
@click.option("--resume", is_flag=True, help="Keep the runs in --out, and train those that are missing.")
@options.mpi_option
@options.json_option
def sweep(
    spec: str, assignments: tuple[str, ...], axes: tuple[str, ...], seeds: str, out: str, csv: str | None,
    overwrite: bool, mpi: bool | None, as_json: bool, **settings: Any,
) -> None:  # fmt: skip
    """Train, or solve a PDE, over a grid of values and seeds, in parallel, and summarise the runs."""
    from sddenet.cli import loading
    from sddenet.support.files import destination
    from sddenet.support.mpi import Ranks
    from sddenet.sweeps import running

    ranks = Ranks(loading.wants_mpi(mpi))
    with ranks.together(), aside():
        fixed = loading.parse_assignments(assignments)
        grid = {name: _listed(value) for name, value in loading.parse_assignments(axes).items()}
        given = {*fixed, *(f"train.{name}" for name, value in settings.items() if value is not None)}
        network = loading.network_settings(fixed, settings)
        given |= {f"policy.{name}" for name in network}
        if twice := sorted(given & grid.keys()):
            raise ValueError(f"{twice[0]} is both on the grid and set to one value. Keep one.")
        if csv and ranks.rank == 0 and destination(csv, overwrite) == destination(out, True):
            raise ValueError(f"--csv and --out both name {out}. Give each a file of its own.")
        _source.cache_clear()  # the file may have been edited since an earlier command in this process
        swept = {name: values for name, values in grid.items() if values and "." not in name}
        loading.require_set_values_act(_source(spec), swept | {name: [fixed[name]] for name in fixed}, fixed)
        result = running.sweep(
            functools.partial(_problem, spec, fixed), grid, network, out=out,
            seeds=_listed(loading.parse_value(seeds)) if "," in seeds else loading.parse_value(seeds),
            overwrite=overwrite, progress=True, mpi=bool(mpi), **settings,
        )  # fmt: skip
    if not result.finished:
        raise SystemExit(130)
    if ranks.rank == 0:
        report(as_json, result.summary() | {"file": out}, f"{result}\nSaved to {out}.")
        if csv:
            result.to_csv(csv, overwrite=overwrite)
        if not any(row["runs"] for row in result.rows()):
            raise click.ClickException("Every run diverged.")
