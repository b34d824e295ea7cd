"""Training on problems that a plain descent gets wrong, from the user's own start, and the verdict on it."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from processes import QUICK, assert_same_run, invoke, report

import sddenet as sd
from bench.accuracy.hard import tuning
from sddenet.methods.constant import best_constant
from sddenet.methods.direct import starts, verdict
from sddenet.methods.direct.method import GlobalMethod
from sddenet.methods.pilot import Pilot
from sddenet.methods.stepper import Stepper
from sddenet.model.traced import Model
from sddenet.support.errors import StoppedWarning
from sddenet.support.interrupts import Stop

SHORT = {"iterations": 500, "device": "cpu", "test_paths": 4096}


@dataclass
class Runaway(tuning.Started):
    """Left alone, it grows by 1 + 0.1 * growth in each step."""

    horizon: float = 6.0
    steps: int = 60
    growth: float = 4.0
    sigma = 0.1

    def drift(self, t, x, u):
        return self.growth * x + u

    def running(self, t, x, u):
        return x @ x + u @ u

    def rough(self, t, x, u):
        return -6 * x

    def best(self):
        """By Riccati's recursion."""
        h, curvature, value = self.horizon / self.steps, 0.0, 0.0
        for _ in range(self.steps):
            value += curvature * self.sigma**2 * h
            curvature = h + (1 + h * self.growth) ** 2 * curvature / (1 + h * curvature)
        return value


class Exploding(Runaway):
    """It overflows under every constant control."""

    def drift(self, t, x, u):
        return 4 * x + 1e-3 * x**3 + u


class Ridge(tuning.Wells):
    horizon, steps = 4.0, 40


