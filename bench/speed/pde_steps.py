"""A training step of Deep BSDE and of DBDP1 on the HJB equation, beside the same work in JAX."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import report
from bench.harness.race import BLAS_PAUSE
from sddenet.engine.cpu import single_threaded_blas
from sddenet.engine.device import choose_device
from sddenet.methods.fitting import Fit, Fitter
from sddenet.methods.pde.backward import SLOPE_WEIGHT, Backward
from sddenet.methods.pde.deep_bsde import Shooting
from sddenet.methods.pde.losses import PROBE
from sddenet.methods.pde.method import ASKED, Solve
from sddenet.methods.pde.paths import forward_paths
from sddenet.model.pde import Equation
from sddenet.model.sampling import Sampler
from sddenet.optimisers.adam import clipped_adam
from sddenet.optimisers.soap import MEMORY, Soap, refresh_interval
from sddenet.policies.policy import Policy
from sddenet.problems import HJB

METHOD = "Medians of turns taken in one process. Error is the relative difference of JAX's gradient from sddenet's."


def _network(policy: Policy, weights: Any, x: Any, clock: Any, activation: Any) -> tuple[Any, Any]:
    ones = jnp.ones((len(x), 1))
    inputs = jnp.hstack([policy.inputs(x), clock * ones, ones])
    hidden = activation(
        activation(inputs @ weights["hidden0"].T) @ weights["hidden1"][:, :-1].T + weights["hidden1"][:, -1]
    )
    outputs = policy.outputs.offset + policy.outputs.scale * (jnp.hstack([inputs, hidden]) @ weights["output"].T)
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
    return (mean, square), jax.tree.map(lambda m, s: -1e-5 * m / (jnp.sqrt(s) + 1e-8), mean, square)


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


def _jax_step(
    loss: Callable[..., Any], policy: Policy, rows: Any, shape: tuple[int, ...], h: float, shooting: bool
) -> Callable[[int], Any]:
    @jax.jit
    def update(weights: Any, state: Any, index: Any) -> Any:
        keys, count = jax.random.split(jax.random.fold_in(jax.random.key(0), index)), shape[0] // (1 + shooting)
        points = jnp.asarray(rows)[jax.random.randint(keys[0], (count,), 0, len(rows))]
        noise = math.sqrt(h) * jax.random.normal(keys[1], (count, *shape[1:]))
        if shooting:
            state, move = _adam(state, jax.grad(loss)(weights, jnp.vstack([points] * 2), jnp.vstack([noise, -noise])))
        else:
            state, move = _rotated_adam(state, jax.grad(loss)(weights, points, noise), index)
        return jax.tree.map(jnp.add, weights, move), state

    weights = jax.tree.map(lambda w: jnp.asarray(w, float), policy.weights)
    moments = (jax.tree.map(jnp.zeros_like, weights),) * 2
    axes = {name: tuple(jnp.eye(n) for n in w.shape) for name, w in weights.items()}
    carried = [weights, moments if shooting else (moments, jax.tree.map(jnp.zeros_like, axes), axes)]

    def step(index: int) -> None:
        carried[:] = jax.block_until_ready(update(*carried, index))

    return step


def _race(method: str, dim: int, batch: int) -> report.Row:
    equation, device = Equation(HJB(dim)), choose_device("cpu")
    shooting, paths = method == "deep-bsde", forward_paths(equation, 4096, 0, device, "float32")
    fitter = Fitter(device, "float32", batch, 0)
    network = Solve(equation.pde, None, dict.fromkeys(ASKED) | {"method": method}).network
    backward = Backward(equation, method, "trapezoid", fitter, paths, 1)
    problem: Any = Shooting(equation) if shooting else backward.terminal_problem()
    policy = fitter.network(problem, network, paths.x[:, -1], paths.objective)
    policy = policy.with_weights(
        policy.flat_weights() + 0.01 * np.random.default_rng(0).normal(size=policy.parameter_count)
    )
    if shooting:
        loss, rows = _shooting_loss(policy, equation.h), np.zeros((1, dim + 1), np.float32)
    else:
        problem, loss, rows = (
            backward.step_problem(10, policy, None),
            _backward_loss(policy, equation.h),
            paths.x[:, 10],
        )
    fit = Fit(fitter, problem, policy, 1, 0.0, method, clipped_adam if shooting else Soap, paired=shooting)
    model, ours = fit.model, fit.stepper
    sampler = Sampler(model, 0, "parity", "float32")
    seen, gradient = (
        ours.engine.record(sampler, range(batch)),
        ours.engine.gradient(sampler, range(batch)).gradient / batch,
    )
    theirs = jax.grad(loss)(policy.weights, seen.x[:, 0], seen.noise)
    flat = np.concatenate([np.ravel(theirs[name]) for name in policy.weights])
    if (error := float(np.linalg.norm(flat - gradient) / np.linalg.norm(gradient))) > 1e-3:
        raise ValueError(f"JAX's gradient for {method} differs from sddenet's by {error:.1e}.")
    steps = [lambda i: ours.step(i, 1e-5), _jax_step(loss, policy, rows, seen.noise.shape, model.h, shooting)]
    turns = np.zeros((9, 2))
    for turn, rival in np.ndindex(*turns.shape):
        time.sleep(BLAS_PAUSE)
        with contextlib.nullcontext() if rival else single_threaded_blas():  # as in `solve`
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
        [_race("deep-bsde", 100, 128), _race("dbdp1", 10, 256), _race("dbdp1", 50, 256)],
    )
    report.show(title, rows, method=METHOD)
    report.save(out, {"pde_steps": rows}, title=title, method=METHOD)
