"""Adam (Kingma & Ba, 2015), for NumPy and CuPy arrays alike. No step reads a value back to the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

TYPICAL, SKIPPED = range(2)
# A gradient counts for at most this many times the recent typical norm. Clipping harder hides the
# rare large paths that a heavy-tailed problem has to learn from.
CLIP = 10.0


class Adam:
    """Updates `weights` in place. A step that is not finite is counted, and leaves them as they are.

    With `clip`, gradients are measured against their own recent norm, so their units do not matter.
    """

    def __init__(
        self, xp: Any, weights: Any, *, beta2: float = 0.999, epsilon: float = 1e-8, clip: bool = False
    ) -> None:
        self.xp, self.weights, self.beta1, self.beta2, self.epsilon, self.clip = xp, weights, 0.9, beta2, epsilon, clip
        self.mean, self.square, self._work = (xp.zeros_like(weights) for _ in range(3))
        self.counters = xp.zeros(2)
        self.steps = 0
        self._largest = math.sqrt(np.finfo(weights.dtype).max) / 2  # of a gradient whose square can be kept

    def step(self, gradient: Any, scale: float, rate: float, witness: Any) -> Any:
        """Follow `scale * gradient`, which is overwritten, if it and `witness` are finite. Returns whether so."""
        xp, counters, work = self.xp, self.counters, self._work
        norm = xp.sqrt(xp.square(gradient, dtype=float).sum()) * scale
        good = xp.isfinite(norm + witness)
        if not self.clip:
            good &= norm < self._largest
        if xp.__name__ != "numpy" or not good:  # on a GPU, asking would cost more than doing
            gradient[...], norm = xp.where(good, gradient, 0), xp.where(good, norm, 0.0)
            counters[SKIPPED] += ~good
        factor = scale
        if self.clip:
            typical = counters[TYPICAL] + (counters[TYPICAL] == 0) * norm
            kept = xp.minimum(norm, CLIP * typical)
            counters[TYPICAL] = typical + good * 0.05 * (kept - typical)
            factor = scale * kept / (norm * counters[TYPICAL] + 1e-300)
        self.steps += 1
        real = gradient.dtype.type
        gradient *= xp.asarray(factor, real)
        xp.subtract(gradient, self.mean, out=work)
        work *= 1 - self.beta1
        self.mean += work
        xp.square(gradient, out=work)
        work -= self.square
        work *= 1 - self.beta2
        self.square += work
        correction = math.sqrt(1 - self.beta2**self.steps)
        xp.sqrt(self.square, out=work)
        work += self.epsilon * correction
        xp.divide(self.mean, work, out=work)
        work *= xp.asarray(good * (rate * correction / (1 - self.beta1**self.steps)), real)
        self.weights -= work
        return good
