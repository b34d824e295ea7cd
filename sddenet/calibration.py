"""Finding a problem's own units from pilot rollouts, so that one recipe serves every problem.

Pilots run in float64 on one CPU thread, so their outcome is the same wherever training then runs.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .checks import Array
from .divergence import REMEDY, DivergenceError, explain
from .engine import new_engine
from .engine.base import Recording
from .engine.device import Device
from .evaluation import Trial
from .kernels import controls
from .model import Model
from .networks import MLP
from .policy import Policy, constant_policy, output_maps
from .risk import Risk
from .sampling import Sampler, generator

NEAR = 20.0  # a bound further off than this many of a control's scales only clips it


class Pilot:
    def __init__(self, model: Model, seed: int, risk: Risk | None, poll: Callable[[], None] = lambda: None) -> None:
        self.model, self.seed, self.risk, self.poll = model, seed, risk, poll
        self.device, self.sampler = Device("cpu", "", 1), Sampler(model, seed, "pilot", "float64", paired=True)
        size = model.steps * (model.n + model.m)
        self.paths = 64 * int(np.clip(2**17 // (64 * size), 1, 16))
        self.trial = Trial(model, self.sampler, self.paths, self.device, risk, poll=poll)
        self.engine = new_engine(model, constant_policy(model), self.device, "float64", self.paths, training=True)

    def _losses(self, control: Array) -> Array:
        self.engine.weights[1::2] = control
        return self.trial.losses(self.trial.run(self.engine))

    def _loss(self, control: Array) -> float:
        loss = float(self._losses(control).mean())
        return loss if math.isfinite(loss) else math.inf

    def _start(self) -> Array:
        """A control with a finite loss: zero, the middle of the bounds, or the best distance from a bound."""
        low, high = self.model.low, self.model.high
        inside = (low < 0) & (high > 0)
        start = np.select([inside, np.isfinite(low + high), np.isfinite(low)], [0.0, (low + high) / 2, low], high)
        inwards = np.where(np.isfinite(low) | inside, 1.0, -1.0)
        for moving in ~inside & ~np.isfinite(low + high), np.ones(len(low), bool):
            candidates = [np.clip(start + moving * inwards * 10.0**power, low, high) for power in range(-9, 10)]
            best = min(candidates if moving.any() else [start], key=self._loss)
            if math.isfinite(self._loss(best)):
                return best
        self._losses(start)
        cause = explain(self.engine, self.sampler, range(self.paths))
        raise DivergenceError(f"No constant control keeps every path finite. Under u = {start}, {cause}. {REMEDY}")

    def _scales(self, control: Array, guess: Array | None = None) -> Array:
        """For each component, the change at which the loss's curvature matches its pathwise slope.

        On a quadratic, that is the typical distance to one path's own optimum. It moves with the
        control's units and ignores the cost's. It is zero where the loss shows no slope.
        """
        base, scales, size = self._losses(control), np.zeros(len(control)), 1.0
        floor = 1e-11 * np.abs(base).mean()
        for j, unit in enumerate(np.eye(len(control))):
            room = self.model.high[j] - control[j], self.model.low[j] - control[j]
            direction, most = unit * np.sign(max(room, key=abs)), min(max(map(abs, room)) / 2, 1e12)
            size, verdicts = min((guess[j] if guess is not None and guess[j] else size) / 4, most), set()
            while 1e-12 < size <= most:
                near, far = (self._losses(control + i * size * direction) - base for i in (1, 2))
                curve, slope = (math.sqrt(np.mean(part**2)) for part in (far / 2 - near, 2 * near - far / 2))
                too_large = not (6 * curve <= slope + floor and math.isfinite(slope))
                scales[j] = scales[j] if too_large else 4 * size * (slope > floor)
                verdicts.add(too_large)
                if len(verdicts) == 2:
                    break
                size *= 1 / 3 if too_large else 3
            scales[j] *= scales[j] < 1e11  # a loss without curvature shows no scale
            size = scales[j] or 1.0
        return scales

    def _slope(self, control: Array) -> Array:
        if self.risk:
            objective = self.trial.run(self.engine)[0]
            self.engine.set_risk(self.risk.kind, self.risk.slope, self.risk.level(self.model.sign * objective))
        return np.asarray(self.engine.gradient(self.sampler, range(self.paths))[0][1::2] / self.paths)

    def _descend(self, control: Array, scales: Array) -> Array:
        """BFGS with backtracking, which steps back from paths that are not finite and keeps to the bounds."""
        low, high = self.model.low, self.model.high
        loss, slope = self._loss(control), self._slope(control) * scales
        inverse = np.eye(len(control)) / (np.linalg.norm(slope) or 1.0)
        for _ in range(30):
            free = ~(((control <= low) & (slope > 0)) | ((control >= high) & (slope < 0)))
            step = -(inverse @ (slope * free)) * free
            while np.abs(step).max() > 1e-4:
                moved = np.clip(control + step * scales, low, high)
                if (new_loss := self._loss(moved)) < loss:
                    break
                step /= 4
            else:
                break
            new_slope = self._slope(moved) * scales
            step, change = (moved - control) / scales, new_slope - slope
            if step @ change > 0:
                turn = np.eye(len(control)) - np.outer(step, change) / (step @ change)
                inverse = turn @ inverse @ turn.T + np.outer(step, step) / (step @ change)
            else:
                inverse *= 3
            control, loss, slope = moved, new_loss, new_slope
        return control

    def best_constant(self) -> tuple[Array, Array]:
        """The best constant control, and the scale on which each component is worth varying."""
        with np.errstate(all="ignore"):
            start = self._start()
            first = self._scales(start)
            control = self._descend(start, np.where(first > 0, first, np.where(start != 0, abs(start), 1.0)))
            distance = np.minimum(abs(control), np.minimum(control - self.model.low, self.model.high - control))
            scales = np.maximum(self._scales(control, first), distance / 2)
        return control, np.select([scales > 0, first > 0], [scales, first], 1.0)

    def record(self, policy: Any) -> Recording:
        engine = new_engine(self.model, policy, self.device, "float64", self.paths)
        engine.poll = self.poll
        return engine.record(self.sampler, range(min(self.paths, 256)))

    def aim(self, policy: Policy, control: Array, scales: Array) -> Policy:
        """A fresh policy made to start at `control`, with standardised inputs and outputs."""
        below, above = control - policy.low, policy.high - control
        near = (
            np.where(below < NEAR * scales, policy.low, -np.inf),
            np.where(above < NEAR * scales, policy.high, np.inf),
        )
        maps, offset, scale = output_maps(*near, policy.network.output)
        both, free = maps == controls.SIGMOID, maps == controls.IDENTITY
        scale, offset = np.where(both, scale, scale * scales), np.where(free, control, offset)
        with np.errstate(all="ignore"):
            level = (control - offset) / scale  # start a little inside a bound, where the map has some slope
            level = np.where(both, np.clip(np.nan_to_num(level), 0.02, 0.98), np.maximum(level, 0.2))
            inverses = [0.0, np.log(np.expm1(level)), np.log(level / (1 - level)), level]
            gain = np.where(both, np.minimum(scales / (scale * level * (1 - level)), 2.0), 1.0)
        policy = dataclasses.replace(
            policy,
            maps=maps,
            offset=offset,
            scale=scale,
            gain=np.nan_to_num(gain, nan=1.0),
            shift=np.choose(maps, inverses),
        )
        # Shake the control through the clock, so that inputs which follow it show their range too.
        output = policy.shape.layers[-1]
        shaken = policy.with_weights(policy.flat_weights())
        shaken.clock = generator(self.seed, "shake").standard_normal(len(policy.clock))
        shaken.weights["output"][:, policy.shape.carry + len(policy.centre) - output.source] = 0.5
        centre, spread = _moments(policy, self.record(shaken))
        return dataclasses.replace(policy, centre=centre, spread=spread)

    def restandardise(self, policy: Policy) -> Policy:
        """The same function, with inputs and outputs standardised on the paths that it now produces."""
        paths, shape = self.record(policy), policy.shape
        centre, spread = _moments(policy, paths)
        changed = dataclasses.replace(policy.with_weights(policy.flat_weights()), centre=centre, spread=spread)
        window = (
            np.arange(shape.carry) % max(policy.windowed, 1)
            if isinstance(policy.network, MLP)
            else np.full(shape.carry, -1)
        )
        features = np.concatenate([window, np.arange(len(centre))])  # of the rows up to the clock's
        for layer in shape.layers:
            weights, read = changed.weights[layer.name], features[layer.source : layer.source + layer.cols]
            columns = np.flatnonzero(read >= 0)
            if len(columns):
                weights[:, len(features) + 1 - layer.source] += (
                    weights[:, columns] @ ((centre - policy.centre) * policy.spread)[read[columns]]
                )
                weights[:, columns] *= (policy.spread / spread)[read[columns]]
        with np.errstate(all="ignore"):
            level = (paths.u.mean(axis=(0, 1)) - policy.offset) / policy.scale
            slope = abs(policy.scale) * np.choose(policy.maps, [1.0, -np.expm1(-level), level * (1 - level), 1.0])
            wanted = np.nan_to_num(paths.u.std(axis=(0, 1)) / (slope * policy.gain), nan=1.0)
        factor = np.clip(wanted, 0.1, np.where(policy.maps == controls.SIGMOID, 3.0 / policy.gain, 10.0))
        changed.gain = policy.gain * factor
        changed.weights["output"] /= factor[:, None]
        return changed


def _moments(policy: Policy, paths: Recording) -> tuple[Array, Array]:
    """The centre and spread that would standardise the observations on these paths."""
    seen = paths.inputs.reshape(math.prod(paths.inputs.shape[:2]), -1) / policy.spread + policy.centre
    seen = seen[np.isfinite(seen).all(axis=1)]
    if not len(seen):
        return policy.centre, policy.spread
    centre, deviation = seen.mean(axis=0), seen.std(axis=0)
    size = np.where(deviation > 1e-6 * abs(centre), deviation, abs(centre))
    return centre, 1 / np.where(size > 0, size, 1 / policy.spread)
