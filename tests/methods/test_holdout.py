"""Training with held-out data."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import sddenet as sd
from sddenet.cli.commands.train import train
from sddenet.methods.direct.resampling import independent_paths, observations_behind
from sddenet.model.traced import Model


@dataclass
class Trader(sd.Problem):
    """Trades on blocks of a series with this autocorrelation. The state is the last return and the profit."""

    series: int = 0
    size: int = 300
    memory: float = 0.0
    horizon: float = 20.0
    steps: int = 20

    state_dim, noise_dim, maximize = 2, 1, True

    def __post_init__(self):
        self._returns = np.random.default_rng(self.series).standard_normal(self.size)
        for k in range(1, self.size):
            self._returns[k] += self.memory * self._returns[k - 1]

    def noise(self, rng, paths):
        return self._returns[rng.integers(self.size - self.steps + 1, size=(paths, 1)) + np.arange(self.steps)]

    def observe(self, t, x, u):
        return x[0]

    def transition(self, t, x, u, noise):
        return [noise[0], x[1] + u[0] * noise[0] - u[0] ** 2 / 2]

    def terminal(self, x):
        return x[1] / self.steps


QUICK = {"test_paths": 4096, "threads": 1}


def test_a_gain_that_is_only_memory_is_not_reported():
    fooled = sd.train(Trader(), iterations=300, **QUICK)
    assert -fooled.constant.difference > 50 * fooled.constant.difference_stderr
    result = sd.train(Trader(), holdout=Trader(series=1), **QUICK)
    assert abs(result.constant.difference) < 1e-12
    assert abs(result.holdout_constant.difference) < 1e-12
    assert result.iterations == 800
    assert "held-out data: gain over best constant" in str(result)
    assert any("constant has taken its place" in note for note in result.notes)


def test_a_real_gain_is_kept_with_an_error_bar_that_covers_the_truth():
    result = sd.train(Trader(size=1000, memory=0.5), holdout=Trader(1, 1000, 0.5), **QUICK)
    truth = sd.evaluate(Trader(2, 100_000, 0.5), result.policy, paths=8192, threads=1).mean
    assert truth > 0.85 * (0.5**2 / (1 - 0.5**2) / 2) * 19 / 20
    others = np.array([Trader(k, 1000, 0.5)._returns for k in range(3, 403)])
    best = 0.5 * others[:, :-1]
    assert 0.7 < result.holdout.stderr / np.mean(best * others[:, 1:] - best**2 / 2, axis=1).std() < 1.4
    assert result.test.stderr < result.holdout.stderr / 5
    assert np.nanmax(result.curve["holdout"]) == pytest.approx(result.holdout.mean, abs=0.015)


@pytest.mark.slow
def test_a_chance_constraint_holds_beyond_the_training_data():
    class Careful(Trader):
        chance = 0.05

        def constraint(self, t, x):
            return x[1] + 1.5

    result = sd.train(Careful(0, 2000, 0.5), holdout=Careful(3, 4000, 0.5), iterations=200, **QUICK)
    truth = sd.evaluate(Careful(2, 100_000, 0.5), result.policy, paths=8192, threads=1)
    assert truth.violations < 0.1
    assert truth.mean > 0.08


def test_a_run_resumes_to_the_same_bits_and_only_with_its_holdout(tmp_path):
    problem, held, out = Trader(memory=0.5), Trader(1, memory=0.5), tmp_path / "run.h5"
    whole = sd.train(problem, holdout=held, iterations=200, **QUICK)
    sd.train(problem, holdout=held, iterations=200, out=out, callback=lambda point: point.iteration >= 100, **QUICK)
    with pytest.raises(ValueError, match="it had a holdout"):
        sd.train(problem, out=out, resume=True)
    with pytest.raises(ValueError, match="in the holdout, series was 1"):
        sd.train(problem, holdout=Trader(2, memory=0.5), out=out, resume=True)
    sd.train(problem, holdout=held, out=out, resume=True, threads=1)
    saved = sd.load(out)
    assert_array_equal(saved.policy.flat_weights(), whole.policy.flat_weights())
    assert_array_equal(saved.curve["holdout"], whole.curve["holdout"])
    assert (saved.holdout, saved.holdout_constant) == (whole.holdout, whole.holdout_constant)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": np.zeros(9)}, "same problem made with other data"),
        ({"holdout": Trader()}, "holds nothing out"),
        ({"holdout": Trader(1, steps=10)}, "differs from the problem in its steps"),
        ({"holdout": Trader(1), "method": "hybrid"}, "Only the global method"),
    ],
)
def test_a_holdout_that_is_none_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sd.train(Trader(), **options)


def test_the_command_takes_the_values_that_change_the_data(tmp_path):
    words = f"--problem {__file__}:Trader --set memory=0.5 --holdout series=3 --iterations 50 --test-paths 512"
    done = CliRunner().invoke(train, [*words.split(), "--threads", "1", "--json", "--out", str(tmp_path / "run.h5")])
    assert json.loads(done.stdout)["holdout"]["gain_over_constant"] > 0.05
    held = sd.load(tmp_path / "run.h5").problem["holdout"]["parameters"]
    assert (held["series"], held["memory"]) == (3, 0.5)


@pytest.mark.parametrize("size", [200, 5000, 1_000_000])
def test_the_size_of_resampled_data_is_found(size):
    rng = np.random.default_rng(0)
    data = rng.standard_normal(size) * (rng.random(size) > 0.1)
    assert 0.75 < observations_behind(rng.choice(data, 2**18)) / size < 1.35


def test_paths_are_counted_by_the_observations_that_they_use():
    assert independent_paths(Model(Trader(1, 1000)), Model(Trader())) == pytest.approx(50, rel=0.1)
    assert observations_behind(np.random.default_rng(0).standard_normal(2**16)) == np.inf
