"""Running on the CPU. The rollout, each cell and each traced function is compiled on its own, so
that editing an equation recompiles only that equation."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sddenet.kernels import layout
from sddenet.kernels.entries.cpu import ORDER, ORDER_START, UNFINISHED, LaunchInputs
from sddenet.kernels.rollout.population import chain_count
from sddenet.kernels.targets.cpu.simd import host_simd
from sddenet.model.sampling import Draws, Sampler, Supply
from sddenet.model.trajectory import Trajectory
from sddenet.support import limits
from sddenet.support.checks import Array
from sddenet.tracing.emit import IMPORTS, SIGNATURE
from sddenet.tracing.graph import Node

from . import cells
from .base import Engine, Sums
from .cpu_layout import gangs, gradient_storage, scratch_rows, tape_layout
from .device import Device
from .drawing import ON_CPU
from .loading import address
from .phases import program
from .plan import Plan

LAUNCH_WORK = 4e9  # operations for one thread in one launch: little enough for Ctrl-C to feel instant
LAUNCH_BYTES = 2**22  # of histories and noise in one launch
ROLLOUT = """\
from sddenet.kernels.entries.cpu import {0}, work

def rollout(board, post, helper, rows, reals, ints):
    work({0}, board, post, helper, rows, reals, ints)
