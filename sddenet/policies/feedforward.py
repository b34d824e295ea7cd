"""A trained feedforward network as a NumPy function, on real arrays of points or on one traced point."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.kernels.networks import activations
from sddenet.tracing.derivative import value_and_slope

from .networks.composed import Valued
from .networks.mlp import hidden_layers
from .policy import Policy


class Feedforward:
    """The outputs of a network without a window, at one step of its clock. The first is u, and the rest ∇u.

    Making one gives the subclass that suits the network.
    """

    def __new__(cls, policy: Policy, step: int = 0) -> Feedforward:
        return super().__new__(_Written if isinstance(policy.network, Valued) else Layered)

    def __init__(self, policy: Policy, step: int = 0) -> None:
        self.network, self.inputs, self.constants = policy.network, policy.inputs, np.array([policy.clock[step], 1.0])

    def value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def _gradient_jacobian(self, x: Any) -> Any:
        raise NotImplementedError

    def value(self, x: Any) -> Any:
        return self.value_and_gradient(x)[0]

    def gradient(self, x: Any) -> Any:
        return self.value_and_gradient(x)[1]

    def hessian(self, x: Any) -> Any:
        rows = self._gradient_jacobian(x)
        return (rows + np.swapaxes(rows, -1, -2)) / 2


class Layered(Feedforward):
    """An MLP."""

    def __init__(self, policy: Policy, step: int = 0) -> None:
        super().__init__(policy, step)
        self.with_slopes, size, constants = policy.network.with_slopes, len(policy.inputs), self.constants
        self.activation = activations.NAMES[policy.network.activation_code]
        first, *later, output = (policy.weights[matrix.name] for matrix in policy.layout.matrices)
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

    def jacobian(self, x: Any) -> Any:
        """Of every output, with shape (..., outputs, dim)."""
        tangents = np.eye(len(self.inputs))
        for (weights, _), z in zip(self.layers, self.features(x)[2], strict=True):
            tangents = activations.reference_chain(self.activation, z, weights @ tangents)
        return (self.linear + self.head @ tangents) * self.inputs.inverse_scale

    def _gradient_jacobian(self, x: Any) -> Any:
        return self.jacobian(x)[..., 1:, :]


class _Written(Feedforward):
    """A value network that is written in NumPy. Its gradient is its own, and its Hessian is for a traced point."""

    def __init__(self, policy: Policy, step: int = 0) -> None:
        super().__init__(policy, step)
        assert isinstance(policy.network, Valued)
        self._value_and_slopes, self.weights = policy.network.value_and_slopes, policy.weights
        self.scale, self.offset = policy.outputs.scale[0], policy.outputs.offset[0]

    def value_and_gradient(self, x: Any) -> tuple[Any, Any]:
        inputs = np.concatenate([self.inputs(x), np.broadcast_to(self.constants, (*x.shape[:-1], 2))], axis=-1)
        value, slopes = self._value_and_slopes(self.weights, inputs)
        return self.offset + self.scale * value, slopes * (self.scale * self.inputs.inverse_scale)

    def _gradient_jacobian(self, x: Any) -> Any:
        """Each slope is taken at a copy of the point, so one pass back gives all their gradients."""
        return value_and_slope(lambda copies: np.trace(self.gradient(copies)), np.tile(x, (len(x), 1)))[1]
