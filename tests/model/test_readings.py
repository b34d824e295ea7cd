"""What a user states is read as they meant it, or refused: the past, shapes, bounds, names and random draws."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.evaluation.scoring import cover
from sddenet.model.parameters import rebuilt
from sddenet.model.pde import Equation
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model

DATA = np.random.default_rng(0).standard_normal((4096, 4, 1))


def controls(problem, rule, **options):
    return sd.simulate(problem, rule, **{"paths": 1, "device": "cpu", "threads": 1} | options).u[:, :, 0]


def walk(t, rng, paths):
    return np.cumsum(rng.standard_normal((paths, len(t))), axis=1)


@pytest.mark.parametrize("growth", [1.0, -0.3])
def test_an_infinite_memory_reads_all_of_a_varying_history(growth):
    """∫ exp(s) exp(growth s) ds = 1 / (1 + growth)."""
    history = {"history": lambda t, rng, paths: np.exp(growth * t)}
    problem = make(horizon=0.04, terminal=lambda x: x.memory(1.0), **history)
    first = controls(problem, lambda t, x, u: x.memory(1.0))[0, 0]
    assert first == pytest.approx(1 / (1 + growth), rel=1e-4)


def test_an_infinite_memory_reads_all_of_a_varying_control_history():
    problem = make(horizon=0.04, control_history=lambda t: 1.0 * (t > -0.505), drift=lambda t, x, u: u.memory(1.0))
    run = sd.simulate(problem, paths=1, device="cpu", threads=1)
    assert run.x[0, 1, 0] / 0.01 == pytest.approx(1 - math.exp(-0.5), rel=1e-5)


def test_a_rule_reads_the_past_beyond_the_problems_delays():
    problem = make(history=lambda t, rng, paths: t, control_history=lambda t: t**2)
    assert_allclose(controls(problem, lambda t, x, u: x.lag(0.75))[0], [-0.75, -0.5, -0.25, 0])
    assert_allclose(controls(problem, lambda t, x, u: u.lag(1.0))[0], [1, 0.5625, 0.25, 0.0625])
    given = np.array([5.0, 6.0, 7.0, 8.0]).reshape(1, 4, 1)
    assert_allclose(controls(problem, lambda t, x, u: x.lag(0.75), history=given)[0], [5, 6, 7, 8])


def test_a_reference_reads_the_past_too():
    rule = {"solution": lambda t, x, u: x.lag(1.0)}
    problem = make(history=lambda t, rng, paths: t, running=lambda t, x, u: u, **rule)
    assert sd.evaluate(problem, 0, paths=2, device="cpu", threads=1).reference.mean == pytest.approx(-0.625)


def test_a_networks_window_is_filled_from_the_history():
    problem, network = make(history=lambda t, rng, paths: t), sd.MLP((3,), window=0.75)
    cover(model := Model(problem), network)
    assert model.history_steps == 3
    told = make(history=lambda t, rng, paths: t, history_length=0.75)
    policy = random_policy(told, network)
    assert_array_equal(controls(problem, policy), controls(told, policy))


@pytest.mark.parametrize(
    ("history", "steps"),
    [
        (lambda t, rng, paths: rng.standard_normal((paths, 1, 1)), 3),
        (lambda t, rng, paths: DATA[rng.integers(len(DATA), size=paths)], 3),
        (lambda t, rng, paths: np.maximum(t, -2.0), 8),
        (lambda t, rng, paths: 1e9 + np.maximum(t, -2.0), 8),
    ],
)
def test_a_history_is_no_longer_than_it_varies(history, steps):
    assert Model(make(history=history, terminal=lambda x: x.memory(1.0) + x.lag(0.75))).history_steps == steps


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"history": walk}, "how early it starts"),
        ({"history": lambda t, rng, paths: np.sqrt(1 + t)}, "fails for the times"),
        ({"history": lambda t, rng, paths: np.exp(-t)}, "still count"),
        ({"control_history": lambda t: [1.0, 2.0][round(4 * t)]}, "fails for the times"),
    ],
)
def test_a_past_that_cannot_be_lengthened_needs_a_length(members, cause):
    members = {"drift": lambda t, x, u: x.memory(1.0) + u.memory(1.0), **members}
    with pytest.raises(ValueError, match=f"{cause}.*history_length"):
        Model(make(**members))
    assert Model(make(history_length=0.5, **members)).history_steps == 2


@pytest.mark.parametrize("kind", [sd.problems.Consumption, sd.problems.LinearQuadratic])
def test_a_rule_does_not_change_a_built_in_history(kind):
    model = Model(kind(horizon=1.0, steps=4, delay=0.5))
    cover(model, lambda t, x, u: x.lag(1.0))
    assert model.history_steps == 2


def test_a_history_with_two_readings_is_refused():
    problem = make(state_dim=2, terminal=lambda x: x.lag(0.5)[0] * 0 + x[0])
    rows = np.array([[0.0, 0], [10, 10], [20, 20]])
    with pytest.raises(ValueError, match=r"\(1, 3, 2\).*\(3, 1, 2\)"):
        sd.evaluate(problem, 0, history=rows, device="cpu")
    assert sd.evaluate(problem, 0, history=rows[:, None], device="cpu", threads=1).mean == 10
    assert sd.evaluate(problem, 0, history=rows, paths=2, device="cpu", threads=1).mean == 20


@pytest.mark.parametrize("history", [lambda t, rng, paths: 1 + t, lambda t, rng, paths: [t, 2 * t, 3 * t], walk])
def test_times_are_not_taken_for_components(history):
    with pytest.raises(ValueError, match="last axis runs over the times"):
        Sampler(Model(make(state_dim=3, drift=lambda t, x, u: x.lag(0.5), history=history)), 0, "test", float)


@pytest.mark.parametrize(
    ("given", "low", "high"),
    [
        ([(0, 1)], [0], [1]),
        ([(0, 1), (2, None), (-1, 5)], [0, 2, -1], [1, np.inf, 5]),
        ([(-1, 1), (-2, 2)], [-1, -2], [1, 2]),
        (((0, 1), (2, 5)), [0, 1], [2, 5]),
        (([0, 1], [0, 5]), [0, 1], [0, 5]),
    ],
)
def test_bounds_with_one_meaning(given, low, high):
    model = Model(make(control_dim=len(low), control_bounds=given))
    assert_array_equal([model.low, model.high], [low, high])


@pytest.mark.parametrize("given", [[(0, 1), (0, 5)], [(0, 1), (2, 5)], ((0, 1), (0, 5)), [[0, None], [0, None]]])
def test_bounds_with_two_meanings_are_refused(given):
    with pytest.raises(ValueError, match="may mean either"):
        Model(make(control_dim=2, control_bounds=given))


@pytest.mark.parametrize(
    ("members", "remedy"),
    [
        ({"x0": 5.0}, "history"),
        ({"X_0": [1, 2]}, "history"),
        ({"initial_state": lambda: 1.0}, "history"),
        ({"bounds": (0, 1)}, "control_bounds"),
        ({"u_max": 1}, "control_bounds"),
        ({"minimize": False}, "maximize"),
        ({"cost": lambda t, x, u: u}, "running"),
        ({"T": 5}, "horizon = 1"),
        ({"dt": 0.1}, "steps = 4"),
    ],
)
def test_another_word_for_a_member_is_refused(members, remedy):
    with pytest.raises(ValueError, match=f"`{next(iter(members))}`, which nothing reads.*{remedy}"):
        Model(make(**members))


def test_another_word_for_a_pdes_start_is_refused():
    with pytest.raises(ValueError, match="Rename it to `start`"):
        Equation(make(sd.PDE, horizon=1.0, steps=4, terminal=lambda x: x, x0=1.0))


def test_such_a_word_is_the_users_own_if_it_is_read_or_agrees():
    @dataclass
    class Own(sd.Problem):
        T, dt, u_max, x0, minimize, u0 = 2.0, 0.5, 3.0, 5.0, True, 0
        horizon: float = T
        steps: int = round(T / dt)
        control_bounds = 0, u_max

        def running(self, t, x, u):
            return x - self.x0

    assert Model(rebuilt(Own(), {"steps": 8, "horizon": 1.0})).h == 0.125


def own_normals(paths):
    return np.random.default_rng(7).standard_normal((paths, 4, 1))


DEPENDENT = [
    (lambda rng, paths: own_normals(paths), "repeat"),
    (lambda rng, paths: DATA[:paths], "repeat"),
    (lambda rng, paths: own_normals(paths) > 2.5, "repeat"),
    (lambda rng, paths: own_normals(paths) + rng.poisson(0.1, (paths, 4, 1)), "repeat"),
    (lambda rng, paths: own_normals(paths) + 0.1 * rng.standard_normal((paths, 4, 1)), "repeat"),
    (lambda rng, paths: np.random.default_rng().standard_normal((paths, 4, 1)), "same `rng`"),
    (lambda rng, paths: np.ones((paths, 1, 1)) * rng.standard_normal((4, 1)), "share"),
    (lambda rng, paths: rng.standard_normal((4, 1)) + 0.2 * rng.standard_normal((paths, 4, 1)), "share"),
    (lambda rng, paths: np.concatenate([z := rng.standard_normal((paths // 2 + 1, 4, 1)), -z])[:paths], "share"),
    (lambda rng, paths: np.resize(rng.standard_normal((10, 4, 1)), (paths, 4, 1)), "share"),
]
INDEPENDENT = [
    lambda rng, paths: np.ones((paths, 4, 1)),
    lambda rng, paths: DATA[rng.integers(3, size=paths)],
    lambda rng, paths: DATA[rng.integers(len(DATA), size=paths)],
    lambda rng, paths: rng.poisson(1e-3, (paths, 4, 1)),
    lambda rng, paths: rng.choice([-1.0, 1.0], (paths, 4, 1)),
    lambda rng, paths: rng.standard_cauchy((paths, 1, 1)) * DATA[0] + 1e9,
]


def sampler(name, draw):
    method = draw if name == "noise" else lambda t, rng, paths: draw(rng, paths)
    return Sampler(Model(make(history_length=0.75, **{name: method})), 0, "test", float)


@pytest.mark.parametrize("name", ["noise", "history"])
@pytest.mark.parametrize(("draw", "cause"), DEPENDENT)
def test_paths_that_are_not_independent_draws_are_refused(name, draw, cause):
    with pytest.raises(ValueError, match=f"test_readings.py, line .*{cause}"):
        sampler(name, draw)


@pytest.mark.parametrize("name", ["noise", "history"])
@pytest.mark.parametrize("draw", INDEPENDENT)
def test_independent_or_fixed_paths_are_accepted(name, draw):
    for seed in range(10):
        sampler(name, lambda rng, paths, seed=seed: draw(np.random.default_rng([seed, rng.integers(2**62)]), paths))
