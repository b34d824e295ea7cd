"""The operators in JAX do the same work as sddenet's."""

import pytest

from bench.harness import parity
from bench.harness.operator_cases import OPERATORS, OperatorCase
from bench.rivals import rival_class
from bench.rivals.ours import Ours


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.slow
def test_jax_gives_our_loss_and_gradient(name):
    pytest.importorskip("jax")
    case = OperatorCase(name, 9, "float64", threads=1)
    inputs = case.parity_inputs()
    theirs = rival_class("jax", case.family)(case).gradient(*inputs)
    parity.require_same(name, theirs, Ours(case).gradient(*inputs), case.dtype)
