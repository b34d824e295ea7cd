"""Every experiment and figure of Han & Hu (2021).

    python examples/han_hu_2021_all.py            hours; stop it and run it again to continue
    python examples/han_hu_2021_all.py --quick    seconds; checks that everything runs

docs/paper.md has the results.
"""

from pathlib import Path
from typing import Any

import click
from han_hu_2021 import PROBLEMS, QUICK, folder_for, print_tables, run_options, train_networks

import sddenet as sd

EXPERIMENTS = ("networks", "window", "noise")
FIGURES = {  # the paper's numbers
    "lq": {"curves": 1, "lstm": 2, "mlp": 3, "window": 4},
    "consumption": {"curves": 5, "lstm": 6, "mlp": 7},
    "portfolio": {"curves": 8, "lstm": 9, "mlp": 10},
}
WINDOWS = [tenths / 10 for tenths in range(2, 11)]
SHORT_ITERATIONS = 2_000


def draw(folder: Path, name: str, subject: str, source: Any, kind: str, **options: Any) -> None:
    path = folder / f"figure-{FIGURES[name][subject]:02}-{name}-{subject}.png"
    sd.plot(source, path, kind, overwrite=True, **options)
    click.echo(path, err=True)


def sweep(out: Path, name: str, grid: dict[str, Any], policy: Any, **settings: Any) -> sd.Sweep:
    click.echo(out, err=True)
    result = sd.sweep(PROBLEMS[name], grid, policy, out=out, resume=out.exists(), progress=True, **settings)
    if not result.finished:
        raise SystemExit(130)
    return result


def compare_networks(folder: Path, names: tuple[str, ...], kinds: tuple[str, ...], x: str, **settings: Any) -> None:
    """The tables of section 5, and all figures but the fourth."""
    runs = train_networks(folder, names, kinds, **settings)
    print_tables(runs)
    for name in names:
        draw(folder, name, "curves", {kind: runs[name, kind] for kind in kinds}, "curves", x=x)
        for kind in kinds:
            draw(folder, name, kind, runs[name, kind][0], "paths", paths=1 if name == "lq" else 3)


def vary_window(folder: Path, short: bool, quick: bool, **settings: Any) -> None:
    """Figure 4: the feedforward network reads less of the past than the delay of 1."""
    settings = ({"iterations": SHORT_ITERATIONS} if short else {"preset": "paper"}) | settings
    out, grid = folder / f"lq-window{'-short' * short}.h5", {"policy.window": WINDOWS[::8] if quick else WINDOWS}
    result = sweep(out, "lq", grid, sd.MLP(inputs="state"), **settings)
    click.echo(f"lq: the feedforward network's window\n{result}\n")
    draw(folder, "lq", "window", result, "sweep")


def feed_noise(folder: Path, names: tuple[str, ...], **settings: Any) -> None:
    """Section 3.3: the same LSTM and test paths as in the main table, with the noise as its input."""
    for name in names:
        result = sweep(
            folder / f"{name}-noise.h5", name, {"policy.inputs": ["noise"]}, "lstm", preset="paper", **settings
        )
        click.echo(f"{name}: the LSTM on the noise\n{result}\n")


@click.command()
@click.option("--experiment", "experiments", type=click.Choice(EXPERIMENTS), multiple=True, default=EXPERIMENTS)
@click.option("--short-window", is_flag=True, help="Sweep the window with the default recipe, in minutes.")
@click.option("--x", type=click.Choice(["seconds", "iteration"]), default="seconds", help="For the training curves.")
@run_options
def main(
    experiments: tuple[str, ...], short_window: bool, x: str, out: Path | None, names: tuple[str, ...],
    kinds: tuple[str, ...], quick: bool, **settings: Any,
) -> None:  # fmt: skip
    """Run the paper's experiments and draw its figures. Run it again to continue."""
    folder, settings = folder_for(out, quick), settings | (QUICK if quick else {})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if "networks" in experiments:
            compare_networks(folder, names, kinds, x, **settings)
        if "window" in experiments and "lq" in names:
            vary_window(folder, short_window, quick, **settings)
        if "noise" in experiments:
            feed_noise(folder, names, **settings)
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
