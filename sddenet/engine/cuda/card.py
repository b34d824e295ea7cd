"""A real GPU, through CuPy: its limits, its kernels, graphs of launches, and draws made ahead for it."""

from __future__ import annotations

import collections
import functools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from sddenet.engine import ahead
from sddenet.engine.device import Device
from sddenet.model.sampling import Prefetch
from sddenet.support.checks import Array

from .blocks import RESERVED, Limits
from .building import Kernel, Launch, chores, cubin, is_built

QUEUED = 4  # launches that the host may be ahead by


def current_limits() -> Limits:
    device = cupy.cuda.Device()
    attributes, free = device.attributes, device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    capability = divmod(int(device.compute_capability), 10)
    shared = attributes["MaxSharedMemoryPerBlockOptin"] - RESERVED
    return Limits(capability, attributes["MultiProcessorCount"], shared, free)


@functools.cache
def _pools(threads: int) -> tuple[ThreadPoolExecutor, ThreadPoolExecutor]:
    return ThreadPoolExecutor(1, "sddenet"), ThreadPoolExecutor(threads, "sddenet")


def _prefetch(device: Device) -> Prefetch:
    """Copies go on the caller's stream, as its launches do.

    That puts each before the launches that read it, and keeps its memory from reuse until they have run.
    """
    stream = cupy.cuda.get_current_stream()
    if stream.ptr == cupy.cuda.Stream.ptds.ptr:  # another stream in each thread, but all keep order with the null one
        stream = cupy.cuda.Stream.null

    def send(array: Array) -> Any:
        with cupy.cuda.Device(device.index), stream:
            return cupy.asarray(array)

    threads = max(device.threads - 1, 1)
    return Prefetch(cupy, send, *_pools(threads), 2 * threads)


@functools.lru_cache(256)
def _launcher(kernel: Kernel, capability: tuple[int, int], device: int) -> Launch:
    shared = kernel.shared * np.dtype(kernel.tiling.element).itemsize
    with tempfile.TemporaryDirectory() as folder:  # CuPy loads cubins only from files, and does so at once
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin(kernel, capability))
        function = cupy.RawModule(path=str(path)).get_function("kernel")
        function.max_dynamic_shared_size_bytes = shared
    return lambda blocks, *arguments: function((blocks,), (kernel.tiling.threads,), arguments, shared_mem=shared)


class _Graph:
    """The launches of some work, with its temporaries, which must not go to anyone else while it lives.

    They come from the caller's allocator and stream, and so go back there. A pool of the graph's own would never
    return them to the card: in CuPy 14.3, a pool's free blocks outlive it.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._temporaries: list[Any] = []
        self._allocator, self._stream = cupy.cuda.get_allocator(), cupy.cuda.get_current_stream()
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(self._allocate):
            stream.begin_capture()
            try:
                work()
            finally:
                self.launch = stream.end_capture().launch

    def _allocate(self, size: int) -> Any:
        with self._stream:
            self._temporaries.append(self._allocator(size))
        return self._temporaries[-1]


class Card:
    """Puts work on the device at little cost to the host, and keeps the host from running far ahead of it."""

    xp, to_host = cupy, staticmethod(cupy.asnumpy)
    drawn = 2**21, 2**16  # numbers and paths in a block of traced draws, at most

    def __init__(self, device: Device) -> None:
        self.index, self.limits, self.prefetch = device.index, current_limits(), _prefetch(device)
        self._cores = device.threads
        self._graphs: dict[Any, _Graph | None] = {}
        self._events = collections.deque(cupy.cuda.Event(disable_timing=True) for _ in range(QUEUED))

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        """The first call compiles whatever CuPy needs, and the second is recorded as a graph."""
        if key not in self._graphs:
            self._graphs[key] = None
            return work()
        graph = self._graphs[key] = self._graphs[key] or _Graph(work)
        graph.launch()

    def prepare(self, kernels: list[Kernel]) -> None:
        """The first is a rollout. Once that is built, a run may end before another process is of any use."""
        if not is_built(kernels[0], self.limits.capability):
            ahead.start(chores(kernels, self.limits.capability), self._cores)

    def load(self, kernel: Kernel) -> Launch:
        return _launcher(kernel, self.limits.capability, self.index)

    def reuse(self, buffer: Any, moved: bool) -> None:
        """Graphs hold addresses, so they do not outlive a buffer's move."""
        if moved:
            self._graphs.clear()

    def pace(self) -> None:
        """Wait until few launches are queued, or draws would pile up in memory and Ctrl-C would lag."""
        self._events.rotate()
        self._events[0].synchronize()
        self._events[0].record()
