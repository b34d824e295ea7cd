"""Adam (Kingma & Ba, 2015), for NumPy and CuPy arrays alike. No step reads a value back to the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sddenet.engine.base import Engine

# A gradient counts for at most this many times the recent typical norm. Clipping harder hides the
# rare large paths that a heavy-tailed problem has to learn from.
CLIP = 10.0


class Adam:
    """An `Optimiser`. With `clip`, gradients are measured against their own recent norm, so units do not matter."""

    portable = True

    def __init__(
        self, xp: Any, weights: Any, *,
        beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, clip: bool = False,
    ) -> None:  # fmt: skip
        self.xp, self.weights, self.clip = xp, weights, clip
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.mean, self.square, self._work = (xp.zeros_like(weights) for _ in range(3))
        self.counters = xp.zeros(2)
        self._typical, self.skipped = self.counters[0, ...], self.counters[1, ...]
        self.steps = 0
        self._rate, self._floor = (xp.zeros((), weights.dtype) for _ in range(2))
        self._largest = math.sqrt(np.finfo(weights.dtype).max) / 2  # of a gradient whose square can be kept

    def prepare(self, rate: float, gradient: Any = None) -> None:
        self.steps += 1
        correction = math.sqrt(1 - self.beta2**self.steps)
        self._rate.fill(rate * correction / (1 - self.beta1**self.steps))
        self._floor.fill(self.epsilon * correction)

    def step(self, gradient: Any, scale: float, loss_sum: Any) -> Any:
        xp, work, finite = self.xp, self._work, gradient
        typical, skipped = self._typical, self.skipped
        norm = xp.sqrt(xp.square(gradient, dtype=float).sum()) * scale
        good = xp.isfinite(norm + loss_sum)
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
        work *= 1 - self.beta1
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

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean, "square": self.square, "counters": self.counters, "steps": self.steps}

    def restore(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for name in "mean", "square", "counters":
            getattr(self, name)[...] = self.xp.asarray(state[name])


def textbook_adam(engine: Engine) -> Adam:
    return Adam(engine.xp, engine.weights)


def clipped_adam(engine: Engine) -> Adam:
    return Adam(engine.xp, engine.weights, beta2=0.99, clip=True)
