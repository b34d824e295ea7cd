"""Hybrid-Now: the window's dynamics, the actor's gradient, known optima, and the policy's other uses."""

import json
import runpy
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from helpers import Mixed, assert_matches_reference, make, random_policy
from numpy.testing import assert_allclose, assert_array_equal

import sddenet as sd
from sddenet.cli.commands.train import train
from sddenet.engine.device import Device
from sddenet.evaluation.scoring import trajectories
from sddenet.methods.fitting import Fitter
from sddenet.methods.hybrid.backward import BackwardPass
from sddenet.methods.hybrid.lookahead import Labels, Lookahead
from sddenet.methods.hybrid.regression import Regression
from sddenet.methods.hybrid.simulator import WindowSimulator
from sddenet.methods.hybrid.states import explore
from sddenet.methods.hybrid.window import Window
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.critic import Critic, Quadratic
from sddenet.policies.policy import constant_policy

EXAMPLE = Path(__file__).parents[2] / "examples" / "local_control.py"
NoisyControl = runpy.run_path(str(EXAMPLE))["NoisyControl"]
CPU = Device("cpu", "", 1)
SMOOTH = sd.MLP((6, 6), 0.0, "tanh")
QUICK = {"method": "hybrid", "guide": "constant", "device": "cpu", "threads": 1, "test_paths": 16384}


class Delayed(sd.Problem):
    """Maximise -(x - 1)² at the horizon, less an effort, with a control that acts two steps late.

    With s = x - 1 + h·(pending controls) and n steps left in which a control counts, the best is
    u = -s / (1 + n h). The value is -s² / (1 + n h), less a constant for the noise.
    """

    horizon, steps, maximize = 1.5, 6, True

    def history(self, t, rng, paths):
        return rng.standard_normal((paths, 1, 1))

    def drift(self, t, x, u):
        x.lag(0.25)  # read and not used, so it is no part of the state
        return u.lag(0.5)

    def diffusion(self, t, x, u):
        return 0.3

    def running(self, t, x, u):
        return -u @ u

    def terminal(self, x):
        return -np.sum((x - 1) ** 2)

    def solution(self, t, x, u):
        return (t < 0.9) * (1 - x - u.memory(0.0, 0.5)) / (2 - t)


@pytest.fixture(scope="module")
def delayed():
    return sd.train(Delayed(), **QUICK | {"guide": None})


def mixed_simulator():
    return WindowSimulator(Window(Model(Mixed())), CPU)


def test_the_window_moves_as_the_problem_does():
    simulator = mixed_simulator()
    model, sampler = simulator.model, Sampler(simulator.model, 0, "test", "float64")
    paths = trajectories(model, random_policy(Mixed(), sd.MLP((4,))), sampler, 9, CPU)
    rows, objective, penalty = simulator.start(sampler, 9), 0, 0
    for k in range(model.steps):
        rows, cost, violation = simulator.step(rows, paths.u[:, k], paths.noise[:, k], k)
        objective, penalty = objective + cost, penalty + violation
        assert_allclose(rows[:, :3], paths.x[:, k + 1], rtol=1e-11, atol=1e-12)
    assert_allclose(objective + simulator.for_critic(rows)[:, -1], paths.objective, rtol=1e-11)
    assert paths.penalty.max() > 0
    assert_allclose(penalty, paths.penalty, rtol=1e-11)


def lookahead_of(problem, k, guide):
    """Up to a critic with random weights in both of its parts."""
    simulator, rng = WindowSimulator(Window(Model(problem)), CPU), np.random.default_rng(0)
    model, inputs = simulator.model, simulator.window.size + 1
    fitter, shake = Fitter(CPU, "float64", 32, 0), np.full(model.m, 0.2)
    stages = explore(simulator, fitter, constant_policy(model, guide), shake, (model.low, model.high), 1.0, 0)
    quadratic = Quadratic.from_flat(0.3 * rng.standard_normal(2 + 5 * inputs), inputs)
    later = Critic(random_policy(make(state_dim=inputs), SMOOTH), quadratic)
    actor = random_policy(make(state_dim=inputs - 1, control_dim=model.m), SMOOTH)
    return Lookahead(simulator, stages[k], k, later, 1.0, 100.0), actor


