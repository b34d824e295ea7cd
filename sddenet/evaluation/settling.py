"""How long a stationary problem must be simulated for neither the start nor the end to count."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sddenet.engine import new_engine
from sddenet.engine.device import Device
from sddenet.model.sampling import Sampler
from sddenet.model.step import Rule
from sddenet.model.traced import LONGEST_RUN, Model
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

from .intervals import mean_and_error

FEWEST_STEPS = 48
REACHES = 9  # a window spans this many of the longest delay, so that its run-in spans three
FADED, FADING_STEPS = 12.0, 256  # discount × time that a first window covers, if that takes no more steps than these
FIRST_PROBE, LONGEST_PROBE = 2**10, 2**15  # steps; a problem that has not settled by the second is taken not to
PROBE_STEPS, FEWEST_PATHS, MOST_PATHS = 2**19, 64, 4096  # a probe's steps over all its paths, and its paths
SIGNIFICANT = 3.0  # standard errors
PRECISION = 5e-4  # of an estimate: a smaller change with the length does not matter
UNSETTLED = (
    "{} has not settled after {:,} steps: its objective still changes with the length. Under this policy it may have "
    "no steady state, or a cost that grows faster than the discount. If it is only slow, give it more `steps`."
)

FEWEST_PAIRS = 8  # of populations


class Window(NamedTuple):
    steps: int
    settled: bool


def first_steps(model: Model) -> int:
    """The problem's own, unless its delays or its discount evidently need more."""
    fading = math.ceil(FADED / (model.members.discount * model.h)) if model.members.discount else 0
    return min(max(model.steps, FEWEST_STEPS, REACHES * model.reach, min(fading, FADING_STEPS)), LONGEST_RUN)


def for_length(model: Model, policy: Policy | Rule) -> Policy | Rule:
    return policy.on(model) if isinstance(policy, Policy) else policy


class Probe(NamedTuple):
    """Compares each length with twice that, on the same paths."""

    seed: int
    device: Device
    history: Array | None = None  # that all paths share, in place of the problem's
    poll: Callable[[], None] = lambda: None

    def _losses(self, model: Model, policy: Policy | Rule, sampler: Sampler, paths: int) -> Array:
        engine = new_engine(model, for_length(model, policy), self.device.host, "float64", paths)
        engine.poll = self.poll
        scores = engine.scores(sampler, range(paths))
        return np.asarray(model.sign * scores.objective + scores.penalty)

    def is_enough(self, model: Model, policy: Policy | Rule, steps: int, precision: float) -> bool:
        """Paths that are not finite end the search, and are reported by whoever scores them."""
        short, long = model.over(steps), model.over(2 * steps)
        sampler = Sampler(long, self.seed, "settling", "float64", paired=True, history=self.history)
        paths = sampler.whole(int(np.clip(PROBE_STEPS // steps, FEWEST_PATHS, MOST_PATHS)) // 2 * 2, FEWEST_PAIRS)
        with np.errstate(all="ignore"):
            before, after = (self._losses(one, policy, sampler, paths) for one in (short, long))
            change, error = mean_and_error(after - before, sampler.bundle)
        return not abs(change) > max(SIGNIFICANT * error, precision * abs(after.mean()))

    def window(self, model: Model, policy: Policy | Rule, steps: int, longest: int, precision: float) -> Window:
        """From `steps` on, the first length that agrees with twice itself."""
        longest = min(longest, LONGEST_RUN // 2 + 1)
        while steps < longest:
            if self.is_enough(model, policy, steps, precision):
                return Window(steps, True)
            steps *= 2
        return Window(steps, False)

    def settled_steps(self, model: Model, policies: Sequence[Policy | Rule]) -> int:
        """A length that serves all these policies.

        It is twice the one that passed, since an estimate has more paths than a probe, and would see a smaller bias.
        """
        steps = first_steps(model.over(min(model.steps, FIRST_PROBE)))
        longest = max(LONGEST_PROBE, 2 * model.steps, 4 * steps)
        for policy in policies:
            steps, settled = self.window(model, policy, steps, longest, PRECISION)
            if not settled:
                warnings.warn(UNSETTLED.format(model.name, steps), RuntimeWarning, stacklevel=4)
                return steps
        return 2 * steps
