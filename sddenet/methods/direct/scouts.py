"""Scouts: linear feedback plus a curve in time, cheap enough to search for without gradients.

They look for what a descent from the best constant cannot reach, such as the far side of a ridge or a kink.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sddenet.engine.base import Scores
from sddenet.methods.calibration import initialise_scaling
from sddenet.methods.stepper import Stepper
from sddenet.model.variants import variant
from sddenet.optimisers.adam import clipped_adam
from sddenet.optimisers.evolution import evolved
from sddenet.policies.networks import MLP
from sddenet.policies.policy import Policy, new_policy
from sddenet.policies.scaling import OutputMap
from sddenet.support.checks import Array
from sddenet.tracing.array import join
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.slopes import as_traced

from .imitation import observation_of
from .workshop import Workshop

KNOTS = 4, 12  # of a coarse and a fine curve
CANDIDATES, PATHS = 96, 16  # of a generation
POLISH_ITERATIONS, POLISH_BATCH, POLISH_RATE = 80, 32, 0.04
COMPARED_PATHS = 256
RAYS, RAY_POINTS = 32, 8
BUMP = 0.01  # of a ray's range of losses without a penalty: a smaller rise parts no two valleys


class Orders(NamedTuple):
    """Where a scout starts and how far it looks, in units of the controls' reach."""

    push: float = 0.0
    curve: float = 0.0
    feedback: float = 0.0
    generations: int = 0


def _hats(steps: int, knots: int) -> Array:
    """(steps, knots): the weights of linear interpolation."""
    return np.asarray(np.maximum(1 - abs(np.linspace(0, knots - 1, steps)[:, None] - np.arange(knots)), 0))


def _is_one_valley(losses: Array, penalised: Array) -> bool:
    """Whether a ray's losses only fall towards their least, and only rise after it."""
    free = losses[~penalised]
    rises = np.diff(losses[np.argmin(losses) :])
    falls = np.diff(losses[: np.argmin(losses) + 1])
    return len(free) > 1 and bool(np.all(rises >= 0) and np.all(falls <= BUMP * np.ptp(free)))


