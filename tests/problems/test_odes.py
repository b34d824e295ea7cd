"""The closed forms' integrator against equations that are solved by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sddenet.problems import Consumption
from sddenet.problems.odes import integrated


@pytest.mark.parametrize(
    "settings", [{}, {"gamma": 0.95, "sigma": 0.1}, {"horizon": 40.0, "steps": 5}, {"gamma": 0.999}]
)
def test_consumptions_equation_with_constant_coefficients(settings):
    p = Consumption(**settings)
    power, left = 1 / (1 - p.gamma), np.linspace(p.horizon, 0, p.steps + 1)
    net = p.gamma * (p.sigma**2 / 2 - power * (p.mu + p.d)) + power * p.beta
    exact = np.exp(-power * p.beta * (p.horizon - left)) * (np.exp(-net * left) - np.expm1(-net * left) / net)
    assert_allclose(p._p, exact, rtol=1e-11)


@pytest.mark.parametrize("when", [0.001, 0.377, 0.5, 0.999])
def test_a_coefficient_may_jump(when):
    found = integrated(lambda t, y: (1.0 if t < when else -2.0) * y, np.ones(1), 1.0, 0.0)
    assert_allclose(found, math.exp(2 * (1 - when) - when), rtol=1e-11)


def test_a_solution_that_explodes_is_refused():
    with pytest.raises(ValueError, match="no finite solution near t = 1"):
        integrated(lambda t, y: y**2, np.ones(1), 0.0, 1.7)