@pytest.mark.parametrize("problem", [Runaway(), Exploding()])
def test_an_unstable_problem_reaches_riccatis_value(problem):
    result = sd.train(problem, iterations=1000, device="cpu")
    assert_allclose(result.test.mean, Runaway().best(), rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Wells", "Wall", "Store", "Threshold", "Ticket", "Execution", "Century"])
def test_a_hard_problem_meets_its_target(name):
    problem = getattr(tuning, name)()
    result, sign = sd.train(problem, device="cpu", test_paths=2**19), -1 if problem.maximize else 1
    assert sign * result.test.mean + result.test.penalty <= sign * tuning.TUNING[type(problem)].target


@pytest.mark.parametrize("seed", range(6))
def test_the_best_constant_is_the_best_of_several_valleys(seed):
    rng = np.random.default_rng(seed)
    centres, depths = np.array([-3.0, 0.3, 2.5]) + rng.uniform(-0.3, 0.3, 3), rng.permutation([1.0, 2.0, 3.0])

    class Valleys(tuning.Started):
        horizon, steps, control_bounds = 1.0, 2, (-4.0, 4.0)

        def drift(self, t, x, u):
            return 0.0

        def running(self, t, x, u):
            return -depths @ np.exp(-4 * (u - centres) ** 2)

    assert_allclose(best_constant(Pilot(Model(Valleys()), 0, None))[0], centres[np.argmax(depths)], atol=0.01)


def test_half_the_step_is_refused_if_it_would_shorten_a_delay():
    class Weighted(Runaway):
        def drift(self, t, x, u):
            return u - x.weighted([0, 0, 0, 2.0])

    with pytest.raises(ValueError, match="gets shorter"):
        sd.train(Weighted(), half_step=True, **QUICK)


def test_half_the_step_goes_on_from_a_started_run():
    result = sd.train(Runaway(), start=Runaway().rough, half_step=True, **SHORT | {"test_paths": 2**15})
    assert_allclose(result.half_step.mean, Runaway(steps=120).best(), rtol=0.02)


def test_a_rule_is_learned_and_then_improved():
    problem = Runaway()
    result = sd.train(problem, start=problem.rough, **SHORT)
    rule = sd.evaluate(problem, problem.rough).mean
    assert rule > 1.05 * problem.best()
    assert_allclose(result.curve["objective"][0], rule, rtol=0.1)
    assert_allclose(result.test.mean, problem.best(), rtol=0.02)
    assert result.settings["start"] == "the rule rough"


@pytest.mark.parametrize("network", [sd.LSTM(), sd.MLP(window=0.2)])
def test_a_policy_moves_to_another_grid_and_horizon(network):
    coarse, problem = sd.train(Runaway(), network, **SHORT), Runaway(horizon=9.0, steps=180)
    result = sd.train(problem, start=coarse, iterations=500, device="cpu")
    assert result.curve["objective"][0] < 1e-15 * result.constant.mean
    assert_allclose(result.test.mean, problem.best(), rtol=0.02)


def test_a_constant_start_chooses_the_valley():
    stays, crosses = (sd.train(Ridge(), start=push, **SHORT | {"iterations": 200}) for push in (0.0, 2.0))
    assert np.median(stays.samples["x"][:, -1]) < 0 < np.median(crosses.samples["x"][:, -1])


def test_the_result_is_never_worse_than_the_best_constant():
    result = sd.train(Ridge(), start=4.0, **SHORT | {"iterations": 2})
    assert result.constant.difference == pytest.approx(0, abs=1e-9) and "best constant" in result.notes[0]


def test_a_rule_that_the_network_cannot_match_is_named():
    class Blind(Runaway):
        def observe(self, t, x, u):
            return u.lag(0.1)

    problem = Blind(growth=0.5, horizon=3.0, steps=30)
    result = sd.train(problem, start=lambda t, x, u: -1.5 * x, **SHORT)
    assert result.levelled_off is None and verdict.BELOW_RULE in result.notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 9.0}, "outside the control's bounds"),
        ({"start": [1.0, 2.0]}, "must have"),
        ({"start": sd.LSTM()}, "as the network"),
        ({"start": 1.0, "method": "hybrid"}, "no use for start"),
        ({"start": 1.0, "policy": sd.LSTM(plain=True)}, "cannot go with"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sd.train(Ridge(), **options, **QUICK)


def test_the_command_takes_each_kind_of_start(tmp_path):
    rules = tmp_path / "rules.py"
    rules.write_text("def firm(t, x, u):\n    return -7 * x\n")
    train = ["train", "--problem", f"{__file__}:Runaway", "--iterations=100", "--test-paths=1024", "--device=cpu"]
    starts = {"rough": "the rule rough", f"{rules}:firm": "the rule firm", "-0.5": "the constant -0.5"}
    for index, (start, recorded) in enumerate((starts | {tmp_path / "0.h5": "a policy of 60 steps over 6"}).items()):
        out = tmp_path / f"{index}.h5"
        assert report(*train, "--start", start, "--out", out)["objective"] < 1.2 * Runaway().best()
        assert sd.load(out).settings["start"] == recorded
    assert "no method of Runaway" in invoke(*train, "--start", "ruogh", "--out", tmp_path / "none.h5").stderr


class Capped(Runaway):
    control_bounds = (-1e-3, 1e-3)


class Unreachable(Ridge):
    penalty = 100.0

    def constraint(self, t, x):
        return x - 50


class Plateau(tuning.Started):
    horizon, steps, sigma = 1.0, 5, 0.01

    def drift(self, t, x, u):
        return np.maximum(u - 1e9, 0)

    def terminal(self, x):
        return (x[0] - 1) ** 2


class Exact(tuning.Threshold):
    def terminal(self, x):
        return x[0] ** 2 + (x[0] != 0)


@pytest.mark.parametrize(
    ("problem", "options", "doubt"),
    [
        (Capped(), {}, verdict.EXPLODING),
        (Unreachable(), {}, verdict.PENALISED),
        (Plateau(), {}, verdict.UNMOVED),
        (Exact(), {}, verdict.EQUALITY),
        (Runaway(growth=0.0), {"learning_rate": 1e-9}, verdict.SLOW),
    ],
    ids=["exploding", "penalised", "unmoved", "equality", "slow"],
)
def test_a_doubtful_run_does_not_level_off(problem, options, doubt):
    result = sd.train(problem, **SHORT | options)
    assert result.levelled_off is None and doubt in result.notes
    assert "levelled off" not in str(result) and "more iterations" not in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "options", "stages"),
    [
        (Runaway(), {}, ["growing the horizon"]),
        (Runaway(), {"start": Runaway().rough}, ["learning the rule"]),
        (Ridge(), {}, ["scouting", "racing start 2"]),
        (tuning.Ticket(), {}, ["scouting"]),
        (tuning.Execution(), {}, ["scouting"]),
    ],
)
def test_a_run_that_is_stopped_in_every_stage_resumes_to_the_same_bits(problem, options, stages, tmp_path, monkeypatch):
    monkeypatch.setattr(starts, "holds", lambda *arguments: False)  # so that the network's horizon grows too
    options, out = QUICK | options | {"iterations": 500}, tmp_path / "run.h5"
    expected, advance, step, seen = sd.train(problem, **options), GlobalMethod.advance, Stepper.step, []

    def stopping(*arguments):
        raise Stop

    def advancing(method):
        """Each move is cut short once at its first step, and the descent once after a review."""
        descent = method.descent
        place = repr(descent.search_state) if descent.searching else descent.state.iteration // 230
        monkeypatch.setattr(Stepper, "step", step if place in [key for key, _ in seen] else stopping)
        seen.append((place, method.status()[2]))
        return advance(method)

    monkeypatch.setattr(GlobalMethod, "advance", advancing)
    with pytest.warns(StoppedWarning):
        while not (result := sd.train(problem, out=out, resume=out.exists(), **options)).finished:
            monkeypatch.setattr(Stepper, "step", step)
    assert_same_run(result, expected)
    assert all(any(label.startswith(stage) for _, label in seen) for stage in stages)
