"""Compiling a kernel for this CPU, or finding it in the cache, and loading it."""

from __future__ import annotations

import functools
import threading
from typing import Any

import llvmlite.binding as llvm

from sddenet.kernels.targets.cpu.simd import host_simd, target_machine

from . import cache

_loaded: list[Any] = []  # machine code must outlive every address into it
_loading = threading.Lock()


@functools.cache
def address(source: str, function: str, signature: str, element: str, width: int) -> int:
    name = cache.key(source, signature, element, width, host_simd(), cache.versions("numba", "llvmlite"))

    def build(namespace: dict[str, Any]) -> bytes:
        from sddenet.kernels.compiler.native import cpu_object

        return cpu_object(namespace[function], signature, element, width, f"sddenet_{name}")

    binary = cache.fetch(name, source, build)
    with _loading:
        loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        loader.add_object_file(llvm.ObjectFileRef.from_data(binary))
        loader.finalize_object()
        _loaded.append(loader)
        return int(loader.get_function_address(f"sddenet_{name}"))
