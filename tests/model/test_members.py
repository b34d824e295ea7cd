"""`transition`, `discount`, `stop`, `chance` and `sensor_noise`, against plain loops and closed forms."""

import warnings

import numpy as np
import pytest
from helpers import assert_matches_reference, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model

WALK = {"drift": lambda t, x, u: u, "diffusion": lambda t, x, u: 1.0, "running": lambda t, x, u: x @ x + u @ u}


class Ruin(sd.Problem):
    """It ends at or below zero, where its observation and its diffusion are undefined."""

    horizon, steps, discount, penalty = 2.0, 8, 0.3, 3.0

    def history(self, t, rng, paths):
        return 0.6

    def transition(self, t, x, u, noise):
        return x + 0.25 * (u.lag(0.25) + u - 0.2) + np.sqrt(x) * noise

    def running(self, t, x, u):
        return np.log(x[0]) + u @ u

    def terminal(self, x):
        return 2 - x[0] ** 3

    def constraint(self, t, x):
        return x - 0.2

    def stop(self, t, x, u):
        return x <= 0

    def observe(self, t, x, u):
        return np.log(x)


def test_a_transition_is_the_next_state():
    problem = make(transition=lambda t, x, u, noise: x.lag(0.25) * np.exp(noise + t * u), history=lambda *a: 2.0)
    run = assert_matches_reference(problem, lambda t, x, u: -x)
    x = np.full((3, 6), 2.0)
    for k in range(4):
        x[:, k + 2] = x[:, k] * np.exp(run.noise[:, k, 0] - k / 4 * x[:, k + 1])
    assert_allclose(run.x[..., 0], x[:, 1:], rtol=1e-13)


def test_a_stopped_path_pays_the_discounted_terminal_cost_and_nothing_more():
    run = sd.simulate(Ruin(), lambda t, x, u: -0.5 * x, paths=40)
    assert 5 < np.sum(run.stopped < 2) < 35
    for path in range(40):
        x, before, cost, penalty, k = 0.6, 0.0, 0.0, 0.0, 0
        while k < 8 and x > 0:
            u = -0.5 * x
            cost += 0.25 * np.exp(-0.3 * k / 4) * (np.log(x) + u**2)
            x, before, k = x + 0.25 * (before + u - 0.2) + np.sqrt(x) * run.noise[path, k, 0], u, k + 1
            penalty += 3 * 0.25 * max(0.2 - x, 0)
        cost += np.exp(-0.3 * k / 4) * (2 - x**3)
        assert_allclose([run.objective[path], run.penalty[path], run.stopped[path]], [cost, penalty, k / 4], atol=1e-12)
        assert_allclose(run.x[path, k:], x, atol=1e-12)
        assert not run.u[path, k + 1 :].any()


def test_a_stop_may_hold_at_once_or_go_by_the_time():
    assert_array_equal(sd.simulate(make(**WALK, stop=lambda t, x, u: x[0] >= 0), paths=2).stopped, 0.0)
    assert_array_equal(sd.simulate(make(**WALK, stop=lambda t, x, u: t > 0.4), paths=2).stopped, 0.5)


def test_the_gradient_through_a_stop_is_right_where_the_ended_paths_are_undefined():
    check = sd.gradcheck(Ruin(), random_policy(Ruin(), sd.LSTM(3)))
    assert check.passed
    assert check.jumps == 1


def test_under_a_chance_each_path_that_breaks_the_constraint_pays_once():
    problem = make(Ruin, chance=0.1, constraint=lambda t, x: [x[0] - 0.2, 1.5 - x[0] + np.where(t > 0.3, 0, -0.8)])
    run = sd.simulate(problem, 0.1, paths=200)
    x = run.x[:, 1:, 0]
    broken = (x < 0.2).any(axis=1) | (x > np.where(run.t[1:] > 0.3, 1.5, 0.7)).any(axis=1)
    model = Model(problem).priced(7.0)
    engine = new_engine(model, lambda t, x, u: 0.1, choose_device("cpu", 1), "float64", 200)
    scores = engine.scores(Sampler(model, 0, "test", "float64"), range(200))
    assert 0 < broken.sum() < 200
    assert_allclose(scores.penalty, 7.0 * broken)
    assert_allclose(scores.objective, run.objective)
    assert sd.evaluate(problem, 0.1, paths=200).violations == broken.mean()


def test_sensor_noise_is_white_keyed_and_leaves_the_paths_own_noise_alone():
    members = WALK | {"observe": lambda t, x, u: [x, 2 * x, t]}
    noisy, policy = make(**members, sensor_noise=[0.5, 2.0, 0.0]), random_policy(make(**members), sd.GRU(3))
    run = sd.simulate(noisy, policy, paths=4000)
    errors = run.observations[:, -4:] - np.dstack([run.x[:, :-1], 2 * run.x[:, :-1], 0 * run.u + run.t[:-1, None]])
    assert_allclose(errors[..., 2], 0, atol=1e-12)
    columns = np.hstack([(errors[..., :2] / [0.5, 2.0]).reshape(4000, -1), 2 * run.noise[..., 0]])
    assert_allclose(np.cov(columns.T), np.eye(12), atol=0.08)
    assert_array_equal(run.noise, sd.simulate(make(**members), policy, paths=4000).noise)
    assert_array_equal(run.x[:5], sd.simulate(noisy, policy, paths=5).x)
    assert sd.gradcheck(noisy, policy).passed


