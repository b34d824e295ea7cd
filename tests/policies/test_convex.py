"""The convex value network. `python -m bench networks` has its full cases."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from value_cases import check_derivatives, differences, random_fit

import sddenet as sd
from examples.pdes import AmericanPut, Put
from sddenet.cli.main import main
from sddenet.methods.pde.curvature import curvature_sign
from sddenet.model.pde import Equation
from sddenet.policies.feedforward import Feedforward
from sddenet.problems import HJB, Merton


class Dome(sd.PDE):
    """u = -|x|² - (T - t) / 2, for which Euler's steps are exact."""

    horizon, steps, dim, start = 1.0, 2, 2, (1.0, -0.5)

    def diffusion(self, t, x):
        return 0.5

    def terminal(self, x):
        return -x @ x


class Sourced(Dome):
    def driver(self, t, x, y, z):
        return -x @ x

    def terminal(self, x):
        return x[0]


@given(dim=st.integers(1, 70), hidden=st.integers(1, 40), size=st.sampled_from([0.1, 1, 30]), seed=st.integers(0, 99))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_it_is_convex_for_any_weights(dim, hidden, size, seed):
    network, rng = Feedforward(random_fit(sd.Convex(hidden), dim, size, seed)[1]), np.random.default_rng(seed)
    one = 3 * rng.normal(size=(300, dim))
    other = one + rng.normal(size=one.shape) * np.geomspace(0.01, 10, len(one))[:, None]
    values = np.array([network.value(x) for x in (one, (one + other) / 2, other)])
    assert np.all((values[0] + values[2]) / 2 - values[1] > -1e-13 * abs(values).max(axis=0))
    slopes = network.gradient(one[:3])
    np.testing.assert_allclose(slopes, differences(network.value, one[:3]), atol=1e-6 * abs(slopes).max())


@pytest.mark.slow
def test_its_derivatives():
    check_derivatives(*random_fit(sd.Convex(5), 2))


def sign_of(pde):
    equation = Equation(pde)
    return curvature_sign(equation, equation.start + np.random.default_rng(0).normal(size=(64, equation.dim)))


def test_the_equation_says_whether_it_is_convex_or_concave():
    assert [sign_of(pde) for pde in (Put(), Merton(), Dome(), Sourced())] == [1, -1, -1, -1]


@pytest.mark.parametrize("pde", [AmericanPut(), HJB(100)])
def test_a_solution_that_is_neither_is_refused(pde):
    with pytest.raises(ValueError, match=r"is neither\. Use sd\.MLP"):
        sign_of(pde)


def test_it_is_no_policy_and_has_few_settings():
    with pytest.raises(ValueError, match="is a value network"):
        sd.train(sd.problems.Portfolio(), sd.Convex())
    with pytest.raises(ValueError, match="Only their sizes"):
        sd.solve(Dome(), network=sd.Convex(bounds=(0, 1)))


@pytest.mark.slow
def test_a_concave_solution_from_the_command_line(tmp_path):
    options = [
        "--network",
        "convex",
        "--hidden",
        "4",
        "--method",
        "deep-bsde",
        "--iterations",
        "1500",
        "--threads",
        "1",
    ]
    out = tmp_path / "dome.h5"
    done = CliRunner().invoke(main, ["solve", "--problem", f"{__file__}:Dome", *options, "--out", str(out), "--json"])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["value"] == pytest.approx(-1.75, rel=0.01)
    points = np.array([[1.2, -0.3], [0.6, -0.8]])
    np.testing.assert_allclose(sd.load(out).gradient(0.5, points), -2 * points, atol=0.1)
