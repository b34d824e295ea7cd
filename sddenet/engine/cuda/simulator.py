"""Numba's CUDA simulator, standing in for a card. It suits only tiny problems."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sddenet.engine import cache
from sddenet.kernels.language.primitives import Rows
from sddenet.support.checks import Array

from .blocks import Limits
from .building import Kernel, Launch


def _check_arguments(kernel: Kernel, arguments: tuple[Any, ...]) -> None:
    """CuPy hands over an array's address and a number's own bytes, whatever the kernel expects."""
    kinds = {"shared": kernel.tiling.element, "ints": "int32", "int": "int64"}
    words = [word for word in kernel.pieces[0].signature.split() if word in kinds]
    for word, value in zip(words, arguments, strict=True):
        array = np.asarray(value)
        if array.dtype != kinds[word] or not array.flags.c_contiguous or (array is value) == (word == "int"):
            raise TypeError(f"A kernel's `{word}` cannot be {value!r}.")


def launcher(kernel: Kernel) -> Launch:
    from sddenet.kernels.compiler.nvidia import simulate

    body, *functions = (cache.load_source(piece.source, "simulated")[piece.name] for piece in kernel.pieces)
    plan, tiling = [np.array(kernel.plan)] if kernel.plan else [], kernel.tiling

    def launch(blocks: int, *arguments: Any) -> None:
        _check_arguments(kernel, arguments)
        values = [
            Rows(value.reshape(-1)) if isinstance(value, np.ndarray) else int(value) for value in (*plan, *arguments)
        ]
        simulate(body, blocks, tiling, (*values, *functions), kernel.shared)

    return launch


class Simulator:
    """Has the members of `card.Card`, on NumPy arrays."""

    xp, prefetch, index, drawn = np, None, -1, (2**10, 4)
    limits = Limits((9, 0), processors=2, shared=227 * 1024, memory=2**30, threads=2, warp=1)

    def to_host(self, array: Array) -> Array:
        return np.array(array)

    def prepare(self, kernels: list[Kernel]) -> None:
        pass

    def load(self, kernel: Kernel) -> Launch:
        return launcher(kernel)

    def reuse(self, buffer: Array, moved: bool) -> None:
        """Whatever a kernel reads before writing it is NaN."""
        buffer.fill(np.nan)

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        work()

    def pace(self) -> None:
        pass
