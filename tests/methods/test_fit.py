"""`fit`, against least squares, closed forms and the frequency with which its intervals cover the truth."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sddenet as sd
from sddenet.model import reference
from sddenet.model.traced import Model
from tests.helpers import make


@dataclass
class Linear(sd.Problem):
    a: float = -1.0
    b: float = 0.8
    gain: float = 2.0
    sigma: float = 0.3
    delay: float = 0.5
    price: float = 1.0
    horizon: float = 30.0
    steps: int = 300

    def drift(self, t, x, u):
        return self.a * x - self.b * x.lag(self.delay) + self.gain * u.lag(0.2)

    def diffusion(self, t, x, u):
        return self.sigma

    def running(self, t, x, u):
        return self.price * u**2


@dataclass
class Blood(sd.Problem):
    """Mackey and Glass's equation, with a production that passes through `math`."""

    log_production: float = math.log(2.0)
    loss: float = 1.0
    power: float = 9.65
    sigma: float = 0.1
    delay: float = 2.0
    horizon: float = 50.0
    steps: int = 500

    def drift(self, t, x, u):
        late = x.lag(self.delay)
        return math.exp(self.log_production) * late / (1 + late**self.power) - self.loss * x

    def diffusion(self, t, x, u):
        return self.sigma * x


def blood(paths, steps=500):
    rng, x = np.random.default_rng(0), np.full((paths, steps + 21), 0.5)
    for k in range(20, steps + 20):
        drift = 2 * x[:, k - 20] / (1 + x[:, k - 20] ** 9.65) - x[:, k]
        x[:, k + 1] = x[:, k] + 0.1 * drift + 0.1 * x[:, k] * rng.normal(0, 0.1**0.5, paths)
    return x


@dataclass
class Coupled(sd.Problem):
    matrix: np.ndarray = field(default_factory=lambda: np.array([[-1.0, 0.5], [-0.3, -0.7]]))
    sizes: tuple = (0.3, 0.6)
    rho: float = 0.6
    horizon: float = 40.0
    steps: int = 400
    state_dim, state_names = 2, ("Level", "Flow")

    def drift(self, t, x, u):
        return self.matrix @ x

    def diffusion(self, t, x, u):
        return np.array(self.sizes)[:, None] * [[1, 0], [self.rho, math.sqrt(1 - self.rho**2)]]


def observed(problem, start=0.0, seed=0, shake=0.0):
    """One path of the plain reference, history first, and its controls from time 0."""
    model, rng = Model(problem), np.random.default_rng(seed)
    history = np.full((model.history_steps + 1, model.n), start)
    noise = rng.normal(0, model.h**0.5, (model.steps, model.noises))
    x, u, _, _ = reference.rollout(model, lambda t, x, u: shake * rng.standard_normal(model.m), history, noise)
    return np.vstack([history[:-1], x]), u


NAMES = ["a", "b", "gain", "sigma"]
STATES, CONTROLS = observed(Linear(), shake=1.0)


@pytest.mark.parametrize(
    "guess", [(0, 0, 0, 1), (0.0, 0.0, 0.0, 0.0), (50.0, -9.0, 1e3, 1e-4), (1e-3, 1e-3, 1e-3, 1e3)]
)
def test_a_linear_model_gives_least_squares(guess):
    x, late = STATES[:, 0], np.append([0, 0], CONTROLS[:-2])
    design = 0.1 * np.column_stack([x[5:-1], -x[:-6], late])
    weights, squares = np.linalg.lstsq(design, np.diff(x[5:]))[:2]
    variance = squares.item() / 300
    errors = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
    sigma = math.sqrt(variance / 0.1)
    problem = Linear(*guess)
    found = sd.fit(problem, STATES, NAMES, CONTROLS)
    assert_allclose([found.values[name] for name in NAMES], [*weights, sigma], rtol=1e-7)
    assert_allclose([found.stderr[name] for name in NAMES], [*errors, sigma / math.sqrt(600)], rtol=1e-6)
    assert found.log_likelihood == pytest.approx(-150 * (math.log(2 * math.pi * variance) + 1))
    assert (found.problem.a, found.notes, problem) == (found.values["a"], [], Linear(*guess))


