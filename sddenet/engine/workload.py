"""A rough forecast of a job's time on each kind of device, which decides where it runs.

The rates come from the steps that docs/performance.md and docs/gpu.md report. They depend on no clock and no cache,
so a command goes to the same device each time.
"""

from __future__ import annotations

from typing import NamedTuple

from sddenet.kernels.targets.cpu.simd import host_simd

CORE_RATE = 4.2e9  # operations a second, for each byte of a vector register
CARD_RATE = 1e13  # half of an H100's least, as most cards are smaller
FRAME_SECONDS, SECONDS_A_WEIGHT = 3.5e-6, 1.2e-10  # of a block on a card, however few its paths


class Workload(NamedTuple):
    """Forward and back, on `paths` at a time."""

    frames: int
    weights: int
    rows: int  # of a frame and its adjoint
    paths: int
    passes: float = 1.0  # a forward pass alone is a third of one, and float64 counts twice
    reach: int = 0  # points of the past that a frame reads

    @property
    def operations(self) -> int:
        """Of one path."""
        return self.frames * (6 * self.weights + 40 * self.rows + self.reach)

    def saving(self, threads: int) -> float:
        """The seconds by which a card that is ready would beat the CPU."""
        simd, work = host_simd(), self.operations * self.paths
        busy = min(threads, -(-self.paths // (simd.tile // 8)))
        on_card = max(self.frames * (FRAME_SECONDS + SECONDS_A_WEIGHT * self.weights), work / CARD_RATE)
        return self.passes * (work / (CORE_RATE * simd.register * busy) - on_card)
