import csv
import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import sddenet as sd
from sddenet.cli.main import main
from sddenet.sweeps import running

SHORT = {"iterations": 20, "test_paths": 64, "device": "cpu"}
COMMAND = ["sweep", "--problem", f"{__file__}:Tracking", "--test-paths", "64", "--device", "cpu"]
SDDENET = [sys.executable, "-m", "sddenet.cli.main"]


@dataclass
class Tracking(sd.Problem):
    """The optimal control is `target`. A negative `level` makes every path's cost NaN."""

    horizon: float = 1.0
    steps: int = 4
    target: float = 1.0
    level: float = 1.0

    def drift(self, t, x, u):
        return -x.lag(0.5)

    def diffusion(self, t, x, u):
        return 0.5

    def running(self, t, x, u):
        return np.sum((u - self.target) ** 2 * np.sqrt(self.level + 0 * x) + x**2)

    def solution(self, t, x, u):
        return self.target


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trained(monkeypatch):
    """The target and seed of each run that this process starts."""
    calls = []

    def train(problem, *arguments, **settings):
        calls.append((problem.target, settings["seed"]))
        return sd.train(problem, *arguments, **settings)

    monkeypatch.setattr(running, "train", train)
    return calls


def run(*arguments):
    return CliRunner().invoke(main, [*COMMAND, *arguments])


def objectives(sweep):
    return {key: result.test.mean for key, result in sweep.runs.items()}


def test_each_run_is_what_train_gives_and_the_summary_is_over_seeds():
    grid = {"target": np.array([1.0, 2.0]), "policy.hidden": [2, 3], "train.batch_size": [8]}
    sweep = sd.sweep(Tracking(level=2), grid, seeds=[4, 7], jobs=1, **SHORT)
    alone = [sd.train(Tracking(target=2, level=2), sd.LSTM(2), seed=s, batch_size=8, **SHORT).test for s in (4, 7)]
    row = sweep.rows()[2]
    assert row["values"] == {"target": 2, "policy.hidden": 2, "train.batch_size": 8}
    assert row["objective"] == pytest.approx((alone[0].mean + alone[1].mean) / 2)
    assert row["objective_spread"] == pytest.approx(abs(alone[0].mean - alone[1].mean) / 2**0.5)
    assert row["objective_stderr"] == pytest.approx(np.hypot(alone[0].stderr, alone[1].stderr) / 2)
    assert row["gap"] == pytest.approx((alone[0].gap + alone[1].gap) / 2)


def test_processes_share_the_threads_and_agree_with_one():
    serial = sd.sweep(Tracking, {"target": [1, 2]}, seeds=1, jobs=1, threads=5, **SHORT)
    done = run("--grid", "target=1,2", "--seeds", "1", "--iterations", "20", "--threads", "5")
    assert done.exit_code == 0, done.output
    parallel = sd.load_sweep("sweep.h5")
    assert objectives(parallel) == pytest.approx(objectives(serial), rel=1e-5)
    assert [[r.settings["threads"] for r in s.runs.values()] for s in (serial, parallel)] == [[5, 5], [2, 2]]


def test_a_diverged_run_is_recorded_everywhere_and_the_rest_go_on():
    done = run("--grid", "level=-1,1", "--seeds", "2", "--iterations", "20", "--jobs", "1", "--json", "--csv", "a.csv")
    assert done.exit_code == 0, done.output
    report = json.loads(done.stdout)
    assert [(row["runs"], row["diverged"]) for row in report["rows"]] == [(0, 2), (2, 0)]
    saved = sd.load_sweep("sweep.h5")
    assert saved.finished and "running" in saved.runs[0, 1] and saved.runs[0, 1] in str(saved)
    rows = list(csv.DictReader(Path("a.csv").read_text(encoding="utf-8").splitlines()))
    assert [(row["level"], row["seed"], bool(row["diverged"])) for row in rows] == [
        ("-1", "0", True), ("-1", "1", True), ("1", "0", False), ("1", "1", False),
    ]  # fmt: skip
    assert float(rows[3]["objective"]) == saved.runs[1, 1].test.mean
    with h5py.File("sweep.h5") as file:
        np.testing.assert_equal(file["summary/objective"][()], [np.nan, report["rows"][1]["objective"]])


def test_a_sweep_in_which_every_run_diverges_fails():
    done = run("--set", "level=-1", "--seeds", "1", "--iterations", "20")
    assert done.exit_code == 1 and "Every run diverged" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--grid targt=1,2", "Did you mean 'target'"),
        ("--grid target=1,high", "At target=high"),
        ("--grid target=1,1.0", "twice"),
        ("--grid target=,", "no values"),
        ("--grid target", "NAME=VALUE"),
        ("--grid steps=4,0", "At steps=0"),
        ("--policy mlp --grid policy.window=0.5,0.3", "At policy.window=0.3"),
        ("--grid policy.kind=mlp,lstm --window 0.5", "Unknown lstm setting 'window'"),
        ("--grid train.batch_size=8,0", "At train.batch_size=0"),
        ("--grid train.risk=cvar:0.9,cvar:2", "At train.risk=cvar:2"),
        ("--grid learning_rate=0.1,0.2", "train.learning_rate"),
        ("--grid seed=1,2", "--seeds"),
        ("--grid target=1,2 --set target=3", "both on the grid"),
        ("--grid train.iterations=1,2 --iterations 3", "both on the grid"),
        ("--grid target=1,2 --seeds 9000", "18,000 runs"),
        ("--seeds 0", "number of seeds"),
        ("--jobs 0", "jobs"),
        ("--csv sweep.h5", "a file of its own"),
        ("--csv missing/a.csv", "Cannot write"),
        ("--resume", "Cannot read"),
    ],
)
def test_bad_input_is_refused_before_any_run(arguments, message, trained):
    done = run("--jobs", "1", *arguments.split())
    assert done.exit_code == 1 and message in done.stderr, done.output
    assert not trained and not list(Path().iterdir())