@pytest.mark.slow
def test_intervals_cover_the_truth_on_a_delayed_nonlinear_model():
    names, guess = ["log_production", "loss", "power", "sigma"], Blood(0.3, 0.5, 6.0, 0.3)
    fits = [sd.fit(guess, path, names) for path in blood(60)]
    misses = np.array([[(one.values[n] - getattr(Blood, n)) / one.stderr[n] for n in names] for one in fits])
    assert 0.91 <= np.mean(abs(misses) < 1.96) <= 0.985
    assert_allclose(misses.std(axis=0), 1, atol=0.25)


def test_arrays_and_correlated_noise_give_the_regression_and_its_covariance():
    x, _ = observed(Coupled())
    weights = np.linalg.lstsq(0.1 * x[:-1], np.diff(x, axis=0))[0]
    left = np.diff(x, axis=0) - 0.1 * x[:-1] @ weights
    covariance = left.T @ left / 400 / 0.1
    found = sd.fit(Coupled(np.zeros((2, 2), int), (1, 1), 0.0), x, ["matrix", "sizes", "rho"])
    assert_allclose(found.values["matrix"], weights.T, rtol=1e-5)
    assert_allclose(found.problem.sizes, np.sqrt(np.diag(covariance)), rtol=1e-6)
    assert found.stderr["rho"] == pytest.approx((1 - found.values["rho"] ** 2) / 20, rel=1e-5)
    assert found.stderr["matrix"].shape == (2, 2)
    assert isinstance(found.problem.sizes, tuple)
    one = sd.fit(Coupled(), x, "matrix[0, 1]")
    assert one.problem.matrix.tolist() == [[-1.0, one.values["matrix[0, 1]"]], [-0.3, -0.7]]


def test_every_way_of_holding_the_data_gives_the_same_fit():
    x, _ = observed(Coupled())
    expected = sd.fit(Coupled(), x, "matrix").values["matrix"]
    table = pd.DataFrame({"remark": "fine", "flow": x[:, 1], "level": x[:, 0]}, pd.date_range("2020", periods=401))
    halves = [x[:151], x[150:]]
    indexed = pd.concat(dict(zip("ab", map(pd.DataFrame, halves), strict=True)))
    for data in x.tolist(), x[None], table, {"Flow": x[:, 1], "Level": x[:, 0]}, halves, indexed:
        assert_allclose(sd.fit(Coupled(), data, "matrix").values["matrix"], expected, rtol=1e-6)


def test_controls_may_begin_at_time_zero_or_with_the_data():
    expected = sd.fit(Linear(), STATES, NAMES, CONTROLS).log_likelihood
    by_row = np.concatenate([np.zeros(5), CONTROLS[:, 0], [7.0]])
    for controls in by_row, by_row[:-1], pd.Series(by_row), CONTROLS[None], CONTROLS[:, 0].tolist():
        assert sd.fit(Linear(), pd.Series(STATES[:, 0]), NAMES, controls).log_likelihood == pytest.approx(expected)


def test_parameters_that_act_only_together_are_named():
    problem = make(k=1.0, m=2.0, s=0.5, steps=400, drift=None)
    type(problem).drift = lambda self, t, x, u: -self.k / self.m * x
    type(problem).diffusion = lambda self, t, x, u: self.s
    with pytest.warns(RuntimeWarning, match="cannot tell k and m apart"):
        found = sd.fit(problem, observed(problem, 1.0)[0], ["k", "m", "s"])
    assert found.unidentified == [["k", "m"]]
    assert found.stderr["k"] == found.stderr["m"] == math.inf
    assert found.stderr["s"] == pytest.approx(found.values["s"] / math.sqrt(800))
    assert "not determined" in str(found)


@pytest.mark.parametrize("guess", [0.7, 3])
def test_a_delay_is_found_from_far_off(guess):
    found = sd.fit(Blood(delay=guess, loss=0.5, sigma=0.3), blood(1)[0], ["delay", "loss", "sigma"])
    assert abs(found.values["delay"] - 2) < 3 * found.stderr["delay"] < 0.1
    values, levels = found.profiles["delay"]
    assert values[levels.argmax()] == 2.0


def test_a_delay_between_two_steps_and_a_given_profile():
    x, u = observed(Linear(b=3.0, delay=0.44), shake=1.0)
    found = sd.fit(Linear(delay=0.2), x, [*NAMES, "delay"], u)
    assert abs(found.values["delay"] - 0.44) < 3 * found.stderr["delay"] < 0.04  # which rules out 0.4 and 0.5
    given = sd.fit(Linear(), x, NAMES, u, profile={"delay": [0.1, 0.44, 0.5]})
    assert given.values["delay"] == 0.44
    assert given.log_likelihood == pytest.approx(sd.fit(Linear(delay=0.44), x, NAMES, u).log_likelihood)


