"""Training a series' network on the engine, as a control problem, with early stopping on held-out blocks.

Several networks train side by side, each without its own fold of the data. Their held-out likelihood says how long
to train and which corrections to keep. Their average has seen all the data, and depends little on the seed.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sddenet.engine.device import choose_device
from sddenet.methods.stepper import Stepper
from sddenet.model.problem import Problem
from sddenet.model.sampling import Sampler, generator
from sddenet.model.step import flattened
from sddenet.model.traced import Model
from sddenet.optimisers.soap import Soap
from sddenet.policies.networks import LSTM
from sddenet.policies.policy import new_policy
from sddenet.series.corrections import FEATURES, HEADS, Network, corrected, heads
from sddenet.series.process import Reading
from sddenet.series.shocks import Shocks
from sddenet.support.checks import Array

WINDOW, RUN_IN = 96, 16  # observations in a path of the problem, and those at its start that do not count
BATCH, CHECKED_WINDOWS = 32, 512
FOLDS, BLOCK = 4, 48  # a fold is every fourth block of so many observations
RATE, WARM_UP = 0.08, 20
# Undamped, it learns along every axis at one pace, and so fits the noise as early as the signal.
OPTIMISER = partial(Soap, beta1=0.8, damping=0.1)
AVERAGED = 0.2  # the share of the iterations so far over which the weights are averaged
FORGET_BIAS = 1.0
LONGEST, PATIENCE = 4000, 150  # iterations. Training also goes on for as long again as it took to reach the best
PRICE = 5.0  # of using a head, in held-out log-likelihood
PROGRESS = 1.0, 0.003  # the least further gain that counts: in that, plus a share of the gain so far


class Forecasting(Problem):
    """The control is the network's corrections, and the cost is minus the log density of the next whitened error.

    The noise of a step is that error, its weight in the cost, and the next inputs. The state is those and the cost.
    """

    _checked = False

    def __init__(self, shocks: Shocks, steps: int) -> None:
        self._shocks, self._components = shocks, len(shocks.scale)
        self.horizon, self.steps, self.control_dim = float(steps), steps, len(heads(self._components))
        self.state_dim = FEATURES * self._components + 1
        self.noise_dim = self.state_dim + self._components

    def observe(self, t: float, x: Any, u: Any) -> Any:
        return x[:-1]

    def transition(self, t: float, x: Any, u: Any, noise: Any) -> Any:
        count = self._components
        shocks, log_scale = corrected(noise[:count], u.copy())
        return flattened([noise[count + 1 :], x[-1] + noise[count] * (log_scale - self._shocks.log_density(shocks))])

    def terminal(self, x: Any) -> Any:
        return x[-1]


class Windows:
    """Stretches of the series, as the noise of `Forecasting`."""

    def __init__(self, reading: Reading) -> None:
        self.components, self.paths, times = reading.white.shape
        self.size, self.steps = self.paths * times, min(WINDOW, times)
        self.run_in, self.starts = min(RUN_IN, math.ceil(self.steps / 6)), times - self.steps + 1
        folds = np.arange(self.size).reshape(1, self.paths, times) // min(BLOCK, self.size // (4 * FOLDS)) % FOLDS
        rows = np.concatenate([reading.white, folds, reading.inputs[..., 1:]], dtype=np.float32)
        self._rows = np.ascontiguousarray(np.moveaxis(rows, 0, -1))

    def _at(self, paths: Array, starts: Array, counted: Array) -> Array:
        """`counted` says for each fold whether its observations count."""
        noise = self._rows[paths[:, None], starts[:, None] + np.arange(self.steps)]
        weights = noise[..., self.components]
        weights[...] = counted[weights.astype(int)]
        weights[:, : self.run_in] = 0
        return np.asarray(noise)

    def batch(self, rng: np.random.Generator, fold: int) -> Array:
        """Starts beyond the ends are moved in, or the first and the last observations would hardly count."""
        margin = (self.steps - self.run_in) // 2
        starts = rng.integers(-margin, self.starts + margin, BATCH).clip(0, self.starts - 1)
        return self._at(rng.integers(self.paths, size=BATCH), starts, np.arange(FOLDS) != fold)

    def held_out(self, fold: int) -> Array:
        starts = np.arange(self.starts - 1, -1, self.run_in - self.steps)
        places = np.arange(self.paths * len(starts))
        places = generator("held out").permutation(places)[:CHECKED_WINDOWS]
        return self._at(places // len(starts), starts[places % len(starts)], np.arange(FOLDS) == fold)


class Learner:
    """One network's descent, without the observations of one `fold`. `weights` is the average of its latest."""

    def __init__(self, model: Model, windows: Windows, units: int, seed: int, fold: int) -> None:
        self.windows, self.fold, self.rng, self.iteration = windows, fold, generator(seed, "windows", fold), 0
        policy = new_policy(model, LSTM(units, warmup=0.0), False, generator(seed, "weights", fold))
        policy.weights["gates"][:units, -1] = FORGET_BIAS
        self.policy, self.sampler = replace(policy, clock=0 * policy.clock), Sampler(model, seed, "series", "float32")
        self.stepper = Stepper(model, self.sampler, self.policy, choose_device("cpu", 1), BATCH, OPTIMISER)
        self.weights = self.stepper.engine.weights.copy()

    def train(self, until: int) -> None:
        while self.iteration < until:
            self.sampler.noise = self.windows.batch(self.rng, self.fold)
            self.stepper.step(self.iteration, RATE * min((self.iteration + 1) / WARM_UP, 1.0))
            self.iteration += 1
            self.weights += (self.stepper.engine.weights - self.weights) / (1 + AVERAGED * self.iteration)

    def _with_heads(self, used: tuple[int, ...]) -> Array:
        weights = self.weights.copy()
        self.policy.layout.split(weights)["output"][~np.isin(heads(self.windows.components), used)] = 0
        return weights

    def loss(self, noise: Array, used: tuple[int, ...]) -> float:
        engine, self.sampler.noise = self.stepper.engine, noise
        latest = engine.weights.copy()
        engine.weights[...] = self._with_heads(used)
        loss = engine.scores(self.sampler, range(len(noise))).objective.sum()
        engine.weights[...] = latest
        return float(loss) if np.isfinite(loss) else math.inf

    def network(self, used: tuple[int, ...]) -> Network:
        matrices, layout = self.policy.layout.split(self._with_heads(used).astype(float)), self.policy.layout
        clock = layout.clock - layout.output.source
        return Network(np.delete(matrices["gates"], -2, axis=1), np.delete(matrices["output"], clock, axis=1))


