"""How much a problem's paths can say when they are resampled from a finite set of data."""

from __future__ import annotations

import math

import numpy as np

from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.support.checks import Array

DRAWN_VALUES, FEWEST_PATHS = 2**19, 64
FEWEST_LEVELS = 8  # with fewer distinct values, such as a coin's, their frequencies say nothing of the data's size
FEW_LEVELS = 64  # with fewer, nearly all values are tied
OFTEN = 4  # draws of a value, from which its count is a measure of its chance


def observations_behind(values: Array) -> float:
    """The size of the data set that these were drawn from: the inverse of the chance of a value that it holds once.

    It is infinite if no value repeats.
    """
    counts = np.unique(values, return_counts=True)[1]
    if len(counts) < FEWEST_LEVELS:
        return math.inf
    untied = counts.min() if len(counts) < FEW_LEVELS else np.quantile(counts, 0.25)
    if untied >= OFTEN or len(counts) < FEW_LEVELS:
        return float(values.size / untied)
    chance_repeats = counts[counts <= OFTEN * np.median(counts) + OFTEN]  # an atom, such as zero, is no evidence
    pairs = float(np.sum(chance_repeats * (chance_repeats - 1.0)))
    return float(chance_repeats.sum()) ** 2 / pairs if pairs else math.inf


def _components(model: Model) -> list[Array]:
    """Each component of the history and of the noise, as (paths, times)."""
    size = max((model.history_steps + 1) * model.n, model.steps * model.noises)
    draws = Sampler(model, 0, "resampling", "float64").draws(0, max(DRAWN_VALUES // size, FEWEST_PATHS))
    return [part for drawn in (draws.history, draws.noise) if drawn is not None for part in np.moveaxis(drawn, 2, 0)]


def independent_paths(model: Model, other: Model) -> float:
    """How many paths the model's data would fill, with no observation used twice. What `other` shares is no data."""
    fewest, others = math.inf, _components(other)
    for drawn in _components(model):
        if np.all(drawn == drawn[0]) or any(np.array_equal(drawn, theirs) for theirs in others):
            continue
        if np.all(drawn == drawn[:, :1]):
            drawn = drawn[:, :1]
        fewest = min(fewest, observations_behind(drawn) / drawn.shape[1])
    return fewest