def test_a_periodic_control_leaves_a_delay_in_doubt():
    @dataclass
    class Late(sd.Problem):
        delay: float = 2.0
        horizon, steps = 200.0, 200

        def transition(self, t, x, u, noise):
            return u.lag(self.delay) + noise

    u = np.tile([5.0, 0, 0, 0, 0, 0, 0], 30)
    x = np.roll(u, 3) + np.random.default_rng(0).standard_normal(210)
    with pytest.warns(RuntimeWarning, match="For delay, 2 and 9 fit about as well"):
        assert sd.fit(Late(), x, "delay", u, bounds={"delay": (1, 12)}).stderr["delay"] > 3


def test_a_delay_that_counts_steps_stays_whole():
    @dataclass
    class Pipeline(sd.Problem):
        lead: int = 3
        horizon, steps = 200.0, 200

        def transition(self, t, x, u, noise):
            return 0.5 * x + sum(u.lag(k + 1) for k in range(self.lead)) + noise

    x, u = observed(Pipeline(5), shake=1.0)
    assert sd.fit(Pipeline(), x, "lead", u).problem == Pipeline(5)


@dataclass
class Price(sd.Problem):
    mu: float = 0.1
    sigma: float = 0.4
    horizon, steps = 100.0, 200

    def transition(self, t, x, u, noise):
        return x * np.exp(self.mu * 0.5 + self.sigma * noise)


def test_a_transition_that_is_not_linear_in_its_noise_gets_its_exact_density():
    x = observed(Price(), 1.0)[0][:, 0]
    returns, found = np.diff(np.log(x)), sd.fit(Price(0.0, 0.05), x, ["mu", "sigma"])
    assert_allclose([found.values["mu"], found.values["sigma"]], [2 * returns.mean(), 2**0.5 * returns.std()], 1e-6)
    assert found.stderr["mu"] == pytest.approx(2 * returns.std() / 200**0.5, rel=1e-4)
    exact = stats.lognorm.logpdf(x[1:], returns.std(), scale=x[:-1] * np.exp(returns.mean())).sum()
    assert found.log_likelihood == pytest.approx(exact)


@pytest.mark.parametrize("sine", [np.sin, math.sin])
def test_dynamics_that_depend_on_time_go_on_beyond_the_horizon(sine):
    @dataclass
    class Forced(sd.Problem):
        size: float = 2.0
        horizon: float = 20.0
        steps: int = 200

        def drift(self, t, x, u):
            return self.size * sine(t) - x.lag(0.3)

        def diffusion(self, t, x, u):
            return 0.3

    x, wave = observed(Forced())[0][:, 0], np.sin(0.1 * np.arange(200))
    expected = wave @ (np.diff(x[3:]) / 0.1 + x[:-4]) / (wave @ wave)
    assert sd.fit(Forced(0.0, 2.0, 20), x, "size").values["size"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="as if it began at time 0"):
        sd.fit(Forced(), x[3:], "size")


@dataclass
class Spring(sd.Problem):
    stiffness: float = 2.0
    speed: float = 1.0
    sigma: float = 0.5
    horizon, steps, state_dim, noise_dim, state_names = 20.0, 400, 3, 1, ("place", "pace", "echo")

    def drift(self, t, x, u):
        return [self.speed * x[1], -self.stiffness * x[0] - x[1], -x[2]]

    def diffusion(self, t, x, u):
        return self.sigma * np.array([0.0, 1.0, 0.5])


def test_components_without_noise_of_their_own_are_left_out():
    x, _ = observed(Spring(), 1.0)
    found = sd.fit(Spring(1.0, sigma=1.0), x, ["stiffness", "sigma"])
    expected = -x[:-1, 0] @ (np.diff(x[:, 1]) / 0.05 + x[:-1, 1]) / (x[:-1, 0] @ x[:-1, 0])
    assert found.values["stiffness"] == pytest.approx(expected)
    assert "leaves out place and echo" in found.notes[0]
    with pytest.raises(ValueError, match="speed acts only on components"):
        sd.fit(Spring(), x, ["speed", "sigma"])


