"""Stationary problems: long-run and discounted objectives against closed forms, over any length."""

import numpy as np
import pytest
from helpers import make, random_policy
from numpy.testing import assert_allclose

import sddenet as sd


class Slow(sd.Problem):
    """X' = 0.99 X + noise under no control. It starts far off, and its window is a fifth of its memory."""

    horizon, steps, stationary = 2.0, 20, True

    def history(self, t, rng, paths):
        return 30.0

    def drift(self, t, x, u):
        return -0.1 * x + u

    def diffusion(self, t, x, u):
        return 1.0

    def running(self, t, x, u):
        return x @ x


def variance(pull):
    return 0.1 / (1 - (1 - 0.1 * pull) ** 2)


def test_the_long_run_cost_owes_nothing_to_the_start():
    estimate = sd.evaluate(Slow(), 0.0, paths=2000, reference=lambda t, x, u: -x)
    assert abs(estimate.mean - variance(0.1)) < 4 * estimate.stderr < 0.05 * estimate.mean
    assert abs(estimate.reference.mean - variance(1.1)) < 4 * estimate.reference.stderr


def test_the_discounted_total_owes_nothing_to_the_end():
    estimate = sd.evaluate(make(Slow, discount=0.02), 0.0, paths=2000)
    fade, settled = np.exp(-0.002), variance(0.1)
    exact = 0.1 * (settled / (1 - fade) + (900 - settled) / (1 - fade * 0.99**2))
    assert abs(estimate.mean - exact) < 4 * estimate.stderr < 0.03 * exact


def test_a_cost_that_never_settles_is_reported():
    with pytest.warns(RuntimeWarning, match="has not settled"):
        sd.evaluate(make(stationary=True, drift=lambda t, x, u: 1.0, running=lambda t, x, u: x), 0.0, paths=2)


def test_a_policy_runs_over_a_long_series_as_it_does_over_its_window():
    problem = make(Slow, drift=lambda t, x, u: 0.1 * u.lag(0.2) - x)
    policy, noise = random_policy(problem, sd.LSTM(3)), np.random.default_rng(0).normal(0, 0.3, (1, 3000))
    assert not policy.clock.any()
    run = sd.simulate(problem, policy, noise=noise)
    assert run.u.shape == (1, 3000, 1)
    assert run.t[-1] == pytest.approx(300)
    assert_allclose(run.x[:, :21], sd.simulate(problem, policy, noise=noise[:, :20]).x)
    assert_allclose(run.objective, np.mean(run.x[0, :-1] ** 2))
    longer = make(type(problem), horizon=300.0, steps=3000)
    assert_allclose(sd.simulate(longer, policy, noise=noise).x, run.x)
    assert sd.gradcheck(problem, policy.over(50)).passed


def test_one_long_path_has_an_error_bar():
    noise = np.random.default_rng(0).normal(0, 0.1**0.5, (1, 20_000))
    estimate = sd.evaluate(Slow(), lambda t, x, u: -x, noise=noise)
    assert estimate.paths == 1
    assert abs(estimate.mean - variance(1.1)) < 4 * estimate.stderr < 0.2 * estimate.mean


def test_a_stationary_constraint_is_paid_for_by_the_unit_of_time():
    problem = make(stationary=True, constraint=lambda t, x: x - 2, penalty=3.0)
    assert sd.evaluate(problem, 0.0, paths=2).penalty == pytest.approx(6.0)
    assert_allclose(sd.simulate(problem, paths=2, steps=7).penalty, 6.0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sd.evaluate(Slow(), 0.0, risk="cvar:0.9"), "has no risk"),
        (lambda: sd.simulate(Slow(), lambda t, x, u: t), "depends on t"),
        (lambda: sd.simulate(make(), steps=9), "Only a `stationary`"),
        (lambda: sd.simulate(Slow(), steps=10**9), "steps must be"),
        (lambda: sd.simulate(Slow(), random_policy(make(Slow, stationary=False), sd.GRU(2))), "has a clock"),
        (lambda: sd.simulate(make(Slow, steps=40), random_policy(Slow(), sd.GRU(2))), "horizon / steps = 0.1"),
        (lambda: random_policy(Slow(), sd.GRU(2, inputs="noise")), "open loop"),
    ],
)
def test_what_needs_a_clock_or_an_end_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()
