"""Describing a run's problem and libraries, and telling whether two runs are the same."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import platform
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from sddenet import __version__
from sddenet.engine import cache
from sddenet.model.parameters import constructor_arguments, parameters
from sddenet.model.pde import PDE, Equation
from sddenet.model.problem import Statement
from sddenet.model.random import Random
from sddenet.model.sampling import Sampler, generator
from sddenet.model.traced import Model
from sddenet.problems import PROBLEMS
from sddenet.support import checks
from sddenet.tracing.graph import Graph

from .reach import data_read

UNSAVED = "<not stored>"
DRAWN_PATHS, DRAWN_VALUES = 4096, 2**17  # the most of each that a fingerprint draws
SAMPLES = 16  # of a Random parameter's draws
_DATA = " or its data"
_TYPED = "_typed_values"


def plain(value: Any) -> Any:
    """A parameter as JSON. Large arrays and other objects are only named; the fingerprint covers their effect."""
    if isinstance(value, Random):
        return f"{UNSAVED} {value!r}"
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist()) if value.size <= 40_000 else f"{UNSAVED} array of shape {value.shape}"
    if isinstance(value, list | tuple):
        return [plain(item) for item in value] if len(value) <= 40_000 else f"{UNSAVED} list of {len(value)}"
    return (
        value if value is None or isinstance(value, bool | int | float | str) else f"{UNSAVED} {type(value).__name__}"
    )


def is_stored(value: Any) -> bool:
    """Whether a saved parameter is all there."""
    return all(map(is_stored, value)) if isinstance(value, list) else not str(value).startswith(UNSAVED)


def plain_parameters(problem: Statement) -> dict[str, Any]:
    return {name: plain(value) for name, value in parameters(problem).items()}


def note_typed(problem: Statement, values: dict[str, Any]) -> None:
    """Have the problem's results files record the `values` that the command line gave it."""
    vars(problem)[_TYPED] = values


def typed_values(problem: Statement) -> dict[str, Any] | None:
    return vars(problem).get(_TYPED)


def class_defaults(problem: Statement) -> dict[str, Any]:
    """The parameters as the class states them, before its constructor runs. Those without a default are not stored."""
    kind = type(problem)
    defaults = {name: getattr(kind, name) for name in parameters(problem) if hasattr(kind, name)}
    defaults |= {name: argument.default for name, argument in constructor_arguments(kind).items()}
    for field in getattr(kind, "__dataclass_fields__", {}).values():
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return {name: plain(value) for name, value in defaults.items()}


def _as_typed(value: Any) -> Any:
    """Unlike a parameter, a typed dictionary is stored if JSON can hold it."""
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(value)) == value:
            return value
    return plain(value)


def _parameters(problem: Statement) -> dict[str, Any]:
    """With where they came from: the `set` values of a command, or the names `given` other values in Python."""
    values = plain_parameters(problem)
    if (typed := typed_values(problem)) is not None:
        return {"parameters": values, "set": {name: _as_typed(value) for name, value in typed.items()}}
    defaults = class_defaults(problem)
    return {
        "parameters": values,
        "given": [name for name in values if values[name] != defaults.get(name, values[name])],
    }


def _digest(*parts: Any, dtype: type = np.float32) -> str:
    """In files, numbers count to float32, so that other machines agree."""
    with np.errstate(over="ignore"):
        data = [p.astype(dtype).tobytes() if isinstance(p, np.ndarray) else repr(p).encode() for p in parts]
    return hashlib.sha256(b"|".join(data)).hexdigest()[:16]


def _graph_digest(graph: Graph, dtype: type) -> str:
    places, parts = {node: i for i, node in enumerate(graph.nodes)}, []
    for node in graph.nodes:
        term = node.detail
        detail = [term.signal, term.steps, term.decay, term.quadrature, term.weights] if node.op == "term" else [term]
        if node.op == "parameter":
            detail = [term.shape, getattr(term, "known", None), term.samples[:SAMPLES]]
        if node.op == "term" and not term.plain:
            inner = (part and _graph_digest(Graph([part.output]), dtype) for part in (term.delay, term.source))
            detail += [np.array(term.short), *inner]
        parts += [node.op, node.size, [places[arg] for arg in node.args], *detail]
    return _digest(*parts, dtype=dtype)


