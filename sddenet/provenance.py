"""Describing a run's problem and libraries, and telling whether two runs are the same."""

from __future__ import annotations

import hashlib
import platform
from typing import Any

import numpy as np

from . import __version__
from .engine import cache
from .model import Model
from .problem import PDE, Problem, parameters
from .problems import BUILT_IN
from .sampling import Sampler

UNSAVED = "<not stored>"


def _plain(value: Any) -> Any:
    """A parameter as JSON. Large arrays and other objects are only named; the fingerprint covers their effect."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.size <= 40_000 else f"{UNSAVED} array of shape {value.shape}"
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value] if len(value) <= 40_000 else f"{UNSAVED} list of {len(value)}"
    return (
        value if value is None or isinstance(value, bool | int | float | str) else f"{UNSAVED} {type(value).__name__}"
    )


def plain_parameters(problem: Problem | PDE) -> dict[str, Any]:
    return {name: _plain(value) for name, value in parameters(problem).items()}


def _fingerprints(model: Model) -> dict[str, str]:
    """Hashes of what the problem computes. Numbers count to float32, so that other machines agree."""

    def digest(*parts: Any) -> str:
        with np.errstate(over="ignore"):
            data = [p.astype(np.float32).tobytes() if isinstance(p, np.ndarray) else repr(p).encode() for p in parts]
        return hashlib.sha256(b"|".join(data)).hexdigest()[:16]

    def graph_digest(graph: Any) -> str:
        places, parts = {node: i for i, node in enumerate(graph.nodes)}, []
        for node in graph.nodes:
            term = node.detail
            detail = (
                [term.signal, term.steps, term.decay, term.rule, term.weights] if node.op == "term" else [node.detail]
            )
            parts += [node.op, node.size, [places[arg] for arg in node.args], *detail]
        return digest(*parts)

    draws = Sampler(model, 0, "fingerprint", "float64").draws(0, 2)
    return {
        "drift, diffusion, running or constraint": graph_digest(model.step),
        "terminal": graph_digest(model.terminal),
        "observe": graph_digest(model.observe) if model.observe else "",
        "history": digest(draws.history, model.past_controls(model.control_steps)),
        "noise": digest(draws.noise),
        "grid, bounds, sign or penalty": digest(model.times, model.low, model.high, model.sign, model.penalty),
    }


def describe(model: Model) -> dict[str, Any]:
    built_in = {kind: name for name, kind in BUILT_IN.items()}.get(type(model.problem))
    return {
        "name": built_in or model.name,
        "built_in": built_in is not None,
        "parameters": plain_parameters(model.problem),
        "maximize": model.sign < 0,
        "state_names": model.state_names,
        "control_names": model.control_names,
        "fingerprint": _fingerprints(model),
    }


def library_versions() -> dict[str, str]:
    packages = "numpy", "numba", "llvmlite", "scipy", "h5py"
    return {
        "sddenet": __version__,
        "python": platform.python_version(),
        **dict(zip(packages, cache.versions(*packages), strict=True)),
    }


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = [
        name
        for name in now
        if name in saved and repr(_plain(saved[name])) != repr(_plain(now[name])) and saved[name] != now[name]
    ]
    return [f"{name} was {str(saved[name])[:60]} and is now {str(now[name])[:60]}" for name in changed]


def problem_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    named = differences({"the problem": saved["name"]}, {"the problem": now["name"]})
    named = named or differences(saved["parameters"], now["parameters"])
    return named or [
        f"the problem's {part} changed"
        for part, digest in now["fingerprint"].items()
        if saved["fingerprint"][part] != digest
    ]