def test_without_observe_no_delay_term_gives_the_true_state_away():
    problem = make(**WALK | {"drift": lambda t, x, u: x.lag(0.5) + u.lag(0.5)}, sensor_noise=0.3)
    policy = random_policy(problem, sd.LSTM(3))
    assert [(term.signal, term.steps) for term in policy.terms] == [("x", 0), ("u", 1), ("u", 2)]
    run = sd.simulate(problem, policy, paths=2000)
    assert np.std(run.observations[:, -4:, 0] - run.x[:, :-1, 0]) == pytest.approx(0.3, rel=0.05)
    assert_allclose(run.observations[:, -3:, 1], run.u[:, :-1, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        (WALK | {"transition": lambda t, x, u, noise: x}, "both `transition` and `drift`"),
        ({"transition": lambda t, x, u, noise: x, "diffusion": WALK["diffusion"]}, "`transition` and `diffusion`"),
        ({"transition": lambda t, x, u: x}, r"transition must be a method of \(t, x, u, noise\)"),
        ({"transition": lambda t, x, u, noise: [x[0], u[0]]}, "state_dim = 1"),
        ({"stop": 3.0}, "stop must be a method"),
        ({"stop": lambda t, x, u: x[0] - 1}, "must return a condition"),
        ({"stop": lambda t, x, u: x > 0, "state_dim": 2}, "np.any"),
        ({"chance": 0.1}, "`chance` but no `constraint`"),
        ({"chance": 5, "constraint": lambda t, x: x}, "chance must be"),
        ({"discount": "5%"}, "discount must be a number"),
        ({"discount": -0.1, "stationary": True}, "discount must be at least 0"),
        ({"sensor_noise": -1.0}, "sensor_noise must be"),
        ({"sensor_noise": [1.0, 2.0]}, "2 deviations, and state_dim is 1"),
        ({"sensor_noise": [1.0, 2.0], "observe": lambda t, x, u: [x, x, x]}, "observe gives 3"),
        ({"stationary": 1}, "True or False"),
        ({"stationary": True, "terminal": lambda x: x}, "`terminal` and is `stationary`"),
        ({"stationary": True, "stop": lambda t, x, u: x > 1}, "`stop` and is `stationary`"),
        ({"stationary": True, "chance": 0.1, "constraint": lambda t, x: x}, "`chance` and is `stationary`"),
        ({"stationary": True, "running": lambda t, x, u: t * x}, "depends on t"),
        ({"discount_rate": 0.1}, "Rename it to `discount`"),
    ],
)
def test_mistakes_and_contradictions_are_refused_by_name(members, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Model(make(**members))


class OwnDiscount(sd.Problem):
    horizon, steps, discount = 1.0, 4, 0.5

    def factor(self, t):
        return self.discount**t

    def running(self, t, x, u):
        return self.factor(t)


class OwnNames(sd.Problem):
    horizon, steps, stop, transition, chance = 1.0, 4, 3.0, np.eye(2), "low"

    def running(self, t, x, u):
        return self.stop + self.transition[0, 0] + len(self.chance)


def test_a_problem_that_applies_its_own_discount_keeps_its_meaning():
    with pytest.warns(UserWarning, match="reads its `discount` itself"):
        run = sd.simulate(OwnDiscount(), paths=1)
    assert run.objective[0] == pytest.approx(np.mean(0.5 ** np.arange(0, 1, 0.25)))


def test_a_discount_that_only_the_dynamics_read_is_refused():
    class Sale(sd.Problem):
        horizon, steps, discount = 1.0, 4, 0.5

        def drift(self, t, x, u):
            return self.discount * u

    with pytest.raises(ValueError, match="not clear whether"):
        sd.simulate(Sale(), paths=1)


def test_a_transition_with_a_step_of_its_own_has_no_half_step():
    class Walk(sd.Problem):
        horizon, steps = 1.0, 4

        def transition(self, t, x, u, noise):
            return x + u / 4

        def running(self, t, x, u):
            return (x[0] - 1) ** 2

    with pytest.raises(ValueError, match="would be another problem"):
        sd.train(Walk(), half_step=True)


def test_parameters_that_only_share_a_members_name_are_left_alone():
    with warnings.catch_warnings(action="error"):
        assert sd.simulate(OwnNames(), paths=1).objective[0] == pytest.approx(7.0)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"stationary": True}, "`stationary`"),
        ({"stop": lambda t, x, u: x > 1}, "`stop`"),
        ({"constraint": lambda t, x: x, "chance": 0.1}, "`chance`"),
        ({"constraint": lambda t, x: x}, "without a `penalty`"),
        ({"sensor_noise": 0.1}, "`sensor_noise`"),
        ({"control_set": sd.Choice([0, 1])}, "Choice"),
    ],
)
def test_hybrid_now_refuses_with_the_reason(members, words):
    with pytest.raises(ValueError, match=f"Hybrid-Now cannot take.*{words}"):
        sd.train(make(**WALK, **members), method="hybrid")
