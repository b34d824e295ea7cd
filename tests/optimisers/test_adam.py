from types import ModuleType

import numpy as np
import pytest

from sddenet.optimisers.adam import CLIP, Adam

GRADIENTS = np.random.default_rng(0).normal(size=(20, 7))


class OnDevice(np.ndarray):
    """Like a CuPy array, it gives 0-d arrays for scalars; reading one back, which would wait for the GPU, fails."""

    def __getitem__(self, key):
        return np.asarray(super().__getitem__(key)).view(OnDevice)

    def __bool__(self):
        raise AssertionError("the host waited for the device")


def _keeps_on_device(function):
    return lambda *args, **options: np.asarray(function(*args, **options)).view(OnDevice)


DEVICE = ModuleType("cupy")
vars(DEVICE).update({name: _keeps_on_device(f) for name, f in vars(np).items() if callable(f)})


def descend(gradients, xp=np, **settings):
    adam = Adam(xp, xp.zeros(7), **settings)
    for gradient in gradients:
        with np.errstate(all="ignore"):
            adam.prepare(0.01)
            adam.step(xp.array(gradient), 0.5, xp.array(0.0))
    return np.array(adam.weights.tolist()), adam.skipped.tolist()


def test_it_follows_the_published_algorithm():
    weights, mean, square = np.zeros((3, 7))
    for t, gradient in enumerate(GRADIENTS / 2, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weights = weights - 0.01 * mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
    np.testing.assert_allclose(descend(GRADIENTS)[0], weights, rtol=1e-12)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_clipping_makes_units_irrelevant(unit):
    np.testing.assert_allclose(descend(GRADIENTS * unit, clip=True)[0], descend(GRADIENTS, clip=True)[0], rtol=1e-9)


def test_a_spike_counts_for_no_more_than_the_clip():
    large, huge = (descend([*GRADIENTS, GRADIENTS[0] * size, *GRADIENTS], clip=True)[0] for size in (5 * CLIP, 1e9))
    np.testing.assert_allclose(large, huge, rtol=1e-9)


@pytest.mark.parametrize("clip", [False, True])
def test_a_device_takes_the_same_steps_without_waiting(clip):
    gradients = [*GRADIENTS, np.full(7, np.nan), *GRADIENTS]
    (ours, skipped), (theirs, _) = (descend(gradients, xp, clip=clip) for xp in (DEVICE, np))
    assert skipped == 1
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, equal_nan=False)


@pytest.mark.parametrize("clip", [False, True])
def test_a_gpu_takes_the_same_steps(gpu, clip):
    import cupy

    gradients = [*GRADIENTS, np.full(7, np.nan), GRADIENTS[0] * 1e4, *GRADIENTS]
    (ours, skipped), (theirs, _) = (descend(gradients, xp, clip=clip) for xp in (cupy, np))
    assert skipped == 1
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, equal_nan=False)
