"""The best constant control, and the scale on which each of its components is worth varying."""

from __future__ import annotations

import math

import numpy as np

from sddenet.evaluation.divergence import explain
from sddenet.optimisers.bfgs import minimised
from sddenet.support.checks import Array
from sddenet.support.errors import REMEDY, DivergenceError

from .pilot import Pilot

DISTANCES = 10.0 ** np.arange(-9, 10)  # tried from a bound
SMALLEST, LARGEST = 1e-12, 1e12  # probes for a scale
ROUNDING = 1e-11  # of a loss's size: a smaller change is no slope
BEND = 6  # a probe is too long once its curvature is a sixth of its slope
SCANNED = 8  # components that are scanned one by one; more are scanned in this many groups
SCANS = 6
NEGLIGIBLE = 1e-4  # of the range of a scan's losses
OFFSETS = 4.0 ** np.arange(-6, 7)  # tried in a scan, in scales
FAR_BOUNDS = 300  # times the reach that a control would have without them: they say nothing about its size


def _finite_start(pilot: Pilot) -> Array:
    """A control with a finite loss: zero, the middle of the bounds, or the best distance from a bound."""
    low, high = pilot.model.low, pilot.model.high
    zero_inside, two_sided = (low < 0) & (high > 0), np.isfinite(low + high)
    start = np.select([zero_inside, two_sided, np.isfinite(low)], [0.0, (low + high) / 2, low], high)
    inwards = np.where(np.isfinite(low) | zero_inside, 1.0, -1.0)
    on_a_bound = ~zero_inside & ~two_sided
    for directions in np.where(on_a_bound, inwards, 0.0), inwards:
        candidates = [np.clip(start + directions * distance, low, high) for distance in DISTANCES]
        best = min(candidates if directions.any() else [start], key=pilot.loss)
        if math.isfinite(pilot.loss(best)):
            return best
    pilot.scores(start)
    cause = explain(pilot.engine, pilot.sampler, range(pilot.paths))
    raise DivergenceError(f"No constant control keeps every path finite. Under u = {start}, {cause}. {REMEDY}")


def _scale(pilot: Pilot, control: Array, base: Array, component: int, guess: float) -> float:
    """The change in one component at which the loss's curvature matches its pathwise slope, or 0 if it has none.

    On a quadratic, that is the typical distance to one path's own optimum. It moves with the
    control's units and ignores the cost's. `base` is the paths' losses under `control`.
    """
    room = max(
        pilot.model.high[component] - control[component], pilot.model.low[component] - control[component], key=abs
    )
    direction, longest = np.eye(len(control))[component] * np.sign(room), min(abs(room) / 2, LARGEST)
    floor, probe, scale = ROUNDING * np.abs(base).mean(), min(guess / 4, longest), 0.0
    seen_short = seen_long = False
    while SMALLEST < probe <= longest and not (seen_short and seen_long):
        near, far = (pilot.losses(control + reach * probe * direction) - base for reach in (1, 2))
        curvature = math.sqrt(np.mean((far / 2 - near) ** 2))
        slope = math.sqrt(np.mean((2 * near - far / 2) ** 2))
        if BEND * curvature <= slope + floor and math.isfinite(slope):
            scale = 4 * probe if slope > floor else 0.0
            seen_short, probe = True, probe * 3
        else:
            seen_long, probe = True, probe * (1 / 3)
    return scale if scale < LARGEST / 10 else 0.0  # a loss without curvature shows no scale


def _scales(pilot: Pilot, control: Array, guesses: Array) -> Array:
    """Without a guess, a component starts from the scale of the one before."""
    base, scales = pilot.losses(control), np.zeros(len(control))
    for component, guess in enumerate(guesses):
        before = scales[component - 1] if component else 0.0
        scales[component] = _scale(pilot, control, base, component, guess or before or 1.0)
    return scales


def _local_best(pilot: Pilot, start: Array) -> tuple[Array, Array]:
    first = _scales(pilot, start, np.zeros(len(start)))
    sizes = np.select([first > 0, start != 0], [first, abs(start)], 1.0)
    control = minimised(pilot.loss, pilot.slope, start, sizes, pilot.model.low, pilot.model.high)
    clearance = np.min([abs(control), control - pilot.model.low, pilot.model.high - control], axis=0)
    scales = np.maximum(_scales(pilot, control, first), clearance / 2)
    return control, np.select([scales > 0, first > 0], [scales, first], 1.0)


def _groups(size: int) -> Array:
    """(groups, size): which components move together."""
    return np.asarray(np.arange(size) % SCANNED == np.arange(min(size, SCANNED))[:, None])


def _is_saturating(losses: Array) -> bool:
    """Whether the best of these lie on a plateau, which has no gradient, and gain next to nothing on the first."""
    least, finite = losses.min(), losses[np.isfinite(losses)]
    return bool(np.sum(finite == least) > 1 and losses[0] - least < NEGLIGIBLE * np.ptp(finite))


def _scanned(pilot: Pilot, control: Array, scales: Array) -> Array:
    """Each component in turn tries values across its range, and at all distances from its bounds and its own value."""
    low, high = pilot.model.low, pilot.model.high
    shares = np.concatenate([np.linspace(0, 1, 17), OFFSETS[:4], 1 - OFFSETS[:4]])
    around = np.concatenate([-OFFSETS[4:], OFFSETS[4:]])
    for group in _groups(len(control)):
        values = np.concatenate([low + shares[:, None] * (high - low), control + around[:, None] * scales])
        tried = np.where(group & np.isfinite(values), np.clip(values, low, high), control)
        tried = np.vstack([control, np.unique(tried, axis=0)])
        losses = pilot.rough_losses(tried)
        if not _is_saturating(losses):
            control = min(control, tried[np.argmin(losses)], key=pilot.loss)
    return control


def best_constant(pilot: Pilot) -> tuple[Array, Array]:
    """The control and its scales, each (control_dim,). Descents alternate with scans, which leave a local optimum."""
    with np.errstate(all="ignore"):
        control, scales = _local_best(pilot, _finite_start(pilot))
        for _ in range(SCANS):
            if np.array_equal(found := _scanned(pilot, control, scales), control):
                break
            control, scales = _local_best(pilot, found)
    return control, scales


def reach_of(pilot: Pilot, control: Array, scales: Array) -> Array:
    """How far each component is worth searching: to its bounds, or until it matters as much as the noise does."""
    low, high, reach = pilot.model.low, pilot.model.high, 4 * scales
    inwards = np.where(high - control >= control - low, 1.0, -1.0)
    offsets = np.concatenate([[0.0], 2.0 ** np.arange(2, 12)])
    with np.errstate(all="ignore"):
        spread = pilot.losses(control).std()
        for group in _groups(len(control)):
            losses = pilot.rough_losses(np.clip(control + offsets[:, None] * group * inwards * scales, low, high))
            offset = offsets[np.argmax(losses - losses[0] > spread)]
            reach = np.where(group, np.maximum(reach, offset * scales), reach)
    return np.where((high - low) / 2 < FAR_BOUNDS * reach, (high - low) / 2, reach)
