"""Adam (Kingma & Ba, 2015), for NumPy and CuPy arrays alike. No step reads a value back to the host."""

from __future__ import annotations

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
        self.xp, self.weights, self.beta2, self.epsilon, self.clip = xp, weights, beta2, epsilon, clip
        self.mean, self.square, self._work = (xp.zeros_like(weights) for _ in range(3))
        self.counters = xp.zeros(2)
        self.steps = 0
        self._rate, self._floor = (xp.zeros((), weights.dtype) for _ in range(2))
        self._largest = math.sqrt(np.finfo(weights.dtype).max) / 2  # of a gradient whose square can be kept

    def prepare(self, rate: float) -> None:
        """Call this before each `step`."""
        self.steps += 1
        correction = math.sqrt(1 - self.beta2**self.steps)
        self._rate.fill(rate * correction / (1 - BETA1**self.steps))
        self._floor.fill(self.epsilon * correction)

    def step(self, gradient: Any, scale: float, witness: Any) -> Any:
        """Follow `scale * gradient`, which is overwritten, if it and `witness` are finite. Returns whether so."""
        xp, work, finite = self.xp, self._work, gradient
        typical, skipped = self.counters[TYPICAL, ...], self.counters[SKIPPED, ...]
        norm = xp.sqrt(xp.square(gradient, dtype=float).sum()) * scale
        good = xp.isfinite(norm + witness)
        if not self.clip:
            good = good & (norm < self._largest)
        if xp is not np or not good:  # on a GPU, asking would cost more than doing
            finite, norm = xp.where(good, gradient, 0), xp.where(good, norm, 0.0)
            skipped += ~good
        if self.clip:
            usual = typical + (typical == 0) * norm
            kept = xp.minimum(norm, CLIP * usual)
            xp.add(usual, good * 0.05 * (kept - usual), out=typical)
            factor = scale * kept / (norm * typical + 1e-300)
        else:
            factor = good * scale
        xp.multiply(finite, factor.astype(gradient.dtype), out=gradient)
        xp.subtract(gradient, self.mean, out=work)
        work *= 1 - BETA1
        self.mean += work
        xp.square(gradient, out=work)
        work -= self.square
        work *= 1 - self.beta2
        self.square += work
        xp.sqrt(self.square, out=work)
        work += self._floor
        xp.divide(self.mean, work, out=work)
        work *= good * self._rate
        self.weights -= work
        return good
