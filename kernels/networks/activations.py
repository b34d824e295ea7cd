"""An MLP's activations. GroupSort puts each pair of units in descending order."""

from typing import Any

import numpy as np

from sddenet.kernels.language.elementary import sigmoid, tanh
from sddenet.kernels.language.primitives import Real, Rows, features, inline, like, where

NAMES = ("relu", "tanh", "sigmoid", "identity", "groupsort")
RELU, TANH, SIGMOID, IDENTITY, GROUPSORT = range(5)


@inline
def activate(kind: int, out: Rows, z: Rows, count: int) -> None:
    if kind == GROUPSORT:
        chain(kind, out, out, z, z, count)
        return
    for j in features(count):
        if kind == RELU:
            out[j] = where(z[j] < 0.0, 0.0, z[j])
        elif kind == TANH:
            out[j] = tanh(z[j])
        else:
            out[j] = sigmoid(z[j]) if kind == SIGMOID else z[j]


@inline
def chain(kind: int, result: Rows, out: Rows, z: Rows, v: Rows, count: int) -> None:
    """result = J v, where the Jacobian J is its own transpose. Only GroupSort reads z, which `result` may replace."""
    if kind == GROUPSORT:
        for pair in features(count // 2):
            j = 2 * pair
            swap, first, second = z[j] < z[j + 1], v[j], v[j + 1]
            result[j], result[j + 1] = where(swap, second, first), where(swap, first, second)
        return
    for j in features(count):
        if kind == RELU:
            result[j] = where(out[j] > 0.0, v[j], 0.0)
        elif kind == TANH:
            result[j] = v[j] * (1.0 - out[j] * out[j])
        else:
            result[j] = v[j] * out[j] * (1.0 - out[j]) if kind == SIGMOID else v[j]


@inline
def bend(kind: int, y: Real) -> Real:
    """The derivative of an activation's slope with respect to its output y."""
    if kind == TANH:
        return -2.0 * y
    return 1.0 - 2.0 * y if kind == SIGMOID else like(y, 0.0)


def reference(name: str, z: Any) -> Any:
    """The activation in NumPy, over the last axis of a real or a traced array."""
    if name == "groupsort":
        return reference_chain(name, z, z[..., None])[..., 0]
    if name == "relu":
        return np.maximum(z, 0.0)
    return np.tanh(z) if name == "tanh" else 0.5 + 0.5 * np.tanh(0.5 * z) if name == "sigmoid" else z


def reference_chain(name: str, z: Any, v: Any) -> Any:
    """J v for each column of v."""
    if name == "groupsort":
        units = np.arange(z.shape[-1])
        return np.where((z[..., units & ~1] < z[..., units | 1])[..., None], v[..., units ^ 1, :], v)
    y = reference(name, z)[..., None]
    return v * (y > 0 if name == "relu" else 1 - y**2 if name == "tanh" else y * (1 - y) if name == "sigmoid" else y**0)
