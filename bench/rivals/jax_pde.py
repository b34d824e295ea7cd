"""A step of Deep BSDE or of DBDP1 on the HJB equation, in JAX."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness.pde_cases import RATE, PdeCase
from sddenet.methods.pde.backward import SLOPE_WEIGHT
from sddenet.methods.pde.losses import PROBE
from sddenet.optimisers.soap import MEMORY, refresh_interval
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .jax_step import JaxStep


def _network(policy: Policy, weights: Any, x: Any, clock: Any, activation: Any) -> tuple[Any, Any]:
    ones = jnp.ones((len(x), 1))
    inputs = jnp.hstack([policy.inputs(x), clock * ones, ones])
    hidden = activation(
        activation(inputs @ weights["hidden0"].T) @ weights["hidden1"][:, :-1].T + weights["hidden1"][:, -1]
    )
    outputs = policy.outputs.offset + policy.outputs.scale * (jnp.hstack([inputs, hidden]) @ weights["output"].T)
    return outputs[:, 0], outputs[:, 1:]


def _shooting_loss(policy: Policy, h: float, unroll: int) -> Callable[..., Any]:
    def loss(weights: Any, start: Any, noise: Any) -> Any:
        def step(state: Any, given: Any) -> Any:
            (x, y), (clock, first, increment) = state, given
            u, gradient = _network(policy, weights, x, clock, jax.nn.relu)
            shock = math.sqrt(2) * increment
            return (x + shock, y + first * u + jnp.sum(gradient * (shock + h * gradient), axis=1)), None

        given = policy.clock.astype(np.float32), np.eye(policy.steps, dtype=np.float32)[0], noise.swapaxes(0, 1)
        (x, y), _ = jax.lax.scan(step, (start[:, :-1], start[:, -1]), given, unroll=unroll)
        return jnp.mean((y - jnp.log((1 + jnp.sum(x**2, axis=1)) / 2)) ** 2)

    return loss


def _backward_loss(policy: Policy, h: float) -> Callable[..., Any]:
    """With the trapezoid rule and the control variate. Here σ = √2, and the driver is -|∇u|²."""
    root = math.sqrt(2 * h)

    def dot(a: Any, b: Any) -> Any:
        return jnp.sum(a * b, axis=1)

    def later(x: Any) -> tuple[Any, Any]:
        return _network(policy, policy.weights, x, 0.0, jnp.tanh)

    def loss(weights: Any, x: Any, noises: Any) -> Any:
        noise, slopes = noises[:, 0], later(x)[1]
        axis = slopes / jnp.linalg.norm(slopes, axis=1, keepdims=True)
        row, along = (later(x + PROBE * root * axis)[1] - slopes) * (root / PROBE), dot(axis, noise)
        bend = 2 * along * dot(row, noise) - dot(row, axis) * (along**2 + 1)
        (above, up), (below, down) = later(x + root * noise), later(x - root * noise)
        u, gradient = _network(policy, weights, x, 0.0, jnp.tanh)
        even = (above + below - bend) / 2 - u - h * (dot(up, up) + dot(down, down) + 2 * dot(gradient, gradient)) / 4
        odd = (above - below - h * (dot(up, up) - dot(down, down))) / 2 - root * dot(gradient, noise)
        return jnp.mean(even**2 + SLOPE_WEIGHT * odd**2)

    return loss


def _adam(moments: Any, gradient: Any) -> tuple[Any, Any]:
    """The new moments, and the move."""
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradient)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, moments[1], gradient)
    return (mean, square), jax.tree.map(lambda m, s: -RATE * m / (jnp.sqrt(s) + 1e-8), mean, square)


def _rotated_adam(state: Any, gradient: Any, index: Any) -> tuple[Any, Any]:
    def watch(covariances: Any) -> Any:
        size = sum(jnp.sum(g * g) for g in gradient.values())
        products = {name: (g @ g.T, g.T @ g) for name, g in gradient.items()}
        return jax.tree.map(lambda c, p: MEMORY * c + p / size, covariances, products)

    def turn(axes: Any, mean: Any) -> Any:
        turned = jax.tree.map(lambda c: jnp.linalg.eigh(c)[1], covariances)
        return turned, inwards(turned, outwards(axes, mean))

    def inwards(axes: Any, matrices: Any) -> Any:
        return {name: left.T @ matrices[name] @ right for name, (left, right) in axes.items()}

    def outwards(axes: Any, matrices: Any) -> Any:
        return {name: left @ matrices[name] @ right.T for name, (left, right) in axes.items()}

    (mean, square), covariances, axes = state
    covariances = jax.lax.cond(index % 2 == 0, watch, lambda same: same, covariances)
    due = index % refresh_interval(g.shape for g in gradient.values()) == 0
    axes, mean = jax.lax.cond(due, turn, lambda *same: same, axes, mean)
    moments, move = _adam((mean, square), inwards(axes, gradient))
    return (moments, covariances, axes), outwards(axes, move)


class JaxPde(JaxStep):
    def __init__(self, case: PdeCase, **variant: Any) -> None:
        super().__init__(case, **variant)
        fit, self.rows, h = case.fit()
        policy, self.model, self.shooting = fit.stepper.policy, fit.model, case.shooting
        self.loss = _shooting_loss(policy, h, self.unroll) if self.shooting else _backward_loss(policy, h)
        weights = jax.tree.map(self.array, policy.weights)
        moments = (jax.tree.map(jnp.zeros_like, weights),) * 2
        axes = {name: tuple(jnp.eye(n) for n in w.shape) for name, w in weights.items()}
        self.begin(weights, moments if self.shooting else (moments, jax.tree.map(jnp.zeros_like, axes), axes))

    @classmethod
    def unrolls(cls, case: Any) -> Sequence[int]:
        return super().unrolls(case) if case.shooting else (1,)

    def shard_gradient(self, weights: Any, key: Any) -> Any:
        """Deep BSDE's paths come in antithetic pairs."""
        keys, model = jax.random.split(key), self.model
        count = self.shard_batch // 2 if self.shooting else self.shard_batch
        points = self.array(self.rows)[jax.random.randint(keys[0], (count,), 0, len(self.rows))]
        noise = math.sqrt(model.h) * jax.random.normal(keys[1], (count, model.steps, model.noises))
        if self.shooting:
            points, noise = jnp.vstack([points, points]), jnp.vstack([noise, -noise])
        return jax.grad(self.loss)(weights, points, noise)

    def update(self, weights: Any, optimiser: Any, gradient: Any, count: Any) -> tuple[Any, Any]:
        optimiser, move = _adam(optimiser, gradient) if self.shooting else _rotated_adam(optimiser, gradient, count)
        return jax.tree.map(jnp.add, weights, move), optimiser

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        loss, gradient = jax.jit(jax.value_and_grad(self.loss))(policy.weights, history[:, 0], noise)
        return float(loss), jax.tree.map(np.asarray, gradient)
