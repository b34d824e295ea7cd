"""Every traced operation has the interpreter's value in the controller's program and under onnxruntime."""

import itertools
import re

import numpy as np
import pytest
from deployed import session_of
from numpy.testing import assert_allclose

from sddenet.tracing.graph import Node, constant
from sddenet.tracing.interpret import values_on_paths
from sddenet.tracing.operations import ELEMENTWISE
from sddenet.tracing.program import Program, folded

pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

from sddenet.policies.export.model import IR_VERSION, OPSET  # noqa: E402
from sddenet.policies.export.tensors import Builder, Tensor  # noqa: E402
from sddenet.policies.export.translation import RULES, Translation  # noqa: E402
from sddenet.policies.registers import named_input  # noqa: E402

SIZES = [0.0, 1e-200, 1e-9, 0.009, 0.011, 0.3, 0.5, 0.999999, 1.0, 1.5, 2.5, 6.0, 25.0, 40.0, 800.0, 1e200]
POINTS = np.array([*SIZES, *np.negative(SIZES[1:]), np.inf, -np.inf, np.nan])


def under_onnx(output, x):
    builder, helper, double = Builder(), onnx.helper, onnx.TensorProto.DOUBLE
    (result,) = Translation(builder, {"x": Tensor(builder, "x")}, Tensor(builder, "row")).outputs([output])
    inputs = [helper.make_tensor_value_info(name, double, ["paths", None]) for name in ("x", "row")]
    outputs = [helper.make_tensor_value_info(result.name, double, ["paths", output.size])]
    graph = helper.make_graph(builder.nodes, "test", inputs, outputs, list(builder.constants.values()))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return session_of(model.SerializeToString()).run(None, {"x": x, "row": np.zeros((len(x), 1))})[0]


def assert_all_agree(output, x, atol=0.0):
    with np.errstate(all="ignore"):
        expected = values_on_paths(output, 0, lambda node: x)
    (output,) = folded([output])
    assert_allclose(Program([output])({"x": x}, 0)[0], expected, rtol=1e-12, atol=1e-300, err_msg="program")
    assert_allclose(under_onnx(output, x), expected, rtol=1e-12, atol=atol + 1e-300, err_msg="ONNX")


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_elementwise_operation(name):
    count = len(ELEMENTWISE[name].adjoints)
    x = np.array(list(itertools.product(POINTS, repeat=count)))
    if name in ("sin", "cos", "tan"):
        x = x[~(abs(x[:, 0]) == 1e200)]
    if name == "hypot":  # C's is infinite there
        x = x[~(np.isinf(x).any(axis=1) & np.isnan(x).any(axis=1))]
    source = Node("input", count, (), "x")
    node = Node(name, 1, tuple(Node("view", 1, (source,), i) for i in range(count)))
    assert_all_agree(node, x, atol=1e-15 * (name == "arccos"))


def test_every_other_operation_has_a_rule():
    described = set(re.findall(r"^ {4}(\w+) {2,}", Node.__doc__, re.MULTILINE))
    assert described - {"constant", "input", "term", "lookup", "parameter", "dense"} == set(RULES)


MATRIX = np.arange(8.0).reshape(2, 4) / 7


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.concatenate([x[1:3], [2.0], x[::-1]]),
        lambda x: np.append(np.cumsum(x), np.diag(x)),
        lambda x: 0.1 * np.tanh(MATRIX @ (x / 3)),
        lambda x: 0.1 * (x.reshape(2, 2) / 3 @ MATRIX),
        lambda x: x.reshape(2, 2) @ x.reshape(2, 2),
        lambda x: np.max(np.log(x + 1).reshape(2, 2), axis=1),
        lambda x: np.interp(np.append(x, [-1.0, 0.0, 1.0]), [-1.0, -0.5, 0.0, 0.0, 1.0], [3.0, 1.0, 2.0, 5.0, 4.0]),
        lambda x: np.interp(np.log(x), [0.0, 1.0], [3.0, 4.0]),
        lambda x: np.logaddexp(x, x[0]),
        lambda x: np.log(np.maximum(x * (1 + 1e-8), 0.0) + 1e-100) * 2,
    ],
)
def test_operations_on_whole_vectors(function):
    assert_all_agree(function(named_input("x", 4)).node, np.random.default_rng(0).normal(size=(50, 4)), atol=1e-15)


def test_folding_keeps_only_what_depends_on_the_path():
    x, rows = named_input("x", 2).node, np.array([[1.0], [0.0], [0.0]])
    flag = Node("greater", 1, (Node("constant", 1, (), rows), constant(np.array([0.5]))))
    choice = Node("where", 2, (flag, Node("exp", 2, (x,)), x))
    assert folded([choice])[0].args[0].detail.tolist() == [[1.0], [0.0]]
    assert folded([choice], first=1) == [x]
