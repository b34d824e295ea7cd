"""The `problems` command."""

from __future__ import annotations

from typing import Any

import click

from sddenet.cli import options
from sddenet.cli.output import aside, report


@click.command()
@options.problem_options(required=False)
@options.json_option
def problems(spec: str | None, assignments: tuple[str, ...], as_json: bool) -> None:
    """List the built-in problems, or the one named, with the parameters that --set can change."""
    import inspect
    import textwrap

    from sddenet.cli import loading
    from sddenet.results.provenance import plain_parameters

    listing: dict[str, dict[str, Any]] = {}
    values = loading.parse_assignments(assignments)
    if values and not spec:
        raise ValueError("Say with --problem whose parameters --set changes.")
    for name in [spec] if spec else loading.NAMED:
        with aside():
            problem = loading.build_problem(loading.find_problem(name), values)
        listing[name] = {
            "about": inspect.cleandoc(type(problem).__doc__ or ""),
            "parameters": plain_parameters(problem),
        }
    blocks = []
    for name, entry in listing.items():
        settings = textwrap.fill(
            "  ".join(f"{k}={str(v).replace(' ', '')[:40]}" for k, v in entry["parameters"].items()), 100
        )
        blocks.append(f"{name}\n" + textwrap.indent(f"{entry['about']}\n\n{settings}", "    "))
    report(as_json, listing, "\n\n".join(blocks))
