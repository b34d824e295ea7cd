"""Adam (Kingma & Ba, 2015), for NumPy and CuPy arrays alike. No step reads a value back to the host."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

TYPICAL, SKIPPED = range(2)
BETA1 = 0.9
# A gradient counts for at most this many times the recent typical norm. Clipping harder hides the
# rare large paths that a heavy-tailed problem has to learn from.
CLIP = 10.0


class Adam:
    """Updates `weights` in place. A step that is not finite is counted, and leaves them as they are.

    With `clip`, gradients are measured against their own recent norm, so their units do not matter.
    """

    repeatable = True  # every step is the same operations on the same arrays

    def __init__(
        self, xp: Any, weights: Any, *, beta2: float = 0.999, epsilon: float = 1e-8, clip: bool = False
    ) -> None:
        self.xp, self.weights, self.beta2, self.epsilon = xp, weights, beta2, epsilon
        self.mean, self.square, self._work = (xp.zeros_like(weights) for _ in range(3))
        self.counters = xp.zeros(2)
        self.steps = 0
        self._rate, self._floor = (xp.zeros((), weights.dtype) for _ in range(2))
        self._judge, self._move = _rules(xp, weights.dtype.type, beta2, clip)

    def prepare(self, rate: float) -> None:
        """Call this before each `step`."""
        self.steps += 1
        correction = math.sqrt(1 - self.beta2**self.steps)
        self._rate.fill(rate * correction / (1 - BETA1**self.steps))
        self._floor.fill(self.epsilon * correction)

    def step(self, gradient: Any, scale: float, witness: Any) -> Any:
        """Follow `scale * gradient`, which is overwritten, if it and `witness` are finite. Returns whether so."""
        squares, counters = self.xp.square(gradient, dtype=float).sum(), self.counters
        good, factor = self._judge(squares, scale, witness, counters[TYPICAL, ...], counters[SKIPPED, ...])
        self._move(self.weights, self.mean, self.square, self._work, gradient, good, factor, self._rate, self._floor)
        return good


@functools.cache
def _rules(xp: Any, real: Any, beta2: float, clip: bool) -> tuple[Any, ...]:
    """The two halves of a step, of which CuPy makes one launch each."""
    largest = math.sqrt(np.finfo(real).max) / 2  # of a gradient whose square can be kept

    def judge(squares: Any, scale: Any, witness: Any, typical: Any, skipped: Any) -> tuple[Any, Any]:
        norm = xp.sqrt(squares) * scale
        good = xp.isfinite(norm + witness)
        if not clip:
            good = good & (norm < largest)
        if xp is not np or not good:  # on a GPU, asking would cost more than doing
            norm = xp.where(good, norm, 0.0)
            skipped += ~good
        if not clip:
            return good, (good * scale).astype(real)
        usual = typical + (typical == 0) * norm
        kept = xp.minimum(norm, CLIP * usual)
        usual = usual + good * 0.05 * (kept - usual)
        typical[...] = usual
        return good, (scale * kept / (norm * usual + 1e-300)).astype(real)

    def move(
        weights: Any, mean: Any, square: Any, work: Any, gradient: Any, good: Any, factor: Any, rate: Any, floor: Any
    ) -> None:
        if xp is not np or not good:
            gradient[...] = xp.where(good, gradient, 0)
        gradient *= factor
        xp.subtract(gradient, mean, out=work)
        work *= 1 - BETA1
        mean += work
        xp.square(gradient, out=work)
        work -= square
        work *= 1 - beta2
        square += work
        xp.sqrt(square, out=work)
        work += floor
        xp.divide(mean, work, out=work)
        work *= good * rate
        weights -= work

    return tuple(map(xp.fuse(), (judge, move))) if hasattr(xp, "fuse") else (judge, move)
