"""Figures of runs and sweeps, drawn from what their files hold, without pyplot or a display."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from matplotlib.figure import Figure

from sddenet.results.generator import Generator
from sddenet.results.result import Result
from sddenet.results.solution import Solution
from sddenet.results.sweep import MEASURES, Sweep
from sddenet.support import checks
from sddenet.support.files import destination, replacing
from sddenet.support.text import label

from . import panels, responses, series

KINDS = {  # and the options that each takes
    "overview": ("x", "names", "paths"),
    "curves": ("x",),
    "paths": ("names", "paths"),
    "fans": ("names",),
    "population": ("names",),
    "distribution": (),
    "values": ("paths",),
    "policy": ("names", "times", "ranges"),
    "sweep": ("x",),
    "solution": (),
    "generator": ("names",),
}
FORMATS = (".png", ".pdf", ".svg")
COLUMNS = 5  # also how many states, and how many controls, are shown unless some are named
Rows = list[list[Callable[..., None]]]
Ranges = Mapping[str, tuple[float, float]]


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show it, though pyplot does not know of it."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def _figure(rows: Rows) -> Figure:
    columns = max(map(len, rows))
    figure = _Figure((max(5.5, min(4.2 * columns, 6 + 1.7 * columns)), 0.4 + 2.8 * len(rows)), layout="constrained")
    for part, row in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True):
        for axes, draw in zip(part.subplots(1, len(row), squeeze=False)[0], row, strict=True):
            draw(axes)
    return figure


def _groups(source: Any) -> panels.Groups:
    if isinstance(source, Sweep):
        found = {label(point["values"]) or "trained": source.results(i) for i, point in enumerate(source.points)}
        return {name: cast(list[Result], runs) for name, runs in found.items() if runs}
    if isinstance(source, Result):
        source = {source.policy.network.kind if source.residuals is None else "hybrid": source}
    elif isinstance(source, list | tuple):
        source = {f"run {index + 1}": result for index, result in enumerate(source)}
    if isinstance(source, Mapping):
        groups = {str(name): list(runs) if isinstance(runs, list | tuple) else [runs] for name, runs in source.items()}
        if groups and all(runs and all(isinstance(run, Result) for run in runs) for runs in groups.values()):
            return groups
    raise TypeError(f"Give a result, a sweep, or a list or dictionary of results, not {repr(source)[:60]}.")


def _curves(groups: panels.Groups, x: str | None) -> Rows:
    x = checks.choice("x axis", x or "iteration", ("iteration", "seconds"))
    has_gap = any(result.curve_reference for results in groups.values() for result in results)
    return [[partial(panels.training_curves, groups=groups, x=x, gap=gap) for gap in (False, True)[: 1 + has_gap]]]


def _named(result: Result, names: Sequence[str] | str | None) -> tuple[dict[str, list[str]], list[str]]:
    """The names of the states and of the controls, and those that are wanted."""
    known = {"x": result.problem["state_names"], "u": result.problem["control_names"]}
    wanted = [names] if isinstance(names, str) else list(names or ())
    for name in wanted:
        checks.choice("state or control", name, [*known["x"], *known["u"]])
    return known, list(dict.fromkeys(wanted))


def _wrapped(row: list[Callable[..., None]]) -> Rows:
    return [row[start : start + COLUMNS] for start in range(0, len(row), COLUMNS)]


def _signals(result: Result, panel: Callable[..., None], names: Sequence[str] | str | None) -> Rows:
    """A panel for each state and control: in one row if they are few, and otherwise states above controls."""
    known, wanted = _named(result, names)
    rows: Rows = []
    for signal, own in known.items():
        chosen = [i for i, name in enumerate(own) if name in wanted] if wanted else list(range(len(own)))[:COLUMNS]
        row: list[Callable[..., None]] = [
            partial(panel, result=result, signal=signal, component=i, name=own[i], legend=not rows and i == chosen[0])
            for i in chosen
        ]
        rows += _wrapped(row)
    together = [draw for row in rows for draw in row]
    return [together] if len(together) <= 3 else rows


def _values(result: Result, paths: int) -> Rows:
    if result.residuals is None:
        return []
    residuals = partial(panels.residuals, values=result.residuals, horizon=result.policy.horizon)
    return [[partial(panels.sample_values, result=result, paths=paths), residuals]]


def _of_policy(
    result: Result, names: Sequence[str] | str | None, times: Sequence[float] | float | None, ranges: Ranges | None
) -> Rows:
    """With one state, a panel for each control. With two, a row for each control and a panel for each time."""
    known, wanted = _named(result, names)
    states = [name for name in wanted if name in known["x"]] or known["x"][:2]
    controls = [name for name in wanted if name not in states] or known["u"][:COLUMNS]
    if len(states) > 2:
        raise ValueError(f"A control can be drawn against one or two states, and {len(states)} are named.")
    if not isinstance(ranges, Mapping | None):
        raise TypeError(f"ranges must be a dictionary from a state's name to (low, high), not {ranges!r}.")
    ends = {
        known["x"].index(checks.choice("plotted state", name, states)): responses.checked_range(name, given)
        for name, given in (ranges or {}).items()
    }
    source = responses.Responses(result, [known["x"].index(name) for name in states], ends)
    found = [source.at(k) for k in responses.steps_at(result, times)]
    settings: list[dict[str, Any]] = [
        {"responses": found, "control": known["u"].index(name), "names": [*states, name]} for name in controls
    ]
    if len(states) == 1:
        return _wrapped([partial(panels.control_curves, **own, legend=not i) for i, own in enumerate(settings)])
    maps = (_wrapped([partial(panels.control_map, **own, index=i) for i in range(len(found))]) for own in settings)
    return [row for rows in maps for row in rows]


def _of_run(
    result: Result, kind: str, x: str | None, names: Sequence[str] | str | None, paths: int | None,
    times: Sequence[float] | float | None, ranges: Ranges | None,
) -> Rows:  # fmt: skip
    if "x" not in result.samples:
        if kind == "overview":
            return _curves(_groups(result), x)
        raise ValueError(
            "The run is unfinished, so it has no sample paths. Plot its curves, or finish it with --resume."
        )
    if kind == "policy":
        return _of_policy(result, names, times, ranges)
    histogram = partial(panels.distribution, result=result)
    if kind == "distribution":
        return [[histogram]]
    fans = kind == "fans" or (kind == "overview" and paths is None and "reference_x" not in result.samples)
    count = 3 if paths is None else checks.whole("paths", paths, 1, len(result.samples["x"]))
    values = _values(result, count)
    if kind == "values":
        if not values:
            raise ValueError("The global method learns no value function. Train with --method hybrid for one.")
        return values
    panel: Callable[..., None] = panels.quantile_fan if fans else partial(panels.sample_paths, paths=count)
    if "mean_x" in result.samples and (kind == "population" or (kind == "overview" and paths is None)):
        panel = panels.population_fan
    elif kind == "population":
        raise ValueError("This problem has no members that interact. Plot its fans.")
    rows = _signals(result, panel, names)
    return [[*_curves(_groups(result), x)[0], histogram], *rows, *values] if kind == "overview" else rows


def _of_sweep(sweep: Sweep, x: str | None) -> Rows:
    if not sweep.grid:
        raise ValueError("This sweep varies only the seed. Plot its curves.")
    x = checks.choice("x axis", x or max(sweep.grid, key=lambda name: len(sweep.grid[name])), sweep.grid)
    measures = [name for name in MEASURES if any(row[name] is not None for row in sweep.rows())]
    return [[partial(panels.swept_value, sweep=sweep, x=x, measure=name) for name in measures]]


def _of_solution(solution: Solution) -> Rows:
    solution.network_at(0.0, solution.problem["start"])  # refuses one that is unfinished
    slope = partial(panels.solution_slices, solution=solution, slope=True)
    if solution.settings["method"] == "deep-bsde":
        return [[slope]]
    residuals = partial(panels.residuals, values=solution.residuals, horizon=solution.problem["horizon"])
    return [[partial(slope, slope=False), slope, residuals]]


def plot(
    source: Result | Sweep | Solution | Generator | Sequence[Result] | Mapping[str, Result | Sequence[Result]],
    path: str | os.PathLike[str] | None = None, kind: str | None = None, *, x: str | None = None,
    names: Sequence[str] | str | None = None, paths: int | None = None, title: str | None = None,
    times: Sequence[float] | float | None = None, ranges: Ranges | None = None, overwrite: bool = False,
) -> Figure:  # fmt: skip
    """A figure of one run, of several, of a sweep or of a generator, which is also saved if a `path` is given.

    kind   "overview", "curves", "paths", "fans", "population", "distribution", "values", "policy" or "sweep".
           Default: by the source.
    x      For curves, "iteration" or "seconds". For a sweep, one of the grid's names.
    names  The states and controls to show. Default: the first five of each, or a generator's first three.
    paths  How many sample paths to show. Default: 3.
    times  When to show the policy, against the one or two states among `names`. Default: early, halfway and late.
    ranges (low, high) by the name of such a state. Default: where the sample paths are.
    """
    groups = {} if isinstance(source, Solution | Generator) else _groups(source)
    if isinstance(source, Solution):
        possible, owner = ["solution"], "a PDE's solution"
    elif isinstance(source, Generator):
        possible, owner = ["generator"], "a generator"
    elif not groups:
        raise ValueError(
            "The sweep has no finished run to plot. Continue it with --resume, or see why its runs diverged."
        )
    elif isinstance(source, Sweep):
        solutions = any(isinstance(run, Solution) for run in source.runs.values())
        possible, owner = (["sweep"], "a sweep of a PDE") if solutions else (["sweep", "curves"], "a sweep")
    elif isinstance(source, Result):
        possible, owner = [name for name in KINDS if name not in ("sweep", "solution", "generator")], "one run"
    else:
        possible, owner = ["curves"], "several runs"
    default = "curves" if isinstance(source, Sweep) and not source.grid and "curves" in possible else possible[0]
    kind = checks.choice("kind", kind or default, KINDS)
    if kind not in possible:
        raise ValueError(f"There is no {kind} plot of {owner}. Choose from: {', '.join(possible)}.")
    for name, value in {"x": x, "names": names, "paths": paths, "times": times, "ranges": ranges}.items():
        if value is not None and name not in KINDS[kind]:
            raise ValueError(f"A {kind} plot has no use for `{name}`. Leave it out, or choose another kind.")
    if path is not None and Path(path).suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot tell the format of {path}. End its name with one of {', '.join(FORMATS)}.")
    target = None if path is None else destination(path, overwrite)
    if isinstance(source, Solution):
        figure = _figure(_of_solution(source))
    elif isinstance(source, Generator):
        figure = _figure(series.generator_rows(source, names))
    elif kind == "curves":
        figure = _figure(_curves(groups, x))
    elif isinstance(source, Sweep):
        figure = _figure(_of_sweep(source, x))
    else:
        assert isinstance(source, Result)
        figure = _figure(_of_run(source, kind, x, names, paths, times, ranges))
    if title:
        figure.suptitle(title, parse_math=False)
    if path is not None and target is not None:
        with replacing(target, overwrite) as temporary:
            figure.savefig(temporary, format=Path(path).suffix.lower()[1:], dpi=150)
    return figure
