"""What a JAX user would first write for any problem: an LSTM on raw inputs in `lax.scan`, trained by Adam.

The equations are the traced ones, turned into `jax.numpy`. Lags and weighted sums are the only delays that it knows.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.policies.networks.base import default_units
from sddenet.policies.policy import Policy
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.operations import OPERATIONS

BATCH, RATE, TIMED_STEPS, HISTORIES = 128, 0.01, 10, 4096
_SAME = "where sqrt power hypot exp expm1 log log1p log2 log10 sin cos tan asin acos atan rint"
_NAMES = {name: getattr(jnp, name) for name in _SAME.split()}
_NAMES |= {"like": jnp.full_like, "bounded_tanh": jnp.tanh, "expit": jax.nn.sigmoid}


def _operation(node: Node, args: list[Any]) -> Any:
    if node.op in OPERATIONS:
        return eval(node.template.format(a="a", b="b", c="c"), _NAMES, dict(zip("abc", args, strict=False)))
    if node.op == "view":
        return args[0][node.detail : node.detail + node.size]
    if node.op == "join":
        return jnp.concatenate(args)
    if node.op == "sum":
        return jnp.zeros(node.size, args[0].dtype).at[node.detail[0]].add(args[0][node.detail[1]])
    if node.op == "matmul":
        rows, depth, cols = node.detail
        return (args[0].reshape(rows, depth) @ args[1].reshape(depth, cols)).ravel()
    return args[0].reshape(node.size, -1).max(axis=1) if node.op == "largest" else jnp.interp(*args)


def _outputs(graph: Graph, k: Any, known: dict[str, Any], h: float) -> list[Any]:
    """For one path. `known` has this step's control and noise, and each signal's past, latest first."""

    def row(table: Any) -> Any:
        return jnp.asarray(table, known["past x"].dtype)[jnp.minimum(k, len(table) - 1) if len(table) > 1 else 0]

    found: dict[Node, Any] = {}
    for node in graph.nodes:
        term = node.detail
        if node.args:
            found[node] = _operation(node, [found[arg] for arg in node.args])
        elif node.op != "term":
            found[node] = row(node.detail) if node.op == "constant" else known[node.detail]
        elif term.kind == "lag":
            found[node] = known[f"past {term.signal}"][term.steps - (term.signal == "u")]
        else:
            weights = term.point_weights(h)[None] if term.weights is None else term.weights
            found[node] = row(weights) @ known[f"past {term.signal}"][: weights.shape[1]]
    return [found[node] for node in graph.outputs]


class PlainLoop:
    """Its LSTM has the observation of `ours`, and the size that that may grow to."""

    def __init__(self, model: Model, ours: Policy, seed: int) -> None:
        jax.config.update("jax_enable_x64", True)  # for the test; training is in float32
        self.model, self.observation, self.units = model, ours.observation(model), default_units(model)
        terms = [*model.terms, *self.observation.terms]
        self.reach = {s: max([1, *(term.steps + (s == "x") for term in terms if term.signal == s)]) for s in "xu"}
        history = Sampler(model, seed, "train", "float64").draws(0, HISTORIES).history
        self.histories = history[:, np.maximum(history.shape[1] - 1 - np.arange(self.reach["x"]), 0)]
        rng, inputs = np.random.default_rng(seed), self.observation.size + self.units + 2
        gates = rng.uniform(-1, 1, (inputs, 4 * self.units)) * math.sqrt(6 / (inputs + self.units))
        output = 0.01 * rng.standard_normal((self.units + 1, model.m))
        self.weights = jnp.asarray(gates, "float32"), jnp.asarray(output, "float32")

    def _control(self, raw: Any) -> Any:
        below, above = np.isfinite(self.model.low), np.isfinite(self.model.high)
        low, high = (np.nan_to_num(b, posinf=0, neginf=0).astype(raw.dtype) for b in (self.model.low, self.model.high))
        mapped = [low + (high - low) * jax.nn.sigmoid(raw), low + jax.nn.softplus(raw), high - jax.nn.softplus(raw)]
        return jnp.select([below & above, below, above], mapped, raw)

    def _path_loss(self, weights: Any, history: Any, noise: Any) -> Any:
        model, dtype = self.model, history.dtype

        def advance(carry: Any, inputs: Any) -> Any:
            (past, h, c), (k, dw) = carry, inputs
            clock = jnp.array([k / model.steps, 1.0], dtype)
            seen = _outputs(self.observation, k, past, model.h)
            i, f, g, o = jnp.split(jnp.concatenate([h, *seen, clock]) @ weights[0], 4)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            u = self._control(h @ weights[1][:-1] + weights[1][-1])
            running, violation, x = _outputs(model.step, k, past | {"u": u, "noise": dw}, model.h)
            newest = {"past x": x, "past u": u}
            past = {name: jnp.concatenate([newest[name][None].astype(dtype), past[name][:-1]]) for name in past}
            return (past, h, c), model.h * (model.sign * running + (k > 0) * model.penalty * violation)

        past = {"past x": history, "past u": jnp.asarray(model.past_controls(self.reach["u"])[::-1], dtype)}
        zeros = jnp.zeros(self.units, dtype)
        (past, _, _), costs = jax.lax.scan(advance, (past, zeros, zeros), (jnp.arange(model.steps), noise))
        final, violation = _outputs(model.terminal, 0, past, model.h)
        return costs.sum() + (model.sign * final + model.h * model.penalty * violation)[0]

    def loss(self, weights: Any, key: Any, paths: int = BATCH) -> Any:
        model, dtype, keys = self.model, weights[0].dtype, jax.random.split(jax.random.key(key))
        histories = jax.random.choice(keys[0], jnp.asarray(self.histories, dtype), (paths,))
        noise = math.sqrt(model.h) * jax.random.normal(keys[1], (paths, model.steps, model.noises), dtype)
        return jax.vmap(self._path_loss, (None, 0, 0))(weights, histories, noise).mean()

    def _step(self, state: Any, count: Any, rate: Any) -> Any:
        """The gradient is clipped to a norm of one, and skipped if it is not finite."""
        gradient = jax.grad(self.loss)(state[0], count)
        norm = jnp.sqrt(sum(jnp.sum(g.astype(float) ** 2) for g in gradient))
        gradient = [jnp.where(jnp.isfinite(norm), g / jnp.maximum(norm, 1), 0).astype(g.dtype) for g in gradient]
        mean = [0.9 * a + 0.1 * g for a, g in zip(state[1], gradient, strict=True)]
        square = [0.999 * b + 0.001 * g * g for b, g in zip(state[2], gradient, strict=True)]
        size = (rate * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)).astype("float32")
        return (
            [w - size * a / (jnp.sqrt(b) + 1e-8) for w, a, b in zip(state[0], mean, square, strict=True)],
            mean,
            square,
        )

    def train(self, seconds: float) -> int:
        """For this much processor time, compiling aside, with a cosine decay. Returns the iterations."""
        step: Callable[..., Any] = jax.jit(self._step)
        zeros = [0 * w for w in self.weights]
        state, count = jax.block_until_ready(step((list(self.weights), zeros, zeros), 1, RATE)), 1
        began = time.process_time()
        while (used := (time.process_time() - began) / seconds) < 1:
            for _ in range(TIMED_STEPS):
                count += 1
                state = step(state, count, RATE * (1 + math.cos(math.pi * used)) / 2)
            jax.block_until_ready(state)
        self.weights = state[0]
        return count

    def objective(self, paths: int) -> float:
        """On fresh paths in float64, with the penalty."""
        weights = [w.astype(float) for w in self.weights]
        return self.model.sign * float(jax.jit(functools.partial(self.loss, paths=paths))(weights, 0))
