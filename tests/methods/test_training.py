"""The default recipe, with nothing tuned, against optima that are known."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import sddenet as sd

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(file, name):
    return runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]


def train(problem, policy=None, **settings):
    return sd.train(problem, policy, device="cpu", threads=1, **settings)


@pytest.mark.parametrize(("problem", "gap"), [(sd.problems.Portfolio, 5e-5), (sd.problems.Consumption, 1e-4)])
def test_the_papers_problems(problem, gap):
    result = train(problem())
    assert abs(result.test.gap) < gap
    assert result.levelled_off
    constant = result.constant  # a few of its paths may break the constraint, which leaves no paired error bar
    error = constant.stderr + result.test.stderr if constant.violations else constant.difference_stderr
    assert constant.difference + constant.penalty < -5 * error


@pytest.mark.slow
def test_lq_beats_its_closed_form():
    problem = sd.problems.LinearQuadratic(dim=3)
    result = train(problem, test_paths=8192)
    assert 0 < result.test.gap < 1e-3
    assert sd.evaluate(problem, result.policy, reference=problem.closed_form, paths=8192, device="cpu").gap < 0


@pytest.mark.parametrize("network", [sd.MLP(), sd.GRU(), sd.PeepholeLSTM()], ids=lambda network: network.kind)
@pytest.mark.slow
def test_every_network_learns(network):
    assert train(sd.problems.Consumption(), network, iterations=2000, test_paths=8192).test.gap < 1e-3


@pytest.mark.parametrize(("delay", "optimum"), [(0, 0.688092), (0.25, 0.744066), (0.5, 0.795278), (1, 0.888889)])
@pytest.mark.slow
def test_markowitz(delay, optimum):
    problem = example("markowitz", "Markowitz")(delay=delay)
    assert 1 / problem.q()[0] == pytest.approx(optimum, abs=1e-6)
    test = train(problem, test_paths=2**19 if delay == 0 else None).test  # its costs have heavy tails
    assert test.reference.mean == pytest.approx(optimum, abs=4 * test.reference.stderr)
    assert test.gap < 1e-3


def test_advertising():
    result = train(example("advertising", "Advertising")(sigma=0.0), test_paths=2)
    assert result.test.reference.mean == pytest.approx(1.225568, abs=1e-6)
    assert 0 <= result.test.gap < 1e-3
    assert result.samples["u"].min() >= 0


@pytest.mark.slow
def test_inventory():
    problem = example("inventory", "Inventory")()
    steady = problem.terminal(sd.simulate(problem, problem.solution, paths=20_000, device="cpu").x[:, -1])
    assert steady.mean() == pytest.approx(6.2788, abs=4 * steady.std() / 20_000**0.5)
    assert train(problem).test.gap < 1e-2


@pytest.mark.parametrize(("cost", "optimum"), [(1e-3, 0.023701), (1e-2, 0.027855)])
@pytest.mark.slow
def test_entropic_hedging(cost, optimum):
    problem, risk = example("hedging", "Hedging")(cost=cost), sd.Entropic(10)
    policy = train(problem, risk=risk).policy
    price = sd.evaluate(problem, policy, risk=risk, reference=problem.whalley_wilmott, paths=2**20, device="cpu")
    assert price.mean == pytest.approx(optimum, rel=5e-3)
    assert price.reference.difference < -3 * price.reference.difference_stderr


def test_cvar_hedging_beats_the_delta_hedge():
    result = train(example("hedging", "Hedging")(cost=0.0), risk=sd.CVaR(0.95), iterations=3000)
    assert 0.0225646 < result.test.mean < 0.03263  # the Black-Scholes price, and the delta hedge's CVaR


@dataclass
class Terminal(sd.Problem):
    """Mean-variance investment, with a known optimum."""

    bonus: float = 0.0
    horizon, steps, maximize = 1.0, 20, True

    def history(self, t, rng, paths):
        return 1.0

    def drift(self, t, x, u):
        return 0.15 * u

    def diffusion(self, t, x, u):
        return 0.35 * u

    def terminal(self, x):
        return x + self.bonus

    def solution(self, t, x, u):
        growth = (1 + 0.15**2 / 0.35**2 / 20) ** 20
        return 0.15 / (0.35**2 + 0.15**2 / 20) * (1 + growth / 2 - x)


@pytest.mark.parametrize("bonus", [0.0, 1000.0])
def test_mean_variance_is_right_for_maximisation_and_ignores_a_shift(bonus):
    test = train(Terminal(bonus), risk=sd.MeanVariance(1.0)).test
    assert test.reference.mean - bonus == pytest.approx(1.0501541, abs=4 * test.reference.stderr)
    assert abs(test.reference.difference) < 2e-4


@pytest.mark.parametrize("units", [(1, 1, 1), (1e3, 1e-3, 1e3), (1e-3, 1e3, 1e-3)])
@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.slow
def test_random_delayed_lq_in_any_units(seed, units):
    test = train(example("delayed_lq", "DelayedLQ")(seed, *units), test_paths=8192).test
    assert -3 * test.gap_stderr < test.gap < 5e-3


@dataclass
class Thermostat(sd.Problem):
    """The best control is 1000 + (0.5 - x): far from zero, and within bounds that hardly matter."""

    control_bounds: tuple = (-np.inf, np.inf)
    horizon, steps = 1.0, 10

    def diffusion(self, t, x, u):
        return 1.0

    def running(self, t, x, u):
        return 1 + (u - 1000.5 + x) ** 2


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf), (-1e7, 1e7), (-np.inf, 1010)])
def test_a_control_far_from_zero(bounds):
    assert train(Thermostat(bounds), test_paths=4096).test.mean == pytest.approx(1.0, abs=1e-3)


def test_training_goes_on_from_a_trained_policy():
    problem = sd.problems.Consumption()
    first = train(problem, iterations=300, test_paths=4096)
    assert train(problem, first.policy, iterations=600, test_paths=4096).test.gap < first.test.gap / 2
