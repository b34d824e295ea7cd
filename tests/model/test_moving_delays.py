"""Delays off the grid, delays that move with time or the state, and delays of expressions."""

import math

import h5py
import numpy as np
import pytest
from helpers import assert_matches_reference, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.methods.hybrid.window import Window
from sddenet.model.traced import Model
from sddenet.model.trajectory import Trajectory
from sddenet.results.policy_storage import read_policy, write_policy
from sddenet.support import hdf5
from sddenet.tracing.array import lift

H, STEPS = 0.125, 8
MIX = np.array([[0.3, -0.2], [0.1, 0.4]])


def problem_with(term, **members):
    """The history spans 2, which is beyond every finite delay here."""
    usual = {
        "steps": STEPS,
        "state_dim": 2,
        "control_dim": 2,
        "history_length": 2.0,
        "history": lambda t, rng, paths: 0.5 * rng.standard_normal((paths, len(t), 2)),
        "control_history": lambda t: [math.sin(5 * t), 0.5],
        "drift": lambda t, x, u: term(t, x, u) + u,
        "diffusion": lambda t, x, u: 0.3,
        "running": lambda t, x, u: x @ x + 0.1 * u @ u,
    }
    return make(**usual | members)


def lagged(values, times, t, delay):
    return np.array([np.interp(t - delay, times, column) for column in np.transpose(values)])


def integrated(values, times, t, kernel, window, rule="midpoint", held=False):
    """Cell by cell. Values that are `held` are constant over a step, and others are linear."""
    total, near = 0.0, 0.0
    while near < window - 1e-12:
        far = min(near + H, window)
        for age in [(near + far) / 2] * 2 if rule == "midpoint" else [near, far]:
            total = total + (far - near) / 2 * np.dot(kernel(-age), lagged(values, times, t, near + H if held else age))
        near += H
    return total


def endless(values, times, t, decay, held=False):
    return integrated(values, times, t, lambda s: math.exp(decay * s), t + 2, held=held) + (
        values[0] * math.exp(-decay * (t + 2)) / decay
    )


def births(x):
    return 2 * x * np.exp(-x * x)


def fading(s):
    return math.exp(0.8 * s)


