"""Watching a descent on fixed validation paths, and judging its rounds."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sddenet.engine.base import Engine, Scores
from sddenet.evaluation.intervals import mean_and_error
from sddenet.evaluation.scorer import Scorer
from sddenet.methods.method import Context
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.optimisers.schedule import SHORT_ROUND, worthwhile_share
from sddenet.policies.policy import Policy
from sddenet.results.result import CurvePoint
from sddenet.support.checks import Array

from .settings import Settings
from .tailoring import judged_on

log = logging.getLogger("sddenet")

CURVE_PATHS, PRESET_CURVE_PATHS = 512, 256
ROUND_PATHS, MOST_ROUND_PATHS = 2048, 2**17  # for judging a round, the first per SHORT_ROUND iterations
RETRIAL = 4  # times the paths
CLEAR = 3.0  # standard errors
FAR = 0.2  # of the spread of the paths' losses
NORMAL_RANGE = 3.3  # standard deviations between the quantiles at 5% and 95%
# Shares of the gain so far or of the loss, whichever is less. A thousand more iterations must promise the first, or on
# a problem that has proved hard, the second. A run at its longest has levelled off if a round promises under the third.
SETTLED, SETTLED_HARD, IMMATERIAL = 3e-5, 2e-4, 3e-3
FALLS = 1.5, 3.5  # from one round's gain to the next one's: the least and the most that are counted on
PRESET_GAIN = 1e-4  # of the spread or the whole gain: less in the last quarter counts as level


class Judgement(NamedTuple):
    levelled_off: bool | None  # None if the round neither gained nor showed that there is nothing to gain
    worse: bool  # significantly, than the best round before
    sure_gain: float = 0.0  # the gain less its error
    noisy: bool = False  # whether its error matters, and its gain is not clearly beyond that
    far: bool = False  # whether its gain was so large that the policy must still be far from the best


class Round(NamedTuple):
    effort: float  # its iterations, times its multiple of the batch
    hard: bool  # whether the problem has proved so
    may_end: bool  # whether the run would end if it had levelled off
    last: bool  # of all that an automatic run may have
    earlier_gain: float = 0.0  # the sure gain of the round before


def spread_of(losses: Array, start_loss: float) -> float:
    """The scale that gains are measured on: that of the paths' losses, or without noise, the gain so far."""
    low, high = np.quantile(losses, [0.05, 0.95])
    return float(high - low) / NORMAL_RANGE or float(np.nan_to_num(start_loss - losses.mean(), posinf=0.0))


def _least_promise(losses: Array, tilts: Array | None, start_loss: float, round_: Round) -> float:
    """What another round must be likely to gain. What known parameters explain is no part of the losses' spread."""
    if tilts is not None:
        tilts = tilts - tilts.mean(axis=0)
        losses = losses - tilts @ np.linalg.lstsq(tilts.T @ tilts, tilts.T @ losses)[0]
    share = IMMATERIAL if round_.last else (SETTLED_HARD if round_.hard else SETTLED) * math.sqrt(round_.effort / 1000)
    stake = min(start_loss - losses.mean(), abs(losses.mean()))
    return float(max(share * stake, worthwhile_share(round_.effort, round_.hard) * spread_of(losses, start_loss)))


def promise_of(gain: float, error: float, round_: Round) -> float:
    """What going on may bring: half as much again, or after a clear gain, the rest of a geometric series."""
    if round_.hard or gain <= CLEAR * error or round_.earlier_gain <= 0:
        return max(gain, 0) / 2
    return gain / (float(np.clip(round_.earlier_gain / gain, *FALLS)) - 1)


class Validation:
    def __init__(self, model: Model, settings: Settings, context: Context) -> None:
        self.model, self.settings, self.context = model, settings, context
        own = settings.preset is None
        self.sampler = Sampler(model, settings.seed, "validation", settings.dtype, paired=own, even=own)
        self.curve = self.scorer(PRESET_CURVE_PATHS if settings.preset else CURVE_PATHS)

    def scorer(self, paths: int) -> Scorer:
        context = self.context
        return Scorer(self.model, self.sampler, paths, context.device, self.settings.risk, context.ranks, context.poll)

    def point(self, iteration: int, scores: Scores) -> CurvePoint:
        with np.errstate(all="ignore"):
            objective = self.model.sign * self.curve.costs(scores).mean()
            return CurvePoint(iteration, self.context.clock(), float(objective), float(scores.penalty.mean()))

    def _losses(self, policies: Sequence[Policy], paths: int) -> tuple[list[Array], Array | None]:
        """Each policy's, and the paths' tilts."""
        scorer, context = self.scorer(paths), self.context
        if (model := judged_on(self.model)) is not self.model:
            policies = [policy.on(model) for policy in policies]
            sampler = Sampler(model, *self.sampler.key, self.sampler.dtype, paired=True, even=True)
            scorer = Scorer(model, sampler, paths // 4, context.device, scorer.risk, context.ranks, context.poll)
        return [scorer.capped_losses(scores) for scores in scorer.run_all(policies)], scorer.tilts()

    def judge_round(self, before: Policy, after: Policy, start_loss: float, round_: Round) -> Judgement:
        """If only the comparison's own error calls for another round, it is first made again on more paths."""
        fewest = ROUND_PATHS * math.ceil(round_.effort / SHORT_ROUND)
        for paths in min(fewest, MOST_ROUND_PATHS), min(RETRIAL * fewest, MOST_ROUND_PATHS):
            (earlier, losses), tilts = self._losses([before, after], paths)
            if not (np.isfinite(earlier).all() and np.isfinite(losses).all()):
                return Judgement(False if np.isfinite(losses).all() else None, worse=bool(np.isfinite(earlier).all()))
            gain, error = mean_and_error(earlier - losses, group=self.sampler.group)
            log.debug("A round gained %.3g ± %.2g, to %.7g", gain, error, losses.mean())
            worse, least = gain < -2 * error, _least_promise(losses, tilts, start_loss, round_)
            promise = -gain if worse else promise_of(gain, error, round_)
            noisy = error > least and gain < CLEAR * error
            far = gain > FAR * spread_of(losses, start_loss)
            if promise + error / 2 <= least:  # a large error means that the policy is still moving
                return Judgement(True, worse, gain - error, noisy, far)
            if not round_.may_end or promise - error / 2 > least or error / 2 > least * RETRIAL**0.5:
                break
        return Judgement(False if gain > 2 * error else None, worse, gain - error, noisy, far)

    def judge_curve(self, points: Sequence[CurvePoint], engine: Engine) -> Judgement:
        """A preset ends on its last weights, and its curve says whether it was still gaining."""
        losses = np.array([self.model.sign * point.objective + point.penalty for point in points])
        quarter = max(len(losses) // 4, 1)
        gain = losses[-2 * quarter : -quarter].mean() - losses[-quarter:].mean()
        spread = self.curve.losses(self.curve.run(engine)).std()
        return Judgement(bool(gain <= PRESET_GAIN * max(spread, abs(losses[0] - losses[-1]))), worse=False)
