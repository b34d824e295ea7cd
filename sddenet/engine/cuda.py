"""Running on a GPU through CuPy, or in Numba's CUDA simulator through NumPy. No launch reads anything back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks import Array
from ..kernels import layout
from ..sampling import Draws
from . import cuda_kernels
from .base import Engine
from .cuda_plan import Limits, choose_block, packing, patches
from .device import Device
from .plan import Plan

SIMULATED = Limits((9, 0), processors=2, shared=227 * 1024, memory=2**30, threads=2, warp=1)
MEMORY_SHARE = 0.5  # of what is free, for one launch: validation needs room too
LAUNCH_PATHS = 2**16
LAUNCH_INPUTS = 2**26  # numbers drawn on the host for one launch
SHARE_PATHS = 64  # of the tape, at least, for one warp of the gradient's kernel


def _explaining_memory(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def explained(self: CudaEngine, *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except MemoryError as error:
            raise MemoryError(
                f"{self.device.name} ran out of memory ({error}). Stop other programs that use it, "
                "or use a smaller batch or device='cpu'."
            ) from None

    return explained


class CudaEngine(Engine):
    @_explaining_memory
    def __init__(self, plan: Plan, device: Device, paths: int, training: bool) -> None:
        super().__init__(plan, device, training)
        self.limits, self._queue = SIMULATED, None
        if not device.simulated:
            from . import card

            self.limits, self._queue, self.supply = card.limits(), card.Queue(), card.supply(device)
            self.xp = self.supply.xp
        xp, f = self.xp, plan.fields
        self.block = choose_block(plan, min(paths, LAUNCH_PATHS), training, self.limits)
        self.width, self._frames = self.block.shape.width, f["warm"] + f["steps"] - f["first_frame"]
        self.chunk = self._paths_in_memory()
        self._packing = xp.asarray(packing(plan, self.block.shape))
        self._rollout = self._load(cuda_kernels.rollout_kernel(plan, self.block))
        self._buffers: dict[str, Any] = {}
        self._latest: tuple[Any, Any] = None, None
        self.reals = xp.asarray(np.pad(plan.pack()[1], (0, 3)))  # they are copied in fours
        self._padded = xp.asarray(np.append(plan.policy.flat_weights()[: f["weight_count"]], 0.0), self.dtype)
        self.weights, self._packed = self._padded[:-1], xp.zeros(len(self._packing), self.dtype)
        self._gradient, self._totals = xp.zeros_like(self.weights), xp.zeros(layout.RESULT_ROWS)
        if training:
            self._patches = xp.asarray(patches(plan))
            self._adding = cuda_kernels.gradient_kernel(self.block.shape)
            self._add_up = self._load(self._adding)

    def _load(self, kernel: cuda_kernels.Kernel) -> cuda_kernels.Launch:
        if self.device.simulated:
            return cuda_kernels.in_simulator(kernel)
        return cuda_kernels.on_card(kernel, self.limits.capability, self.device.index)

    def _paths_in_memory(self) -> int:
        f, free, unit = self.plan.fields, self.limits.memory, max(self.width, 2)
        inputs = f["history_points"] * f["n"] + f["steps"] * f["noises"]
        rows = self.training * self._frames * self.block.fields["kept"] + f["paths_size"] + f["scratch_size"] + inputs
        per_path = rows * self.dtype.itemsize
        if unit * per_path > MEMORY_SHARE * free:
            raise ValueError(
                f"{self.plan.model.name} needs about {unit * per_path / MEMORY_SHARE / 1e9:,.2f} GB on "
                f"{self.device.name}, which has {free / 1e9:,.2f} GB free. "
                "Use fewer steps, a smaller network or device='cpu'."
            )
        return int(min(MEMORY_SHARE * free / per_path, LAUNCH_PATHS, max(LAUNCH_INPUTS / inputs, unit))) // unit * unit

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        self._queue.repeat(key, work) if self._queue else work()

    def _reserve(self, name: str, size: int) -> Any:
        """Uninitialised, and in the simulator poisoned."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self.xp.empty(max(size, 1), self.dtype)
            if self._queue:
                self._queue.forget()
        if self.device.simulated:
            self._buffers[name].fill(np.nan)
        return self._buffers[name]

    def _on_device(self, array: Any) -> Any:
        """A history that all paths share is sent only once."""
        if array is not self._latest[0]:
            self._latest = array, self.xp.asarray(array)
        return self._latest[1]

    def _pack(self) -> None:
        self._padded.take(self._packing, out=self._packed)

    @_explaining_memory
    def _launch(self, job: layout.Job, draws: Draws, fresh: bool) -> Any:
        f, block = self.plan.fields, self.block.fields
        self._tiles = -(-job.count // self.width)
        padded = self._tiles * self.width
        sizes = {
            "tape": self._frames * block["kept"] * (job.backward or job.record),
            "paths": f["paths_size"] * (block["paths_at"] < 0 or job.record),
            "scratch": f["scratch_size"] * (block["scratch_at"] < 0),
            "results": layout.RESULT_ROWS,
        }
        own = [self._reserve(name, rows * padded) for name, rows in sizes.items()]
        history = self._on_device(draws.history)
        noise = history if draws.noise is None else self.xp.asarray(draws.noise)
        if fresh:
            self.repeat("pack", self._pack)
        self._rollout(self._tiles, self.reals, self._packed, history, noise, *own, *map(int, job))
        results = own[-1][: layout.RESULT_ROWS * padded].reshape(-1, padded)[:, : job.count]
        if job.backward:
            self._add_sums(results, padded, fresh)
        if self._queue:
            self._queue.pace()
        return results

    def _add_sums(self, results: Any, paths: int, fresh: bool) -> None:
        """The tape is cut into enough shares to fill the card. They are added in order, so a run repeats exactly."""
        f, kernel, count = self.plan.fields, self._adding, len(self._patches)
        warps, size = (
            kernel.shape.threads // self.limits.warp,
            f["weight_count"] * f["product_count"] // f["layer_count"],
        )
        room = self.limits.processors * warps
        shares = max(min(room // count, self._frames * paths // SHARE_PATHS), 1)
        parts = self._reserve("parts", shares * size)
        numbers = count, shares, size, self.block.fields["kept"], self._frames, paths

        def add() -> None:
            self._add_up(-(-count * shares // warps), self._patches, self._buffers["tape"], parts, *numbers)
            rows = parts[: shares * size].reshape(-1, f["weight_count"])
            for total, terms, axis in (self._gradient, rows, 0), (self._totals, results, 1):
                if fresh:
                    terms.sum(axis, total.dtype, out=total)
                else:
                    total += terms.sum(axis, total.dtype)

        self.repeat(("sums", results.shape, fresh), add)

    def _sums(self) -> tuple[Any, Any]:
        return self._gradient, self._totals

    def to_host(self, array: Any) -> Array:
        return np.array(array) if self.device.simulated else self.xp.asnumpy(array)

    def _recorded(self, count: int) -> tuple[Array, Array]:
        f, tiles, width = self.plan.fields, self._tiles, self.width
        shapes = {
            "paths": (tiles, f["paths_size"], width),
            "tape": (self._frames, tiles, self.block.fields["kept"], width),
        }
        paths, tape = (self._buffers[name][: np.prod(shape)].reshape(shape) for name, shape in shapes.items())
        rows = paths[:, : f["adj_paths"] - 1].transpose(0, 2, 1).reshape(tiles * width, -1)
        inputs = tape[-f["steps"] :, :, f["inputs"] : f["inputs"] + f["observed"]].transpose(1, 3, 0, 2)
        return self.to_host(rows[:count]), self.to_host(
            inputs.reshape(tiles * width, f["steps"], f["observed"])[:count]
        )
