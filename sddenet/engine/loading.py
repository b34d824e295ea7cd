"""Compiling a kernel for this CPU, or finding it in the cache, and loading it."""

from __future__ import annotations

import functools
import threading
from typing import Any

import llvmlite.binding as llvm

from sddenet.kernels.targets.cpu.simd import host_simd, target_machine

from . import cache
from .ahead import Task

_loading = threading.Lock()


@functools.cache
def _loader() -> Any:
    """One for all kernels, as making it takes ten times as long as loading one. It owns their machine code."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


def _entry(source: str, signature: str, element: str, width: int) -> str:
    return cache.key(source, signature, element, width, host_simd(), cache.versions("numba", "llvmlite"))


def task(source: str, function: str, signature: str, element: str, width: int) -> Task:
    """For another process to build what `address` will ask for."""
    return Task(_entry(source, signature, element, width), address, (source, function, signature, element, width))


@functools.cache
def address(source: str, function: str, signature: str, element: str, width: int) -> int:
    name = _entry(source, signature, element, width)
    symbol = f"sddenet_{name}"

    def build(namespace: dict[str, Any]) -> bytes:
        from sddenet.kernels.compiler.native import cpu_object

        return cpu_object(namespace[function], signature, element, width, symbol)

    binary = cache.fetch(name, source, build)
    with _loading:
        loader = _loader()
        if not loader.get_function_address(symbol):  # another thread may have asked for the same
            loader.add_object_file(llvm.ObjectFileRef.from_data(binary))
            loader.finalize_object()
        return int(loader.get_function_address(symbol))
