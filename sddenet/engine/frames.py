"""The rows of a frame, and the layers that act on them."""

from __future__ import annotations

from sddenet.kernels.layout import FrameRows, Layer
from sddenet.kernels.networks import activations
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy
from sddenet.tracing.emit import Emitted, kept_rows
from sddenet.tracing.graph import Graph


def learned(model: Model, policy: Policy) -> range:
    """The steps whose use of the weights the gradient counts."""
    return model.learned or range(-policy.warm, model.steps)


def _first_frame(model: Model, policy: Policy, warms_up: bool) -> int:
    return max(0 if warms_up else policy.warm, policy.warm + learned(model, policy).start)


def _written_layers(model: Model, policy: Policy, carry: int, adjoints: int) -> list[Layer]:
    is_rectifying = policy.network.family == "feedforward" and policy.network.activation_code == activations.RELU
    layers, weights = list[Layer](), 0
    for matrix in policy.layout.matrices:
        places = carry + matrix.source, adjoints + matrix.target, _first_frame(model, policy, matrix.warms_up), weights
        rectified = is_rectifying and matrix is not policy.layout.output
        layers.append(Layer(matrix.rows, matrix.cols, *places, rectified, rectified and bool(layers)))
        weights += matrix.rows * matrix.cols
    return layers


def traced_layers(model: Model, policy: Policy, function: Emitted) -> list[Layer]:
    first = _first_frame(model, policy, False)
    return [
        Layer(use.rows, use.cols, source, target, first, use.weights, repeats=use.repeats)
        for use, source, target in function.layers
    ]


def frame_rows(
    model: Model, policy: Policy, start: int, end: int, observed: int, is_network: bool, traced: Graph | None
) -> tuple[FrameRows, list[Layer]]:
    """For delay terms and means that lie from `start` to `end`. A `traced` cell's layers follow from its source."""
    cell, open_loop = policy.layout.cell, policy.network.inputs == "noise"
    values, targets = kept_rows(traced) if traced else (0, 0)
    carry = end + (model.n + model.noises if open_loop else 0)
    inputs = carry + cell.carry
    hidden = inputs + observed + 2
    memory = hidden + cell.hidden + cell.trends
    adjoints = memory + cell.extra + values
    layers = _written_layers(model, policy, carry, adjoints) if is_network and not traced else []
    raw = layers[-1].target if layers else hidden if traced else inputs  # a rule's result is its observation
    size, mirror = raw + policy.control_dim if layers else adjoints + targets, 0
    if layers and policy.network.with_slopes:
        mirror = size - inputs
        size += mirror + max(layer.rows for layer in layers)
        layers += [layer._replace(source=layer.source + mirror, target=layer.target + mirror) for layer in layers]
    return FrameRows(
        u=0, noise=policy.control_dim, sensor=policy.control_dim + model.noises, x=start,
        open_loop=end if open_loop else 0, carry=carry, inputs=inputs,
        hidden=hidden, memory=memory, adjoints=adjoints, raw=raw, mirror=mirror, frame_size=size,
    ), layers  # fmt: skip
