"""A resumed run notices changes that its draws do not show."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from data.models import Tracking
from processes import QUICK
from scipy import stats

import sddenet as sd
from sddenet.model.pde import Equation
from sddenet.model.traced import Model
from sddenet.results.provenance import describe, describe_pde, problem_differences

SOURCE = """
SIZE, SETTINGS, OTHER = -1.0, {"size": -2.0, "seed": 11}, 12
box, law = SimpleNamespace(size=-3.0), stats.norm(-4.0)
def helper(size=-5.0):
    return size
def closure(size):
    return lambda: size
enclosed, bound = closure(-6.0), functools.partial(helper, -7.0)
class Base(Tracking):
    _size = -8.0
    @property
    def size(self):
        return self._size
    def jump(self):
        return -9.0
class Jumps(Base):
    def jump(self):
        return super().jump()
    @sd.thread_safe
    def noise(self, rng, paths):
        size = SIZE + SETTINGS["size"] + box.size + law.mean() + helper() + enclosed() + bound() + self.size
        return rng.normal(size=(paths, 8)) + (size + self.jump() - 10.5) * (rng.random((paths, 8)) < 1e-12)
"""


def described(source):
    names = {"Tracking": Tracking, "SimpleNamespace": SimpleNamespace, "stats": stats, "functools": functools, "sd": sd}
    exec(source, names := names | {"__name__": "model"})
    return describe(Model(names["Jumps"]()))


@pytest.mark.parametrize("number", [*(f"-{n}.0" for n in range(1, 10)), "10.5"])
def test_a_jump_too_rare_to_draw_is_seen_wherever_its_size_is_kept(number):
    changes = problem_differences(described(SOURCE), described(SOURCE.replace(number, "99")))
    assert changes == ["the problem's noise or its data changed"]


def test_what_the_method_does_not_read_may_change():
    edited = "# A comment\n" + SOURCE.replace("11}, 12", "21}, 22").replace("SIZE", "RENAMED")
    assert problem_differences(described(SOURCE), described(edited)) == []


class Resampled(Tracking):
    def __init__(self, rows):
        self._rows = rows

    def history(self, t, rng, paths):
        return self._rows[rng.integers(len(self._rows), size=paths)]


def test_one_row_of_a_large_data_set_stops_a_resume(tmp_path):
    rows = np.random.default_rng(0).normal(size=(1_000_000, 3))
    options = QUICK | {"iterations": 1, "out": tmp_path / "run.h5"}
    sd.train(Resampled(rows), **options)
    assert sd.train(Resampled(rows.copy()), resume=True, **options).finished
    rows[123_456, 1] += 0.01
    with pytest.raises(ValueError, match="history or its data changed"):
        sd.train(Resampled(rows), resume=True, **options)


def test_one_row_of_a_file_that_the_method_opens(tmp_path):
    path, rows, records = tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(500_000, 3)), []

    class Loading(Tracking):
        def history(self, t, rng, paths):
            return np.load(path)[rng.integers(500_000, size=paths)]

    for change in 0, 0, 1:
        rows[7, 0] += change
        np.save(path, rows)
        records.append(describe(Model(Loading())))
    assert [bool(problem_differences(*pair)) for pair in itertools.pairwise(records)] == [False, True]


def test_a_methods_own_state_is_not_a_change():
    log = []

    class Counting(Tracking):
        _calls, _table = 0, None

        def noise(self, rng, paths):
            self._calls += 1
            self._table = np.arange(8) if self._table is None else self._table
            log.append((len(log), "noise"))
            return rng.normal(size=(paths, 8)) * self._table

    problem = Counting()
    assert problem_differences(describe(Model(problem)), describe(Model(problem))) == []


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("driver", lambda self, t, x, y, z: x @ x, lambda self, t, x, y, z: z @ z),
        ("hamiltonian", lambda self, t, x, u, p, h: x @ x, lambda self, t, x, u, p, h: p @ p),
    ],
)
def test_a_pde_that_reads_another_input_has_changed(name, before, after):
    def described(method):
        members = {"horizon": 1.0, "steps": 2, "dim": 2, "terminal": lambda self, x: x[0], name: method}
        return describe_pde(Equation(type("Edited", (sd.PDE,), members)()))

    assert problem_differences(described(before), described(before)) == []
    assert problem_differences(described(before), described(after)) == [f"the problem's {name} changed"]
