"""An automaton as an ONNX model, whose `memory` is the count of the calls so far and then the registers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from sddenet import __version__
from sddenet.policies.automaton import GIVEN, Automaton
from sddenet.tracing.graph import ordered
from sddenet.tracing.program import folded, table

from .functions import where
from .tensors import Builder, Tensor
from .translation import Translation

OPSET, IR_VERSION = 17, 8  # old enough for most runtimes
LARGEST_FILE = 2**31 - 2**24  # bytes of constants: ONNX's format ends at 2 GiB
MEMORY, CONTROL, NEXT_MEMORY = "memory", "u", "next_memory"


def _rows(name: str, size: int) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["paths", size])


def _scalar(name: str, kind: int) -> Any:
    return helper.make_tensor_value_info(name, kind, [])


class _Writer:
    def __init__(self, automaton: Automaton) -> None:
        self.automaton, self.memory_size = automaton, 1 + sum(automaton.registers.values())
        past = automaton.policy.past_controls
        before = past[np.maximum(len(past) + np.arange(automaton.first, 0), 0)]
        given = table(np.vstack([before, np.full(past.shape[1], np.nan)]))
        self.outputs = folded(automaton.outputs, {GIVEN: given})

    def call(self, builder: Builder, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The control and the next memory."""
        inputs, start = {name: Tensor(builder, name) for name in self.automaton.sizes}, 1
        for name, size in self.automaton.registers.items():
            inputs[name], start = memory.columns(start, size), start + size
        row = memory.columns(0, 1)
        control, *registers = Translation(builder, inputs, row).outputs(self.outputs)
        return control, builder.apply("Concat", row + 1.0, *registers, axis=1)

    def caught_up(self, builder: Builder, memory: Tensor, calls: int) -> Tensor:
        """A path whose memory is fresh first takes the calls before its history, all with the same inputs."""
        body = Builder(builder)
        index, going, carried = (body.name(stem) for stem in ("index", "going", "carried"))
        _, following = self.call(body, Tensor(body, carried))
        still_going = Tensor(body, going).apply("Identity")
        graph = helper.make_graph(
            body.nodes,
            "before the history",
            [_scalar(index, TensorProto.INT64), _scalar(going, TensorProto.BOOL), _rows(carried, self.memory_size)],
            [_scalar(still_going.name, TensorProto.BOOL), _rows(following.name, self.memory_size)],
        )
        fresh = memory.columns(0, 1) == 0.0
        any_fresh = where(fresh, 1.0, 0.0).apply("ReduceSum", keepdims=0) > 0.0
        return where(fresh, builder.apply("Loop", np.array(calls, np.int64), any_fresh, memory, body=graph), memory)

    def metadata(self) -> Mapping[str, Any]:
        policy = self.automaton.policy
        ranges = {known.name: [float(known.low.min()), float(known.high.max())] for known in policy.known}
        return (
            {
                "history_steps": self.automaton.history_steps,
                "memory_size": self.memory_size,
                "time_step": policy.horizon / policy.steps,
                "steps": self.automaton.steps,
            }
            | ({"parameters": ranges} if ranges else {})
            | ({"one_population": True} if self.automaton.pools else {})
        )


def onnx_model(automaton: Automaton) -> ModelProto:
    policy, writer, builder = automaton.policy, _Writer(automaton), Builder()
    size = sum(node.detail.nbytes for node in ordered(writer.outputs) if node.op == "constant")
    if size > LARGEST_FILE:
        raise ValueError(f"The policy holds {size / 2**30:.1f} GiB, and an ONNX file at most 2. Train a smaller one.")
    memory = Tensor(builder, MEMORY)
    if unfed := -automaton.first - automaton.history_steps:
        memory = writer.caught_up(builder, memory, unfed)
    control, following = writer.call(builder, memory)
    if automaton.steps is not None:
        control = where(memory.columns(0, 1) < automaton.steps - automaton.first, control, np.nan)
    control.apply("Identity", output=CONTROL)
    following.apply("Identity", output=NEXT_MEMORY)

    (state, *further) = (_rows(name, size) for name, size in automaton.sizes.items())
    inputs = [state, _rows(MEMORY, writer.memory_size), *further]
    outputs = [_rows(CONTROL, policy.control_dim), _rows(NEXT_MEMORY, writer.memory_size)]
    graph = helper.make_graph(builder.nodes, "policy", inputs, outputs, list(builder.constants.values()))
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="sddenet",
        producer_version=__version__,
        doc_string=(
            f"Start {MEMORY} as zeros. Feed the {automaton.history_steps} points before time 0, oldest first, "
            f"and then the live ones, each time with the last call's {NEXT_MEMORY}."
        ),
    )
    helper.set_model_props(model, {name: json.dumps(value) for name, value in writer.metadata().items()})
    return model
