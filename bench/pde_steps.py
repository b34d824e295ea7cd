"""A training step of Deep BSDE and of DBDP1 on the HJB equation, beside the same work in JAX."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sddenet.engine.device import choose_device
from sddenet.local.backward import Backward
from sddenet.local.deep_bsde import Shooting
from sddenet.local.equation import Equation
from sddenet.local.fitting import Fitter
from sddenet.local.solving import forward_paths, resolved_network
from sddenet.model import Model
from sddenet.policy import Policy
from sddenet.problems import HJB
from sddenet.sampling import Sampler
from sddenet.stepper import Stepper

from . import report
from .race import PAUSE

METHOD = "Medians of turns taken in one process. Error is the relative difference of JAX's gradient from sddenet's."


def _network(policy: Policy, weights: Any, x: Any, clock: Any, activation: Any) -> tuple[Any, Any]:
    ones = jnp.ones((len(x), 1))
    inputs = jnp.hstack([(x - policy.centre) * policy.spread, clock * ones, ones])
    hidden = activation(
        activation(inputs @ weights["hidden0"].T) @ weights["hidden1"][:, :-1].T + weights["hidden1"][:, -1]
    )
    outputs = policy.offset + policy.scale * (jnp.hstack([inputs, hidden]) @ weights["output"].T)
    return outputs[:, 0], outputs[:, 1:]


def _shooting_loss(policy: Policy, h: float) -> Callable[..., Any]:
    def loss(weights: Any, start: Any, noise: Any) -> Any:
        def step(state: Any, given: Any) -> Any:
            (x, y), (clock, first, increment) = state, given
            u, gradient = _network(policy, weights, x, clock, jax.nn.relu)
            shock = math.sqrt(2) * increment
            return (x + shock, y + first * u + jnp.sum(gradient * (shock + h * gradient), axis=1)), None

        given = policy.clock.astype(np.float32), np.eye(policy.steps, dtype=np.float32)[0], noise.swapaxes(0, 1)
        (x, y), _ = jax.lax.scan(step, (start[:, :-1], start[:, -1]), given)
        return jnp.mean((y - jnp.log((1 + jnp.sum(x**2, axis=1)) / 2)) ** 2)

    return loss


def _backward_loss(policy: Policy, h: float) -> Callable[..., Any]:
    def loss(weights: Any, x: Any, noise: Any) -> Any:
        shock = math.sqrt(2 * h) * noise[:, 0]
        target, _ = _network(policy, policy.weights, x + shock, 0.0, jnp.tanh)
        u, gradient = _network(policy, weights, x, 0.0, jnp.tanh)
        return jnp.mean((target - u - jnp.sum(gradient * (shock + h * gradient), axis=1)) ** 2)

    return loss


def _jax_step(
    loss: Callable[..., Any], policy: Policy, rows: Any, shape: tuple[int, ...], h: float
) -> Callable[[int], Any]:
    @jax.jit
    def update(state: Any, index: Any) -> Any:
        (weights, mean, square), keys = state, jax.random.split(jax.random.fold_in(jax.random.key(0), index))
        points = jnp.asarray(rows)[jax.random.randint(keys[0], (shape[0] // 2,), 0, len(rows))]
        noise = math.sqrt(h) * jax.random.normal(keys[1], (shape[0] // 2, *shape[1:]))
        gradient = jax.grad(loss)(weights, jnp.vstack([points, points]), jnp.vstack([noise, -noise]))
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, gradient)
        return jax.tree.map(lambda w, m, s: w - 1e-5 * m / (jnp.sqrt(s) + 1e-8), weights, mean, square), mean, square

    states = [tuple(jax.tree.map(lambda w, c=c: jnp.asarray(c * w, float), policy.weights) for c in (1, 0, 0))]

    def step(index: int) -> None:
        states[0] = jax.block_until_ready(update(states[0], index))

    return step


def _race(method: str, dim: int, batch: int) -> report.Row:
    equation, device = Equation(HJB(dim)), choose_device("cpu")
    fitter, paths = Fitter(device, "float32", batch, 0, print), forward_paths(equation, 4096, 0, device, "float32")
    network, backward = resolved_network(equation, method, None), Backward(equation, method, fitter, paths)
    problem: Any = Shooting(equation) if method == "deep-bsde" else backward.start(network)[0]
    policy = fitter.network(problem, network, paths.x[:, -1], paths.objective)
    policy = policy.with_weights(
        policy.flat_weights() + 0.01 * np.random.default_rng(0).normal(size=policy.parameter_count)
    )
    if method == "deep-bsde":
        loss, rows = _shooting_loss(policy, equation.h), np.zeros((1, dim + 1), np.float32)
    else:
        problem, loss, rows = backward.problem(10, policy), _backward_loss(policy, equation.h), backward.rows(10)
    model = Model(problem)
    ours = Stepper(model, policy, device, "float32", batch, 0)
    sampler = Sampler(model, 0, "parity", "float32")
    seen, gradient = ours.engine.record(sampler, range(batch)), ours.engine.gradient(sampler, range(batch))[0] / batch
    theirs = jax.grad(loss)(policy.weights, seen.x[:, 0], seen.noise)
    flat = np.concatenate([np.ravel(theirs[name]) for name in policy.weights])
    if (error := float(np.linalg.norm(flat - gradient) / np.linalg.norm(gradient))) > 1e-3:
        raise ValueError(f"JAX's gradient for {method} differs from sddenet's by {error:.1e}.")
    steps = [lambda i: ours.step(i, 1e-5), _jax_step(loss, policy, rows, seen.noise.shape, model.h)]
    turns = np.zeros((9, 2))
    for turn, rival in np.ndindex(*turns.shape):
        time.sleep(PAUSE)
        began = time.perf_counter()
        for index in range(50):
            steps[rival](50 * turn + index)
        turns[turn, rival] = 1e3 * (time.perf_counter() - began) / 50
    ms, jax_ms = np.median(turns[1:], axis=0)
    return {
        "method": method,
        "dim": dim,
        "batch": batch,
        "ms": ms,
        "jax_ms": jax_ms,
        "ratio": jax_ms / ms,
        "error": error,
    }


def run(out: Path) -> None:
    title, rows = (
        "A step on the HJB equation",
        [_race("deep-bsde", 100, 128), _race("dbdp1", 10, 1024), _race("dbdp1", 50, 1024)],
    )
    report.show(title, rows, method=METHOD)
    report.save(out, {"pde_steps": rows}, title=title, method=METHOD)
