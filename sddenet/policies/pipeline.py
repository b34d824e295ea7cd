"""What a network is told about the lags of the control: what is still on its way, and when it gets too late."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sddenet.support.checks import Array
from sddenet.tracing.terms import Term, unique

# What the lags together add to the clock, where the whole horizon takes 1: a jump, and a haste that leads up to it.
JUMP, HASTE = 0.5, 0.4
HASTE_LENGTH = 0.1  # of the horizon


def _control_lags(terms: Sequence[Term]) -> list[Term]:
    """Those of a fixed length, and of more than one step."""
    return [term for term in terms if (term.signal, term.kind) == ("u", "lag") and not term.delay and term.steps > 1]


def on_their_way(terms: Sequence[Term]) -> list[Term]:
    """The control's integral over each of its lags, unless the terms have a sum of past controls already."""
    if any(term.signal == "u" and term.kind != "lag" for term in terms):
        return []
    return unique(replace(lag, kind="memory") for lag in _control_lags(terms))


def progress(steps: int, terms: Sequence[Term]) -> Array:
    """The share of the horizon that has passed before each step, as a clock should count it.

    From one lag before the horizon on, a control comes too late to act through that lag. So the best gains change fast
    up to then, and jump. A network learns that only slowly from a clock that runs evenly.
    """
    k, lags = np.arange(steps), {lag.steps for lag in _control_lags(terms) if lag.steps < steps}
    passed = k / steps
    for lag in sorted(lags):
        early = np.maximum(steps - 1 - lag - k, 0) / steps
        passed += (JUMP * (k >= steps - lag) + HASTE * np.exp(-early / HASTE_LENGTH)) / len(lags)
    return np.asarray(passed / (1 + JUMP + HASTE) if lags else passed)
