"""Optimisers, and the schedule of their learning rates."""

from typing import NamedTuple

from .adam import clipped_adam
from .base import NewOptimiser
from .soap import Soap


class Choice(NamedTuple):
    new: NewOptimiser
    pace: float  # its learning rate, as a multiple of the schedule's


OPTIMISERS = {"soap": Choice(Soap, 2.0), "adam": Choice(clipped_adam, 1.0)}
