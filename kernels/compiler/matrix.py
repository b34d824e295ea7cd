"""Machine code for the register-blocked matrix product and the block transpose."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from sddenet.kernels.language import primitives as p
from sddenet.kernels.targets.cpu.simd import host_simd
from sddenet.kernels.targets.cuda.tiles import THREAD_ROWS

from .lanes import FUSE, INT32, INT64, RowsType, defines, load, on_gpu, row_address, splat, store


def _most_rows(builder: Any, rows: RowsType) -> int:
    return THREAD_ROWS if on_gpu(builder) else host_simd().block_rows(rows.lanes.width * rows.lanes.size)


@defines(p.block_rows, lambda rows: types.int64)
def _block_rows(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return INT64(_most_rows(builder, signature.args[0]))


def _listed(builder: Any, numbers: Any, index: Any) -> Any:
    return index if numbers is None else builder.zext(builder.load(builder.gep(numbers, [index])), INT64)


def _block(builder: Any, kind: RowsType, b_kind: RowsType, rows: int, args: Any, lists: tuple[Any, Any]) -> None:
    out, out_row, a, a_row, a_col, b, _, depth, segments, a_jump, keep = args
    numbers = [_listed(builder, lists[0], INT64(r)) for r in range(rows)]
    targets = [row_address(builder, kind, out, builder.mul(out_row, r)) for r in numbers]
    totals = [cgutils.alloca_once_value(builder, ir.Constant(kind.lanes.llvm, None)) for _ in targets]
    with builder.if_then(keep):
        for target, total in zip(targets, totals, strict=True):
            builder.store(load(builder, kind, target), total)
    with cgutils.for_range(builder, segments) as segment:
        a_start = builder.gep(a, [builder.mul(segment.index, a_jump)])
        lines = [builder.gep(a_start, [builder.mul(a_row, r)]) for r in numbers]
        b_start = row_address(builder, b_kind, b, builder.mul(segment.index, depth))
        with cgutils.for_range(builder, depth) as k:
            inner = _listed(builder, lists[1], k.index)
            vector = load(builder, b_kind, row_address(builder, b_kind, b_start, inner))
            column = builder.mul(inner, a_col)
            for line, total in zip(lines, totals, strict=True):
                weight = builder.load(builder.gep(line, [column]))
                term = builder.fmul(splat(builder, weight, kind.lanes.width), vector, flags=FUSE)
                builder.store(builder.fadd(term, builder.load(total), flags=FUSE), total)
    for target, total in zip(targets, totals, strict=True):
        store(builder, kind, target, builder.load(total))


def _blocks(builder: Any, kinds: Any, args: Any, lists: tuple[Any, Any]) -> None:
    """One unrolled block for each number of rows; a constant `rows` leaves only its own."""
    kind = kinds[0]
    args = [builder.sext(arg, INT64) if arg.type == INT32 else arg for arg in args]
    done = builder.append_basic_block("done")
    switch = builder.switch(args[6], done)
    for rows in range(1, _most_rows(builder, kind) + 1):
        case = builder.append_basic_block(f"rows{rows}")
        switch.add_case(INT64(rows), case)
        builder.position_at_end(case)
        _block(builder, kind, kinds[5], rows, args, lists)
        builder.branch(done)
    builder.position_at_end(done)


@defines(p.multiply, lambda out, out_row, a, a_row, a_col, b, rows, depth, segments, a_jump, keep: types.none)
def _multiply(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    _blocks(builder, signature.args, args, (None, None))
    return context.get_dummy_value()


@defines(
    p.multiply_listed,
    lambda listed, inner, out, out_row, a, a_row, a_col, b, rows, depth, segments, a_jump, keep: types.none,
)
def _multiply_listed(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    _blocks(builder, signature.args[2:], args[2:], (args[0], None if signature.args[1] == types.none else args[1]))
    return context.get_dummy_value()


@defines(p.transpose, lambda out, rows: types.none)
def _transpose(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Square by square of one register's width, each in log2(width) rounds of interleaving."""
    lanes = signature.args[0].lanes
    side = host_simd().register // lanes.size
    squares, vector = lanes.width // side, ir.VectorType(lanes.scalar, side)
    halves = [
        ir.Constant(ir.VectorType(INT32, side), [start + i // 2 + i % 2 * side for i in range(side)])
        for start in (0, side // 2)
    ]

    def address(base: Any, row: Any, column: Any, i: int) -> Any:
        line = builder.add(builder.mul(row, INT64(side)), INT64(i))
        offset = builder.add(builder.mul(line, INT64(lanes.width)), builder.mul(column, INT64(side)))
        return builder.bitcast(builder.gep(base, [offset]), vector.as_pointer())

    with cgutils.for_range(builder, INT64(squares)) as row, cgutils.for_range(builder, INT64(squares)) as column:
        lines = [builder.load(address(args[1], row.index, column.index, i), align=lanes.size) for i in range(side)]
        for _ in range(side.bit_length() - 1):
            lines = [
                builder.shuffle_vector(lines[i], lines[i + side // 2], h) for i in range(side // 2) for h in halves
            ]
        for i, line in enumerate(lines):
            builder.store(line, address(args[0], column.index, row.index, i), align=lanes.size)
    return context.get_dummy_value()
