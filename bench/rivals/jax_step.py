"""What the JAX rivals share: a whole step under one `jit`, with the batch sharded over the cores, and its variants."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bench.harness import tuning
from bench.harness.cases import Case
from bench.harness.settings import is_held_to_avx2
from sddenet.engine import cache

from . import Rival

SHARD = "shard"
COMPILERS: dict[str, dict[str, Any]] = {  # XLA's options. The second takes its products from oneDNN
    "default": {},
    "wide": {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_prefer_vector_width": 512},
}
_compiled: dict[str, Any] = {}  # steps, by case and variant


class JaxStep(Rival):
    """A subclass calls `begin` with its first state, and has `shard_gradient` and `update`."""

    def __init__(self, case: Case, shards: int = 1, unroll: int = 1, compiler: str = "default") -> None:
        super().__init__(case)
        jax.config.update("jax_enable_x64", case.dtype == "float64")
        jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would round to TF32
        jax.config.update("jax_compilation_cache_dir", str(cache.folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        devices = jax.devices(case.device)
        self.device, self.unroll, self.compiler = devices[0], unroll, compiler
        self.shards = tuning.shard_counts(case.device, min(shards, len(devices)), case.batch)[-1]
        self.shard_batch = case.batch // self.shards

    @classmethod
    def unrolls(cls, case: Case) -> Sequence[int]:
        """A small batch on a GPU gains most, as each turn of a loop costs launches."""
        return (1, 2, 4) if case.device == "cpu" else (4, 10, 20) if case.batch <= 1024 else (1, 4)

    @classmethod
    def tune(cls, case: Case, settled: dict[str, Any]) -> dict[str, Any]:
        options = {
            "shards": tuning.shard_counts(case.device, case.threads, case.batch),
            "unroll": cls.unrolls(case),
            "compiler": list(COMPILERS) if case.device == "cpu" and not is_held_to_avx2() else ["default"],
        }
        return tuning.fastest(
            functools.partial(cls, case), options | {name: [value] for name, value in settled.items()}
        )

    @classmethod
    def compile_ahead(cls, cases: Sequence[Case]) -> None:
        with ThreadPoolExecutor() as pool:
            builds = [pool.submit(cls, case, unroll=unroll) for case in cases for unroll in cls.unrolls(case)]
            builds[0].result().gradient(*cases[0].parity_inputs())
            for build in builds:
                build.result()

    def shard_gradient(self, weights: Any, key: Any) -> Any:
        """The gradient of the mean loss over `shard_batch` paths, which it draws with `key`."""
        raise NotImplementedError

    def update(self, weights: Any, optimiser: Any, gradient: Any, count: Any) -> tuple[Any, Any]:
        """The next weights and the optimiser's next state. `count` starts at 1."""
        raise NotImplementedError

    def _step(self, state: Any) -> Any:
        weights, optimiser, count = state
        if self.shards == 1:
            gradient = self.shard_gradient(weights, jax.random.key(count))
        else:
            key = jax.random.key(count * self.shards + jax.lax.axis_index(SHARD))
            gradient = jax.lax.pmean(self.shard_gradient(weights, key), SHARD)
        return *self.update(weights, optimiser, gradient, count), count + 1

    def begin(self, weights: Any, optimiser: Any) -> None:
        """Put a copy of the state on each device, and compile the step."""
        step: Any = self._step
        place: Any = self.device
        if self.shards > 1:
            mesh, whole = Mesh(np.array(jax.devices(self.case.device)[: self.shards]), (SHARD,)), PartitionSpec()
            step = jax.shard_map(step, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
            place = NamedSharding(mesh, whole)
        self.state = jax.device_put(jax.tree.map(np.array, (weights, optimiser, np.int32(1))), place)
        key = repr((self.case, self.shards, self.unroll, self.compiler))
        if key not in _compiled:
            _compiled[key] = jax.jit(step, donate_argnums=0).lower(self.state).compile(COMPILERS[self.compiler])
        self.step = _compiled[key]

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.state = self.step(self.state)
            if self.shards > 1:  # with two steps in flight, their sums can wait for each other's threads for ever
                jax.block_until_ready(self.state)
        jax.block_until_ready(self.state)

    def array(self, value: Any) -> Any:
        """A constant, in the run's precision."""
        return jax.numpy.asarray(np.array(value, self.case.dtype))

    def device_bytes(self) -> int:
        return int(self.device.memory_stats()["peak_bytes_in_use"])
