"""A policy as an ONNX file. `onnx` is imported only when one is written."""

from __future__ import annotations

import importlib.util
import json
import os
from typing import Any

from sddenet.policies.automaton import Automaton
from sddenet.policies.policy import Policy
from sddenet.support.files import destination, replacing


def export(policy: Policy, path: str | os.PathLike[str], observations: bool | None, overwrite: bool) -> dict[str, Any]:
    """Write the file, and return its metadata."""
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError(
            "Exporting needs the onnx package, which is sddenet's `onnx` extra. Install it with `pip install onnx`.",
            name="onnx",
        )
    from .model import onnx_model

    if not os.fspath(path).lower().endswith(".onnx"):
        raise ValueError(f"A policy is exported as ONNX, so the name must end with .onnx, unlike {path}.")
    target = destination(path, overwrite)
    if observations is None:
        observations = policy.sensed and policy.terms is None and policy.network.inputs != "noise"
    model = onnx_model(Automaton(policy, observations))
    with replacing(target, overwrite) as temporary:
        temporary.write_bytes(model.SerializeToString())
    return {entry.key: json.loads(entry.value) for entry in model.metadata_props}
