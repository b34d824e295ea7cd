"""The panels that figures are made of. Each draws on one pair of axes.

Names come from users, so no text is read as a formula.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sddenet.results.result import PERCENTS, Result
from sddenet.results.solution import Solution
from sddenet.results.sweep import Sweep, error_bar
from sddenet.support.text import label, shown

from .responses import Response

Groups = Mapping[str, Sequence[Result]]  # runs that share a label and a colour
GAP = "gap to the reference (%)"
LEGEND_ENTRIES = 12
ONLY_SAMPLES = "sample paths only"


def label_axes(axes: Axes, x: str, y: str, entries: Mapping[str, Any] | None = None) -> None:
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if entries:
        kept = list(entries)[:LEGEND_ENTRIES]
        title = f"first {len(kept)} of {len(entries)}" if len(kept) < len(entries) else None
        for text in axes.legend([entries[name] for name in kept], kept, fontsize="small", title=title).get_texts():
            text.set_parse_math(False)


def _objective_name(settings: Sequence[dict[str, Any]]) -> str:
    risks = {entry.get("risk", "mean") for entry in settings}
    return f"objective ({risks.pop()})" if len(risks) == 1 and risks != {"mean"} else "objective"


def training_curves(axes: Axes, groups: Groups, x: str, gap: bool) -> None:
    """The objective with its penalty on each run's validation paths, or its gap to the reference policy there."""
    entries = {}
    drawn: list[float] = []
    for index, (name, results) in enumerate(groups.items()):
        for result in results:
            sign = -1 if result.problem["maximize"] else 1
            values, reference = result.curve["objective"] + sign * result.curve["penalty"], result.curve_reference
            if gap and not reference:
                continue
            if gap and reference:
                values = 100 * (values - reference) / abs(reference) * sign
            elif reference is not None:
                entries["reference"] = axes.axhline(reference, color="0.3", linestyle=":", linewidth=1)
            marker = "" if result.residuals is None else "o"  # Hybrid-Now has a point for its guide and each pass
            entries[name] = axes.plot(result.curve[x], values, color=f"C{index}", linewidth=1.1, marker=marker)[0]
            drawn.extend(values[np.isfinite(values)])
            if (held := result.curve.get("holdout")) is not None and not gap:
                entries["held-out data"] = axes.plot(result.curve[x], held, "--", color=f"C{index}", linewidth=1.1)[0]
                drawn.extend(held[np.isfinite(held)])
    if gap:
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.autoscale_view()
    elif drawn and 0 < 30 * min(drawn) < max(drawn):
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=x == "iteration"))
    objective = _objective_name([result.settings for results in groups.values() for result in results])
    label_axes(axes, x, GAP if gap else f"validation {objective}", None if gap else entries)


def _over_time(result: Result, key: str, component: int) -> tuple[Any, dict[str, Any]]:
    """Values at every time of the grid, and how to join them: a control holds over its step. NaN after a stop."""
    values, joining = result.samples[key][:, :, component], {}
    if key.endswith("u"):
        values, joining = np.hstack([values, values[:, -1:]]), {"drawstyle": "steps-post"}
    if (stopped := result.samples.get(f"{key[:-1]}stopped")) is not None:
        values = np.where(result.samples["t"] > stopped[:, None], np.nan, values)
    return values, joining


def _percentiles(values: Any, percents: Any) -> Any:
    """At each time, over the paths that are still going."""
    found, some = np.full((*np.shape(percents), values.shape[1]), np.nan), ~np.isnan(values).all(axis=0)
    found[..., some] = np.nanpercentile(values[:, some], percents, axis=0)
    return found


