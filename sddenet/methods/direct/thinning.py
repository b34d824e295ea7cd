"""Training on smaller populations than the problem's own.

A policy runs on any number of members, and the best one for a few dozen is nearly the best for any more. A batch
then holds many draws of what the members share, which is where a gradient's noise comes from.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from sddenet.engine.device import Device
from sddenet.evaluation.intervals import mean_and_error
from sddenet.evaluation.scorer import Scorer
from sddenet.model.sampling import Sampler
from sddenet.model.sources import Sources
from sddenet.model.traced import Model
from sddenet.policies.policy import Policy

from .settings import Settings

FIRST_MEMBERS, GROWTH = 64, 8
FEWEST_PAIRS = 2  # of populations, in a batch
COMPARED, FEWEST_COMPARED, COMPARED_MEMBERS = 256, 8, 2**18  # the first, unless they would have more than the last
UNLIKE = 0.03  # of the loss. The policy's error is of the second order in this


def first_batch(paths: int, sampler: Sampler) -> int:
    return sampler.whole(paths, FEWEST_PAIRS * (2 - sampler.paired))


def thinned(model: Model, members: int) -> Model:
    return model.drawing_from(Sources(model.family, members)) if 0 < members < model.population else model


def members_from(model: Model, fewest: int) -> int:
    """So many, or if that is over half of them or the problem cannot draw them, all."""
    if 2 * fewest > model.population:
        return model.population
    try:
        Sampler(thinned(model, fewest), 0, "thinning", "float64").draws(0, fewest)
    except (TypeError, ValueError):
        return model.population
    return fewest


def misleads(
    model: Model, members: int, policy: Policy, settings: Settings, device: Device, poll: Callable[[], None]
) -> bool:
    """Whether the policy fares clearly otherwise among so few, as when a rare member matters to all."""
    few, whole = thinned(model, members), []
    for one in few, model:
        populations = max(min(COMPARED, COMPARED_MEMBERS // one.population), FEWEST_COMPARED)
        sampler = Sampler(one, settings.seed, "thinning", settings.dtype, paired=True, even=True)
        scorer = Scorer(one, sampler, populations * one.population, device, settings.risk, poll=poll)
        whole.append(mean_and_error(scorer.ranked_losses(scorer.run(scorer.engine(policy))), sampler.bundle))
    (thin, thin_error), (full, full_error) = whole
    return not abs(thin - full) - 2 * math.hypot(thin_error, full_error) <= UNLIKE * max(abs(thin), abs(full))
