"""What a sweep leaves behind: its runs, their summary, and both as files."""

from __future__ import annotations

import csv
import math
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from sddenet.evaluation.estimates import WITHHELD
from sddenet.support import hdf5
from sddenet.support.files import destination, replacing
from sddenet.support.text import label, plus_minus, shown

from .result import Result
from .solution import Solution
from .storage import READERS, WRITERS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Run = Result | Solution | str  # text says why it diverged
MEASURES = ("objective", "gap")
STATISTICS = (*(f"{name}{part}" for name in MEASURES for part in ("", "_spread", "_stderr")), "violations", "seconds")
_CSV = ("objective", "stderr", "reference", "gap", "gap_stderr", "penalty", "violations", "iterations", "seconds")
_DOCUMENTS = ("grid", "seeds", "points")
_NOT_TEXT = re.compile(r"\s*[-+=@]|[\t\r]|[-\d\s.,:/%]*\d[-+\d\s.,:/%eE]*$")  # to a spreadsheet: formula, number, date


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run or convert gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.match(value) else shown(value)


def error_bar(row: dict[str, Any], name: str) -> float:
    """The spread over seeds, or with one seed, that run's own error. NaN if it has none."""
    error = row[f"{name}_spread" if row["runs"] > 1 else f"{name}_stderr"]
    return math.nan if error is None else float(error)


def _error_of_mean(errors: list[Any], kind: str) -> float | None:
    """Test paths are independent between seeds. A solve's estimate includes its bias, which seeds do not shrink."""
    if None in errors:
        return None
    return float(np.mean(errors) if kind == Solution.kind else np.linalg.norm(errors) / len(errors))


def _statistics(results: list[Result | Solution]) -> dict[str, Any]:
    runs, row = [result.measures() for result in results], dict.fromkeys(STATISTICS)
    for name, stderr in ("objective", "stderr"), ("gap", "gap_stderr"), ("violations", None), ("seconds", None):
        values: list[Any] = [run.get(name) for run in runs]
        if values and None not in values:
            row[name] = float(np.mean(values))
            if stderr:
                row[f"{name}_spread"] = float(np.std(values, ddof=1)) if len(runs) > 1 else None
                row[f"{name}_stderr"] = _error_of_mean([run[stderr] for run in runs], results[0].kind)
    return row