def test_the_actors_gradient_through_a_critic_matches_differences():
    problem = lookahead_of(Mixed(), 3, [0.0, 0.5])[0].actor_problem("float64")
    assert sd.gradcheck(problem, random_policy(problem, SMOOTH), device="cpu", threads=1).error < 1e-6


def scalar(terminal):
    return make(drift=lambda t, x, u: u + np.sin(u.lag(0.5)), diffusion=lambda t, x, u: 0.5 + u**2, terminal=terminal)


def test_the_slopes_that_a_critic_learns_are_those_of_its_values():
    lookahead, actor = lookahead_of(scalar(lambda x: np.sum(np.where(x > 0, x, -3 * x))), 2, 0.3)
    cases, moves = lookahead.cases(1024, np.random.default_rng(0)), 1e-7 * np.eye(3, lookahead.width)
    labels, trusted = lookahead.labels(actor, cases)
    up, down = ([lookahead.labels(actor, cases + side * move)[0].values for move in moves] for side in (1, -1))
    assert_allclose(labels.slopes[:, :3].T, np.subtract(up, down) / 2e-7, atol=1e-6)
    assert_array_equal(labels.terminal_slopes[:, 0], np.where(cases[:, 0] > 0, 1, -3))
    assert trusted  # though the kink is written as a comparison


def test_slopes_are_set_aside_where_the_values_jump():
    lookahead, actor = lookahead_of(scalar(lambda x: np.sum(np.where(x > 0, x + 1, -3 * x))), 2, 0.3)
    assert not lookahead.labels(actor, lookahead.cases(1024, np.random.default_rng(0)))[1]


def test_slopes_settle_a_quadratic_with_more_weights_than_states():
    """Of its 1,891 weights, 300 states leave none open. One slope is noisy, and two states are far off."""
    rng, size = np.random.default_rng(0), 60
    hessian, linear = np.cov(rng.standard_normal((size, 80))) - np.eye(size), rng.standard_normal(size)

    def labelled(rows):
        terminal = np.sin(rows).sum(axis=1)
        values = 2 * terminal + np.sum(rows @ hessian * rows, axis=1) + rows @ linear + 5
        slopes = 2 * np.cos(rows) + 2 * rows @ hessian + linear
        return np.column_stack([rows, terminal]), Labels(values, slopes, np.cos(rows))

    inputs, labels = labelled(1 + rng.standard_normal((300, size)))
    labels.slopes[:, 0] += rng.standard_normal(300)
    labels.slopes[:2] += 1e4
    later = Critic(random_policy(make(state_dim=size + 1), SMOOTH), Quadratic.of_terminal(size + 1, size))
    quadratic = Regression(inputs, labels, later, True).settled(later).quadratic
    inputs, labels = labelled(1 + rng.standard_normal((100, size)))
    assert abs(quadratic.slopes(inputs, labels.terminal_slopes) - labels.slopes)[:, 1:].max() < 0.02
    assert abs(quadratic.value(inputs) - labels.values).max() < 0.05 * labels.values.std()


@pytest.mark.slow
def test_a_linear_problem_with_a_window_is_solved_from_a_constant_guide():
    problem = sd.problems.LinearQuadratic(dim=2, steps=6)
    result = sd.train(problem, **QUICK)
    assert abs(result.test.gap) < 1e-3
    assert result.summary()["value"] == pytest.approx(problem.optimal_cost, rel=0.01)


@pytest.mark.slow
def test_a_kinked_cost_with_a_lead_time_reaches_the_base_stock_rule():
    problem = runpy.run_path(str(EXAMPLE.with_name("inventory.py")))["Inventory"](steps=12)
    result = sd.train(problem, **QUICK | {"guide": None})
    assert result.policy is result.staged
    assert abs(result.test.gap) < 1e-3
    assert result.summary()["value"] == pytest.approx(result.test.mean, rel=0.02)


