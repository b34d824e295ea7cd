"""Machine code for the primitives that only a GPU has.

Numba compiles a kernel's pieces without knowing the shape of a block. Whatever depends on that is
a call to a function that `nvidia` writes when it links them.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model

from sddenet.kernels.language import primitives as p
from sddenet.kernels.targets.cuda import warps

from .intrinsics import FunctionType
from .lanes import INT64, LINKED, RowsType, call, defines

NOTHING = ir.IntType(8).as_pointer()  # what a function that returns None gives, in numba-cuda's C convention


def _call_linked(context: Any, builder: Any, name: str, kinds: Any, args: Any) -> Any:
    plain = [types.int64 if isinstance(kind, types.Integer) else types.unliteral(kind) for kind in kinds]
    values = [context.cast(builder, *cast) for cast in zip(args, kinds, plain, strict=True)]
    call(builder, name, NOTHING, *context.get_arg_packer(plain).as_arguments(builder, values))
    return context.get_dummy_value()


class LinkedType(FunctionType):
    """Another piece of the kernel, known by its name alone."""

    def __init__(self, symbol: str) -> None:
        self.symbol = symbol
        types.Callable.__init__(self, f"linked_{symbol}")

    def get_impl_key(self, signature: Any) -> type:
        return LinkedType


register_model(LinkedType)(models.OpaqueModel)


@lower_builtin(LinkedType, LinkedType, types.VarArg(types.Any))
def _call_piece(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _call_linked(context, builder, signature.args[0].symbol, signature.args[1:], args[1:])


def _procedure(function: Any, typer: Any) -> None:
    @defines(function, typer)
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_linked(context, builder, function.__name__, signature.args, args)


def _number(function: Any) -> None:
    @defines(function, lambda: types.int64)
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, function.__name__, INT64)


_procedure(p.cluster_sync, lambda: types.none)
_procedure(p.prefetch, lambda numbers: types.none)
_procedure(warps.warp_multiply, lambda out, packed, b, rows, depth, bands, keep: types.none)
_procedure(warps.outer_products, lambda out, out_row, left, rows, right, cols, jump, start, stop: types.none)
for _function in p.thread_index, p.thread_count, p.block_index, warps.warp_index, warps.warp_count:
    _number(_function)


@defines(p.own_path, lambda start: RowsType(start.lanes.element, 1, LINKED))
def _own_path(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [call(builder, "thread_x", INT64)])


@defines(p.all_paths, lambda rows: RowsType(rows.lanes.element, 1, 1))
def _all_paths(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [builder.neg(call(builder, "thread_x", INT64))])


@defines(p.in_block, lambda rows, rank: rows)
def _in_block(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return call(builder, "in_block", args[0].type, *args)


@defines(p.on_chip, lambda rows, offset: rows)
def _on_chip(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    memory = builder.module.globals.get("on_chip")
    if memory is None:  # an external array of no length is the block's dynamic shared memory
        memory = cgutils.add_global_variable(builder.module, ir.ArrayType(ir.IntType(8), 0), "on_chip", addrspace=3)
        memory.linkage, memory.align = "external", 16
    generic = builder.addrspacecast(memory, ir.IntType(8).as_pointer())
    return builder.gep(builder.bitcast(generic, args[0].type), [args[1]])


@defines(p.copy_four, lambda target, source: types.none)
def _copy_four(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    four = ir.VectorType(signature.args[0].lanes.scalar, 4).as_pointer()
    target, source = (builder.bitcast(address, four) for address in args)
    builder.store(builder.load(source, align=16), target, align=16)
    return context.get_dummy_value()
