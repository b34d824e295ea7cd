"""Which networks can stand for a PDE's solution, and their sizes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sddenet.engine.device import Device
from sddenet.methods.fitting import plain_mlp
from sddenet.model.pde import Equation
from sddenet.model.symmetry import equation_parts
from sddenet.policies.networks import MLP, Convex, DeepSet, Network

from .paths import pilot_paths


def default_network(method: str) -> MLP:
    """The backward schemes differentiate their networks, and so need smooth ones."""
    return MLP(activation="relu" if method == "deep-bsde" else "tanh")


def resolved_network(equation: Equation, network: Any) -> Network:
    if isinstance(network, Convex) and set(network.chosen()) <= {"hidden"}:
        return network.sized(equation.dim)
    if isinstance(network, DeepSet) and set(network.chosen()) <= {"hidden", "features", "parts"}:
        ends = pilot_paths(equation, Device("cpu", "", 1)).x[::2, -1]
        return network.for_value(equation_parts(equation, ends, network.parts or None))
    if not plain_mlp(network):
        raise ValueError(
            "A PDE needs an sd.MLP with hidden layers, an sd.Convex or an sd.DeepSet. "
            "Only their sizes and parts, and an MLP's activation and lipschitz, may be set."
        )
    units = max(equation.dim + 10 + equation.dim % 2, 32)
    resolved: Network = replace(network, hidden=network.hidden or (units, units), window=0.0)
    return resolved
