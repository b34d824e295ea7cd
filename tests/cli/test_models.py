"""A user's file: edits to it, values set in it, and the files beside it."""

import builtins
import csv
import json
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from processes import QUICK, TESTS, invoke, report, run, strict_json

import sddenet as sd

SHORT = ["--iterations=5", "--test-paths=256", "--device=cpu"]
OWN = ["--problem=m.py:M"]
HEAD = "from dataclasses import dataclass\nimport numpy as np, sddenet as sd\nfrom data.models import Tracking\n"
MODEL = HEAD + "@dataclass\nclass M(Tracking):\n    sigma: float = 0.5\n    target: float = 1.0\n"
DATA = """    def __post_init__(self): self.data = np.load("data.npy")
    def noise(self, rng, paths): return self.data[rng.integers(len(self.data), size=paths)]
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)


def write(source):
    """Returns the class, made without the command line. Every version has the same time, as quick edits do."""
    Path("m.py").write_text(source)
    os.utime("m.py", (1e9, 1e9))
    exec(source, names := {"__name__": __name__})
    return names["M"]


def score(problem, file="m.h5"):
    return sd.evaluate(problem, sd.load(file), paths=256, device="cpu").mean


def evaluate(*more):
    done = invoke("evaluate", "m.h5", *OWN, *more, "--device=cpu", "--json")
    assert done.exit_code == 0, done.stderr
    return strict_json(done.stdout)["objective"], done.stderr


def as_format_1():
    with h5py.File("m.h5", "r+") as file:
        problem = {k: v for k, v in json.loads(file["problem"][()]).items() if k not in ("set", "given")}
        del file["problem"]
        file["problem"] = np.bytes_(json.dumps(problem))


@pytest.mark.parametrize("origin", ["command", "python"])
def test_an_edit_is_scored_and_what_training_was_given_carries_over(origin):
    kind = write(MODEL)
    if origin == "command":
        report("train", *OWN, "--set=target=3", *SHORT)
    else:
        sd.train(kind(target=3.0), iterations=5, out="m.h5", **QUICK)
    objective, said = evaluate()
    assert objective == sd.load("m.h5").test.mean and "not the problem" not in said
    write(MODEL.replace("0.5", "2.0"))
    objective, said = evaluate()
    assert objective == score(kind(sigma=2.0, target=3.0)) and "sigma was 0.5 and is now 2.0" in said


@pytest.mark.parametrize("recorded", [True, False])
def test_new_data_is_scored(recorded):
    kind, rng = write(MODEL + DATA), np.random.default_rng(0)
    np.save("data.npy", rng.normal(size=(50, 8)))
    report("train", *OWN, *SHORT)
    if not recorded:
        as_format_1()
    np.save("data.npy", 4 * rng.normal(size=(50, 8)))
    objective, said = evaluate()
    assert objective == score(kind()) and "data was" in said


def test_an_edited_equation_is_named_beside_a_set_value():
    write(MODEL)
    report("train", *OWN, *SHORT)
    assert "sigma was 0.5 and is now 2.0.\n" in evaluate("--set=sigma=2")[1]
    write(MODEL + "    def terminal(self, x): return x @ x\n")
    assert "is now 2.0; the problem's terminal changed.\n" in evaluate("--set=sigma=2")[1]


def test_a_set_value_whose_parameter_is_gone_is_named():
    write(MODEL + "    gain: float = 1\n    def terminal(self, x): return self.gain * x @ x\n")
    report("train", *OWN, "--set=gain=2", *SHORT)
    kind = write(MODEL)
    objective, said = evaluate()
    assert objective == score(kind()) and "--set gain is not carried over" in said


def test_a_file_that_does_not_say_what_was_set_is_refused_until_the_user_does():
    kind = write(MODEL)
    report("train", *OWN, "--set=sigma=0.3", *SHORT)
    as_format_1()
    done = invoke("evaluate", "m.h5", *OWN)
    assert done.exit_code == 1 and "sigma was 0.3 in training and is 0.5 in the model" in done.stderr
    assert [evaluate(f"--set=sigma={s}")[0] for s in (0.3, 0.5)] == [score(kind(sigma=s)) for s in (0.3, 0.5)]


def test_a_built_in_problem_gets_its_saved_parameters():
    old = TESTS / "data" / "version-1-finished.h5"
    problem = sd.problems.LinearQuadratic(dim=2, steps=4, R=np.diag([1.0, 2.0]))
    problem.control_bounds = -1, 1
    sd.train(problem, iterations=1, out="m.h5", **QUICK)
    for file in old, "m.h5":
        scored = report("evaluate", file, "--device=cpu")
        assert scored["objective"] == pytest.approx(sd.load(file).test.mean, rel=1e-9) and "changes" not in scored


UNUSED = MODEL + "    spare: float = 1.0\n"
STALE = MODEL + "    var: float = sigma**2\n    def terminal(self, x): return self.var * x @ x\n"
ELSEWHERE = MODEL + "    def diffusion(self, t, x, u): return M.sigma\n"
PDE = HEAD + "@dataclass\nclass M(sd.problems.HJB):\n    spare: float = 1.0\n"


@pytest.mark.parametrize(
    ("source", "command"),
    [
        (UNUSED, "train --set=spare=2"), (UNUSED, "sweep --set=spare=2 --grid=sigma=1,2"),
        (UNUSED, "sweep --grid=spare=1,2 --grid=sigma=1,2"), (UNUSED, "sweep --grid=spare=2"),
        (STALE, "train --set=sigma=2"), (STALE, "sweep --grid=sigma=0.5,2"), (ELSEWHERE, "gradcheck --set=sigma=2"),
        (PDE, "solve --set=spare=2 --set=dim=2"), (PDE, "sweep --set=dim=2 --grid=spare=1,2"),
    ],
)  # fmt: skip
def test_a_value_without_effect_is_refused(source, command):
    write(source)
    done = invoke(*command.split(), *OWN)
    assert done.exit_code == 1 and "has no effect" in done.stderr
    assert not list(Path().glob("*.h5"))


def test_a_sweep_from_python_refuses_it_too():
    kind = write(UNUSED)
    for source in kind, kind(), lambda spare: kind():
        with pytest.raises(ValueError, match="spare has no effect"):
            sd.sweep(source, {"spare": [1, 2]})


def derived(statement, head="class M(Tracking):\n"):
    return f"{HEAD}{head}    def __init__(self, k=1.0):\n        {statement}\n"


@pytest.mark.parametrize(
    ("source", "assignments"),
    [
        (UNUSED, "spare=1"), (STALE, "sigma=0.5"), (STALE, "sigma=2 var=4"), (derived("pass"), "k=1"),
        (UNUSED + "    def solution(self, t, x, u): return self.spare\n", "spare=2"),
        (MODEL + "    state_names = 'a',\n", "state_names=b"),
        (derived("self.target = 1e6 + k"), "k=1.001"),
        (derived("self.solution = lambda t, x, u: k"), "k=2"),
        (derived("self.state_names = [str(k)]"), "k=2"),
        (derived("self.noise = lambda rng, n: k * (rng.random((n, 8)) < 1e-12)"), "k=2"),
        (derived("self.exact = k", "class M(sd.PDE):\n    horizon, steps = 1, 2\n    terminal = np.sum\n"), "k=2"),
    ],
)  # fmt: skip
def test_a_value_that_acts_anywhere_or_is_unchanged_is_accepted(source, assignments):
    write(source.replace("terminal = np.sum", "def terminal(self, x): return x @ x"))
    report("problems", *OWN, *(f"--set={assignment}" for assignment in assignments.split()))


def test_a_parameter_may_be_idle_on_part_of_the_grid():
    kind = write(MODEL)
    grid, options = {"rate": [0, 1], "size": [1, 2]}, {"seeds": 1, "jobs": 1, "iterations": 1, **QUICK}
    assert sd.sweep(lambda rate, size: kind(sigma=rate * size), grid, **options).finished


def test_text_in_a_csv_stays_text():
    kind, texts = write(MODEL), ["=1+1", "@SUM(A1)", "-x", " +1", "1/2", "007", "plain", -2]
    options = {"seeds": 1, "jobs": 1, "iterations": 1, **QUICK}
    sweep = sd.sweep(lambda **given: kind(target=texts.index(given["=name"])), {"=name": texts}, **options)
    sweep.runs[0, 0] = "=cause"
    sweep.to_csv("a.csv")
    rows = list(csv.reader(Path("a.csv").read_text().splitlines()))
    assert [row[0] for row in rows] == ["'=name", *(f"'{text}" for text in texts[:6]), "plain", "-2"]
    assert rows[1][-1] == "'=cause"


SIBLINGS = {
    "calendar.py": "import helper\nSIGMA = 0.25",
    "helper.py": "def late():\n    from random import TARGET\n    return TARGET",
    "random.py": "TARGET = 3.0",
    "signal.py": "raise SystemExit('a library imported this')",
    "email/__init__.py": "",
    "email/utils.py": "STEPS = 4",
}
IMPORTING = "import calendar, helper, email.utils\n" + MODEL.replace("0.5", "calendar.SIGMA").replace(
    "1.0", "helper.late()"
)


def write_siblings():
    Path("email").mkdir()
    for name, text in (SIBLINGS | {"m.py": IMPORTING + "    steps: int = email.utils.STEPS\n"}).items():
        Path(name).write_text(text)


def test_siblings_come_before_libraries_for_the_model_alone():
    import calendar

    write_siblings()
    values = report("problems", *OWN)["m.py:M"]["parameters"]
    assert (values["sigma"], values["target"], values["steps"]) == (0.25, 3.0, 4)
    assert __import__("calendar") is calendar and hasattr(calendar, "month")


@pytest.mark.slow
def test_a_sweeps_workers_see_the_same_siblings():
    write_siblings()
    script = "import sys; sys.path.remove(''); from sddenet.cli.main import main; main()"  # as the installed command
    done = run(sys.executable, "-c", script, "sweep", *OWN, "--seeds=2", "--threads=2", *SHORT)
    assert done.returncode == 0, done.stderr
    assert sd.load_sweep("sweep.h5").runs[0, 1].problem["parameters"]["target"] == 3.0
