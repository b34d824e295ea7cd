"""The built-in problems against their known answers."""

import math

import numpy as np
import pytest
from helpers import assert_matches_reference, make
from numpy.testing import assert_allclose

import sddenet as sd
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.problems import BUILT_IN, Consumption, LinearQuadratic, Portfolio


def papers_paths(name):
    """The 100 test paths of Han & Hu, in the order in which their generator drew them."""
    rng, problem = np.random.RandomState(123), BUILT_IN[name]()
    n, h, lags = problem.state_dim, problem.horizon / problem.steps, Model(problem).history_steps
    noise = math.sqrt(h) * rng.standard_normal((100, n, problem.steps)).swapaxes(1, 2)
    if name == "lq":
        slopes = np.arange(1, n + 1)[:, None] / n
        history = math.sqrt(h) * rng.standard_normal((100, n, lags + 1)) - slopes * h * np.arange(lags + 1)
        return {"history": history.swapaxes(1, 2), "noise": noise}
    low, high, drift, volatility = {"consumption": (5, 10, 0.03, 0.5), "portfolio": (1, 5, 0.4, 0.04)}[name]
    points = [rng.uniform(low, high, 100)]
    for shock in rng.standard_normal((lags, 100)):
        points.append(points[-1] * (1 + drift * h + volatility * math.sqrt(h) * shock))
    return {"history": np.transpose(points), "noise": noise}


def histories(problem, paths):
    return Sampler(Model(problem), 0, "test", "float64").draws(0, paths).history


@pytest.mark.parametrize(("name", "value"), [("lq", 2.775912), ("consumption", 10.631655), ("portfolio", 12.804897)])
def test_closed_form_on_the_papers_paths(name, value):
    problem = BUILT_IN[name]()
    run = sd.simulate(problem, problem.closed_form, device="cpu", **papers_paths(name))
    assert run.objective.mean() == pytest.approx(value, abs=5e-7)


@pytest.mark.parametrize("name", BUILT_IN)
def test_kernel_matches_the_reference(name):
    problem = BUILT_IN[name]()
    assert_matches_reference(problem, problem.solution, tolerance=1e-9)


def test_lq_reaches_its_exact_optimum_and_beats_the_closed_form():
    problem = LinearQuadratic()
    assert problem.optimal_cost == pytest.approx(2.660815, abs=5e-7)
    estimate = sd.evaluate(problem, problem.closed_form, paths=16384, device="cpu")
    assert abs(estimate.reference.mean - problem.optimal_cost) < 4 * estimate.reference.stderr
    assert abs(estimate.mean - 2.684) < 4 * math.hypot(estimate.stderr, 0.003)
    assert estimate.gap > 4 * estimate.gap_stderr


@pytest.mark.parametrize(
    ("name", "value", "error"), [("lq", 2.5552, 0.0001), ("consumption", 10.297, 0.007), ("portfolio", 12.401, 0.004)]
)
def test_continuous_time_value(name, value, error):
    problem = BUILT_IN[name]()
    values = problem.value(histories(problem, 16384))
    assert abs(values.mean() - value) < 4 * math.hypot(error, values.std() / 128)


def varying_lq(steps, **changes):
    coefficients = {
        "A1": lambda t: [[math.cos(3 * t), t], [-1.0, 0.5]],
        "B": lambda t: [[1 + t], [0.5]],
        "sigma": lambda t: [[t, 0.0, 0.2], [0.1, 0.3, 0.0]],
        "Q": lambda t: 1 + t,
        "R": lambda t: 2 - t,
    }
    return LinearQuadratic(steps=steps, dim=2, delay=0.5, A3=0.4, G=[[1.0, 0.4], [0.0, 2.0]], **coefficients | changes)


@pytest.mark.parametrize("changes", [{}, {"A2": 0.3}], ids=["equation 9", "own A2"])
def test_lq_optimum_with_coefficients_that_vary(changes):
    problem = varying_lq(8, **changes)
    estimate = sd.evaluate(problem, problem.solution, reference=None, device="cpu")
    assert abs(estimate.mean - problem.optimal_cost) < 4 * estimate.stderr
    for factor in 0.97, 1.03:
        other = sd.evaluate(problem, scaled(problem.solution, factor), device="cpu")
        assert other.gap > 4 * other.gap_stderr


def scaled(rule, factor):
    return lambda t, x, u: factor * rule(t, x, u)


