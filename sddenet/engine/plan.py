"""The memory layout and the generated source for one policy on one problem; see `kernels.layout`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..checks import Array
from ..kernels import activations, layout
from ..model import Model
from ..networks import MLP, SlopedMLP
from ..past import FOREVER, Term
from ..policy import Policy, constant_policy
from ..tracing.emit import Emitted, emit
from ..tracing.graph import Node, unique

# A growing recursion amplifies its rounding errors. Beyond this growth, a memory is summed afresh.
LARGEST_GROWTH = 20.0


class _Buffer:
    def __init__(self) -> None:
        self.parts: list[Array] = []
        self.size = 0

    def add(self, values: Any) -> int:
        self.parts.append(np.ravel(values))
        self.size += self.parts[-1].size
        return self.size - self.parts[-1].size


def _values(kind: Any, fields: dict[str, int]) -> list[int]:
    return [fields.get(name, 0) for name in kind.names]


def _rounded_up(bounds: Array, dtype: Any) -> Array:
    """Bounds are rounded inwards, so that they hold exactly in float32 too."""
    with np.errstate(over="ignore"):
        rounded = bounds.astype(dtype)
    return np.where(rounded < bounds, np.nextafter(rounded, dtype.type(np.inf)), rounded)


class Plan:
    """`policy` is a Policy or a rule. `fields` and `layers` are open to the target until `pack`."""

    def __init__(self, model: Model, policy: Any, dtype: str) -> None:
        self.model, self.dtype, self.ints, self.reals = model, np.dtype(dtype), _Buffer(), _Buffer()
        self.ints.add(np.zeros(len(layout.PLAN.names)))
        self.fields: dict[str, int] = {"n": model.n, "m": model.m, "noises": model.noises, "steps": model.steps}
        is_network = isinstance(policy, Policy)
        self.policy = policy if is_network else constant_policy(model)
        observation = policy.observation(model) if is_network else model.rule(policy)
        self.terms = unique([*model.terms, *observation.terms])
        self.fields.update(warm=self.policy.warm, observed=observation.size)
        self._lay_out_paths()
        self._lay_out_frame(is_network)
        self._add_terms()
        self._add_numbers(is_network)
        self.functions: dict[str, Emitted] = {}
        # The adjoint of a lone step, whose values may hold whole networks, need not compute them again.
        self._add_function("observe", emit(observation, self._row_of, is_network))
        self._add_function("step", emit(model.step, self._row_of), kept=model.steps == 1)
        clear = self.functions["step"].work * (model.steps == 1)
        self._add_function("terminal", emit(model.terminal, self._row_of), work=clear, kept=True)
        f = self.fields
        f["out"] = f["adjoints"] + f["inputs"] - f["carry"]  # the adjoint frame comes first
        f["work"] = f["out"] + max(observation.size, model.step.size)
        f["ring"] = f["work"] + max(
            clear + self.functions["terminal"].work, *(one.work for one in self.functions.values())
        )

    def _width(self, term: Term) -> int:
        return self.model.n if term.signal == "x" else self.model.m

    def _lay_out_paths(self) -> None:
        model, f = self.model, self.fields
        reach = max(1, *(term.steps for term in self.terms))
        f["origin"] = max(f["warm"] + reach, model.control_steps)
        f["history_points"], points = model.history_steps + 1, f["origin"] + model.steps + 1
        f["x_path"], f["u_path"] = 0, points * model.n
        f["noise_path"] = f["u_path"] + points * model.m
        f["adj_paths"] = f["noise_path"] + model.steps * model.noises + 1  # normals come in pairs
        f["paths_size"] = f["adj_paths"] + f["noise_path"]

    def _lay_out_frame(self, is_network: bool) -> None:
        model, policy, f = self.model, self.policy, self.fields
        f["u"], f["noise"], f["x"] = 0, model.m, model.m + model.noises
        *self.term_rows, end = np.cumsum([f["x"], *(term.size(self._width(term)) for term in self.terms)]).tolist()
        if policy.network.inputs == "noise":
            f["driver"], end = end, end + model.n + model.noises
        shape, network = policy.shape, policy.network
        f["carry"], f["inputs"] = end, end + shape.carry
        f["hidden"] = f["inputs"] + f["observed"] + 2
        f["memory"] = f["hidden"] + shape.hidden
        f["adjoints"] = f["memory"] + shape.extra
        self.layers: list[dict[str, int]] = []
        count = 0
        for layer in shape.layers if is_network else []:
            self.layers.append(
                {"rows": layer.rows, "cols": layer.cols, "source": f["carry"] + layer.source, "weights": count}
                | {"target": f["adjoints"] + layer.target, "first": 0 if layer.warms_up else f["warm"]}
            )
            count += layer.rows * layer.cols
        f["raw"] = self.layers[-1]["target"] if is_network else f["inputs"]
        f["frame_size"] = f["raw"] + model.m if is_network else f["adjoints"]
        f.update(layer_count=len(self.layers), weight_count=count)
        if isinstance(network, SlopedMLP):
            f["mirror"] = shift = f["frame_size"] - f["inputs"]
            f["frame_size"] += shift + max(layer["rows"] for layer in self.layers)
            self.layers += [one | {end: one[end] + shift for end in ("source", "target")} for one in self.layers]
        f["product_count"] = len(self.layers)
        f["first_frame"] = min((layer["first"] for layer in self.layers), default=f["warm"])
        f.update(seeded=policy.seeded, windowed=policy.windowed, width=shape.hidden)
        f["has_cell"] = int(shape.carry + shape.hidden > 0)
        f["activation"] = activations.NAMES.index(network.activation) if isinstance(network, MLP) else 0
        self.cell = network.kind if f["has_cell"] else None

    def _row_of(self, node: Node) -> int:
        if node.op == "input":
            return self.fields[node.detail]
        return next(int(row) for term, row in zip(self.terms, self.term_rows, strict=True) if term.same(node.detail))

    def _add_terms(self) -> None:
        records = []
        for term, row in zip(self.terms, self.term_rows, strict=True):
            width = self._width(term)
            path = self.fields[f"{term.signal}_path"]
            fields = {"path": path, "width": width, "target": row, "size": term.size(width)}
            if term.kind == "lag":
                fields.update(kind=layout.LAG, lag=term.steps - (term.signal == "u"))
            elif term.kind == "memory":
                fields.update(self._memory(term))
            else:
                assert term.weights is not None
                fields.update(self._weighted(term.weights))
            records.append(_values(layout.TERM, fields))
        self.fields.update(term_count=len(records), terms=self.ints.add(records))

    def _weighted(self, weights: Array) -> dict[str, int]:
        oldest_first = weights[:, ::-1].swapaxes(1, 2) if weights.ndim == 4 else weights[:, ::-1]
        kind = layout.MATRIX if weights.ndim == 4 else layout.WEIGHTED
        sizes = {"lag": weights.shape[1] - 1, "weights_stride": weights[0].size, "last_row": len(weights) - 1}
        return {"kind": kind, "weights": self.reals.add(oldest_first), **sizes}

    def _memory(self, term: Term) -> dict[str, int]:
        model, warm = self.model, self.fields["warm"]
        known = model.history_steps if term.signal == "x" else model.control_steps
        start = -min(warm, known) if term.steps == FOREVER else -warm
        fields = self._weighted(term.memory_weights(model.h, known + start)[None])
        if term.steps == 0 or -term.decay * model.h * (warm + model.steps) > math.log(LARGEST_GROWTH):
            return fields
        # A step adds the newest cell and, with a finite window, drops the one that has left it.
        fade = math.exp(-term.decay * model.h)
        cell = Term(term.signal, "memory", 1, term.decay, term.rule).memory_weights(model.h, 0)
        newest = np.append(cell, 0.0)[:2]
        dropped = np.zeros(2) if term.steps == FOREVER else -(fade**term.steps) * newest
        recursion = [fade, *newest, *(dropped if term.signal == "x" else dropped[::-1])]
        return fields | {"kind": layout.MEMORY, "start": start, "recursion": self.reals.add(recursion)}

    def _add_numbers(self, is_network: bool) -> None:
        model, policy, add = self.model, self.policy, self.reals.add
        low, high = np.clip([policy.low, policy.high], model.low, model.high)
        low, high = _rounded_up(low, self.dtype), -_rounded_up(-high, self.dtype)
        self.fields.update(
            numbers=add([model.h, math.sqrt(model.h), model.sign, model.penalty * model.h, 0.0, 0.0]),
            times=add(policy.clock),
            centre=add(policy.centre if is_network else np.zeros(model.m)),
            spread=add(policy.spread if is_network else np.ones(model.m)),
            bounds=add(np.column_stack([policy.offset, policy.scale, policy.gain, policy.shift, low, high])),
            past_controls=add(model.past_controls(self.fields["origin"] + 1)),
            maps=self.ints.add(policy.maps),
        )

    def _add_function(self, name: str, function: Emitted, **fields: int) -> None:
        self.functions[name] = function
        times = max((len(part) for part in function.table), default=1)
        columns = [np.broadcast_to(part, (times, part.shape[1])) for part in function.table]
        table = np.hstack([np.zeros((times, 0)), *columns])
        fields.update(table=self.reals.add(table), table_stride=table.shape[1] if times > 1 else 0)
        fields.update(fixed=self.reals.size, indices=self.ints.size)
        for part in function.fixed:
            self.reals.add(part)
        for part in function.indices:
            self.ints.add(part)
        self.fields[name] = self.ints.add(_values(layout.GRAPH, fields))

    def pack(self) -> tuple[Array, Array]:
        """The integer and real buffers."""
        self.fields["layers"] = self.ints.size
        layers = [_values(layout.LAYER, layer) for layer in self.layers]
        ints = np.concatenate([_values(layout.PLAN, self.fields), *self.ints.parts[1:], *layers])
        if max(ints.max(), self.reals.size) >= 2**31:
            raise ValueError(f"{self.model.name} needs over 2^31 numbers a path. Use fewer steps or dimensions.")
        with np.errstate(over="ignore"):
            return ints.astype(np.int32), np.concatenate(self.reals.parts).astype(self.dtype)
