"""Panels that set a generator's samples beside its data.

The samples are sets with the data's own shape, so their band shows how far the data may stray by chance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtr

from sddenet.results.generator import Generator
from sddenet.support import checks
from sddenet.support.checks import Array

from .panels import label_axes

SETS, LONGEST, MOST_ROWS = 40, 10_000, 20_000  # of samples; and the times and observations of the data that are used
SHOWN = 3  # components, unless some are named
BAND = 5, 50, 95
VALUE_LAGS, SQUARE_LAGS = 25, 100
ROLLING = 50  # observations in a local correlation
Statistic = Callable[[Array], Array]  # of a set, (paths, times, ...)


def _beside(axes: Axes, x: Array, statistic: Statistic, data: Array, samples: Array) -> dict[str, Any]:
    low, middle, high = np.percentile([statistic(one) for one in samples], BAND, axis=0)
    band = axes.fill_between(x, low, high, color="C1", alpha=0.3, linewidth=0)
    (median,), (own,) = (
        axes.plot(x, middle, color="C1", linewidth=1),
        axes.plot(x, statistic(data), ".", color="C0", ms=4),
    )
    return {"data": own, "samples, 5% to 95%": (band, median)}


def _path(axes: Axes, data: Array, samples: Array, name: str, legend: bool) -> None:
    own, drawn = data.ravel(), samples[0].ravel()
    entries = {
        "data": axes.plot(np.arange(len(own)), own, color="C0", linewidth=0.4)[0],
        "a sample": axes.plot(np.arange(len(own), 2 * len(own)), drawn, color="C1", linewidth=0.4)[0],
    }
    label_axes(axes, "observation", name, entries if legend else None)


def _tails(axes: Axes, data: Array, samples: Array, name: str, legend: bool) -> None:
    scores = np.linspace(-5, 5, 101)
    scores = scores[ndtr(-abs(scores)) * data.size >= 0.5]
    entries = _beside(axes, scores, lambda values: np.quantile(values, ndtr(scores)), data, samples)
    entries["normal"] = axes.plot(scores, data.mean() + data.std() * scores, ":", color="0.3", linewidth=1)[0]
    label_axes(axes, "normal quantile", f"quantile of {name}", entries if legend else None)


def _autocorrelation(values: Array, power: int, lags: Array) -> Array:
    values = (values - values.mean()) ** power
    values = values - values.mean()
    return np.array([np.mean(values[:, lag:] * values[:, :-lag]) for lag in lags]) / values.var()


def _memory(axes: Axes, data: Array, samples: Array, name: str, legend: bool, power: int) -> None:
    lags = np.arange(1, min(VALUE_LAGS if power == 1 else SQUARE_LAGS, data.shape[1] // 2) + 1)
    _beside(axes, lags, partial(_autocorrelation, power=power, lags=lags), data, samples)
    axes.axhline(0, color="0.3", linewidth=0.6)
    label_axes(axes, "lag", f"autocorrelation of {'values' if power == 1 else 'squares'}")


def _correlations(axes: Axes, data: Array, samples: Array, names: Sequence[str]) -> None:
    """Of two components, within short stretches: the wider their range, the more the correlation changes."""
    length = min(ROLLING, data.shape[1])

    def quantiles(values: Array) -> Array:
        stretches = np.lib.stride_tricks.sliding_window_view(values, length, axis=1)[:, :: length // 4]
        first, second = np.moveaxis(stretches - stretches.mean(axis=-1, keepdims=True), -2, 0)
        with np.errstate(invalid="ignore"):
            local = np.mean(first * second, axis=-1) / (first.std(axis=-1) * second.std(axis=-1))
        return np.asarray(np.nanquantile(local, levels))

    levels = np.linspace(0.02, 0.98, 25)
    _beside(axes, levels, quantiles, data, samples)
    label_axes(axes, f"{' and '.join(names)}: share of the time", f"correlation in {length} observations")


def generator_rows(generator: Generator, names: Sequence[str] | str | None) -> list[list[Callable[..., None]]]:
    """A row for each component, and one for the correlations of the first with the others."""
    labels = generator.labels
    wanted = [names] if isinstance(names, str) else list(names or labels[:SHOWN])
    chosen = [labels.index(checks.choice("component", name, labels)) for name in dict.fromkeys(wanted)]
    data = generator.data[:, -LONGEST:]
    data = data[: MOST_ROWS // data.shape[1]]
    samples = generator.sample(0, SETS * len(data), data.shape[1]).reshape(SETS, *data.shape)
    rows: list[list[Callable[..., None]]] = []
    for i in chosen:
        own: dict[str, Any] = {"data": data[..., i], "samples": samples[..., i], "name": labels[i], "legend": not rows}
        panels: list[Callable[..., None]] = [_path, _tails, partial(_memory, power=1), partial(_memory, power=2)]
        rows.append([partial(panel, **own) for panel in panels])
    if pairs := [[chosen[0], other] for other in chosen[1:5]]:
        rows.append(
            [
                partial(
                    _correlations, data=data[..., pair], samples=samples[..., pair], names=[labels[i] for i in pair]
                )
                for pair in pairs
            ]
        )
    return rows
