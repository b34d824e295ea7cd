"""A deployed policy with control sets, moving bounds, no clock, a stop and noisy sensors."""

import numpy as np
import pytest
from deployed import assert_deployed, roll_out
from helpers import make, random_policy
from numpy.testing import assert_allclose

import sddenet as sd

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

TANK = {
    "drift": lambda t, x, u: np.sum(u) - 0.5 * x.lag(0.25),
    "diffusion": lambda t, x, u: 1.0,
    "running": lambda t, x, u: x @ x,
    "history": lambda t, rng, paths: rng.normal(size=(paths, len(t), 1)),
}


def rate_limit(t, x, u):
    return u.lag(0.25) - 0.1, u.lag(0.25) + 0.05 * (1 + x.lag(0.5) ** 2)


CONTROLS = {
    "rate limit": {"control_bounds": rate_limit},
    "end flat": {"control_bounds": lambda t, x, u: (np.where(t > 0.7, -x, -9.0), np.where(t > 0.7, -x, 9.0))},
    "simplex": {"control_set": sd.Simplex(3, high=0.4)},
    "list": {"control_set": [sd.Choice([0, 0.7, 0.8, 1]), sd.Interval(0, None), sd.Simplex(2)]},
    "choice in bounds": {"control_set": sd.Choice(range(5)), "control_bounds": lambda t, x, u: (0, 3 * abs(x))},
}


@pytest.mark.parametrize("members", CONTROLS.values(), ids=CONTROLS)
def test_the_control_is_the_one_that_simulate_applies(members, tmp_path):
    problem = make(**TANK, **members)
    run = assert_deployed(problem, random_policy(problem, sd.LSTM(3)), tmp_path, paths=16)
    assert len(np.unique(run.u)) > 2


def test_a_stationary_policy_runs_for_any_length(tmp_path):
    problem = make(**TANK, stationary=True, control_bounds=rate_limit)
    policy = random_policy(problem, sd.GRU(3))
    assert assert_deployed(problem, policy, tmp_path, steps=50).u.shape[1] == 50
    assert policy.export(tmp_path / "a.onnx")["steps"] is None


def test_up_to_its_stop_a_path_gets_the_simulated_controls():
    problem = make(**TANK, stop=lambda t, x, u: x[0] > 0.5, observe=lambda t, x, u: np.sin(x))
    policy = random_policy(problem, sd.GRU(3))
    run, controller = sd.simulate(problem, policy, paths=16, device="cpu"), policy.controller(paths=16)
    controller.reset(run.history)
    controls, going = np.stack([controller.step(run.x[:, k]) for k in range(4)], 1), run.t[:-1] <= run.stopped[:, None]
    assert 0 < going.mean() < 1
    assert_allclose(controls[going], run.u[going], atol=1e-12)


def test_without_observe_the_state_that_is_fed_is_the_sensors_reading(tmp_path):
    problem = make(**TANK | {"drift": lambda t, x, u: u.lag(0.5)}, sensor_noise=0.3)
    policy = random_policy(problem, sd.GRU(3, warmup=0.0))
    run = sd.simulate(problem, policy, paths=3, device="cpu")
    policy.export(tmp_path / "a.onnx")
    fed = np.concatenate([run.history[:, :-1], run.observations[..., :1]], axis=1)
    assert_allclose(roll_out(tmp_path / "a.onnx", {"x": fed}), run.u, atol=1e-11)


def test_noisy_readings_are_a_further_input_and_the_bounds_read_the_state(tmp_path):
    problem = make(**TANK, sensor_noise=0.3, observe=lambda t, x, u: [x, np.cos(x)], control_bounds=rate_limit)
    policy = random_policy(problem, sd.GRU(3, warmup=0.0))
    run = sd.simulate(problem, policy, paths=3, device="cpu")
    before = policy.export(tmp_path / "a.onnx")["history_steps"]
    fed = {
        "x": np.concatenate([run.history[:, :-1], run.x[:, :-1]], axis=1),
        "observations": np.pad(run.observations, ((0, 0), (before, 0), (0, 0))),
    }
    assert_allclose(roll_out(tmp_path / "a.onnx", fed), run.u, atol=1e-11)

    controller = policy.controller(observations=True, paths=3)
    with pytest.raises(ValueError, match="states="):
        controller.reset(None)
    controller.reset(None, states=run.history)
    with pytest.raises(ValueError, match="state="):
        controller.step(run.observations[:, 0])
    controls = [controller.step(run.observations[:, k], state=run.x[:, k]) for k in range(4)]
    assert_allclose(np.stack(controls, 1), run.u, atol=1e-11)


def test_a_rate_limit_follows_the_control_that_was_really_applied():
    controller = random_policy(make(**TANK, control_bounds=rate_limit), sd.GRU(3)).controller()
    controller.reset(0.0)
    controller.step(0.0)
    assert controller.step(0.0, applied=50.0) == pytest.approx(49.9)


def test_crossed_bounds_are_refused_by_the_controller_and_nan_in_the_file(tmp_path):
    problem = make(**TANK | {"history": lambda t, rng, paths: 1.0}, control_bounds=lambda t, x, u: (0, x))
    policy = random_policy(problem, sd.GRU(3))
    controller = policy.controller(paths=2)
    controller.reset(1.0)
    with pytest.raises(ValueError, match="leave no control at t = 0 on 1 of the paths, first on path 1"):
        controller.step([1.0, -1.0])
    assert np.all(controller.step([0.01, 0.0]) <= [[0.01], [0.0]])
    policy.export(tmp_path / "a.onnx")
    assert np.isnan(roll_out(tmp_path / "a.onnx", {"x": np.array([[1.0, 1], [1, -1]])[..., None]})).tolist() == [
        [[False]],
        [[True]],
    ]
    policy.problem = None
    with pytest.raises(ValueError, match="--problem"):
        policy.controller()
