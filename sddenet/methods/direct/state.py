"""What a checkpoint of a descent holds."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sddenet.policies.policy import Policy
from sddenet.support.checks import Array


@dataclass
class DescentState:
    """Beside the stepper's own state. These names are the file format."""

    best: Policy  # of the finished rounds
    good: Policy  # the latest that was finite on every validation path
    constant: Array  # the best constant control
    scales: Array | None = None  # of its components
    start_loss: float = math.nan
    iteration: int = 0
    reviewed: int = 0  # the iteration of the last review
    skipped: int = 0  # batches that were not finite, up to then
    retreats: int = 0
    setbacks: int = 0
    revived: int = 0
    levelled_off: bool | None = None
    sure_gain: float = 0.0  # the latest round's, less its error
    crawling: bool = False  # whether that fell only a little from the one before
    far: bool = False  # whether it was large
    noisy: bool = False  # whether the last rough round's gain was lost in the noise
    done: bool = False
    widened: bool = False  # whether float32 gave way to float64
    flat: bool = False  # whether the round's gradients have all been zero
    travel: float = math.inf  # the sum of its learning rates
    optimiser: str = "adam"
    gentle: bool = False  # whether the first round is Adam's, as SOAP's first steps can leave a start's valley
    even: bool = False  # whether the noise is, which it was not in format 1
    held: bool = False  # whether the best constant took the trained policy's place
