"""Traced draws: which methods are traced, that their laws are NumPy's, and that the kernel runs them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
from composed_cases import Curved
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import sddenet as sd
from sddenet.engine.drawing import ON_CPU
from sddenet.model import laws
from sddenet.model.sampling import COUNTED_PATHS, Sampler, Supply
from sddenet.model.traced import Model
from sddenet.tracing.draws import functions

KERNEL, STEPS = Supply(ON_CPU), 4
SERIES = np.random.default_rng(0).normal(size=(50, 2)) ** 3
PATHS = np.random.default_rng(1).normal(size=(30, STEPS, 2))
COVARIANCE = np.array([[2.0, -0.9], [-0.9, 0.5]])


@dataclass
class Noisy(sd.Problem):
    draw: Any
    horizon: float = 1.0
    steps: int = STEPS
    state_dim = 2

    def noise(self, rng, paths):
        return self.draw(rng, (paths, STEPS, 2))

    def diffusion(self, t, x, u):
        return 1.0

    def running(self, t, x, u):
        return x @ x + u @ u


def sampler(problem, **options):
    return Sampler(Model(problem), 0, "train", "float64", **{"traced": True} | options)


def walk(rng, shape):
    x = np.empty(shape)
    x[:, 0] = rng.uniform(1, 2, (shape[0], 2))
    for k in range(1, STEPS):
        x[:, k] = x[:, k - 1] * (1 + 0.3 * rng.standard_normal((shape[0], 2)))
    return x


def jumps(rng, shape):
    total = np.zeros(shape)
    total += rng.normal(0, 0.1, shape)
    total[rng.random(shape) < 0.2] = 3.0
    return total


def blocks(rng, shape):
    return SERIES[(rng.integers(len(SERIES), size=(shape[0], 1)) + np.arange(STEPS)) % len(SERIES)]


TRACED = {
    "normal": lambda rng, shape: rng.normal([1, -2], [0.5, 3], shape),
    "uniform": lambda rng, shape: rng.uniform(-1, [0, 5], shape),
    "lognormal": lambda rng, shape: rng.lognormal(0.1, 0.5, shape),
    "exponential": lambda rng, shape: rng.exponential(2.0, shape) - rng.standard_exponential(shape),
    "laplace": lambda rng, shape: rng.laplace(1, 2, shape),
    "student": lambda rng, shape: rng.standard_t([3, 1], shape),
    "correlated": lambda rng, shape: rng.multivariate_normal([0, 1], COVARIANCE, shape[:2]),
    "cholesky": lambda rng, shape: rng.standard_normal(shape) @ np.linalg.cholesky(COVARIANCE).T,
    "integers": lambda rng, shape: rng.integers(-2, [1, 4], shape, endpoint=True),
    "choice": lambda rng, shape: rng.choice([-1.0, 0.0, 2.0, 5.0], shape, p=[0.2, 0, 0.7, 0.1]) + rng.choice(3, shape),
    "rows": lambda rng, shape: rng.choice(SERIES, shape[:2]),
    "poisson": lambda rng, shape: rng.poisson([0.05, 40], shape),
    "large poisson": lambda rng, shape: rng.poisson(3000, shape),
    "mixed poisson": lambda rng, shape: rng.poisson(rng.uniform(0, 9, (shape[0], 1, 2)), shape),
    "binomial": lambda rng, shape: rng.binomial(20, 0.3, shape) * rng.binomial(1, [0.2, 0.9], shape),
    "sums": lambda rng, shape: rng.normal(size=shape).cumsum(axis=1) - rng.random(shape).max(axis=2, keepdims=True),
    "products": lambda rng, shape: np.cumprod(1 + 0.2 * rng.normal(size=(STEPS, 2, shape[0])), 0).transpose(2, 0, 1),
    "paths": lambda rng, shape: PATHS[rng.integers(len(PATHS), size=shape[0])],
    "two indices": lambda rng, shape: PATHS[..., ::-1][
        rng.integers(30, size=shape[:2]), rng.integers(4, size=shape[:2])
    ],
    "blocks": blocks,
    "quantiles": lambda rng, shape: np.interp(rng.random(shape), [0.1, 0.5, 0.9], [-3, 0, 1]),
    "walk": walk,
    "jumps": jumps,
}
CALLED = {
    "gamma": lambda rng, shape: rng.gamma(2.0, size=shape),
    "its own generator": lambda rng, shape: np.random.default_rng(rng.integers(2**30)).normal(size=shape),
    "the bits": lambda rng, shape: np.random.Generator(rng.bit_generator).normal(size=shape),
    "a slight mean over paths": lambda rng, shape: (z := rng.normal(size=shape)) - 1e-6 * z.mean(axis=0),
    "a branch on the paths": lambda rng, shape: rng.normal(size=shape) * (1 + (shape[0] > 1)),
    "a count of draws": lambda rng, shape: rng.normal(size=(*shape, 1 + rng.poisson(2))).sum(axis=-1),
    "an unbounded index": lambda rng, shape: SERIES[rng.poisson(3, shape[:2])],
    "an index from the end": lambda rng, shape: SERIES[rng.integers(-5, 5, shape[:2])],
    "an unbounded rate": lambda rng, shape: rng.poisson(rng.lognormal(size=shape)),
    "integers that can overflow": lambda rng, shape: rng.integers(127, size=shape, dtype=np.int8) + np.int8(2),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_law_is_numpys_and_the_kernel_runs_it(name):
    ours = sampler(Noisy(TRACED[name]))
    assert "noise" in ours.laws
    drawn = ours.draws(0, 20_000, supply=KERNEL).noise
    np.testing.assert_allclose(drawn[:300], ours.draws(0, 300).noise, rtol=1e-9, atol=1e-12)
    real = TRACED[name](np.random.default_rng(0), (20_000, STEPS, 2))
    mix = np.random.default_rng(1).normal(size=(STEPS, 2))  # which shows the dependence among the numbers
    for view in lambda x: x[:, 0, 0], lambda x: x[:, -1, 1], lambda x: (x * mix).sum(axis=(1, 2)).round(9):
        assert stats.ks_2samp(view(drawn), view(real), method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("name", CALLED)
def test_any_other_method_is_called(name, monkeypatch):
    monkeypatch.setattr(sd.model.sampling, "check_independence", lambda *arguments: None)
    problem = Noisy(CALLED[name])
    assert not sampler(problem).laws
    np.testing.assert_array_equal(*(sampler(problem, traced=traced).draws(0, 9).noise for traced in (True, False)))


def test_a_fault_of_the_tracer_is_caught(monkeypatch):
    monkeypatch.setitem(laws.DRAWING, "cumprod", functions.DRAWING["cumsum"])
    assert not sampler(Noisy(TRACED["products"])).laws


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng, shape: rng.normal(0, -1.0, shape), "scale < 0"),
        (lambda rng, shape: SERIES[rng.integers(len(SERIES) + 1, size=shape[:2])], "out of bounds"),
        (lambda rng, shape: np.log(rng.normal(4, 1, shape)), "holds nan"),
    ],
)
def test_a_mistake_is_still_reported(draw, message):
    with pytest.raises(ValueError, match=message):
        sampler(Noisy(draw)).draws(0, 100_000, supply=KERNEL)


def test_tracing_leaves_the_problem_as_it_was():
    class Keeping(Noisy):
        def noise(self, rng, paths):
            self.latest = self.notes["latest"] = rng.normal(size=(paths, STEPS, 2))
            return self.latest

    problem = Keeping(None)
    problem.notes = {}
    assert not sampler(problem).laws
    assert type(problem.latest) is type(problem.notes["latest"]) is np.ndarray


def test_data_are_found_on_the_problem_and_through_super():
    class Stored(Noisy):
        def noise(self, rng, paths):
            return self.rows(rng, paths) + super().noise(rng, paths)

        def rows(self, rng, paths):
            return np.diff(np.asarray(self.data["prices"]), axis=0)[rng.integers(49, size=(paths, STEPS))]

    problem = Stored(TRACED["normal"])
    problem.data = {"prices": SERIES.tolist()}
    assert "noise" in sampler(problem).laws


@pytest.mark.parametrize("name", sd.problems.BUILT_IN)
def test_the_built_in_histories_are_traced_for_training_alone(name):
    problem = sd.problems.BUILT_IN[name]()
    assert "history" in sampler(problem, traced=None, even=True).laws
    assert not sampler(problem, traced=None).laws


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 5000)), min_size=1, max_size=4))
def test_a_path_depends_only_on_its_number(requests):
    ours = sampler(Noisy(TRACED["sums"]))
    whole = sampler(Noisy(TRACED["sums"])).draws(0, 14_000, supply=KERNEL).noise
    for first, count in requests:
        np.testing.assert_array_equal(ours.draws(first, count, supply=KERNEL).noise, whole[first : first + count])


def test_paths_do_not_repeat_in_a_long_run():
    ours = sampler(Noisy(TRACED["normal"]))
    drawn = [ours.draws(0, 8, iteration, COUNTED_PATHS, KERNEL).noise for iteration in range(6)]
    assert len(np.unique(drawn)) == np.size(drawn)


@dataclass
class Started(Curved):
    start: Any = field(default_factory=lambda: sd.Random(stats.norm(3, 2)))
    gain: Any = field(default_factory=lambda: sd.Random(stats.uniform(1, 1)))


@pytest.mark.parametrize(("start", "traced"), [(stats.norm(3, 2), 2), (stats.randint(0, 9), 2), (stats.gamma(2), 0)])
def test_a_history_reads_its_own_paths_parameters(start, traced):
    ours = sampler(Started(start=sd.Random(start)))
    assert len(ours.laws) == traced
    draws = ours.draws(0, 4000, supply=KERNEL)
    values = ours.model.family.by_name(draws.parameters)
    assert stats.ks_2samp(values["start"], start.rvs(4000, random_state=0), method="asymp").pvalue > 1e-4
    assert stats.kstest(10 * (draws.history[:, -1, 0] - values["start"]), "norm").pvalue > 1e-4
    assert abs(np.corrcoef(values["start"], values["target"][:, 0])[0, 1]) < 0.06


def test_a_called_history_reads_traced_parameters():
    class Skewed(Started):
        def history(self, t, rng, paths):
            return self.start + 1e-3 * rng.gamma(2.0, size=(paths, len(t), 1))

    ours = sampler(Skewed())
    draws = ours.draws(0, 4000, supply=KERNEL)
    assert list(ours.laws) == ["parameters"]
    np.testing.assert_allclose(draws.history[:, 0, 0], ours.model.family.by_name(draws.parameters)["start"], atol=0.03)
