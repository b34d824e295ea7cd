"""The `plot` command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from sddenet.cli import options


def _load(path: str, *kinds: str) -> Any:
    from sddenet.results.storage import READERS
    from sddenet.results.sweep import read_sweep
    from sddenet.support import hdf5

    with hdf5.reading(path, *kinds) as file:
        return (READERS | {"sweep": read_sweep})[hdf5.get_attributes(file)["kind"]](file)


@click.command()
@click.argument("files", nargs=-1, required=True)
@click.option(
    "--kind", metavar="KIND", help="overview, curves, paths, fans, population, distribution, values, policy or sweep."
)
@click.option(
    "--x", metavar="NAME", help="For curves, iteration (default) or seconds. For a sweep, a name on its grid."
)
@click.option(
    "--name",
    "names",
    multiple=True,
    metavar="NAME",
    help="A state, a control or a component of a generator to show. Default: the first few.",
)
@click.option("--paths", type=options.COUNT, help="Sample paths to show. Default: 3.")
@click.option("--time", "times", type=float, multiple=True, help="A time at which to show the policy.")
@click.option(
    "--range",
    "ranges",
    type=(str, float, float),
    multiple=True,
    metavar="NAME LOW HIGH",
    help="The values of a state to show the policy on. Default: where the paths are.",
)
@options.problem_options(required=False)
@click.option("--title", metavar="TEXT")
@click.option("--out", metavar="FILE", help="A .png, .pdf or .svg file. Default: a PNG named after the first of FILES.")
@options.force_option
def plot(
    files: tuple[str, ...],
    kind: str | None,
    names: tuple[str, ...],
    times: tuple[float, ...],
    ranges: tuple[tuple[str, float, float], ...],
    spec: str | None,
    assignments: tuple[str, ...],
    out: str | None,
    **settings: Any,
) -> None:
    """Draw one run, the training curves of several, a sweep, a PDE's solution or a generator, from their FILES alone.

    --kind policy draws the control against the one or two states given by --name. A policy that reads its
    problem's `observe` or moving bounds needs --problem for that, or only its sample paths are shown.
    """
    from sddenet.cli.attaching import attach_problem
    from sddenet.plotting import figures

    if kind is None and (times or ranges):
        kind = "policy"
    if (spec or assignments) and kind != "policy":
        raise ValueError("Only --kind policy has a use for --problem and --set. Leave them out.")
    if len(files) == 1 and kind == "policy":
        source = _load(files[0], "run")
        attach_problem(source, files[0], spec, assignments)
    elif len(files) == 1:
        source = _load(files[0], "run", "sweep", "solution", "generator")
    else:
        stems = [Path(file).stem for file in files]
        labels = stems if len(set(stems)) == len(files) else files
        source, kind = {name: _load(file, "run") for name, file in zip(labels, files, strict=True)}, kind or "curves"
    out = out or f"{Path(files[0]).stem}{f'-{kind}' if kind else ''}.png"
    ends = {name: (low, high) for name, low, high in ranges}
    figures.plot(source, out, kind, names=names or None, times=times or None, ranges=ends or None, **settings)
    click.echo(f"Saved to {out}.")
