"""Populations, against plain loops over members, finite differences and closed forms."""

from dataclasses import dataclass

import numpy as np
import pytest
from composed_cases import Crowd, Woven, random_policy
from hypothesis import given, settings
from hypothesis import strategies as st

import sddenet as sd
from sddenet.engine import cpu, new_engine
from sddenet.engine.device import Device
from sddenet.evaluation.gradients import check_gradient
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model

SIGMA = np.array([[0.5, 0.1, 0.3], [0.0, 0.4, -0.2]])


def by_hand(problem, control, history, noise):
    """One population of `Crowd`: its states from time 0, and its members' costs."""
    h, states, cost = 0.1, list(history.swapaxes(0, 1)), 0.0
    for k in range(problem.steps):
        x, u = states[-1], control(states[-1])
        cost = cost + h * (u[:, 0] ** 2 + x @ np.mean(x * u, axis=0))
        past = np.tanh(states[-3].var(axis=0)) + states[-2].mean(axis=0)
        states.append(x + h * (0.7 * (x.mean(axis=0) - x) + u + u.mean() * x + past) + noise[:, k] @ SIGMA.T)
    x = states[-1]
    return np.stack(states[2:], axis=1), cost + np.sum(x.var(axis=0) + np.cos(x * x.mean(axis=0)), axis=1)


def rule(t, x, u):
    return np.tanh(x[0] - 2 * sd.mean(x[1]))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 150), st.integers(1, 5), st.sampled_from([1, 2, 3]))
def test_any_population_follows_a_plain_loop(members, count, threads):
    problem = Crowd(population=members)
    paths = sd.simulate(problem, rule, paths=members * count, threads=threads)
    for first in range(0, members * count, members):
        own = slice(first, first + members)
        x, cost = by_hand(
            problem, lambda x: np.tanh(x[:, :1] - 2 * x[:, 1].mean()), paths.history[own], paths.noise[own]
        )
        np.testing.assert_allclose(paths.x[own], x, rtol=1e-11, atol=1e-12)
        np.testing.assert_allclose(paths.objective[own], cost, rtol=1e-11, atol=1e-12)


def test_members_share_the_common_noise_and_no_other():
    noise = sd.simulate(Crowd(population=5), paths=20_000).noise.reshape(-1, 5, 3, 3)
    assert np.all(noise[..., 2] == noise[:, :1, :, 2])
    distinct = np.hstack([noise[..., :2].reshape(len(noise), -1), noise[:, 0, :, 2]])
    np.testing.assert_allclose(np.cov(distinct.T), 0.1 * np.eye(33), atol=0.1 * 4.5 * (2 / len(noise)) ** 0.5)


def test_given_noise_is_the_first_members_where_it_is_common():
    noise = np.random.default_rng(0).normal(size=(6, 3, 3))
    used = sd.simulate(Crowd(), noise=noise).noise
    np.testing.assert_array_equal(used[..., :2], noise[..., :2])
    np.testing.assert_array_equal(used[..., 2], np.repeat(noise[::3, :, 2], 3, axis=0))


@pytest.mark.parametrize("network", [sd.LSTM(3), sd.MLP((4,), activation="tanh"), Woven(pools=True)], ids=str)
@pytest.mark.parametrize(("members", "threads"), [(3, 1), (101, 2)])
def test_the_adjoint_runs_through_the_means(network, members, threads):
    problem, device = Crowd(population=members), Device("cpu", "", threads)
    policy = random_policy(problem, network)
    check = check_gradient(Model(problem), policy, 2 * members, 0, sd.Entropic(0.1), device, np.random.default_rng(0))
    assert check.error < 1e-7


@pytest.mark.parametrize("members", [7, 333])
def test_scores_do_not_depend_on_threads_tiles_or_lockstep(members, monkeypatch):
    problem = Crowd(population=members)
    model, policy = Model(problem), random_policy(problem, sd.LSTM(3))

    def scores(threads, paths):
        engine = new_engine(model, policy, Device("cpu", "", threads), "float64", paths, training=True)
        sampler = Sampler(model, 0, "test", "float64", paired=True, even=True)
        return engine.width, engine.scores(sampler, range(6 * members)).objective

    (wide, first), (narrow, second) = scores(1, 1000), scores(3, 2)
    monkeypatch.setattr(
        cpu, "gangs", lambda paths, members, width, policies, shares: (-(-paths // width // shares), True)
    )
    assert wide == 2 * narrow
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, scores(2, 1000)[1])


def test_error_bars_are_over_populations():
    problem = Crowd(population=50)
    estimate = sd.evaluate(problem, rule, paths=50 * 64)
    means = sd.simulate(problem, rule, paths=50 * 64).objective.reshape(64, 50).mean(axis=1)
    assert (estimate.mean, estimate.stderr) == pytest.approx((means.mean(), means.std(ddof=1) / 8))
    assert "64 populations of 50" in str(estimate)


def test_the_default_observation_holds_every_mean():
    problem = Crowd(population=4)
    model, policy = Model(problem), random_policy(problem, sd.LSTM(2))
    run = new_engine(model, policy, Device("cpu", "", 1), "float64", 4).record(Sampler(model, 0, "", float), range(4))
    x, u, seen = run.x[:, 2], run.u[:, 1], run.inputs[0, 2]
    for wanted in *x.mean(axis=0), *x.var(axis=0), u.mean(), *np.mean(run.x[:, 1] * u, axis=0):
        assert np.isclose(seen, wanted).any()


@pytest.mark.parametrize("network", [sd.GRU(3), Woven(pools=True)], ids=str)
def test_a_policy_runs_on_another_size_and_as_a_controller(network):
    policy = random_policy(Crowd(), network)
    paths, controller = sd.simulate(Crowd(population=9), policy, paths=9), policy.controller(paths=9)
    controller.reset(paths.history)
    for k in range(3):
        np.testing.assert_allclose(controller.step(paths.x[:, k]), paths.u[:, k], rtol=1e-9)
    with pytest.raises(ValueError, match="run all its members"):
        policy.controller()


def test_a_population_that_nothing_averages_is_the_problems_own():
    @dataclass
    class Town(sd.Problem):
        horizon, steps, population = 1.0, 2, 2.5e6

        def running(self, t, x, u):
            return self.population * (1 + u[0] ** 2)

    assert sd.evaluate(Town(), 0.0, paths=4).mean == 2.5e6


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Model(Crowd(population=None)), "has no `population`"),
        (lambda: Model(Crowd(population=2**21)), "population must be"),
        (lambda: sd.evaluate(Crowd(), rule, paths=10), "whole populations of 3.*Use 12"),
        (lambda: sd.evaluate(Crowd(), rule, paths=3), "at least 2 populations"),
        (lambda: sd.mean(np.ones(3)), "inside a problem's equations"),
        (lambda: sd.evaluate(sd.problems.Portfolio(), lambda t, x, u: [sd.mean(x[0])] * 2), "no members that interact"),
        (lambda: Model(type("Many", (Crowd,), {"common_noise_dim": 4})()), "has only 3"),
    ],
)
def test_mistakes_are_explained(act, message):
    with pytest.raises(ValueError, match=message):
        act()
