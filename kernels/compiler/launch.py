"""The module that makes a CUDA kernel of its pieces: the entry point, the constants, and the block's tiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from sddenet.kernels.targets.cuda.warps import WARP, Tiling

from . import warps
from .lanes import ELEMENTS, INT32, INT64, call
from .linked import NOTHING
from .warps import FLOAT, FOUR

ENTRY, BODY = "kernel", "body"
MMA = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"


def _function(module: Any, name: str, result: Any, *arguments: Any) -> Any:
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, arguments), name)
    function.attributes.add("alwaysinline")
    return ir.IRBuilder(function.append_basic_block())


def _add_cluster(module: Any, tiling: Tiling) -> None:
    """A lone block never calls these, and older cards have neither instruction."""
    numbers = ELEMENTS[tiling.element][0].as_pointer()
    meeting, mapping = (
        _function(module, "cluster_sync", NOTHING),
        _function(module, "in_block", numbers, numbers, INT64),
    )
    address, rank = mapping.function.args
    if tiling.cluster > 1:
        barrier = "barrier.cluster.arrive; barrier.cluster.wait;"
        meeting.asm(ir.FunctionType(ir.VoidType(), []), barrier, "~{memory}", [], True)
        meeting.function.attributes.add("convergent")
        operands = [mapping.ptrtoint(address, INT64), mapping.trunc(rank, INT32)]
        mapped = mapping.asm(ir.FunctionType(INT64, [INT64, INT32]), "mapa.u64 $0, $1, $2;", "=l,l,r", operands, False)
        address = mapping.inttoptr(mapped, numbers)
    meeting.ret(NOTHING(None))
    mapping.ret(address)


def add_instructions(module: Any, tiling: Tiling) -> None:
    """What NVVM offers only as PTX. It has a module to itself, so that a test can run the rest on a CPU."""
    builder = _function(module, "shuffle", INT32, INT32, INT32)
    shuffle = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    builder.ret(builder.asm(builder.function.ftype, shuffle, "=r,r,r", builder.function.args, True))
    builder.function.attributes.add("convergent")
    builder = _function(module, "prefetch", NOTHING, ELEMENTS[tiling.element][0].as_pointer())
    address = builder.ptrtoint(builder.function.args[0], INT64)
    builder.asm(ir.FunctionType(ir.VoidType(), [INT64]), "prefetch.L2 [$0];", "l", [address], True)
    builder.ret(NOTHING(None))
    _add_cluster(module, tiling)
    if tiling.tensor_cores:
        builder = _function(module, "mma", FOUR, *[FLOAT] * 10)
        given = builder.function.args
        operands = [*(builder.bitcast(number, INT32) for number in given[:6]), *given[6:]]
        kind = ir.FunctionType(FOUR, [operand.type for operand in operands])
        builder.ret(builder.asm(kind, MMA, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, True))
        builder.function.attributes.add("convergent")


def add_tiling(module: Any, tiling: Tiling, signature: str) -> None:
    """The functions that depend on it: a thread's position, and the product that this kernel needs."""
    counts = {"tile_width": tiling.width, "thread_count": tiling.threads, "warp_count": tiling.threads // WARP}
    for name, count in (counts | {"thread_height": tiling.threads // tiling.width}).items():
        _function(module, name, INT64).ret(INT64(count))
    for name, register, divisor, count in [  # a remainder tells the compiler the range
        ("thread_index", "tid", 1, tiling.threads),
        ("thread_x", "tid", 1, tiling.width),
        ("thread_y", "tid", tiling.width, tiling.threads // tiling.width),
        ("warp_index", "tid", WARP, tiling.threads // WARP),
        ("block_index", "ctaid", 1, 2**31),
    ]:
        builder = _function(module, name, INT64)
        place = builder.udiv(call(builder, f"llvm.nvvm.read.ptx.sreg.{register}.x", INT32), INT32(divisor))
        builder.ret(builder.zext(builder.urem(place, INT32(count)), INT64))
    numbers = ELEMENTS[tiling.element][0].as_pointer()
    writer: Callable[..., None]
    if "plan" in signature:
        writer, arguments = warps.warp_multiply, [numbers] * 3 + [INT64] * 3 + [ir.IntType(8)]
    else:
        writer, arguments = warps.outer_products, [numbers, INT64] * 3 + [INT64] * 3
    builder = _function(module, writer.__name__, NOTHING, *arguments)
    writer(warps.Warp(builder, tiling), *builder.function.args)
    builder.ret(NOTHING(None))


def add_entry(module: Any, tiling: Tiling, signature: str, plan: Sequence[int]) -> Any:
    """The kernel takes BODY's arguments, except for the `plan`, which is built in, and the other pieces."""
    numbers, words = ELEMENTS[tiling.element][0].as_pointer(), signature.split()
    table = ir.GlobalVariable(module, ir.ArrayType(INT32, len(plan) + 1), "plan", addrspace=1)
    table.initializer, table.global_constant, table.linkage = table.value_type([*plan, 0]), True, "internal"
    kinds = {"ints": INT32.as_pointer(), "shared": numbers, "int": INT64}
    kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), [kinds[w] for w in words if w in kinds]), ENTRY)
    builder, given = ir.IRBuilder(kernel.append_basic_block()), iter(kernel.args)

    def argument(word: str) -> Any:
        if word == "plan":
            return builder.addrspacecast(table.gep([INT32(0), INT32(0)]), kinds["ints"])
        return next(given) if word in kinds else NOTHING(None)

    call(builder, BODY, NOTHING, *map(argument, words))
    builder.ret_void()
    if tiling.cluster > 1:  # an ordinary launch then forms the clusters
        for axis, count in zip("xyz", (tiling.cluster, 1, 1), strict=True):
            module.add_named_metadata("nvvm.annotations", [kernel, f"cluster_dim_{axis}", INT32(count)])
    return kernel
