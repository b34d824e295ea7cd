"""A step that applies a control of its own making and carries extra rows, and an observation with sensor noise."""

import numpy as np
import pytest
from cuda_cases import CPU, with_step_outputs
from helpers import make
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.model.variants import variant
from sddenet.policies.policy import constant_policy, new_policy
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.outputs import sensor_noise


@pytest.fixture
def model():
    return Model(
        make(
            history=lambda t, rng, paths: 0.5 + 0 * t,
            drift=lambda t, x, u: u.lag(0.25) - x.lag(0.5),
            diffusion=lambda t, x, u: 0.3,
            running=lambda t, x, u: x @ x + u @ u,
        )
    )


def test_the_applied_control_and_the_extra_rows_follow_a_plain_loop(model):
    model = with_step_outputs(model)
    engine = new_engine(model, constant_policy(model, 0.7), CPU, "float64", 3)
    run = engine.record(Sampler(model, 0, "test", "float64"), range(3))
    x, u, z, cost = [np.full(3, 0.5)] * 3, [0.0], [np.tile([1.0, 0.5], (3, 1))], 0.0
    for k in range(4):
        u.append(0.7 * np.tanh(x[-1]) + z[-1][:, 1])
        cost += 0.25 * (x[-1] ** 2 + 0.7**2) * z[-1][:, 0]
        z.append(np.column_stack([z[-1][:, 0] * np.cos(u[-1]), x[-1] * z[-1][:, 1]]))
        x.append(x[-1] + 0.25 * (u[-2] - x[-3]) + 0.3 * run.noise[:, k, 0])
    assert_allclose(run.x[..., 0].T, x[2:], rtol=1e-12)
    assert_allclose(run.u[..., 0].T, u[1:], rtol=1e-12)
    assert_allclose(run.extra.swapaxes(0, 1), z, rtol=1e-12)
    assert_allclose(run.objective, cost, rtol=1e-12)


def test_their_gradient_matches_differences(model):
    model, rng = with_step_outputs(model), np.random.default_rng(0)
    policy = new_policy(model, sd.GRU(3), True, rng)
    engine, sampler = new_engine(model, policy, CPU, "float64", 4, training=True), Sampler(model, 0, "test", "float64")
    engine.weights[...], direction = 0.4 * rng.standard_normal((2, policy.parameter_count))
    slope, weights, losses = engine.gradient(sampler, range(4)).gradient @ direction, engine.weights.copy(), []
    for nudge in 1e-6, -1e-6:
        engine.weights[...] = weights + nudge * direction
        losses.append(engine.scores(sampler, range(4)).objective.sum())
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-7)


def test_an_observation_reads_the_noise_and_sensors_of_its_own(model):
    seen = Graph([Node("input", 1, (), "noise"), sensor_noise(3)])
    engine, sampler = new_engine(model, seen, CPU, "float64", 2000), Sampler(model, 0, "test", "float64", paired=True)
    run = engine.record(sampler, range(2000))
    assert_array_equal(run.inputs[..., :1], run.noise)
    assert_array_equal(run.inputs[::2], -run.inputs[1::2])
    assert stats.kstest(run.inputs[::2, :, 1:].ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(run.inputs[::2].reshape(1000, -1).T) - np.eye(16)).max() < 4.5 / 1000**0.5
    # They depend on the step, and not on how long a network reads the history.
    model = variant(model, observe=Graph([sensor_noise(3)]))
    policy = new_policy(model, sd.GRU(2, warmup=0.5), True, np.random.default_rng(0))
    warmed = new_engine(model, policy, CPU, "float64", 2000).record(sampler, range(10))
    assert_array_equal(warmed.inputs, run.inputs[:10, :, 1:])
