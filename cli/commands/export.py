"""The `export` command."""

from __future__ import annotations

from pathlib import Path

import click

from sddenet.cli import options
from sddenet.cli.output import report


@click.command()
@click.argument("file")
@options.problem_options(required=False)
@click.option(
    "--observations/--states",
    default=None,
    help="What the policy is fed. Default: states, but readings if it has a noisy `observe`.",
)
@click.option("--out", metavar="FILE.onnx", help="Default: named after FILE.")
@options.force_option
@options.json_option
def export(
    file: str,
    spec: str | None,
    assignments: tuple[str, ...],
    observations: bool | None,
    out: str | None,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Write the policy in FILE as ONNX. One that reads its problem's `observe` or moving bounds needs --problem."""
    from sddenet.cli.attaching import attach_problem
    from sddenet.results.storage import load_kind

    result = load_kind(file, "run")
    attach_problem(result, file, spec, assignments)
    out = out or f"{Path(file).stem}.onnx"
    try:
        facts = result.policy.export(out, observations=observations, overwrite=overwrite)
    except ModuleNotFoundError as error:
        raise click.ClickException(str(error)) from error
    points = f"{facts['history_steps']} point{'s' * (facts['history_steps'] != 1)}"
    usage = f"Start `memory` as {facts['memory_size']} zeros, and feed {points} before time 0."
    report(as_json, {"file": out, **facts}, f"Saved to {out}. {usage}")
