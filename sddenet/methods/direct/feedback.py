"""Whether the gradient should pass through what the policy observes.

At the optimum, the policy's reaction to the state adds nothing to the gradient's mean. Where the policy is steep, as
beside a jump or when it switches between bounds, it adds most of the noise.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sddenet.evaluation.scorer import Scorer
from sddenet.optimisers.schedule import SHORT_ROUND
from sddenet.policies.policy import Policy

from .workshop import Workshop

NUDGES = 1e-6, 0.1  # of each output, whose unit is its control's scale
PATHS = 256
CHAOTIC = 4.0  # the first's effect on the paths' losses over the second's, for each unit of nudge


def with_feedback(workshop: Workshop, feedback: bool) -> Workshop:
    return replace(workshop, softness=replace(workshop.softness, feedback=feedback), name="feedback")


def is_chaotic(workshop: Workshop, policy: Policy) -> bool:
    """Whether the paths' own slopes are far wilder than what a real change of the policy does to them."""
    pilot = workshop.pilot
    scorer = Scorer(pilot.model, pilot.sampler, min(PATHS, pilot.paths), workshop.device, poll=workshop.poll)
    engine, losses = scorer.engine(policy), []
    for nudge in 0.0, *NUDGES:
        engine.weights[...] = policy.flat_weights()
        policy.layout.output_column(engine.weights, policy.layout.one)[...] += nudge
        losses.append(scorer.losses(scorer.run(engine)))
    with np.errstate(all="ignore"):
        slight, real = (
            np.linalg.norm(loss - losses[0]) / nudge for loss, nudge in zip(losses[1:], NUDGES, strict=True)
        )
    return bool(slight > CHAOTIC * real)


def compared(workshop: Workshop, policy: Policy, *others: Policy) -> tuple[Policy, bool]:
    """The policy after a short descent, and whether that had feedback, which it has only if that clearly helps.

    `others` were trained without.
    """
    without, full = (with_feedback(workshop, feedback).trained(policy, SHORT_ROUND) for feedback in (False, True))
    without = min([without, *others], key=workshop.loss)
    return (full, True) if workshop.is_worse(without, workshop.losses(full)) else (without, False)
