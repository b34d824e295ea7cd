"""Fitting a critic: Adam shapes the hidden layers, and least squares settles the output layer."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..checks import Array
from ..policy import Policy
from .fitting import Fitter, OneStep
from .frozen import Frozen
from .pool import gram


def rescaled(critic: Policy, scale: float) -> Policy:
    """The same function, with its output in units of `scale`."""
    output = critic.weights["output"] * (critic.scale[0] / scale)
    return dataclasses.replace(critic, weights=critic.weights | {"output": output}, scale=np.array([scale]))


def _design(critic: Policy, inputs: Array) -> Array:
    """What the output layer reads: the inputs, an idle clock, a one and the last hidden layer."""
    standard, hidden, _ = Frozen(critic).features(inputs)
    return np.hstack([standard, np.broadcast_to([0.0, 1.0], (len(inputs), 2)), hidden])


def _settled(critic: Policy, design: Array, targets: Array) -> Policy:
    """Weights that the data say nothing of stay as they are."""
    output = critic.weights["output"][0]
    change = np.linalg.solve(gram(design), design.T @ (targets / critic.scale[0] - design @ output) / len(design))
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
    critic = rescaled(critic, max(np.std(rest / weights), 1e-4 * np.std(targets / weights)) or critic.scale[0])
    rows = np.column_stack([inputs, weights, targets]).astype(fitter.dtype)
    critic, _ = fitter.fit(OneStep(rows, inputs.shape[1], _misfit, outputs=1, noises=1), critic, iterations, peak, what)
    return _settled(critic, weights[:, None] * _design(critic, inputs), targets)
