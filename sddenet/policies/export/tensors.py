"""Writing ONNX nodes with Python's operators."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from sddenet.support.checks import Array


class Builder:
    """The nodes of one ONNX graph. A loop's body has an `outer` one, whose constants it shares."""

    def __init__(self, outer: Builder | None = None) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[Any, TensorProto] = outer.constants if outer else {}
        self._serial: Callable[[], int] = outer._serial if outer else itertools.count().__next__
        self.column: Tensor | None = None  # the shape (paths, 1), once the caller knows it

    def name(self, stem: str) -> str:
        return f"{stem}_{self._serial()}"

    def stored(self, array: Array) -> Tensor:
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self.name("constant"))
        return Tensor(self, self.constants[key].name)

    def tensor(self, value: Any) -> Tensor:
        """An operand. Python's numbers become float64, and arrays keep their type."""
        if isinstance(value, Tensor):
            return value
        array = value if isinstance(value, np.ndarray) else np.array(value, float)
        return self.stored(array).apply("Expand", self.column) if _is_nearly_neutral(array) else self.stored(array)

    def apply(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> Tensor:
        names = [self.tensor(value).name for value in inputs]
        result = Tensor(self, output or self.name(operator.lower()))
        # Older versions of onnxruntime fail on nodes without names.
        self.nodes.append(helper.make_node(operator, names, [result.name], result.name, **attributes))
        return result


def _is_nearly_neutral(array: Array) -> bool:
    """onnxruntime drops a sum or a product with a lone constant that is 0 or 1 in float32, so it must not see one."""
    if array.size != 1 or array.dtype != float or not abs(array.item()) < 2:
        return False
    return array.item() not in (0, 1) and np.float32(array.item()) in (0, 1)


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(tensor: Tensor, other: Any) -> Tensor:
        return tensor.builder.apply(name, *((other, tensor) if reflected else (tensor, other)))

    return apply


class Tensor:
    """A named value. It has the operators that the formulas of `tracing.operations` use."""

    __array_ufunc__ = None

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    def apply(self, operator: str, *others: Any, **attributes: Any) -> Tensor:
        return self.builder.apply(operator, self, *others, **attributes)

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def __eq__(self, other: Any) -> Any:
        return self.apply("Equal", other)

    def __ne__(self, other: Any) -> Any:
        return (self == other).apply("Not")

    def reshape(self, *shape: int) -> Tensor:
        return self.apply("Reshape", integers(*shape))

    def columns(self, start: int, count: int) -> Tensor:
        return self.apply("Slice", integers(start), integers(start + count), integers(1))

    def as_index(self) -> Tensor:
        return self.apply("Cast", to=TensorProto.INT64)