def sample_paths(axes: Axes, result: Result, signal: str, component: int, name: str, paths: int, legend: bool) -> None:
    styles: dict[str, dict[str, Any]] = {signal: {"linewidth": 1.1}}
    entries = {}
    if f"reference_{signal}" in result.samples:
        styles = {f"reference_{signal}": {"linewidth": 3, "alpha": 0.3}, **styles}
        entries = {
            text: Line2D([], [], color="0.2", **styles[key])
            for text, key in zip(("reference", "trained"), styles, strict=True)
        }
    for key, style in styles.items():
        values, joining = _over_time(result, key, component)
        for index, path in enumerate(values[:paths]):
            axes.plot(result.samples["t"], path, color=f"C{index}", **style, **joining)
            if np.isnan(path[-1]) and len(going := np.flatnonzero(~np.isnan(path))):  # mark where it stopped
                axes.plot(
                    result.samples["t"][going[-1]], path[going[-1]], "o", color=f"C{index}", markersize=4, **style
                )
    label_axes(axes, "time", name, entries if legend else None)


def quantile_fan(axes: Axes, result: Result, signal: str, component: int, name: str, legend: bool) -> None:
    t, (values, joining) = result.samples["t"], _over_time(result, signal, component)
    entries: dict[str, Any] = {"median": axes.plot(t, _percentiles(values, 50), color="C0", **joining)[0]}
    for tail, alpha in (25, 0.35), (5, 0.15):
        low, high = _percentiles(values, [tail, 100 - tail])
        band = axes.fill_between(t, low, high, step="post" if joining else None, color="C0", alpha=alpha, linewidth=0)
        entries[f"{tail} to {100 - tail}%"] = band
    if f"reference_{signal}" in result.samples:
        median = _percentiles(_over_time(result, f"reference_{signal}", component)[0], 50)
        entries["reference's median"] = axes.plot(t, median, ":", color="0.2", **joining)[0]
    label_axes(axes, "time", name, entries if legend else None)


