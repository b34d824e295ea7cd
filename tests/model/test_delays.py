"""Lags, memories, integrals and weighted sums, against the NumPy reference and against calculus.

The terms are read through `observe` or a rule, whose source is the same for every kind of term.
"""

import math

import numpy as np
import pytest
from helpers import assert_matches_reference, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.model.traced import Model

H, RULES = 0.125, ("midpoint", "trapezoid")
WEIGHTS = np.cos(np.arange(20.0)).reshape(5, 2, 2)


def read(term, steps=8, horizon=1.0, state=lambda t: t, control=lambda t: t, dtype="float64", **members):
    """The times, and a term's values then, when the first state and control are these functions of time."""
    h = horizon / steps
    problem = make(
        horizon=horizon,
        steps=steps,
        state_dim=2,
        history=lambda t, rng, paths: np.column_stack([state(t), 0 * t]),
        control_history=control,
        drift=lambda t, x, u: np.stack([(state(t + h) - state(t)) / h, (term(t, x, u)[0] - x[1]) / h]),
        **members,
    )
    run = sd.simulate(problem, lambda t, x, u: control(t), paths=1, device="cpu", dtype=dtype)
    return run.t[:-1], run.x[0, 1:, 1]


@pytest.mark.parametrize("delay", [0, H, 0.5, 1.0, 2.5])
def test_a_lag_reads_the_value_that_long_ago(delay):
    for term in (lambda t, x, u: x.lag(delay), lambda t, x, u: u.lag(delay)):
        t, values = read(term)
        assert_allclose(values, t - delay, atol=1e-14)


@pytest.mark.parametrize(("horizon", "steps", "delay", "count"), [(1.0, 365, 29 / 365, 29), (1.0, 10, 0.3, 3)])
def test_rounding_error_does_not_cost_a_step(horizon, steps, delay, count):
    t, values = read(lambda t, x, u: x.lag(delay), steps, horizon)
    assert_allclose((t - values) * steps / horizon, count, rtol=1e-11)


def test_the_state_is_constant_before_its_history():
    t, values = read(lambda t, x, u: x.lag(0.75), history_length=0.25)
    assert_allclose(values, np.maximum(t - 0.75, -0.25), atol=1e-14)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("decay", "window"), [(0.7, 0.5), (-1.2, 1.5), (-6.0, 0.25), (0.0, 0.5), (0.7, math.inf)])
