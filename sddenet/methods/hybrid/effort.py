"""How long a network's descent is."""

from __future__ import annotations

from typing import NamedTuple

FIRST_FIT = 10  # times the iterations of the later fits, which start warm
LATER_RATE = 0.3  # of the first fit's


class Effort(NamedTuple):
    iterations: int
    peak: float

    def of(self, warm: bool) -> tuple[int, float]:
        """A fit's iterations and its peak rate."""
        return (self.iterations, LATER_RATE * self.peak) if warm else (FIRST_FIT * self.iterations, self.peak)
