"""A long tape is computed again in segments, and a ReLU's idle units are skipped. Neither changes a result."""

import numpy as np
import pytest
from cuda_cases import CPU
from helpers import Mixed, loss_gradient, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.engine import cpu_layout, new_engine
from sddenet.engine.plan import make_plan
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model


class Long(Mixed):
    def drift(self, t, x, u):
        return np.tanh(super().drift(t, x, u) + np.sin(x).lag(x[0] ** 2, 0.7)) - x


def outcome(problem, policy):
    model = Model(problem)
    engine = new_engine(model, policy, CPU, "float64", 21, training=True)
    return np.concatenate(engine.gradient(Sampler(model, 0, "test", "float64"), range(21)))


@pytest.mark.parametrize("steps", [15, 16, 17, 90])
@pytest.mark.parametrize("network", [sd.LSTM(3, warmup=0.3), sd.MLP((5, 4), window=0.9), sd.GRU(3, inputs="noise")])
def test_segments_give_the_same_bits(steps, network, monkeypatch):
    problem = Long()
    problem.horizon, problem.steps = steps / 10, steps
    policy = random_policy(problem, network)
    whole = outcome(problem, policy)
    monkeypatch.setattr(cpu_layout, "NARROW_TAPE_BYTES", 0)
    assert np.all(np.isfinite(whole))
    assert_array_equal(outcome(problem, policy), whole)


def test_the_tape_grows_with_the_root_of_the_steps():
    problem = sd.problems.Consumption(steps=2400)
    plan = make_plan(Model(problem), random_policy(problem, sd.LSTM(512, warmup=0.0)), "float32")
    tape = cpu_layout.tape_layout(plan, 32, backward=True, recording=False)
    assert tape.frames_size + tape.saved_size < 3 * 2400**0.5 * plan.frame.frame_size


@pytest.mark.parametrize("bias", [-100.0, -0.5, 0.0], ids=["all off", "most off", "some off"])
def test_idle_units_leave_the_gradient_right(bias):
    policy = random_policy(Mixed(), sd.MLP((19, 240, 7)))
    for name in "hidden0", "hidden1":
        policy.weights[name][:, -1] += bias
    assert sd.gradcheck(Mixed(), policy, paths=5, device="cpu").error < 1e-6
    assert (np.count_nonzero(loss_gradient(Mixed(), policy, 5)) < 100) == (bias == -100)


@pytest.mark.parametrize("network", [sd.LSTM(3), sd.MLP((5, 4))])
def test_the_gradients_of_the_learned_steps_add_up_to_the_whole(network):
    model, policy, parts = Model(Mixed()), random_policy(Mixed(), network), []
    for learned in None, range(-policy.warm, 2), range(2, 7), range(7, 8):
        model.learned = learned
        engine = new_engine(model, policy, CPU, "float64", 5, training=True)
        parts.append(engine.gradient(Sampler(model, 0, "test", "float64"), range(5)).gradient)
    assert all(np.any(part) for part in parts)
    assert_allclose(sum(parts[1:]), parts[0], rtol=1e-10, atol=1e-12)
