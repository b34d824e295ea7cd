"""A training step in JAX: sampling, `lax.scan` over time, its gradient and Adam, under one `jit`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness.cases import RATE, Case
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from . import parameters
from .equations import Framework, equations_for
from .jax_step import JaxStep

_gradients: dict[str, Any] = {}  # compiled, by case


def lstm(w: Any, state: Any, x: Any, t: Any) -> Any:
    h, c = state
    inputs = jnp.concatenate([h, x, jnp.full((len(x), 1), t)], 1)
    i, f, g, o = jnp.split(inputs @ w["stacked"] + w["gates.bias"], 4, 1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _mlp(w: Any, window: Any, t: Any) -> Any:
    hidden = jnp.concatenate([window, jnp.full((len(window), 1), t)], 1)
    for index in range(len(w) // 2 - 1):
        hidden = jax.nn.relu(hidden @ w[f"hidden{index}"] + w[f"hidden{index}.bias"])
    return hidden


def _shifted(window: Any, newest: Any) -> Any:
    return jnp.concatenate([window[:, newest.shape[1] :], newest], 1)


class AdamStep(JaxStep):
    """A policy's weights, under textbook Adam."""

    def begin_from(self, policy: Policy) -> None:
        weights = self.weights_of(policy)
        zeros = jax.tree.map(np.zeros_like, weights)
        self.begin(weights, (zeros, zeros))

    def weights_of(self, policy: Policy) -> dict[str, Any]:
        return {name: self.array(value.T) for name, value in parameters(policy.weights).items()}

    def update(self, weights: Any, optimiser: Any, gradient: Any, count: Any) -> tuple[Any, Any]:
        mean = jax.tree.map(lambda a, g: 0.9 * a + 0.1 * g, optimiser[0], gradient)
        square = jax.tree.map(lambda a, g: 0.999 * a + 0.001 * g * g, optimiser[1], gradient)
        first, second = (1 - beta ** count.astype(self.case.dtype) for beta in (0.9, 0.999))
        weights = jax.tree.map(
            lambda w, a, b: w - RATE / first * a / (jnp.sqrt(b / second) + 1e-8), weights, mean, square
        )
        return weights, (mean, square)


class JaxScan(AdamStep):
    def __init__(self, case: Case, **variant: Any) -> None:
        super().__init__(case, **variant)
        self.model, policy = case.build()
        self.equations = equations_for(self.model, Framework(jnp, jax.nn, self.array))
        self.clock = self.array(policy.clock)
        self.begin_from(policy)

    def _warm_up(self, w: Any, history: Any, unroll: int) -> Any:
        width = len(w["recurrent"])
        start = jnp.pad(history[0], ((0, 0), (0, width)))[:, :width]  # the state may be the wider one
        inputs = history[1:-1], self.clock[: -self.model.steps]
        return jax.lax.scan(lambda s, xt: (lstm(w, s, *xt), None), (start, start), inputs, unroll=unroll)[0]

    def _loss(self, w: Any, history: Any, noise: Any, unroll: int) -> Any:
        eq, recurrent, (steps, batch, _), n, m = self.equations, "gates" in w, noise.shape, self.model.n, self.model.m
        if recurrent:
            w = {**w, "stacked": jnp.concatenate([w["recurrent"], w["gates"]])}
        # A delay as long as the horizon reads only the history, which the scan can take as an input.
        known = (history[:steps], history[1 : steps + 1]) if eq.lags >= steps else None
        window = history.swapaxes(0, 1).reshape(batch, -1) if not recurrent or 0 < eq.lags < steps else None
        orders = jnp.zeros((batch, eq.control_lags * m), noise.dtype) if eq.control_lags else None

        def advance(carry: Any, inputs: Any) -> Any:
            (x, y, state, window, orders), (t, dw, known) = carry, inputs
            state = lstm(w, state, x, t) if recurrent else None
            u = eq.control((_mlp(w, window, t) if state is None else state[0]) @ w["output"] + w["output.bias"])
            delayed = known or ((window[:, :n], window[:, n : 2 * n]) if eq.lags else (None, None))
            new = eq.euler(x, y, delayed[0], u if orders is None else orders[:, :m], dw)
            window = None if window is None else _shifted(window, new)
            orders = None if orders is None else _shifted(orders, u)
            return (new, eq.next_memory(y, x, new, *delayed), state, window, orders), (x, y, u)

        state = self._warm_up(w, history, unroll) if recurrent else None
        start = history[-1], eq.first_memory(history), state, window, orders
        end, (x, y, u) = jax.lax.scan(advance, start, (self.clock[-steps:], noise, known), unroll=unroll)
        return eq.loss(jnp.concatenate([x, end[0][None]]), jnp.concatenate([y, end[1][None]]), u).mean()

    def sample(self, key: Any = None) -> tuple[Any, Any]:
        """A shard's history and noise, each (times, batch, size)."""
        dtype, model, batch = self.case.dtype, self.model, self.shard_batch
        keys = jax.random.split(jax.random.key(0) if key is None else key, 3)
        uniform = functools.partial(jax.random.uniform, keys[0], dtype=dtype)
        normal = functools.partial(jax.random.normal, keys[1], dtype=dtype)
        noise = model.h**0.5 * jax.random.normal(keys[2], (model.steps, batch, model.noises), dtype)
        return self.equations.history(uniform, normal, batch), noise

    def shard_gradient(self, weights: Any, key: Any) -> Any:
        return jax.grad(self._loss)(weights, *self.sample(key), self.unroll)

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        inputs = (self.array(array.swapaxes(0, 1)) for array in (history, noise))
        key = repr(dataclasses.replace(self.case, batch=len(noise)))
        _gradients.setdefault(key, jax.jit(jax.value_and_grad(functools.partial(self._loss, unroll=1))))
        loss, gradient = _gradients[key](self.weights_of(policy), *inputs)
        return float(loss), {name: np.asarray(value).T for name, value in gradient.items()}
