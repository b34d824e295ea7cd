"""Bounds that move, and sets of controls."""

import h5py
import numpy as np
import pytest
from cuda_cases import SIMULATED, mismatch
from helpers import make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.methods.direct.smoothing import Smoother, Softness
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.policy import constant_policy
from sddenet.results.policy_storage import read_policy, write_policy
from sddenet.tracing.interpret import values

SHAKEN = {"diffusion": lambda t, x, u: 1.0, "drift": lambda t, x, u: np.sum(u * np.arange(1, len(u) + 1)) - x}


class Tank(sd.Problem):
    """The level stays from 0 to 1 and ends at 0, and the inflow opens by at most 0.5 a step."""

    horizon, steps, state_dim, noise_dim = 0.7, 7, 2, 1

    def history(self, t, rng, paths):
        return np.array([0.3, 0.0])

    def control_bounds(self, t, x, u):
        low = -x[0] / 0.1
        return low, np.where(t > 0.55, low, np.maximum(np.minimum((1 - x[0]) / 0.1, u.lag(0.1)[0] + 0.5), low))

    def drift(self, t, x, u):
        return [u[0], 0.0]

    def diffusion(self, t, x, u):
        return [0.0, 9.0]

    def running(self, t, x, u):
        return (u[0] - x[1]) ** 2


class Mixed(sd.Problem):
    horizon, steps = 1.0, 5
    control_set = (sd.Choice([2, -1, 0.5]), sd.Simplex(3), sd.Interval(0, None), sd.Choice([[0, 1], [1, 0], [1, 1]]))

    def control_bounds(self, t, x, u):
        cap = 0.4 + 0.3 * np.sin(x[0]) ** 2
        return None, [1 + np.tanh(x[0]) * 1.9, cap, cap, cap, 1 + x[0] ** 2, None, None]

    def diffusion(self, t, x, u):
        return 1.0

    def drift(self, t, x, u):
        return np.cos(np.arange(7.0)) @ (u + u.lag(0.4))

    def running(self, t, x, u):
        return x @ x + u @ u


