"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click


class _Count(click.ParamType):  # type: ignore[type-arg]
    """A whole number as people type it: 20000, 20_000 or 2e4."""

    name = "integer"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        try:
            if not float(value) % 1:
                return int(value) if str(value).isdigit() else int(float(value))
        except ValueError:
            pass
        self.fail(f"{value!r} is not a whole number, such as 20000 or 2e4.", param, ctx)


COUNT = _Count()


def _group(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def problem_options(required: bool = True, built_in: str = "lq, consumption, portfolio") -> Callable[[Any], Any]:
    return _group(
        click.option("--problem", "spec", required=required, metavar="NAME", help=f"{built_in}, or FILE.py:Class."),
        click.option(
            "--set",
            "assignments",
            multiple=True,
            metavar="NAME=VALUE",
            help="Change a parameter of the problem, or with policy.NAME, of the network.",
        ),
    )


network_options = _group(
    click.option("--policy", metavar="KIND", help="lstm (default), gru, peephole, mlp, deepset, deeponet or fourier."),
    click.option("--hidden", metavar="SIZES", help="Units in the cell, or the widths of the layers, such as 96,96."),
    click.option("--window", metavar="TIME", help="The length of past that an MLP reads."),
    click.option("--inputs", metavar="KIND", help="What the network reads: observed (default), state or noise."),
    click.option(
        "--activation", metavar="NAME", help="An MLP's: relu (default), tanh, sigmoid, identity or groupsort."
    ),
)
risk_option = click.option(
    "--risk", metavar="NAME:VALUE", help="cvar:0.95, entropic:1 or meanvariance:1, in place of the mean."
)
training_options = _group(
    click.option("--preset", metavar="paper", help="Use the paper's network and training settings."),
    click.option("--iterations", type=COUNT, help="Default: until training levels off; for hybrid, 200 a fit."),
    click.option("--batch-size", type=COUNT, help="Paths per iteration. Default: 128, or 256 for hybrid."),
    click.option("--learning-rate", type=float, help="The peak rate. SOAP doubles it."),
    click.option("--optimiser", metavar="NAME", help="soap (default) or adam."),
    click.option("--dtype", metavar="TYPE", help="float32 (default) or float64, for training."),
    click.option("--test-paths", type=COUNT, help="Fresh paths for the final estimate. Default: 65536."),
    risk_option,
)
device_options = _group(
    click.option(
        "--device",
        default="auto",
        metavar="auto|cpu|cuda",
        help="Default: a GPU if there is a usable one, except for local methods.",
    ),
    click.option("--threads", type=COUNT, help="CPU threads. Default: all cores."),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the table.")
mpi_option = click.option(
    "--mpi/--no-mpi", default=None, help="Share the work among MPI ranks, or let each work alone."
)
force_option = click.option("--force", "--overwrite", "overwrite", is_flag=True, help="Replace an existing file.")


file_options = _group(
    click.option("--out", metavar="FILE.h5", help="The results file. Default: a new one, named after the problem."),
    force_option,
    click.option("--resume", is_flag=True, help="Continue the run in --out."),
    click.option("--checkpoint-every", type=float, default=30.0, metavar="SECONDS", help="Default: 30."),
)
rule_option = click.option("--rule", metavar="NAME", help="For a PDE, trapezoid or euler. Default: the first to apply.")
