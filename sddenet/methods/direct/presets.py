"""The settings of Han & Hu (2021), section 5, for their three problems."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, cast

from sddenet.model.problem import Problem
from sddenet.policies.networks import LSTM, as_network
from sddenet.policies.networks.base import Network
from sddenet.problems import Consumption, LinearQuadratic, Portfolio

PRESETS = ("paper",)


class Training(NamedTuple):
    hidden: int | tuple[int, ...]
    iterations: int


class Paper(NamedTuple):
    recurrent: Training  # named by a network's `family`, as is the next
    feedforward: Training
    rates: tuple[tuple[int, float], ...]  # each from its iteration on
    outputs: dict[str, Any]

    def training(self, network: Network) -> Training:
        return cast(Training, getattr(self, network.family))


_PAPER = {
    LinearQuadratic: Paper(Training(200, 16_000), Training((300, 300), 32_000), ((0, 5e-3), (8_000, 5e-4)), {}),
    Consumption: Paper(Training(30, 60_000), Training((54, 54), 80_000), ((0, 1e-4),), {"output": "relu"}),
    Portfolio: Paper(Training(60, 8_000), Training((96, 96), 20_000), ((0, 5e-5),), {"bounds": (0.0, 2.0)}),
}


def paper(problem: Problem) -> Paper:
    for kind, settings in _PAPER.items():
        if isinstance(problem, kind):
            return settings
    raise ValueError(
        f"The paper has no settings for {type(problem).__name__}: its preset covers lq, consumption and portfolio. "
        "Leave the preset out."
    )


def paper_network(problem: Problem, given: Network | str | dict[str, Any] | None = None) -> Network:
    """The paper's network of that kind, with whatever `given` sets for itself kept."""
    settings, network = paper(problem), as_network(given, LSTM())
    wanted = {"hidden": settings.training(network).hidden, "inputs": "state", "plain": True, **settings.outputs}
    return cast(Network, dataclasses.replace(network, **wanted | network.chosen()))
