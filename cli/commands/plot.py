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
    "--kind", metavar="KIND", help="overview, curves, paths, fans, distribution, values or sweep. Default: by FILES."
)
@click.option(
    "--x", metavar="NAME", help="For curves, iteration (default) or seconds. For a sweep, a name on its grid."
)
@click.option(
    "--name",
    "names",
    multiple=True,
    metavar="NAME",
    help="A state or control to show. Default: the first five of each.",
)
@click.option("--paths", type=options.COUNT, help="Sample paths to show. Default: 3.")
@click.option("--title", metavar="TEXT")
@click.option("--out", metavar="FILE", help="A .png, .pdf or .svg file. Default: a PNG named after the first of FILES.")
@options.force_option
def plot(files: tuple[str, ...], kind: str | None, names: tuple[str, ...], out: str | None, **settings: Any) -> None:
    """Draw one run, the training curves of several, a sweep or a PDE's solution, from their FILES alone."""
    from sddenet.plotting import figures

    if len(files) == 1:
        source = _load(files[0], "run", "sweep", "solution")
    else:
        stems = [Path(file).stem for file in files]
        labels = stems if len(set(stems)) == len(files) else files
        source, kind = {name: _load(file, "run") for name, file in zip(labels, files, strict=True)}, kind or "curves"
    out = out or f"{Path(files[0]).stem}{f'-{kind}' if kind else ''}.png"
    figures.plot(source, out, kind, names=names or None, **settings)
    click.echo(f"Saved to {out}.")
