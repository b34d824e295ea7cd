"""Hybrid-Now and the PDE solvers under the runner: stopped in any way, they resume to the same bits."""

import itertools
import os
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
from data.models import Tracking
from numpy.testing import assert_array_equal
from processes import SDDENET, TRACKING, finish, invoke, report, start, wait_for

import sddenet as sd
from sddenet.engine.cpu import CpuEngine
from sddenet.problems import HJB, Merton

CPU = {"device": "cpu", "threads": 1}
RUNS = {
    "hybrid": (partial(sd.train, Tracking(steps=4)), {"method": "hybrid", "iterations": 6, "test_paths": 64}),
    "deep-bsde": (partial(sd.solve, HJB(2, steps=3)), {"method": "deep-bsde", "iterations": 450}),
    "dbdp2": (partial(sd.solve, HJB(2, steps=3)), {"method": "dbdp2", "iterations": 4}),
    "corrected": (partial(sd.solve, HJB(2, steps=3)), {"iterations": 4}),
    "multistep": (partial(sd.solve, Merton(steps=3)), {"method": "multistep", "iterations": 4}),
}
RUNS["two passes"] = RUNS["hybrid"][0], RUNS["hybrid"][1] | {"guide": "constant"}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("dbdp2", "corrected", "multistep")]
each_method = pytest.mark.parametrize("name", ["hybrid", "deep-bsde", *SLOW])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.h5"


def assert_same(outcome, expected):
    assert outcome.finished
    assert outcome.notes == expected.notes
    assert_array_equal(outcome.residuals, expected.residuals)
    if isinstance(expected, sd.Solution):
        assert (outcome.value, outcome.error_estimate) == (expected.value, expected.error_estimate)
        assert_array_equal(*([n.flat_weights() for n in one.networks] for one in (outcome, expected)))
    else:
        assert (outcome.test, outcome.guide, outcome.iterations) == (expected.test, expected.guide, expected.iterations)
        assert_array_equal(outcome.policy.actor_weights, expected.policy.actor_weights)
        assert_array_equal(outcome.policy.critic_weights, expected.policy.critic_weights)
        assert_array_equal(outcome.curve["objective"], expected.curve["objective"])


@pytest.mark.parametrize("name", ["two passes", "deep-bsde", *SLOW])
def test_stopping_at_every_point_changes_nothing(name, out):
    (run, settings), points = RUNS[name], []
    expected = run(callback=points.append, **settings, **CPU)
    assert len(points) > 2
    assert all(np.isfinite(point.objective) and point.iteration <= point.planned for point in points)
    part = run(callback=lambda point: True, out=out, **settings, **CPU)
    assert not part.finished and "unfinished" in str(sd.load(out))
    for _ in points:
        part = run(callback=lambda point: True, out=out, resume=True, **CPU)
    assert_same(part, expected)


@each_method
@pytest.mark.filterwarnings("ignore:Stopped at")
def test_signals_in_launches_at_random_change_nothing(name, out, monkeypatch):
    (run, settings), launch, count, chosen = RUNS[name], CpuEngine._launch, itertools.count(), None

    def signalling(*arguments):
        if next(count) == chosen:
            signal.raise_signal(signal.SIGINT)
        return launch(*arguments)

    monkeypatch.setattr(CpuEngine, "_launch", signalling)
    expected = run(**settings, **CPU)
    launches, stopped = next(count), 0
    for chosen in random.Random(0).sample(range(launches // 5, launches - 5), 5):  # noqa: B007
        count = itertools.count()
        stopped += not run(out=out, overwrite=True, **settings, **CPU).finished
        assert_same(run(out=out, resume=True, **CPU), expected)
    assert stopped == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["train", *TRACKING, "--method=hybrid", "--iterations=30", "--test-paths=64", "--threads=1"],
        ["solve", "--problem=merton", "--set=steps=6", "--method=multistep", "--iterations=30", "--threads=1"],
    ],
    ids=["hybrid", "solve"],
)
@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(command, out, tmp_path):
    report(*command, "--out", tmp_path / "warm.h5")
    expected = sd.load(report(*command, "--out", tmp_path / "whole.h5")["file"])
    rng, killed = random.Random(0), 0
    while killed < 8:
        before = out.stat().st_mtime_ns if out.exists() else None
        process = start(*SDDENET, *command, "--checkpoint-every=0.01", "--out", out, *["--resume"] * out.exists())
        wait_for(lambda before=before: out.exists() and out.stat().st_mtime_ns != before, process)
        time.sleep(rng.uniform(0, expected.seconds / 3))
        process.kill()
        finish(process)
        if (saved := sd.load(out)).finished:
            assert_same(saved, expected)
            out.unlink()
        killed += not saved.finished
    report(*command, "--out", out, "--resume")
    assert_same(sd.load(out), expected)


