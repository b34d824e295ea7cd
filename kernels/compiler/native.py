"""From kernel source to an object file for this CPU, which loads without Numba.

Numba would optimise and assemble every function together with all that it calls, again at each
level of nesting. Here it only turns each function into IR, and LLVM runs once, on the whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from sddenet.kernels.language.primitives import FUNCTIONS
from sddenet.kernels.targets.cpu.simd import target_machine

from .signatures import argument_types


class _Unassembled(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def finalize(self) -> None:
        self._finalized = True

    def with_callees(self, found: dict[Any, None]) -> dict[Any, None]:
        found[self] = None
        for library in self._linking_libraries:
            if library not in found:
                found |= library.with_callees(found) if isinstance(library, _Unassembled) else {library: None}
        return found


@functools.cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...], inline: bool) -> Any:
    context, flags = cpu_target.target_context, compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.error_model, flags.forceinline = "numpy", inline
    library = _Unassembled(context.codegen(), function.__name__)
    return compiler.compile_extra(cpu_target.typing_context, context, function, arguments, None, flags, {}, library)


def _call(context: Any, builder: Any, lowered: Any, arguments: Any) -> Any:
    """No kernel raises, so the status that Numba returns is ignored."""
    callee, signature = context.declare_function(builder.module, lowered.fndesc), lowered.signature
    return context.call_conv.call_function(builder, callee, signature.return_type, signature.args, arguments)[1]


@functools.cache
def _register(function: Callable[..., Any]) -> None:
    body, _, inline = FUNCTIONS[function]

    def lowered(arguments: Any) -> Any:
        plain = (types.unliteral(kind) for kind in arguments)
        return _lowered(body, tuple(types.int64 if isinstance(kind, types.Integer) else kind for kind in plain), inline)

    class Template(AbstractTemplate):
        key, metadata = staticmethod(function), {"target": "cpu"}

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return lowered(arguments).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.add_linking_libs([lowered(signature.args).library])
        return _call(context, builder, lowered(signature.args), arguments)

    infer_global(function, types.Function(Template))


def cpu_object(function: Callable[..., Any], signature: str, element: str, width: int, symbol: str) -> bytes:
    """An object file that exports `function`, with C's calling convention, as `symbol`."""
    with global_compiler_lock:
        for kernel in list(FUNCTIONS):
            _register(kernel)
        context, arguments = cpu_target.target_context, argument_types(signature, element, width, width)
        lowered, wrapper = _lowered(function, arguments, True), context.create_module(symbol)
        entry = ir.Function(wrapper, ir.FunctionType(ir.VoidType(), map(context.get_value_type, arguments)), symbol)
        builder = ir.IRBuilder(entry.append_basic_block())
        _call(context, builder, lowered, entry.args)
        builder.ret_void()
        module = llvm.parse_assembly(str(wrapper))
        for library in lowered.library.with_callees({}):
            module.link_in(library._get_module_for_linking(), preserve=True)
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    machine, tuning = target_machine(), llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # the source is explicit
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
