"""Choosing where to run."""

from __future__ import annotations

import importlib.util
import logging
import math
import os
from typing import NamedTuple

from sddenet.support import cgroups, checks
from sddenet.support.mpi import ALONE, Ranks

from .workload import Workload

log = logging.getLogger("sddenet")
DEVICES = ("auto", "cpu", "cuda")
DTYPES = ("float32", "float64")
INSTALL = 'From the sddenet folder, run `pip install ".[cuda13]"`, or ".[cuda12]" with a CUDA 12 driver.'
STARTING_SECONDS = 5.0  # that a card has to save before "auto" pays for starting it, and at first for compiling


class Device(NamedTuple):
    kind: str  # "cpu" or "cuda"
    name: str
    threads: int  # of the CPU
    simulated: bool = False
    index: int = 0  # type: ignore[assignment]
    sparing: bool = False  # whether small jobs without a gradient go to the host

    @property
    def host(self) -> Device:
        return Device("cpu", f"the CPU, with {self.threads} thread{'s' * (self.threads > 1)}", self.threads)

    @property
    def for_scoring(self) -> Device:
        """For a run's side jobs, which are too large for the simulator."""
        return self.host if self.simulated else self


def core_count(sharers: int = 1) -> int:
    """The cores of this process, as one of `sharers` in a machine or a container."""
    whole = math.ceil(min(os.cpu_count() or 1, cgroups.cpu_quota()))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else whole
    return max(min(allowed, whole // sharers), 1)


def _gpu(threads: int, ranks: Ranks) -> Device | str:
    """A usable GPU, or the reason why there is none. A process that is alone keeps to CuPy's current one."""
    for module, package in ("cupy", "CuPy"), ("numba_cuda", "numba-cuda"):
        if importlib.util.find_spec(module) is None:
            return f"{package} is not installed. {INSTALL}"
    try:
        import cupy

        runtime = cupy.cuda.runtime
        index = ranks.local_rank % runtime.getDeviceCount() if ranks.local_size > 1 else runtime.getDevice()
        cupy.cuda.Device(index).use()
        cupy.zeros(1).sum().get()
        properties = runtime.getDeviceProperties(index)
    except Exception as error:  # CuPy reports a missing driver or library in many ways
        return f"CuPy cannot use a GPU ({error}). Check the driver with nvidia-smi. {INSTALL}"
    name = properties["name"].decode()
    if (properties["major"], properties["minor"]) < (7, 5):
        return f"{name} is too old: the kernels need compute capability 7.5 or higher."
    return Device("cuda", f"GPU {index}, {name}", threads, index=index)


def choose_device(
    device: str, threads: int | None = None, ranks: Ranks = ALONE, *, small: bool = False, job: Workload | None = None
) -> Device:
    """The ranks on one machine share out its cores and its GPUs.

    For many `small` fits, or a `job` that a card would hardly shorten, "auto" is the CPU.
    """
    checks.choice("device", device, DEVICES)
    threads = core_count(ranks.local_size) if threads is None else checks.whole("threads", threads, 1, 4096)
    chosen = Device("cpu", "", threads).host
    small = small or (job is not None and job.saving(threads) < STARTING_SECONDS)
    if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        chosen = Device("cuda", "the CUDA simulator", threads, simulated=True) if device == "cuda" else chosen
    elif device == "cuda" or (device == "auto" and not small):
        gpu = _gpu(threads, ranks)
        if isinstance(gpu, Device):
            chosen = gpu._replace(sparing=device == "auto")
        elif device == "cuda":
            raise ValueError(f"Cannot run on CUDA: {gpu}")
    if ranks.rank == 0:
        log.info("Running on %s.", chosen.name)
    return chosen


def dtype_name(dtype: object) -> str:
    return checks.choice("dtype", getattr(dtype, "__name__", str(dtype)), DTYPES)