def test_moving_bounds_clip_a_rule_and_the_applied_control_is_what_the_past_holds():
    run = sd.simulate(Tank(), lambda t, x, u: x[1], paths=50)
    level, before = np.full(50, 0.3), np.zeros(50)
    for k in range(7):
        high = np.minimum((1 - level) / 0.1, before + 0.5) if k < 6 else -np.inf
        before = np.maximum(np.minimum(run.x[:, k, 1], high), -level / 0.1)
        level = level + 0.1 * before
        assert_allclose(run.u[:, k, 0], before, atol=1e-12)
    assert_allclose(run.x[:, -1, 0], 0, atol=1e-15)
    assert_allclose(run.objective, 0.1 * np.sum((run.u[..., 0] - run.x[:, :-1, 1]) ** 2, axis=1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bounds_that_only_rounding_crosses_are_accepted(dtype):
    problem = make(
        history=lambda t, rng, paths: rng.uniform(1e5, 1e6, paths), drift=lambda t, x, u: -u, horizon=0.4 / 3,
        control_bounds=lambda t, x, u: (0, x / (0.1 / 3)),
    )  # fmt: skip
    run = sd.simulate(problem, 1e12, dtype=dtype)
    assert (run.x < 0).any()
    assert (run.u >= 0).all()


@pytest.mark.parametrize("call", [sd.simulate, sd.evaluate, lambda problem, _: sd.train(problem, progress=False)])
def test_bounds_that_cross_on_some_path_are_refused_by_name(call):
    problem = make(
        **SHAKEN | {"drift": lambda t, x, u: 0.0},
        running=lambda t, x, u: u @ u,
        control_bounds=lambda t, x, u: (x, 1.0),
    )
    with pytest.raises(ValueError, match=r"control_bounds puts low above high.*at step [123]"):
        call(problem, 0.0)


def test_fixed_limits_inside_moving_bounds_bound_the_network():
    model = Model(make(control_bounds=lambda t, x, u: (np.maximum(-0.2 - t, -x), np.minimum(0.3, 1 - x))))
    assert_allclose([model.low, model.high], [[-0.95], [0.3]])


def test_every_part_of_a_mixed_set_is_met_exactly():
    run = sd.simulate(Mixed(), lambda t, x, u: 3 * np.sin(x * np.arange(5, 12)), paths=300)
    x, u = run.x[:, :-1, 0], run.u
    assert Mixed().control_dim == 7
    assert set(u[..., 0].ravel()) == {2, -1, 0.5}
    assert (u[..., 0] <= 1 + 1.9 * np.tanh(x)).all()
    assert_allclose(u[..., 1:4].sum(axis=2), 1, atol=1e-15)
    assert (u[..., 1:5] >= 0).all()
    assert (u[..., 1:4].max(axis=2) <= 0.4 + 0.3 * np.sin(x) ** 2 + 1e-15).all()
    assert set(map(tuple, u[..., 5:].reshape(-1, 2))) <= {(0, 1), (1, 0), (1, 1)}


@pytest.mark.parametrize(
    "problem", [Tank(), Mixed(), make(**SHAKEN, terminal=lambda x: x @ x, control_set=sd.Simplex(3))]
)
def test_the_adjoint_passes_through_the_applied_control(problem):
    assert sd.gradcheck(problem, random_policy(problem, sd.GRU(3))).passed


@pytest.mark.parametrize(
    ("part", "request_", "expected"),
    [
        (sd.Simplex(3), [0.2, 0.3, 0.5], [0.2, 0.3, 0.5]),
        (sd.Simplex(3), [0.0, 0.0, 0.0], [1 / 3] * 3),
        (sd.Simplex(3), [1.0, -1.0, 1.0], [0.5, 0.0, 0.5]),
        (sd.Simplex(3, high=0.4), [0.4, 0.0, 0.0], [0.4, 0.3, 0.3]),
        (sd.Choice(range(5)), [2.6], [3.0]),
        (sd.Choice([0, 1]), [0.5], [0.0]),
        (sd.Choice(np.eye(3)), [0.2, 0.3, 0.1], [0.0, 1.0, 0.0]),
    ],
)
def test_a_saved_policy_applies_its_set_without_its_problem(part, request_, expected, tmp_path):
    policy = constant_policy(Model(make(control_set=part)), request_)
    with h5py.File(tmp_path / "policy.h5", "w") as file:
        write_policy(file, policy)
        graph = read_policy(file).control_graph()
    with np.errstate(all="ignore"):
        applied = values(graph.outputs[0], 0, lambda node: policy.outputs.at_levels(np.array(request_)))
    assert_allclose(applied, expected, atol=1e-15)


def test_the_slope_of_a_choice_is_that_of_the_expected_cost():
    """The request is x + b with x standard normal, and the costs are any table, so the slope in b is known."""
    problem = make(
        steps=1, history=lambda t, rng, paths: rng.standard_normal(paths), control_set=sd.Choice([-3, 0, 2]),
        running=lambda t, x, u: np.where(u[0] == 2, 5.0, np.where(u[0] == 0, 1.0, 4.0)),
    )  # fmt: skip
    model = Model(problem)
    policy = constant_policy(model, 0.0, model.terms)
    policy.weights["output"][0, 0] = 1.0
    smoothed = Smoother(model).smoothed(model, Softness(np.ones(1), np.full(1, 0.1), np.ones(1)))
    engine = new_engine(smoothed, policy, choose_device("cpu", 1), "float64", 200_000, training=True)
    gradient = engine.gradient(Sampler(model, 0, "test", "float64"), range(200_000)).gradient / 200_000
    density = np.exp(-(np.array([-1.5, 1.0]) ** 2) / 2) / np.sqrt(2 * np.pi)
    assert policy.layout.output_column(gradient, policy.layout.one)[0] == pytest.approx(density @ [-3, 4], rel=0.04)


@pytest.mark.slow
def test_the_cuda_build_agrees_with_the_cpu_with_every_member_at_once(simulator):
    problem = make(
        Mixed, steps=3, horizon=0.6, discount=0.2, sensor_noise=0.1,
        stop=lambda t, x, u: (x[0] > 0.3) | (u[5] == 1) & (t > 0.3), terminal=lambda x: x[0] * (x[0] > 0.3),
    )  # fmt: skip
    assert mismatch(problem, sd.GRU(2), None, SIMULATED, 3) < 1e-12


def test_a_policy_is_refused_where_its_requests_would_be_applied_as_they_are():
    policy = random_policy(make(control_set=sd.Choice([0, 1])), sd.GRU(3))
    with pytest.raises(ValueError, match="`control_set` of choice"):
        sd.simulate(make(), policy)
    assert_array_equal(sd.simulate(make(control_set=sd.Choice([7])), policy, paths=2).u, 7)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        (lambda: {"control_set": sd.Simplex(3), "control_dim": 2}, "control_dim is 2"),
        (lambda: {"control_set": [0, 1]}, "control_set must be"),
        (lambda: {"control_set": sd.Choice([])}, "list of numbers"),
        (lambda: {"control_set": sd.Choice([0, np.nan])}, "holds nan"),
        (lambda: {"control_set": sd.Choice(range(10**12))}, "up to 1,000"),
        (lambda: {"control_set": sd.Simplex(0)}, "Simplex's n"),
        (lambda: {"control_set": sd.Interval(2, 1)}, "leaves no value"),
        (lambda: {"control_set": sd.Simplex(3), "control_bounds": (0, 0.3)}, "`control_bounds` leave no control in"),
        (lambda: {"control_set": sd.Choice([0, 5]), "control_bounds": (1, 2)}, "None of Choice's values"),
        (lambda: {"control_bounds": lambda t, x, u: (1.0, 0.0)}, "`control_bounds` leave no control"),
        (lambda: {"control_bounds": lambda t, x, u: (u, None)}, "cannot read the current control"),
        (lambda: {"control_bounds": lambda t, x, u: x}, r"must return \(low, high\)"),
        (lambda: {"control_bounds": lambda t, x, u: ([0, 0], x)}, "control_dim = 1"),
    ],
)
def test_mistakes_are_refused_by_name(members, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Model(make(**members()))
