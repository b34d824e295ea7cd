"""The SIMD unit of the processor that CPU kernels are built for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Simd:
    name: str
    features: str
    register: int  # bytes in a vector register
    registers: int

    @property
    def tile(self) -> int:
        """Bytes in a tile's row. With two or more registers, each loaded weight is used twice."""
        return max(2 * self.register, 2 * self.registers)

    def block_rows(self, row_bytes: int) -> int:
        """Rows of a product whose sums stay in registers, with three quarters given to them.

        Beyond eight, x86 runs out of general registers for the rows' addresses.
        """
        return min(8, self.registers * 3 // 4 * self.register // row_bytes)


def describe(name: str, features: str) -> Simd:
    enabled = set(features.split(","))
    if "+avx512f" in enabled:
        return Simd(name, features, 64, 32)
    if "+avx" in enabled:
        return Simd(name, features, 32, 16)
    return Simd(name, features, 16, 16 if "+sse2" in enabled else 32)  # SSE, or NEON


@functools.cache
def host_simd() -> Simd:
    """This processor, or the one named by Numba's own NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    return describe(name, os.environ.get("NUMBA_CPU_FEATURES") or llvm.get_host_cpu_features().flatten())


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    simd, target = host_simd(), llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(
        simd.name, simd.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
