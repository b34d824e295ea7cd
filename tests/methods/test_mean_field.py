"""Training on populations, against exact answers."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import integrate, stats

import sddenet as sd
from bench.accuracy.populations import MeanVariance
from examples.banks import Banks
from sddenet.cli.main import main
from sddenet.methods.direct import thinning
from sddenet.model.traced import Model
from sddenet.problems import SystemicRisk


def test_the_exact_values_are_the_known_ones():
    assert [Banks(population=n).value() for n in (16, 256, 4096)] == pytest.approx(
        [1.301978, 1.300242, 1.300133], abs=1e-6
    )
    assert SystemicRisk(population=10).value() == pytest.approx(0.9 * 0.395342, abs=1e-6)
    assert MeanVariance().value() == pytest.approx(-1.0501541, abs=1e-7)


def test_systemic_risk_tends_to_its_riccati_equation():
    def rate(t, y):
        return [(0.8 + 2 * y[0]) ** 2 / 2 + 1.2 * y[0] - 1.0, -y[0]]

    weight, noise = integrate.solve_ivp(rate, (1, 0), [1.0, 0.0], rtol=1e-9).y[:, -1]
    assert SystemicRisk(steps=20_000, population=10**6, spread=2.0).value() == pytest.approx(
        4 * weight + noise, rel=1e-4
    )


@pytest.mark.parametrize(
    "problem", [Banks(population=5), SystemicRisk(population=7, rho=0.6, spread=0.5)], ids=["banks", "risk"]
)
def test_a_solution_scores_its_exact_value(problem):
    found = sd.evaluate(problem, problem.solution, reference=None, paths=20_000 * problem.population)
    assert found.mean == pytest.approx(problem.value(), abs=3 * found.stderr)
    assert found.stderr < 0.004 * found.mean


@pytest.mark.slow
def test_banks_are_trained_on_few_and_saved_whole(tmp_path):
    problem = Banks(population=200)
    result = sd.train(problem, out=tmp_path / "banks.h5", test_paths=200 * 64)
    assert -3 * result.test.gap_stderr < result.test.gap < 0.002
    assert "populations of 64" in result.notes[0]
    loaded = sd.load(tmp_path / "banks.h5")
    again = sd.evaluate(problem, loaded.policy, paths=200 * 64, antithetic=True)
    assert (again.mean, again.stderr) == pytest.approx((result.test.mean, result.test.stderr), rel=1e-6)
    first = sd.simulate(problem, loaded.policy, paths=200).x
    np.testing.assert_allclose(loaded.samples["mean_x"][0], first.mean(axis=0), rtol=1e-9)
    axes = sd.plot(loaded, kind="population").axes[0]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), first.mean(axis=0)[:, 0], rtol=1e-9)
    assert sd.evaluate(Banks(population=11), loaded.policy, paths=11 * 512).gap < 0.003


@pytest.mark.slow
def test_a_run_resumes_to_the_same_bits(tmp_path):
    problem, settings = SystemicRisk(steps=5, population=130), {"iterations": 150, "test_paths": 520}
    whole = sd.train(problem, **settings)
    assert not sd.train(problem, out=tmp_path / "a.h5", callback=lambda at: at.iteration >= 50, **settings).finished
    resumed = sd.train(problem, out=tmp_path / "a.h5", resume=True)
    np.testing.assert_array_equal(resumed.policy.flat_weights(), whole.policy.flat_weights())


@dataclass
class Outbreak(sd.Problem):
    """One member in two hundred is ill, and any at all makes everyone pay, less what each spends on protection."""

    population: int = 200
    horizon, steps = 1.0, 1

    def history(self, t, rng, paths):
        return (rng.random((paths, 1, 1)) < 5e-3) * 1.0

    def running(self, t, x, u):
        return np.tanh(400 * sd.mean(x)) * (1 - u) + u**2 / 2 + 1


@pytest.mark.slow
def test_too_few_members_are_found_out():
    result = sd.train(Outbreak(), threads=1)
    assert not any("populations of" in note for note in result.notes)
    exposure = np.tanh(2 * np.arange(8))
    assert result.test.mean == pytest.approx(
        1 + stats.binom.pmf(range(8), 200, 5e-3) @ (exposure - exposure**2 / 2), abs=0.025
    )
    fixed = sd.train(Outbreak(), iterations=50)
    assert fixed.levelled_off is None
    assert any("behave unlike" in note for note in fixed.notes)


def test_a_problem_that_draws_only_its_own_size_is_not_thinned():
    class Listed(Outbreak):
        def history(self, t, rng, paths):
            return np.tile(np.linspace(0, 1, 200), paths // 200).reshape(paths, 1, 1)

    assert thinning.members_from(Model(Listed()), 64) == 200
    assert thinning.members_from(Model(Outbreak()), 64) == 64


@pytest.mark.slow
def test_the_command_line_trains_scores_and_differentiates(tmp_path):
    def run(*arguments):
        done = CliRunner().invoke(main, [*map(str, arguments), "--json"])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    file = tmp_path / "risk.h5"
    trained = run("train", "--problem", "systemic-risk", "--set", "population=16", "--set", "steps=10", "--out", file)
    assert trained["gap"] < 0.002
    assert run("evaluate", file)["objective"] == pytest.approx(trained["objective"], rel=1e-6)
    assert run("evaluate", file, "--set", "population=50")["gap"] < 0.002
    found = run("sensitivities", file, "--to", "sigma,c")["sensitivities"]["sigma"]
    assert found["mean"] == pytest.approx(
        2 * SystemicRisk(steps=10, population=16).value(), abs=3 * found["stderr"] + 0.002
    )
