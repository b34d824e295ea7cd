"""A default recurrent network starts narrow, and is widened once it shows a need for more units."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sddenet.methods.pilot import Pilot
from sddenet.policies.networks.base import FEWEST_UNITS
from sddenet.policies.networks.layout import Layout
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

FIRST_UNITS = 8  # a step with them takes half as long as with 16
LINEAR = 1e-3  # of the controls' variance: at most this much is left by a linear fit at each step
PATHS_EACH = 2  # that such a fit needs for each of its gains
CRAWL = 3.0  # a network with enough units has its rounds' gains fall by more than this factor


class Gains(NamedTuple):
    """What the rounds so far say."""

    lasting: bool  # there is more to gain
    crawling: bool
    far: bool  # the latest was large


def crawls(earlier_gain: float, gain: float) -> bool:
    return 0 < earlier_gain < CRAWL * gain


def is_linear(pilot: Pilot, policy: Policy) -> bool:
    """Whether at every step, its control is all but a linear function of what it observes then."""
    gains = len(policy.inputs) + 1
    paths = pilot.record(policy, PATHS_EACH * gains + 32)
    if not (np.isfinite(paths.inputs).all() and np.isfinite(paths.u).all()):
        return False
    seen, controls = (array.swapaxes(0, 1) - array.mean(axis=0)[:, None] for array in (paths.inputs, paths.u))
    left = controls - seen @ (np.linalg.pinv(seen, 1e-6) @ controls)
    unexplained = np.sum(left**2, axis=(0, 1)) * len(paths.u) / (len(paths.u) - gains)
    return bool(np.mean(unexplained / np.sum(controls**2, axis=(0, 1))) < LINEAR)


def needed_units(pilot: Pilot, policy: Policy, most: int, gains: Gains) -> int:
    """At least. While a policy is far from the best, its being linear says little about the best one."""
    if not gains.lasting:
        return FIRST_UNITS
    if gains.crawling or not is_linear(pilot, policy):
        return most
    return FEWEST_UNITS if gains.far else FIRST_UNITS


def _rows_in(narrow: Layout, wide: Layout) -> Array:
    """Where each row that the narrow network's matrices read lies in the wide one's frame."""
    units, inputs = np.arange(narrow.cell.hidden), np.arange(wide.cell.carry, wide.one + 1)
    return np.concatenate([units, inputs, wide.one + 1 + units, wide.trend_starts.start + np.arange(wide.cell.trends)])


def widened(policy: Policy, fresh: Policy) -> Policy:
    """The same function, with the further units of an untrained network. Nothing reads those yet."""
    rows, weights = _rows_in(policy.layout, fresh.layout), {}
    for narrow, wide in zip(policy.layout.matrices, fresh.layout.matrices, strict=True):
        blocks = fresh.weights[wide.name].reshape(wide.gates, -1, wide.cols).copy()
        own = blocks[:, : narrow.rows // narrow.gates]
        own[...] = 0.0
        columns = rows[narrow.source : narrow.source + narrow.cols] - wide.source
        own[:, :, columns] = policy.weights[narrow.name].reshape(narrow.gates, -1, narrow.cols)
        weights[wide.name] = blocks.reshape(wide.rows, wide.cols)
    return replace(policy, network=fresh.network, weights=weights)
