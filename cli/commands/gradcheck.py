"""The `gradcheck` command."""

from __future__ import annotations

from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.options import COUNT
from sddenet.cli.output import aside, report


@click.command()
@options.problem_options()
@options.network_options
@click.option("--preset", type=click.Choice(["paper"]), help="Check the paper's network.")
@click.option("--paths", type=COUNT, help="Default: 32.")
@click.option("--seed", type=COUNT, default=0)
@options.risk_option
@options.device_options
@options.json_option
def gradcheck(spec: str, assignments: tuple[str, ...], preset: str | None, as_json: bool, **settings: Any) -> None:
    """Check the adjoint against central differences. Exits with 1 if they disagree."""
    from sddenet.cli import loading
    from sddenet.methods import checking
    from sddenet.methods.direct import presets
    from sddenet.policies.networks import LSTM, as_network
    from sddenet.support.progress import announcing

    values = loading.parse_assignments(assignments)
    with announcing(), aside():
        problem = loading.build_problem(loading.find_problem(spec), values)
        network = as_network(loading.network_settings(values, settings), LSTM())
        check = checking.gradcheck(problem, presets.paper_network(problem, network) if preset else network, **settings)
    report(
        as_json,
        {"error": check.error, "passed": check.passed, "errors": check.errors, "jumps": check.jumps},
        str(check),
    )
    if not check.passed:
        raise SystemExit(1)
