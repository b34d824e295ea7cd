"""A gradient as a graph, against central differences of the same function in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from sddenet.tracing.array import Traced
from sddenet.tracing.derivative import value_and_slope
from sddenet.tracing.graph import Node
from sddenet.tracing.interpret import values
from sddenet.tracing.operations import OPERATIONS

MATRIX = np.random.default_rng(0).standard_normal((4, 4))
LAYERS = {
    "product": lambda x: MATRIX @ x + x @ MATRIX,
    "own product": lambda x: (x.reshape(2, 2) @ x.reshape(2, 2).T).ravel(),
    "moved": lambda x: np.concatenate([x[2:], x[[0, 0]]]),
    "running sum": np.cumsum,
    "largest": lambda x: x * np.max(x),
    "table": lambda x: np.interp(x, [-1.03, 0.11, 0.77], [0.0, 2.0, 1.0]) + x,
    "branches": lambda x: np.where(x > 0.013, np.sin(x), x * x[0]),
    "scaled": lambda x: x / (1 + x @ x),
}


def at(point, function):
    result = function(Traced(Node("input", len(point), (), "u"), point.shape))
    with np.errstate(all="ignore"):
        return values(result.node, 0, lambda node: point)


def differences(function, point, step=1e-6):
    return [(function(point + move) - function(point - move)) / (2 * step) for move in step * np.eye(len(point))]


def assert_slope(function, point):
    slope = at(point, lambda x: value_and_slope(function, x)[1])
    assert_allclose(slope, differences(function, point), rtol=1e-6, atol=1e-7 * (1 + abs(function(point))))


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "where"])
def test_every_operation(name):
    operation, count = getattr(np, name, None) or getattr(special, name), len(OPERATIONS[name].adjoints)
    assert_slope(lambda x: x[:2] @ operation(*x.reshape(2, 2)[:count]), np.array([0.3, 0.8, 0.6, 0.45]))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(sorted(LAYERS)), max_size=3), st.integers(0, 1000))
def test_any_chain_of_array_operations(names, seed):
    def function(x):
        for name in names:
            x = LAYERS[name](x)
        return x @ MATRIX[0]

    assert_slope(function, np.random.default_rng(seed).standard_normal(4))


def test_a_slope_has_a_slope():
    point = np.array([0.0, 0.5, -1.0, 2.0])
    second = at(point, lambda x: value_and_slope(lambda y: value_and_slope(lambda z: np.sum(z**2) ** 2, y)[1][0], x)[1])
    assert_allclose(second, [4 * point @ point, 0, 0, 0])


def test_an_unused_branch_that_is_not_finite_adds_nothing():
    def function(x):
        return np.sum(np.where(x > 0, np.sqrt(x), 3 * x))

    assert_allclose(at(np.array([-1.0, 4.0]), lambda x: value_and_slope(function, x)[1]), [3, 0.25])


def test_other_uses_of_the_point_are_constants():
    point = np.array([2.0, 3.0])
    assert_allclose(at(point, lambda x: value_and_slope(lambda y: y @ x, x)[1]), point)
    assert_allclose(at(point, lambda x: value_and_slope(lambda y: x @ x, x)[1]), 0)
