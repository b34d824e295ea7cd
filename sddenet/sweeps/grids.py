"""From a grid of values to the problem, network and settings at each of its points."""

from __future__ import annotations

import inspect
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sddenet.engine.device import Device
from sddenet.methods.method import Method
from sddenet.methods.pde.method import Solve
from sddenet.methods.training import training_method
from sddenet.model.parameters import rebuilt
from sddenet.model.pde import PDE
from sddenet.model.problem import Statement
from sddenet.policies.networks import network_from
from sddenet.policies.networks.base import Network
from sddenet.results.effects import require_effects
from sddenet.results.provenance import plain
from sddenet.support import checks
from sddenet.support.errors import Unknown
from sddenet.support.text import label, shown

POLICY, TRAIN = "policy.", "train."
FITTING = ("method", "iterations", "batch_size", "learning_rate", "dtype")
TRAINING, SOLVING = (*FITTING, "guide", "critic", "risk", "optimiser", "preset", "test_paths"), (*FITTING, "rule")
HINTS = {name: f"Training settings are swept as {TRAIN}{name}." for name in (*TRAINING, *SOLVING)}
HINTS |= {"seed": "Seeds are given with --seeds.", "policy": f"Networks are swept as {POLICY}kind."}
RUNS = 10_000  # all are held in memory, and the file is written whole


def _plain(value: Any) -> Any:
    """As it comes back from a file."""
    return json.loads(json.dumps(value, default=_item))


def _item(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A grid holds numbers, text and lists of them, not {value!r}. For a risk, write 'cvar:0.95'.")


def _distinct(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} needs a list of values, not {values!r}.")
    listed = list(itertools.islice(values, RUNS + 1))
    if not listed:
        raise ValueError(f"{name} has no values. Give at least one.")
    stored = [_plain(value) for value in listed]
    for index, value in enumerate(stored):
        if value in stored[:index]:
            raise ValueError(f"{name} lists {shown(value)} twice. Keep one.")
    return stored


def checked(grid: Mapping[str, Any], seeds: int | Iterable[int]) -> tuple[dict[str, list[Any]], list[int]]:
    """The grid as lists of plain values, and the seeds, of which a single number is a count."""
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError(f"The grid must map names to values, as in {{'sigma': [0.2, 0.4]}}, not {grid!r}.")
    seeds = seeds if isinstance(seeds, Iterable) else range(checks.whole("the number of seeds", seeds, 1, RUNS))
    seeds = [checks.whole("a seed", seed, 0) for seed in _distinct("seeds", seeds)]
    axes = {name: _distinct(name, values) for name, values in grid.items()}
    if (count := math.prod(map(len, axes.values())) * len(seeds)) > RUNS:
        raise ValueError(f"The sweep has {count:,} runs, above the limit of {RUNS:,}. Split it into several.")
    return axes, seeds


@dataclass(frozen=True)
class Point:
    """Holds the means to build its problem, which another process may not be able to unpickle."""

    source: Any  # a problem, or a function from parameter values to one
    policy: Any
    shared: dict[str, Any]
    values: dict[str, Any]

    def _under(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in self.values.items() if name.startswith(prefix)}

    def problem(self) -> Any:
        values = {name: value for name, value in self.values.items() if not name.startswith((POLICY, TRAIN))}
        if isinstance(self.source, Statement):
            return rebuilt(self.source, values)
        if not callable(self.source):
            raise TypeError(f"Expected a problem, or a function from parameter values to one, not {self.source!r}.")
        return self.source(**values)

    def network(self) -> Any:
        """As `as_network` takes it. A network's own settings stay when its kind is swept."""
        base, swept = self.policy, self._under(POLICY)
        if isinstance(base, Network):
            return network_from({"kind": base.kind} | base.chosen() | swept)
        return ({"kind": base} if isinstance(base, str) else base or {}) | swept

    def settings(self, problem: Statement) -> dict[str, Any]:
        known = SOLVING if isinstance(problem, PDE) else TRAINING
        given = {name: value for name, value in (self.shared | self._under(TRAIN)).items() if value is not None}
        for name in given:
            checks.choice("training setting", name, known)
        return dict.fromkeys(known) | given

    def _method(self) -> Method[Any]:
        problem = self.problem()
        asked: dict[str, Any] = {**self.settings(problem), "seed": 0}
        if isinstance(problem, PDE):
            return Solve(problem, self.network(), asked)
        chosen = {name: asked.pop(name) for name in ("method", "guide", "critic")}
        return training_method(problem, self.network(), asked, **chosen)

    def describe(self, device: Device) -> dict[str, Any]:
        """What the file records of this point. Whatever its run would refuse is refused here."""
        try:
            method = self._method()
            settings = {name: value for name, value in method.settings.items() if name != "seed"}
            return {"values": self.values, "problem": _plain(method.describe(device)), "settings": _plain(settings)}
        except (ValueError, TypeError) as error:
            hint = f" {HINTS[error.word]}" if isinstance(error, Unknown) and error.word in HINTS else ""
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"At {label(self.values)}: {error}{hint}" if self.values else str(error)) from error


def require_swept_values_act(source: Any, grid: dict[str, list[Any]]) -> None:
    if own := {name: values for name, values in grid.items() if not name.startswith((POLICY, TRAIN))}:
        arguments = inspect.signature(source).parameters.values() if callable(source) else ()
        unchanged = {item.name for item in arguments if own.get(item.name) == [plain(item.default)]}
        names = [name for name in own if name not in unchanged]
        require_effects(lambda values: Point(source, None, {}, values).problem(), own, names)


def points(source: Any, policy: Any, shared: dict[str, Any], grid: dict[str, list[Any]]) -> list[Point]:
    """The last name in the grid varies fastest."""
    return [
        Point(source, policy, shared, dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]
