"""A trained MLP as a NumPy function, on real arrays of points or on one traced point."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..kernels import activations
from ..networks import MLP, SlopedMLP
from ..policy import Policy


class Frozen:
    """The outputs of a network without a window, at one step of its clock. The first is u, and the rest ∇u."""

    def __init__(self, policy: Policy, step: int = 0) -> None:
        assert isinstance(policy.network, MLP)
        self.policy, self.activation, d = policy, policy.network.activation, len(policy.centre)
        *hidden, output = (policy.weights[layer.name] for layer in policy.shape.layers)
        constants = np.array([policy.clock[step], 1.0])
        self.layers = [(w[:, :-1], w[:, -1]) if i else (w[:, :d], w[:, d:] @ constants) for i, w in enumerate(hidden)]
        scale, offset = (values[: len(output)] for values in (policy.scale, policy.offset))
        self.linear, self.head = output[:, :d] * scale[:, None], output[:, d + 2 :] * scale[:, None]
        self.bias = offset + scale * (output[:, d : d + 2] @ constants)

    def features(self, x: Any) -> tuple[Any, Any, list[Any]]:
        """What the output layer reads, the standardised inputs and the last hidden layer, and each layer's sums."""
        hidden = inputs = (x - self.policy.centre) * self.policy.spread
        sums = []
        for weights, bias in self.layers:
            sums.append(hidden @ weights.T + bias)
            hidden = activations.reference(self.activation, sums[-1])
        return inputs, hidden, sums

    def outputs(self, x: Any) -> Any:
        return self._outputs(*self.features(x)[:2])

    def _outputs(self, inputs: Any, hidden: Any) -> Any:
        return inputs @ self.linear.T + hidden @ self.head.T + self.bias

    def value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        inputs, hidden, sums = self.features(x)
        outputs = self._outputs(inputs, hidden)
        if not isinstance(self.policy.network, SlopedMLP):
            return outputs[..., 0], outputs[..., 1:]
        slopes = self.head[0]
        for (weights, _), z in zip(self.layers[::-1], sums[::-1], strict=True):
            slopes = activations.reference_chain(self.activation, z, slopes[..., None])[..., 0] @ weights
        return outputs[..., 0], (self.linear[0] + slopes) * self.policy.spread

    def value(self, x: Any) -> Any:
        return self.outputs(x)[..., 0]

    def gradient(self, x: Any) -> Any:
        return self.value_and_gradient(x)[1]

    def jacobian(self, x: Any) -> Any:
        """Of every output, with shape (..., outputs, dim)."""
        tangents = np.eye(len(self.policy.centre))
        for (weights, _), z in zip(self.layers, self.features(x)[2], strict=True):
            tangents = activations.reference_chain(self.activation, z, weights @ tangents)
        return (self.linear + self.head @ tangents) * self.policy.spread

    def hessian(self, x: Any) -> Any:
        rows = self.jacobian(x)[..., 1:, :]
        return (rows + np.swapaxes(rows, -1, -2)) / 2
