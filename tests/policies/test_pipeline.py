"""What the default network is told about the lags of the control."""

import numpy as np
import pytest
from helpers import Mixed, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from examples.delayed_lq import DelayedLQ
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.model.sampling import Sampler, generator
from sddenet.model.traced import Model
from sddenet.policies.policy import new_policy

DRIFTS = {
    "whole steps": lambda t, x, u: u.lag(0.3)[0] - x,
    "off the grid": lambda t, x, u: u.lag(0.25)[0] - x,
    "one component": lambda t, x, u: u[1].lag(0.3) - x,
}


def lagged(drift, **members):
    costs = {"running": lambda t, x, u: x @ x + u @ u, "diffusion": lambda t, x, u: 1.0}
    return make(steps=10, control_dim=2, drift=drift, **costs, **members)


def untrained(problem, network):
    return new_policy(Model(problem), network, False, generator(0))


@pytest.mark.parametrize(
    ("name", "weights", "components"),
    [("whole steps", [1, 1, 1], [0, 1]), ("off the grid", [1, 1, 0.5], [0, 1]), ("one component", [1, 1, 1], [1])],
)
def test_it_reads_the_controls_that_are_on_their_way(name, weights, components):
    problem = lagged(DRIFTS[name])
    model, policy = Model(problem), random_policy(problem, sd.LSTM())
    engine = new_engine(model, policy, choose_device("cpu", 1), "float64", 3)
    paths = engine.record(Sampler(model, 0, "", "float64"), range(3))
    seen = (paths.inputs / policy.inputs.inverse_scale + policy.inputs.centre)[..., -len(components) :]
    for k in range(3, 10):
        waiting = sum(0.1 * weight * paths.u[:, k - 1 - j, components] for j, weight in enumerate(weights))
        assert_allclose(seen[:, k], waiting, atol=1e-12)


@pytest.mark.parametrize("name", DRIFTS)
def test_a_saved_policy_gives_the_same_controls(name, tmp_path):
    problem = lagged(DRIFTS[name])
    result = sd.train(problem, iterations=20, test_paths=8, device="cpu", out=tmp_path / "run.h5")
    paths, live = sd.simulate(problem, result.policy, paths=1, device="cpu"), sd.load(tmp_path / "run.h5").policy
    controller = live.controller()
    controller.reset(paths.history[0])
    assert_allclose([controller.step(x) for x in paths.x[0, :-1]], paths.u[0], atol=1e-10)


@pytest.mark.parametrize("observe", [{}, {"observe": lambda t, x, u: x}])
def test_the_clock_jumps_at_the_first_control_that_comes_too_late(observe):
    """With a lag of three steps in ten, the control of step 7 would arrive at the horizon."""
    ticks = np.diff(untrained(lagged(DRIFTS["whole steps"], **observe), sd.LSTM()).clock)
    assert ticks.min() > 0 and ticks.argmax() == 6 and ticks.sum() < 12**0.5


@pytest.mark.parametrize(
    ("lag", "network"), [(0.1, sd.LSTM()), (0.3, sd.LSTM(16)), (0.3, sd.LSTM(pipeline=False)), (0.3, sd.MLP())]
)
def test_otherwise_the_clock_runs_evenly_and_nothing_is_added(lag, network):
    policy = untrained(lagged(lambda t, x, u: u.lag(lag)[0]), network)
    assert_array_equal(policy.clock[policy.warm :], (np.arange(10) / 10 - 0.5) * 12**0.5)
    assert {term.kind for term in policy.terms} == {"lag"}


def test_a_problem_with_its_own_sum_of_controls_gets_no_other():
    assert untrained(Mixed(), sd.LSTM()).terms == untrained(Mixed(), sd.LSTM(pipeline=False)).terms


def test_a_pipeline_that_is_not_true_or_false_is_refused():
    with pytest.raises(TypeError, match="pipeline must be True or False"):
        sd.LSTM(pipeline="no")


@pytest.mark.slow
def test_it_brings_delayed_problems_nearer_to_riccatis_answer():
    """On the whole: the second of these is one of the few that it sets back."""

    def gap(seed, pipeline):
        return sd.train(DelayedLQ(seed), sd.LSTM(16, trend=6, pipeline=pipeline), iterations=600, device="cpu").test.gap

    assert np.mean([np.log(gap(seed, False) / gap(seed, True)) for seed in (20, 21, 22)]) > np.log(1.5)