@dataclass(eq=False)
class Sweep:
    grid: dict[str, list[Any]]
    seeds: list[int]
    points: list[dict[str, Any]]  # each with its grid "values", its "problem" and its "settings"
    runs: dict[tuple[int, int], Run] = field(default_factory=dict)  # by point and seed

    @property
    def finished(self) -> bool:
        return len(self.runs) == len(self.points) * len(self.seeds)

    def _outcomes(self, point: int) -> list[Run]:
        return [self.runs[point, seed] for seed in self.seeds if (point, seed) in self.runs]

    def results(self, point: int) -> list[Result | Solution]:
        """The runs at one point of the grid, apart from any that diverged."""
        return [run for run in self._outcomes(point) if not isinstance(run, str)]

    def rows(self) -> list[dict[str, Any]]:
        """For each point, means over seeds, with the standard deviation (`_spread`) and the mean's error."""
        rows = []
        for index, point in enumerate(self.points):
            results = self.results(index)
            counts = {"runs": len(results), "diverged": len(self._outcomes(index)) - len(results)}
            rows.append({"values": point["values"], **counts, **_statistics(results)})
        return rows

    def notes(self) -> list[dict[str, Any]]:
        """Why runs diverged, and what the others have to report."""
        return [
            {"values": self.points[point]["values"], "seed": seed, "note": note}
            for (point, seed), run in sorted(self.runs.items())
            for note in ([run] if isinstance(run, str) else run.notes)
        ]

    def summary(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        return {
            "grid": self.grid,
            "seeds": self.seeds,
            "finished": self.finished,
            "rows": self.rows(),
            "notes": self.notes(),
        }

    def __repr__(self) -> str:
        def estimate(row: dict[str, Any], name: str, factor: int) -> str:
            return "" if row[name] is None else plus_minus(factor * row[name], factor * error_bar(row, name))

        rows, solved = self.rows(), any(isinstance(run, Solution) for run in self.runs.values())
        columns = [[name, *(shown(row["values"][name]) for row in rows)] for name in self.grid]
        columns.append(["runs", *(str(row["runs"]) for row in rows)])
        optional = {
            "objective": [estimate(row, "objective", 1) for row in rows],
            "error estimate": [
                f"{row['objective_stderr']:.2g}" if solved and row["objective_stderr"] is not None else ""
                for row in rows
            ],
            "gap (%)": [estimate(row, "gap", 100) for row in rows],
            "violations (%)": [f"{100 * row['violations']:.3g}" if row["violations"] else "" for row in rows],
            "diverged": [str(row["diverged"] or "") for row in rows],
        }
        columns += [[name, *cells] for name, cells in optional.items() if any(cells)]
        widths = [max(map(len, column)) for column in columns]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in zip(*columns, strict=True)]
        own = "the error estimate" if solved else "the standard error over paths"
        lines.append(f"± is the standard deviation over seeds, or for a single run, {own}.")
        if not solved and any(row["runs"] and row["objective_stderr"] is None for row in rows):
            lines.append(f"A standard error is {WITHHELD}")
        lines += [f"{label(note['values'] | {'seed': note['seed']})}: {note['note']}" for note in self.notes()]
        return "\n".join(lines)

    def to_csv(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """One row for each run that has ended."""
        taken = {"seed", *_CSV, "diverged"}
        names = [f"problem.{name}" if name in taken else name for name in self.grid]
        target = destination(path, overwrite)
        with replacing(target, overwrite) as temporary, temporary.open("w", newline="", encoding="utf-8") as stream:
            writer = csv.writer(stream)
            writer.writerow([*map(_cell, names), "seed", *_CSV, "diverged"])
            for (point, seed), run in sorted(self.runs.items()):
                numbers, failure = ({}, run) if isinstance(run, str) else (run.measures(), "")
                values = map(_cell, self.points[point]["values"].values())
                writer.writerow([*values, seed, *map(numbers.get, _CSV), _cell(failure)])

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one HDF5 file, atomically, as docs/sweeps-and-plots.md lays it out."""
        with hdf5.writing(destination(path, overwrite), "sweep", overwrite) as file:
            for name in _DOCUMENTS:
                hdf5.put_json(file, name, getattr(self, name))
            rows, runs = self.rows(), file.create_group("runs")
            for name in "runs", "diverged", *STATISTICS:
                hdf5.put_array(file, f"summary/{name}", [np.nan if r[name] is None else r[name] for r in rows], "point")
            for (point, seed), run in sorted(self.runs.items()):
                group = runs.create_group(f"{point}/{seed}")
                if isinstance(run, str):
                    hdf5.put_attributes(group, {"diverged": run})
                else:
                    WRITERS[run.kind](group, run)

    def plot(self, path: str | os.PathLike[str] | None = None, kind: str | None = None, **options: Any) -> Figure:
        """The objective against a swept value, or the training curves. See `sddenet.plot`."""
        from sddenet.plotting.figures import plot

        return plot(self, path, kind, **options)


def read_sweep(file: h5py.Group) -> Sweep:
    sweep = Sweep(*(hdf5.get_json(file, name) for name in _DOCUMENTS))
    for point, seeds in file["runs"].items():
        for seed, group in seeds.items():
            if not (0 <= int(point) < len(sweep.points) and int(seed) in sweep.seeds):
                raise ValueError(f"the run {point}/{seed} is not on the grid")
            read = READERS["solution" if "network" in group else "run"]
            sweep.runs[int(point), int(seed)] = hdf5.get_attributes(group).get("diverged") or read(group)
    return sweep


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """A saved sweep, finished or not. Nothing that the file names is imported or run."""
    with hdf5.reading(path, "sweep") as file:
        return read_sweep(file)
