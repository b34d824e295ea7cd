"""Simulating, scoring and using policies."""

import dataclasses
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import Mixed, as_rule, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import sddenet as sd

NETWORKS = [
    sd.LSTM(5),
    sd.GRU(4),
    sd.PeepholeLSTM(3),
    sd.MLP((6, 5)),
    sd.LSTM(5, plain=True),
    sd.GRU(3, inputs="noise"),
]


@dataclasses.dataclass
class Walk(sd.Problem):
    """dX = u dt + 2 dW, scored by X(1) + shift."""

    shift: float = 0.0
    maximize: bool = False
    horizon, steps, history_length = 1.0, 4, 0.5

    def drift(self, t, x, u):
        return u

    def diffusion(self, t, x, u):
        return 2.0

    def terminal(self, x):
        return x + self.shift


def simulate(*args, **options):
    return sd.simulate(*args, device="cpu", **options)


def evaluate(*args, **options):
    return sd.evaluate(*args, device="cpu", **options)


def test_given_histories_and_noise_are_used_as_they_are():
    rng = np.random.default_rng(0)
    history, noise = rng.standard_normal((5, 3)), rng.standard_normal((5, 4))
    run = simulate(Walk(), history=history, noise=noise)
    assert (run.x.shape, run.u.shape) == ((5, 5, 1), (5, 4, 1))
    assert_array_equal(run.t, [0, 0.25, 0.5, 0.75, 1])
    assert_array_equal(run.u, 0)
    assert_array_equal(run.history[..., 0], history)
    assert_allclose(run.x[:, 1:, 0], history[:, -1:] + 2 * noise.cumsum(axis=1), atol=1e-14)
    estimate = evaluate(Walk(), None, history=history, noise=noise)
    assert_allclose(
        [estimate.mean, estimate.stderr, estimate.paths], [run.objective.mean(), stats.sem(run.objective), 5]
    )


