"""What an engine needs of a real GPU beside its kernels: its limits, graphs of launches, and a supply of draws."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy

from ..checks import Array
from ..sampling import Supply
from .cuda_plan import RESERVED, Limits
from .device import Device

QUEUED = 4  # launches that the host may be ahead by


def limits() -> Limits:
    device = cupy.cuda.Device()
    attributes, free = device.attributes, device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    capability = divmod(int(device.compute_capability), 10)
    shared = attributes["MaxSharedMemoryPerBlockOptin"] - RESERVED
    return Limits(capability, attributes["MultiProcessorCount"], shared, free)


@functools.cache
def supply(device: Device) -> Supply:
    """Copies go on the default stream, which orders them before the launches that read them."""

    def send(array: Array) -> Any:
        with cupy.cuda.Device(device.index), cupy.cuda.Stream.null:
            return cupy.asarray(array)

    threads = max(device.threads - 1, 1)
    return Supply(cupy, send, ThreadPoolExecutor(1, "sddenet"), ThreadPoolExecutor(threads, "sddenet"), 2 * threads)


class Queue:
    """Puts work on the device at little cost to the host, and keeps the host from running far ahead of it."""

    def __init__(self) -> None:
        self._graphs: dict[Any, Any] = {}
        self._memory = cupy.cuda.MemoryPool()  # a graph's temporaries must never go to anyone else
        self._events = collections.deque(cupy.cuda.Event(disable_timing=True) for _ in range(QUEUED))

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        """The first call compiles whatever CuPy needs, and the second is recorded as a graph."""
        if key not in self._graphs:
            self._graphs[key] = None
            with cupy.cuda.using_allocator(self._memory.malloc):
                return work()
        if self._graphs[key] is None:
            with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(self._memory.malloc):
                stream.begin_capture()
                try:
                    work()
                finally:
                    graph = stream.end_capture()
            self._graphs[key] = graph
        self._graphs[key].launch()

    def forget(self) -> None:
        self._graphs.clear()

    def pace(self) -> None:
        """The device stays busy meanwhile. Without this, draws would pile up in memory and Ctrl-C would lag."""
        self._events.rotate()
        self._events[0].synchronize()
        self._events[0].record()