# Each is a term, and its value from the whole of x and u on the grid's times s.
CASES = {
    "off the grid": (lambda t, x, u: x.lag(0.33), lambda t, x, u, s: lagged(x, s, t, 0.33)),
    "within a step": (
        lambda t, x, u: x.lag(0.03) + u.lag(0.05) + u.lag(0.4),
        lambda t, x, u, s: lagged(x, s, t, 0.03) + lagged(u, s, t, 0.05) + lagged(u, s, t, 0.4),
    ),
    "with time": (
        lambda t, x, u: x.lag(t / 2) + u.lag(0.7 * t) + u.lag(1.3 - t),
        lambda t, x, u, s: lagged(x, s, t, t / 2) + lagged(u, s, t, 0.7 * t) + lagged(u, s, t, 1.3 - t),
    ),
    "with the state": (
        lambda t, x, u: x.lag(0.3 + t * x[0], longest=0.55) + u.lag(x[1] ** 2, 1.0),
        lambda t, x, u, s: (
            lagged(x, s, t, np.clip(0.3 + t * x[-1, 0], 0, 0.55)) + lagged(u, s, t, min(x[-1, 1] ** 2, 1))
        ),
    ),
    "with the control and the past": (
        lambda t, x, u: x.lag(u[0] ** 2 + abs(x.lag(0.2)[1]), longest=1.5),
        lambda t, x, u, s: lagged(x, s, t, min(u[-1, 0] ** 2 + abs(lagged(x, s, t, 0.2)[1]), 1.5)),
    ),
    "windows": (
        lambda t, x, u: x.memory(0.8, 0.3) + u.memory(0.8, 0.44, "trapezoid") + x.memory(0.8, 0.1, "trapezoid"),
        lambda t, x, u, s: (
            integrated(x, s, t, fading, 0.3)
            + integrated(u, s, t, fading, 0.44, "trapezoid", held=True)
            + integrated(x, s, t, fading, 0.1, "trapezoid")
        ),
    ),
    "integrals": (
        lambda t, x, u: x.integral(lambda r: MIX + r, 0.3, "trapezoid") + u.integral(math.cos, 0.2),
        lambda t, x, u, s: (
            integrated(x, s, t, lambda r: MIX + r, 0.3, "trapezoid") + integrated(u, s, t, math.cos, 0.2, held=True)
        ),
    ),
    "growing windows": (
        lambda t, x, u: x.memory(0.8, 0.9 * t) + u.integral(math.cos, t),
        lambda t, x, u, s: integrated(x, s, t, fading, 0.9 * t) + integrated(u, s, t, math.cos, t, held=True),
    ),
    "lags of expressions": (
        lambda t, x, u: births(x).lag(0.3) + (x * u).lag(0.1) + x[0].lag(0.25) + births(x).lag(x[0] ** 2, 0.6),
        lambda t, x, u, s: (
            lagged(births(x), s, t, 0.3)
            + lagged(x * u, s, t, 0.1)
            + lagged(x, s, t, 0.25)[0]
            + lagged(births(x), s, t, min(x[-1, 0] ** 2, 0.6))
        ),
    ),
    "windows of expressions": (
        lambda t, x, u: births(x).memory(0.8, 0.3, "trapezoid") + (u**2).memory(0.8, 0.3) + np.sin(x).memory(0.8, H),
        lambda t, x, u, s: (
            integrated(births(x), s, t, fading, 0.3, "trapezoid")
            + integrated(u**2, s, t, fading, 0.3, held=True)
            + integrated(np.sin(x), s, t, fading, H)
        ),
    ),
    "endless expressions": (
        lambda t, x, u: np.exp(x).memory(1.5) - (x * u).memory(2.0),
        lambda t, x, u, s: endless(np.exp(x), s, t, 1.5) - endless(x * u, s, t, 2.0, held=True),
    ),
    "kernels on expressions": (
        lambda t, x, u: births(x).integral(lambda r: t * MIX + r, 0.4) + (u * x).weighted([t, 2.0]),
        lambda t, x, u, s: integrated(births(x), s, t, lambda r: t * MIX + r, 0.4) + t * (u * x)[-2] + 2 * (u * x)[-3],
    ),
    "seasons": (
        lambda t, x, u: (np.cos(3 * t) * x).lag(0.4) + ((t >= 0) * x).memory(0.8, 0.5),
        lambda t, x, u, s: (
            lagged(np.cos(3 * s)[:, None] * x, s, t, 0.4) + integrated((s >= 0)[:, None] * x, s, t, fading, 0.5)
        ),
    ),
    "nested": (
        lambda t, x, u: (x * np.tanh((t * x).lag(0.2))).memory(0.8, 0.3),
        lambda t, x, u, s: integrated(x * np.tanh([lagged(s[:, None] * x, s, r, 0.2) for r in s]), s, t, fading, 0.3),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_paths_follow_a_plain_loop(name):
    term, plain = CASES[name]
    run = sd.simulate(problem_with(term), lambda t, x, u: np.cos(4 * x + t), paths=9, device="cpu")
    times = np.arange(-16, STEPS) * H
    for path in 0, 4, 8:
        x, u = list(run.history[path]), [[math.sin(5 * t), 0.5] for t in times[:16]]
        for k, t in enumerate(times[16:]):
            u.append(np.cos(4 * x[-1] + t))
            drift = plain(t, np.array(x), np.array(u), times[: len(x)]) + u[-1]
            x.append(x[-1] + H * drift + 0.3 * run.noise[path, k])
        assert_allclose(run.x[path], x[16:], rtol=1e-12, atol=1e-12)


def through_a_file(policy, path):
    with hdf5.writing(path, "run", True) as file:
        write_policy(file.create_group("policy"), policy)
    with hdf5.reading(path, "run") as file:
        return read_policy(file["policy"])


@pytest.mark.parametrize("name", CASES)
def test_a_network_observes_them_and_has_their_gradient(name, tmp_path):
    """It reads further back than the history goes."""
    problem = problem_with(CASES[name][0], history_length=0.25)
    policy = random_policy(problem, sd.GRU(3, warmup=0.5))
    assert len(policy.terms) > 1 or name == "with the control and the past"
    assert sd.gradcheck(problem, policy, paths=3, device="cpu").error < 1e-6
    loaded = through_a_file(policy, tmp_path / "policy.h5")
    assert all(a.same(b) for a, b in zip(loaded.terms, policy.terms, strict=True))
    assert_matches_reference(problem, loaded, paths=2)


def test_every_method_may_read_them():
    problem = problem_with(
        lambda t, x, u: -x,
        observe=lambda t, x, u: [(u**2).memory(1.0), np.tanh(t * x).lag(0.1), u.lag(x[0] ** 2, 0.5)],
        terminal=lambda x: np.sum(np.exp(x).memory(0.0, 0.7) * x.lag(x[0] ** 2, 0.5)),
        constraint=lambda t, x: (t * x).lag(0.2),
        penalty=2.0,
    )
    policy = random_policy(problem, sd.GRU(3))
    assert_matches_reference(problem, policy, paths=2)
    assert sd.gradcheck(problem, policy, paths=3, device="cpu").error < 1e-6


@pytest.mark.parametrize("rule", [lambda t, x, u: u.lag(0.1), lambda t, x, u: (x * u).lag(0.1), lambda t, x, u: 2 * u])
def test_a_policy_cannot_read_any_of_the_current_control(rule):
    with pytest.raises(ValueError, match="cannot read the current control"):
        sd.simulate(problem_with(lambda t, x, u: x), rule, device="cpu")


def test_a_constant_past_is_integrated_exactly():
    problem = make(history=lambda t, rng, paths: 0.5 + 0 * t, drift=lambda t, x, u: np.exp(x).memory(3.0))
    run = sd.simulate(problem, 0.0, paths=1, device="cpu")
    assert run.x[0, 1, 0] == pytest.approx(0.5 + 0.25 * math.exp(0.5) / 3, rel=1e-14)


def test_the_history_reaches_as_far_as_nested_delays():
    problem = make(history=lambda t, rng, paths: t, drift=lambda t, x, u: np.exp(x.lag(0.5)).lag(0.6) + u)
    assert Model(problem).history_steps == 5


# X = exp(t) solves each of these.
EXPONENTIAL = {
    "off the grid": lambda t, x, u: math.exp(0.31) * x.lag(0.31),
    "with time": lambda t, x, u: math.exp(t / 3) * x.lag(t / 3),
    "with the state": lambda t, x, u: np.exp(1 / x) * x.lag(1 / x, longest=1.0),
    "an expression": lambda t, x, u: np.sqrt((x**2).memory(1.0, 0.31) * 3 / -math.expm1(-0.93)),
}


@pytest.mark.parametrize("name", EXPONENTIAL)
def test_the_scheme_keeps_its_order(name):
    errors = []
    for steps in 200, 400:
        problem = make(steps=steps, history=lambda t, rng, paths: np.exp(t), drift=EXPONENTIAL[name])
        errors.append(sd.simulate(problem, 0.0, paths=1, device="cpu").x[0, -1, 0] - math.e)
    assert errors[0] / errors[1] == pytest.approx(2, rel=0.02)


def test_a_delay_that_is_not_a_number_spoils_only_its_own_path():
    problem = problem_with(lambda t, x, u: x.lag(np.sqrt(x[0]), 1.0), diffusion=lambda t, x, u: 0.0)
    history = np.array([np.full((17, 2), 1.0), np.full((17, 2), -1.0)])
    with pytest.warns(RuntimeWarning):
        run = sd.simulate(problem, [0.0, 0.0], history=history, device="cpu")
    assert_array_equal(np.isfinite(run.x[:, -1, 0]), [True, False])


@pytest.mark.parametrize(
    "damage", [{"size": 3}, {"args": [7]}, {"op": "__import__"}, {"formula": "{a}; import os"}, {"op": "view"}]
)
def test_a_damaged_expression_is_refused(damage, tmp_path):
    path = tmp_path / "policy.h5"
    through_a_file(random_policy(problem_with(lambda t, x, u: np.exp(x).lag(0.3)), sd.GRU(3)), path)
    with h5py.File(path, "r+") as file:
        source = file["policy/terms/1/source"]
        stored = hdf5.get_json(source, "operations")
        stored["nodes"][-1].update(damage)
        del source["operations"]
        hdf5.put_json(source, "operations", stored)
    with pytest.raises(ValueError, match="damaged"), hdf5.reading(path, "run") as file:
        read_policy(file["policy"])


def test_hybrid_now_steps_its_window_as_the_kernel_does():
    def term(t, x, u):
        return x.lag(0.33) + x.lag(t / 2) + u.lag(0.2 + t / 4) + x.memory(0.8, 0.3) + u.memory(0.8, t / 3)

    problem = problem_with(term)
    model, run = Model(problem), sd.simulate(problem, [0.3, -0.2], paths=1, device="cpu")
    window, path = Window(model), Trajectory(H, STEPS, run.history[0], model.past_controls(model.control_steps))
    row = np.concatenate([path.read(term, 0) for term in window.terms])
    for k in range(STEPS):
        row = window.step(lift(row), lift(run.u[0, k]), run.noise[0, k], k)[0].value
        assert_allclose(row[:2], run.x[0, k + 1], rtol=1e-12)


@pytest.mark.parametrize("name", ["within a step", "with the state", "lags of expressions"])
def test_hybrid_now_refuses_what_its_window_cannot_hold(name):
    with pytest.raises(ValueError, match="Use the global method"):
        Window(Model(problem_with(CASES[name][0])))


def test_bounds_read_the_past_of_the_control_that_was_applied():
    """A budget of effort over the last two steps, which the request always exceeds."""
    problem = make(steps=STEPS, control_bounds=lambda t, x, u: (0.0, 1 - (u**2).memory(0.0, 2 * H)))
    controls = [0.0, 0.0]
    for _ in range(STEPS):
        controls.append(1 - H * (controls[-1] ** 2 + controls[-2] ** 2))
    assert_allclose(sd.simulate(problem, 2.0, paths=1, device="cpu").u[0, :, 0], controls[2:], rtol=1e-13)
    assert_matches_reference(problem, random_policy(problem, sd.GRU(3)), paths=1)
