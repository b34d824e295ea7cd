"""What the tests of value networks share."""

import dataclasses

import numpy as np

import sddenet as sd
from sddenet.engine.device import Device
from sddenet.methods.fitting import Fitter, map_rows
from sddenet.methods.pde.backward import Backward
from sddenet.methods.pde.networks import resolved_network
from sddenet.methods.pde.paths import forward_paths
from sddenet.model.pde import Equation
from sddenet.policies.feedforward import Feedforward

CPU = Device("cpu", "cpu", 1)


def solve(pde, network, *args, **settings):
    return sd.solve(pde, *args, network=network, device="cpu", threads=1, **settings)


def random_step(pde, network, size=0.4, seed=0):
    """The fit of a backward scheme's step, and a network for it with random weights."""
    equation, rng = Equation(pde), np.random.default_rng(seed)
    fitter, paths = Fitter(CPU, "float64", 8, 0), forward_paths(equation, 256, 0, CPU, "float64")
    backward = Backward(equation, "dbdp1", "trapezoid", fitter, paths, 1)
    policy = backward.first_network(resolved_network(equation, network).sloped())
    policy = policy.with_weights(size * rng.standard_normal(policy.parameter_count))
    problem = backward.step_problem(1, policy, None, scale=1.0)
    return problem, dataclasses.replace(policy, state_dim=problem.state_dim)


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