def test_a_control_in_the_noise_reaches_the_riccati_optimum():
    problem = NoisyControl(steps=6)
    result = sd.train(problem, **QUICK)
    assert abs(result.test.gap) < 0.005 < -result.constant.difference / problem.optimum
    assert result.value(0, [1.0]) == pytest.approx([problem.optimum], rel=0.02)
    assert result.summary()["value"] == pytest.approx(problem.optimum, rel=0.02)
    assert [NoisyControl(dim).optimum for dim in (1, 10)] == pytest.approx([5.433010, 54.276467], abs=1e-6)


def test_a_delayed_control_reaches_its_optimum_and_its_value(delayed):
    assert abs(delayed.test.gap) < 0.005
    assert delayed.notes == []
    paths = sd.simulate(Delayed(), delayed.policy, paths=200, device="cpu")
    s = paths.x[:, 2, 0] - 1 + 0.25 * paths.u[:, :2, 0].sum(axis=1)
    exact = -(s**2) / 1.5 - 0.09 * 0.25 * (1 / 1.25 + 3)
    error = delayed.value(0.5, paths.x[:, 2], paths.u[:, :2]) - exact
    assert np.sqrt(np.mean(error**2)) < 0.03 * exact.std()
    assert_allclose(delayed.samples["value"][:, 2], (exact + error)[:16], rtol=1e-9)
    assert delayed.residuals.shape == (6,)
    assert 0 < delayed.residuals.min() <= delayed.residuals.max() < 0.2 * exact.std()


@pytest.mark.slow
def test_a_convex_critic_gives_a_concave_value_when_maximising(tmp_path):
    sd.train(Delayed(), critic=sd.Convex(), out=tmp_path / "run.h5", **QUICK | {"guide": None})
    result = sd.load(tmp_path / "run.h5", Delayed())
    assert result.policy.critic.network.convex
    assert abs(result.test.gap) < 0.005
    x = np.array([-1.0, 0.0, 1.0])
    exact = -((x - 1) ** 2) / 2 - 0.09 * 0.25 * (1 / 1.75 + 1 / 1.5 + 1 / 1.25 + 3)
    assert_allclose(result.value(0, x), exact, atol=0.01)
    a, b = 20 * np.random.default_rng(0).standard_normal((2, 200, 3, 1))  # far from any state that it learned on
    one, other, middle = (result.value(0.5, state[:, 0], state[:, 1:]) for state in (a, b, (a + b) / 2))
    assert np.all(middle >= (one + other) / 2 - 1e-9)


def test_a_best_control_that_jumps_between_steps_is_followed():
    problem = make(running=lambda t, x, u: 1 + np.sum((u - np.cos(4 * np.pi * t)) ** 2))
    result = sd.train(problem, **QUICK | {"guide": None})
    assert_allclose(result.samples["u"][0, :, 0], [1, -1, 1, -1], atol=0.02)
    assert result.notes == []


def test_an_actor_leaves_the_bound_that_the_step_after_it_kept_to():
    """The last control is best far beyond its bound, where its map is flat. The others are best at a half."""
    problem = make(running=lambda t, x, u: 1 + np.sum((u - (0.5 if t < 0.7 else -9.0)) ** 2), control_bounds=(0, 1))
    result = sd.train(problem, **QUICK | {"guide": lambda t, x, u: 0.4})
    assert_allclose(result.samples["u"][0, :, 0], [0.5, 0.5, 0.5, 0], atol=0.01)


def test_a_pass_that_diverges_is_tried_again_once(monkeypatch):
    run, faults = BackwardPass.extended, []

    def faulty(backward, *effort):
        if faults:
            raise sd.DivergenceError(faults.pop())
        return run(backward, *effort)

    monkeypatch.setattr(BackwardPass, "extended", faulty)
    faults[:] = ["First."]
    result = sd.train(NoisyControl(steps=2), iterations=20, **QUICK)
    assert result.notes[0] == "A pass diverged and was left out. First."
    assert result.constant.difference < 0
    faults[:] = ["Second.", "First."]
    with pytest.raises(sd.DivergenceError, match="Second"):
        sd.train(NoisyControl(steps=2), iterations=20, **QUICK)


def test_the_controller_gives_the_simulated_controls(delayed):
    assert_matches_reference(Delayed(), delayed.policy)


