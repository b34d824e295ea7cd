"""The README's picture: the way round the wall."""

from __future__ import annotations

from pathlib import Path

import click

import sddenet as sd
from sddenet.optimisers.schedule import SHORT_ROUND

from .tuning import Wall


@click.command("wall")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="wall.png", help="The picture.")
def wall_command(out: Path) -> None:
    """Draw the paths of a descent alone, and of default training, on the problem with a wall."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    problem, figure = Wall(), Figure((7.5, 3.0), dpi=120, layout="constrained")
    axes = figure.subplots()
    runs = {"descent alone": ("tab:orange", SHORT_ROUND), "sd.train(problem)": ("tab:blue", None)}
    for name, (colour, iterations) in runs.items():  # a run of one round has no search
        result = sd.train(problem, iterations=iterations, device="cpu")
        paths, summary = result.samples["x"][:40], result.summary()
        lines = axes.plot(*paths.T, color=colour, alpha=0.35, linewidth=0.8)
        axes.plot([], color=lines[0].get_color(), label=f"{name}: cost {summary['objective'] + summary['penalty']:.3g}")
    axes.add_patch(Rectangle((1.8, -1.0), 0.4, 2.0, color="0.45"))
    for name, place in {"start": 0.0, "goal": 4.0}.items():
        axes.plot(place, 0, "ko")
        axes.annotate(name, (place, 0), (0, -16), textcoords="offset points", ha="center")
    axes.set(xlabel="x1", ylabel="x2", xlim=(-0.4, 4.4), ylim=(-1.4, 1.4))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(out)
