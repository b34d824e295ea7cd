"""Fitting a critic: Adam shapes the hidden layers, and least squares settles the output layer."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from sddenet.methods.fitting import Fit, Fitter, OneStep
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .states import gram


def rescaled(critic: Policy, scale: float) -> Policy:
    """The same function, with its output in units of `scale`."""
    output = critic.weights["output"] * (critic.outputs.scale[0] / scale)
    return dataclasses.replace(critic, weights=critic.weights | {"output": output}).with_outputs(
        scale=np.array([scale])
    )


def _design(critic: Policy, inputs: Array) -> Array:
    """What the output layer reads: the inputs, an idle clock, a one and the last hidden layer."""
    standard, hidden, _ = Feedforward(critic).features(inputs)
    return np.hstack([standard, np.broadcast_to([0.0, 1.0], (len(inputs), 2)), hidden])


def _settled(critic: Policy, design: Array, targets: Array) -> Policy:
    """Weights that the data say nothing of stay as they are."""
    output = critic.weights["output"][0]
    change = np.linalg.solve(
        gram(design), design.T @ (targets / critic.outputs.scale[0] - design @ output) / len(design)
    )
    return dataclasses.replace(critic, weights=critic.weights | {"output": (output + change)[None]})


def _misfit(row: Any, value: Any, noise: Any) -> Any:
    return (row[-2] * value[0] - row[-1]) ** 2


def fit_critic(
    fitter: Fitter, critic: Policy, inputs: Array, targets: Array, iterations: int, peak: float, what: str
) -> Policy:
    """Far-out states count for less, as their targets are the noisiest."""
    design, linear = _design(critic, inputs), inputs.shape[1] + 2
    weights = 1 / (1 + np.mean(design[:, : inputs.shape[1]] ** 2, axis=1))
    design, targets = weights[:, None] * design, weights * targets
    critic = _settled(critic, design, targets)
    # Adam's steps are sized for what a linear fit leaves over, which is often a small part of the value.
    plain = design[:, :linear]
    rest = targets - plain @ np.linalg.solve(gram(plain), plain.T @ targets / len(plain))
    critic = rescaled(critic, max(np.std(rest / weights), 1e-4 * np.std(targets / weights)) or critic.outputs.scale[0])
    rows = np.column_stack([inputs, weights, targets]).astype(fitter.dtype)
    problem = OneStep(rows, inputs.shape[1], _misfit, outputs=1, noises=1)
    critic, _ = Fit(fitter, problem, critic, iterations, peak, what).finish()
    return _settled(critic, weights[:, None] * _design(critic, inputs), targets)
