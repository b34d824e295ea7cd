"""The settings of Han & Hu (2021), section 5, for their three problems."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from . import checks
from .networks import MLP, NETWORKS, Network
from .problem import Problem
from .problems import Consumption, LinearQuadratic, Portfolio

PRESETS = ("paper",)


class Paper(NamedTuple):
    cell: int
    cell_iterations: int
    layers: tuple[int, ...]
    mlp_iterations: int
    rates: tuple[tuple[int, float], ...]  # each from its iteration on
    outputs: dict[str, Any]


_PAPER = {
    LinearQuadratic: Paper(200, 16_000, (300, 300), 32_000, ((0, 5e-3), (8_000, 5e-4)), {}),
    Consumption: Paper(30, 60_000, (54, 54), 80_000, ((0, 1e-4),), {"output": "relu"}),
    Portfolio: Paper(60, 8_000, (96, 96), 20_000, ((0, 5e-5),), {"bounds": (0.0, 2.0)}),
}


def paper(problem: Problem) -> Paper:
    for kind, settings in _PAPER.items():
        if isinstance(problem, kind):
            return settings
    raise ValueError(
        f"The paper has no settings for {type(problem).__name__}: its preset covers lq, consumption and portfolio. "
        "Leave the preset out."
    )


def paper_network(problem: Problem, network: Network | str = "lstm") -> Network:
    """The paper's network of that kind, with whatever `network` sets for itself kept."""
    if isinstance(network, str):
        network = NETWORKS[checks.choice("policy", network, NETWORKS)]()
    settings, blank = paper(problem), type(network)()
    hidden = settings.layers if isinstance(network, MLP) else settings.cell
    wanted = {"hidden": hidden, "inputs": "state", "plain": True, **settings.outputs}
    return dataclasses.replace(network, **{k: v for k, v in wanted.items() if getattr(network, k) == getattr(blank, k)})
