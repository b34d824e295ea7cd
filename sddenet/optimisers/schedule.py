"""How long to train, and at what learning rate.

The default recipe trains in rounds, each with twice the paths of the last, a warm-up and a cosine
decay. Each round ends on a finished policy, and the run stops once a round brings almost nothing.
"""

from __future__ import annotations

import bisect
import itertools
import math
from dataclasses import dataclass
from functools import cached_property

# Iterations, and multiples of the batch. Once rounds stop getting longer, their batches double instead. That costs less
# per path, and keeps clipping from hiding the tails of a heavy-tailed problem.
ROUNDS = (100, 0.5), (100, 0.5), (200, 0.5), (400, 1), (800, 1), (1600, 1), (2000, 2), (2000, 4), (2000, 8)
JUMP_BATCH = 4  # the least multiple where there are jumps, as only the paths near one feel its slope
NOISY_BATCH = 2  # times a round's own: where noise hides the gains, more paths do as much as more steps, and cost less
ROUGH_ROUNDS = 3  # that come before the search
SHORT_ROUND = 250  # iterations of a search's descents; the peak rate falls with the fourth root of a longer round
SHARP_ROUND, SHARPENING = 5, 15  # slopes narrow until this round ends, over the last 14 fifteenths of the way
PEAK_RATE = 0.02
# Another round is run if it promises this share of the spread of the paths' costs, times its effort over a short
# round's. On a problem that has proved hard, whose gains come slowly, it is the square root of that.
WORTHWHILE = 1.5e-4


@dataclass(frozen=True)
class Schedule:
    iterations: int | None  # None leaves it to the gains
    peak: float
    steps: tuple[tuple[int, float], ...] = ()  # a preset's constant rates, each from its iteration on

    @cached_property
    def ends(self) -> list[int]:
        """The iteration at which each round ends."""
        total = self.iterations
        if total is None:
            return list(itertools.accumulate(length for length, _ in ROUNDS))
        if self.steps:
            return [total]
        return [end for end in (total // 16, total // 4) if end >= SHORT_ROUND // 2] + [total]

    def round_at(self, iteration: int) -> range:
        """The round of that iteration, or at the very end, the last."""
        ends = self.ends
        index = min(bisect.bisect(ends, iteration), len(ends) - 1)
        return range(ends[index - 1] if index else 0, ends[index])

    @property
    def rough_end(self) -> int:
        """The iteration at which the search challenges the descent."""
        return self.ends[0 if self.iterations else ROUGH_ROUNDS - 1]

    def batch_factor(self, span: range, jumps: bool, noisy: bool) -> float:
        if self.iterations:
            return 1
        factor, largest = ROUNDS[self.ends.index(span.stop)][1], ROUNDS[-1][1]
        if jumps:
            return max(factor, JUMP_BATCH)
        return min(NOISY_BATCH * factor, largest) if noisy else factor

    def rate(self, iteration: int, span: range) -> float:
        if self.steps:
            return next(rate for start, rate in reversed(self.steps) if iteration >= start)
        peak = self.peak * float(SHORT_ROUND / max(len(span), SHORT_ROUND)) ** 0.25
        return peak * cosine_rate(iteration - span.start, len(span))

    def sharpness(self, iteration: int) -> float:
        """Of the slopes that jumps are given: from 0 to 1, evenly in the logarithm of the iteration."""
        end = self.iterations or self.ends[SHARP_ROUND]
        return min(max(math.log(max(iteration, 1) / end, SHARPENING) + 1, 0.0), 1.0)

    def check_every(self, span: range) -> int:
        """Iterations between points of the training curve."""
        return max(len(span) // 200, 100) if self.steps else max(min(len(span) // 10, 500), len(span) // 200, 25)


def worthwhile_share(effort: float, hard: bool) -> float:
    return float(WORTHWHILE * (effort / SHORT_ROUND) ** (0.5 if hard else 1.0))


def cosine_rate(done: int, length: int) -> float:
    """The share of the peak rate: a short warm-up, then a cosine decay."""
    return min((done + 1) / min(0.1 * length, 100), 1.0) * (1 + math.cos(math.pi * done / length)) / 2
