"""`fit_generator`: from a series to a model that draws more like it."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

import numpy as np

from sddenet.engine.cpu import single_threaded_blas
from sddenet.results import provenance
from sddenet.results.generator import Generator, as_series
from sddenet.series.process import Process, excerpt
from sddenet.support import checks
from sddenet.support.checks import Array
from sddenet.support.observations import read_observations

from .classical import fitted_filters, fitted_shocks
from .recurrent import trained_network

MOST_COMPONENTS, MOST_UNITS = 64, 512
FEWEST_ROWS, ROWS_A_COMPONENT, SHORTEST_PATH = 100, 10, 8
CLASSICAL_ROWS, CLASSICAL_VALUES = 2**16, 2**18  # that are plenty for the few parameters outside the network
# A random walk stays under this value of rows × (1 - autocorrelation) 999 times in a thousand.
WANDERING, SMOOTH = 30.0, 0.8
COLLINEAR = 1e-8  # the least eigenvalue of the correlations
UNITS = 6


def _require_enough(series: Array) -> None:
    components, paths, times = series.shape
    if components > MOST_COMPONENTS:
        raise ValueError(
            f"data has {components:,} columns, and a generator takes up to {MOST_COMPONENTS}. Model a few factors; "
            "or if the rows are paths of one component, give the shape (paths, times, 1)."
        )
    if paths * times < (fewest := max(FEWEST_ROWS, ROWS_A_COMPONENT * components)):
        raise ValueError(f"data has {paths * times} rows, which is too few: a generator needs at least {fewest}.")
    if times < SHORTEST_PATH:
        raise ValueError(
            f"The paths of data have {times} rows, and need at least {SHORTEST_PATH}. "
            "Check that its shape is (paths, times, components)."
        )


def _require_increments(values: Array, label: str) -> None:
    """Of one component, as (path, time)."""
    levels, counts = np.unique(values, return_counts=True)
    if 2 * counts.max() >= values.size:
        raise ValueError(
            f"{label} is {levels[counts.argmax()]:g} in {counts.max() / values.size:.0%} of its rows, so it has no "
            "density to learn. Leave it out, add it up over longer periods, or resample it in `noise`."
        )
    roughness = np.mean(np.diff(values) ** 2) / (2 * values.var(axis=1).mean() or np.inf)
    pooled = np.mean(np.diff(values) ** 2) / (2 * values.var())
    if roughness * values.shape[1] < WANDERING / len(values) ** 0.25 and pooled < 1 - SMOOTH:
        raise ValueError(
            f"{label} wanders like a level, such as a price, and a generator models increments. "
            "Pass its changes: np.diff(np.log(prices), axis=0), or np.log(prices).diff().dropna() in pandas."
        )


def _require_distinct(series: Array, names: list[str]) -> None:
    sizes, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(series.reshape(len(series), -1))))
    if sizes[0] < COLLINEAR:
        tied = ", ".join(name for name, weight in zip(names, axes[:, 0], strict=True) if abs(weight) > 1e-3)
        raise ValueError(f"The columns {tied} of data determine each other. Leave one out, and work it out in `noise`.")


def fit_generator(data: Any, *, hidden: int = UNITS, seed: int = 0) -> Generator:
    """Learn a series of increments, with its tails and its changing volatility and correlation. See docs/data.md.

    data    (times,), (times, components) or (paths, times, components), oldest first, as an array or from pandas.
    hidden  The units of each of the four LSTMs that are averaged.
    """
    began = time.perf_counter()
    settings = {"hidden": checks.whole("hidden", hidden, 1, MOST_UNITS), "seed": checks.whole("seed", seed, 0)}
    observed = read_observations("data", data)
    raw = as_series("data", observed.paths)
    _require_enough(raw)
    names = observed.names or [str(i) for i in range(len(raw))]
    for name, values in zip(names, raw, strict=True):
        _require_increments(values, f"The column {name} of data" if len(raw) > 1 else "data")
    _require_distinct(raw, names)
    centre, scale = raw.mean(axis=(1, 2)), raw.std(axis=(1, 2))
    series = ((raw.T - centre) / scale).T
    part = excerpt(series, min(CLASSICAL_ROWS, CLASSICAL_VALUES // len(series)))
    with single_threaded_blas():
        filters = fitted_filters(part)
        shocks = fitted_shocks(np.moveaxis(filters.read(part).white, 0, -1))
        training = trained_network(filters.read(series), shocks, settings["hidden"], settings["seed"])
        process = Process(filters, training.network, shocks)
        if training.network:
            process = replace(process, shocks=fitted_shocks(process.residuals(part)[0]))
    facts = {"corrects": training.heads, "iterations": training.iterations, "held_out_gain": training.gain}
    return Generator(
        process, np.moveaxis(raw, 0, -1), centre, scale, observed.names, settings,
        facts | {"seconds": time.perf_counter() - began}, provenance.library_versions(),
    )  # fmt: skip
