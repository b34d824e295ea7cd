"""The pictures of `steps` and `scaling`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from .report import Row

COLOURS = {"sddenet": "#0072b2", "jax": "#e69f00", "torch": "#cc79a7", "torch-compile": "#009e73"}


def _panels(rows: Sequence[Row], key: str, columns: int, height: float, title: str) -> tuple[Figure, list]:
    """A figure, and for each value of `key` its axes and its rows."""
    names = list(dict.fromkeys(row[key] for row in rows))
    columns = min(columns, len(names))
    lines = math.ceil(len(names) / columns)
    figure, panels = (
        Figure((11, height * lines + 0.5), layout="constrained"),
        [],
    )
    figure.suptitle(title)
    for index, name in enumerate(names):
        axes = figure.add_subplot(lines, columns, index + 1)
        axes.set_title(name, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        panels.append((axes, [row for row in rows if row[key] == name]))
    return figure, panels


def steps(rows: Sequence[Row], title: str, path: Path) -> None:
    named = [{**row, "panel": f"{row['case']}, batch {row['batch']:,}"} for row in rows]
    figure, panels = _panels(named, "panel", 2, 1.9, title)
    for axes, own in panels:
        names, times = [row["rival"] for row in own], [row["ms"] for row in own]
        bars = axes.barh(names, times, color=[COLOURS[n] for n in names], xerr=[row["iqr_ms"] / 2 for row in own])
        axes.bar_label(bars, [f"{row['ms']:.3g} ms, {row['times_ours']:.1f}×" for row in own], padding=4)
        axes.margins(x=0.3)
        axes.invert_yaxis()
    figure.supxlabel("milliseconds per training step: median, and width of the interquartile range", fontsize=10)
    figure.savefig(path, dpi=130)


def scaling(rows: Sequence[Row], title: str, path: Path) -> None:
    figure, panels = _panels(rows, "sweep", 3, 3.0, title)
    for axes, own in panels:
        for rival in dict.fromkeys(row["rival"] for row in own):
            values, times = zip(*((row["value"], row["ms"]) for row in own if row["rival"] == rival), strict=True)
            axes.loglog(values, times, "o-", color=COLOURS[rival], label=rival)
        ticks = sorted({row["value"] for row in own})
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks], fontsize=8)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter("")
        low, high = (
            10.0 ** f(math.log10(g(row["ms"] for row in own))) for f, g in ((math.floor, min), (math.ceil, max))
        )
        axes.set_ylim(low, high)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.supylabel("milliseconds per training step", fontsize=10)
    figure.savefig(path, dpi=130)
