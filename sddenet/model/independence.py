"""Refusing a `history` or `noise` whose paths are not independent draws from `rng`, which every error bar assumes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.support.checks import Array
from sddenet.support.errors import blaming

from .drawing import Draw, unlike

FEWEST_PATHS, MOST_PATHS = 16, 128
MOST_VALUES = 2**20  # in a trial draw
COLUMNS = 128  # of a path's numbers, that are compared
EVIDENCE = 6.5  # standard deviations, which chance passes once in 10**10 comparisons
OWN_GENERATOR = (
    "Draw every random number from `rng`, without seeding a generator of your own, and resample stored paths "
    "with data[rng.integers(len(data), size=paths)]. To score stored paths once each, pass them to sd.evaluate."
)


def _nearer(paths: Array, suspects: Array, strangers: Array) -> bool:
    """A sign test of whether the paths lie nearer to their suspects, in one column or over all of them."""
    signs = np.sign(abs(paths - strangers) - abs(paths - suspects))
    signs = np.column_stack([signs, np.sign(signs.sum(axis=1))])
    return bool(np.any(signs.sum(axis=0) > EVIDENCE * np.sqrt(abs(signs).sum(axis=0))))


def _twinned(first: Array, second: Array) -> bool:
    """Whether paths repeat or mirror each other more often within a call than from one call to the next."""
    both = abs(np.vstack([first, second]))
    labels = {row.tobytes(): i for i, row in enumerate(both)}
    kinds = np.array([labels[row.tobytes()] for row in both]).reshape(2, -1)
    a, b = (np.bincount(kind, minlength=len(both)) for kind in kinds)
    shared = (a > 0) & (b > 0)
    twins = np.maximum(a + b - 1, 0)[~shared].sum()  # by chance, each would be in the other call half the time
    return bool(twins >= EVIDENCE**2 * (1 + shared.sum() / 4))


def _flaw(first: Array, again: Array, second: Array, drew: bool) -> str | None:
    """Each is (paths, numbers). The first two had generators in the same state; `drew` is whether they used them."""
    if not np.array_equal(first, again):
        return f"two calls with the same `rng` gave different paths, so no seed fixes them. {OWN_GENERATOR}"
    if np.array_equal(first, second) and np.all(first == first[0]):
        return None
    columns = slice(None, None, -(-first.shape[1] // COLUMNS) | 1)
    a, b = first[:, columns], second[:, columns]
    if drew and (_twinned(first, second) or _nearer(a, np.roll(a, 1, axis=0), np.roll(b, 1, axis=0))):
        return (
            "the paths of one call share their random numbers, so the error bars would be wrong. "
            "Draw every number afresh for each path, with `paths` as the first axis."
        )
    if not drew or _nearer(a, b, np.roll(b, 1, axis=0)):
        return f"its paths repeat from one call to the next, so the error bars would be too small. {OWN_GENERATOR}"
    return None


def check_independence(method: Any, draw: Draw, shape: tuple[int, int]) -> None:
    """Draw a few blocks of paths of this shape, and compare them."""
    paths = unlike(
        2 * int(np.clip(MOST_VALUES // (shape[0] * shape[1]), FEWEST_PATHS, MOST_PATHS) // 2), *shape, stride=2
    )
    generators = [np.random.default_rng(seed) for seed in (0, 0, 1)]
    try:
        blocks = [np.array(draw(rng, paths)) for rng in generators]
    except (TypeError, ValueError):  # the draws that count will report it, if it holds for their number of paths
        return
    drew = generators[0].random() != np.random.default_rng(0).random() or not np.array_equal(blocks[0], blocks[2])
    first, again, second = [np.broadcast_to(block.reshape(len(block), -1), (paths, block[0].size)) for block in blocks]
    with blaming(method):
        if flaw := _flaw(first, again, second, drew):
            raise ValueError(flaw)
