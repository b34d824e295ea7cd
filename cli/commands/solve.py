"""The `solve` command."""

from __future__ import annotations

from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.options import COUNT
from sddenet.cli.output import aside, free_name, report_saved
from sddenet.cli.starting import importing


@click.command()
@options.problem_options(built_in="hjb, allen-cahn, merton")
@click.option(
    "--method", metavar="NAME", help="corrected, deep-bsde, dbdp1, dbdp2, pwg or multistep. Default: by the equation."
)
@click.option("--network", "policy", metavar="KIND", help="mlp (default), convex or deepset.")
@click.option("--hidden", metavar="SIZES", help="The network's widths, such as 32,32; for convex, one number.")
@click.option("--activation", metavar="NAME", help="An MLP's: relu, tanh, sigmoid or groupsort.")
@options.rule_option
@click.option("--iterations", type=COUNT, help="In all for deep-bsde (3000), else for each time step (100).")
@click.option("--batch-size", type=COUNT, help="Default: 128 for deep-bsde, else 256.")
@click.option("--learning-rate", type=float, help="Adam's peak rate. Default: 0.01.")
@click.option("--dtype", metavar="TYPE", help="float32 or float64. Default: float32 if it resolves the problem.")
@click.option("--seed", type=COUNT, help="Default: 0.")
@options.device_options
@options.file_options
@options.json_option
def solve(spec: str, assignments: tuple[str, ...], out: str | None, as_json: bool, **settings: Any) -> None:
    """Solve a parabolic PDE, and save the solution."""
    with importing():
        from sddenet.cli import loading
        from sddenet.methods.pde import solving
        from sddenet.support.progress import announcing

    with announcing(), aside():
        values = loading.parse_assignments(assignments)
        pde = loading.build_problem(loading.find_problem(spec), values)
        network: Any = loading.network_settings(values, settings)
        if out is None and not settings["resume"]:
            out = free_name(type(pde).__name__.lower())
        solution = solving.solve(pde, network=network, out=out, **settings)
    report_saved(as_json, solution, out)
