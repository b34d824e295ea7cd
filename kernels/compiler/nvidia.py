"""Everything that touches numba-cuda: compiling to a cubin, which needs no GPU, and the simulator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 still uses it, and NumPy 2.5 has dropped it
    np.row_stack = np.vstack

from numba import cuda

from ..primitives import FUNCTIONS, thread

ENTRY = "rollout"


class Assembled(NamedTuple):
    ptx: str
    cubin: bytes
    log: str  # the assembler's report of registers and spills


@functools.cache
def _register(function: Callable[..., Any]) -> None:
    from numba.cuda.extending import overload

    body = FUNCTIONS[function][1]
    overload(function, jit_options={"forceinline": True}, strict=False, target="cuda")(lambda *args: body)


def assemble(
    function: Callable[..., Any], signature: str, element: str, width: int, threads: int, capability: tuple[int, int]
) -> Assembled:
    """A cubin whose kernel is named ENTRY. Unlike PTX, it also loads on a driver older than the compiler."""
    from cuda.bindings import nvjitlink

    from .signatures import argument_types

    for kernel in list(FUNCTIONS):
        _register(kernel)
    # Callees ask for the current device, even when they are only being compiled.
    device = SimpleNamespace(compute_capability=capability)
    with mock.patch.object(cuda.dispatcher, "get_current_device", lambda: device):
        types = argument_types(signature, element, 1, width)
        ptx = cuda.compile_ptx(function, types, cc=capability, launch_bounds=threads)[0]
    ptx = ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], ENTRY)
    linker = nvjitlink.create(2, ["-arch=sm_{}{}".format(*capability), "-verbose"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx.encode()), ENTRY)
        nvjitlink.complete(linker)
        cubin, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return Assembled(ptx, bytes(cubin), log.decode())


def _simulated_thread(function: Callable[..., Any], arguments: tuple[Any, ...], shared: list[Any]) -> None:
    thread.x, thread.y, thread.width, thread.height = (
        cuda.threadIdx.x,
        cuda.threadIdx.y,
        cuda.blockDim.x,
        cuda.blockDim.y,
    )
    thread.block, thread.barrier, thread.shared = cuda.blockIdx.x, cuda.syncthreads, shared[cuda.blockIdx.x]
    with np.errstate(all="ignore"):
        function(*arguments)


def simulate(
    function: Callable[..., Any],
    blocks: int,
    block: tuple[int, int],
    arguments: tuple[Any, ...],
    shared: int,
    dtype: Any,
) -> None:
    """Run the kernel's Python source, with shared memory that starts as NaN to expose unwritten reads."""
    memory = [np.full(shared, np.nan, dtype) for _ in range(blocks)]
    cuda.jit(_simulated_thread)[blocks, block](function, arguments, memory)
