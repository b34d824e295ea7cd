"""Networks that are written in NumPy, and problems with curves and populations, for tests of the engine."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import sddenet as sd
from sddenet.policies.networks.composed import Composed

GRID = np.linspace(0, 0.3, 5)


@dataclass(frozen=True)
class Woven(Composed):
    """It applies one matrix to every input and to every point of a curve, and so uses all of the seam."""

    pools: bool = False
    kind, reads_curves = "woven", True

    def resolved(self, model, own_terms, random_history):
        return self, 0

    def shapes(self, observed, controls):
        return {"each": (4, 2), "mix": (2, 3), "output": (controls, 8)}

    def prepared(self, weights, curves, steps):
        if not curves:
            return None
        points = np.tanh(np.stack([curves[0], np.ones(len(curves[0]))], axis=1) @ weights["each"][1:].T)
        return np.tanh(points @ weights["mix"].T)[np.arange(steps) % len(points)]

    def outputs(self, weights, inputs, channels):
        pairs = np.stack([inputs[:-2], inputs[-2] * np.ones(len(inputs) - 2)], axis=1)
        hidden = np.tanh(pairs @ weights["each"].T).sum(axis=0)
        if self.pools:
            hidden = hidden * np.sin(sd.mean(hidden * sd.mean(hidden[0])))
        further = np.ones(2) if channels is None else channels * hidden[0]
        return weights["output"] @ np.concatenate([hidden, further, inputs[-2:]])


@dataclass
class Curved(sd.Problem):
    horizon: float = 0.3
    steps: int = 3
    target: Any = field(default_factory=lambda: sd.Random(lambda rng, paths: rng.normal(size=(paths, 5))))
    gain: Any = field(default_factory=lambda: sd.Random(lambda rng, paths: rng.uniform(1, 2, paths), known=False))
    start: Any = field(default_factory=lambda: sd.Random(lambda rng, paths: rng.normal(size=paths)))

    def history(self, t, rng, paths):
        return self.start + 0.1 * rng.normal(size=(paths, len(t), 1))

    def drift(self, t, x, u):
        return self.gain * u.lag(0.1) + np.sin(self.gain * x).lag(0.1) + u

    def diffusion(self, t, x, u):
        return 0.3 * self.gain

    def running(self, t, x, u):
        return (x - np.interp(t, GRID, self.target)) ** 2 + u**2

    def terminal(self, x):
        return x * self.target[-1] + np.interp(x, GRID, self.target)


@dataclass
class Crowd(sd.Problem):
    """Means of the state, of the control, of each other and of the past, with common noise."""

    horizon: float = 0.3
    steps: int = 3
    population: int = 3
    pull: float = 0.7
    state_dim = 2
    noise_dim = 3
    common_noise_dim = 1

    def history(self, t, rng, paths):
        shared = np.repeat(rng.normal(size=paths // self.population), self.population)
        return shared[:, None, None] + rng.normal(size=(paths, len(t), 2))

    def drift(self, t, x, u):
        spread = sd.mean((x - sd.mean(x)) ** 2)
        return self.pull * (sd.mean(x) - x) + u + sd.mean(u) * x + np.tanh(spread).lag(0.2) + sd.mean(x.lag(0.1))

    def diffusion(self, t, x, u):
        return np.array([[0.5, 0.1, 0.3], [0.0, 0.4, -0.2]])

    def running(self, t, x, u):
        return u[0] ** 2 + np.sum(x * sd.mean(x * u))

    def terminal(self, x):
        return np.sum(sd.mean((x - sd.mean(x)) ** 2) + np.cos(x * sd.mean(x)))


def random_policy(problem, network, seed=0):
    from sddenet.model.traced import Model
    from sddenet.policies.policy import new_policy

    rng = np.random.default_rng(seed)
    policy = new_policy(Model(problem), network, True, rng)
    return policy.with_weights(0.2 * rng.normal(size=policy.parameter_count))
