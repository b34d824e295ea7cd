"""The commands, as people type them."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from data.models import Frozen, Plain, Tracking
from processes import MODELS, QUICK, SDDENET, TRACKING, finish, invoke, report, run, start, strict_json

import sddenet as sd
from sddenet.cli import loading

SHORT = ["--iterations=30", "--test-paths=256", "--device=cpu"]
FROZEN = ["--problem", f"{MODELS}:Frozen"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_prints_a_table_and_never_takes_a_used_name(tmp_path):
    for name in "portfolio.h5", "portfolio-2.h5":
        done = invoke("train", "--problem", "portfolio", "--set", "steps=5", *SHORT)
        assert done.exit_code == 0
        for label in "objective", "reference policy", "paired gap", "constraint violations", "gain over best constant":
            assert label in done.stdout
        assert re.search(f"saved to +{name}", done.stdout)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["portfolio-2.h5", "portfolio.h5"]


def test_json_alone_is_on_standard_output_and_a_pipe_gets_no_bar():
    done = run(*SDDENET, "train", *FROZEN, "--set=sigma=0.5", "--set=loud=true", *SHORT, "--json")
    summary, expected = strict_json(done.stdout), sd.train(Frozen(0.5), iterations=30, **QUICK).test
    assert (summary["objective"], summary["stderr"], summary["gap"]) == (expected.mean, expected.stderr, None)
    assert summary["seconds"] > 0
    assert "running" in done.stderr
    assert "left" not in done.stderr and "\x1b" not in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_with_the_time_left():
    ours, theirs = os.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100"}
    process, seen = start(*SDDENET, "train", *TRACKING, "--iterations=1e6", stderr=theirs, env=environment), b""
    os.close(theirs)
    estimate = rb"objective \d.*/1000000.*\d:\d\d:\d\d.* left"
    with contextlib.suppress(OSError):  # the terminal closed
        while not re.search(estimate, seen):
            seen += os.read(ours, 4096)
    process.terminate()
    finish(process)
    os.close(ours)
    assert re.search(estimate, seen)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("horizon=1e-3", 0.001), ("horizon=29/365", 29 / 365), (" horizon = .5 ", 0.5), ("horizon=+2", 2.0),
        ("target=\N{MINUS SIGN}1/4", -0.25), ("steps=1e2", 100), ("steps=1_000", 1000), ("loud=TRUE", True),
        ("loud=0", False), ("maximize=true", True), ("history-length=2", 2), ("penalty=none", None),
        ("control_bounds=0,inf", (0, float("inf"))), ("control_bounds=[-1, 1]", (-1, 1)),
    ],
)  # fmt: skip
def test_values_as_people_type_them(assignment, expected):
    values = loading.parse_assignments([assignment])
    for source, more in (Frozen, {"sigma": 1}), (Frozen(1.0), {}):
        value = getattr(loading.build_problem(source, values | more), next(iter(values)))
        assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("text", ["2,3.5", "[2, 3.5]", "(2, 7/2)"])
def test_a_list_for_an_array_becomes_an_array(text):
    problem = loading.build_problem(Frozen, loading.parse_assignments(["sigma=1", f"weights={text}"]))
    assert problem.weights.tolist() == [2, 3.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --problem portfolo", "Did you mean 'portfolio'"),
        ("train --problem portfolio --set sigm=0.3", "Did you mean 'sigma'"),
        ("train --problem portfolio --set sigma", "NAME=VALUE"),
        ("train --problem portfolio --set sigma=0,5", "one number, such as 0.25"),
        ("train --problem portfolio --set sigma=high", "one number"),
        ("train --problem portfolio --set sigma=1/0", "one number"),
        ("train --problem portfolio --set sigma=1 --set sigma=2", "set twice"),
        ("train --problem portfolio --set steps=0", "steps must be at least 1"),
        ("train --problem portfolio --set steps=2.5", "whole number"),
        ("train --problem portfolio --set steps=1e9", "at most 100,000"),
        ("train --problem lq --set delay=0.33", "Choose a whole number of steps"),
        ("train --problem lq --batch-size 0", "batch_size must be at least 1"),
        ("train --problem lq --iterations -5", "iterations must be at least 1"),
        ("train --problem lq --iterations many", "not a whole number"),
        ("train --problem lq --hidden 0", "hidden must be at least 1"),
        ("train --problem lq --window 1", "Unknown lstm setting 'window'"),
        ("train --problem lq --policy transformer", "Choose from: lstm"),
        ("train --problem lq --seed -1", "seed must be at least 0"),
        ("train --problem lq --threads 0", "threads must be at least 1"),
        ("train --problem lq --learning-rate nan", "learning_rate must be above 0"),
        ("train --problem lq --dtype half", "Choose from: float32"),
        ("train --problem lq --risk cvar", "cvar:0.95"),
        ("train --problem lq --checkpoint-every -1", "at least 0"),
        ("train --problem lq --out nowhere/run.h5", "Choose a folder that exists"),
        ("train --problem lq --out .", "not a regular file"),
        ("train --problem lq --resume", "--out"),
        ("train --problem lq --resume --out missing.h5", "Cannot read missing.h5"),
        ("train --problem missing.py:Model", "There is no file missing.py"),
        ("train --problem {models}", "Say which problem"),
        ("train --problem {models}:Trackin", "Did you mean 'Tracking'"),
        ("train --problem {models}:Frozen", "Add --set sigma=VALUE"),
        ("train --problem {models}:Frozen --set sigma=0,5", "one number"),
        ("train --problem {models}:Frozen --set sigma=1 --set loud=maybe", "true or false"),
        ("train --problem {models}:Tracking --preset paper", "Leave the preset out"),
        ("evaluate", "--problem"),
        ("evaluate missing.h5", "Cannot read missing.h5"),
        ("evaluate {models}", "not an sddenet results file"),
        ("evaluate --problem {models}:Tracking", "no known solution"),
        ("evaluate --problem lq --paths 0", "paths must be at least 1"),
        ("evaluate --problem lq --set policy.hidden=3", "cannot be changed after training"),
        ("gradcheck --problem lq --paths 0", "paths must be at least 1"),
        ("problems --set dim=3", "--problem"),
    ],
)
def test_bad_input_gets_a_short_message(tmp_path, arguments, message):
    done = invoke(*(word.format(models=MODELS) for word in arguments.split()))
    assert (bool(done.exit_code), done.stdout) == (True, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["import sddenet\nx = (", "import sddenet\nx = 1 / 0"])
def test_a_broken_problem_file_is_blamed_by_line(tmp_path, source):
    (tmp_path / "broken.py").write_text(source)
    done = invoke("problems", "--problem", "broken.py")
    assert done.exit_code == 1
    assert re.search(r"broken\.py.*line 2", done.stderr)


@pytest.mark.parametrize(
    ("problem", "assignments"),
    [
        ("portfolio", "steps=5 sigma=1/3"),
        ("lq", "dim=2 steps=4 sigma=[[1,0],[0.5,1]] R=2"),
        (f"{MODELS}:Tracking", "target=3 control_bounds=-1,inf history_length=0.5"),
        (f"{MODELS}:Frozen", "sigma=0.3 weights=2,3 target=2"),
        (f"{MODELS}:Plain", "variance=0.09 target=-1"),
    ],
)
def test_evaluate_restores_the_saved_values(problem, assignments):
    trained = report("train", "--problem", problem, *(f"--set={a}" for a in assignments.split()), "--seed=4", *SHORT)
    done = invoke("evaluate", trained["file"], *["--problem", problem] * (":" in problem), "--device=cpu", "--json")
    assert "not the problem" not in done.stderr
    again = strict_json(done.stdout)
    assert again == {name: trained[name] for name in again} | {"seconds": again["seconds"]}


def test_evaluate_can_change_a_value_and_derived_ones_follow():
    own = ["--problem", f"{MODELS}:Plain"]
    file = report("train", *own, "--set=variance=0.09", "--set=target=-1", *SHORT)["file"]
    problem = Plain(variance=0.64)
    problem.target = -1.0
    expected = sd.evaluate(problem, sd.load(file), paths=256, device="cpu")
    assert report("evaluate", file, *own, "--set=variance=0.64", "--device=cpu")["objective"] == expected.mean
    assert "your own Plain" in invoke("evaluate", file).stderr
    assert "the problem was Plain and is now Tracking" in invoke("evaluate", file, *TRACKING).stderr
    assert "trained with steps = 8" in invoke("evaluate", file, *own, "--set=steps=16").stderr


def test_evaluate_compares_two_runs_or_scores_the_known_solution():
    worse, better = (sd.train(Tracking(), iterations=count, out=f"{count}.h5", **QUICK).test for count in (1, 100))
    gap = report("evaluate", "1.h5", "--against", "100.h5", *TRACKING)["gap"]
    assert gap == pytest.approx(worse.mean / better.mean - 1) and gap > 0
    problem = sd.problems.Portfolio(steps=5)
    known = report("evaluate", "--problem=portfolio", "--set=steps=5", "--paths=64", "--device=cpu")
    assert known["objective"] == sd.evaluate(problem, problem.solution, paths=64, device="cpu").mean


def test_gradcheck_and_problems():
    assert report("gradcheck", *TRACKING)["error"] < 1e-6
    assert report("problems").keys() == set("lq consumption portfolio systemic-risk hjb allen-cahn merton".split())
    assert report("problems", "--problem=portfolio")["portfolio"]["parameters"]["sigma"] == 0.4
    assert "sigma=0.25" in invoke("problems", "--problem=portfolio", "--set=sigma=1/4").stdout


def test_help_loads_no_numerical_library():
    done = run(sys.executable, "-X", "importtime", *SDDENET[1:], "train", "--help")
    assert "--checkpoint-every" in done.stdout
    assert "numpy" not in done.stderr


def test_the_default_command_imports_no_heavy_library(tmp_path):
    script = (
        "import sys; from sddenet.cli.main import main;"
        "words = 'train --problem portfolio --iterations 2 --test-paths 8 --force --out run.h5'.split();"
        "main(words, standalone_mode=False);"
        "print([name for name in ('scipy', 'numba', 'matplotlib', 'pandas') if name in sys.modules])"
    )
    for _ in range(2):  # the first may compile
        done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