def test_a_saved_run_acts_values_and_plots_as_before(delayed, tmp_path):
    delayed.save(tmp_path / "run.h5")
    bare, loaded = sd.load(tmp_path / "run.h5"), sd.load(tmp_path / "run.h5", Delayed())
    assert (repr(bare), bare.summary()) == (repr(delayed), delayed.summary())
    assert sd.evaluate(Delayed(), bare.policy, paths=16384, device="cpu") == delayed.test
    assert_array_equal(loaded.value(0, [0.0, 1.0]), delayed.value(0, [0.0, 1.0]))
    with pytest.raises(ValueError, match=r"sd.load\(path, problem\)"):
        bare.value(0, 0.0)
    assert_array_equal(bare.plot(kind="values").axes[1].lines[0].get_ydata(), delayed.residuals)
    assert bare.plot().axes[-2].get_ylabel() == "value still to come"
    assert sd.train(Delayed(), out=tmp_path / "run.h5", resume=True).test == delayed.test
    with h5py.File(tmp_path / "run.h5", "r+") as file:
        file["stages/actor_weights"] = file["stages"].pop("actor_weights")[1:]
    with pytest.raises(ValueError, match="do not fit"):
        sd.load(tmp_path / "run.h5")


def test_groupsort_actors_keep_their_lipschitz_bound():
    """The best control has a slope of about -0.7, so the bound binds."""
    result = sd.train(NoisyControl(steps=3), sd.MLP(activation="groupsort", lipschitz=0.25), iterations=40, **QUICK)
    controller, points, controls = result.policy.controller(), np.linspace(-4, 6, 41), []
    for point in points:
        controller.reset(point)
        controls.append([controller.step(point)[0] for _ in range(3)])
    slopes = abs(np.diff(controls, axis=0)).max(axis=0) / 0.25
    assert 0.2 < slopes[1:].min() <= slopes.max() <= 0.25


@pytest.mark.slow
def test_its_own_observation_noise_and_bounds_and_a_terminal_cost_that_starts_infinite():
    """Each step gains u times a jump, whose mean is the observed sign. So u should be at the bound of that sign."""

    class Betting(sd.Problem):
        horizon, steps, state_dim, noise_dim, control_bounds = 2.0, 2, 3, 1, (-1, 1)

        def history(self, t, rng, paths):
            return rng.choice([-1.0, 1.0], (paths, 1, 1)) * [0, 1, 0]

        def noise(self, rng, paths):
            return rng.exponential(size=(paths, 2, 1))

        def drift(self, t, x, u):
            return [0.0, 0.0, t]

        def diffusion(self, t, x, u):
            return np.array([[1.0], [0.0], [0.0]]) * u * x[1]

        def observe(self, t, x, u):
            return x[1]

        def terminal(self, x):
            return -x[0] - np.log(x[2])

    result = sd.train(Betting(), iterations=40, **QUICK | {"guide": lambda t, x, u: 0.8 * x[1]})
    assert result.test.mean == pytest.approx(-2, abs=0.06)
    assert result.value(1.0, [0.5, 1, 0]) == pytest.approx([-1.5], abs=0.1)
    assert abs(assert_matches_reference(Betting(), result.policy).u).max() <= 1


@pytest.fixture
def idle_actors(monkeypatch):
    monkeypatch.setattr("sddenet.methods.hybrid.actor.Acting.fitted", lambda acting, later: later)


def test_the_command_takes_a_saved_guide(delayed, tmp_path, idle_actors):
    delayed.save(tmp_path / "guide.h5")
    arguments = f"--problem {__file__}:Delayed --method hybrid --iterations 2 --threads 1 --device cpu --json".split()
    arguments += ["--guide", str(tmp_path / "guide.h5"), "--out", str(tmp_path / "run.h5"), "--critic", "mlp"]
    summary = json.loads(CliRunner().invoke(train, arguments, catch_exceptions=False).stdout)
    saved = sd.load(tmp_path / "run.h5")
    assert (summary["method"], summary["value"]) == ("hybrid", delayed.policy.start_value)
    assert_array_equal(saved.policy.actor_weights, delayed.policy.actor_weights)
    assert "the policy is the guide's" in summary["notes"][-1]


