"""The interface of a PDE scheme: a sequence of fits of one network, each starting from the last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sddenet.methods.fitting import Fit
from sddenet.optimisers.base import Optimiser
from sddenet.policies.networks import Network
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array


@dataclass(frozen=True)
class SolveState:
    """The fits that have ended, in order."""

    weights: Sequence[Array] = ()
    losses: Sequence[float] = ()
    carried: Array | None = None  # whatever else a fit hands on to the next


class Scheme(Protocol):
    lengths: list[int]  # the iterations of each fit
    carried: Array | None  # into the first

    def first_network(self, network: Network) -> Policy: ...

    def fit(self, state: SolveState, later: Policy, peak: float, earlier: Optimiser | None) -> Fit:
        """The fit that follows those in `state`, given the network and the optimiser of the last."""

    def carried_on(self, state: SolveState, policy: Policy, later: Policy) -> Array | None:
        """What that fit hands on, once it has trained `policy`."""
