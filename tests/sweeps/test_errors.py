"""How a sweep combines its runs' errors, and shows those that are missing."""

import csv
import dataclasses
import math
from pathlib import Path

import pytest

import sddenet as sd
from sddenet.evaluation.estimates import Comparison
from sddenet.results.sweep import Sweep
from sddenet.support.text import plus_minus

DATA = Path(__file__).parents[1] / "data"


def swept(*points):
    """A sweep with these runs at each point."""
    described = [{"values": {"a": i}, "problem": {}, "settings": {}} for i in range(len(points))]
    runs = {(i, seed): run for i, point in enumerate(points) for seed, run in enumerate(point)}
    return Sweep({"a": list(range(len(points)))}, [0, 1], described, runs)


def solved(error):
    solution = sd.load(DATA / "version-1-solution.h5")
    return dataclasses.replace(solution, error_estimate=error, problem=solution.problem | {"exact": 2.0})


def trained(error):
    result = sd.load(DATA / "version-1-finished.h5")
    reference = Comparison(2.0, error, 0.1, error)
    return dataclasses.replace(result, test=dataclasses.replace(result.test, stderr=error, reference=reference))


@pytest.mark.parametrize(("run", "error", "words"), [(solved, 0.35, "error estimate"), (trained, 0.25, "over paths")])
def test_seeds_shrink_a_standard_error_but_not_a_solves_estimate(run, error, words):
    sweep = swept([run(0.3), run(0.4)])
    assert [sweep.rows()[0][name] for name in ("objective_stderr", "gap_stderr")] == pytest.approx([error, error / 2])
    assert repr(sweep).splitlines()[2].endswith(f"{words}.")
    assert ("0.35" in repr(sweep).split()) == (run is solved)


@pytest.mark.parametrize("run", [solved, trained])
def test_a_missing_error_stays_missing(run, tmp_path):
    swept([run(math.nan)], [run(math.nan), run(0.1)], [run(0.1)]).save(tmp_path / "sweep.h5")
    sweep = sd.load_sweep(tmp_path / "sweep.h5")
    assert [(row["objective_stderr"], row["gap_stderr"]) for row in sweep.rows()] == [(None, None)] * 2 + [(0.1, 0.05)]
    assert "(no error bar)" in repr(sweep).splitlines()[1] and "nan" not in repr(sweep)
    assert ("withheld" in repr(sweep)) == (run is trained)
    assert plus_minus(1.0, sweep.runs[0, 0].measures()["stderr"]) == "1 (no error bar)"  # as progress is shown
    sweep.to_csv(tmp_path / "sweep.csv")
    rows = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    assert [row["stderr"] for row in rows] == ["", "", "0.1", "0.1"]
    line, _, (bars,) = sweep.plot(tmp_path / "sweep.png").axes[0].containers[0]
    assert all(map(math.isfinite, line.get_ydata())) and [len(bar) for bar in bars.get_segments()] == [0, 2, 2]