@pytest.mark.parametrize(
    ("history", "paths", "starts"),
    [
        (2.0, 2, [2, 2]),
        ([1, 2, 3], 2, [3, 3]),
        ([1, 2], 2, [1, 2]),
        ([[1], [2]], None, [1, 2]),
        (np.eye(3), None, [0, 0, 1]),
    ],
)
def test_a_history_may_leave_axes_out(history, paths, starts):
    assert_array_equal(simulate(Walk(), history=history, paths=paths).x[:, 0, 0], starts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": np.zeros((4, 2, 1))}, "must broadcast"),
        ({"history": [1, 2, 3], "paths": 3}, "one path at 3 times or the starts of 3 paths"),
        ({"history": [0, math.nan, 0]}, r"nan at index \(1,\)"),
        ({"noise": np.zeros((4, 5))}, r"\(4, 4, 1\)"),
        ({"noise": np.zeros((4, 4)), "paths": 3}, r"\(3, 4, 1\)"),
        ({"noise": np.zeros((4, 4)), "history": np.zeros((5, 3, 1))}, "must broadcast"),
        ({"paths": 0}, "at least 1"),
        ({"paths": 1}, "at least 2 paths"),
        ({"paths": 7, "antithetic": True}, "whole antithetic pairs"),
        ({"seed": -1}, "seed"),
        ({"dtype": "float16"}, "float32, float64"),
        ({"policy": sd.LSTM()}, "not trained"),
        ({"policy": [1.0, 2.0]}, r"must have \(1,\)"),
        ({"policy": "lstm"}, "neither trained"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(Walk(), **{"policy": None} | options)


def test_own_samplers_follow_the_seed_and_are_not_paired():
    problem = make(
        Walk,
        history=lambda t, rng, paths: rng.uniform(1, 3, paths),
        noise=lambda rng, paths: rng.poisson(0.25, (paths, 4)),
    )
    first, again, other = (simulate(problem, paths=3000, seed=seed) for seed in (1, 1, 2))
    assert_array_equal(first.x, again.x)
    assert not np.array_equal(first.noise, other.noise)
    assert len(np.unique([first.x[:, 0], other.x[:, 0]])) == 6000
    estimate = evaluate(problem, None, paths=3000, seed=1, antithetic=True)
    assert estimate.mean == pytest.approx(first.objective.mean(), rel=1e-14)
    assert abs(estimate.mean - 4) < 4 * estimate.stderr


def test_antithetic_pairs_cancel_a_linear_objective():
    estimate = evaluate(Walk(), 0.5, paths=100, antithetic=True)
    assert_allclose([estimate.mean, estimate.stderr], [0.5, 0], atol=1e-14)


@pytest.mark.parametrize("maximize", [False, True])
def test_two_policies_are_compared_on_the_same_paths(maximize):
    estimate = evaluate(Walk(10.0, maximize), lambda t, x, u: 4 * t, reference=1.0, paths=100)
    other, worse = estimate.reference, -0.5 if maximize else 0.5
    assert_allclose(
        [estimate.mean - other.mean, other.difference, other.difference_stderr], [0.5, worse, 0], atol=1e-13
    )
    assert estimate.gap == pytest.approx(worse / other.mean)
    assert other.stderr > 0.1
    assert "paired gap" in str(estimate)


def test_there_is_no_gap_without_a_reference():
    assert evaluate(Walk(), 1.0, paths=8).summary()["gap"] is None


def test_a_rule_is_clipped_to_the_bounds():
    run = simulate(make(Walk, control_bounds=(0.5, 2.5)), lambda t, x, u: 4 * t, paths=1)
    assert_array_equal(run.u[0, :, 0], [0.5, 1, 2, 2.5])


def test_the_penalty_is_reported_apart_and_starts_at_the_first_step():
    problem = make(Walk, constraint=lambda t, x: x - t, penalty=8.0)
    estimate = evaluate(problem, None, history=[[-1.0], [5.0]], noise=np.zeros((2, 4)))
    assert (estimate.mean, estimate.violations) == (2, 0.5)
    assert estimate.penalty == 8 * 0.25 * (1.25 + 1.5 + 1.75 + 2) / 2


def test_paths_that_are_not_finite_are_explained():
    problem = make(Walk, running=lambda t, x, u: np.log(x + 1))
    with pytest.raises(sd.DivergenceError, match=r"`running` first became nan at step \d"):
        evaluate(problem, None, paths=64)
    with pytest.warns(RuntimeWarning, match="not finite"):
        simulate(problem, paths=64)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    ("risk", "premium"),
    [
        (sd.CVaR(0.95), 2 * stats.norm.pdf(stats.norm.ppf(0.95)) / 0.05),
        (sd.Entropic(0.7), 1.4),
        (sd.MeanVariance(0.3), 1.2),
    ],
    ids=["cvar", "entropic", "mean-variance"],
)
def test_risk_of_a_normal_objective(risk, premium, maximize):
    """X(1) is N(1, 4)."""
    estimate, shifted = (evaluate(Walk(shift, maximize), 1.0, risk=risk) for shift in (0.0, 1000.0))
    assert abs(estimate.mean - (1 - premium if maximize else 1 + premium)) < 4 * estimate.stderr < 0.1
    assert_allclose([shifted.mean - 1000, shifted.stderr], [estimate.mean, estimate.stderr], rtol=1e-10)


@pytest.mark.parametrize("risk", [None, "cvar:0.9", "entropic:0.3", "meanvariance:0.5"])
def test_standard_errors_match_the_scatter_between_seeds(risk):
    estimates = [evaluate(Walk(), None, risk=risk, paths=2000, seed=seed) for seed in range(100)]
    scatter = np.std([estimate.mean for estimate in estimates], ddof=1)
    assert scatter == pytest.approx(np.mean([estimate.stderr for estimate in estimates]), rel=4 / math.sqrt(200))


@pytest.mark.parametrize(
    "change", [{"steps": 8}, {"horizon": 0.5}, {"state_dim": 2, "terminal": np.sum, "drift": lambda t, x, u: x}]
)
def test_a_policy_is_refused_on_another_grid_or_dimension(change):
    with pytest.raises(ValueError, match=f"trained with {next(iter(change))}"):
        evaluate(make(Walk, **change), random_policy(Walk(), sd.GRU(2)))


def partly_observed():
    return make(Mixed, observe=lambda t, x, u: [x.lag(0.25)[0] + t, u.lag(0.125) + np.zeros_like(u)])


def test_a_policy_sees_only_what_is_observed():
    policy, history = random_policy(partly_observed(), sd.GRU(4)), np.zeros((3, 4, 3))
    history[1, :, 1:], history[2, -1, 0] = 1.0, 1.0
    u = simulate(partly_observed(), policy, history=history, noise=np.zeros((3, 8, 4))).u
    assert_array_equal(u[1], u[0])
    assert_array_equal(u[2, :2], u[0, :2])
    assert np.all(u[2, 2] != u[0, 2])
    with pytest.raises(ValueError, match="own `observe`"):
        simulate(Mixed(), policy)


def controls(policy, run, path=0):
    rule = as_rule(policy, run.history[path], run.noise[path])
    return [rule(None, x, None) for x in run.x[path, :-1]]


@pytest.mark.parametrize("problem", [Mixed(), partly_observed()], ids=["default", "observe"])
@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: network.kind)
def test_the_controller_repeats_the_rollout(problem, network):
    policy = random_policy(problem, network)
    run = simulate(problem, policy, paths=1)
    assert_allclose(controls(policy, run), run.u[0], atol=1e-13)


