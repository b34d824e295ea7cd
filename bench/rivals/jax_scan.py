"""A training step in JAX: sampling, `lax.scan` over time, its gradient and Adam, under one `jit`."""

from __future__ import annotations

import dataclasses
import functools
import timeit
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import parity
from bench.harness.cases import RATE, Case
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from . import Rival, parameters
from .equations import Framework, equations_for

_ahead: dict[tuple[str, int], Any] = {}  # compiled steps by case and unroll, and under 0 the gradient


def _unrolls(case: Case) -> tuple[int, ...]:
    """A small batch on a GPU gains most, as each turn of a loop costs launches."""
    return (1, 2, 4) if case.device == "cpu" else (4, 10, 20) if case.batch <= 1024 else (1, 4)


def _lstm(w: Any, state: Any, x: Any, t: Any) -> Any:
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


class JaxScan(Rival):
    def __init__(self, case: Case, unroll: int = 1) -> None:
        super().__init__(case)
        jax.config.update("jax_enable_x64", case.dtype == "float64")
        jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would round to TF32
        self.device, self.unroll = jax.devices(case.device)[0], unroll
        self.model, policy = case.build()
        self.equations = equations_for(self.model, Framework(jnp, jax.nn, self._array))
        self.clock = self._array(policy.clock)
        weights = self._weights(policy)
        mean, square = ({name: self._array(np.zeros(w.shape)) for name, w in weights.items()} for _ in range(2))
        self.state = weights, mean, square, jax.device_put(np.int32(1), self.device)
        self.step = (
            _ahead.get((repr(case), unroll)) or jax.jit(self._step, donate_argnums=0).lower(self.state).compile()
        )

    @classmethod
    def compile_ahead(cls, cases: Sequence[Case]) -> None:
        with ThreadPoolExecutor() as pool:
            builds = [pool.submit(cls, case, unroll) for case in cases for unroll in _unrolls(case)]
            builds[0].result().gradient(*parity.inputs(cases[0]))
            _ahead.update({(repr(rival.case), rival.unroll): rival.step for rival in map(Future.result, builds)})

    @classmethod
    def tune(cls, case: Case) -> dict[str, Any]:
        with ThreadPoolExecutor() as pool:  # compiled side by side, then timed in turn
            trials = list(pool.map(functools.partial(cls, case), _unrolls(case)))
        times = [[timeit.timeit(functools.partial(trial.run, 2), number=1) for trial in trials] for _ in range(3)]
        return {"unroll": trials[np.min(times, axis=0).argmin()].unroll}

    def _array(self, value: Any) -> Any:
        return jax.device_put(np.array(value, self.case.dtype), self.device)

    def _weights(self, policy: Policy) -> dict[str, Any]:
        return {name: self._array(value.T) for name, value in parameters(policy.weights).items()}

    def _warm_up(self, w: Any, history: Any, unroll: int) -> Any:
        width = len(w["recurrent"])
        start = jnp.pad(history[0], ((0, 0), (0, width)))[:, :width]  # the state may be the wider one
        inputs = history[1:-1], self.clock[: -self.model.steps]
        return jax.lax.scan(lambda s, xt: (_lstm(w, s, *xt), None), (start, start), inputs, unroll=unroll)[0]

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
            state = _lstm(w, state, x, t) if recurrent else None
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

    def sample(self, iteration: Any) -> tuple[Any, Any]:
        """A batch's history and noise, each (times, batch, size)."""
        case, model, keys = self.case, self.model, jax.random.split(jax.random.key(iteration), 3)
        uniform = functools.partial(jax.random.uniform, keys[0], dtype=case.dtype)
        normal = functools.partial(jax.random.normal, keys[1], dtype=case.dtype)
        noise = model.h**0.5 * jax.random.normal(keys[2], (model.steps, case.batch, model.noises), case.dtype)
        return self.equations.history(uniform, normal, case.batch), noise

    def _step(self, state: Any) -> Any:
        weights, mean, square, count = state
        gradient = jax.grad(self._loss)(weights, *self.sample(count), self.unroll)
        mean = jax.tree.map(lambda a, g: 0.9 * a + 0.1 * g, mean, gradient)
        square = jax.tree.map(lambda a, g: 0.999 * a + 0.001 * g * g, square, gradient)
        first, second = (1 - beta ** count.astype(self.case.dtype) for beta in (0.9, 0.999))
        weights = jax.tree.map(
            lambda w, a, b: w - RATE / first * a / (jnp.sqrt(b / second) + 1e-8), weights, mean, square
        )
        return weights, mean, square, count + 1

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.state = self.step(self.state)
        jax.block_until_ready(self.state)

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        inputs = (self._array(array.swapaxes(0, 1)) for array in (history, noise))
        key = repr(dataclasses.replace(self.case, batch=len(noise))), 0
        _ahead.setdefault(key, jax.jit(jax.value_and_grad(functools.partial(self._loss, unroll=1))))
        loss, gradient = _ahead[key](self._weights(policy), *inputs)
        return float(loss), {name: np.asarray(value).T for name, value in gradient.items()}

    def device_bytes(self) -> int:
        return int(self.device.memory_stats()["peak_bytes_in_use"])
