"""One small plant, with each feature of the problem language in turn."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import sddenet as sd
from sddenet.engine import new_engine
from sddenet.engine.device import choose_device
from sddenet.methods.direct.smoothing import Smoother, Softness
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy, new_policy
from sddenet.support.checks import Array

from .cases import Case

WIDTH = 0.1  # of the slope that training gives a jump
UNITS = 16


class Plant(sd.Problem):
    """dX = (push - X) dt + σ dW, at a cost of X² + effort, and X² at the end."""

    horizon, steps = 1.0, 50
    start, sigma = 0.5, 0.4

    def history(self, t: Any, rng: np.random.Generator, paths: int) -> Any:
        return self.start

    def push(self, t: float, x: Any, u: Any) -> Any:
        return u

    def effort(self, u: Any) -> Any:
        return u @ u

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self.push(t, x, u) - x

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self.sigma

    def running(self, t: float, x: Any, u: Any) -> Any:
        return x @ x + self.effort(u)

    def terminal(self, x: Any) -> Any:
        return x @ x


class Transition(Plant):
    drift, diffusion = sd.Problem.drift, sd.Problem.diffusion
    fade = 0.98

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        return self.fade * x * np.exp(self.sigma * noise) + (1 - self.fade) * u


class Bounds(Plant):
    rate = 0.02

    def control_bounds(self, t: float, x: Any, u: Any) -> Any:
        last, room = u.lag(self.horizon / self.steps), self.rate * (1 + x * x)
        return last - room, last + room


class Simplex(Plant):
    control_set = sd.Simplex(3)
    pushes = np.array([-2.0, 0.5, 1.0])

    def push(self, t: float, x: Any, u: Any) -> Any:
        return self.pushes @ u


class Choice(Plant):
    control_set = sd.Choice([0, 1])

    def effort(self, u: Any) -> Any:
        return u[0]


class Stop(Plant):
    edge = 0.7

    def stop(self, t: float, x: Any, u: Any) -> Any:
        return x[0] > self.edge


class Chance(Plant):
    edge, chance, penalty = 0.7, 0.1, 2.0

    def constraint(self, t: float, x: Any) -> Any:
        return self.edge - x


class Discount(Plant):
    discount = 0.5


class Stationary(Plant):
    stationary, terminal = True, sd.Problem.terminal


class Sensor(Plant):
    sensor_noise = 0.1


class OffGrid(Plant):
    delay = 0.187

    def push(self, t: float, x: Any, u: Any) -> Any:
        return u - x.lag(self.delay)


class TimeLag(Plant):
    longest = 0.2

    def delay(self, t: Any) -> Any:
        return self.longest * (0.55 + 0.4 * np.sin(6 * t))

    def push(self, t: float, x: Any, u: Any) -> Any:
        return u - x.lag(self.delay(t))


class StateLag(Plant):
    longest = 0.2

    def push(self, t: float, x: Any, u: Any) -> Any:
        return u - x.lag(self.longest / (1.1 + x * x), longest=self.longest)


class Expression(Plant):
    longest = 0.2

    def kernel(self, s: Any) -> Any:
        return -50 * s

    def push(self, t: float, x: Any, u: Any) -> Any:
        return u + (x * np.exp(-x)).integral(self.kernel, self.longest, "trapezoid")


class Population(Plant):
    population = 64

    def push(self, t: float, x: Any, u: Any) -> Any:
        return u + np.tanh(sd.mean(x))


class LargePopulation(Population):
    population = 4096


FEATURES: dict[str, type[Plant]] = {
    "none": Plant,
    "transition": Transition,
    "bounds": Bounds,
    "simplex": Simplex,
    "choice": Choice,
    "stop": Stop,
    "chance": Chance,
    "discount": Discount,
    "stationary": Stationary,
    "sensor-noise": Sensor,
    "off-grid-lag": OffGrid,
    "time-lag": TimeLag,
    "state-lag": StateLag,
    "expression": Expression,
    "population": Population,
    "large-population": LargePopulation,
}
BATCHES = {"population": 512, "large-population": 8192}  # of whole populations; the others have the usual one


@dataclass(frozen=True)
class FeatureCase(Case):
    """`name` is one of `FEATURES`. Jumps have slopes, as in training."""

    family: ClassVar[str] = "feature"

    def build(self) -> tuple[Model, Policy]:
        model = Model(FEATURES[self.name]())
        if model.members.chance:  # training looks for the penalty, and this is one of its trials
            model = model.priced(Chance.penalty)
        policy = new_policy(model, sd.LSTM(UNITS, 0.0, inputs="state", plain=True), False, np.random.default_rng(0))
        smoother = Smoother(model)
        if ones := [1.0] * sum(jump.size for jump in smoother.jumps):
            model = smoother.smoothed(model, Softness(np.array(ones), WIDTH * np.array(ones), np.array(ones)))
        return model, policy

    def sensor_errors(self, policy: Policy, history: Array, noise: Array) -> Array:
        """(paths, steps): those that the kernels draw in the check of parity."""
        model, _ = self.build()
        engine = new_engine(model, policy, choose_device("cpu", 1), self.dtype, len(noise))
        sampler = Sampler(model, 0, "parity", self.dtype, history=history, noise=noise)
        run = engine.record(sampler, range(len(noise)), inputs=True)
        return run.inputs[..., 0] - run.x[:, :-1, 0]
