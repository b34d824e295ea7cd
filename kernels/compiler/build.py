"""From kernel source to an object file for this CPU, or to a cubin for a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import types
from numba.extending import overload

from ..host import target_machine
from ..layout import PLAN, Tile
from ..primitives import FUNCTIONS
from . import intrinsics, matrix  # noqa: F401  (they register the primitives)
from .lanes import RecordPointer, RowsType

OPTIONS = {"error_model": "numpy", "_nrt": False}


@functools.cache
def _register(function: Callable[..., Any], target: str) -> None:
    cpu, gpu, inline = FUNCTIONS[function]
    if target == "cpu":
        options = {**OPTIONS, "forceinline": inline, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        overload(function, jit_options=options, strict=False, target="cpu")(lambda *args: cpu)
    else:
        from numba.cuda.extending import overload as cuda_overload

        cuda_overload(function, jit_options={"forceinline": True}, strict=False, target="cuda")(lambda *args: gpu)


def prepare(target: str, signature: str, element: str, lanes: int, width: int) -> tuple[Any, ...]:
    """Register every kernel function imported so far, and turn a signature's words into types."""
    for function in list(FUNCTIONS):
        _register(function, target)
    rows, shared, ints = RowsType(element, lanes, width), RowsType(element, lanes, 1), RowsType("int32", 1, 1)
    words = {
        "rows": rows,
        "shared": shared,
        "ints": ints,
        "board": RowsType("int64", 1, 1),
        "int": types.int64,
        "bool": types.boolean,
        "tile": types.NamedTuple((RecordPointer(numba.from_dtype(PLAN)), ints, shared, shared, rows, rows, rows), Tile),
    }
    return tuple(words[word] for word in signature.split())


def cpu_object(function: Callable[..., Any], signature: str, element: str, width: int, symbol: str) -> bytes:
    """An object file that exports `function`, with C's calling convention, as `symbol`."""
    compiled = numba.cfunc(types.void(*prepare("cpu", signature, element, width, width)), forceinline=True, **OPTIONS)(function)
    module, machine = llvm.parse_assembly(compiled.inspect_llvm()), target_machine()
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    # No kernel can raise, so this drops Numba's error reporting, and with it every need for Numba.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    foreign = [f.name for f in module.functions if f.is_declaration and f.name.startswith(("numba_", "Py", "NRT"))]
    if foreign:
        raise RuntimeError(f"{function.__qualname__} can raise or allocate, which kernels must not: it calls {foreign}")
    return bytes(machine.emit_object(module))
