"""The problem as training sees it: the same values, with slopes on its jumps and on a stiff penalty's kink.

Slopes narrow as the *sharpness* goes from 0 to 1. Their widths follow the margins on the policy's own paths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sddenet.methods.pilot import Pilot
from sddenet.model.traced import Model
from sddenet.model.variants import jumps_of, variant
from sddenet.policies.policy import Policy, constant_policy
from sddenet.support.checks import Array
from sddenet.tracing.graph import Graph, Node
from sddenet.tracing.interpret import values_on_paths
from sddenet.tracing.slopes import Slope, hinge_of, margin, with_jump_slopes, with_soft_hinge

from .tailoring import jump_shares, learned_steps

# A jump's slope takes in this share of the paths' margins, at sharpness 0 and 1.
JUMP_SHARES = 0.1, 0.003
WIDEST = 10.0  # times that share, of the margins' size, so that a jump far from every path fades out
HINGE_WIDTHS = 0.01, 1e-5  # of the margins' size
RIDING = 0.5  # a penalty is stiff if this share of the paths comes within the first of those widths
FEWEST_MARGINS = 8  # that a quantile is read from; below that, their density counts as even
MEASURED_STEPS = 40


def _between(ends: tuple[float, float], sharpness: float) -> float:
    return float(ends[0] * (ends[1] / ends[0]) ** sharpness)


def _size(margins: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(np.where(np.isfinite(margins), margins, 0.0) ** 2, axis=0)))


def _near(margins: Array, share: float) -> float:
    """The distance from zero within which this share of one component's margins lies."""
    distances = abs(margins[np.isfinite(margins) & (margins != 0)])
    if not len(distances):
        return math.inf
    readable = min(max(share, FEWEST_MARGINS / len(distances)), 1.0)
    return float(np.quantile(distances, readable)) * share / readable


@dataclass(frozen=True)
class Softness:
    """How a model is smoothed. The arrays run over the components of its jumps, or of its constraint."""

    sizes: Array = field(default_factory=lambda: np.zeros(0))  # of the margins at the start, which no path can shrink
    widths: Array = field(default_factory=lambda: np.zeros(0))
    weights: Array = field(default_factory=lambda: np.zeros(0))
    hinge_widths: Array | None = None  # None leaves the penalty alone
    feedback: bool = True  # whether the gradient passes through what the policy observes

    @property
    def applies(self) -> bool:
        return bool(len(self.widths)) or self.hinge_widths is not None


class Smoother:
    def __init__(self, model: Model) -> None:
        self.model, (self.jumps, self.equalities) = model, jumps_of(model)
        self.hinges = [hinge_of(graph.outputs[1]) if model.penalty else None for graph in (model.step, model.terminal)]

    def _measured(
        self, nodes: Sequence[Node], final: Sequence[bool], pilot: Pilot, policy: Policy | Graph
    ) -> list[Array]:
        """Each node's values, (steps, paths, size), or for those of the terminal cost, at the horizon alone."""
        steps, leaves = pilot.model.steps, pilot.leaves(policy)
        sampled = np.unique(np.linspace(0, steps - 1, MEASURED_STEPS).astype(int))
        with np.errstate(all="ignore"):
            return [
                np.stack(
                    [
                        values_on_paths(node, k, partial(leaves, k), pilot.model.population)
                        for k in ([steps] if last else sampled)
                    ]
                )
                for node, last in zip(nodes, final, strict=True)
            ]

    def margins(self, pilot: Pilot, policy: Policy | Graph) -> list[Array]:
        """Of each component of each jump, as a flat sample."""
        final = [node in self.model.terminal.nodes for node in self.jumps]
        measured = self._measured([margin(node) for node in self.jumps], final, pilot, policy)
        return [column for values in measured for column in values.reshape(-1, values.shape[-1]).T]

    def _shortfalls(self, pilot: Pilot, policy: Policy | Graph) -> Array | None:
        """Minus the constraint's margins, (times, paths, size), from the first step on."""
        if self.hinges[0] is None or self.hinges[1] is None:
            return None
        during, at_end = self._measured([self.hinges[0].args[0], self.hinges[1].args[0]], [False, True], pilot, policy)
        return np.concatenate([during[1:], at_end])

    def is_stiff(self, pilot: Pilot, policy: Policy) -> bool:
        """Whether most paths ride on the constraint or break it."""
        if (shortfalls := self._shortfalls(pilot, policy)) is None:
            return False
        reach = HINGE_WIDTHS[0] * _size(shortfalls.reshape(-1, shortfalls.shape[-1]))
        return bool(np.mean((shortfalls > -reach).any(axis=(0, 2))) > RIDING)

    def needs_exact_bounds(self, pilot: Pilot) -> bool:
        """Whether a jump lies on a bound of the control, as with a fee for any order, where a smooth map never gets."""
        model = self.model
        for bound in (model.low, model.high) if self.jumps else ():
            if np.isfinite(bound).any():
                margins = self.margins(pilot, constant_policy(pilot.model, np.where(np.isfinite(bound), bound, 0.0)))
                if any(not column.any() for column in margins):
                    return True
        return False

    def sharpened(self, before: Softness, pilot: Pilot, policy: Policy | Graph, sharpness: float) -> Softness:
        softness = before
        if self.jumps:
            margins = self.margins(pilot, policy)
            sizes = np.array([_size(column) for column in margins])
            first = before.sizes if len(before.sizes) else sizes
            by_jump = [_between(jump_shares(self.model, node, JUMP_SHARES), sharpness) for node in self.jumps]
            shares = np.repeat(by_jump, [node.size for node in self.jumps])
            widths = np.minimum(list(map(_near, margins, shares)), WIDEST * shares * np.maximum(first, sizes))
            # Paths that rest on a jump feel no slope, so those beside it stand in for both sides.
            one_sided = [(column == 0).any() and not (column.min() < 0 < column.max()) for column in margins]
            softness = replace(
                softness, sizes=first, widths=np.where(widths > 0, widths, 1.0), weights=1.0 + np.array(one_sided)
            )
        if before.hinge_widths is not None and (shortfalls := self._shortfalls(pilot, policy)) is not None:
            sizes = _size(shortfalls.reshape(-1, shortfalls.shape[-1]))
            softness = replace(
                softness, hinge_widths=_between(HINGE_WIDTHS, sharpness) * np.where(sizes > 0, sizes, 1.0)
            )
        return softness

    def smoothed(self, model: Model, softness: Softness) -> Model:
        """`model` is the smoother's own, or a variant with the same equations."""
        graphs = [model.step, model.terminal]
        if len(softness.widths):
            ends = np.cumsum([node.size for node in self.jumps])[:-1]
            parts = map(Slope, np.split(softness.widths, ends), np.split(softness.weights, ends))
            slopes = dict(zip(self.jumps, parts, strict=True))
            graphs = [with_jump_slopes(graph, slopes) for graph in graphs]
        if (widths := softness.hinge_widths) is not None:
            graphs = [with_soft_hinge(graph, hinge_of(graph.outputs[1]), widths) for graph in graphs]
        return variant(
            model, step=graphs[0], terminal=graphs[1], feedback=softness.feedback, learned=learned_steps(model)
        )

    def require_control(self) -> None:
        """Refuse to train if not even a jump leads from the objective to the control."""
        ones = np.ones(sum(node.size for node in self.jumps))
        self.smoothed(self.model, Softness(ones, ones, ones)).require_control()
