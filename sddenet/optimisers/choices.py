"""The optimisers that `train` offers."""

from __future__ import annotations

from typing import NamedTuple

from .adam import clipped_adam
from .base import NewOptimiser
from .soap import Soap


class Choice(NamedTuple):
    new: NewOptimiser
    pace: float  # its learning rate, as a multiple of the schedule's


OPTIMISERS = {"adam": Choice(clipped_adam, 1.0), "soap": Choice(Soap, 2.0)}
