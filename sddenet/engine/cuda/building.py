"""Getting a CUDA kernel ready to launch, on a card or in the simulator.

Numba turns each piece into IR, which is slow and so is kept piece by piece. NVIDIA's compiler then
joins the pieces with a plan's sizes as constants.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from sddenet.engine import cache, cells
from sddenet.engine.plan import Plan
from sddenet.kernels.layout import Job, LayerStorage
from sddenet.kernels.targets.cuda.warps import Tiling
from sddenet.tracing import emit

from .blocks import Block

Launch = Callable[..., None]  # (blocks, *arguments)
_ENTRY = "from sddenet.kernels.entries.cuda import {} as {}\n"


class Piece(NamedTuple):
    name: str
    source: str
    signature: str


class Kernel(NamedTuple):
    pieces: tuple[Piece, ...]  # the body, then the functions that it takes as its last arguments
    tiling: Tiling
    resident: int
    shared: int = 0
    plan: tuple[int, ...] = ()


def rollout_kernel(plan: Plan, block: Block, storage: list[LayerStorage]) -> Kernel:
    functions = {
        name: Piece(name, f"{emit.IMPORTS}\n{function.function(name)}", emit.SIGNATURE)
        for name, function in plan.functions.items()
    }
    cell = plan.cell or _ENTRY.format("no_cell", "cell")
    functions["cell"], order = Piece("cell", cell, cells.SIGNATURE), "observe cell step terminal"
    entry, further = ("run_block_phase", " shared shared ints int") if plan.in_phases else ("run_block", "")
    body = Piece(
        "body", _ENTRY.format(entry, "body"), f"plan{' shared' * 8}{' int' * len(Job._fields)}{further} {order}"
    )
    pieces = body, *(functions[name] for name in order.split())
    ints = plan.pack(block.paths_size, block.scratch_size, storage, block.places)
    return Kernel(pieces, block.tiling, block.resident, block.shared, tuple(ints.tolist()))


def gradient_kernel(tiling: Tiling) -> Kernel:
    """Its warps need nearly all the registers that a thread can have."""
    body = Piece("body", _ENTRY.format("add_up_gradient", "body"), "ints shared shared" + " int" * 6)
    return Kernel((body,), tiling._replace(threads=min(tiling.threads, 256), ahead=0), 1)


def means_kernel(tiling: Tiling) -> Kernel:
    """All of a block's threads work on one row."""
    body = Piece("body", _ENTRY.format("take_means", "body"), "shared shared shared int int int")
    return Kernel((body,), Tiling(tiling.element, 1, min(tiling.threads, 256), False, 0), 1)


def _lowered(piece: Piece, element: str) -> list[str]:
    def build(namespace: dict[str, Any]) -> bytes:
        from sddenet.kernels.compiler.nvidia import lower

        return zlib.compress(json.dumps(lower(namespace[piece.name], piece.signature, element, piece.name)).encode())

    name = cache.key(piece, element, cache.versions("numba", "llvmlite", "numba-cuda"))
    return list(json.loads(zlib.decompress(cache.fetch(name, piece.source, build))))


def assemble(kernel: Kernel, capability: tuple[int, int]) -> Any:
    """Fewer blocks on a processor leave each more registers, which is better than spilling them."""
    from sddenet.kernels.compiler import nvidia

    modules = [module for piece in kernel.pieces for module in _lowered(piece, kernel.tiling.element)]
    for resident in range(kernel.resident, 0, -1):
        built = nvidia.assemble(modules, kernel.pieces[0].signature, kernel.tiling, kernel.plan, resident, capability)
        if not any(built.spills[1:]):
            break
    return built


def cubin(kernel: Kernel, capability: tuple[int, int], toolkit: int) -> bytes:
    name = cache.key(kernel, capability, toolkit, cache.versions("numba", "llvmlite", "numba-cuda"))
    return cache.fetch(name, "", lambda _: assemble(kernel, capability).cubin)
