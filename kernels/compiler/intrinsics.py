"""Machine code for `primitives`, apart from the matrix product and those that only a GPU has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from sddenet.kernels.language import primitives as p

from .lanes import (
    INT32,
    INT64,
    LanesType,
    RecordPointer,
    RowsType,
    as_lanes,
    call,
    defines,
    lanes_among,
    llvm_unary,
    on_gpu,
    row_address,
    same_type,
    splat,
)


def _each_lane(builder: Any, source: Any, result: LanesType, compute: Callable[[Any], Any]) -> Any:
    if result.width == 1:
        return compute(source)
    out = ir.Constant(result.llvm, ir.Undefined)
    for lane in range(result.width):
        out = builder.insert_element(out, compute(builder.extract_element(source, INT32(lane))), INT32(lane))
    return out


def _on_x86(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("x86"))


# Threads and memory


class _CountType(types.SimpleIteratorType):
    """A count whose number of turns is plain to the compiler. Numba's `range` would divide to find it."""

    def __init__(self, shared: bool) -> None:
        self.shared = shared  # out among the threads of a path
        super().__init__(f"count_{shared}", types.int64)


@register_model(_CountType)
class _CountModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [("next", types.EphemeralPointer(types.int64)), ("stop", types.int64)])


@defines(p.features, lambda count: _CountType(True))
@defines(p.unrolled, lambda count: _CountType(False))
def _count(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    state = context.make_helper(builder, signature.return_type)
    state.next = cgutils.alloca_once_value(builder, INT64(0))
    state.stop = context.cast(builder, args[0], signature.args[0], types.int64)
    return state._getvalue()


@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    kind = signature.args[0]
    state, step = context.make_helper(builder, kind, args[0]), INT64(1)
    index = turn = builder.load(state.next)
    valid = builder.icmp_signed("<", turn, state.stop)
    if kind.shared and on_gpu(builder):
        step, index = call(builder, "thread_height", INT64), builder.add(turn, call(builder, "thread_y", INT64))
        valid = builder.and_(valid, builder.icmp_signed("<", index, state.stop))
    builder.block.unrolled = not kind.shared  # `nvidia` tells the compiler, once the loop is whole
    result.set_valid(valid)
    result.yield_(index)
    builder.store(builder.add(turn, step), state.next)


@lower_builtin("iternext", _CountType)
def _iternext(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """numba-cuda takes only lowerings that are defined outside Numba, which `_advance` is not."""
    return _advance(context, builder, signature, args)


@defines(p.sync, lambda: types.none)
def _sync(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if on_gpu(builder):
        call(builder, "llvm.nvvm.barrier0", ir.VoidType())
    return context.get_dummy_value()


@defines(p.tile_width, lambda rows: types.int64)
def _tile_width(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return call(builder, "tile_width", INT64) if on_gpu(builder) else INT64(signature.args[0].stride)


@defines(p.path_in_tile, lambda rows: rows.lanes.of("uint32"))
def _path_in_tile(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if on_gpu(builder):
        return builder.trunc(call(builder, "thread_x", INT64), INT32)
    return ir.Constant(signature.return_type.llvm, list(range(signature.return_type.width)))


@defines(p.struct_at, lambda ints, kind: RecordPointer(kind.dtype))
def _struct_at(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@defines(p.gather, lambda shared, index: shared.lanes)
def _gather(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def read(index: Any) -> Any:
        return builder.load(builder.gep(args[0], [builder.zext(index, INT64)]))

    return _each_lane(builder, args[1], signature.return_type, read)


def _lane(builder: Any, value: Any, lane: int) -> Any:
    return builder.extract_element(value, INT32(lane)) if isinstance(value.type, ir.VectorType) else value


@defines(p.scatter, lambda shared, index, value: types.none)
def _scatter(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    for lane in range(signature.args[2].width):
        address = builder.gep(args[0], [builder.zext(_lane(builder, args[1], lane), INT64)])
        builder.store(_lane(builder, args[2], lane), address)
    return context.get_dummy_value()


def _own_address(builder: Any, kind: RowsType, rows: Any, index: Any, lane: int) -> Any:
    row = row_address(builder, kind, rows, builder.zext(_lane(builder, index, lane), INT64))
    return builder.gep(row, [INT64(lane)], inbounds=True)


@defines(p.row_of_each, lambda rows, index: rows.lanes)
def _row_of_each(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    lanes = iter(range(signature.return_type.width))

    def read(_: Any) -> Any:
        return builder.load(_own_address(builder, signature.args[0], args[0], args[1], next(lanes)))

    return _each_lane(builder, args[1], signature.return_type, read)


@defines(p.add_to_row, lambda rows, index, value: types.none)
def _add_to_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    for lane in range(signature.args[2].width):
        address = _own_address(builder, signature.args[0], args[0], args[1], lane)
        builder.store(builder.fadd(builder.load(address), _lane(builder, args[2], lane)), address)
    return context.get_dummy_value()


# Arithmetic


@defines(p.where, lambda condition, a, b: lanes_among(a, b))
def _where(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    a, b = (as_lanes(context, builder, args[i], signature.args[i], signature.return_type) for i in (1, 2))
    return builder.select(args[0], a, b)


@defines(p.anywhere, lambda condition: types.boolean)
def _anywhere(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    bits = ir.IntType(signature.args[0].width)
    return builder.icmp_unsigned("!=", builder.bitcast(args[0], bits), bits(0))


@defines(p.like, lambda x, value: lanes_among(x, value))
def _like(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return as_lanes(context, builder, args[1], signature.args[1], signature.return_type)


@defines(p.is_single, lambda x: types.boolean)
def _is_single(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return cgutils.true_bit if signature.args[0].element == "float32" else cgutils.false_bit


@defines(p.horner, lambda x, coefficients: x)
def _horner(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    values = cgutils.unpack_tuple(builder, args[1])
    total, *rest = (as_lanes(context, builder, v, types.float64, signature.return_type) for v in values[::-1])
    for coefficient in rest:
        total = builder.fadd(builder.fmul(total, args[0], flags=("contract",)), coefficient, flags=("contract",))
    return total


@defines(p.quotient, lambda a, b: a)
def _quotient(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if on_gpu(builder) and signature.return_type.size == 4:
        return call(builder, "__nv_fast_fdividef", args[0].type, *args)
    return builder.fdiv(*args, flags=("contract",))


llvm_unary(p.sqrt, "sqrt")
llvm_unary(p.rint, "rint")


def _bits(builder: Any, kind: LanesType) -> tuple[Callable[[int], Any], int, int]:
    """A maker of integer lanes as wide as `kind`, its mantissa length and its exponent bias."""
    mantissa, bias = (23, 127) if kind.size == 4 else (52, 1023)
    return lambda value: splat(builder, ir.IntType(8 * kind.size)(value), kind.width), mantissa, bias


@defines(p.two_to, same_type)
def _two_to(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.return_type
    integer, mantissa, bias = _bits(builder, kind)
    # Adding 2**mantissa leaves the biased exponent in the low bits; converting NaN would be undefined.
    shifted = builder.fadd(args[0], splat(builder, kind.scalar(2.0**mantissa + bias), kind.width))
    return builder.bitcast(builder.shl(builder.bitcast(shifted, integer(0).type), integer(mantissa)), kind.llvm)


@defines(p.exponent, same_type)
def _exponent(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.return_type
    integer, mantissa, bias = _bits(builder, kind)
    biased = builder.lshr(builder.bitcast(args[0], integer(0).type), integer(mantissa))
    shifted = builder.bitcast(builder.or_(biased, integer((bias + mantissa) << mantissa)), kind.llvm)
    return builder.fsub(shifted, splat(builder, kind.scalar(2.0**mantissa + bias), kind.width))


@defines(p.to_real, lambda x, word: x)
def _to_real(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.sitofp(args[1], signature.return_type.llvm)


@defines(p.to_word, lambda x: x.of("uint32"))
def _to_word(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fptosi(args[0], signature.return_type.llvm)


@defines(p.to_index, lambda x: types.int64)
def _to_index(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.sext(builder.fptosi(_lane(builder, args[0], 0), INT32), INT64)


def _from_library(name: str) -> None:
    @defines(getattr(p, name), same_type)
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.return_type
        scalar = getattr(types, kind.element)
        function = context.get_function(getattr(math, name), scalar(scalar))
        return _each_lane(builder, args[0], kind, lambda x: function(builder, [x]))


for _name in "sin", "cos", "tan", "asin", "acos", "atan", "erf", "erfc":
    _from_library(_name)


# CPU only


@defines(p.as_numbers, lambda rows: RowsType(rows.lanes.element, 1, 1))
@defines(p.as_rows, lambda numbers, rows: rows)
@defines(p.scalars, lambda rows: RowsType(rows.lanes.element, rows.lanes.width, 1))
def _scalars(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return args[0]


@defines(p.as_ints, lambda rows: RowsType("int32", 1, 1))
def _as_ints(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], INT32.as_pointer())


@defines(p.pointer, lambda address, rows: rows)
def _pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.inttoptr(args[0], args[1].type)


class FunctionType(types.Callable):
    """The address of a function that takes whatever it is given, in C's way, and returns nothing."""

    def __init__(self) -> None:
        super().__init__("kernel_function")

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        return types.none(*map(types.unliteral, args)).replace(recvr=self)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Any) -> type:
        return FunctionType


@register_model(FunctionType)
class _FunctionModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, INT64)


@defines(p.function, lambda address: FunctionType())
def _function(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return args[0]


@lower_builtin(FunctionType, FunctionType, types.VarArg(types.Any))
def _call_function(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
    builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
    return context.get_dummy_value()


@defines(p.atomic_add, lambda ints, amount: types.int64)
def _atomic_add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.atomic_rmw("add", args[0], args[1], "seq_cst")


@defines(p.atomic_load, lambda ints: types.int64)
def _atomic_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load_atomic(args[0], "acquire", 8)


@defines(p.atomic_store, lambda ints, value: types.none)
def _atomic_store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    builder.atomic_rmw("xchg", args[0], args[1], "seq_cst")
    return context.get_dummy_value()


@defines(p.pause, lambda: types.none)
def _pause(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Giving up the core, rather than spinning on it, lets the thread that is being waited for have it."""
    call(builder, "SwitchToThread" if "windows" in builder.module.triple else "sched_yield", INT32)
    return context.get_dummy_value()


def _set_mode(builder: Any, mode: Any) -> None:
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(builder, mode))


@defines(p.flush_subnormals, lambda: types.int32)
def _flush_subnormals(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Adjoints fade into the subnormal range, which many x86 cores handle a hundred times slower."""
    if not _on_x86(builder):
        return INT32(0)
    slot = cgutils.alloca_once(builder, INT32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    mode = builder.load(slot)
    _set_mode(builder, builder.or_(mode, INT32(0x8040)))  # flush to zero, denormals are zero
    return mode


@defines(p.restore_mode, lambda mode: types.none)
def _restore_mode(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    if _on_x86(builder):
        _set_mode(builder, args[0])
    return context.get_dummy_value()
