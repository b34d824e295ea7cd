"""The plants of `feature_cases` in JAX, written by hand.

A value at one time is (batch,), and a window (points, batch), latest first. Costs are taken after the time loop.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness.feature_cases import WIDTH, FeatureCase
from sddenet.model.traced import Model
from sddenet.model.weighting import run_in
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .jax_scan import AdamStep, lstm


def _jump(margin: Any) -> Any:
    """1 where the margin is positive, with the slope of a logistic step."""
    soft = jax.nn.sigmoid(2 / WIDTH * margin)
    return (margin > 0) + (soft - jax.lax.stop_gradient(soft))


class Plant:
    """`kept` is whatever a plant carries from step to step beside the state."""

    def __init__(self, model: Model) -> None:
        self.p: Any = model.problem
        self.h, self.steps, self.times = model.h, model.steps, model.times[:-1]

    def first_kept(self, x: Any) -> Any:
        return None

    def control(self, raw: Any, x: Any, kept: Any) -> Any:
        return raw[:, 0]

    def push(self, k: Any, x: Any, u: Any, kept: Any) -> tuple[Any, Any]:
        """And the next `kept`."""
        return u, kept

    def advance(self, x: Any, push: Any, dw: Any) -> Any:
        return x + self.h * (push - x) + self.p.sigma * dw

    def running(self, x: Any, u: Any) -> Any:
        return x * x + u * u

    def loss(self, x: Any, u: Any) -> Any:
        return self.h * self.running(x[:-1], u).sum(0) + x[-1] ** 2


class Transition(Plant):
    def advance(self, x: Any, push: Any, dw: Any) -> Any:
        return self.p.fade * x * jnp.exp(self.p.sigma * dw) + (1 - self.p.fade) * push


class Bounds(Plant):
    def first_kept(self, x: Any) -> Any:
        return jnp.zeros_like(x)

    def control(self, raw: Any, x: Any, kept: Any) -> Any:
        room = self.p.rate * (1 + x * x)
        return jnp.clip(raw[:, 0], kept - room, kept + room)

    def push(self, k: Any, x: Any, u: Any, kept: Any) -> tuple[Any, Any]:
        return u, u


class Simplex(Plant):
    def control(self, raw: Any, x: Any, kept: Any) -> Any:
        amounts = jax.nn.sigmoid(raw)
        return amounts / amounts.sum(1, keepdims=True)

    def push(self, k: Any, x: Any, u: Any, kept: Any) -> tuple[Any, Any]:
        return u @ self.p.pushes.astype(u.dtype), kept

    def running(self, x: Any, u: Any) -> Any:
        return x * x + (u * u).sum(2)


class Choice(Plant):
    def control(self, raw: Any, x: Any, kept: Any) -> Any:
        return _jump(jax.nn.sigmoid(raw[:, 0]) - 0.5)

    def running(self, x: Any, u: Any) -> Any:
        return x * x + u


class Stop(Plant):
    def loss(self, x: Any, u: Any) -> Any:
        now = _jump(x[:-1] - self.p.edge)
        going = jnp.cumprod(jnp.concatenate([jnp.ones_like(x[:1]), 1 - now]), 0)
        costs = now * x[:-1] ** 2 + (1 - now) * self.h * self.running(x[:-1], u)
        return (going[:-1] * costs).sum(0) + going[-1] * x[-1] ** 2


class Chance(Plant):
    def loss(self, x: Any, u: Any) -> Any:
        return super().loss(x, u) + self.p.penalty * _jump(x[1:].max(0) - self.p.edge)


class Discount(Plant):
    def loss(self, x: Any, u: Any) -> Any:
        weights = (self.h * np.exp(-self.p.discount * self.times)).astype(x.dtype)
        return weights @ self.running(x[:-1], u) + math.exp(-self.p.discount * self.p.horizon) * x[-1] ** 2


class Stationary(Plant):
    def loss(self, x: Any, u: Any) -> Any:
        return self.running(x[:-1], u)[run_in(self.steps) :].mean(0)


class Delayed(Plant):
    """It keeps a window of the states before this one."""

    def reach(self) -> float:
        return self.p.longest

    def stored(self, x: Any) -> Any:
        return x

    def first_kept(self, x: Any) -> Any:
        return jnp.tile(self.stored(x), (math.ceil(self.reach() / self.h - 1e-9), 1))

    def delayed(self, k: Any, x: Any, window: Any) -> Any:
        raise NotImplementedError

    def push(self, k: Any, x: Any, u: Any, kept: Any) -> tuple[Any, Any]:
        points = jnp.concatenate([self.stored(x)[None], kept])
        return u + self.delayed(k, x, points), points[:-1]


class OffGrid(Delayed):
    def reach(self) -> float:
        return self.p.delay

    def delayed(self, k: Any, x: Any, window: Any) -> Any:
        whole, share = divmod(self.p.delay / self.h, 1)
        return -(1 - share) * window[int(whole)] - share * window[int(whole) + 1]


def _interpolated(window: Any, age: Any) -> Any:
    """A product with weights, as the gradient of an index would be a slow scatter."""
    ages = jnp.arange(len(window), dtype=window.dtype)[:, None]
    return (jax.nn.relu(1 - abs(age - ages)) * window).sum(0)


class TimeLag(Delayed):
    def delayed(self, k: Any, x: Any, window: Any) -> Any:
        return -_interpolated(window, jnp.asarray(self.p.delay(self.times) / self.h, x.dtype)[k])


class StateLag(Delayed):
    def delayed(self, k: Any, x: Any, window: Any) -> Any:
        return -_interpolated(window, self.p.longest / self.h / (1.1 + x * x))


class Expression(Delayed):
    def stored(self, x: Any) -> Any:
        return x * jnp.exp(-x)

    def delayed(self, k: Any, x: Any, window: Any) -> Any:
        weights = self.h * self.p.kernel(-self.h * np.arange(len(window)))
        weights[[0, -1]] /= 2
        return (weights.astype(x.dtype)[:, None] * window).sum(0)


class Population(Plant):
    def push(self, k: Any, x: Any, u: Any, kept: Any) -> tuple[Any, Any]:
        members = self.p.population
        return (u.reshape(-1, members) + jnp.tanh(x.reshape(-1, members).mean(1, keepdims=True))).ravel(), kept


PLANTS: dict[str, type[Plant]] = {
    "none": Plant,
    "transition": Transition,
    "bounds": Bounds,
    "simplex": Simplex,
    "choice": Choice,
    "stop": Stop,
    "chance": Chance,
    "discount": Discount,
    "stationary": Stationary,
    "sensor-noise": Plant,
    "off-grid-lag": OffGrid,
    "time-lag": TimeLag,
    "state-lag": StateLag,
    "expression": Expression,
    "population": Population,
    "large-population": Population,
}


class JaxFeature(AdamStep):
    case: FeatureCase

    def __init__(self, case: FeatureCase, **variant: Any) -> None:
        super().__init__(case, **variant)
        model, policy = case.build()
        self.plant, self.clock = PLANTS[case.name](model), self.array(policy.clock)
        self.sensor_noise = getattr(model.problem, "sensor_noise", 0.0)
        self.begin_from(policy)

    def _loss(self, w: Any, noise: Any, errors: Any) -> Any:
        """Both are (steps, batch), and the sensor's `errors` may be None."""
        plant, w = self.plant, {**w, "stacked": jnp.concatenate([w["recurrent"], w["gates"]])}

        def advance(carry: Any, inputs: Any) -> Any:
            (x, state, kept), (k, t, dw, error) = carry, inputs
            state = lstm(w, state, (x if error is None else x + error)[:, None], t)
            u = plant.control(state[0] @ w["output"] + w["output.bias"], x, kept)
            push, kept = plant.push(k, x, u, kept)
            return (plant.advance(x, push, dw), state, kept), (x, u)

        x = jnp.full(noise.shape[1], plant.p.start, noise.dtype)
        seed = jnp.pad(x[:, None], ((0, 0), (0, len(w["recurrent"]) - 1)))
        inputs = jnp.arange(plant.steps), self.clock, noise, errors
        end, (xs, us) = jax.lax.scan(advance, (x, (seed, seed), plant.first_kept(x)), inputs, unroll=self.unroll)
        return plant.loss(jnp.concatenate([xs, end[0][None]]), us).mean()

    def shard_gradient(self, weights: Any, key: Any) -> Any:
        shape = 1 + bool(self.sensor_noise), self.plant.steps, self.shard_batch
        draws = jax.random.normal(key, shape, self.case.dtype)
        errors = self.sensor_noise * draws[1] if self.sensor_noise else None
        return jax.grad(self._loss)(weights, self.plant.h**0.5 * draws[0], errors)

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        errors = self.array(self.case.sensor_errors(policy, history, noise).T) if self.sensor_noise else None
        function = jax.jit(jax.value_and_grad(self._loss))
        loss, gradient = function(self.weights_of(policy), self.array(noise[..., 0].T), errors)
        return float(loss), {name: np.asarray(value).T for name, value in gradient.items()}