class Training(NamedTuple):
    network: Network | None
    heads: list[str]  # that it corrects
    iterations: int
    gain: float  # in held-out log-likelihood over the filters alone, for each observation


def _choices(components: int) -> list[tuple[int, ...]]:
    present = np.unique(heads(components)).tolist()
    return [used for count in range(len(present)) for used in itertools.combinations(present, count + 1)]


def trained_network(reading: Reading, shocks: Shocks, units: int, seed: int) -> Training:
    windows = Windows(reading)
    model = Model(Forecasting(shocks, windows.steps))
    learners = [(Learner(model, windows, units, seed, fold), windows.held_out(fold)) for fold in range(FOLDS)]

    def loss(used: tuple[int, ...]) -> float:
        return sum(learner.loss(held, used) for learner, held in learners)

    counted = sum(float(held[..., windows.components].sum()) for _, held in learners)
    untrained, iteration, progressed = loss(()), 0, 0
    best, best_gain = Training(None, [], 0, 0.0), 0.0  # the gain is less its price
    while iteration < min(2 * progressed + PATIENCE, LONGEST):
        iteration += max(10, iteration // 10)
        for learner, _ in learners:
            learner.train(iteration)
        gain, used = max((untrained - loss(used) - PRICE * len(used), used) for used in _choices(windows.components))
        if gain > best_gain + PROGRESS[0] + PROGRESS[1] * best_gain:
            progressed = iteration
        if gain > best_gain:
            network = Network.average([learner.network(used) for learner, _ in learners])
            names, each = [HEADS[head] for head in used], (gain + PRICE * len(used)) / counted
            best, best_gain = Training(network, names, iteration, each), gain
    return best
