"""A CUDA driver without a GPU, under the real CuPy: it keeps memory, streams and graphs, and runs no kernel.

CuPy checks each call's types and shapes and compiles its own kernels as it would for a card, so this finds a call
that it refuses, or that a graph cannot record. It says nothing of values or of speed. CuPy 14.3 reaches CUDA through
the C functions that `cuda.bindings` exports, and `Driver.install` replaces those before CuPy is imported.
"""

import ctypes
import itertools
import sys
import threading
from collections import Counter

import numpy as np
from cuda.bindings import cydriver, cyruntime, runtime

from sddenet.engine.cuda.blocks import RESERVED

_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 11)  # the most arguments are a launch's
_NAME = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_CAPSULE = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
_REFUSED, _MESSAGE = 1, ctypes.create_string_buffer(b"refused by the hollow driver")
_GIVE_A_HANDLE = (
    "cudaStreamCreateWithPriority cudaEventCreateWithFlags cuModuleLoad cuModuleLoadData cuModuleGetFunction"
).split()
_DO_NOTHING = (
    "cudaSetDevice cudaGetLastError cudaEventQuery cudaEventRecord cudaEventDestroy cudaStreamDestroy "
    "cudaGraphDestroy cudaGraphExecDestroy cuModuleUnload"
).split()
UNASKED_SHARED = 48 * 1024  # bytes that a kernel may use without asking for more


def _put(address, value, kind=ctypes.c_int32):
    kind.from_address(address).value = value


def _int(register):
    """A C int leaves the upper half of its register undefined."""
    return register & 0xFFFFFFFF


class Driver:
    """`counts` has the waits, copies and launches so far, and `faults` all that a card would have refused."""

    def __init__(self, limits):
        self.limits, self.counts, self.faults = limits, Counter(), []
        self.memory = {}
        self._handles, self._callbacks = itertools.count(4096, 16), []
        self._recording = {}  # the work so far, by stream
        self._graphs, self._shared, self._recorder = {}, {}, None

    def install(self):
        assert "cupy" not in sys.modules
        for exported in cyruntime.__pyx_capi__, cydriver.__pyx_capi__:
            for name, capsule in exported.items():
                self._callbacks.append(callback := _FUNCTION(self._function(name)))
                exported[name] = _CAPSULE(ctypes.cast(callback, ctypes.c_void_p), _NAME(capsule), None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # CuPy frees things until the interpreter ends

    def _function(self, name):
        def called(*arguments):
            try:
                if name in _GIVE_A_HANDLE:
                    _put(arguments[0], next(self._handles), ctypes.c_uint64)
                elif name not in _DO_NOTHING:
                    return getattr(self, name)(*arguments) or 0
            except Exception as error:
                self.faults.append(f"{name}: {error}")
                return _REFUSED
            return 0

        return called

    def __getattr__(self, name):
        raise NotImplementedError("it is not modelled")

    def cudaGetErrorName(self, *_):
        return ctypes.addressof(_MESSAGE)

    cudaGetErrorString = cudaGetErrorName

    def cuGetErrorName(self, status, out, *_):
        _put(out, ctypes.addressof(_MESSAGE), ctypes.c_uint64)

    cuGetErrorString = cuGetErrorName

    def cudaGetDevice(self, out, *_):
        _put(out, 0)

    def cudaGetDeviceCount(self, out, *_):
        _put(out, 1)

    def cudaRuntimeGetVersion(self, out, *_):
        _put(out, 13000)

    cudaDriverGetVersion = cudaRuntimeGetVersion

    def cudaGetDeviceProperties(self, out, *_):
        properties = runtime.cudaDeviceProp(_ptr=out)
        properties.name = b"a hollow card".ljust(256, b"\0")
        properties.major, properties.minor = self.limits.capability

    def cudaDeviceGetAttribute(self, out, attribute, *_):
        kinds, limits = runtime.cudaDeviceAttr, self.limits
        known = {
            kinds.cudaDevAttrComputeCapabilityMajor: limits.capability[0],
            kinds.cudaDevAttrComputeCapabilityMinor: limits.capability[1],
            kinds.cudaDevAttrMultiProcessorCount: limits.processors,
            kinds.cudaDevAttrMaxSharedMemoryPerBlockOptin: limits.shared + RESERVED,
        }
        _put(out, known.get(_int(attribute), 0))

    def cudaMemGetInfo(self, free, total, *_):
        _put(total, self.limits.memory, ctypes.c_uint64)
        _put(free, self.limits.memory - self.used, ctypes.c_uint64)

    @property
    def used(self):
        return sum(map(len, list(self.memory.values())))

    def cudaMalloc(self, out, size, *_):
        block = np.zeros(size, np.uint8)
        self.memory[block.ctypes.data] = block
        _put(out, block.ctypes.data, ctypes.c_uint64)

    def cudaFree(self, address, *_):
        del self.memory[address]

    cudaHostAlloc, cudaFreeHost = cudaMalloc, cudaFree

    def cudaPointerGetAttributes(self, out, *_):
        ctypes.memset(out, 0, 24)  # an ordinary address on the host

    def _queued(self, stream, kind):
        """Whether the work is done now, and not recorded."""
        if stream in self._recording:
            self._recording[stream] += 1
            return False
        assert threading.get_ident() != self._recorder, "work on another stream would be missing from the graph"
        self.counts[kind] += 1
        return True

    def cudaMemsetAsync(self, address, value, size, stream, *_):
        if self._queued(stream, "launches"):
            ctypes.memset(address, _int(value), size)

    def cudaMemcpyAsync(self, target, source, size, direction, stream, *_):
        if self._queued(stream, {1: "copies to the card", 2: "copies to the host"}.get(_int(direction), "launches")):
            ctypes.memmove(target, source, size)

    def cudaStreamSynchronize(self, stream, *_):
        assert stream not in self._recording, "a wait cannot be recorded"
        self.counts["waits"] += 1

    def cudaEventSynchronize(self, *_):
        self.counts["paces"] += 1

    def cudaEventElapsedTime(self, out, *_):
        _put(out, 0)

    def cuFuncSetAttribute(self, function, attribute, value, *_):
        assert _int(value) <= self.limits.shared + RESERVED, "more shared memory than a block can have"
        self._shared[function] = _int(value)

    def cuLaunchKernel(self, function, *launch):
        sizes, shared = list(map(_int, launch[:6])), _int(launch[6])
        assert min(sizes) > 0 and np.prod(sizes[3:]) <= 1024, f"a launch of {sizes}"
        assert shared <= self._shared.get(function, UNASKED_SHARED), "shared memory that was not asked for"
        self._queued(launch[7], "launches")

    def cudaStreamIsCapturing(self, stream, out, *_):
        _put(out, stream in self._recording)

    def cudaStreamBeginCapture(self, stream, *_):
        assert stream and stream not in self._recording, "this stream cannot be recorded"
        self._recording[stream], self._recorder = 0, threading.get_ident()

    def cudaStreamEndCapture(self, stream, out, *_):
        self._graphs[graph := next(self._handles)] = self._recording.pop(stream)
        self._recorder = None
        self.counts["graphs recorded"] += 1
        _put(out, graph, ctypes.c_uint64)

    def cudaGraphInstantiate(self, out, graph, *_):
        _put(out, graph, ctypes.c_uint64)

    def cudaGraphLaunch(self, graph, stream, *_):
        assert stream not in self._recording, "a graph cannot be launched into another"
        self.counts["graph launches"] += 1
        self.counts["launches in graphs"] += self._graphs[graph]