def _data_digests(model: Model, dtype: type) -> dict[str, str]:
    """Hashes of many histories and noises, and of the data that they are drawn from, which shows what draws can miss.

    Whatever changes in the drawing is a method's own state, and is left out.
    """
    problem, methods = model.problem, ("history", "noise")
    before = {method: data_read(problem, method) for method in methods}
    size = max((model.history_steps + 1) * model.n, model.steps * model.noises)
    paths = min(max(DRAWN_VALUES // size, 2), DRAWN_PATHS)
    draws, digests = Sampler(model, 0, "more of the fingerprint", "float64").draws(0, paths), {}
    for method in methods:
        drawn, parts = getattr(draws, method), []
        if drawn is not None and len(drawn) > 1:
            after = data_read(problem, method)
            data = {item for place, items in after.items() if before[method].get(place) == items for item in items}
            # One sum, since among so many numbers, some would round otherwise on another machine.
            parts = [sorted(data), np.asarray(np.sum(drawn * generator("weights").uniform(-1, 1, drawn.shape)))]
        digests[method + _DATA] = _digest(*parts, dtype=dtype)
    return digests


def _members_digest(model: Model, dtype: type) -> str:
    members, graphs = model.members, [node and Graph([node], model.name) for node in (model.stated.stop, model.bounds)]
    numbers = np.array([-1.0 if members.chance is None else members.chance, members.discount, members.stationary])
    parts = [graph and _graph_digest(graph, dtype) for graph in graphs]
    return _digest(*parts, members.control_set, numbers, members.sensor_noise, dtype=dtype)


def _fingerprints(model: Model, dtype: type = np.float32) -> dict[str, str]:
    """Hashes of what the problem computes. Saved files hold them, so an entry may be added but never changed."""
    draws = Sampler(model, 0, "fingerprint", "float64").draws(0, 2)
    grid = model.times, model.low, model.high, model.sign, model.penalty
    return {
        "drift, diffusion, running or constraint": _graph_digest(Graph(model.equations, model.name), dtype),
        "terminal": _graph_digest(Graph(list(model.stated.end), model.name), dtype),
        "observe": _graph_digest(model.readings, dtype) if model.readings else "",
        "stop, control set, bounds, chance, discount or sensor noise": _members_digest(model, dtype),
        "history": _digest(draws.history, model.past_controls(model.control_steps), dtype=dtype),
        "noise": _digest(draws.noise, dtype=dtype),
        "grid, bounds, sign or penalty": _digest(*grid, dtype=dtype),
        **_data_digests(model, dtype),
        **({"population": _digest(model.population, model.common)} if model.population > 1 else {}),
        **({"Random parameters": _digest(draws.parameters, dtype=dtype)} if model.family.drawn else {}),
    }


def _pde_fingerprints(equation: Equation, dtype: type = np.float32) -> dict[str, str]:
    digests = {"grid or start": _digest(equation.horizon, equation.steps, equation.start, dtype=dtype)}
    for k in range(equation.steps):
        for name, graph in equation.graphs(k * equation.h).items():
            digests[name] = _digest(digests.get(name), _graph_digest(graph, dtype))
    return digests


def _behaviour(problem: Any) -> Iterator[Any]:
    """A closed form can be slow, so it comes last."""
    if isinstance(problem, PDE):
        yield _pde_fingerprints(Equation(problem), np.float64)
        yield problem.exact
    else:
        model = Model(problem)
        yield _fingerprints(model, np.float64), model.state_names, model.control_names
        yield model.solution and _graph_digest(model.rule(model.solution), np.float64)


def behave_alike(first: Any, second: Any) -> bool:
    """Whether two problems, or two PDEs, compute and report the same, to the last bit."""
    return all(a == b for a, b in zip(_behaviour(first), _behaviour(second), strict=True))


def describe_pde(equation: Equation) -> dict[str, Any]:
    pde = equation.pde
    return {
        "name": equation.name,
        "parameters": plain_parameters(pde),
        "obstacle": pde.obstacle is not None,
        "horizon": equation.horizon,
        "steps": equation.steps,
        "start": equation.start.tolist(),
        "exact": None if pde.exact is None else checks.number("exact", pde.exact),
        "fingerprint": _pde_fingerprints(equation),
    }


def describe(model: Model) -> dict[str, Any]:
    built_in = {kind: name for name, kind in PROBLEMS.items()}.get(type(model.problem))
    return {
        "name": built_in or model.name,
        "built_in": built_in is not None,
        **_parameters(model.problem),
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
        if name in saved and repr(plain(saved[name])) != repr(plain(now[name])) and saved[name] != now[name]
    ]
    return [f"{name} was {str(saved[name])[:60]} and is now {str(now[name])[:60]}" for name in changed]


def named_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Of two problems' names and parameters."""
    renamed = differences({"the problem": saved["name"]}, {"the problem": now["name"]})
    return renamed + differences(saved["parameters"], now["parameters"])


def computed_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Of two problems' equations and data. An older file has fewer hashes, and a solution of format 1 has none."""
    then, hashes = saved.get("fingerprint", {}), now["fingerprint"]
    parts = [part for part in then if then[part] != hashes.get(part)]
    repeated = {part + _DATA for part in parts}
    return [f"the problem's {part} changed" for part in parts if part not in repeated]


def problem_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return named_differences(saved, now) or computed_differences(saved, now)


def settings_differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The half step may be added to a run, and the rates are named only if nothing that they follow from is."""
    own = {name: value for name, value in now.items() if name not in ("network", "rates", "half_step")}
    changes = differences(saved.get("network", {}), now["network"]) + differences({"method": "global"} | saved, own)
    return changes or differences(saved, {"rates": now.get("rates")})


def refuse_changes(path: object, changes: list[str]) -> None:
    if changes:
        raise ValueError(f"Cannot resume {path}: {'; '.join(changes)}. Restore that, or start anew in another file.")
