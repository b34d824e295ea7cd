"""Getting a CUDA kernel ready to launch, on a card or in the simulator.

Numba turns each piece into IR, which is slow and so is kept piece by piece. NVIDIA's compiler then
joins the pieces with a plan's sizes as constants.
"""

from __future__ import annotations

import functools
import json
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..kernels.layout import Job
from ..kernels.primitives import Rows
from ..kernels.warps import Shape
from ..tracing import emit
from . import cache
from .base import cell_source
from .cuda_plan import Block
from .plan import Plan

Launch = Callable[..., None]  # (blocks, *arguments)
_ENTRY = "from sddenet.kernels.gpu_entry import {} as {}\n"


class Piece(NamedTuple):
    name: str
    source: str
    signature: str


class Kernel(NamedTuple):
    pieces: tuple[Piece, ...]  # the body, then the functions that it takes as its last arguments
    shape: Shape
    resident: int
    shared: int = 0
    plan: tuple[int, ...] = ()


def rollout_kernel(plan: Plan, block: Block) -> Kernel:
    functions = {
        name: Piece(name, f"{emit.IMPORTS}\n{function.function(name)}", emit.SIGNATURE)
        for name, function in plan.functions.items()
    }
    cell = cell_source(plan.cell) if plan.cell else _ENTRY.format("no_cell", "cell")
    functions["cell"], order = Piece("cell", cell, "tile rows rows bool bool"), "observe cell step terminal"
    body = Piece("body", _ENTRY.format("run_block", "body"), f"plan{' shared' * 8}{' int' * len(Job._fields)} {order}")
    pieces = body, *(functions[name] for name in order.split())
    return Kernel(pieces, block.shape, block.resident, block.shared, tuple(plan.pack()[0].tolist()))


def gradient_kernel(shape: Shape) -> Kernel:
    """Its warps need nearly all the registers that a thread can have."""
    body = Piece("body", _ENTRY.format("add_up_gradient", "body"), "ints shared shared" + " int" * 6)
    return Kernel((body,), shape._replace(threads=min(shape.threads, 256), ahead=0), 1)


def _lowered(piece: Piece, element: str) -> list[str]:
    def build(namespace: dict[str, Any]) -> bytes:
        from ..kernels.compiler.nvidia import lower

        return zlib.compress(json.dumps(lower(namespace[piece.name], piece.signature, element, piece.name)).encode())

    name = cache.key(piece, element, cache.versions("numba", "llvmlite", "numba-cuda"))
    return list(json.loads(zlib.decompress(cache.fetch(name, piece.source, build))))


def assemble(kernel: Kernel, capability: tuple[int, int]) -> Any:
    """Fewer blocks on a processor leave each more registers, which is better than spilling them."""
    from ..kernels.compiler import nvidia

    modules = [module for piece in kernel.pieces for module in _lowered(piece, kernel.shape.element)]
    for resident in range(kernel.resident, 0, -1):
        built = nvidia.assemble(modules, kernel.pieces[0].signature, kernel.shape, kernel.plan, resident, capability)
        if " 0 bytes spill stores" in built.log:
            break
    return built


def cubin(kernel: Kernel, capability: tuple[int, int], toolkit: int) -> bytes:
    name = cache.key(kernel, capability, toolkit, cache.versions("numba", "llvmlite", "numba-cuda"))
    return cache.fetch(name, "", lambda _: assemble(kernel, capability).cubin)


@functools.lru_cache(256)
def on_card(kernel: Kernel, capability: tuple[int, int], device: int) -> Launch:
    import cupy

    shared = kernel.shared * np.dtype(kernel.shape.element).itemsize
    with tempfile.TemporaryDirectory() as folder:  # CuPy loads cubins only from files, and does so at once
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin(kernel, capability, cupy.cuda.runtime.runtimeGetVersion()))
        function = cupy.RawModule(path=str(path)).get_function("kernel")
        function.max_dynamic_shared_size_bytes = shared
    return lambda blocks, *arguments: function((blocks,), (kernel.shape.threads,), arguments, shared_mem=shared)


def in_simulator(kernel: Kernel) -> Launch:
    from ..kernels.compiler.nvidia import simulate

    body, *functions = (cache.load_source(piece.source, "simulated")[piece.name] for piece in kernel.pieces)
    plan, shape = [np.array(kernel.plan)] if kernel.plan else [], kernel.shape

    def launch(blocks: int, *arguments: Any) -> None:
        values = [
            Rows(value.reshape(-1)) if isinstance(value, np.ndarray) else int(value) for value in (*plan, *arguments)
        ]
        block = shape.width, shape.threads // shape.width
        simulate(body, blocks, block, (*values, *functions), kernel.shared, shape.element)

    return launch