class Scouts:
    """A scout is a flat vector of weights. It reads what `fresh`, the untrained network, would."""

    def __init__(self, workshop: Workshop, fresh: Policy, constant: Array, reach: Array) -> None:
        self.workshop, model, low, high = workshop, workshop.model, fresh.outputs.low, fresh.outputs.high
        inside = np.minimum(reach, (high - low) / 2) / 2
        centre = np.clip(constant, low + inside, high - inside)
        standardise = initialise_scaling(workshop.pilot, fresh, centre, reach).inputs
        hats = np.hstack([_hats(model.steps, min(knots, model.steps)) for knots in KNOTS])
        curves = as_traced(Node("constant", hats.shape[1], (), hats))
        self.features, self.observed = join([standardise(observation_of(model, fresh)), curves]), len(standardise)
        self.model = variant(model, observe=Graph([self.features.node]))
        outputs = replace(OutputMap.clipping(low, high), offset=centre, scale=reach)
        self.blank = replace(
            new_policy(self.model, MLP((), 0.0), False, workshop.rng(), knowing=False), outputs=outputs
        )
        self.blank = replace(self.blank, clock=0 * self.blank.clock)
        self.engine = workshop.engine_for_many(self.model, self.blank, "float64", CANDIDATES * PATHS)
        self.engine.poll, self._compared = workshop.poll, workshop.sampler("comparing", "float64")

    def _weights(self, feedback: float, curve: float, push: float) -> Array:
        row = np.full(self.features.size + 2, 0.0 if self.model.stationary else curve)
        row[: self.observed], row[-2:] = feedback / math.sqrt(max(self.observed, 1)), (0.0, push)
        return np.tile(row, self.model.m)

    def _evolved(self, orders: Orders, name: str) -> Array:
        mean, deviation = self._weights(0.0, 0.0, orders.push), self._weights(orders.feedback, orders.curve, 0.3)
        rng, sampler = self.workshop.rng(name), self.workshop.sampler(name, "float64")

        def losses_of(candidates: Array, generation: int) -> Array:
            scores = self.engine.scores_of_many(candidates, sampler, PATHS, generation)
            return np.asarray((self.model.sign * scores.objective + scores.penalty).mean(axis=1))

        return evolved(losses_of, mean, deviation, rng, orders.generations, CANDIDATES)

    def _polished(self, scout: Array, name: str) -> Array:
        workshop, pilot = self.workshop, self.workshop.pilot
        observe = self.model.observe
        if self.model.stationary:  # its pupil has no clock, so the curves must stay at zero
            observe = Graph([(self.features * (np.arange(self.features.size) < self.observed)).node])
        model = variant(workshop.smoothed(self.rule(scout)), observe=observe)
        sampler, policy = workshop.sampler(f"polishing {name}", "float64"), self.blank.with_weights(scout)
        stepper = Stepper(
            model, sampler, policy, pilot.scorer.device, POLISH_BATCH, clipped_adam, risk=pilot.risk, poll=workshop.poll
        )
        stepper.set_level(pilot.scorer)
        stepper.descend(POLISH_ITERATIONS, POLISH_RATE)
        return stepper.policy.flat_weights()

    def send(self, orders: Orders, name: str) -> Array:
        found = self._evolved(orders, name)
        both = np.stack([self._polished(found, name), found])
        return np.asarray(both[np.argmin(self.losses(both).mean(axis=1))])

    def holding(self, control: Array) -> Array:
        """The scout that gives this control throughout."""
        scout, outputs = self._weights(0.0, 0.0, 0.0), self.blank.outputs
        self.blank.layout.output_column(scout, self.blank.layout.one)[...] = (control - outputs.offset) / outputs.scale
        return scout

    def shows_one_valley(self) -> bool:
        """Whether the loss has one valley along each of some rays: pushes that last for part of the horizon."""
        rng, outputs, knots = self.workshop.rng("rays"), self.blank.outputs, min(KNOTS[-1], self.model.steps)
        rays = np.zeros((2, RAYS // 2, self.model.m, self.features.size + 2))
        for index, (ray, opposite) in enumerate(rays.swapaxes(0, 1)):
            first = rng.integers(knots) if index % 2 else 0
            window = (np.arange(knots) >= first) & (np.arange(knots) < first + math.ceil(knots * rng.random() ** 2))
            signs = rng.choice([-1.0, 1.0], self.model.m)
            for weights, sign in (ray, signs), (opposite, -signs):  # within the bounds, so that nothing is clipped
                push = np.clip(sign * outputs.scale, outputs.low - outputs.offset, outputs.high - outputs.offset)
                weights[:, -2 - knots : -2] = np.outer(push / outputs.scale, window)
        points = rays.reshape(RAYS, 1, -1) * np.linspace(0, 1, RAY_POINTS)[:, None]
        scores = self._scores(points.reshape(RAYS * RAY_POINTS, -1), PATHS)
        losses = self.workshop.pilot.scorer.losses_of_many(scores).mean(axis=1).reshape(RAYS, -1)
        penalised = (scores.penalty > 0).any(axis=1).reshape(RAYS, -1)
        with np.errstate(all="ignore"):
            return all(map(_is_one_valley, losses, penalised))

    def _scores(self, scouts: Array, paths: int) -> Scores:
        return self.engine.scores_of_many(scouts, self._compared, paths, 0)

    def losses(self, scouts: Array) -> Array:
        """(scouts, paths), and infinite where they are not finite."""
        return self.workshop.pilot.scorer.losses_of_many(self._scores(scouts, COMPARED_PATHS))

    def rule(self, scout: Array) -> Graph:
        outputs, weights = self.blank.outputs, self.blank.layout.split(scout)["output"]
        control = outputs.offset + outputs.scale * (weights[:, :-2] @ self.features + weights[:, -1])
        return Graph([np.clip(control, outputs.low, outputs.high).node])
