"""Users' problems, as the command line finds them in a file. Most share their kernels with `Tracking`."""

from dataclasses import dataclass, field

import numpy as np

import sddenet as sd


@dataclass
class Tracking(sd.Problem):
    """Steer x to `target` against a delayed pull."""

    horizon: float = 1.0
    steps: int = 8
    delay: float = 0.25
    target: float = 1.0
    sigma: float = 0.5

    def history(self, t, rng, paths):
        return 0.2 * rng.standard_normal((paths, 1, 1)) + t[:, None]

    def drift(self, t, x, u):
        return u - x.lag(self.delay)

    def diffusion(self, t, x, u):
        return self.sigma

    def running(self, t, x, u):
        return np.sum((x - self.target) ** 2 + 0.5 * u**2)


@dataclass
class Cliff(Tracking):
    """Its cost is NaN wherever x passes `edge`."""

    edge: float = 100.0

    def running(self, t, x, u):
        return super().running(t, x, u) + 1e-9 * np.sum(np.log(self.edge - x))


@dataclass(frozen=True)
class Frozen(sd.Problem):
    sigma: float
    weights: np.ndarray = field(default_factory=lambda: np.array([1.0, 0.5]))
    loud: bool = False
    horizon: float = 1.0
    steps: int = 8
    delay, target = 0.25, 1.0
    history, drift, diffusion = Tracking.history, Tracking.drift, Tracking.diffusion

    def running(self, t, x, u):
        if self.loud:
            print("running")
        return np.sum((x - self.target) ** 2 + (self.weights / 2).sum() * u**2)


class Plain(Tracking):
    """An ordinary class, which derives one value and keeps another out of its constructor."""

    def __init__(self, variance=0.25, steps=8):
        self.variance, self.steps, self.sigma, self.target = variance, steps, variance**0.5, 2.0
