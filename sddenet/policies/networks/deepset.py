"""A network for things that come in no order: a population's members, or a state's exchangeable parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from sddenet.model.population import mean
from sddenet.model.symmetry import problem_parts
from sddenet.model.traced import Model
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.tracing.graph import Node

from .base import Network, checked_widths, default_units
from .composed import Valued

Table = tuple[tuple[int, ...], ...]  # a row of indices for each part
MOST_FEATURES = 32  # by default
UNITS, PART_UNITS = 32, 16  # by default, of a layer that runs once and of one that runs for each part
SAMPLE = 256  # standard normal points, on which a value's first layer is centred


def _table(name: str, given: Any) -> Table:
    try:
        rows = checks.real_array(name, given)
    except (TypeError, ValueError):
        rows = np.zeros(())
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or len(rows) == 1 or np.any(rows % 1) or np.any(rows < 0) or len(np.unique(rows)) < rows.size:
        raise ValueError(
            f"{name} needs a row of indices for each of two or more parts, with none twice, "
            f"such as np.arange(6).reshape(3, 2). It cannot be {given!r}."
        )
    return tuple(map(tuple, rows.astype(int).tolist()))


def _labels(table: Array, size: int) -> Array:
    """A number for each component, which is the same for all parts. Those of the shared components follow."""
    labels = np.full(size, -1)
    labels[table] = np.arange(table.shape[1])
    labels[labels < 0] = table.shape[1] + np.arange(size - table.size)
    return labels


def _times(rows: Any, matrix: Any) -> Any:
    """rows @ matrix, for any axes before the last."""
    return (rows.reshape(-1, rows.shape[-1]) @ matrix).reshape(*rows.shape[:-1], -1)


@dataclass(frozen=True)
class DeepSet(Valued):
    """It works out `features` of each member or part with the same weights, and reads their means.

    Beside those it pools the inputs and their squares. Tanh layers of the `hidden` widths then give a value, or each
    part's controls. On a population it pools over the members. Otherwise it finds the state's exchangeable `parts`,
    of which you may give the number, or a row of indices for each.
    """

    hidden: Sequence[int] | None = None
    _: KW_ONLY
    features: int | None = None
    parts: Any = field(default=None, repr=False)  # on a population, there are none
    # For a policy, where the parts are in its observation and among its controls. `arranged` fills them in.
    reads: Table | None = field(default=None, repr=False)
    drives: Table | None = field(default=None, repr=False)
    kind, clocked = "deepset", ("features", "context", "own", "output")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inputs == "noise":
            raise ValueError("sd.DeepSet pools what it observes, so it cannot be an open loop. Use other `inputs`.")
        if self.hidden is not None:
            object.__setattr__(self, "hidden", checked_widths(self.hidden, 1))
        if self.features is not None:
            object.__setattr__(self, "features", checks.whole("features", self.features, 1, limits.WIDTH))
        for name in "parts", "reads", "drives":
            given = getattr(self, name)
            if name == "parts" and np.isscalar(given):
                object.__setattr__(self, name, checks.whole("parts", given, 2, limits.DIMENSION))
            elif given is not None:
                object.__setattr__(self, name, _table(name, given))

    def _sized(self, each: int, units: int) -> DeepSet:
        """For parts of so many components."""
        return replace(
            self, hidden=self.hidden or (units, units), features=self.features or min(4 + 4 * each, MOST_FEATURES)
        )

    def for_value(self, parts: Array) -> DeepSet:
        return replace(self, parts=parts)._sized(parts.shape[1], UNITS)

    def resolved(self, model: Model, own_terms: bool, random_history: bool) -> tuple[Network, int]:
        return self, 0

    def arranged(self, model: Model, observation: list[Node]) -> Network:
        if self.with_slopes:
            return self
        if not self.parts and (model.population > 1 or model.averages):
            observed = sum(node.size for node in observation)
            return replace(self, parts=(), reads=(), drives=())._sized(observed, 2 * default_units(model))
        parts, reads, drives = problem_parts(model, observation, self.parts or None)
        found = replace(self, parts=parts, reads=_table("reads", reads), drives=_table("drives", drives))
        return found._sized(reads.shape[1], PART_UNITS if drives.size else UNITS)

    def sloped(self) -> Network:
        return super().sloped() if self._acts_by_part else SlopedDeepSet(**self.chosen())

    @property
    def exchanges_inputs(self) -> bool:
        return bool(self.parts)

    @property
    def _acts_by_part(self) -> bool:
        return not self.parts or bool(self.drives and self.drives[0])

    def _own(self, observed: int) -> Array:
        """Each part's inputs. A member of a population is one part."""
        return np.array(self.reads or self.parts or [range(observed)])

    def input_labels(self, observed: int) -> Array:
        return _labels(self._own(observed), observed)

    def output_rows(self, controls: int) -> Array:
        return _labels(np.array(self.drives or [()], int), controls)

    def shapes(self, observed: int, controls: int) -> dict[str, tuple[int, int]]:
        own, widths, features = self._own(observed), self.hidden or (), self.features or 0
        each, shared = own.shape[1], observed - own.size + 2
        shapes, context = {"features": (features, each + shared)}, features + 2 * each + shared
        if self._acts_by_part:
            shapes |= {"context": (widths[0] + features, context), "own": (widths[0] + features, each + shared)}
            read = features + 2 * each + shared
        else:
            shapes["context"], read = (widths[0], context), context
        shapes |= {f"hidden{index}": (units, widths[index - 1] + 1) for index, units in enumerate(widths) if index}
        rows = 1 if self.with_slopes else int(self.output_rows(controls).max()) + 1
        return shapes | {"output": (rows, widths[-1] + read)}

    def initialised(self, weights: dict[str, Array], rng: np.random.Generator) -> None:
        """The features bend at different places. A value's first layer is centred, as its means are magnified."""
        features, table = weights["features"], self.reads or self.parts
        each = len(table[0]) if table else features.shape[1] - 2
        features[:, :each] = rng.standard_normal((len(features), each)) / math.sqrt(each)
        features[:, -1] = rng.uniform(-1.0, 1.0, len(features))
        if self.reads is None:
            observed = features.shape[1] - 2 + each * (len(self.parts) - 1)
            inputs = np.column_stack([rng.standard_normal((SAMPLE, observed)), np.zeros(SAMPLE), np.ones(SAMPLE)])
            weights["context"][:, -1] -= weights["context"] @ self._pooled(weights, inputs)[-1].mean(axis=0)

    @property
    def _gain(self) -> float:
        """A value varies as a sum over the parts does, and so by more than their mean."""
        return math.sqrt(len(self.parts)) if self.reads is None else 1.0

    def _columns(self, observed: int) -> tuple[Array, Array]:
        """Of the inputs: each part's, and the shared ones, which end with the time and the one."""
        own = self._own(observed)
        return own, np.setdiff1d(np.arange(observed + 2), own)

    def _pooled(self, weights: dict[str, Any], inputs: Any) -> tuple[Any, Any, Any]:
        """What each part reads, its features, and the context: their means and those of its inputs, then the shared."""
        own, shared = self._columns(inputs.shape[-1] - 2)
        rows, values = inputs[..., np.hstack([own, np.tile(shared, (len(own), 1))])], inputs[..., own]
        features = np.tanh(_times(rows, weights["features"].T))
        sums = np.concatenate([part.sum(axis=-2) for part in (features, values**2 - 1, values)], axis=-1)
        means = sums * (self._gain / len(own)) if self.parts else mean(sums)
        return rows, features, np.concatenate([means, inputs[..., shared]], axis=-1)

    def _layers(self, weights: dict[str, Any], sums: Any) -> list[Any]:
        """Each hidden layer's units, from the first one's sums."""
        layers = [np.tanh(sums)]
        for index in range(1, len(self.hidden or ())):
            read = np.concatenate([layers[-1], np.ones((*sums.shape[:-1], 1))], axis=-1)
            layers.append(np.tanh(read @ weights[f"hidden{index}"].T))
        return layers

    def _invariant(self, weights: dict[str, Any], context: Any) -> tuple[Any, list[Any]]:
        layers = self._layers(weights, context @ weights["context"].T)
        return np.concatenate([layers[-1], context], axis=-1) @ weights["output"].T, layers

    def _equivariant(self, weights: dict[str, Any], rows: Any, context: Any) -> Any:
        """A row of outputs for each part. Beside its layers are linear rules, whose gains follow the context."""
        units, features = (self.hidden or ())[0], self.features or 0
        each = len(context) - features - rows.shape[1]  # as the context holds two means of each of a part's inputs
        common = weights["context"] @ context
        last = self._layers(weights, rows @ weights["own"][:units].T + common[:units])[-1]
        gained = (rows @ weights["own"][units:].T) * np.tanh(common[units:])
        means = np.tile(context[features + each : features + 2 * each], (len(rows), 1))
        return np.concatenate([last, gained, means, rows], axis=1) @ weights["output"].T

    def outputs(self, weights: dict[str, Any], inputs: Any, channels: Any) -> Any:
        if self.with_slopes:
            return super().outputs(weights, inputs, channels)
        rows, _, context = self._pooled(weights, inputs)
        if not self._acts_by_part:
            return self._invariant(weights, context)[0]
        by_part = self._equivariant(weights, rows, context)
        if not self.drives:
            return by_part[0]
        # A control that the parts share is the mean of their wishes.
        each = len(self.drives[0])
        return _scattered(np.array(self.drives), by_part[:, :each], by_part.sum(axis=0)[each:] / len(by_part))

    def value_and_slopes(self, weights: dict[str, Any], inputs: Any) -> tuple[Any, Any]:
        own, _ = self._columns(inputs.shape[-1] - 2)
        (_, features, context), count, each = self._pooled(weights, inputs), self.features or 0, own.shape[1]
        value, layers = self._invariant(weights, context)

        # Back through the layers to the context, and from its means to each part.
        head, last = np.ones(1) @ weights["output"], layers[-1].shape[-1]
        adjoint = head[:last] * (1 - layers[-1] ** 2)
        for index in range(len(layers) - 1, 0, -1):
            adjoint = (adjoint @ weights[f"hidden{index}"])[..., :-1] * (1 - layers[index - 1] ** 2)
        of_context = head[last:] + adjoint @ weights["context"]
        of_sums = of_context[..., None, : count + 2 * each] * (self._gain / len(own))
        of_features, of_squares, of_values = np.split(of_sums, [count, count + each], axis=-1)

        # Folding the features' adjoints into their matrix spares two arrays with a row for each part.
        folded = np.swapaxes(of_features, -1, -2) * (np.eye(count) @ weights["features"])[:, :-2]
        of_rows = folded.sum(axis=-2, keepdims=True) - _products(features**2, folded)
        of_own = of_rows[..., :each] + 2 * of_squares * inputs[..., own] + of_values
        of_shared = of_context[..., count + 2 * each : -2] + of_rows[..., each:].sum(axis=-2)
        return value[..., 0], _scattered(own, of_own, of_shared)


def _products(left: Any, right: Any) -> Any:
    """Of matrices along the last two axes."""
    return left @ right if left.ndim == 2 else (left[..., None] * right[..., None, :, :]).sum(axis=-2)


def _scattered(table: Array, by_part: Any, shared: Any) -> Any:
    """One vector, with each part's values where the table puts them and the shared ones in the other places."""
    joined = np.concatenate([by_part.reshape(*shared.shape[:-1], -1), shared], axis=-1)
    return joined[..., np.argsort(np.append(table, np.setdiff1d(np.arange(joined.shape[-1]), table)))]


class SlopedDeepSet(DeepSet):
    kind, with_slopes = "sloped-deepset", True
