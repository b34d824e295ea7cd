"""A result as HDF5, laid out as docs/results.md says."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from sddenet.evaluation.estimates import Comparison, Estimate
from sddenet.policies.networks import VALUE_NETWORKS
from sddenet.policies.staged import StagedPolicy
from sddenet.support import hdf5
from sddenet.support.files import destination

from .generator import Generator
from .generator_storage import read_generator, write_generator
from .policy_storage import read_checkpoint, read_policy, read_staged, write_checkpoint, write_policy, write_staged
from .result import Result
from .solution import Solution

_RUN_FACTS = ("iterations", "seconds", "finished", "skipped", "levelled_off", "curve_reference")
_DOCUMENTS = ("problem", "settings", "versions", "notes")
_KEYS = {  # that readers rely on
    "problem": "name built_in parameters maximize state_names control_names fingerprint",
    "settings": "seed batch_size dtype risk preset iterations learning_rate network test_paths device half_step",
}
_SOLUTION_FACTS = ("value", "error_estimate", "seconds", "finished")
_SAMPLE_AXES = {
    "mean_x": ("population", "time", "state"),
    "mean_u": ("population", "step", "control"),
    "percentiles_x": ("percent", "time", "state"),
    "percentiles_u": ("percent", "step", "control"),
    "t": ("time",),
    "x": ("path", "time", "state"),
    "u": ("path", "step", "control"),
    "history": ("path", "point", "state"),
    "objective": ("path",),
    "stopped": ("path",),
    "value": ("path", "step"),
}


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
    if result.staged:
        write_staged(group.create_group("stages"), result.staged)
    if not isinstance(result.policy, StagedPolicy):
        write_policy(group.create_group("policy"), result.policy)
    for name, values in result.curve.items():
        hdf5.put_array(group, f"curve/{name}", values, "point")
    for name, values in result.samples.items():
        hdf5.put_array(group, f"samples/{name}", values, *_SAMPLE_AXES[name.removeprefix("reference_")])
    for name in "test", "constant", "holdout", "holdout_constant", "guide", "half_step":
        _write_estimate(group, name, getattr(result, name))
    if result.checkpoint is not None:
        write_checkpoint(group.create_group("checkpoint"), result.checkpoint)


def read_result(group: h5py.Group) -> Result:
    facts = hdf5.get_attributes(group)
    documents = {name: hdf5.get_json(group, name) for name in _DOCUMENTS}
    for name, keys in _KEYS.items():
        if missing := set(keys.split()) - documents[name].keys():
            raise ValueError(f"its {name} lacks {', '.join(sorted(missing))}")
    return Result(
        policy=read_policy(group["policy"]) if "policy" in group else read_staged(group["stages"]),
        stages=read_staged(group["stages"]) if "policy" in group and "stages" in group else None,
        curve=hdf5.get_arrays(group["curve"]),
        samples=hdf5.get_arrays(group["samples"]) if "samples" in group else {},
        test=_read_estimate(group, "test", Estimate),
        constant=_read_estimate(group, "constant", Comparison),
        holdout=_read_estimate(group, "holdout", Estimate),
        holdout_constant=_read_estimate(group, "holdout_constant", Comparison),
        guide=_read_estimate(group, "guide", Comparison),
        half_step=_read_estimate(group, "half_step", Estimate),
        checkpoint=read_checkpoint(group["checkpoint"]) if "checkpoint" in group else None,
        **{name: facts[name] for name in _RUN_FACTS if name in facts},
        **documents,
    )


def write_solution(group: h5py.Group, solution: Solution) -> None:
    """The networks differ only in their weights."""
    hdf5.put_attributes(group, {name: getattr(solution, name) for name in _SOLUTION_FACTS})
    for name in _DOCUMENTS:
        hdf5.put_json(group, name, getattr(solution, name))
    write_policy(group.create_group("network"), solution.networks[0])
    stacked = np.stack([network.flat_weights() for network in solution.networks])
    hdf5.put_array(group, "weights", stacked, "step", "weight")
    hdf5.put_array(group, "residuals", solution.residuals, "step")
    if solution.checkpoint is not None:
        write_checkpoint(group.create_group("checkpoint"), solution.checkpoint)


def read_solution(group: h5py.Group) -> Solution:
    first, facts = read_policy(group["network"], VALUE_NETWORKS), hdf5.get_attributes(group)
    networks = [first.with_weights(weights) for weights in group["weights"][()]]
    documents = {name: hdf5.get_json(group, name) for name in _DOCUMENTS if name != "notes" or name in group}
    checkpoint = read_checkpoint(group["checkpoint"], VALUE_NETWORKS) if "checkpoint" in group else None
    return Solution(
        networks=networks, residuals=group["residuals"][()], checkpoint=checkpoint, **documents,
        **{name: facts[name] for name in _SOLUTION_FACTS if name in facts},
    )  # fmt: skip


WRITERS: dict[str, Callable[[h5py.Group, Any], None]] = {
    "run": write_result,
    "solution": write_solution,
    "generator": write_generator,
}
READERS: dict[str, Callable[[h5py.Group], Any]] = {
    "run": read_result,
    "solution": read_solution,
    "generator": read_generator,
}


def save(outcome: Result | Solution | Generator, path: str | os.PathLike[str], overwrite: bool) -> None:
    with hdf5.writing(destination(path, overwrite), outcome.kind, overwrite) as file:
        WRITERS[outcome.kind](file, outcome)


def load_kind(path: str | os.PathLike[str], *kinds: str) -> Any:
    with hdf5.reading(path, *kinds) as file:
        return READERS[hdf5.get_attributes(file)["kind"]](file)


def load(path: str | os.PathLike[str], problem: Any = None) -> Any:
    """A saved Result, Generator, or a PDE's Solution. Nothing that the file names is imported or run.

    Pass the `problem` to have the policy checked against it, and to give a controller its `observe`,
    or a solution its obstacle.
    """
    outcome = load_kind(path, *READERS)
    if problem is not None:
        outcome.attach(problem)
    return outcome
