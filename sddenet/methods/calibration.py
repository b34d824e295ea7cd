"""Putting a network's inputs and outputs in a problem's own units, so that one recipe serves every problem."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sddenet.engine.base import Recording
from sddenet.kernels.rollout import controls
from sddenet.model.sampling import generator
from sddenet.policies.policy import Policy
from sddenet.policies.scaling import OutputMap, Standardiser, pooled
from sddenet.support.checks import Array

from .pilot import Pilot

NEAR = 20.0  # a bound further off than this many of a control's scales only clips it
# A start keeps this far inside a bound, where the map has some slope: a share of the range, or of a scale.
SIGMOID_MARGIN, ONE_SIDED_MARGIN = 0.02, 0.2
FIRST_SIGMOID_GAIN, LARGEST_SIGMOID_GAIN = 2.0, 3.0  # beyond these, a step of the weights would saturate it
LARGEST_REGAIN = 10.0  # the factor by which a gain may change at once
LARGEST_INPUT = 1e150  # whose square can be taken
SHAKE = 0.5  # of a control's scale


def _alike(policy: Policy, values: Array) -> Array:
    """One for each control, and the same for those that one row of the output layer gives."""
    network = policy.network
    return pooled(values, network.output_rows(policy.control_dim)) if network.exchanges_inputs else values


def starting_map(policy: Policy, control: Array, scales: Array, clipped: bool = False) -> OutputMap:
    """Outputs of zero give `control`, and an output of one moves it by about its scale.

    A `clipped` map can meet the bounds exactly, and has no slope beyond them.
    """
    low, high = policy.outputs.low, policy.outputs.high
    control, scales = (_alike(policy, values) for values in (control, scales))
    if clipped:
        return replace(OutputMap.clipping(low, high), offset=control, scale=scales)
    near_low = np.where(control - low < NEAR * scales, low, -np.inf)
    near_high = np.where(high - control < NEAR * scales, high, np.inf)
    unit = OutputMap.within(near_low, near_high, policy.network.output)
    two_sided, free = unit.maps == controls.SIGMOID, unit.maps == controls.IDENTITY
    scale, offset = np.where(two_sided, unit.scale, unit.scale * scales), np.where(free, control, unit.offset)
    with np.errstate(all="ignore"):
        mapped = (control - offset) / scale
        inside = np.clip(np.nan_to_num(mapped), SIGMOID_MARGIN, 1 - SIGMOID_MARGIN)
        mapped = np.where(two_sided, inside, np.maximum(mapped, ONE_SIDED_MARGIN))
        shift = np.choose(unit.maps, [0.0, np.log(np.expm1(mapped)), np.log(mapped / (1 - mapped)), mapped])
        gain = np.where(two_sided, np.minimum(scales / (scale * mapped * (1 - mapped)), FIRST_SIGMOID_GAIN), 1.0)
    return OutputMap(unit.maps, offset, scale, np.nan_to_num(gain, nan=1.0), shift, low, high)


def _columns(values: Array) -> Array:
    """From (paths, steps, size), a column for each component. Unless each is contiguous, NumPy is slow to sum them."""
    paths, steps, size = values.shape
    return np.asfortranarray(values.reshape(paths * steps, size))


def _standardiser(policy: Policy, paths: Recording) -> Standardiser:
    """For the observations on these paths."""
    seen = _columns(paths.inputs) / policy.inputs.inverse_scale + policy.inputs.centre
    if not (usable := (abs(seen) < LARGEST_INPUT).all(axis=1)).all():
        seen = seen[usable]
    return Standardiser.of(seen, fallback=1 / policy.inputs.inverse_scale) if len(seen) else policy.inputs


def initialise_scaling(pilot: Pilot, policy: Policy, control: Array, scales: Array, clipped: bool = False) -> Policy:
    """A fresh policy made to start at `control`, with standardised inputs and outputs."""
    policy = replace(policy, outputs=starting_map(policy, control, scales, clipped))
    # Shake the control through the clock, so that inputs which follow it show their range too.
    weights, clock = policy.flat_weights(), generator(pilot.seed, "shake").standard_normal(len(policy.clock))
    policy.layout.output_column(weights, policy.layout.clock)[...] = SHAKE
    shaken = replace(policy.with_weights(weights), clock=clock)
    return replace(policy, inputs=_standardiser(policy, pilot.record(shaken)))


def _with_inputs(policy: Policy, inputs: Standardiser) -> Policy:
    """The same function of the observation, through another standardiser."""
    layout, before, changed = policy.layout, policy.inputs, policy.with_weights(policy.flat_weights())
    if policy.network.family == "composed":  # nothing says which of its columns read what, so it keeps its own
        return changed
    shift, factor = before(inputs.centre), before.inverse_scale / inputs.inverse_scale
    # For each row of the frame up to the clock's, which observed value it holds, or -1.
    window = np.arange(layout.cell.window) % max(policy.windowed, 1)
    held = np.concatenate([np.full(layout.cell.carry - len(window), -1), window, np.arange(len(inputs))])
    for matrix in layout.matrices:
        weights, read = changed.weights[matrix.name], held[matrix.source : matrix.source + matrix.cols]
        if len(columns := np.flatnonzero(read >= 0)):
            weights[:, layout.one - matrix.source] += weights[:, columns] @ shift[read[columns]]
            weights[:, columns] *= factor[read[columns]]
    for start in layout.trend_starts:
        weights = changed.weights["output"][:, start - layout.output.source :]
        weights[:, len(inputs) + 1] += weights[:, : len(inputs)] @ shift
        weights[:, : len(inputs)] *= factor
    return replace(changed, inputs=inputs)


def restandardise(pilot: Pilot, policy: Policy) -> Policy:
    """The same function, with inputs and outputs standardised on the paths that it now produces."""
    paths, outputs = pilot.record(policy), policy.outputs
    with np.errstate(all="ignore"):
        applied = _columns(paths.u)
        mapped = (applied.mean(axis=0) - outputs.offset) / outputs.scale
        slope = abs(outputs.scale) * np.choose(outputs.maps, [1.0, -np.expm1(-mapped), mapped * (1 - mapped), 1.0])
        wanted = np.nan_to_num(applied.std(axis=0) / (slope * outputs.gain), nan=1.0)
    most = np.where(outputs.maps == controls.SIGMOID, LARGEST_SIGMOID_GAIN / outputs.gain, LARGEST_REGAIN)
    factor = np.clip(_alike(policy, wanted), 1 / LARGEST_REGAIN, most)
    changed = _with_inputs(policy, _standardiser(policy, paths)).with_outputs(gain=outputs.gain * factor)
    _, first = np.unique(policy.network.output_rows(len(factor)), return_index=True)
    changed.weights["output"] /= factor[first, None]
    return changed


def held_at(policy: Policy, control: Array) -> Policy:
    """The same network, made to give exactly this control."""
    outputs = starting_map(policy, control, np.ones(len(control)), clipped=True)
    return replace(policy, outputs=outputs, weights=policy.weights | {"output": 0 * policy.weights["output"]})
