"""The implementations of a training step. Each is imported only in the process that runs it."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.harness.cases import Case
from sddenet.policies.policy import Policy
from sddenet.support.checks import Array

OURS, MATRIX = "sddenet", "matrix"
FRAMEWORKS = ("jax", "torch", "torch-compile")
_HOMES = {
    ("control", OURS): ("ours", "Ours"),
    ("control", MATRIX): ("matrix", "MatrixProduct"),
    ("control", "jax"): ("jax_scan", "JaxScan"),
    ("control", "torch"): ("torch_loop", "TorchLoop"),
    ("control", "torch-compile"): ("torch_loop", "CompiledTorchLoop"),
    ("feature", OURS): ("ours", "Ours"),
    ("feature", "jax"): ("jax_features", "JaxFeature"),
    ("operator", OURS): ("ours", "Ours"),
    ("operator", "jax"): ("jax_operators", "JaxOperator"),
    ("pde", OURS): ("ours_pde", "OursPde"),
    ("pde", "jax"): ("jax_pde", "JaxPde"),
}


class Rival:
    """Building one compiles its step. Keywords are choices that `tune` made earlier."""

    def __init__(self, case: Case, **choices: Any) -> None:
        self.case = case

    @classmethod
    def compile_ahead(cls, cases: Sequence[Case]) -> None:
        """Do now what is slow in building these cases, and keep it for this process."""

    @classmethod
    def tune(cls, case: Case, settled: dict[str, Any]) -> dict[str, Any]:
        """The fastest choices for the case, found by trial, but for those that are `settled`."""
        return {}

    def run(self, steps: int) -> None:
        """Take whole training steps, and wait for the device to finish them."""
        raise NotImplementedError

    def gradient(self, policy: Policy, history: Array, noise: Array) -> tuple[float, dict[str, Array]]:
        """The mean loss on inputs of shape (paths, times, size), and its gradient laid out by `parameters`."""
        raise NotImplementedError

    def device_bytes(self) -> int:
        """The most GPU memory that this process's allocator has held."""
        raise NotImplementedError


def rival_class(name: str, family: str = "control") -> type[Rival]:
    module, attribute = _HOMES[family, name]
    return getattr(importlib.import_module(f".{module}", __name__), attribute)


def parameters(tensors: dict[str, Array]) -> dict[str, Array]:
    """sddenet's matrices as the frameworks keep them: biases apart, and gates in the order i, f, g, o."""
    parts = {}
    for name, matrix in tensors.items():
        if name == "gates":
            f, i, o, g = np.split(matrix, 4)
            matrix, width = np.vstack([i, f, g, o]), len(f)
            parts["recurrent"], matrix = matrix[:, :width], matrix[:, width:]
        if name == "output":
            parts["output.bias"], parts["output"] = matrix[:, 0], matrix[:, 1:]
        else:
            parts[f"{name}.bias"], parts[name] = matrix[:, -1], matrix[:, :-1]
    return {name: np.ascontiguousarray(part) for name, part in parts.items()}
