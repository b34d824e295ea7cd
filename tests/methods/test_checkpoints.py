"""However a run is stopped, it resumes to the bits of an unbroken one."""

import itertools
import random
import signal
import time

import numpy as np
import pytest
from data.models import Plain, Tracking
from numpy.testing import assert_allclose, assert_array_equal
from processes import QUICK, SDDENET, TRACKING, assert_same_run, finish, invoke, start, wait_for

import sddenet as sd
from sddenet.engine import cache
from sddenet.engine.cpu import CpuEngine
from sddenet.methods.direct.halving import with_half_step
from sddenet.methods.stepper import Stepper
from sddenet.model.traced import Model
from sddenet.support import interrupts

TWO_ROUNDS = QUICK | {"iterations": 500, "batch_size": 16}  # the first ends at 125


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.h5"


def signal_at(monkeypatch, owner, name, when, number=signal.SIGINT):
    """Send this process a signal during each call of the method for which `when` holds."""
    method = getattr(owner, name)

    def signalling(*arguments, **keywords):
        if when(*arguments):
            signal.raise_signal(number)
        return method(*arguments, **keywords)

    monkeypatch.setattr(owner, name, signalling)


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(out):
    expected = sd.train(Tracking(), iterations=8000, **QUICK)
    command = [*SDDENET, "train", *TRACKING, "--iterations=8000", "--test-paths=256", "--checkpoint-every=0.001"]
    rng, reached = random.Random(0), []
    while len(reached) < 20:
        before = out.stat().st_mtime_ns if out.exists() else None
        process = start(*command, "--out", out, *["--resume"] * out.exists())
        wait_for(lambda before=before: out.exists() and out.stat().st_mtime_ns != before, process)
        time.sleep(rng.uniform(0, expected.seconds / 2))
        process.kill()
        finish(process)
        saved = sd.load(out)
        assert len(list(out.parent.iterdir())) <= 3  # the file, one lock and one half-written file
        if saved.finished:
            assert_same_run(saved, expected)
            out.unlink()
        else:
            reached.append(saved.iterations)
    assert len(set(reached)) > 10
    assert_same_run(sd.train(Tracking(), out=out, resume=True, device="cpu"), expected)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_says_how_to_resume(out, number, code):
    process = start(*SDDENET, "train", *TRACKING, "--iterations=1e9", "--out", out, "--json")
    wait_for(out.exists, process)
    time.sleep(0.2)
    for _ in range(2):  # as when a launcher passes it on
        process.send_signal(number)
    done, saved = finish(process), sd.load(out)
    assert (done.returncode, done.stdout) == (code, "")
    assert f"Stopped at iteration {saved.iterations:,}" in done.stderr
    assert f"--out {out} --resume" in done.stderr
    assert not saved.finished
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.filterwarnings("ignore:Stopped at")
@pytest.mark.parametrize("risk", [None, "cvar:0.8"])
@pytest.mark.slow
def test_a_signal_in_any_launch_outside_training_resumes_exactly(out, monkeypatch, risk):
    """Those are the validations, the judging of a round, the pilots between rounds and the test."""
    settings, launches = TWO_ROUNDS | {"risk": risk}, []
    with monkeypatch.context() as patch:
        signal_at(patch, CpuEngine, "_launch", lambda _, job, *rest: launches.append(job.backward))
        expected = sd.train(Tracking(), **settings)
    later = len(launches) - launches[::-1].index(True)
    others = [i for i in range(max(later - 540, 0), len(launches) - 2) if not launches[i]]  # not the sample paths
    stopped = set()
    for chosen in others:
        with monkeypatch.context() as patch:
            count = itertools.count()
            signal_at(patch, CpuEngine, "_launch", lambda *_, count=count, chosen=chosen: next(count) == chosen)
            try:
                part = sd.train(Tracking(), out=out, overwrite=True, **settings)
            except KeyboardInterrupt:  # in the first pilots
                continue
        assert not part.finished
        assert next(count) <= chosen + 2
        stopped.add(part.iterations)
        assert_same_run(sd.train(Tracking(), out=out, resume=True, device="cpu"), expected)
    assert {25, 125, 500} <= stopped


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_in_the_pilots_leaves_nothing(out, monkeypatch, number, raised):
    signal_at(monkeypatch, CpuEngine, "_launch", lambda *_: True, number)
    with pytest.raises(raised):
        sd.train(Tracking(), out=out, **TWO_ROUNDS)
    assert not list(out.parent.iterdir())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_does_not_wait_for_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("SDDENET_CACHE", str(tmp_path))

    def build(namespace):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("compiling went on")

    with pytest.raises(KeyboardInterrupt), interrupts.Interrupts():
        cache.fetch("entry", "", build)


