"""The slopes that training gives to jumps: where they go, and what gradient they make."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import sddenet as sd
from sddenet.methods.direct.smoothing import Smoother, Softness
from sddenet.methods.pilot import Pilot
from sddenet.model.traced import Model
from sddenet.model.variants import jumps_of
from sddenet.tracing.influence import under_control


def one_step(cost):
    """x ends at u + N(0, 1) in its first component, and at noise alone in its second."""

    class OneStep(sd.Problem):
        horizon, steps, state_dim = 1.0, 1, 2

        def drift(self, t, x, u):
            return [u[0], 0.0]

        def diffusion(self, t, x, u):
            return 1.0

        def terminal(self, x):
            return cost(x[0], x[1])

    return OneStep()


# Each cost, and its mean as a function of u.
JUMPS = {
    "threshold": (lambda x, y: 1.0 * (x > 0.3), lambda u: norm.cdf(u - 0.3)),
    "reversed": (lambda x, y: 1.0 * (x <= 0.3), lambda u: norm.cdf(0.3 - u)),
    "choice": (lambda x, y: np.where(x > 0, x + 2, -1.0), lambda u: (u + 3) * norm.cdf(u) + norm.pdf(u) - 1),
    "band": (lambda x, y: 1.0 * ((x > 0.5) & (x < 2)), lambda u: norm.cdf(2 - u) - norm.cdf(0.5 - u)),
    "either": (lambda x, y: 1.0 * ((x > 0) | (y > 0)), lambda u: (1 + norm.cdf(u)) / 2),
    "negation": (lambda x, y: np.where(~(x > 0), 3.0, 0.0), lambda u: 3 * norm.cdf(-u)),
    "any": (lambda x, y: 1.0 * np.any(np.stack([x, y]) > 0), lambda u: (1 + norm.cdf(u)) / 2),
    "all": (lambda x, y: 1.0 * np.all(np.stack([x, y, -y - 1]) > -1), lambda u: norm.cdf(u + 1) * (0.5 - norm.cdf(-1))),
    "sign": (lambda x, y: np.sign(x), lambda u: 2 * norm.cdf(u) - 1),
    "floor": (lambda x, y: np.floor(x), lambda u: u),
    "rounding": (
        lambda x, y: np.round(x / 2),
        lambda u: u / 2 + np.exp(-(np.pi**2) / 2) * np.sin(np.pi * (u + 1)) / np.pi,
    ),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_slope_keeps_the_values_and_gives_the_gradient_of_their_mean(name):
    cost, mean = JUMPS[name]
    model, control = Model(one_step(cost)), np.array([0.2])
    smoother = Smoother(model)
    ones = np.ones(sum(node.size for node in smoother.jumps))
    smoothed = smoother.smoothed(model, Softness(ones, 0.02 * ones, ones))
    assert_array_equal(Pilot(smoothed, 0, None).losses(control), Pilot(model, 0, None).losses(control))
    pilot = Pilot(smoothed, 0, None)
    pilot.paths = 2**22
    assert_allclose(pilot.slope(control), (mean(0.2 + 1e-5) - mean(0.2 - 1e-5)) / 2e-5, rtol=0.03)


def test_only_jumps_that_the_control_can_move_count():
    assert jumps_of(Model(one_step(lambda x, y: x * (y > 0) + np.maximum(x, 0)))) == ([], [])
    jumps, equalities = jumps_of(Model(one_step(lambda x, y: 1.0 * ((x > 0) & (y > 0)) + (x == 1))))
    assert [node.op for node in jumps + equalities] == ["greater", "equal"]


@pytest.mark.parametrize("seed", range(8))
def test_influence_reaches_exactly_the_states_that_the_control_moves(seed):
    rng = np.random.default_rng(seed)
    links, delayed = rng.normal(size=(2, 6, 6)) * (rng.random((2, 6, 6)) < 0.12)
    entry, order = np.eye(6)[rng.integers(6)], rng.permutation(6)

    class Sparse(sd.Problem):
        horizon, steps, state_dim = 2.0, 20, 6

        def drift(self, t, x, u):
            return links @ np.sin(x) + (delayed @ x.lag(0.1))[order] + entry * u[0]

        def diffusion(self, t, x, u):
            return 0.1

    model = Model(Sparse())
    moved = (sd.simulate(Sparse(), 1.0, paths=2).x != sd.simulate(Sparse(), 0.0, paths=2).x).any(axis=(0, 1))
    assert_array_equal(under_control(model.step, model.step.nodes)[model.step.outputs[-1]], moved)


def test_gradcheck_says_when_it_leaves_out_a_jump():
    check = sd.gradcheck(one_step(lambda x, y: x**2 + (x > 0)))
    assert check.passed and check.jumps == 1 and "leaves out" in str(check)
    assert "leaves out" not in str(sd.gradcheck(one_step(lambda x, y: x**2 + (y > 0))))
    assert sd.gradcheck(one_step(lambda x, y: 1.0 * (x > 0))).jumps == 1
