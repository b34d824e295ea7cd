"""The kinds of network. To add one, subclass `Network` in a file of its own and list it in `NETWORKS`."""

from __future__ import annotations

import dataclasses
from typing import Any

from sddenet.support import checks

from .base import Network
from .convex import Convex, SlopedConvex
from .deepset import DeepSet, SlopedDeepSet
from .mlp import MLP, SlopedMLP
from .operators import DeepONet, FourierOperator
from .recurrent import GRU, LSTM, PeepholeLSTM

__all__ = [
    "GRU", "LSTM", "MLP", "NETWORKS", "VALUE_NETWORKS", "Convex", "DeepONet", "DeepSet", "FourierOperator", "Network",
    "PeepholeLSTM", "SlopedMLP", "as_network", "network_from",
]  # fmt: skip

NETWORKS: dict[str, type[Network]] = {
    network.kind: network for network in (LSTM, GRU, PeepholeLSTM, MLP, Convex, DeepSet, DeepONet, FourierOperator)
}
# Those of a PDE's solution.
VALUE_NETWORKS: dict[str, type[Network]] = {
    network.kind: network for network in (MLP, SlopedMLP, SlopedConvex, SlopedDeepSet)
}


def network_from(settings: dict[str, Any], kinds: dict[str, type[Network]] = NETWORKS) -> Network:
    """The inverse of `Network.settings`."""
    options = dict(settings)
    network = kinds[checks.choice("policy", options.pop("kind"), kinds)]
    for name in options:
        checks.choice(f"{network.kind} setting", name, [field.name for field in dataclasses.fields(network)])
    return network(**options)


def as_network(given: Any, default: Network) -> Any:
    """A network from None, a kind's name, or the settings in which it differs from `default`. All else passes."""
    if given is not None and not isinstance(given, str | dict):
        return given
    settings = {"kind": default.kind} | ({"kind": given} if isinstance(given, str) else given or {})
    return network_from((default.chosen() if settings["kind"] == default.kind else {}) | settings)
