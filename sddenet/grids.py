"""From a grid of values to the problem, network and settings at each of its points."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import checks, provenance
from .model import Model
from .networks import Network, network_from
from .policy import new_policy
from .problem import SETTINGS, Problem, parameters
from .settings import resolve
from .sweep_result import label, shown

POLICY, TRAIN = "policy.", "train."
TRAINING = ("iterations", "batch_size", "learning_rate", "dtype", "risk", "preset", "test_paths")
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
    plain = [_plain(value) for value in listed]
    for index, value in enumerate(plain):
        if value in plain[:index]:
            raise ValueError(f"{name} lists {shown(value)} twice. Keep one.")
    return plain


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


def _with_values(problem: Problem, values: dict[str, Any]) -> Problem:
    for name in values:
        checks.choice("parameter", name, list(dict.fromkeys([*parameters(problem), *SETTINGS])))
    if dataclasses.is_dataclass(problem):  # through the constructor, so that what it derives follows
        fields = {field.name for field in dataclasses.fields(problem) if field.init}
        problem = dataclasses.replace(problem, **{name: values[name] for name in values.keys() & fields})
        values = {name: values[name] for name in values.keys() - fields}
    problem = copy.copy(problem)
    for name, value in values.items():
        if isinstance(getattr(type(problem), name, None), property):
            raise ValueError(f"{type(problem).__name__} derives {name} from other parameters. Sweep one of those.")
        object.__setattr__(problem, name, value)
    return problem


@dataclass(frozen=True)
class Point:
    """Holds the means to build its problem, which another process may not be able to unpickle."""

    source: Any  # a problem, or a function from parameter values to one
    policy: Any
    shared: dict[str, Any]
    values: dict[str, Any]

    def _under(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in self.values.items() if name.startswith(prefix)}

    def problem(self) -> Problem:
        values = {name: value for name, value in self.values.items() if not name.startswith((POLICY, TRAIN))}
        if isinstance(self.source, Problem):
            return _with_values(self.source, values)
        if not callable(self.source):
            raise TypeError(f"Expected a problem, or a function from parameter values to one, not {self.source!r}.")
        return self.source(**values)

    def network(self) -> Network:
        base = self.policy if isinstance(self.policy, Network) else network_from({"kind": self.policy or "lstm"})
        blank = type(base)().settings()
        own = {name: value for name, value in base.settings().items() if value != blank[name]}
        return network_from({"kind": base.kind} | own | self._under(POLICY))

    def settings(self) -> dict[str, Any]:
        settings = self.shared | self._under(TRAIN)
        for name in settings:
            checks.choice("training setting", name, TRAINING)
        return dict.fromkeys(TRAINING) | settings

    def describe(self) -> dict[str, Any]:
        """What the file records of this point. Whatever `train` would refuse is refused here."""
        try:
            model = Model(self.problem())
            model.require_control()
            network, _, record = resolve(model.problem, self.network(), self.settings() | {"seed": 0})
            assert isinstance(network, Network)
            new_policy(model, network, True, np.random.default_rng(0))
            del record["seed"]
            return {"values": self.values, "problem": _plain(provenance.describe(model)), "settings": _plain(record)}
        except (ValueError, TypeError) as error:
            hints = {name: f"Training settings are swept as {TRAIN}{name}." for name in TRAINING}
            hints |= {"seed": "Seeds are given with --seeds.", "policy": f"Networks are swept as {POLICY}kind."}
            hint = "".join(f" {hints[name]}" for name in self.values if name in hints and repr(name) in str(error))
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"At {label(self.values)}: {error}{hint}" if self.values else str(error)) from error


def points(source: Any, policy: Any, shared: dict[str, Any], grid: dict[str, list[Any]]) -> list[Point]:
    """The last name in the grid varies fastest."""
    return [
        Point(source, policy, shared, dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]
