"""Least squares for all of a critic but its network's weights, from slopes and values.

A state's slopes are as many labels as it has numbers, so a few thousand states settle a quadratic in hundreds.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.methods.fitting import sloped
from sddenet.policies.critic import Critic, Quadratic
from sddenet.policies.feedforward import Feedforward
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .lookahead import Labels
from .states import RIDGE

NARROWEST = 1e-3  # of an input's scale over all steps: the least that it counts as varying at one
LEAST_NOISE = 1e-4  # of the noisiest slope's variance, for any other
PREFERENCE = 1e-4  # where the terminal cost is itself quadratic, this much favours it over the sum of squares
LEAST_KEPT = 1e-3  # of the network's gain, which stays positive so that a convex network stays so
OUTLYING = 2.0  # times the errors of the slopes of 99% of the states


def network_labels(network: Policy, inputs: Array, terminal_slopes: Array) -> tuple[Array, Array]:
    """Its values, and its slopes in the rows, which pass through the terminal cost too."""
    size = terminal_slopes.shape[1]
    values, slopes = Feedforward(sloped(network)).value_and_gradient(inputs[:, : len(network.inputs)])
    return values, slopes if slopes.shape[1] == size else slopes[:, :size] + slopes[:, size:] * terminal_slopes


def _growth(change: float) -> float:
    return max(1 + change, LEAST_KEPT)


def _solved(moments: Array, crossed: Array) -> Array:
    """The normal equations of features of any sizes, which may repeat each other or be zero."""
    sizes = np.sqrt(np.where(np.diag(moments) > 0, np.diag(moments), 1.0))
    return np.asarray(
        np.linalg.solve(moments / np.outer(sizes, sizes) + RIDGE * np.eye(len(sizes)), crossed / sizes) / sizes
    )


class Regression:
    """One step's states and labels. Far-out states count for less, as their labels are the noisiest.

    What the data say nothing of stays as in the `later` critic. A convex one has only a linear part beside its network.
    """

    def __init__(self, inputs: Array, labels: Labels, later: Critic, with_slopes: bool) -> None:
        self.inputs, self.labels, self.convex, self.with_slopes = inputs, labels, later.convex, with_slopes
        rows = inputs[:, :-1]
        self.scales = np.maximum(rows.std(axis=0), NARROWEST / later.network.inputs.inverse_scale[: rows.shape[1]])
        self._known: tuple[Any, ...] = (None,)  # a network, and its labels
        self._latest: tuple[Any, ...] = (None,)  # a critic, and its slopes' errors
        standard = (rows - rows.mean(axis=0)) / self.scales
        nearness = 1 / (1 + np.einsum("ij,ij->i", standard, standard) / rows.shape[1])
        self.shares = nearness / nearness.sum()  # of the states, in the network's fit
        weights = nearness * self._credibility(later)
        self.weights = weights / weights.sum()  # and in least squares
        self.centre, self.roots = self.weights @ inputs, np.sqrt(self.weights)[:, None]
        self.standard = self._centred(standard)
        self.covariance = self.standard.T @ self.standard + RIDGE * np.eye(rows.shape[1])
        self.inverse = np.linalg.inv(self.covariance)

    def _network(self, critic: Critic) -> tuple[Array, Array]:
        """The network's share of the values and the slopes."""
        if not (gain := critic.quadratic.gain):
            return np.zeros(1), np.zeros(1)
        if self._known[0] is not critic.network:
            self._known = critic.network, *network_labels(critic.network, self.inputs, self.labels.terminal_slopes)
        return gain * self._known[1], gain * self._known[2]

    def _slope_errors(self, critic: Critic) -> Array:
        if self._latest[0] is not critic:
            slopes = critic.quadratic.slopes(self.inputs, self.labels.terminal_slopes) + self._network(critic)[1]
            self._latest = critic, self.labels.slopes - slopes
        return np.asarray(self._latest[1])

    def _value_errors(self, critic: Critic) -> Array:
        return np.asarray(self.labels.values - critic.quadratic.value(self.inputs) - self._network(critic)[0])

    def errors(self, critic: Critic) -> tuple[Array, Array]:
        """The labels less the critic's values and slopes."""
        return self._value_errors(critic), self._slope_errors(critic)

    def _centred(self, columns: Array) -> Array:
        """So that a sum of products over the states is a weighted covariance."""
        centred = columns - self.weights @ columns
        centred *= self.roots
        return np.asarray(centred)

    def _credibility(self, critic: Critic) -> Array:
        """A few states beside a singularity would bend the quadratic everywhere, so they are left to the network."""
        errors = self._slope_errors(critic)
        squares = np.einsum("ij,ij,j->i", errors, errors, self.scales**2)
        most = OUTLYING**2 * np.quantile(squares, 0.99)
        return np.divide(most, squares, out=np.ones(len(squares)), where=squares > most) ** 2

    def settled(self, critic: Critic) -> Critic:
        """With the best quadratic part and gain."""
        if self.convex:
            without_terminal = np.append(critic.quadratic.linear[:-1], 0.0)
            critic = replace(critic, quadratic=critic.quadratic._replace(linear=without_terminal))
        quadratic = self._from_slopes(critic) if self.with_slopes else self._from_values(critic)
        offset = self.shares @ self._value_errors(replace(critic, quadratic=quadratic))
        return replace(critic, quadratic=quadratic._replace(constant=quadratic.constant + offset))

    def _from_values(self, critic: Critic) -> Quadratic:
        """The sum of squares keeps its shape, and only changes by a factor."""
        old, inputs = critic.quadratic, self.inputs
        terminal, network = inputs[:, -1] * (not self.convex), self._network(critic)[0]
        features = np.column_stack(np.broadcast_arrays(terminal, old.bend(inputs), network))
        sizes = np.maximum(features.std(axis=0), RIDGE * abs(features).mean(axis=0))
        sizes[sizes == 0] = 1.0
        design = np.hstack([self.standard, self._centred(features / sizes)])
        errors = self._centred(self._value_errors(critic)[:, None])[:, 0]
        changes = np.linalg.solve(design.T @ design + RIDGE * np.eye(design.shape[1]), design.T @ errors)
        *linear, bend, gain = changes / np.append(self.scales, sizes)
        curvatures = old.curvatures * (1 + bend)
        return old._replace(gain=old.gain * _growth(gain), linear=old.linear + linear, curvatures=curvatures)

    def _from_slopes(self, critic: Critic) -> Quadratic:
        old, (_, slopes, terminal), network = critic.quadratic, self.labels, self._network(critic)[1]
        features = {"terminal": terminal} if not self.convex else {}
        features |= {"network": network} if old.gain else {}
        factors, crossed, precisions = self._factors(self._slope_errors(critic), list(features.values()))
        changes = dict(zip(features, factors, strict=True))
        share, growth = old.linear[-1] + changes.get("terminal", 0.0), _growth(changes.get("network", 0.0))
        linear = self.weights @ (slopes - share * terminal - growth * network)  # squares have no slope at the centre
        new = old._replace(gain=old.gain * growth, centre=self.centre, linear=np.append(linear, share))
        return new if self.convex else self._curved(new, crossed, precisions)

    def _factors(self, errors: Array, features: list[Array]) -> tuple[Array, Array, Array]:
        """The multiples of the features that best explain what no quadratic could of the errors. All are slopes.

        Also returns the covariance of the remaining errors with the states, and the precision of each slope,
        both in standard units.
        """
        parts = [self._centred(part * self.scales) for part in (errors, *features)]
        crossed = np.array([part.T @ self.standard for part in parts])
        products = np.empty((len(parts), len(parts), len(self.scales)))  # of each pair, slope by slope
        for a, b in itertools.combinations_with_replacement(range(len(parts)), 2):
            products[a, b] = products[b, a] = np.einsum("ij,ij->j", parts[a], parts[b])
        explained = np.einsum("aij,bij->abi", crossed @ self.inverse, crossed) * (not self.convex)  # by a quadratic
        unexplained = products - (1 - PREFERENCE) * explained
        means = np.array([(self.weights @ part * self.scales) ** 2 for part in features]).reshape(-1, len(self.scales))
        changes = np.zeros(len(features))
        for _ in range(2):  # the noise shows only once the factors are about right
            mix = np.append(1.0, -changes)
            noises = np.einsum("a,b,abi->i", mix, mix, products - explained)
            noises = np.maximum(noises, LEAST_NOISE**2 * products[0, 0].max())
            precisions = 1 / np.maximum(noises / noises.max(), LEAST_NOISE) if noises.any() else np.ones(len(noises))
            moments = unexplained @ precisions
            changes = _solved(moments[1:, 1:] + RIDGE * np.diag(means @ precisions), moments[0, 1:])
        return changes, crossed[0] - np.tensordot(changes, crossed[1:], 1), precisions

    def _curved(self, quadratic: Quadratic, crossed: Array, precisions: Array) -> Quadratic:
        """With the symmetric change of the Hessian that best explains the slopes' errors, and its largest axes.

        In units where every slope is as precise, that change solves a Lyapunov equation. So where two slopes
        tell of the same entry, the less noisy one decides.
        """
        units = np.sqrt(precisions)
        variances, basis = np.linalg.eigh(self.covariance / np.outer(units, units))
        crossed = basis.T @ (crossed * np.outer(units, 1 / units)) @ basis
        change = basis @ ((crossed + crossed.T) / np.add.outer(variances, variances)) @ basis.T / np.outer(units, units)
        axes = quadratic.axes * self.scales
        curvatures, axes = np.linalg.eigh(axes.T * quadratic.curvatures @ axes + change / 2)
        kept = np.argsort(-abs(curvatures))[: len(quadratic.curvatures)]
        return quadratic._replace(curvatures=curvatures[kept], axes=axes[:, kept].T / self.scales)
