"""Sensitivities, against central differences of `evaluate` on the same paths, and closed forms."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytest
from composed_cases import Crowd, Curved, Woven, random_policy
from scipy import stats

import sddenet as sd

pytestmark = pytest.mark.filterwarnings("ignore::sddenet.support.errors.OutOfRangeWarning")


@dataclass
class Tangled(sd.Problem):
    """Parameters enter every method, every kind of delay term, the history, the noise and a derived value."""

    horizon: float = 0.5
    steps: int = 5
    rate: float = 0.4
    start: Any = (0.5, -0.2)
    spread: float = 0.3
    mix: Any = field(default_factory=lambda: np.array([[0.3, -0.2], [0.1, 0.4]]))
    earlier: float = 0.2
    jitter: float = 0.3
    unused: int = 3
    state_dim = 2
    history_length = 0.3

    def __post_init__(self):
        if self.rate <= 0:
            raise ValueError("rate must be positive")
        self.squared = self.rate**2

    def history(self, t, rng, paths):
        return (
            np.asarray(self.start) + rng.normal(0.0, self.spread, (paths, len(t), 2)) * np.exp(self.rate * t)[:, None]
        )

    def control_history(self, t):
        return self.earlier * math.cos(t)

    def noise(self, rng, paths):
        return self.jitter * rng.normal(size=(paths, self.steps, 2))

    def drift(self, t, x, u):
        past = (
            x.lag(0.2)
            + x.memory(self.rate, 0.2)
            - x.memory(5 * self.rate)
            + np.sin(self.rate * x).lag(0.15)
            + x.weighted([0.2, 0.3])
        )
        return self.mix @ x + 0.3 * past + u + u.lag(0.2) + u.memory(1.0, 0.2)

    def diffusion(self, t, x, u):
        return self.mix.T + 0.1 * np.outer(x, x)

    def running(self, t, x, u):
        return np.exp(-self.rate * t) * (x @ x + self.squared * u[0] ** 2)

    def terminal(self, x):
        return np.sum(np.cos(self.rate * x.lag(0.1)))


def differences(problem, policy, name, **settings):
    value = np.asarray(getattr(problem, name), float)
    found = np.zeros(value.shape)
    for index in np.ndindex(value.shape):
        bump = np.zeros(value.shape)
        bump[index] = 1e-6
        ends = [
            sd.evaluate(replace(problem, **{name: (value + s * bump)[()]}), policy, **settings).mean for s in (1, -1)
        ]
        found[index] = (ends[0] - ends[1]) / 2e-6
    return found


def assert_matches(problem, policy, names, method="adjoint", **settings):
    found = sd.sensitivities(problem, policy, names, **settings)
    for name in names:
        np.testing.assert_allclose(
            found[name].mean, differences(problem, policy, name, **settings), rtol=1e-6, atol=1e-8
        )
        assert found[name].method == method


NAMES = ["rate", "start", "spread", "mix", "earlier", "jitter", "unused"]


@pytest.mark.parametrize(
    ("network", "risk"),
    [
        (sd.LSTM(3), None),
        (sd.MLP((4,), activation="tanh"), "cvar:0.9"),
        pytest.param(sd.GRU(2), "entropic:0.5", marks=pytest.mark.slow),
        pytest.param(None, "meanvariance:0.3", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_they_match_central_differences(network, risk):
    policy = (
        random_policy(Tangled(), network) if network else lambda t, x, u: np.tanh(x[0] - x.lag(0.3)[1] + u.lag(0.1))
    )
    assert_matches(Tangled(), policy, NAMES, paths=203, risk=risk)


@pytest.mark.slow
def test_a_network_that_reads_the_history_directly_gets_differences():
    assert_matches(Tangled(), random_policy(Tangled(), sd.LSTM(3, plain=True)), ["start"], "differences", paths=20)


def test_through_an_operator_to_its_curve():
    member = Curved(target=np.linspace(-1, 1, 5) ** 3, start=0.3)
    assert_matches(member, random_policy(Curved(), Woven()), ["target", "start"], paths=40, antithetic=True)


@pytest.mark.slow
def test_through_a_population():
    assert_matches(Crowd(), random_policy(Crowd(), sd.LSTM(2)), ["pull"], paths=60)
    assert_matches(Crowd(), 0.3, ["pull"], "differences", paths=60, risk="entropic:0.2")


@dataclass
class Option(sd.Problem):
    spot: float = 1.0
    strike: Any = 1.05
    sigma: float = 0.2
    horizon, steps, maximize = 1.0, 1, True

    def history(self, t, rng, paths):
        return self.spot

    def transition(self, t, x, u, noise):
        return x * np.exp(self.sigma * noise - self.sigma**2 / 2)

    def terminal(self, x):
        return np.where(x > self.strike, x - self.strike, 0.0)


class Digital(Option):
    def terminal(self, x):
        return np.where(x > self.strike, 1.0, 0.0)


D2 = -math.log(1.05) / 0.2 - 0.1


def test_a_calls_greeks_are_black_and_scholes():
    found = sd.sensitivities(Option(), None, ["spot", "strike", "sigma"])
    exact = {"spot": stats.norm.cdf(D2 + 0.2), "strike": -stats.norm.cdf(D2), "sigma": stats.norm.pdf(D2 + 0.2)}
    for name, value in exact.items():
        assert (found[name].mean, found[name].method) == (pytest.approx(value, abs=3 * found[name].stderr), "adjoint")
        assert found[name].stderr < 0.01 * abs(value)


def test_a_jump_is_not_left_out():
    found = sd.sensitivities(Digital(), None, ["spot", "strike"])
    for name, value in {"spot": stats.norm.pdf(D2) / 0.2, "strike": -stats.norm.pdf(D2) / 0.21}.items():
        assert found[name].mean == pytest.approx(value, abs=3 * found[name].stderr)
        assert found[name].stderr < 0.03 * abs(value)
    assert "by differences" in str(found)


def test_nor_is_one_that_few_paths_are_near():
    class Bonus(Option):
        def terminal(self, x):
            return 3 * x + np.where(x > 1.5, 1.0, 0.0)

    assert sd.sensitivities(Bonus(), None, "sigma", paths=4096)["sigma"].method == "differences"


def test_nor_is_a_count_whose_rate_moves():
    class Claims(Option):
        def noise(self, rng, paths):
            return (rng.random((paths, 1)) < self.spot / 4) * 1.0

        def transition(self, t, x, u, noise):
            return noise

        def terminal(self, x):
            return x

    found = sd.sensitivities(Claims(), None, "spot")["spot"]
    assert found.mean == pytest.approx(0.25, abs=3 * found.stderr)
    assert found.stderr < 0.01


@pytest.mark.parametrize("risk", [None, "cvar:0.8", "entropic:3", "meanvariance:5"])
def test_error_bars_are_the_spread_over_seeds(risk):
    runs = [
        sd.sensitivities(Option(strike=0.3), None, "sigma", paths=2000, seed=seed, risk=risk)["sigma"]
        for seed in range(40)
    ]
    assert np.std([run.mean for run in runs]) == pytest.approx(np.nanmean([run.stderr for run in runs]), rel=0.3)


def test_a_random_parameter_is_shifted_as_a_whole():
    found = sd.sensitivities(Option(strike=sd.Random(stats.uniform(1.04, 0.02))), None, "strike")["strike"]
    assert found.mean == pytest.approx(-stats.norm.cdf(D2), abs=3 * found.stderr)


class Folded(Option):
    def running(self, t, x, u):
        return math.exp(self.sigma) + (1.0 if self.spot > 1 else 0.0)


@pytest.mark.parametrize(
    ("problem", "names", "message"),
    [
        (Folded(), "sigma", r"line \d+, in running: .*Use np.exp"),
        (Folded(), "spot", r"line \d+, in running: .*Use np.where"),
        (Option(), "steps", "steps cannot vary"),
        (Option(), "sgima", "Did you mean 'sigma'"),
        (Option(), "maximize", "has no derivative"),
        (Option(), [], "at least one"),
    ],
)
def test_mistakes_are_explained(problem, names, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sd.sensitivities(problem, None, names)
