"""The kernel that runs a traced law: its source for either target, and calling it on the CPU."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from sddenet.kernels.targets.cpu.simd import host_simd
from sddenet.model.sampling import BLOCK_VALUES, Drawer
from sddenet.support.checks import Array
from sddenet.tracing.draws.program import Program
from sddenet.tracing.emit import IMPORTS

from .loading import address

ARGUMENTS = "work, out, numbers, program, key0, key1, first, tiles, size"
_CALL = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 5)


@functools.cache
def draws_source(formulas: tuple[str, ...], target: str, arguments: str = ARGUMENTS) -> str:
    cases = "".join(
        f"    if code == {code}:\n        return {formula.format(a='a', b='b', c='c')}\n"
        for code, formula in enumerate(formulas)
    )
    return f"""\
{IMPORTS}from sddenet.kernels.draws import poisson
from sddenet.kernels.entries.{target} import run_draws

@inline
def formula(code, a, b, c):
{cases}    return a

def body({arguments}):
    run_draws(formula, {arguments})
"""


def _run(law: Program, key: tuple[int, int], paths: range) -> Array:
    width = host_simd().tile // 8
    function = address(
        draws_source(law.formulas, "cpu"), "body", "rows shared shared ints" + " int" * 5, "float64", width
    )
    tiles = -(-len(paths) // width)
    work, out = np.empty((law.rows + 1) * width), np.empty((tiles * width, law.size))
    aligned = work.ctypes.data + -work.ctypes.data % (8 * width)
    _CALL(function)(
        aligned, *(array.ctypes.data for array in (out, law.numbers, law.ints)), *key, paths.start, tiles, law.size
    )
    return out[: len(paths)]


ON_CPU = Drawer(np, _run, BLOCK_VALUES, 2**12)
