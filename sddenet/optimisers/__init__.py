"""Optimisers, and the schedule of their learning rates."""

from functools import partial
from typing import NamedTuple

from .adam import clipped_adam
from .base import NewOptimiser
from .soap import Soap


class Choice(NamedTuple):
    new: NewOptimiser
    pace: float  # its learning rate, as a multiple of the schedule's


OPTIMISERS = {"soap": Choice(partial(Soap, beta1=0.8, damping=1e-4, slowest=4), 2.0), "adam": Choice(clipped_adam, 1.0)}