"""
_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool, *[ctypes.c_void_p] * 3)
_blas_limits: list[Any] = []  # one for each run under way; the first knows what to restore
_limiting = threading.Lock()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS to one thread, as its spinning ones would compete with ours. Runs may end in any order."""
    with _limiting:
        _blas_limits.append(threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _limiting:
            _blas_limits.pop().restore_original_limits()


def rollout_piece(in_phases: bool) -> tuple[str, str, str]:
    """Its source, its function and its signature."""
    return ROLLOUT.format("run_populations" if in_phases else "run_paths"), "rollout", "board int bool rows shared ints"


class CpuEngine(Engine):
    def __init__(self, plan: Plan, device: Device, paths: int, training: bool) -> None:
        super().__init__(plan, device, training)
        sizes, self.width = plan.sizes, host_simd().tile // self.dtype.itemsize
        if training and paths * 2 <= self.width * device.threads:  # half tiles keep more cores busy
            self.width //= 2
        self._shares = min(device.threads, math.ceil(max(paths, sizes.population) / self.width))
        (storage, sums_size), scratch_size = gradient_storage(plan, self.width), scratch_rows(plan, self.width)
        tape, sums_size = tape_layout(plan, self.width, training, False), sums_size * training
        rows = tape.frames_size + tape.saved_size + plan.paths_size + scratch_size + 2 * sums_size
        limits.require_memory(
            max(self._shares * self.width, sizes.population) * rows * self.dtype.itemsize,
            f"Running {sizes.steps:,} steps of {plan.model.name} on {self._shares} threads",
            f"Use fewer steps, a smaller network or {'a smaller population' if plan.in_phases else 'fewer threads'}.",
        )
        work = plan.workload(1).operations
        tiles = min(LAUNCH_WORK / work, LAUNCH_BYTES / (plan.drawn_size * self.dtype.itemsize)) / self.width
        self.chunk = self._shares * self.width * max(int(tiles), 1)

        self._ints, self.reals = plan.pack(plan.paths_size, scratch_size, storage), plan.reals.copy()
        self.weights = plan.policy.flat_weights().astype(self.dtype)
        self._board = np.zeros(ORDER_START + ORDER.itemsize // 8, np.int64)
        self._order = self._board[ORDER_START:].view(ORDER)[0]
        self._board_address, self._weights_address = self._board.ctypes.data, self.weights.ctypes.data
        self._buffers: dict[str, Array] = {}
        self._compile()
        for name, array in ("ints", self._ints), ("reals", self.reals):
            self._order[name] = array.ctypes.data
        self._order["shares"], self._order["sums_size"] = self._shares, sums_size
        self._scratch_size, self._posts = scratch_size, 1
        self._reserve("sums", self._shares * sums_size)
        self._gradients = np.zeros((self._shares, sizes.weight_count * training), self.dtype)
        self._order["gradients"] = self._gradients.ctypes.data
        self._reserved: Any = None
        self._totals = np.zeros(layout.RESULT_ROWS)
        self._pool = ThreadPoolExecutor(max(self._shares - 1, 1), "sddenet")
        self.supply = Supply(ON_CPU, spare=ThreadPoolExecutor(1, "sddenet-drawing") if device.threads > 1 else None)
        self._helpers: list[Future[None] | None] = [None] * (self._shares - 1)

    def _compile(self) -> None:
        shape = self.dtype.name, self.width
        self._work = _WORK(address(*rollout_piece(self.plan.in_phases), *shape))
        for name, function in self.plan.functions.items():
            self._order[name] = address(f"{IMPORTS}\n{function.function('traced')}", "traced", SIGNATURE, *shape)
        if self.plan.cell:
            self._order["cell"] = address(self.plan.cell, "cell", cells.SIGNATURE, *shape)

    def _reserve(self, name: str, rows: int) -> Array:
        """The buffer `name`, of at least `rows` rows, starting on a cache line."""
        size, held = rows * self.width, self._buffers.get(name)
        if held is None or len(held) < size:
            raw = np.zeros(size + 64, self.dtype)
            held = self._buffers[name] = raw[-raw.ctypes.data % 128 // raw.itemsize :][:size]
            self._order[name] = held.ctypes.data
        return held[:size]

    def _prepare_gangs(self, count: int, policies: int, backward: bool) -> int:
        """Returns how many tiles are at work at once."""
        plan, order, members = self.plan, self._order, self.plan.sizes.population
        gang, lockstep = gangs(count, members, self.width, policies, self._shares)
        self._program = program(plan.sizes, plan.exchanges, backward)
        order["gang"], order["lockstep"], order["phases"] = gang, lockstep, len(self._program.phases)
        order["program"], self._posts = self._program.ints.ctypes.data, len(self._program.phases) if lockstep else 1
        order["pool_size"] = plan.exchanges.widest * policies * -(-count // self.width)
        order["means_size"] = (plan.exchanges.widest * count // members + chain_count(members)) // self.width + 1
        self._reserve("pool", 2 * order["pool_size"])
        self._reserve("means", self._shares * order["means_size"])
        return self._shares * gang

    def _prepare(self, count: int, policies: int, backward: bool, recording: bool) -> None:
        tiles, tape = policies * -(-count // self.width), tape_layout(self.plan, self.width, backward, recording)
        working = self._prepare_gangs(count, policies, backward) if self.plan.in_phases else self._shares
        slots, size = (
            tiles if recording else working,
            working * (tape.frames_size + self._scratch_size + self.plan.paths_size),
        )
        if self.plan.in_phases and "frames" not in self._buffers:
            limits.require_memory(
                size * self.width * self.dtype.itemsize, "Running whole populations", "Use fewer members."
            )
        if recording:
            size = slots * (tape.saved_size + self.plan.paths_size) * self.width * self.dtype.itemsize
            limits.require_memory(size, "Recording whole paths", "Use fewer steps or a smaller network.")
        for name, value in tape._asdict().items():
            self._order[name] = value
        self._reserve("frames", working * tape.frames_size)
        self._reserve("scratch", working * self._scratch_size)
        self._saved = self._reserve("saved", slots * tape.saved_size).reshape(slots, -1, self.width)
        self._paths = self._reserve("paths", slots * self.plan.paths_size).reshape(slots, -1, self.width)
        results = self._reserve("results", tiles * layout.RESULT_ROWS)
        self._tile_results = results.reshape(tiles, -1, self.width).swapaxes(0, 1)
        self._row_results = np.empty(self._tile_results.shape)
        self._results = self._row_results.reshape(layout.RESULT_ROWS, policies, -1)[..., :count]

    def _serve(self, post: int, helper: bool) -> None:
        self._work(self._board_address, post, helper, None, None, None)

    def _launch(self, job: layout.Job, draws: Draws, fresh: bool) -> Array:
        weights, policies = self._weights_address, 1
        if self._candidates is not None:
            weights, policies = self._candidates.ctypes.data, len(self._candidates)
        if (needs := (job.count, policies, job.backward, job.recording)) != self._reserved:
            self._prepare(job.count, policies, bool(job.backward), bool(job.recording))
            self._reserved = needs
        noise = 0 if draws.noise is None else draws.noise.ctypes.data
        inputs = LaunchInputs(fresh and job.backward, draws.history.ctypes.data, noise, weights, policies)
        self._board[ORDER_START : ORDER_START + len(job) + len(inputs)] = job + inputs
        for i, helper in enumerate(self._helpers):
            if helper is None or helper.done():
                try:
                    self._helpers[i] = self._pool.submit(self._serve, 0, True)
                except RuntimeError:  # no new work once the main thread has ended; this thread takes all shares
                    break
        try:
            self._serve(self._posts, False)
        finally:  # even on Ctrl-C, because the other threads are still reading `draws`
            while self._board[UNFINISHED]:
                time.sleep(1e-5)
                self._serve(0, False)
        self._row_results[...] = self._tile_results
        results = self._results.reshape(layout.RESULT_ROWS, -1)
        if job.backward:
            totals = np.add.reduce(results, 1)
            self._totals = totals if fresh else totals + self._totals
        return results

    def _sums(self) -> Sums:
        return Sums(np.add.reduce(self._gradients), self._totals)

    def _recorded_rows(self, count: int, rows: slice) -> Array:
        """These rows of every frame, as (path, frame, row)."""
        frames = self._saved.reshape(len(self._saved), self.plan.sizes.warm + self.plan.sizes.steps + 1, -1, self.width)
        part = np.moveaxis(frames[:, :, rows], -1, 1)
        return part.reshape(len(part) * self.width, *part.shape[2:])[:count]

    def _rows(self, count: int, rows: slice) -> Array:
        part = self._paths[:, rows].swapaxes(1, 2)
        return part.reshape(len(part) * self.width, part.shape[2])[:count]

    def _inputs(self, count: int) -> Array:
        first = self.plan.frame.inputs
        return self._recorded_rows(count, slice(first, first + self.plan.sizes.observed))[:, :-1]

    def leaves(self, sampler: Sampler, paths: range) -> Callable[[int, Node], Array]:
        """What the traced functions read on these paths: at a step, an input's or a term's values, (paths, size)."""
        launches, read = self._launches(sampler, paths, recording=True), slice(self.plan.frame.carry)
        frames = np.concatenate([self._recorded_rows(results.shape[1], read).copy() for results, _ in launches])[
            : len(paths)
        ]

        @functools.cache
        def trajectory() -> Trajectory:
            run = self.record(sampler, paths, inputs=False)
            whole = self.plan.pasts.trajectory(self.plan.sizes.steps, run.history, run.parameters, self.plan.model)
            whole.states[:, whole.start :], whole.controls[:, whole.control_start :] = run.x, run.u
            return whole

        def leaf(k: int, node: Node) -> Array:
            if node.op == "parameter":
                return trajectory().parameter(node)
            if node.op == "term" and not node.detail.plain:  # the frames hold only its parts
                return trajectory().read(node.detail, k)
            return frames[:, self.plan.sizes.warm + k, self.plan.row_of(node) :][:, : node.size]

        return leaf