def test_a_network_keeps_its_settings_when_its_kind_is_swept():
    done = run("--grid", "policy.kind=mlp,lstm", "--hidden", "3", "--seeds", "5,", "--iterations", "2", "--jobs", "1")
    assert done.exit_code == 0, done.output
    runs = sd.load_sweep("sweep.h5").runs
    assert [(runs[i, 5].policy.network.kind, runs[i, 5].policy.network.hidden) for i in (0, 1)] == [
        ("mlp", (3,)),
        ("lstm", 3),
    ]


@pytest.mark.parametrize("name", ["sweep.h5", "a.csv"])
def test_files_are_replaced_only_on_request(name):
    Path(name).write_text("mine")
    arguments = "--seeds", "1", "--iterations", "2", "--csv", "a.csv"
    assert "exists" in run(*arguments).stderr and Path(name).read_bytes() == b"mine"
    assert run(*arguments, "--force").exit_code == 0 and Path(name).read_bytes() != b"mine"


def test_resume_trains_only_what_is_missing_and_refuses_changes(trained):
    settings = {"jobs": 1, "out": "s.h5", **SHORT}
    first = sd.sweep(Tracking(), {"target": [2]}, seeds=1, **settings)
    grown = sd.sweep(Tracking(), {"target": [1, 2]}, seeds=2, resume=True, **settings)
    assert trained == [(2, 0), (1, 0), (1, 1), (2, 1)]
    assert grown.finished and grown.runs[1, 0].test == first.runs[0, 0].test
    before = Path("s.h5").read_bytes()
    same = {"problem": Tracking(), "grid": {"target": [1, 2]}, "seeds": 2, "resume": True, **settings}
    for change, message in (
        ({"problem": Tracking(level=3.0)}, "level was 1.0 and is now 3.0"),
        ({"iterations": 21}, "iterations was 20"),
        ({"policy": sd.LSTM(5)}, "hidden was None"),
        ({"seeds": 1}, "target=1, seed=1 is no longer"),
        ({"grid": {"target": [1]}}, "target=2, seed=0 is no longer"),
    ):
        with pytest.raises(ValueError, match=message):
            sd.sweep(**same | change)
    assert Path("s.h5").read_bytes() == before


def test_a_problem_that_cannot_reach_the_workers_is_explained():
    with pytest.raises(TypeError, match="jobs=1"):
        sd.sweep(lambda: Tracking(), {}, seeds=2, threads=2, **SHORT)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("name", "jobs", "code"), [("SIGINT", 1, 130), ("SIGINT", 2, 130), ("SIGTERM", 2, 143), ("SIGKILL", 2, -9)]
)
@pytest.mark.slow
def test_a_stopped_sweep_keeps_its_runs_and_leaves_no_workers(name, jobs, code, trained):
    endless = ["--grid", "train.iterations=20,1e8", "--seeds", "1", "--threads", "2", "--jobs", str(jobs)]
    with subprocess.Popen([*SDDENET, *COMMAND, *endless], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("[1/2]") for line in process.stderr)
            children = psutil.Process(process.pid).children()
            process.send_signal(getattr(signal, name))
            errors = process.communicate(timeout=120)[1]  # the pipe stays open while any worker lives
        finally:
            process.kill()
    assert process.returncode == code and "Traceback" not in errors and bool(children) == (jobs > 1)
    assert name == "SIGKILL" or "--resume" in errors
    kept = sd.load_sweep("sweep.h5")
    assert list(kept.runs) == [(0, 0)] and not kept.finished
    assert run("--grid", "train.iterations=20,30", "--seeds", "1", "--resume").exit_code == 0
    assert len(trained) == 1 and sd.load_sweep("sweep.h5").finished


def test_ranks_share_the_runs_and_only_one_reports():
    pytest.importorskip("mpi4py")
    arguments = ["--grid", "target=1,2,3", "--seeds", "1", "--iterations", "20", "--threads", "1", "--mpi", "--json"]
    mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-n", "2"]
    done = subprocess.run([*mpiexec, *SDDENET, *COMMAND, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["finished"] and done.stderr.count("/3]") == 3
    alone = sd.sweep(Tracking(), {"target": [1, 2, 3]}, seeds=1, threads=1, **SHORT)
    assert objectives(sd.load_sweep("sweep.h5")) == objectives(alone)
