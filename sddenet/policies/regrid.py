"""Moving a trained policy to another horizon or grid, as a start for training there."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sddenet.support.checks import Array

from .policy import Policy


def _window_weights(old: Policy, new: Policy, columns: Array) -> Array:
    """Weights on the old window and the current values, moved to the new grid's points by linear interpolation."""
    ages = np.arange(old.warm, -1, -1) * (old.horizon / old.steps) / (new.horizon / new.steps)  # in new steps
    shares = np.maximum(1 - abs(np.minimum(ages, new.warm)[:, None] - np.arange(new.warm, -1, -1)), 0)
    return np.asarray(columns @ np.kron(shares, np.eye(old.windowed)))


def regridded(old: Policy, new: Policy) -> Policy:
    """`new` is the same network on the other problem. It takes the weights and the scales, and keeps its own clock."""
    if (told := [known.name for known in old.known]) != [known.name for known in new.known]:
        raise ValueError(
            f"The policy to start from reads {', '.join(told) or 'no parameters'}, and this problem's known sd.Random "
            "parameters are others. To go on from a family's policy on one member, use sd.train(problem, policy)."
        )
    if (len(old.inputs), old.windowed, old.control_dim) != (len(new.inputs), new.windowed, new.control_dim):
        raise ValueError(
            f"The policy to start from reads {len(old.inputs)} values and gives {old.control_dim}, and this problem "
            f"needs {len(new.inputs)} and {new.control_dim}. Only its horizon, steps and parameters may differ."
        )
    weights, window = dict(old.weights), old.layout.cell.window
    if window or new.layout.cell.window:
        span = window + old.windowed
        for matrix in old.layout.matrices:
            if matrix.source == 0:
                own = weights[matrix.name]
                weights[matrix.name] = np.hstack([_window_weights(old, new, own[:, :span]), own[:, span:]])
    outputs = replace(old.outputs, low=new.outputs.low, high=new.outputs.high)
    return replace(new, weights=weights, inputs=old.inputs, outputs=outputs)
