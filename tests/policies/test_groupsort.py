import numpy as np
import pytest

import sddenet as sd


class Track(sd.Problem):
    """The best control is steepness * |x - 1|."""

    horizon, steps = 1.0, 2

    def __init__(self, steepness):
        self.steepness = steepness

    def history(self, t, rng, paths):
        return 1 + 30 * rng.normal(size=(paths, 1, 1))

    def running(self, t, x, u):
        return (u - self.steepness * abs(x - 1)) ** 2


def controls(problem, policy, x):
    return sd.simulate(problem, policy, history=x[:, None, None], device="cpu").u[:, 0, 0]


def trained(problem, lipschitz):
    network = sd.MLP((8, 8), activation="groupsort", lipschitz=lipschitz)
    return sd.train(problem, network, iterations=3000, test_paths=256, device="cpu").policy


def test_it_learns_the_absolute_value_within_the_bound():
    x, problem = np.linspace(-50, 50, 41), Track(1.0)
    np.testing.assert_allclose(controls(problem, trained(problem, 1.5), x), abs(x - 1), atol=0.5)


def test_the_bound_holds_against_a_steeper_target():
    x, problem = np.sort(np.random.default_rng(0).normal(size=4000)) * 60, Track(3.0)
    slopes = abs(np.diff(controls(problem, trained(problem, 0.5), x)) / np.diff(x))
    assert 0.4 < slopes.max() <= 0.5 * (1 + 1e-6)


def test_its_adjoint_and_its_controller():
    problem, network = sd.problems.Consumption(), sd.MLP((6, 4), activation="groupsort")
    assert sd.gradcheck(problem, network, device="cpu").error < 1e-6
    policy = sd.train(problem, network, iterations=20, test_paths=8, device="cpu").policy
    path, controller = sd.simulate(problem, policy, paths=1, device="cpu"), policy.controller()
    controller.reset(path.history[0])
    np.testing.assert_allclose([controller.step(x) for x in path.x[0, :-1]], path.u[0], rtol=1e-10)


def test_odd_widths_are_refused():
    with pytest.raises(ValueError, match="must be even"):
        sd.MLP((5,), activation="groupsort")
