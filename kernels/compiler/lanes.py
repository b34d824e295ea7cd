"""Numba types for per-path values and row pointers, with their operators.

Vectors are explicit, so speed does not hang on LLVM's loop vectoriser, and a literal or a shared
constant can never promote float32 work to float64.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

INT32, INT64 = ir.IntType(32), ir.IntType(64)
ELEMENTS = {
    "float32": (ir.FloatType(), 4),
    "float64": (ir.DoubleType(), 8),
    "uint32": (INT32, 4),
    "int32": (INT32, 4),
    "int64": (INT64, 8),
    "bool": (ir.IntType(1), 1),
}
LINKED = 0
FUSE = ("contract",)  # fused multiply-add only: NaN and infinity keep their meaning
Codegen = Callable[[Any, Any, Any, Any], Any]


class LanesType(types.Type):
    """One value per path, for `width` paths."""

    def __init__(self, element: str, width: int) -> None:
        self.element, self.width = element, width
        self.scalar, self.size = ELEMENTS[element]
        self.llvm = self.scalar if width == 1 else ir.VectorType(self.scalar, width)
        self.floating = element.startswith("float")
        super().__init__(f"{element}x{width}")

    def of(self, element: str) -> LanesType:
        return LanesType(element, self.width)


class RowsType(types.Type):
    """A pointer to rows `stride` elements apart. A row narrower than its lanes is broadcast.

    A stride of LINKED is the width of a GPU's tile, which is fixed when the kernel is linked.
    """

    def __init__(self, element: str, width: int, stride: int) -> None:
        self.lanes, self.stride = LanesType(element, width), stride
        self.broadcast = stride != LINKED and stride < width
        self.value = types.int64 if element.startswith("int") else self.lanes
        super().__init__(f"rows_{self.lanes.name}_{stride}")


class RecordPointer(types.Record):
    """A record that stays a pointer inside a tuple, where Numba's own would be copied."""

    def __init__(self, record: types.Record) -> None:
        fields = [(name, {"type": field.type, "offset": field.offset}) for name, field in record.fields.items()]
        super().__init__(fields, record.size, record.aligned)
        self.name = f"record_{len(fields)}_{fields[0][0]}"


@register_model(RecordPointer)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RecordPointer) -> None:
        super().__init__(manager, kind, ir.ArrayType(ir.IntType(8), kind.size).as_pointer())


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, kind.llvm)


@register_model(RowsType)
class _RowsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RowsType) -> None:
        super().__init__(manager, kind, kind.lanes.scalar.as_pointer())


def defines(function: Any, typer: Callable[..., Any], *patterns: Any) -> Callable[[Codegen], Codegen]:
    """Give `function` a result type and, through the decorated function, machine code."""

    def register(codegen: Codegen) -> Codegen:
        type_callable(function)(lambda context: typer)
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *pattern)(codegen)
        return codegen

    return register


def on_gpu(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def splat(builder: Any, scalar: Any, width: int) -> Any:
    if width == 1:
        return scalar
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INT32, width), None))


def as_lanes(context: Any, builder: Any, value: Any, source: Any, target: LanesType) -> Any:
    if isinstance(source, LanesType):
        return value
    return splat(builder, context.cast(builder, value, source, getattr(types, target.element)), target.width)


def lanes_among(*kinds: Any) -> LanesType | None:
    """The one lanes type among operands that are otherwise plain numbers."""
    found = {kind for kind in kinds if not isinstance(kind, types.Number)}
    kind = found.pop() if len(found) == 1 else None
    return kind if isinstance(kind, LanesType) else None


def row_address(builder: Any, kind: RowsType, rows: Any, index: Any) -> Any:
    stride = call(builder, "tile_width", INT64) if kind.stride == LINKED else INT64(kind.stride)
    return builder.gep(rows, [builder.mul(index, stride)], inbounds=True)


def load(builder: Any, kind: RowsType, address: Any) -> Any:
    lanes = kind.lanes
    if kind.broadcast:
        return splat(builder, builder.load(address), lanes.width)
    return builder.load(builder.bitcast(address, lanes.llvm.as_pointer()), align=lanes.size)


def store(builder: Any, kind: RowsType, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=kind.lanes.size)


def _item_type(rows: Any, index: Any) -> Any:
    if isinstance(rows, RowsType):
        return rows if isinstance(index, types.SliceType) else rows.value
    return None


@defines(operator.getitem, _item_type, (RowsType, types.Integer), (RowsType, types.SliceType))
def _getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, index = signature.args
    if isinstance(index, types.SliceType):
        return row_address(builder, kind, args[0], builder.extract_value(args[1], 0))
    value = load(builder, kind, row_address(builder, kind, args[0], context.cast(builder, args[1], index, types.int64)))
    return builder.sext(value, INT64) if kind.value == types.int64 else value


def _set_type(rows: Any, index: Any, value: Any) -> Any:
    writable = isinstance(rows, RowsType) and not rows.broadcast
    return types.none if writable and lanes_among(rows.lanes, value) else None


@defines(operator.setitem, _set_type, (RowsType, types.Integer, types.Any))
def _setitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, index, value = signature.args
    address = row_address(builder, kind, args[0], context.cast(builder, args[1], index, types.int64))
    store(builder, kind, address, as_lanes(context, builder, args[2], value, kind.lanes))
    return context.get_dummy_value()


def _binary(function: Any, emit: Callable[[Any, LanesType, Any, Any], Any], result: str | None = None) -> None:
    def typer(a: Any, b: Any) -> Any:
        kind = lanes_among(a, b)
        return kind and kind.of(result or kind.element)

    @defines(function, typer, (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType))
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = lanes_among(*signature.args)
        assert kind is not None
        a, b = (as_lanes(context, builder, v, t, kind) for v, t in zip(args, signature.args, strict=True))
        return emit(builder, kind, a, b)


def _arithmetic(name: str, instruction: str) -> None:
    def emit(builder: Any, kind: LanesType, a: Any, b: Any) -> Any:
        if kind.floating:
            return getattr(builder, "f" + instruction)(a, b, flags=FUSE)
        return getattr(builder, instruction)(a, b)

    for function in f"__{name}__", f"__i{name}__":
        _binary(getattr(operator, function), emit)


def _comparison(name: str, symbol: str) -> None:
    def emit(builder: Any, kind: LanesType, a: Any, b: Any) -> Any:
        if not kind.floating:
            return builder.icmp_unsigned(symbol, a, b)
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)

    _binary(getattr(operator, name), emit, "bool")


for _name, _instruction in {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "udiv",
    "and": "and_", "or": "or_", "xor": "xor", "lshift": "shl", "rshift": "lshr",
}.items():  # fmt: skip
    _arithmetic(_name, _instruction)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _comparison(_name, _symbol)


def same_type(x: Any) -> Any:
    return lanes_among(x)


@defines(operator.neg, same_type, (LanesType,))
def _negate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fsub(as_lanes(context, builder, ir.DoubleType()(-0.0), types.float64, signature.args[0]), args[0])


def llvm_unary(function: Any, name: str) -> None:
    @defines(function, same_type, (LanesType,))
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.args[0]
        if on_gpu(builder):  # NVVM has few of LLVM's intrinsics, and all of these in libdevice
            return call(builder, f"__nv_{name}{'f' * (kind.size == 4)}", kind.llvm, args[0])
        vector = f"v{kind.width}" if kind.width > 1 else ""
        return call(builder, f"llvm.{name}.{vector}f{8 * kind.size}", kind.llvm, args[0])


llvm_unary(abs, "fabs")
