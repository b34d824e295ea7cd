"""Training with choices, stops, found penalties and no end: answers, gradients, checkpoints and commands."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import make, random_policy
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import sddenet as sd
from sddenet.cli.main import main
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.methods.direct.pricing import Pricing
from sddenet.methods.direct.smoothing import Smoother, Softness
from sddenet.methods.direct.stages import Stages
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.model.variants import variant
from sddenet.policies.policy import constant_policy
from sddenet.support.errors import StoppedWarning
from sddenet.support.interrupts import Stop

EXAMPLES = Path(__file__).parents[2] / "examples"
QUIET = {"device": "cpu", "progress": False}


class Floor(sd.Problem):
    """One push, after which nine paths in ten must be above 1."""

    horizon, steps, chance = 1.0, 1, 0.1

    def drift(self, t, x, u):
        return u

    def diffusion(self, t, x, u):
        return 0.5

    def running(self, t, x, u):
        return u @ u

    def constraint(self, t, x):
        return x - 1


class Drifting(sd.Problem):
    """Linear-quadratic, from a start that takes several windows to forget."""

    horizon, steps, stationary = 10.0, 10, True

    def history(self, t, rng, paths):
        return 30.0

    def transition(self, t, x, u, noise):
        return x + u + noise

    def running(self, t, x, u):
        return x @ x + 400 * u @ u


def summed_gradient(model, policy, paths):
    engine = new_engine(model, policy, choose_device("cpu", 1), "float64", paths, training=True)
    return engine.gradient(Sampler(model, 0, "test", "float64"), range(paths)).gradient


def test_ruin_that_both_stops_and_costs_has_the_slope_of_its_probability():
    problem = make(
        horizon=2.0, steps=2, history=lambda *args: 0.7, transition=lambda t, x, u, noise: x + u + noise,
        stop=lambda t, x, u: x[0] <= 0, terminal=lambda x: 1.0 - (2 * x[0] > 0),
    )  # fmt: skip

    def ruin(push):
        first = np.linspace(0, 9, 20_001)
        return 1 - np.trapezoid(norm.pdf(first - 0.7 - push) * norm.cdf(first + push), first)

    model = Model(problem)
    smoother, policy = Smoother(model), constant_policy(model, 0.0)
    ones = np.ones(len(smoother.jumps))
    gradient = summed_gradient(smoother.smoothed(model, Softness(ones, 0.05 * ones, ones)), policy, 400_000)
    assert gradient[-1] / 400_000 == pytest.approx((ruin(1e-4) - ruin(-1e-4)) / 2e-4, rel=0.02)
    assert len(smoother.jumps) == 2  # the shared boundary, and the terminal cost at the horizon


def test_steps_that_are_not_learned_pass_the_adjoint_on_and_give_the_weights_none():
    model, policy = Model(Drifting()), random_policy(Drifting(), sd.GRU(3))
    policy = policy.with_weights(0.1 * policy.flat_weights())
    parts = [summed_gradient(variant(model, learned=steps), policy, 5) for steps in (range(4), range(4, 10))]
    assert all(part.any() for part in parts)
    assert_allclose(sum(parts), summed_gradient(model, policy, 5), rtol=1e-10)


def test_a_chance_is_met_at_the_least_cost():
    result = sd.train(Floor(), iterations=300, **QUIET)
    assert result.test.violations == pytest.approx(0.098, abs=0.006)
    assert result.test.mean == pytest.approx((1 + 0.5 * norm.ppf(0.9)) ** 2, rel=0.03)
    assert result.test.penalty == 0
    assert result.settings["penalty"] == pytest.approx(2 * 1.641 * 0.5 / norm.pdf(norm.ppf(0.9)), rel=0.3)


def test_a_penalty_that_is_left_out_keeps_breaches_rare():
    result = sd.train(make(Floor, chance=None), iterations=300, **QUIET)
    assert 0.0004 < result.test.violations < 0.0015


def test_a_chance_that_cannot_be_met_is_reported():
    result = sd.train(make(Floor, control_bounds=(0, 1)), iterations=100, **QUIET)
    assert result.levelled_off is None
    assert "No penalty made the policy keep to the constraint" in result.notes[-1]


@pytest.mark.parametrize(
    ("problem", "owner", "name", "calls", "settings"),
    [(Floor(), Pricing, "move", 3, {"iterations": 100}), (Drifting(), Stages, "_check_window", 1, {})],
)
@pytest.mark.slow
def test_a_run_stopped_between_descents_resumes_to_the_same_bits(problem, owner, name, calls, settings, tmp_path):
    settings = settings | QUIET | {"test_paths": 64}
    whole, original, count = sd.train(problem, **settings), getattr(owner, name), iter(range(1, 100))

    def interrupted(*args):
        if next(count) == calls:
            raise Stop
        return original(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.warns(StoppedWarning):
        patch.setattr(owner, name, interrupted)
        assert not sd.train(problem, out=tmp_path / "run.h5", **settings).finished
    resumed = sd.train(problem, out=tmp_path / "run.h5", resume=True, **settings)
    assert_array_equal(resumed.policy.flat_weights(), whole.policy.flat_weights())
    assert resumed.notes == whole.notes


@pytest.mark.slow
def test_a_window_that_is_too_short_is_lengthened_and_the_policy_is_the_stationary_one():
    result, best = sd.train(Drifting(), **QUIET), 0.5 + 400.25**0.5  # Riccati's P, times the noise's variance
    assert "longer than its horizon to settle" in result.notes[-1]
    assert result.test.mean == pytest.approx(best, rel=0.01)
    controller = result.policy.controller()
    controller.reset(2.0)
    for _ in range(3 * result.policy.steps):
        control = controller.step(2.0)
    assert control[0] == pytest.approx(-2 * best / (400 + best), rel=0.1)


@pytest.mark.slow
def test_exercise_is_learned_from_the_difference_that_it_makes():
    """Take the first or the second of two standard normal offers. The best rule takes a first that is positive."""
    problem = make(
        horizon=1.0, steps=1, maximize=True, control_set=sd.Choice([0, 1]), terminal=lambda x: x,
        history=lambda t, rng, paths: rng.standard_normal(paths), transition=lambda t, x, u, noise: noise,
        stop=lambda t, x, u: u[0],
    )  # fmt: skip
    assert sd.train(problem, iterations=500, **QUIET).test.mean == pytest.approx(norm.pdf(0), rel=0.03)


@pytest.mark.slow
def test_hybrid_now_takes_a_transition_and_a_discount():
    problem = make(
        horizon=2.0, steps=2, discount=0.7, history=lambda *args: 1.0, running=lambda t, x, u: u @ u,
        transition=lambda t, x, u, noise: x + u + 0.3 * noise, terminal=lambda x: 4 * x @ x,
    )  # fmt: skip
    fade, curvature, offset = np.exp(-0.7), 4.0, 0.0
    for _ in range(2):
        curvature, offset = fade * curvature / (1 + fade * curvature), fade * (offset + 0.09 * curvature)
    result = sd.train(problem, method="hybrid", guide="constant", **QUIET)
    assert [result.test.mean, result.policy.start_value] == pytest.approx([curvature + offset] * 2, rel=0.02)


@pytest.mark.slow
def test_the_heat_exchanger_beats_a_tuned_pi_over_ten_windows(tmp_path):
    example, out = EXAMPLES / "heat_exchanger.py", str(tmp_path / "heat.h5")
    runner, names = CliRunner(), runpy.run_path(str(example))
    arguments = ["train", "--problem", f"{example}:HeatExchanger", "--iterations", "600", "--test-paths", "64"]
    assert runner.invoke(main, [*arguments, "--out", out]).exit_code == 0
    problem = names["HeatExchanger"]()
    policy, pi = sd.load(out, problem).policy, problem.pi(*names["tuned_pi"](problem))
    estimate = sd.evaluate(problem, policy, steps=1500, paths=256, reference=pi)
    assert estimate.gap < -0.05
    assert abs(np.diff(sd.simulate(problem, policy, steps=1500, paths=8).u, axis=1)).max() <= 0.04 + 1e-15
    command = ["evaluate", out, "--problem", f"{example}:HeatExchanger", "--steps", "1500", "--paths", "256", "--json"]
    assert json.loads(runner.invoke(main, command).stdout)["objective"] == pytest.approx(estimate.mean, rel=0.02)
