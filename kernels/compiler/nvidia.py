"""Everything that touches numba-cuda: compiling to a cubin, which needs no GPU, and the simulator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 still uses it, and NumPy 2.5 has dropped it
    np.row_stack = np.vstack

from llvmlite import ir
from numba import cuda

from sddenet.kernels.language.primitives import FUNCTIONS, thread
from sddenet.kernels.targets.cuda.warps import Tiling

OLDEST = (7, 5)


class Assembled(NamedTuple):
    ptx: str
    cubin: bytes
    spills: list[int]  # bytes of stack frame, spill stores and spill loads


@functools.cache
def _register(function: Callable[..., Any]) -> None:
    from numba.cuda.extending import overload

    body = FUNCTIONS[function][1]
    overload(function, jit_options={"forceinline": True}, strict=False, target="cuda")(lambda *args: body)


def _unroll_marked_loops(module: Any) -> None:
    for function in module.functions:
        for header in (block for block in function.blocks if getattr(block, "unrolled", False)):
            loop = ir.MDValue(module, [], str(len(module.metadata)))
            loop.operands = loop, module.add_metadata(["llvm.loop.unroll.full"])
            header.terminator.set_metadata("llvm.loop", loop)  # the compiler moves this test to the loop's end


def lower(function: Callable[..., Any], signature: str, element: str, symbol: str) -> list[str]:
    """One piece of a kernel, as modules of NVVM IR that suit any card, block and plan."""
    from numba.cuda.compiler import compile_cuda

    from .lanes import LINKED
    from .signatures import argument_types

    for kernel in list(FUNCTIONS):
        _register(kernel)
    # Callees ask for the current device, even when they are only being compiled.
    with mock.patch.object(cuda.dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=OLDEST)):
        types, options = argument_types(signature, element, 1, LINKED), {"abi": "c", "abi_info": {"abi_name": symbol}}
        modules = compile_cuda(function, None, types, forceinline=True, cc=OLDEST, **options).library.modules
    for module in modules:
        _unroll_marked_loops(module)
    modules[0].get_global(symbol).attributes.add("alwaysinline")
    # Numba's names are unique only within a process, and the pieces may come from several.
    return [str(module).replace('@"_ZN', f'@"{symbol}_ZN') for module in dict.fromkeys(modules)]


def join(modules: list[str]) -> str:
    """One module, in which only the first's functions are visible. NVVM would compile every visible one apart."""
    text = modules[0]
    for index, module in enumerate(modules[1:], 1):
        module = re.sub(r"(?m)^(target |!nvvm).*$", "", module)
        module = re.sub(r"!(\d+)", rf"!{index}000\1", module)  # metadata goes by number
        text += "\n" + re.sub(r"(?m)^define (linkonce_odr )?", "define internal ", module)
    known = set(re.findall(r'(?m)^define [^@]*(@"[^"]+")', text))

    def first_only(line: re.Match[str]) -> str:
        repeated = line[1] in known
        known.add(line[1])
        return "" if repeated else line[0]

    return re.sub(r'(?m)^(?:declare [^@]*)?(@"[^"]+").*$', first_only, text)


def _linked(ptx: str, capability: tuple[int, int]) -> Assembled:
    from cuda.bindings import nvjitlink

    from .launch import ENTRY

    linker = nvjitlink.create(2, ["-arch=sm_{}{}".format(*capability), "-verbose"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx.encode()), ENTRY)
        nvjitlink.complete(linker)
        cubin, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return Assembled(
        ptx, bytes(cubin), [int(count) for count in re.findall(r"(\d+) bytes (?:spill|stack)", log.decode())]
    )


def assemble(
    pieces: list[str], signature: str, tiling: Tiling, plan: Sequence[int], blocks: int, capability: tuple[int, int]
) -> Assembled:
    """A cubin of which a processor can hold up to `blocks`. Unlike PTX, it loads on a driver older than the compiler.

    Fewer blocks on a processor leave each more registers, which is better than spilling them.
    """
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.descriptor import cuda_target

    from .launch import add_entry, add_instructions, add_tiling

    entry, shaped, instructions = map(cuda_target.target_context.create_module, ("entry", "tiling", "instructions"))
    kernel = add_entry(entry, tiling, signature, plan)
    nvvm.set_cuda_kernel(kernel)
    nvvm.set_launch_bounds(kernel, (tiling.threads, blocks))
    add_tiling(shaped, tiling, signature)
    add_instructions(instructions, tiling)
    whole = join([str(entry), str(shaped), str(instructions), *pieces])
    ptx = nvvm.compile_ir(whole, arch="compute_{}{}".format(*capability)).decode().rstrip("\0")
    for resident in range(blocks, 0, -1):
        built = _linked(re.sub(r"\.minnctapersm \d+", f".minnctapersm {resident}", ptx), capability)
        if not any(built.spills[1:]):
            break
    return built


def _simulated_thread(function: Callable[..., Any], arguments: tuple[Any, ...], shared: list[Any]) -> None:
    thread.x, thread.y, rank = cuda.threadIdx.x, cuda.threadIdx.y, cuda.threadIdx.z
    thread.width, thread.height, thread.cluster = cuda.blockDim.x, cuda.blockDim.y, shared[cuda.blockIdx.x]
    thread.block, thread.shared = cuda.blockIdx.x * cuda.blockDim.z + rank, thread.cluster[rank]
    thread.barrier = cuda.syncthreads
    with np.errstate(all="ignore"):
        function(*arguments)


def simulate(
    function: Callable[..., Any], blocks: int, tiling: Tiling, arguments: tuple[Any, ...], shared: int
) -> None:
    """Run the kernel's Python source, with shared memory that starts as NaN to expose unwritten reads.

    The simulator runs one block at a time, so a cluster's blocks are the layers of one.
    """
    clusters, block = blocks // tiling.cluster, (tiling.width, tiling.threads // tiling.width, tiling.cluster)
    memory = [[np.full(shared, np.nan, tiling.element) for _ in range(tiling.cluster)] for _ in range(clusters)]
    cuda.jit(_simulated_thread)[clusters, block](function, arguments, memory)
