"""Whether float32 can resolve a problem."""

from __future__ import annotations

import numpy as np

from sddenet.policies.policy import Policy

from .pilot import Pilot

NUDGE = 0.1  # of each output, whose unit is its control's scale
TOLERANCE = 0.01  # of the nudge's effect on a path's loss
NEGLIGIBLE = 1e-4  # of the spread of the losses: no effect that small matters
SAFE_SIZES = 1e-18, 1e18  # of an effect whose square float32 can hold


def needs_float64(pilot: Pilot, policy: Policy) -> bool:
    """Whether float32 gets wrong what a small change of the control does to the typical path's loss."""
    weights = policy.flat_weights()
    policy.layout.output_column(weights, policy.layout.one)[...] += NUDGE
    losses = {}
    for dtype, scorer in pilot.in_each_precision.items():
        engine = scorer.engine(policy)
        before = scorer.losses(scorer.run(engine))
        with np.errstate(over="ignore"):
            engine.weights[...] = weights
        losses[dtype] = before, scorer.losses(scorer.run(engine))
    with np.errstate(all="ignore"):
        rough, effect = (np.subtract(*losses[dtype]) for dtype in ("float32", "float64"))
        if not (usable := np.isfinite(effect)).any():
            return False
        error = np.median(np.nan_to_num(abs(rough - effect)[usable], nan=np.inf, posinf=np.inf))
        size, spread = np.median(abs(effect[usable])), losses["float64"][0][usable].std()
    return bool(error > TOLERANCE * size + NEGLIGIBLE * spread or (size and not SAFE_SIZES[0] < size < SAFE_SIZES[1]))