@pytest.mark.parametrize("name", ["hybrid", "deep-bsde"])
def test_a_failed_final_save_keeps_the_result(name, out, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    run, settings = RUNS[name]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Cannot write") as caught:
        run(out=out, callback=lambda point: patch.setattr(os, "fsync", full), **settings, **CPU)
    assert_same(caught.value.result, run(**settings, **CPU))


def test_a_given_guide_must_be_given_again(out):
    run, settings = RUNS["hybrid"]
    run(guide=0.5, out=out, callback=lambda point: True, **settings, **CPU)
    for changes, message in (
        ({}, "guide is not given again"),
        ({"guide": 0.7}, "guide has changed"),
        ({"guide": "constant"}, "guide was given and is now constant"),
        ({"method": "global"}, "method was hybrid and is now global"),
    ):
        with pytest.raises(ValueError, match=message):
            run(out=out, resume=True, **changes, **CPU)
    assert_same(run(guide=0.5, out=out, resume=True, **CPU), run(guide=0.5, **settings, **CPU))


def test_an_unfinished_solve_has_no_value_and_refuses_changes(out):
    run, settings = RUNS["deep-bsde"]
    run(out=out, callback=lambda point: True, **settings, **CPU)
    for use in lambda solution: solution.gradient(0, [0, 0]), sd.plot:
        with pytest.raises(ValueError, match="unfinished"):
            use(sd.load(out))
    steeper = type("HJB", (HJB,), {"driver": lambda self, t, x, y, z: -(z @ z)})(2, steps=3)
    with pytest.raises(ValueError, match="the problem's driver changed"):
        sd.solve(steeper, out=out, resume=True, **CPU)
    for changes, message in ({"seed": 1}, "seed was 0"), ({"network": sd.MLP((4,))}, "hidden was"):
        with pytest.raises(ValueError, match=message):
            run(out=out, resume=True, **changes, **CPU)


def test_a_sweep_compares_the_methods(out):
    run, settings = RUNS["hybrid"]
    shared = {"iterations": 6, "test_paths": 64, "jobs": 1, **CPU}
    sd.sweep(Tracking(steps=4), {"train.method": ["global", "hybrid"]}, seeds=1, out=out, **shared)
    saved = sd.load_sweep(out)
    assert saved.runs[0, 0].residuals is None
    assert_same(saved.runs[1, 0], run(**settings, **CPU))


def test_a_sweep_solves_pdes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "sweep --problem hjb --set dim=2 --grid steps=2,3 --method deep-bsde --iterations 450 --threads 1".split()
    rows = report(*command, "--seeds=2", "--csv=a.csv")["rows"]
    run, settings = RUNS["deep-bsde"]
    alone = [run(seed=seed, **settings, **CPU) for seed in (0, 1)]
    assert rows[1]["objective"] == pytest.approx(np.mean([solution.value for solution in alone]), rel=1e-12)
    assert rows[1]["gap"] == pytest.approx(np.mean([solution.error for solution in alone]))
    assert_same(sd.load_sweep("sweep.h5").runs[1, 1], alone[1])
    assert invoke("plot", "sweep.h5").exit_code == 0
    assert "Unknown training setting 'risk'" in invoke(*command, "--risk=cvar:0.9", "--force").stderr