def test_a_better_guide_is_returned_with_the_value_function(tmp_path, idle_actors):
    result = sd.train(Delayed(), iterations=2, out=tmp_path / "run.h5", **QUICK | {"guide": None})
    loaded = sd.load(tmp_path / "run.h5", Delayed())
    assert (loaded.policy.network.kind, loaded.guide.difference) == ("lstm", 0)
    assert abs(loaded.test.gap) < 0.005
    assert "the policy is the guide's" in loaded.notes[0]
    assert_array_equal(loaded.value(0, [0.0, 1.0]), result.value(0, [0.0, 1.0]))
    assert repr(loaded) == repr(result)
    # The critics had learned the idle actors' value, and are moved to the guide's, at the start and on the way.
    assert "moved by a constant" in loaded.notes[1]
    assert loaded.summary()["value"] == pytest.approx(loaded.test.mean, rel=0.05)
    paths = sd.simulate(Delayed(), loaded.policy, paths=4096, device="cpu")
    to_come = paths.objective + 0.25 * np.sum(paths.u[:, :2, 0] ** 2, axis=1)
    assert loaded.value(0.5, paths.x[:, 2], paths.u[:, :2]).mean() == pytest.approx(to_come.mean(), rel=0.07)


def test_a_better_rule_is_only_reported(idle_actors):
    result = sd.train(Delayed(), iterations=2, **QUICK | {"guide": Delayed().solution})
    assert result.policy is result.staged
    assert "cannot take its place" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": "cvar:0.9"}, "CVaR is not time-consistent"),
        ({"risk": sd.MeanVariance(1)}, "MeanVariance is not time-consistent"),
        ({"risk": "entropic:1"}, "not such a sum"),
        ({"policy": sd.LSTM()}, "actors are sd.MLP"),
        ({"policy": sd.MLP(window=0.5)}, "Only hidden, activation"),
        ({"policy": sd.MLP(())}, "with hidden layers"),
        ({"preset": "paper", "half_step": True}, "no use for preset or half_step"),
        ({"critic": sd.LSTM()}, "critic cannot be"),
        ({"critic": sd.MLP(lipschitz=1)}, "critic cannot be"),
        ({"method": "global", "guide": None, "critic": "mlp"}, "Only Hybrid-Now has a critic"),
        ({"problem": make(population=4, terminal=lambda x: x @ sd.mean(x))}, "cannot take a `population`"),
        ({"problem": make(rate=sd.Random(lambda rng, paths: rng.random(paths)))}, "cannot take an sd.Random"),
        ({"resume": True}, "name the run's file"),
        ({"iterations": 0}, "iterations must be at least 1"),
        ({"guide": "const"}, "Did you mean 'constant'"),
        ({"method": "hybird"}, "Did you mean 'hybrid'"),
        ({"method": "global"}, "Only Hybrid-Now has a guide"),
        ({"problem": make(steps=1000, drift=lambda t, x, u: u + x.lag(1.0), terminal=np.sum)}, "has 1,002 numbers"),
    ],
)
def test_what_does_not_apply_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sd.train(**{"problem": Delayed()} | QUICK | options)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda result: sd.train(Delayed(), result.policy), "cannot be trained further"),
        (lambda result: sd.gradcheck(Delayed(), result.policy), "cannot be trained further"),
        (lambda result: sd.train(Delayed(), result.policy, method="hybrid"), "pass it as `guide`"),
        (lambda result: sd.evaluate(NoisyControl(), result.policy), "trained with steps = 6"),
        (lambda result: result.value(1.5, 0.0), "before the horizon"),
        (lambda result: result.value(0.5, 0.0), "depends on past controls"),
        (lambda result: result.value(0.5, 0.0, np.zeros((1, 3, 1))), r"\(1, 2, 1\)"),
        (lambda result: result.value(0, np.zeros((4, 2))), r"x has shape \(4, 2\)"),
    ],
)
def test_a_misused_policy_says_why(delayed, use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(delayed)