def test_a_path_counts_until_it_stops_and_bounds_hold():
    class Ruin(Price):
        def stop(self, t, x, u):
            return x[0] > 20

    x = observed(Price(), 1.0)[0][:, 0]
    end = np.argmax(x > 20)
    x[end:] = x[end]
    found = sd.fit(Ruin(), x, ["mu", "sigma"], bounds={"sigma": (0.6, None)})
    assert found.values["mu"] == pytest.approx(2 * np.log(x[end]) / end, rel=1e-5)
    assert (found.values["sigma"], len(found.residuals)) == (0.6, end)


def test_members_of_a_population_are_fitted_together():
    @dataclass
    class Flock(sd.Problem):
        pull: float = 0.0
        horizon, steps, population = 5.0, 50, 4

        def drift(self, t, x, u):
            return self.pull * (sd.mean(x) - x)

        def diffusion(self, t, x, u):
            return 1.0

    x = np.random.default_rng(0).normal(0, 0.3, (3, 4, 51)).cumsum(axis=-1)
    distance = (x.mean(axis=1, keepdims=True) - x)[..., :-1]
    expected = np.sum(distance * np.diff(x)) / np.sum(0.1 * distance**2)
    assert sd.fit(Flock(), x.reshape(12, 51, 1), "pull").values["pull"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="whole populations of 4"):
        sd.fit(Flock(), x.reshape(12, 51, 1)[:6], "pull")


def test_a_model_that_does_not_fit_says_so():
    assert "times the size of its noise" in sd.fit(Linear(), 100 * STATES, ["a", "gain"], CONTROLS).notes[-1]


class Clipped(Price):
    def transition(self, t, x, u, noise):
        return np.maximum(0.5 * x + self.mu + self.sigma * noise, 0.0)


class OwnNoise(Linear):
    def noise(self, rng, paths):
        return rng.poisson(1.0, (paths, self.steps))


@pytest.mark.parametrize(
    ("problem", "data", "names", "controls", "message"),
    [
        (Linear(), STATES, "sigam", None, "Did you mean 'sigma'"),
        (Linear(), STATES, "steps", None, "is a setting"),
        (Linear(), STATES, ["a", "a"], None, "named twice"),
        (Linear(), STATES, [], None, "from 1 to"),
        (Linear(), STATES, "price", CONTROLS, "no effect on the dynamics"),
        (Linear(), STATES, "gain", None, "Pass the `controls`"),
        (Linear(), STATES.T, "a", None, "Transpose it"),
        (Linear(), STATES[:6], "a", None, "too few"),
        (Linear(), STATES[:9], NAMES, None, "too few rows to fit 4"),
        (Linear(), np.where(np.arange(306) == 9, np.nan, STATES[:, 0]), "a", None, "missing.*row 9"),
        (Linear(), STATES, "a", CONTROLS[:99], "controls has 99 rows"),
        (Linear(), STATES, "a", lambda t, x, u: 0, "not a policy"),
        (Linear(sigma=0.0), STATES, "a", None, "has no noise"),
        (Blood(), -blood(1)[0], "loss", None, "At row 20 of data"),
        (Price(), STATES + 0.01, "mu", None, "under any noise"),
        (Clipped(), observed(Clipped())[0], "mu", None, "clips its noise"),
        (Linear(b=sd.Random(stats.uniform())), STATES, "a", None, "read an sd.Random"),
        (Linear(price=sd.Random(stats.uniform())), STATES, "price", None, "only numbers can be fitted"),
        (OwnNoise(), STATES, "a", None, "its own `noise`"),
        (Coupled(), pd.DataFrame({"Flow": [1.0] * 9, "depth": 2.0}), "rho", None, "needs Level, Flow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_fitted_is_refused(problem, data, names, controls, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sd.fit(problem, data, names, controls)


def test_simulated_paths_go_straight_back_in():
    problem = replace(Linear(), horizon=3.0, steps=30)
    run = sd.simulate(problem, lambda t, x, u: np.sin(3 * t) - x, paths=200, threads=1)
    for data in np.concatenate([run.history[:, :-1], run.x], axis=1), run.x:
        found = sd.fit(replace(problem, a=0.0, gain=1.0), data, NAMES, run.u)
        assert all(abs(found.values[name] - getattr(problem, name)) < 3.5 * found.stderr[name] for name in NAMES)
