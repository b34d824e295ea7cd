"""The environment variables that each rival's process starts with."""

from __future__ import annotations

import os

from sddenet.engine import cache
from sddenet.kernels.targets.cpu.simd import host_simd

AVX2_BYTES = 32
OURS_ON_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
# The frameworks allocate their tapes at every step. Left alone, glibc hands them back and they are faulted in again.
KEEP_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def is_held_to_avx2() -> bool:
    """Whether sddenet was told to use AVX2, whatever the processor has."""
    return bool(os.environ.get("NUMBA_CPU_FEATURES")) and host_simd().register == AVX2_BYTES


def _avx2_limits() -> dict[str, str]:
    # YNNPACK heeds no limit, so XLA's products are left to oneDNN.
    xla = "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type="
    return {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla}".strip(),
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "OPENBLAS_CORETYPE": "Haswell",
    }


def variables(threads: int, *, framework: bool) -> dict[str, str]:
    """For a process on `threads` cores. sddenet's own gets no tuning that its users would not have."""
    found = _avx2_limits() if is_held_to_avx2() else {}
    if framework:
        found |= KEEP_MEMORY
        found["JAX_NUM_CPU_DEVICES"] = str(threads)  # for a batch to be sharded over
        found["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of a GPU's memory
        found["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers would start up during the timed turns
        # PyTorch's cache does not tell instruction sets apart, and code for the wrong one overruns its buffers.
        found["TORCHINDUCTOR_CACHE_DIR"] = str(cache.folder() / f"torch-{8 * host_simd().register}")
    return found
