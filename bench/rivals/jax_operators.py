"""The operators on Preview in JAX, written by hand.

All that does not depend on the state is taken out of the time loop, and the trunk is computed once for the batch.
A channel is (steps, batch), and the head's values are (units, batch).
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness.operator_cases import OperatorCase, example
from sddenet.model.sampling import Sampler
from sddenet.policies.networks.operators import CLOCK_RANGE, fourier_matrices
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from . import parameters
from .jax_scan import AdamStep


class JaxOperator(AdamStep):
    def __init__(self, case: OperatorCase, **variant: Any) -> None:
        super().__init__(case, **variant)
        self.model, policy = case.build()
        self.network: Any = policy.network
        self.problem: Any = self.model.problem
        (self.known,), self.clock = policy.known, self.array(np.stack([policy.clock, np.ones(policy.steps)]))
        self.factor = self.array(example()["curve_factor"](self.known.size))
        ages = [term.steps for term in policy.terms or ()]  # x, whose age is 0, and past controls
        self.seen = self.array(np.eye(max(ages) + 1)[ages])  # from the state below to the observation
        self.begin_from(policy)

    def weights_of(self, policy: Policy) -> dict[str, Any]:
        return {name: self.array(value) for name, value in policy.weights.items()}

    def _deeponet(self, w: Any, curves: Any) -> Any:
        sensed = jnp.concatenate([curves, jnp.ones_like(curves[:1])])
        coefficients = w["coefficients"] @ jnp.concatenate([jnp.tanh(w["branch"] @ sensed), sensed])
        trunk = jnp.cos(w["trunk"] @ self.clock) / self.network.basis**0.5
        return jnp.einsum("jt,cjb->tcb", trunk, coefficients.reshape(self.network.channels, self.network.basis, -1))

    def _fourier(self, w: Any, curves: Any) -> Any:
        (points, batch), modes = curves.shape, self.network.modes
        forward, inverse = map(self.array, fourier_matrices(points, modes))

        def layer(index: int, values: Any) -> Any:
            a, b = jnp.split(w[f"spectral{index}"].reshape(modes, self.network.channels, -1), 2, axis=2)
            spectrum = (forward @ values.reshape(points, -1)).reshape(modes, -1, batch)
            mixed = jnp.block([[a, -b], [b, a]]) @ spectrum
            spectral = (inverse @ mixed.reshape(2 * modes, -1)).reshape(points, -1, batch)
            return jnp.einsum("oi,pib->pob", w[f"pointwise{index}"], values) + spectral

        place = jnp.broadcast_to(self.array(np.linspace(-0.5, 0.5, points) * CLOCK_RANGE)[:, None], curves.shape)
        channels = layer(0, jnp.stack([curves, place, jnp.ones_like(curves)], axis=1))
        for index in range(1, self.network.layers):
            channels = channels + layer(index, jnp.tanh(channels))
        return channels[:-1]

    def _loss(self, w: Any, curves: Any, noise: Any) -> Any:
        """They are (points, batch) and (steps, batch)."""
        p, h, batch = self.problem, self.model.h, noise.shape[1]
        operator = self._deeponet if self.case.name == "deeponet" else self._fourier
        channels = operator(w, (curves - self.known.centre) / self.known.deviation)
        # The first layer and the output's linear path read the same values, so they share one product.
        units, count = len(w["hidden1"]), self.network.channels
        first = jnp.concatenate([w["hidden0"], w["output"][:, units:]])
        biases = (first[:, -2:] @ self.clock).T
        first = jnp.concatenate([first[:, :count], first[:, count:-2] @ self.seen], axis=1)

        def advance(state: Any, inputs: Any) -> Any:
            """The state is x, and the controls under way from the latest on."""
            present, bias, dw = inputs
            sums = first @ jnp.concatenate([present, state]) + bias[:, None]
            hidden = jnp.tanh(w["hidden1"][:, :-1] @ jnp.tanh(sums[:-1]) + w["hidden1"][:, -1:])
            u = (w["output"][0, :units, None] * hidden).sum(0) + sums[-1]
            x = state[0] + h * (state[-1] - state[0]) + p.sigma * dw
            return jnp.concatenate([x[None], u[None], state[1:-1]]), (state[0], u)

        start = jnp.zeros((self.seen.shape[1], batch), noise.dtype)
        x, u = jax.lax.scan(advance, start, (channels, biases, noise), unroll=self.unroll)[1]
        return h * ((x - curves[:-1]) ** 2 + p.effort * u * u).sum(0).mean()

    def shard_gradient(self, weights: Any, key: Any) -> Any:
        steps = self.model.steps
        draws = jax.random.normal(key, (steps + len(self.factor), self.shard_batch), self.case.dtype)
        return jax.grad(self._loss)(weights, self.factor.T @ draws[steps:], self.model.h**0.5 * draws[:steps])

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        curves: Any = Sampler(self.model, 0, "parity", self.case.dtype).parameters(0, len(noise))
        function = jax.jit(jax.value_and_grad(self._loss))
        loss, gradient = function(self.weights_of(policy), self.array(curves.T), self.array(noise[..., 0].T))
        return float(loss), parameters({name: np.asarray(value) for name, value in gradient.items()})
