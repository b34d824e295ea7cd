"""A trained MLP as a NumPy function, on real arrays of points or on one traced point."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.kernels.networks import activations

from .networks.mlp import hidden_layers
from .policy import Policy


class Feedforward:
    """The outputs of a network without a window, at one step of its clock. The first is u, and the rest ∇u."""

    def __init__(self, policy: Policy, step: int = 0) -> None:
        self.inputs, self.with_slopes, size = policy.inputs, policy.network.with_slopes, len(policy.inputs)
        self.activation = activations.NAMES[policy.network.activation_code]
        first, *later, output = (policy.weights[matrix.name] for matrix in policy.layout.matrices)
        constants = np.array([policy.clock[step], 1.0])
        self.layers = [(first[:, :size], first[:, size:] @ constants), *((w[:, :-1], w[:, -1]) for w in later)]
        scale, offset = policy.outputs.scale[: len(output)], policy.outputs.offset[: len(output)]
        self.linear, self.head = output[:, :size] * scale[:, None], output[:, size + 2 :] * scale[:, None]
        self.bias = offset + scale * (output[:, size : size + 2] @ constants)

    def features(self, x: Any) -> tuple[Any, Any, list[Any]]:
        """What the output layer reads, the standardised inputs and the last hidden layer, and each layer's sums."""
        inputs = self.inputs(x)
        return inputs, *hidden_layers(self.activation, self.layers, inputs)

    def outputs(self, x: Any) -> Any:
        return self._outputs(*self.features(x)[:2])

    def _outputs(self, inputs: Any, hidden: Any) -> Any:
        return inputs @ self.linear.T + hidden @ self.head.T + self.bias

    def value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        inputs, hidden, sums = self.features(x)
        outputs = self._outputs(inputs, hidden)
        if not self.with_slopes:
            return outputs[..., 0], outputs[..., 1:]
        slopes = self.head[0]
        for (weights, _), z in zip(self.layers[::-1], sums[::-1], strict=True):
            slopes = activations.reference_chain(self.activation, z, slopes[..., None])[..., 0] @ weights
        return outputs[..., 0], (self.linear[0] + slopes) * self.inputs.inverse_scale

    def value(self, x: Any) -> Any:
        return self.outputs(x)[..., 0]

    def gradient(self, x: Any) -> Any:
        return self.value_and_gradient(x)[1]

    def jacobian(self, x: Any) -> Any:
        """Of every output, with shape (..., outputs, dim)."""
        tangents = np.eye(len(self.inputs))
        for (weights, _), z in zip(self.layers, self.features(x)[2], strict=True):
            tangents = activations.reference_chain(self.activation, z, weights @ tangents)
        return (self.linear + self.head @ tangents) * self.inputs.inverse_scale

    def hessian(self, x: Any) -> Any:
        rows = self.jacobian(x)[..., 1:, :]
        return (rows + np.swapaxes(rows, -1, -2)) / 2
