"""A result as HDF5, laid out as docs/results.md says."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import h5py
import numpy as np

from . import hdf5
from .evaluation import Comparison, Estimate
from .files import destination
from .local.equation import Equation
from .local.solution import Solution
from .model import Model
from .networks import MLP, NETWORKS, SlopedMLP, network_from
from .past import Term
from .policy import Policy
from .result import Result
from .staged import StagedPolicy

_POLICY_ARRAYS = {
    "past_controls": ("time", "control"),
    "clock": ("time",),
    **dict.fromkeys(("centre", "spread"), ("observation",)),
    **dict.fromkeys(("maps", "offset", "scale", "gain", "shift", "low", "high"), ("control",)),
}
_POLICY_SIZES = ("horizon", "steps", "state_dim", "noise_dim", "history_steps", "windowed")
_RUN_FACTS = ("iterations", "seconds", "finished", "skipped", "levelled_off", "curve_reference")
_DOCUMENTS = ("problem", "settings", "versions", "notes")
_KEYS = {  # that readers rely on
    "problem": "name built_in parameters maximize state_names control_names fingerprint",
    "settings": "seed batch_size dtype risk preset iterations learning_rate network test_paths device half_step",
}
_SOLUTION_DOCUMENTS = ("problem", "settings", "versions")
_SAMPLE_AXES = {
    "t": ("time",),
    "x": ("path", "time", "state"),
    "u": ("path", "step", "control"),
    "objective": ("path",),
    "value": ("path", "step"),
}


def _write_policy(group: h5py.Group, policy: Policy) -> None:
    hdf5.put_json(group, "network", policy.network.settings())
    hdf5.put_attributes(group, {name: getattr(policy, name) for name in _POLICY_SIZES})
    for name, axes in _POLICY_ARRAYS.items():
        hdf5.put_array(group, name, getattr(policy, name), *axes)
    for name, matrix in policy.weights.items():
        hdf5.put_array(group, f"weights/{name}", matrix, "output", "input")
    if policy.terms is not None:
        terms = group.create_group("terms")
        for index, term in enumerate(policy.terms):
            entry = terms.create_group(str(index))
            hdf5.put_attributes(entry, vars(term) | {"weights": None})
            if term.weights is not None:
                hdf5.put_array(entry, "weights", term.weights, "time", "point", "output", "component")


def _read_term(group: h5py.Group) -> Term:
    term = Term(**hdf5.get_attributes(group), **hdf5.get_arrays(group))
    weighted = (
        term.weights is not None and term.weights.shape[1] == term.steps + (term.signal == "x") and len(term.weights)
    )
    valid = {"lag": term.steps >= (term.signal == "u"), "memory": term.steps >= -1, "weighted": weighted}[term.kind]
    if not valid or term.signal not in ("x", "u"):
        raise ValueError("a delay term is not valid")
    return term


def _read_policy(group: h5py.Group, kinds: dict[str, Any] = NETWORKS) -> Policy:
    terms = [_read_term(group["terms"][str(i)]) for i in range(len(group["terms"]))] if "terms" in group else None
    arrays = {name: group[name][()] for name in _POLICY_ARRAYS}
    network, weights = network_from(hdf5.get_json(group, "network"), kinds), hdf5.get_arrays(group["weights"])
    policy = Policy(network=network, terms=terms, weights=weights, **hdf5.get_attributes(group), **arrays)
    # Kernels trust these sizes, so a file's word is not taken for them.
    sizes = {"control": policy.control_dim, "observation": len(policy.centre)}
    fits = all(
        arrays[name].shape[-1] == sizes.get(axes[-1], len(policy.clock)) for name, axes in _POLICY_ARRAYS.items()
    )
    fits &= all(weights[layer.name].shape == (layer.rows, layer.cols) for layer in policy.shape.layers)
    widths = {"x": policy.state_dim, "u": policy.control_dim}
    fits &= all(t.weights is None or t.weights.shape[3:] in ((), (widths[t.signal],)) for t in terms or [])
    if not (fits and policy.warm >= 0 and 0 <= policy.windowed <= len(policy.centre)):
        raise ValueError("the policy's arrays do not fit together")
    return policy


def _write_staged(group: h5py.Group, policy: StagedPolicy) -> None:
    hdf5.put_attributes(group, {"start_value": policy.start_value})
    hdf5.put_array(group, "residuals", policy.residuals, "step")
    for name, first, weights in (
        ("actor", policy, policy.actor_weights),
        ("critic", policy.critic, policy.critic_weights),
    ):
        _write_policy(group.create_group(name), first)
        hdf5.put_array(group, f"{name}_weights", weights, "step", "weight")


def _read_staged(group: h5py.Group) -> StagedPolicy:
    actor, critic = (_read_policy(group[name], {"mlp": MLP}) for name in ("actor", "critic"))
    arrays = hdf5.get_arrays(group)
    shapes = {"actor_weights": (actor.steps, actor.parameter_count), "residuals": (actor.steps,)}
    shapes["critic_weights"] = actor.steps, critic.parameter_count
    if {name: array.shape for name, array in arrays.items()} != shapes:
        raise ValueError("the steps' weights do not fit their networks")
    return StagedPolicy(**vars(actor), critic=critic, **arrays, **hdf5.get_attributes(group))


def _write_estimate(group: h5py.Group, name: str, estimate: Estimate | Comparison | None) -> None:
    if estimate is not None:
        hdf5.put_attributes(group.create_group(name), vars(estimate) | {"reference": None})
        _write_estimate(group[name], "reference", getattr(estimate, "reference", None))


def _read_estimate(group: h5py.Group, name: str, kind: type) -> Any:
    if name not in group:
        return None
    reference = {"reference": _read_estimate(group[name], "reference", Comparison)} if kind is Estimate else {}
    return kind(**hdf5.get_attributes(group[name]), **reference)


def write_result(group: h5py.Group, result: Result) -> None:
    hdf5.put_attributes(group, {name: getattr(result, name) for name in _RUN_FACTS})
    for name in _DOCUMENTS:
        hdf5.put_json(group, name, getattr(result, name))
    if isinstance(result.policy, StagedPolicy):
        _write_staged(group.create_group("stages"), result.policy)
    else:
        _write_policy(group.create_group("policy"), result.policy)
    for name, values in result.curve.items():
        hdf5.put_array(group, f"curve/{name}", values, "point")
    for name, values in result.samples.items():
        hdf5.put_array(group, f"samples/{name}", values, *_SAMPLE_AXES[name.removeprefix("reference_")])
    for name in "test", "constant", "guide", "half_step":
        _write_estimate(group, name, getattr(result, name))
    if result.checkpoint is not None:
        state = group.create_group("checkpoint")
        for name, value in result.checkpoint.items():
            if isinstance(value, Policy):
                _write_policy(state.create_group(name), value)
            elif isinstance(value, np.ndarray):
                hdf5.put_array(state, name, value, "element")
            else:
                hdf5.put_attributes(state, {name: value})


def read_result(group: h5py.Group) -> Result:
    facts, checkpoint = hdf5.get_attributes(group), None
    if state := group.get("checkpoint"):
        policies = {name: _read_policy(item) for name, item in state.items() if isinstance(item, h5py.Group)}
        checkpoint = hdf5.get_attributes(state) | hdf5.get_arrays(state) | policies
    documents = {name: hdf5.get_json(group, name) for name in _DOCUMENTS}
    for name, keys in _KEYS.items():
        if missing := set(keys.split()) - documents[name].keys():
            raise ValueError(f"its {name} lacks {', '.join(sorted(missing))}")
    return Result(
        policy=_read_staged(group["stages"]) if "stages" in group else _read_policy(group["policy"]),
        curve=hdf5.get_arrays(group["curve"]),
        samples=hdf5.get_arrays(group["samples"]) if "samples" in group else {},
        test=_read_estimate(group, "test", Estimate),
        constant=_read_estimate(group, "constant", Comparison),
        guide=_read_estimate(group, "guide", Comparison),
        half_step=_read_estimate(group, "half_step", Estimate),
        checkpoint=checkpoint,
        **{name: facts[name] for name in _RUN_FACTS if name in facts},
        **documents,
    )


def write_solution(group: h5py.Group, solution: Solution) -> None:
    """The networks differ only in their weights."""
    hdf5.put_attributes(group, {"value": solution.value, "seconds": solution.seconds})
    for name in _SOLUTION_DOCUMENTS:
        hdf5.put_json(group, name, getattr(solution, name))
    _write_policy(group.create_group("network"), solution.networks[0])
    stacked = np.stack([network.flat_weights() for network in solution.networks])
    hdf5.put_array(group, "weights", stacked, "step", "weight")
    hdf5.put_array(group, "residuals", solution.residuals, "step")


def read_solution(group: h5py.Group) -> Solution:
    first, facts = _read_policy(group["network"], {"mlp": MLP, "sloped": SlopedMLP}), hdf5.get_attributes(group)
    networks = [first.with_weights(weights) for weights in group["weights"][()]]
    documents = {name: hdf5.get_json(group, name) for name in _SOLUTION_DOCUMENTS}
    return Solution(facts["value"], networks, group["residuals"][()], seconds=facts["seconds"], **documents)


def save(result: Result | Solution, path: str | os.PathLike[str], overwrite: bool) -> None:
    with hdf5.writing(
        destination(path, overwrite), "run" if isinstance(result, Result) else "solution", overwrite
    ) as file:
        if isinstance(result, Result):
            write_result(file, result)
        else:
            write_solution(file, result)


def load_run(path: str | os.PathLike[str]) -> Result:
    with hdf5.reading(path, "run") as file:
        return read_result(file)


def load(path: str | os.PathLike[str], problem: Any = None) -> Any:
    """A saved Result, or a PDE's Solution. Nothing that the file names is imported or run.

    Pass the `problem` to have the policy checked against it, and to give a controller its `observe`,
    or a solution its obstacle.
    """
    with hdf5.reading(path, "run", "solution") as file:
        result = read_result(file) if file.attrs["kind"] == "run" else read_solution(file)
    if isinstance(result, Solution):
        result.pde = problem and Equation(problem).pde
    elif problem is not None:
        result.policy.observation(Model(problem))
        result.policy = dataclasses.replace(result.policy, problem=problem)
    return result
