"""Even noise: each path is a Brownian motion, and together they integrate better than independent ones."""

import numpy as np
import pytest
from helpers import make
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.policy import constant_policy


def recorder(steps, noises, device="cpu", dtype="float64"):
    """Gives increments of variance one, as (paths, steps × noises)."""
    model = Model(make(horizon=float(steps), steps=steps, state_dim=noises, diffusion=lambda t, x, u: 1.0))
    engine = new_engine(model, constant_policy(model), choose_device(device, 1), dtype, 64)

    def noise(seed, paths, iteration=0, even=True, paired=False):
        sampler = Sampler(model, seed, "train", dtype, paired=paired, even=even)
        parts = engine.recordings(sampler, range(paths), iteration, paths)
        return np.concatenate([part.noise.reshape(len(part.noise), -1).copy() for part in parts])

    return noise


@pytest.mark.parametrize(("steps", "noises"), [(1, 1), (2, 3), (13, 1), (16, 2), (37, 3)])
def test_increments_are_standard_normal_and_uncorrelated(steps, noises):
    drawn = recorder(steps, noises)(0, 2**14)
    assert abs(np.atleast_2d(np.cov(drawn.T)) - np.eye(steps * noises)).max() < 5 * (2 / len(drawn)) ** 0.5
    assert min(stats.kstest(column, "norm").pvalue for column in drawn.T) > 1e-4


def test_one_path_is_brownian_over_seeds():
    noise = recorder(5, 1)
    drawn = np.array([noise(seed, 4)[3] for seed in range(1000)])
    assert abs(np.cov(drawn.T) - np.eye(5)).max() < 0.2
    assert stats.kstest(drawn.ravel(), "norm").pvalue > 1e-3


def test_an_asian_option_has_a_fraction_of_the_error():
    noise = recorder(20, 1)

    def error(even):
        paths = (noise(seed, 1024, even=even).cumsum(axis=1) for seed in range(30))
        return np.std([np.maximum(np.exp(0.05 * path).mean(axis=1) - 1, 0).mean() for path in paths])

    assert error(True) < error(False) / 3


def test_iterations_go_on_along_one_lattice_and_pairs_are_opposite():
    noise = recorder(7, 2)
    whole = noise(0, 96, paired=True)
    assert_array_equal(np.vstack([noise(0, 32, iteration, paired=True) for iteration in range(3)]), whole)
    assert_array_equal(whole[::2], -whole[1::2])
    assert_allclose(recorder(7, 2, dtype="float32")(0, 96, paired=True), whole, atol=2e-5)


@pytest.mark.usefixtures("simulator")
def test_the_cuda_build_draws_the_same():
    assert_allclose(recorder(11, 3, "cuda")(0, 3), recorder(11, 3)(0, 3), atol=1e-12)
