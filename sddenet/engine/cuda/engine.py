"""The engine for CUDA. No launch reads anything back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from sddenet.engine.base import Engine, Sums
from sddenet.engine.device import Device
from sddenet.engine.phases import program
from sddenet.engine.plan import Plan
from sddenet.kernels import layout
from sddenet.kernels.rollout.population import chain_count
from sddenet.model.sampling import Drawer, Draws, Supply
from sddenet.support.checks import Array
from sddenet.tracing.draws.program import USUAL

from . import building, tuning
from .blocks import Block, Limits, choose_block, packing, patches
from .drawing import OnCard
from .simulator import Simulator

if TYPE_CHECKING:
    from .card import Card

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


def _open(device: Device) -> Card | Simulator:
    if device.simulated:
        return Simulator()
    from .card import Card  # here, as it needs CuPy

    return Card(device)


def kernels_of(plan: Plan, block: Block, limits: Limits) -> dict[str, building.Kernel]:
    """With those that training may come to need: most draws', and SOAP's."""
    kernels, element = {"rollout": building.rollout_kernel(plan, block)}, plan.dtype.name
    if plan.in_phases:
        kernels["means"] = building.means_kernel(element, limits)
    if block.places.training and not plan.model.differentiated:
        kernels["draws"] = building.draws_kernel(USUAL, limits)
        kernels["gradient"] = building.gradient_kernel(block.tiling, limits)
        kernels["product"] = building.product_kernel(element, limits)
    return kernels


def block_for(plan: Plan, paths: int, training: bool, limits: Limits) -> Block:
    paths = min(paths, LAUNCH_PATHS)
    return choose_block(plan, paths, training, limits, tuning.winner(plan, paths, limits) if training else None)


def kernels_for(plan: Plan, paths: int, training: bool, limits: Limits) -> list[building.Kernel]:
    return list(kernels_of(plan, block_for(plan, paths, training, limits), limits).values())


class CudaEngine(Engine):
    """Other processes start on its kernels at once, and its first launch waits for them."""

    @_explaining_memory
    def __init__(self, plan: Plan, device: Device, paths: int, training: bool) -> None:
        super().__init__(plan, device, training)
        self._card = card = _open(device)
        self.limits, self.xp, self.runs_many = card.limits, card.xp, not (training or plan.in_phases)
        self.supply = Supply(Drawer(card.xp, OnCard(card.index, card), *card.drawn), card.prefetch)
        xp, sizes, self.block = self.xp, plan.sizes, block_for(plan, paths, training, self.limits)
        self.width, self._frames = self.block.tiling.width, sizes.warm + sizes.steps - self.block.places.first
        self.chunk = self._paths_in_memory()
        self._packing, self._kernels = xp.asarray(packing(plan, self.block)), kernels_of(plan, self.block, self.limits)
        card.prepare(list(self._kernels.values()))
        self._buffers: dict[str, Any] = {}
        self._latest: tuple[Any, Any] = None, None
        self.reals = xp.asarray(np.pad(plan.reals, (0, 3)))  # they are copied in fours
        self._padded = xp.asarray(np.append(plan.policy.flat_weights()[: sizes.weight_count], 0.0), self.dtype)
        self.weights, self._packed = self._padded[:-1], xp.zeros(len(self._packing), self.dtype)
        self._gradient, self._totals = xp.zeros_like(self.weights), xp.zeros(layout.RESULT_ROWS)
        if plan.in_phases:
            self._programs = [xp.asarray(program(sizes, plan.exchanges, back).ints) for back in (False, True)]
        if "gradient" in self._kernels:
            *tables, self._uses = patches(plan, self.block.tiling)
            self._patches, self._opening_patches = map(xp.asarray, tables)

    @functools.cached_property
    def _loaded(self) -> dict[str, building.Launch]:
        """All at once, as a signal may cut compiling short, and must not do so in the middle of an optimiser's step."""
        return {name: self._card.load(kernel) for name, kernel in self._kernels.items() if name != "draws"}

    def _paths_in_memory(self) -> int:
        block, free, unit, inputs = (
            self.block,
            self.limits.memory,
            max(self.width, 2 * self.plan.sizes.population),
            self.plan.drawn_size,
        )
        rows = self.training * self._frames * block.places.kept + inputs
        rows += block.paths_size * block.tiling.cluster + block.scratch_size
        per_path = rows * self.dtype.itemsize
        if unit * per_path > MEMORY_SHARE * free:
            raise ValueError(
                f"{self.plan.model.name} needs about {unit * per_path / MEMORY_SHARE / 1e9:,.2f} GB on "
                f"{self.device.name}, which has {free / 1e9:,.2f} GB free. "
                "Use fewer steps, a smaller network or device='cpu'."
            )
        return max(int(min(MEMORY_SHARE * free / per_path, LAUNCH_PATHS, LAUNCH_INPUTS / inputs)) // unit, 1) * unit

    def repeat(self, key: Any, work: Callable[[], None]) -> None:
        self._card.repeat(key, work)

    def squared_length(self, vector: Any) -> Any:
        return self.xp.square(vector).sum()

    def product(self, a: Any, b: Any) -> Any:
        kernel, out = self._kernels["product"], self.xp.empty((len(a), b.shape[1]), self.dtype)
        strides = [stride // self.dtype.itemsize for matrix in (a, b) for stride in matrix.strides]
        stored = [matrix if matrix.flags.c_contiguous else matrix.T for matrix in (a, b)]
        self._loaded["product"](-(-out.size // kernel.tiling.threads), out, *stored, *a.shape, b.shape[1], *strides)
        return out

    def _reserve(self, name: str, size: int) -> Any:
        """The buffer `name`, of at least `size` numbers, uninitialised."""
        if moved := name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self.xp.empty(max(size, 1), self.dtype)
        self._card.reuse(self._buffers[name], moved)
        return self._buffers[name]

    def _on_device(self, array: Any) -> Any:
        """A history that all paths share is sent only once."""
        if array is not self._latest[0]:
            self._latest = array, self.xp.asarray(array)
        return self._latest[1]

    def _pack(self) -> None:
        self._padded.take(self._packing, out=self._packed)

    def _packed_weights(self, fresh: bool) -> Any:
        if self._candidates is not None:
            return self.xp.asarray(np.pad(self._candidates, ((0, 0), (0, 1)))).take(self._packing, axis=1)
        if fresh:
            self.repeat("pack", self._pack)
        return self._packed

    @_explaining_memory
    def _launch(self, job: layout.Job, draws: Draws, fresh: bool) -> Any:
        block, places = self.block, self.block.places
        self._tiles, policies = -(-job.count // self.width), 1 if self._candidates is None else len(self._candidates)
        padded, copies = self._tiles * self.width, policies * places.cluster
        sizes = {
            "tape": self._frames * places.kept * (job.backward or job.recording),
            "paths": copies * block.paths_size * (places.paths_at < 0 or job.recording),
            "scratch": copies * block.scratch_size * (places.scratch_at < 0),
            "results": policies * layout.RESULT_ROWS,
        }
        own = [self._reserve(name, rows * padded) for name, rows in sizes.items()]
        history = self._on_device(draws.history)
        noise = history if draws.noise is None else self.xp.asarray(draws.noise)
        arguments = self.reals, self._packed_weights(fresh), history, noise, *own, *map(int, job)
        if self.plan.in_phases:
            self._run_phases(job, padded, arguments)
        else:
            self._loaded["rollout"](copies * self._tiles, *arguments)
        results = own[-1][: sizes["results"] * padded].reshape(policies, -1, padded)[:, :, : job.count]
        results = results[0] if policies == 1 else results.transpose(1, 0, 2).reshape(layout.RESULT_ROWS, -1)
        if job.backward and not self.plan.model.differentiated:
            self._add_sums(results, padded, fresh)
        self._card.pace()
        return results

    def _run_phases(self, job: layout.Job, padded: int, arguments: tuple[Any, ...]) -> None:
        plan, members, widest = self.plan, self.plan.sizes.population, self.plan.exchanges.widest
        populations = job.count // members
        sizes = {"pool": padded, "means": populations, "chains": populations * chain_count(members)}
        pool, means, chains = (self._reserve(name, widest * size) for name, size in sizes.items())
        rollout, take_means = self._loaded["rollout"], self._loaded["means"]
        for index, phase in enumerate(program(plan.sizes, plan.exchanges, bool(job.backward)).phases):
            rollout(self._tiles, *arguments, pool, means, self._programs[job.backward], index * layout.PHASE_SIZE)
            if phase.given:
                take_means(phase.given * populations, means, chains, pool, members, populations, padded)

    def _add_sums(self, results: Any, paths: int, fresh: bool) -> None:
        """The tape is cut into enough shares to fill the card. They are added in order, so a run repeats exactly."""
        sizes, count = self.plan.sizes, len(self._patches)
        warps, size = self._kernels["gradient"].tiling.threads // self.limits.warp, sizes.weight_count * self._uses
        room = self.limits.processors * warps
        shares = max(min(room // count, self._frames * paths // SHARE_PATHS), 1)
        parts = self._reserve("parts", shares * size)
        sources = [(self._patches, "tape", self.block.places.kept, self._frames)]
        sources += [(self._opening_patches, "paths", self.block.paths_size, 1)] * bool(sizes.opening_count)

        def add() -> None:
            if not sizes.layer_count:  # a traced network may use some weights more often than others
                parts[...] = 0
            for table, buffer, rows, frames in sources:
                numbers = len(table), shares, size, rows, frames, paths
                self._loaded["gradient"](
                    -(-len(table) * shares // warps), table, self._buffers[buffer], parts, *numbers
                )
            copies = parts[: shares * size].reshape(-1, sizes.weight_count)
            for total, terms, axis in (self._gradient, copies, 0), (self._totals, results, 1):
                terms = terms.astype(total.dtype, copy=False)  # CuPy compiles a sum that converts for seconds
                if fresh:
                    terms.sum(axis, out=total)
                else:
                    total += terms.sum(axis)

        self.repeat(("sums", results.shape, fresh), add)

    def _sums(self) -> Sums:
        return Sums(self._gradient, self._totals)

    def to_host(self, array: Any) -> Array:
        return self._card.to_host(array)

    def _buffer(self, name: str, *shape: int) -> Any:
        return self._buffers[name][: np.prod(shape)].reshape(shape)

    def _rows(self, count: int, rows: slice) -> Array:
        part = self._buffer("paths", self._tiles, self.block.paths_size, self.width)[:, rows].transpose(0, 2, 1)
        return self.to_host(part.reshape(self._tiles * self.width, part.shape[2])[:count])

    def _inputs(self, count: int) -> Array:
        first, observed = self.plan.frame.inputs, self.plan.sizes.observed
        tape = self._buffer("tape", self._frames, self._tiles, self.block.places.kept, self.width)
        inputs = tape[:, :, first : first + observed].transpose(1, 3, 0, 2)
        return self.to_host(inputs.reshape(self._tiles * self.width, self._frames, observed)[:count])