def test_an_interrupt_without_a_file_keeps_what_was_learned(out, monkeypatch):
    expected = sd.train(Tracking(), **TWO_ROUNDS)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="holds the policy so far"):
        signal_at(patch, Stepper, "step", lambda _, iteration, rate: iteration == 300)
        part = sd.train(Tracking(), **TWO_ROUNDS)
    assert (part.iterations, part.finished) == (300, False)
    assert sd.evaluate(Tracking(), part.policy, paths=256).mean == pytest.approx(expected.test.mean, rel=0.01)
    part.save(out)
    assert_same_run(sd.train(Tracking(), out=out, resume=True, device="cpu"), expected)


def test_an_interrupt_in_mid_update_is_not_saved(out, monkeypatch):
    def torn(self, iteration, rate):
        self.optimiser.state()["mean"][...] += 1
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="Stopped"):
        patch.setattr(Stepper, "step", torn)
        sd.train(Tracking(), out=out, **TWO_ROUNDS)
    assert_same_run(sd.train(Tracking(), out=out, resume=True, device="cpu"), sd.train(Tracking(), **TWO_ROUNDS))


@pytest.mark.parametrize(
    ("problem", "policy", "settings"),
    [
        (Tracking(), None, {"batch_size": 16}),
        (Tracking(), sd.MLP(), {"iterations": 130, "risk": "entropic:0.5"}),
        (sd.problems.Consumption(steps=10), None, {"iterations": 320, "preset": "paper"}),
    ],
)
def test_stopping_at_every_point_of_the_curve_changes_nothing(out, problem, policy, settings):
    points = []
    expected = sd.train(problem, policy, callback=points.append, **QUICK, **settings)
    assert [point.objective for point in points] == expected.curve["objective"][1:].tolist()
    part = sd.train(problem, policy, callback=lambda point: True, out=out, **QUICK, **settings)
    assert (part.finished, part.iterations) == (False, points[0].iteration)
    assert part.test.paths == 256
    assert "unfinished" in str(part)
    assert_array_equal(part.policy.flat_weights(), points[0].policy.flat_weights())
    for _ in points[1:]:
        part = sd.train(problem, callback=lambda point: True, out=out, resume=True, device="cpu")
    if expected.iterations == 400:  # the search comes after that point, and may end the run
        part = sd.train(problem, out=out, resume=True, device="cpu")
    assert_same_run(part, expected)


def test_the_first_checkpoint_is_a_whole_results_file(out):
    seen = []
    sd.train(Tracking(), out=out, callback=lambda point: seen.append(sd.load(out)), **TWO_ROUNDS)
    first = seen[0]
    assert (first.finished, first.iterations, first.test) == (False, 0, None)
    assert first.curve["iteration"].tolist() == [0]
    assert sd.evaluate(Tracking(), first.policy, paths=64).mean > 0
    assert sd.load(out).finished


def test_an_error_in_the_callback_keeps_the_run(out):
    with pytest.raises(ZeroDivisionError):
        sd.train(Tracking(), out=out, callback=lambda point: 1 / (point.iteration - 25), **TWO_ROUNDS)
    assert sd.load(out).iterations == 25


class Changed(Tracking):
    def terminal(self, x):
        return np.sum(x)


Changed.__name__ = "Tracking"


@pytest.mark.parametrize(
    ("problem", "changes", "message"),
    [
        (Tracking(sigma=0.3), {}, "sigma was 0.5 and is now 0.3"),
        (Changed(), {}, "the problem's terminal changed"),
        (Plain(), {}, "the problem was Tracking and is now Plain"),
        (Tracking(), {"seed": 1}, "seed was 0 and is now 1"),
        (Tracking(), {"iterations": 600}, "iterations was 500 and is now 600"),
        (Tracking(), {"learning_rate": 0.1}, r"learning_rate was None and is now 0.1\. "),
        (Tracking(), {"risk": "cvar:0.9"}, "risk was mean"),
        (Tracking(), {"policy": "gru"}, "kind was lstm and is now gru"),
    ],
)
def test_resuming_names_what_changed(out, problem, changes, message):
    sd.train(Tracking(), out=out, callback=lambda point: True, **TWO_ROUNDS)
    before = out.read_bytes()
    with pytest.raises(ValueError, match=message):
        sd.train(problem, out=out, resume=True, **changes)
    assert out.read_bytes() == before


