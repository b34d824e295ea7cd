"""Running on a GPU through CuPy, or in Numba's CUDA simulator through NumPy.

Nothing here waits for the device. While it runs one iteration, the host draws the next one's histories.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..kernels import layout
from ..kernels.primitives import Rows
from ..sampling import Draws
from . import cache
from .base import Engine
from .cuda_plan import SIGNATURE, THREADS, Limits, choose_block, kernel_source
from .device import Device
from .plan import Plan

SIMULATED = Limits((9, 0), processors=2, shared=227 * 1024, memory=2**30, threads=2)
MEMORY_SHARE = 0.35  # of what is free, for one launch: products copy parts of the tape, and validation needs room
LAUNCH_PATHS = 2**16
LAUNCH_INPUTS = 2**26  # numbers drawn on the host for one launch


def _limits(cupy: Any) -> Limits:
    device = cupy.cuda.Device()
    attributes, free = device.attributes, device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    capability = divmod(int(device.compute_capability), 10)
    shared = attributes["MaxSharedMemoryPerBlockOptin"] - 1024  # the linker reserves this much for itself
    return Limits(capability, attributes["MultiProcessorCount"], shared, free)


@functools.cache
def _kernel(source: str, element: str, width: int, capability: tuple[int, int], shared: int, device: int) -> Any:
    import cupy

    def build(namespace: dict[str, Any]) -> bytes:
        from ..kernels.compiler.nvidia import assemble

        return assemble(namespace["kernel"], SIGNATURE, element, width, THREADS, capability).cubin

    versions = cache.versions("numba", "llvmlite", "numba-cuda"), cupy.cuda.runtime.runtimeGetVersion()
    cubin = cache.fetch(cache.key(source, element, width, THREADS, capability, versions), source, build)
    with tempfile.TemporaryDirectory() as folder:  # CuPy loads cubins only from files, and does so at once
        path = Path(folder, "rollout.cubin")
        path.write_bytes(cubin)
        kernel = cupy.RawModule(path=str(path)).get_function("rollout")
        kernel.max_dynamic_shared_size_bytes = shared
    return kernel


class CudaEngine(Engine):
    def __init__(self, plan: Plan, device: Device, paths: int, training: bool) -> None:
        super().__init__(plan, device, training)
        if not device.simulated:
            import cupy

            self.xp = cupy
        xp, f = self.xp, plan.fields
        limits = SIMULATED if device.simulated else _limits(xp)
        self.block = choose_block(plan, min(paths, LAUNCH_PATHS), limits)
        self.width, self._frames_count = self.block.width, f["warm"] + f["steps"]
        inputs = f["history_points"] * f["n"] + f["steps"] * f["noises"]
        rows = training * self._frames_count * f["frame_size"] + f["paths_size"] + f["scratch_size"] + inputs
        per_path, unit = rows * self.dtype.itemsize, max(self.width, 2)
        self.chunk = (
            int(min(MEMORY_SHARE * limits.memory / per_path, LAUNCH_PATHS, max(LAUNCH_INPUTS / inputs, unit)))
            // unit
            * unit
        )
        if not self.chunk:
            raise ValueError(
                f"{plan.model.name} needs about {unit * per_path / MEMORY_SHARE / 1e9:,.2f} GB on {device.name}, "
                f"which has {limits.memory / 1e9:,.2f} GB free. Use fewer steps, a smaller network or device='cpu'."
            )
        source, count = kernel_source(plan, self.block), f["weight_count"]
        if device.simulated:
            self._kernel = cache.load_source(source, "simulated")["kernel"]
        else:
            self._kernel = _kernel(source, self.dtype.name, self.width, limits.capability, limits.shared, device.index)
        self._buffers: dict[str, Any] = {}
        with self._memory():
            self._ints, self.reals = map(xp.asarray, plan.pack())
            flat = plan.policy.flat_weights()[:count]
            self._both = xp.asarray(np.concatenate([flat, flat, [0.0]]), self.dtype)
            self.weights, self._transposed = self._both[:count], self._both[count:-1]
            places = [
                layer["weights"] + np.arange(layer["rows"] * layer["cols"]).reshape(layer["rows"], -1).T
                for layer in plan.layers[: f["layer_count"]]
            ]
            self._transpose = xp.asarray(np.concatenate([np.zeros(0, int), *(part.ravel() for part in places)]))
            self._sum = xp.zeros(count, self.dtype)

    @contextmanager
    def _memory(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise MemoryError(
                f"{self.device.name} ran out of memory ({error}). Stop other programs that use it, "
                "or use a smaller batch or device='cpu'."
            ) from None

    def _reserve(self, name: str, size: int) -> Any:
        """Uninitialised, and in the simulator poisoned."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = self.xp.empty(max(size, 1), self.dtype)
        if self.device.simulated:
            self._buffers[name].fill(np.nan)
        return self._buffers[name][: max(size, 1)]

    def _reserve_tape(self, rows: int, paths: int) -> tuple[Any, tuple[int, int, int]]:
        """Also sets `_tape`, as [row, frame, path].

        A warp's accesses fall in whole 32-byte sectors if narrow tiles have their rows adjacent,
        and wide ones their paths.
        """
        frames = self._frames_count
        memory = self._reserve("tape", rows * frames * paths)
        used = memory[: rows * frames * paths]
        if self.width < 8:
            self._tape = used.reshape(frames, paths, rows).transpose(2, 0, 1)
            return memory, (1, paths * rows, rows)
        self._tape = used.reshape(rows, frames, paths)
        return memory, (frames * paths, paths, 1)

    def _launch(self, job: layout.Job, draws: Draws, fresh: bool) -> Any:
        xp, f, block, width = self.xp, self.plan.fields, self.block, self.width
        tiles = -(-job.count // width)
        kept = f["frame_size"] if job.backward else job.record * (f["inputs"] + f["observed"])
        with self._memory():
            tape, strides = self._reserve_tape(kept, tiles * width)
            sizes = {
                "paths": f["paths_size"],
                "scratch": f["scratch_size"] * (not block.scratch_on_chip),
                "results": layout.RESULT_ROWS,
            }
            own = [self._reserve(name, rows * tiles * width) for name, rows in sizes.items()]
            history = xp.asarray(draws.history).ravel()
            noise = history if draws.noise is None else xp.asarray(draws.noise).ravel()
            if f["weight_count"]:
                self.weights.take(self._transpose, out=self._transposed)
            shared, numbers = (self._ints, self.reals, self._both, history, noise, tape), (*strides, kept, *job)
            if self.device.simulated:
                from ..kernels.compiler.nvidia import simulate

                arguments = *map(Rows, shared), *(Rows(buffer, 0, width) for buffer in own), *map(int, numbers)
                simulate(self._kernel, tiles, (width, block.height), arguments, block.shared, self.dtype)
            else:
                arguments = *shared, *own, *map(np.int64, numbers)
                self._kernel((tiles,), (width, block.height), arguments, shared_mem=block.shared * self.dtype.itemsize)
            if job.backward:
                self._add_gradient(fresh)
        self._paths = own[0].reshape(tiles, -1, width)
        return own[2].reshape(tiles, -1, width)

    def _add_gradient(self, fresh: bool) -> None:
        """One product per layer, over all frames and paths on the tape."""
        for index, layer in enumerate(self.plan.layers):
            rows, cols, frames = layer["rows"], layer["cols"], self._tape[:, layer["first"] :]
            outputs, inputs = (
                frames[layer["target"] :][:rows].reshape(rows, -1),
                frames[layer["source"] :][:cols].reshape(cols, -1),
            )
            total = self._sum[layer["weights"] :][: rows * cols].reshape(rows, cols)
            if fresh and index < self.plan.fields["layer_count"]:
                self.xp.matmul(outputs, inputs.T, out=total)
            else:
                total += outputs @ inputs.T

    def _gradient(self) -> Any:
        return self._sum.copy()

    def to_host(self, array: Any) -> Array:
        return np.array(array) if self.device.simulated else self.xp.asnumpy(array)

    def _recorded(self, count: int) -> tuple[Array, Array]:
        f = self.plan.fields
        rows = self._paths[:, : f["adj_paths"]].transpose(0, 2, 1).reshape(-1, f["adj_paths"])
        return self.to_host(rows[:count]), self.to_host(self._tape[f["inputs"] :, :, :count].transpose(2, 1, 0))
