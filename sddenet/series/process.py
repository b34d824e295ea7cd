"""The whole model of a standardised series: reading a series with it, and drawing new ones.

observation = mean + deviation × root @ white,    white = the network's corrections, applied to the shocks
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sddenet.support import limits
from sddenet.support.checks import Array

from .corrections import Network, corrected, features, uncorrected
from .filters import Correlation, Mean, Variance, correlation_root, whitened
from .shocks import Shocks

LONGEST_PIECE = 8192  # of an excerpt: pieces are read side by side, but the times of each one by one


def excerpt(series: Array, most: int) -> Array:
    """Evenly spaced pieces of the paths, with about `most` observations at most."""
    components, _, times = series.shape
    count = math.ceil(times / LONGEST_PIECE)
    pieces = series[:, :, times % count :].reshape(components, -1, times // count)
    return pieces[:, :: math.ceil(pieces[0].size / most)]


class State(NamedTuple):
    """All that the next observation depends on. The last axis is the path."""

    recent: Array  # (time, component, path): the observations that the mean's lags reach
    predictors: Array
    variances: Array
    products: Array  # with one path, if the correlations are constant
    inputs: Array
    cell: Array

    def of(self, paths: Array) -> State:
        products = self.products if self.products.shape[-1] == 1 else self.products.take(paths, -1)
        return State(*(part.take(paths, -1, mode="clip") for part in self))._replace(products=products)


class Reading(NamedTuple):
    """What the filters make of a series. All but the first two have an entry for the time after it too."""

    white: Array
    log_scale: Array  # (path, time): of the map from `white` to the observation
    predictors: Array
    variances: Array
    products: Array
    inputs: Array


@dataclass(frozen=True)
class Filters:
    mean: Mean
    variance: Variance
    correlation: Correlation

    def inputs(self, latest: Array, white: Array, mean: Array, deviation: Array, root: Array) -> Array:
        """They hold each component's deviation given those before it, which is the unit of the corrections."""
        own = deviation * np.einsum("ii...->i...", root)
        return features(latest, white, mean, (own.T / self._usual_deviation).T)

    @cached_property
    def _usual_deviation(self) -> Array:
        return np.asarray(np.sqrt(self.variance.first) * correlation_root(self.correlation.usual).diagonal())

    def read(self, series: Array) -> Reading:
        components, paths, times = series.shape
        values = 4 * components**2 * bool(self.correlation.pace) + 24 * components + len(self.mean.lag)
        limits.require_memory(8 * values * paths * times, f"Reading {paths * times:,} observations", "Use fewer.")
        predictors, widths = self.mean.predictors(series), self.mean.widths(times)
        mean = self.mean(predictors)
        errors = (series - mean[..., :-1]) / widths
        variances = self.variance.variances(errors)
        deviation = np.sqrt(variances)
        scaled = errors / deviation[..., :-1]
        products = self.correlation.products(scaled)
        roots = correlation_root(products)
        root = roots[..., :times]
        white = whitened(root, scaled)
        log_scale = np.log(widths * deviation[..., :-1] * np.einsum("ii...->i...", root)).sum(axis=0)
        latest, last_white = (np.pad(part, ((0, 0), (0, 0), (1, 0))) for part in (series, white))
        inputs = self.inputs(latest, last_white, mean, deviation, roots)
        return Reading(white, log_scale, predictors, variances, products, inputs)


@dataclass(frozen=True)
class Process:
    filters: Filters
    network: Network | None  # None if it predicted nothing that the filters miss
    shocks: Shocks

    def residuals(self, series: Array) -> tuple[Array, Array]:
        """The shocks, as (path, time, component), and the log of the scale that takes them to the observations."""
        reading = self.filters.read(series)
        white = np.moveaxis(reading.white, 0, -1)
        if self.network is None:
            return white, reading.log_scale
        shocks, log_scale = corrected(white, np.moveaxis(self.network.run(reading.inputs[..., :-1])[0], 0, -1))
        return shocks, reading.log_scale + log_scale

    def log_density(self, series: Array) -> Array:
        """(path, time): of each observation, given those before it."""
        shocks, log_scale = self.residuals(series)
        return np.asarray(self.shocks.log_density(shocks) - log_scale)

    def states(self, series: Array, paths: Array, times: Array) -> State:
        """On each of these paths, after so many observations."""
        reading, depth = self.filters.read(series), self.filters.mean.depth
        cells = self.network.run(reading.inputs)[1][..., paths, times] if self.network else np.zeros((0, len(paths)))
        padded = np.pad(series, ((0, 0), (0, 0), (depth, 0)))
        recent = padded[:, paths, times + np.arange(depth)[:, None]].swapaxes(0, 1)
        products = reading.products[..., paths, times] if self.filters.correlation.pace else reading.products[..., 0]
        predictors, variances, inputs = (
            part[:, paths, times] for part in (reading.predictors, reading.variances, reading.inputs)
        )
        return State(*map(np.ascontiguousarray, (recent, predictors, variances, products, inputs, cells)))

    def continued(self, state: State, shocks: Array) -> Array:
        """The observations that these shocks bring, both (time, component, path). It uses the state up."""
        filters, (recent, predictors, variances, products, inputs, cell) = self.filters, state
        series, root = np.concatenate([recent, shocks]), correlation_root(products)
        mean, deviation = filters.mean(predictors), np.sqrt(variances)
        ceiling = np.maximum(filters.variance.ceiling[:, None], variances)
        reach = np.maximum(filters.mean.reach[:, None], abs(mean))
        for t, shock in enumerate(shocks, len(recent)):
            white = uncorrected(shock, self.network.step(cell, inputs)) if self.network else shock
            scaled = np.einsum("ij...,j...->i...", root, white) if len(root) > 1 else white
            errors = deviation * scaled
            series[t] = mean + errors
            if len(predictors):
                predictors = filters.mean.stepped(predictors, series[: t + 1])
                mean = filters.mean(predictors).clip(-reach, reach)
            variances = np.minimum(filters.variance.stepped(variances, errors), ceiling)
            deviation = np.sqrt(variances)
            if filters.correlation.pace:
                products = filters.correlation.stepped(products, scaled)
                root = correlation_root(products)
            if self.network:
                inputs = filters.inputs(series[t], white, mean, deviation, root)
        return series[len(recent) :]