def test_the_controller_can_be_fed_observations_without_the_problem():
    policy = random_policy(partly_observed(), sd.GRU(4, warmup=0.125))
    run = simulate(partly_observed(), policy, paths=1)
    delayed = np.concatenate([run.history[0, -4:-1, 0], run.x[0, :, 0]])[:9] + np.append(0, run.t[:-1])
    seen = np.column_stack([delayed, np.vstack([[-0.25, 0.2], [-0.125, 0.2], run.u[0, :-1]])])
    policy.problem = None
    with pytest.raises(ValueError, match="observations=True"):
        policy.controller()
    controller = policy.controller(observations=True)
    for _ in range(2):
        controller.reset(seen[:1])
        assert_allclose([controller.step(row) for row in seen[1:]], run.u[0], atol=1e-13)


def test_the_controller_takes_the_controls_that_were_really_applied():
    policy = random_policy(Mixed(), sd.MLP((4,), window=0.0))
    run, controller = simulate(Mixed(), policy, paths=1), policy.controller()
    controller.reset(run.history[0], control_history=np.vstack([policy.past_controls[:-1], [9, 9]]))
    assert_allclose(controller.step(run.x[0, 0], applied=policy.past_controls[-1]), run.u[0, 0], atol=1e-13)
    assert np.all(abs(controller.step(run.x[0, 1], applied=run.u[0, 0] + 1) - run.u[0, 1]) > 1e-4)


def test_the_controller_refuses_misuse():
    controller = random_policy(Walk(), sd.GRU(2)).controller()
    with pytest.raises(ValueError, match="reset"):
        controller.step(0.0)
    controller.reset(0.0)
    for bad, message in ([1.0, 2.0], "1 number"), (math.nan, "nan"):
        with pytest.raises(ValueError, match=message):
            controller.step(bad)
    for _ in range(4):
        controller.step(0.0)
    with pytest.raises(ValueError, match="are over"):
        controller.step(0.0)


LIVE = """
import pickle, sys
import sddenet as sd

history, states = pickle.load(sys.stdin.buffer)
controller = sd.load(sys.argv[1]).policy.controller()
controller.reset(history)
pickle.dump(([controller.step(x) for x in states], list(sys.modules)), sys.stdout.buffer)
"""


def test_the_controller_runs_in_a_fresh_process_without_a_compiler(tmp_path):
    result = sd.train(Mixed(), sd.GRU(4), iterations=20, device="cpu", dtype="float64", progress=False)
    result.save(tmp_path / "policy.h5")
    run = simulate(Mixed(), result.policy, paths=1)
    command, given = [sys.executable, "-c", LIVE, tmp_path / "policy.h5"], pickle.dumps((run.history[0], run.x[0, :-1]))
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True, cwd=Path(sd.__file__).parents[2])
    live, modules = pickle.loads(done.stdout)
    assert_allclose(live, run.u[0], atol=1e-12)
    assert "numba" not in modules