def population_fan(axes: Axes, result: Result, signal: str, component: int, name: str, legend: bool) -> None:
    """How one population's members are spread, beside the means of some others."""
    t, (bands, joining) = result.samples["t"], _over_time(result, f"percentiles_{signal}", component)
    means, entries = _over_time(result, f"mean_{signal}", component)[0], dict[str, Any]()
    for index in range(len(PERCENTS) // 2):
        style: dict[str, Any] = {"step": "post" if joining else None, "color": "C0", "alpha": 0.16, "linewidth": 0}
        band = axes.fill_between(t, bands[index], bands[-1 - index], **style)
        entries.setdefault(f"its members, {PERCENTS[0]} to {PERCENTS[-1]}%", band)
    entries = {"a population's mean": axes.plot(t, means[0], color="C0", **joining)[0]} | entries
    for mean in means[1:]:
        entries["others' means"] = axes.plot(t, mean, color="0.25", linewidth=0.6, alpha=0.7, **joining)[0]
    label_axes(axes, "time", name, entries if legend else None)


def distribution(axes: Axes, result: Result) -> None:
    values, entries = result.samples["objective"], {}
    middle, extent = np.median(values), np.ptp(values)
    half = max(1e-6 * abs(middle), 1e-12)  # without noise, all paths agree up to rounding
    axes.hist(values, 50, range=None if extent > half else (middle - half, middle + half), color="C0", alpha=0.6)
    if result.test:
        entries[result.test.risk] = axes.axvline(result.test.mean, color="0.2")
    label_axes(axes, "objective of a path", "paths", entries)


def swept_value(axes: Axes, sweep: Sweep, x: str, measure: str) -> None:
    """One line for each combination of the grid's other values."""
    values, factor = sweep.grid[x], 100 if measure == "gap" else 1
    numeric = all(type(value) in (int, float) and np.isfinite(value) for value in values)
    lines: dict[str, list[tuple[float, float, float]]] = {}
    for row in sweep.rows():
        line = lines.setdefault(label({name: value for name, value in row["values"].items() if name != x}), [])
        place = row["values"][x] if numeric else values.index(row["values"][x])
        known = row[measure] is not None
        line.append(
            (place, factor * row[measure], factor * error_bar(row, measure)) if known else (place, np.nan, np.nan)
        )
    entries = {}
    for name, line in lines.items():
        places, means, errors = np.array(sorted(line)).T
        entries[name] = axes.errorbar(places, means, errors, fmt="o-" if numeric else "o", markersize=4, capsize=3)
    if not numeric:
        axes.set_xticks(range(len(values)), [shown(value) for value in values], parse_math=False)
        axes.set_xlim(-0.5, len(values) - 0.5)
    elif 0 < 30 * min(values) < max(values):
        axes.set_xscale("log")
    objective = _objective_name([point["settings"] for point in sweep.points])
    label_axes(
        axes, x, GAP if measure == "gap" else objective, entries if measure != "gap" and "" not in entries else None
    )


def solution_slices(axes: Axes, solution: Solution, slope: bool) -> None:
    """The network along the first axis, at three times, over the range that the paths cover then."""
    facts, network, lines = solution.problem, solution.networks[0], {}
    for k in sorted({facts["steps"] * share // 10 for share in (3, 6, 9)}):
        share = k / facts["steps"]
        centre = np.add(facts["start"], share * (network.inputs.centre - facts["start"]))
        points = centre + np.outer(
            np.linspace(-2, 2, 101) * share**0.5 / network.inputs.inverse_scale[0], np.eye(len(centre))[0]
        )
        at, _ = solution.network_at(share * facts["horizon"], points)
        values = at.gradient(points)[:, 0] if slope else at.value(points)
        (lines[f"t = {share * facts['horizon']:.3g}"],) = axes.plot(points[:, 0], values)
    label_axes(axes, "x1", "∂u/∂x1" if slope else "value of going on" if facts["obstacle"] else "u", lines)


def sample_values(axes: Axes, result: Result, paths: int) -> None:
    axes.plot(result.samples["t"][:-1], result.samples["value"][:paths].T, linewidth=1.1)
    label_axes(axes, "time", "value still to come")


def residuals(axes: Axes, values: Any, horizon: float) -> None:
    axes.plot(np.arange(len(values)) / len(values) * horizon, values)
    axes.set_ylim(bottom=0)
    label_axes(axes, "time", "root mean square residual")


def _span(values: Any) -> tuple[float, float]:
    return values[0], values[-1]


def control_curves(axes: Axes, responses: Sequence[Response], control: int, names: Sequence[str], legend: bool) -> None:
    """A control against one state: a line for each time, among dots for the sample paths then."""
    entries: dict[str, Any] = {}
    for index, (time, (points,), controls, states, taken) in enumerate(responses):
        inside = (points[0] <= states[:, 0]) & (states[:, 0] <= points[-1])
        alpha = 0.8 if controls is None else 0.3
        drawn: Any = axes.scatter(states[inside, 0], taken[inside, control], 7, f"C{index}", alpha=alpha, linewidths=0)
        if controls is not None:
            (drawn,) = axes.plot(points, controls[:, control], color=f"C{index}", linewidth=1.4)
        entries[f"t = {time:.4g}"] = drawn
    if responses[0].controls is None:
        axes.set_title(ONLY_SAMPLES, fontsize="medium")
    label_axes(axes, names[0], names[1], entries if legend else None)


def control_map(axes: Axes, responses: Sequence[Response], index: int, control: int, names: Sequence[str]) -> None:
    """A control against two states at one of the times, under the sample paths. All times share the colours."""
    every = [(one.sample_controls if one.controls is None else one.controls)[..., control] for one in responses]
    colours = Normalize()
    colours.autoscale_None(np.ma.masked_invalid(np.concatenate([values.ravel() for values in every])))
    time, (across, up), controls, states, taken = responses[index]
    if controls is not None:
        axes.pcolormesh(across, up, controls[..., control].T, norm=colours, rasterized=True)
    dots = axes.scatter(
        states[:, 0], states[:, 1], 9, taken[:, control], norm=colours, edgecolors="white", linewidths=0.3
    )
    axes.set(xlim=_span(across), ylim=_span(up))
    axes.set_title(f"t = {time:.4g}" + f", {ONLY_SAMPLES}" * (controls is None), fontsize="medium")
    label_axes(axes, names[0], names[1])
    axes.grid(False)
    if index == len(responses) - 1:
        axes.figure.colorbar(dots, ax=axes).set_label(names[2], parse_math=False)