def test_resuming_a_finished_run_only_reports_it(out):
    expected, before = sd.train(Tracking(), out=out, **TWO_ROUNDS), out.read_bytes()
    done = invoke("train", *TRACKING, "--out", out, "--resume")
    assert "already finished" in done.stderr
    assert str(expected).splitlines()[0] in done.stdout
    assert out.read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_half_step_is_not_lost_to_a_signal(out, monkeypatch, number):
    expected = sd.train(Tracking(), half_step=True, **TWO_ROUNDS)
    assert expected.half_step.mean == pytest.approx(sd.train(Tracking(steps=16), **TWO_ROUNDS).test.mean, rel=1e-12)
    assert "at half the step" in str(expected)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="--resume"):
        signal_at(patch, Stepper, "step", lambda stepper, *_: stepper.engine.plan.model.steps == 16, number)
        try:
            sd.train(Tracking(), half_step=True, out=out, **TWO_ROUNDS)
        except SystemExit as stop:
            assert stop.code == 128 + number
        else:
            assert number == signal.SIGINT
    assert not sd.load(out).finished
    sd.train(Tracking(), out=out, resume=True, device="cpu")
    assert_same_run(sd.load(out), expected)


def test_half_the_step_keeps_all_else_and_derives_anew():
    class Derived(sd.Problem):
        horizon = 1.0

        def drift(self, t, x, u):
            return u

        def diffusion(self, t, x, u):
            return 1.0

        def __init__(self, steps):
            self.steps, self.h = steps, 1 / steps

    problem = Derived(4)
    problem.penalty = 3.0
    assert vars(with_half_step(Model(problem))) == {"steps": 8, "h": 1 / 8, "penalty": 3.0}


def test_checkpoints_progress_and_threads_do_not_change_the_paths(out):
    settings = QUICK | {"iterations": 40, "dtype": "float64"}
    expected = sd.train(Tracking(), threads=1, **settings)
    assert_same_run(sd.train(Tracking(), threads=1, out=out, checkpoint_every=0, progress=True, **settings), expected)
    threaded = sd.train(Tracking(), threads=3, **settings)
    assert_allclose(threaded.policy.flat_weights(), expected.policy.flat_weights(), rtol=0, atol=1e-9)
    assert sd.train(Tracking(), threads=1, seed=1, **settings).test != expected.test


def assert_covers(estimates, truths):
    """With 200 seeds, the share covered has a standard deviation of 1.5%, and the errors' spread one of 5%."""
    errors = np.array([(e.mean - truth) / e.stderr for e, truth in zip(estimates, truths, strict=True)])
    assert 0.905 <= np.mean(abs(errors) < 1.96) <= 0.995
    assert 0.85 < errors.std() < 1.15


@pytest.mark.parametrize("antithetic", [False, True])
def test_intervals_cover_a_known_value(antithetic):
    """Without a delay or a control, the Euler scheme's mean and variance follow a recursion."""
    h, mean, variance, truth = 1 / 8, 0.0, 0.04, 0.0
    for _ in range(8):
        truth += h * ((mean - 1) ** 2 + variance)
        mean, variance = (1 - h) * mean, (1 - h) ** 2 * variance + 0.25 * h
    options = {"paths": 1024, "antithetic": antithetic, "device": "cpu"}
    assert_covers([sd.evaluate(Tracking(delay=0), 0.0, seed=seed, **options) for seed in range(200)], [truth] * 200)


@pytest.mark.slow
def test_intervals_cover_after_choosing_the_best_round():
    """The truth is each policy's own value, on 64 times as many other paths."""
    results = [sd.train(Tracking(), seed=seed, threads=1, **TWO_ROUNDS) for seed in range(200)]
    truths = [sd.evaluate(Tracking(), r, paths=16384, seed=999, antithetic=True, device="cpu").mean for r in results]
    assert_covers([result.test for result in results], truths)
