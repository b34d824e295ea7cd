"""Fitting a critic to values and slopes. Least squares comes first, and the network learns what that leaves."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.methods.fitting import Fit, Fitter, OneStep, sloped
from sddenet.optimisers.soap import Soap
from sddenet.policies.critic import Critic
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError

from .effort import Effort
from .lookahead import Lookahead
from .regression import Regression

HELD_OUT = 8  # one state in so many is kept from the critic, to measure its errors
TOLERANCE = 0.02  # of the slopes' size: errors that add up to less over all steps are left
SMALLEST_SLOPE = 0.01  # of the slopes' mean variance: no slope counts as varying less
SLOPE_WEIGHT = 4.0  # of all slopes together in the network's loss, where the value has 1
SHARE = 0.5  # of an actor's iterations, as slopes and SOAP make each count for more
# A convex network has no quadratic to follow a change of shape for it, so it is fitted again while that pays.
CONVEX_FITS, PROGRESS = 5, 0.5  # at most; and the share to which some error's variance must have fallen
LEAST_GAIN = 0.3  # of the values' errors, so that the network's steps are large enough to mend them


def _variances(values: Array, slopes: Array, regression: Regression) -> Array:
    """Mean squares of the values, and then of the slopes in standard units, which are zero if those are not in use."""
    of_slopes = np.einsum("i,ij,ij->j", regression.shares, slopes, slopes) * regression.scales**2
    of_slopes += SMALLEST_SLOPE * of_slopes.mean()
    return np.append(regression.shares @ values**2, of_slopes * regression.with_slopes)


def _trained(
    critic: Critic, regression: Regression, variances: Array, fitter: Fitter, effort: Effort, what: str
) -> Critic:
    """Each label's error counts against its present `variances`, or small slopes that steer the actor would be lost."""
    inputs, labels, quadratic = regression.inputs, regression.labels, critic.quadratic
    read, size = len(critic.network.inputs), labels.slopes.shape[1]
    error = float(np.sqrt(variances[0] or variances.max()))
    gain = max(quadratic.gain, LEAST_GAIN * error) if quadratic.gain else error
    shares = np.append(1.0, np.full(size, SLOPE_WEIGHT / size))
    factors = np.sqrt(np.divide(shares, variances, out=0 * shares, where=variances > 0))
    factors *= gain * np.append(1.0, regression.scales)
    targets = labels.values - quadratic.value(inputs), labels.slopes - quadratic.slopes(inputs, labels.terminal_slopes)
    parts = [inputs[:, :read], len(inputs) * regression.shares, np.column_stack(targets) / gain]

    def misfit(row: Any, outputs: Any, noise: Any) -> Any:
        _, weight, wanted, terminal_slopes = np.split(row, [read, read + 1, read + size + 2])
        if not critic.convex:
            outputs = np.append(outputs[0], outputs[1:-1] + outputs[-1] * terminal_slopes)
        errors = factors * (outputs - wanted)
        return weight[0] * (errors @ errors)

    rows = np.column_stack(parts if critic.convex else [*parts, labels.terminal_slopes]).astype(fitter.dtype)
    problem, (iterations, peak) = OneStep(rows, read, misfit, noises=1), effort.of(warm=bool(quadratic.gain))
    fit = Fit(fitter, problem, sloped(critic.network), math.ceil(SHARE * iterations), peak, what, Soap, paired=False)
    network, _ = fit.finish()
    return Critic(replace(critic.network, weights=network.weights), quadratic._replace(gain=gain))


def _leaves_nothing(variances: Array, regression: Regression, steps: int) -> bool:
    """Whether all slopes are as good as met. The values then follow, whatever the noise in their labels."""
    sizes = _variances(regression.labels.values, regression.labels.slopes, regression)
    return regression.with_slopes and bool(np.all(variances[1:] <= (TOLERANCE / steps) ** 2 * sizes[1:]))


def fit_critic(
    lookahead: Lookahead, actor: Policy, fitter: Fitter, effort: Effort, rng: np.random.Generator
) -> tuple[Critic, float]:
    """The step's critic, which starts from the later one, and the error of its values on other states."""
    inputs, k = lookahead.stage.inputs.astype(float), lookahead.k
    labels, with_slopes = lookahead.labels(actor, lookahead.cases(len(inputs), rng))
    finite = np.flatnonzero(np.isfinite(labels.values + labels.slopes.sum(axis=1) + labels.terminal_slopes.sum(axis=1)))
    if 2 * len(finite) < len(inputs):
        raise DivergenceError(f"Under the actor of step {k}, most costs are not finite. {REMEDY}")
    tested, learned = np.split(finite, [len(finite) // HELD_OUT])
    regression = Regression(inputs[learned], labels.part(learned), lookahead.later, with_slopes)
    critic = regression.settled(lookahead.later)
    variances = _variances(*regression.errors(critic), regression)
    for _ in range(CONVEX_FITS if critic.convex else 1):
        if not variances.any() or _leaves_nothing(variances, regression, lookahead.model.steps):
            break
        critic = regression.settled(_trained(critic, regression, variances, fitter, effort, f"the critic of step {k}"))
        before, variances = variances, _variances(*regression.errors(critic), regression)
        if np.all(variances >= PROGRESS * before):
            break
    return critic, float(np.sqrt(np.mean((labels.values[tested] - critic.value(inputs[tested])) ** 2)))
