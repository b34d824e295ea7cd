"""What the tests of value networks share."""

import numpy as np

import sddenet as sd
from sddenet.engine.device import Device
from sddenet.methods.fitting import Fitter, OneStep, map_rows
from sddenet.policies.feedforward import Feedforward

CPU = Device("cpu", "cpu", 1)


def random_fit(network, dim, size=0.4, seed=0):
    """A loss that reads a value and its gradient, and the network's sloped twin with random weights."""
    rng = np.random.default_rng(seed)
    points = rng.normal(rng.normal(size=dim), rng.uniform(0.5, 2.0, dim), (64, dim))
    problem = OneStep(points, dim, lambda x, outputs, noise: (outputs[0] + outputs[1:] @ (x + noise)) ** 2)
    policy = Fitter(CPU, "float64", 8, 0).network(problem, network.sloped(), points, points[:, 0])
    return problem, policy.with_weights(size * rng.standard_normal(policy.parameter_count))


def differences(function, x):
    """Along a last axis."""
    moves = 1e-6 * np.eye(x.shape[-1])
    return np.stack([(function(x + move) - function(x - move)) / 2e-6 for move in moves], axis=-1)


def check_derivatives(problem, policy):
    """The weights' gradient, and the kernels' value, gradient and Hessian, against central differences."""
    assert sd.gradcheck(problem, policy, device="cpu").error < 1e-6
    paths, frozen = sd.simulate(problem, policy, paths=5, device="cpu"), Feedforward(policy)
    x, outputs, dim = paths.x[:, 0], paths.u[:, 0], problem.state_dim
    np.testing.assert_allclose(outputs, np.column_stack([frozen.value(x), differences(frozen.value, x)]), atol=1e-7)
    hessians = map_rows(x, frozen.hessian, dim**2, CPU).reshape(-1, dim, dim)
    np.testing.assert_allclose(hessians, differences(frozen.gradient, x), atol=1e-7)
