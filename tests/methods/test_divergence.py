"""Nothing that is not finite reaches the weights or a reported mean unnoticed."""

import numpy as np
import pytest
from data.models import Cliff, Tracking
from numpy.testing import assert_array_equal
from processes import MODELS, QUICK, assert_same_run, invoke

import sddenet as sd
from sddenet.methods.stepper import Stepper
from sddenet.optimisers.adam import Adam


def spoil(monkeypatch, when):
    """Put a NaN into the gradient of each iteration for which `when` holds."""
    step = Stepper.step

    def spoilt(self, iteration, rate):
        sums = self.engine._sums
        if when(iteration):
            self.engine._sums = lambda: sums()._replace(gradient=sums().gradient * np.nan)
        step(self, iteration, rate)
        vars(self.engine).pop("_sums", None)

    monkeypatch.setattr(Stepper, "step", spoilt)


@pytest.mark.parametrize(
    ("bad", "loss_sum", "clip"),
    [(np.nan, 0, True), (np.inf, 0, True), (1.0, np.nan, True), (np.nan, 0, False), (1e30, 0, False)],
)
def test_adam_skips_and_counts_a_bad_step(bad, loss_sum, clip):
    adam = Adam(np, np.zeros(2, np.float32), clip=clip)
    adam.prepare(0.1)
    adam.step(np.ones(2, np.float32), 1.0, 0.0)
    before = adam.weights.copy()
    with np.errstate(all="ignore"):
        assert not adam.step(np.array([1, bad], np.float32), 1.0, loss_sum)
    assert_array_equal(adam.weights, before)
    adam.step(np.ones(2, np.float32), 1.0, 0.0)
    assert (adam.weights < before).all()
    assert adam.skipped == 1


def test_rare_bad_batches_are_counted_even_in_a_short_last_interval(monkeypatch):
    expected = sd.train(Tracking(), iterations=101, **QUICK)
    spoil(monkeypatch, lambda iteration: iteration in (0, 40, 100))
    result = sd.train(Tracking(), iterations=101, **QUICK)
    assert (result.finished, result.skipped) == (True, 3)
    assert "3 were not finite" in str(result)
    assert result.test.mean == pytest.approx(expected.test.mean, rel=0.01)


def test_a_passing_fault_is_retreated_from_and_resumes_exactly(monkeypatch, tmp_path):
    spoil(monkeypatch, lambda iteration: 50 <= iteration < 75)
    expected = sd.train(Tracking(), iterations=200, **QUICK)
    assert (expected.finished, expected.skipped) == (True, 25)
    assert "went back" in expected.notes[0]
    out = tmp_path / "run.h5"
    sd.train(Tracking(), iterations=200, out=out, callback=lambda point: point.iteration > 75, **QUICK)
    assert_same_run(sd.train(Tracking(), out=out, resume=True, device="cpu"), expected)


@pytest.mark.parametrize(("iterations", "first_bad"), [(1, 0), (3, 0), (100, 75), (400, 50)])
def test_a_lasting_fault_stops_with_the_last_good_weights(monkeypatch, tmp_path, iterations, first_bad):
    spoil(monkeypatch, lambda iteration: iteration >= first_bad)
    out, points = tmp_path / "run.h5", []
    with pytest.raises(sd.DivergenceError, match=r"the gradient .* are saved in") as caught:
        sd.train(Tracking(), iterations=iterations, out=out, callback=points.append, **QUICK)
    saved = sd.load(out)
    assert not saved.finished
    assert saved.skipped == saved.iterations - first_bad
    assert np.isfinite(saved.policy.flat_weights()).all()
    for policy in [caught.value.result.policy, *(point.policy for point in points[-1:] if iterations == 100)]:
        assert_array_equal(saved.policy.flat_weights(), policy.flat_weights())
    with pytest.raises(sd.DivergenceError, match=f"by iteration {saved.iterations}:"):
        sd.train(Tracking(), out=out, resume=True, device="cpu")


def test_the_command_names_the_quantity_the_step_and_a_remedy(tmp_path):
    """Learning to reach the target takes x over the edge."""
    out, settings = tmp_path / "run.h5", ["--set=edge=4", "--set=target=20", "--learning-rate=1", "--iterations=25"]
    done = invoke("train", "--problem", f"{MODELS}:Cliff", *settings, "--out", out, "--json")
    assert (done.exit_code, done.stdout) == (1, "")
    for words in "Training diverged", "`running` first became nan at step", "np.maximum", f"saved in {out}":
        assert words in done.stderr
    assert np.isfinite(sd.load(out).policy.flat_weights()).all()


def test_a_rare_bad_path_in_the_test_is_not_dropped(tmp_path):
    problem, out = Cliff(edge=1.6), tmp_path / "run.h5"
    with pytest.raises(sd.DivergenceError, match=r"trained policy, \d\d? of 65,536 paths are not finite") as caught:
        sd.train(problem, iterations=100, out=out, device="cpu")
    saved = sd.load(out)
    assert (saved.finished, saved.test, saved.iterations) == (False, None, 100)
    assert_array_equal(saved.policy.flat_weights(), caught.value.result.policy.flat_weights())
    for dtype in "float32", "float64":
        with pytest.raises(sd.DivergenceError, match="`running` first became nan"):
            sd.evaluate(problem, saved.policy, dtype=dtype, device="cpu")


def test_a_problem_that_no_control_keeps_finite_is_refused():
    with pytest.raises(sd.DivergenceError, match=r"No constant control.*`running` first became nan at step 0"):
        sd.train(Cliff(edge=-5.0), **QUICK)


def test_the_final_estimate_is_in_float64():
    result = sd.train(Tracking(), iterations=50, **QUICK)
    double, single = (sd.evaluate(Tracking(), result, paths=256, dtype=d, device="cpu") for d in ("float64", "float32"))
    assert result.test == double != single