def test_a_memory_converges_at_second_order(rule, decay, window):
    def exact(t):
        """For X = exp(t), which an infinite memory finds constant before time -2."""
        if window < math.inf:
            return np.exp(t) * -math.expm1(-(decay + 1) * window) / (decay + 1)
        return np.exp(t) * -np.expm1(-(decay + 1) * (t + 2)) / (decay + 1) + np.exp(-2 - decay * (t + 2)) / decay

    errors = []
    for steps in 32, 64:
        t, values = read(lambda t, x, u: x.memory(decay, window, rule), steps, state=np.exp, history_length=2.0)
        errors.append(np.abs(values / exact(t) - 1).max())
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("signal", ["x", "u"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("cells", [0, 1, 3, 11])
def test_memory_and_integral_follow_the_documented_sums(signal, rule, cells):
    def kernel(s):
        return math.exp(0.9 * s)

    def documented(t):
        total = 0.0
        for j in range(cells):
            near, far = (-(j + 0.5) * H,) * 2 if rule == "midpoint" else (-j * H, -(j + 1) * H)
            later, earlier = np.cos(t - (j + (signal == "u")) * H), np.cos(t - (j + 1) * H)
            total += H * (kernel(near) * later + kernel(far) * earlier) / 2
        return total

    for term in (lambda s: s.memory(0.9, cells * H, rule), lambda s: s.integral(kernel, cells * H, rule)):
        t, values = read(lambda t, x, u, term=term: term(x if signal == "x" else u), state=np.cos, control=np.cos)
        assert_allclose(values, documented(t), atol=1e-14)


def test_an_infinite_memory_of_the_control_integrates_its_steps():
    t, values = read(lambda t, x, u: u.memory(2.0), 256, control=lambda t: 3.0 if t < 0 else 1.0)
    assert_allclose(values, (1 + 2 * np.exp(-2 * t)) / 2, rtol=1e-5)  # the midpoint rule is off by (2h)² / 24


def test_weighted_starts_at_the_current_state_and_the_previous_control():
    t, values = read(lambda t, x, u: x.weighted([1.0, 0.0, t]))
    assert_allclose(values, t + t * (t - 2 * H), atol=1e-14)
    t, values = read(lambda t, x, u: u.weighted([1.0, 0.0, t]))
    assert_allclose(values, t - H + t * (t - 3 * H), atol=1e-14)


def test_a_kernel_may_change_with_time_through_anything_that_it_holds():
    def term(t, x, u):
        total, held = 0.0, {}
        for factor in 1.0, 2.0:
            array, held["scale"] = np.array([factor * t]), factor + t
            total += x.integral(lambda s: array[0], 0.5) + x.integral(lambda s: held["scale"], 0.5)  # noqa: B023
        return total + x.integral(lambda s: t, 0.5)

    t, values = read(term, state=np.ones_like)
    assert_allclose(values, 0.5 * (3 + 6 * t), rtol=1e-14)


@pytest.mark.parametrize("decay", [0.0, -2.0, -8.0])
def test_a_window_does_not_drift_in_float32(decay):
    def term(t, x, u):
        return x.memory(decay, 0.125)

    single, double = (read(term, 512, state=np.exp, dtype=dtype)[1] for dtype in ("float32", "float64"))
    assert_allclose(single, double, rtol=1e-4)


TERMS = {
    "one step": lambda s, t: s.lag(H),
    "lag": lambda s, t: s.lag(3 * H),
    "beyond the horizon": lambda s, t: s.lag(1.5),
    "window": lambda s, t: s.memory(0.8, 3 * H),
    "one cell": lambda s, t: s.memory(0.8, H, "trapezoid"),
    "empty window": lambda s, t: s.memory(0.8, 0),
    "long window": lambda s, t: s.memory(0.0, 1.25, "trapezoid"),
    "growing": lambda s, t: s.memory(-0.5, 3 * H),
    "growing fast": lambda s, t: s.memory(-5.0, 2 * H, "trapezoid"),
    "infinite": lambda s, t: s.memory(1.5),
    "infinite trapezoid": lambda s, t: s.memory(1.5, rule="trapezoid"),
    "integral": lambda s, t: s.integral(lambda r: math.cos(3 * r + t), 5 * H),
    "matrix integral": lambda s, t: s.integral(lambda r: WEIGHTS[0] + r, 2 * H, "trapezoid"),
    "empty matrix integral": lambda s, t: s.integral(lambda r: WEIGHTS[0], 0),
    "weighted": lambda s, t: s.weighted([0.5, -1.0, t]),
    "by component": lambda s, t: s.weighted(WEIGHTS[:, 0]),
    "matrices": lambda s, t: s.weighted(WEIGHTS * (1 - t)),
}
NETWORKS = [sd.GRU(3), sd.LSTM(3, warmup=2.0), sd.MLP((5,), window=2.0, activation="tanh")]


def reading(name, **members):
    """A problem with that term of both x and u, in its dynamics and its costs."""
    term = TERMS[name]
    return make(
        steps=8,
        state_dim=2,
        control_dim=2,
        history=lambda t, rng, paths: rng.standard_normal((paths, len(t), 2)),
        control_history=lambda t: [math.sin(5 * t), 0.5],
        drift=lambda t, x, u: term(x, t) + term(u, t) + u,
        diffusion=lambda t, x, u: term(x, t),
        running=lambda t, x, u: x @ term(u, t),
        terminal=lambda x: x @ (x + term(x, 1.0)),
        **members,
    )


@pytest.mark.parametrize("history_length", [None, 0.25])
@pytest.mark.parametrize("name", TERMS)
def test_paths_and_gradients_through_every_term(name, history_length):
    """Two of the networks read further back than the history goes."""
    problem = reading(name, history_length=history_length)
    for network in NETWORKS:
        policy = random_policy(problem, network)
        assert_matches_reference(problem, policy, paths=2)
        assert sd.gradcheck(problem, policy, paths=3, device="cpu").error < 1e-6


def test_a_rule_may_read_further_back_than_the_problem():
    def rule(t, x, u):
        return x.lag(2.0) + x.memory(0.3) - u.memory(2.0) + u.lag(1.5)

    assert_matches_reference(reading("lag", history_length=3 * H), rule)


def test_a_control_may_reach_the_cost_only_through_a_lag():
    """X_T = Σ h u_k over the orders that arrive in time, so only they have a gradient."""
    problem = make(steps=8, drift=lambda t, x, u: u.lag(3 * H), terminal=lambda x: (x - 1) ** 2)
    assert sd.gradcheck(problem, sd.GRU(3), device="cpu").error < 1e-6
    run = sd.simulate(problem, lambda t, x, u: 1 + t, paths=1, device="cpu")
    assert_array_equal(run.x[0, :4], 0)
    assert_allclose(run.x[0, -1], H * np.sum(1 + run.t[:5]))


def test_the_history_spans_the_longest_finite_delay():
    problem = make(drift=lambda t, x, u: x.lag(0.25) + x.memory(1.0) + u, terminal=lambda x: x.memory(1.0, 0.75))
    assert Model(problem).history_steps == 3
