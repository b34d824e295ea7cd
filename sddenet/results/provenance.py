"""Describing a run's problem and libraries, and telling whether two runs are the same."""

from __future__ import annotations

import hashlib
import platform
from typing import Any

import numpy as np

from sddenet import __version__
from sddenet.engine import cache
from sddenet.model.parameters import parameters
from sddenet.model.pde import Equation
from sddenet.model.problem import Statement
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.problems import BUILT_IN
from sddenet.support import checks
from sddenet.tracing.graph import Graph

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


def is_stored(value: Any) -> bool:
    """Whether a saved parameter is all there."""
    return all(map(is_stored, value)) if isinstance(value, list) else not str(value).startswith(UNSAVED)


def plain_parameters(problem: Statement) -> dict[str, Any]:
    return {name: _plain(value) for name, value in parameters(problem).items()}


def _digest(*parts: Any) -> str:
    """Numbers count to float32, so that other machines agree."""
    with np.errstate(over="ignore"):
        data = [p.astype(np.float32).tobytes() if isinstance(p, np.ndarray) else repr(p).encode() for p in parts]
    return hashlib.sha256(b"|".join(data)).hexdigest()[:16]


def _graph_digest(graph: Graph) -> str:
    places, parts = {node: i for i, node in enumerate(graph.nodes)}, []
    for node in graph.nodes:
        term = node.detail
        detail = [term.signal, term.steps, term.decay, term.quadrature, term.weights] if node.op == "term" else [term]
        parts += [node.op, node.size, [places[arg] for arg in node.args], *detail]
    return _digest(*parts)


def _fingerprints(model: Model) -> dict[str, str]:
    """Hashes of what the problem computes."""
    draws = Sampler(model, 0, "fingerprint", "float64").draws(0, 2)
    return {
        "drift, diffusion, running or constraint": _graph_digest(Graph(model.equations, model.name)),
        "terminal": _graph_digest(model.terminal),
        "observe": _graph_digest(model.observe) if model.observe else "",
        "history": _digest(draws.history, model.past_controls(model.control_steps)),
        "noise": _digest(draws.noise),
        "grid, bounds, sign or penalty": _digest(model.times, model.low, model.high, model.sign, model.penalty),
    }


def describe_pde(equation: Equation) -> dict[str, Any]:
    pde, digests = equation.pde, {"grid or start": _digest(equation.horizon, equation.steps, equation.start)}
    for k in range(equation.steps):
        for name, graph in equation.graphs(k * equation.h).items():
            digests[name] = _digest(digests.get(name), _graph_digest(graph))
    return {
        "name": equation.name,
        "parameters": plain_parameters(pde),
        "obstacle": pde.obstacle is not None,
        "horizon": equation.horizon,
        "steps": equation.steps,
        "start": equation.start.tolist(),
        "exact": None if pde.exact is None else checks.number("exact", pde.exact),
        "fingerprint": digests,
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
    then = saved.get("fingerprint", now["fingerprint"])  # a solution of format 1 has none
    return named or [f"the problem's {part} changed" for part in then if then[part] != now["fingerprint"].get(part)]


def settings_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The half step may be added to a run, and the rates are named only if nothing that they follow from is."""
    own = {name: value for name, value in now.items() if name not in ("network", "rates", "half_step")}
    changes = differences(saved.get("network", {}), now["network"]) + differences({"method": "global"} | saved, own)
    return changes or differences(saved, {"rates": now.get("rates")})


def refuse_changes(path: object, changes: list[str]) -> None:
    if changes:
        raise ValueError(f"Cannot resume {path}: {'; '.join(changes)}. Restore that, or start anew in another file.")