def test_lq_optimum_converges_to_proposition_1():
    errors = []
    for steps in 32, 64, 128:
        problem = varying_lq(steps)
        past = np.linspace(0, 0.5, steps // 2 + 1)
        errors.append(problem.optimal_cost - problem.value(-np.outer(past, [0.5, 1.0])[None])[0])
    assert_allclose(np.divide(errors[:-1], errors[1:]), 2, rtol=0.05)


VARIANTS = {
    "varying": {"mu": lambda t: 0.4 * t, "sigma": lambda t: 0.3 - 0.1 * t},
    "eta": {"eta": 2.0, "sigma": 0.2},
    "undiscounted bequest": {"terminal_beta": 0.0, "beta": 0.5, "sigma": 0.2},
    "no delay": {"delay": 0.0, "sigma": 0.2},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_consumption_variants_earn_their_value_and_are_optimal(name):
    problem = Consumption(**{"horizon": 1.0, "steps": 200, "delay": 0.2} | VARIANTS[name])
    options = {"history": 5.0, "paths": 4096, "antithetic": True, "device": "cpu"}
    value = problem.value(np.full((1, Model(problem).history_steps + 1, 1), 5.0))[0]
    for factor in 0.9, 1.1:
        estimate = sd.evaluate(problem, scaled(problem.solution, factor), **options)
        assert estimate.gap > 4 * estimate.gap_stderr
    bias = value / problem.steps  # Euler's is of order h
    assert abs(estimate.reference.mean - value) < 4 * estimate.reference.stderr + bias


@pytest.mark.parametrize(
    "problem",
    [Consumption(a=-0.1), Portfolio(mu2=-0.01), Portfolio(sigma=0.0), LinearQuadratic(R=0), LinearQuadratic(G=-1)],
)
def test_no_closed_form_where_its_conditions_fail(problem):
    assert problem.solution is None
    with pytest.raises(ValueError, match="Proposition"):
        problem.value(histories(problem, 2))


def test_lq_offers_only_what_holds():
    with pytest.raises(ValueError, match="equation"):
        sd.simulate(problem := LinearQuadratic(A2=0.1), problem.closed_form, device="cpu")
    with pytest.raises(ValueError, match="positive definite"):
        _ = LinearQuadratic(R=-1).optimal_cost


def test_a_changed_parameter_changes_the_closed_form():
    problem = LinearQuadratic(dim=2, steps=8)
    before = problem.optimal_cost
    problem.sigma = 0.1
    assert problem.optimal_cost == LinearQuadratic(dim=2, steps=8, sigma=0.1).optimal_cost != before


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (LinearQuadratic, {"dim": 0}),
        (LinearQuadratic, {"A1": np.eye(3)}),
        (LinearQuadratic, {"G": math.cos}),
        (Consumption, {"gamma": 1.0}),
        (Consumption, {"mu": "high"}),
        (Portfolio, {"lam": 0.0}),
        (Portfolio, {"mu2": -1.0}),
    ],
)
def test_a_bad_parameter_is_named(kind, changes):
    with pytest.raises((TypeError, ValueError), match=next(iter(changes))):
        kind(**changes)


def final_states(steps, sigma, noise):
    """Of dX = X(t - 1/2) dt + sigma X dW, with X = 1 up to time 0."""
    problem = make(steps=steps, drift=lambda t, x, u: x.lag(0.5), diffusion=lambda t, x, u: sigma * x)
    coarse = noise.reshape(len(noise), steps, -1).sum(axis=2)
    return sd.simulate(problem, history=1.0, noise=coarse, device="cpu").x[:, -1, 0]


def order(steps, errors):
    return -np.polyfit(np.log(steps), np.log(errors), 1)[0]


def test_euler_has_weak_order_one():
    """The mean solves the equation without noise, which the method of steps takes to 17/8."""
    steps = [8, 16, 32, 64]
    errors = [abs(final_states(count, 0.0, np.zeros((1, 64)))[0] - 17 / 8) for count in steps]
    assert order(steps, errors) == pytest.approx(1, abs=1e-6)


def test_euler_has_strong_order_one_half():
    noise, steps = np.random.default_rng(0).standard_normal((2000, 2048)) / 2048**0.5, [16, 32, 64, 128]
    fine = final_states(2048, 0.8, noise)
    errors = [np.abs(final_states(count, 0.8, noise) - fine).mean() for count in steps]
    assert order(steps, errors) == pytest.approx(0.5, abs=0.06)
