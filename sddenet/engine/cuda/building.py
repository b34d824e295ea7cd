"""Getting a CUDA kernel ready to launch, on a card or in the simulator.

Numba turns each piece into IR, which is slow and so is kept piece by piece. NVIDIA's compiler then
joins the pieces with a plan's sizes as constants.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sddenet.engine import cache, cells
from sddenet.engine.ahead import Chore, Task
from sddenet.engine.drawing import ARGUMENTS, draws_source
from sddenet.engine.plan import Plan
from sddenet.kernels.layout import Job
from sddenet.kernels.targets.cuda.warps import Tiling
from sddenet.tracing import emit

from .blocks import Block, Limits

Launch = Callable[..., None]  # (blocks, *arguments)
THREADS = 256  # in a block of any kernel but the rollout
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


def rollout_kernel(plan: Plan, block: Block) -> Kernel:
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
    ints = plan.pack(block.paths_size, block.scratch_size, block.storage, block.places)
    return Kernel(pieces, block.tiling, block.resident, block.shared, tuple(ints.tolist()))


def gradient_kernel(tiling: Tiling, limits: Limits) -> Kernel:
    """Its warps need nearly all the registers that a thread can have."""
    threads = min(limits.threads, THREADS)
    body = Piece("body", _ENTRY.format("add_up_gradient", "body"), "ints shared shared" + " int" * 6)
    return Kernel((body,), Tiling(tiling.element, tiling.width, threads, tiling.tensor_cores, 0), 1)


def _plain_kernel(body: Piece, element: str, limits: Limits, width: int = 1) -> Kernel:
    return Kernel((body,), Tiling(element, width, min(limits.threads, THREADS) // width * width, False, 0), 1)


def means_kernel(element: str, limits: Limits) -> Kernel:
    """All of a block's threads work on one row."""
    return _plain_kernel(
        Piece("body", _ENTRY.format("take_means", "body"), "shared " * 3 + "int " * 3), element, limits
    )


def product_kernel(element: str, limits: Limits) -> Kernel:
    body = Piece("body", _ENTRY.format("multiply_matrices", "body"), "shared " * 3 + "int " * 7)
    return _plain_kernel(body, element, limits)


def draws_kernel(formulas: tuple[str, ...], limits: Limits) -> Kernel:
    """A warp writes four adjacent numbers of each of eight paths, which fill the memory's sectors."""
    source = draws_source(formulas, "cuda", f"{ARGUMENTS}, rows, blocks")
    body = Piece("body", source, "shared " * 3 + "ints " + "int " * 7)
    return _plain_kernel(body, "float64", limits, 8 if limits.threads >= 32 else min(limits.threads, 2))


def _piece_name(piece: Piece, element: str) -> str:
    return cache.key(piece, element, cache.versions("numba", "llvmlite", "numba-cuda"))


def _cubin_name(kernel: Kernel, capability: tuple[int, int]) -> str:
    return cache.key(kernel, capability, cache.versions("numba", "llvmlite", "numba-cuda", "cuda-bindings"))


def _lowered(piece: Piece, element: str) -> list[str]:
    def build(namespace: dict[str, Any]) -> bytes:
        from sddenet.kernels.compiler.nvidia import lower

        return zlib.compress(json.dumps(lower(namespace[piece.name], piece.signature, element, piece.name)).encode())

    return list(json.loads(zlib.decompress(cache.fetch(_piece_name(piece, element), piece.source, build))))


def assemble(kernel: Kernel, capability: tuple[int, int]) -> Any:
    from sddenet.kernels.compiler import nvidia

    modules = [module for piece in kernel.pieces for module in _lowered(piece, kernel.tiling.element)]
    return nvidia.assemble(modules, kernel.pieces[0].signature, kernel.tiling, kernel.plan, kernel.resident, capability)


def cubin(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    return cache.fetch(_cubin_name(kernel, capability), "", lambda _: assemble(kernel, capability).cubin)


def is_built(kernel: Kernel, capability: tuple[int, int]) -> bool:
    return cache.holds(_cubin_name(kernel, capability))


def chores(kernels: Iterable[Kernel], capability: tuple[int, int]) -> list[Chore]:
    """Each rollout is one. Beside the first, whose body takes longest, go its other pieces and all small kernels."""
    tasks = {kernel: Task(_cubin_name(kernel, capability), cubin, (kernel, capability)) for kernel in kernels}
    first, *others = (kernel for kernel in tasks if kernel.plan)
    element = first.tiling.element
    pieces = [Task(_piece_name(piece, element), _lowered, (piece, element)) for piece in first.pieces[1:]]
    small = [task for kernel, task in tasks.items() if not kernel.plan]
    return [[tasks[first]], pieces, small, *([tasks[kernel]] for kernel in others)]
