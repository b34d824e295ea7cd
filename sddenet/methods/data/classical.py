"""Fitting a series' filters and the law of its shocks. Each part is kept only if the data show that it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from sddenet.series.filters import PLAIN, SATURATED, SIZE, Correlation, Mean, Variance, predictor, recursion
from sddenet.series.process import Filters
from sddenet.series.shocks import Shocks, student_log_density
from sddenet.support.checks import Array

OWN_LAGS, NEAR_LAGS, BENT_LAGS = 64, 8, 5  # of a component itself, of the others, and of either through a bend
DECAYS = -0.85, -0.6, 0.5, 0.7, 0.82, 0.9, 0.95, 0.98  # of the moving averages that may predict
MOST_PREDICTORS = 24  # of one component
EVIDENCE = 5.0  # in log-likelihood, for a variance or a correlation that changes
TAILS = 1 / 500, 1 / 2.2  # the range of 1 / freedom
MEMORY = math.log(5e-4), 0.0  # that of log(1 - persistence)
STARTS = (math.log(0.03), 0.08), (math.log(0.4), 0.5)  # of that, and of the share of the persistence that is news
HEADROOM = 1.5  # a sample's means, variances and shocks may be this many times the largest in the data


class Candidate(NamedTuple):
    source: int
    lag: int
    decay: float
    shape: int = PLAIN

    def price(self, target: int, components: int, rows: int) -> float:
        """In twice the log-likelihood. There are many far lags and other components, so they must show more."""
        remoteness = 3 * math.log(3 if self.decay else self.lag) + 3 * math.log(components) * (self.source != target)
        return 0.75 * math.log(rows) + remoteness + 3 * (self.shape != PLAIN)


def _least(
    loss: Callable[[Array], float], starts: Sequence[Sequence[float]], bounds: Sequence[Sequence[float]]
) -> Array:
    found = (minimize(loss, start, method="L-BFGS-B", bounds=bounds) for start in starts)
    return np.asarray(min(found, key=lambda one: one.fun).x)


def _selected(design: Array, prices: Array, rows: int) -> list[int]:
    """Stepwise regression of the last column on the first and on those that pay their price.

    Sweeping a column of the products' matrix takes it into the regression, and sweeping it again takes it out.
    """
    table, inside = design.T @ design, np.zeros(len(prices), bool)
    sizes, column = table.diagonal().copy(), 0
    for _ in range(4 * MOST_PREDICTORS):
        pivot, row, down = table[column, column], table[column].copy(), table[:, column].copy()
        table -= np.outer(down, row) / pivot
        table[column], table[:, column], table[column, column] = row / pivot, -down / pivot, 1 / pivot
        inside[column] = not inside[column]
        left = max(table[-1, -1], 1e-14 * sizes[-1])
        usable = inside | ((table.diagonal()[:-1] > 1e-9 * sizes[:-1]) & (inside.sum() <= MOST_PREDICTORS))
        with np.errstate(all="ignore"):
            after = left - table[-1, :-1] * table[:-1, -1] / table.diagonal()[:-1]
            gains = rows * np.log(left / np.maximum(after, 1e-14 * sizes[-1])) + np.where(inside, prices, -prices)
        gains = np.where(usable, gains, 0.0)
        column = 1 + int(gains[1:].argmax())
        if gains[column] <= 1e-6:
            break
    return [int(place) for place in np.flatnonzero(inside)]


def _candidates(components: int, target: int, deepest: int, shapes: Sequence[int]) -> list[Candidate]:
    found = []
    for source in range(components):
        lags = deepest if source == target else min(deepest, NEAR_LAGS)
        found += [Candidate(source, 1, decay) for decay in DECAYS]
        found += [Candidate(source, lag, 0.0) for lag in range(1, lags + 1)]
        found += [Candidate(source, lag, 0.0, shape) for lag in range(1, min(lags, BENT_LAGS) + 1) for shape in shapes]
    return found


def _regression(
    series: Array, target: int, deviation: Array, shapes: Sequence[int] = (SIZE, SATURATED)
) -> tuple[float, dict[Candidate, float]]:
    """One component's intercept and weights, by least squares on errors of this deviation.

    Beyond the data's range a bent fit may be unstable, so it stands only if it is a contraction there.
    """
    components, _, times = series.shape
    deepest = max(min(OWN_LAGS, times // 8), 1)
    candidates = _candidates(components, target, deepest, shapes)
    columns = (predictor(series[source], *form)[:, :-1] for source, *form in candidates)  # type: ignore[arg-type]
    design = np.array([np.ones_like(deviation), *columns, series[target]]) / deviation
    scored = design[..., deepest:].reshape(len(design), -1).T
    prices = np.array([0.0, *(one.price(target, components, len(scored)) for one in candidates)])
    chosen = _selected(scored, prices, len(scored))
    depth = max([0, *(candidates[place - 1].lag for place in chosen[1:])])
    scored = design[[*chosen, -1], :, depth:].reshape(len(chosen) + 1, -1).T
    intercept, *weights = np.linalg.lstsq(scored[:, :-1], scored[:, -1])[0]
    found = {candidates[place - 1]: weight for place, weight in zip(chosen[1:], weights, strict=True)}
    gain = sum(abs(weight) / (1 - abs(one.decay)) for one, weight in found.items() if one.shape != SATURATED)
    if gain >= 1 and any(one.shape for one in found):
        return _regression(series, target, deviation, ())
    return intercept, found


def _fitted_mean(series: Array, deviations: Array) -> tuple[Mean, Array]:
    """And its errors."""
    intercepts, found = zip(*(_regression(series, i, own) for i, own in enumerate(deviations)), strict=True)
    used = sorted({candidate for own in found for candidate in own})
    weights = np.array([[own.get(candidate, 0.0) for candidate in used] for own in found])
    table = np.array(used, float).reshape(-1, len(Candidate._fields)).T
    (source, lag, _, shape), reach = table.astype(int), HEADROOM * abs(series).max(axis=(1, 2))
    mean = Mean(np.array(intercepts), weights, source, lag, table[2], shape, reach, np.ones((len(series), 0)))
    predictors = mean.predictors(series)[..., :-1]
    errors = series - mean(predictors)
    usual, doubt = errors[..., mean.depth :].var(axis=(1, 2)), np.ones((len(series), mean.depth))
    for t in range(mean.depth):
        unknown = np.tensordot(weights * (mean.lag > t), predictors, 1)
        doubt[:, t] = np.sqrt(1 + unknown.var(axis=(1, 2)) / usual)
    mean = replace(mean, doubt=doubt)
    return mean, errors / mean.widths(series.shape[2])


def _garch(errors: Array) -> Variance:
    """Of one component's errors, (1, path, time), by Student's likelihood."""
    size = float(np.mean(errors**2))

    def variance(level: float, memory: float = 0.0, news: float = 0.0, falls: float = 0.5) -> Variance:
        kept = 1 - math.exp(memory)
        rise, fall = 2 * kept * news * (1 - falls), 2 * kept * news * falls
        floor = size * math.exp(level + memory)
        first = size if kept else floor
        return Variance(*np.array([[first, floor, kept * (1 - news), rise, fall, math.inf]]).T)

    def loss(point: Array) -> float:
        variances = variance(*point[1:]).variances(errors)[..., :-1]
        return -float(student_log_density(errors, variances, 1 / point[0]).mean())

    bounds = [TAILS, (-12.0, 5.0), MEMORY, (0.0, 1.0), (0.0, 1.0)]
    steady = _least(loss, [(0.1, 0.0)], bounds[:2])
    moving = _least(loss, [(0.1, 0.0, *start, 0.5) for start in STARTS], bounds)
    found = variance(*(moving if errors.size * (loss(steady) - loss(moving)) > EVIDENCE else steady)[1:])
    return replace(found, ceiling=HEADROOM * found.variances(errors).max(axis=(1, 2)))


def _fitted_variance(errors: Array) -> Variance:
    parts = [_garch(own[None]) for own in errors]
    return Variance(*(np.concatenate([getattr(part, one.name) for part in parts]) for one in fields(Variance)))


def _fitted_correlation(scaled: Array) -> Correlation:
    """By the likelihoods of neighbouring pairs, whose cost grows only with the number of components."""
    flat = scaled.reshape(len(scaled), -1)
    usual = flat @ flat.T / flat.shape[1]
    if len(scaled) == 1:
        return Correlation(usual, 0.0, 0.0)
    first, second = scaled[:-1], scaled[1:]
    moments = np.array([first**2, second**2, first * second])
    centres = moments.mean(axis=(2, 3), keepdims=True)

    def rates(memory: float, news: float) -> tuple[float, float]:
        return (1 - math.exp(memory)) * news, (1 - math.exp(memory)) * (1 - news)

    def loss(point: Array) -> float:
        (pace, decay), freedom = rates(*point[1:]), 1 / point[0]
        a, b, both = (centres + recursion(pace * (moments - centres), decay, 0.0))[..., :-1]
        correlation = both / np.sqrt(a * b)
        left = np.maximum(1 - correlation**2, 1e-12)
        distance = (moments[0] + moments[1] - 2 * correlation * moments[2]) / left / (freedom - 2)
        return float(np.mean(np.log(left) + (freedom + 2) * np.log1p(distance)) / 2 + math.log1p(-2 / freedom))

    steady = _least(loss, [(0.1, 0.0, 0.0)], [TAILS, (0.0, 0.0), (0.0, 0.0)])
    moving = _least(loss, [(0.1, math.log(0.03), 0.03)], [TAILS, MEMORY, (0.0, 0.9)])
    changes = first.size * (loss(steady) - loss(moving)) > EVIDENCE
    return Correlation(usual, *(rates(*moving[1:]) if changes else (0.0, 0.0)))


def fitted_filters(series: Array) -> Filters:
    """The mean is fitted twice, the second time with the variances of the first."""
    deviations = np.ones_like(series)
    for _ in range(2):
        mean, errors = _fitted_mean(series, deviations)
        variance = _fitted_variance(errors)
        deviations = np.sqrt(variance.variances(errors))[..., :-1]
    return Filters(mean, variance, _fitted_correlation(errors / deviations))


def _shape(values: Array, earlier: Array | None) -> Array:
    """A component's scale, freedom, skew and coupling, given the mean square of the earlier ones."""
    size, excess = float(values.std()), 0.0 if earlier is None else earlier - 1

    def loss(point: Array) -> float:
        log_scale, tail, skew, coupling = point
        variance = (size * math.exp(log_scale)) ** 2 * (1 + coupling * excess)
        return -float(student_log_density(values, variance, 1 / tail, skew).mean())

    bounds = [(-5.0, 2.0), TAILS, (-0.98, 0.98), (0.0, 0.0 if earlier is None else 0.98)]
    log_scale, tail, skew, coupling = _least(loss, [(0.0, 0.1, 0.0, 0.0)], bounds)
    return np.array([size * math.exp(log_scale), 1 / tail, skew, coupling])


def fitted_shocks(residuals: Array) -> Shocks:
    """Of (..., component). The centre is their mean, which stays right if their shape is not Student's."""
    residuals = residuals.reshape(-1, residuals.shape[-1])
    centre, shapes, squares = residuals.mean(axis=0), [], 0.0 * residuals[:, 0]
    for i, values in enumerate((residuals - centre).T):
        shapes.append(_shape(values, squares / i if i else None))
        squares += (values / shapes[-1][0]) ** 2
    scale, freedom, skew, coupling = np.array(shapes).T
    return Shocks(centre, scale, freedom, skew, coupling, HEADROOM * abs(residuals - centre).max(axis=0) / scale)
