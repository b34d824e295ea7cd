"""Policies and checkpoints as HDF5 groups. The names here are the file format."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from sddenet.model.control_sets import set_from
from sddenet.policies.known import Known
from sddenet.policies.networks import MLP, NETWORKS, network_from
from sddenet.policies.policy import Policy
from sddenet.policies.scaling import OutputMap, Standardiser
from sddenet.policies.staged import StagedPolicy
from sddenet.support import hdf5

from .term_storage import read_term, write_term

_POLICY_SIZES = ("horizon", "steps", "state_dim", "noise_dim", "history_steps", "windowed")
_POLICY_FLAGS = ("moving_bounds", "stationary", "sensed")  # stored where they hold
_CONTROL_ARRAYS = ("maps", "offset", "scale", "gain", "shift", "low", "high")


def write_policy(group: h5py.Group, policy: Policy) -> None:
    hdf5.put_json(group, "network", policy.network.settings())
    hdf5.put_attributes(group, {name: getattr(policy, name) for name in _POLICY_SIZES})
    hdf5.put_array(group, "past_controls", policy.past_controls, "time", "control")
    hdf5.put_array(group, "clock", policy.clock, "time")
    hdf5.put_array(group, "centre", policy.inputs.centre, "observation")
    hdf5.put_array(group, "spread", policy.inputs.inverse_scale, "observation")
    for name in _CONTROL_ARRAYS:
        hdf5.put_array(group, name, getattr(policy.outputs, name), "control")
    hdf5.put_attributes(group, {name: True for name in _POLICY_FLAGS if getattr(policy, name)})
    if policy.control_set:
        hdf5.put_json(group, "control_set", [part.settings() for part in policy.control_set])
    for index, known in enumerate(policy.known):
        own = group.create_group(f"known/{index}")
        hdf5.put_json(own, "facts", {name: getattr(known, name) for name in ("name", "shape", "centre", "deviation")})
        hdf5.put_array(own, "range", np.reshape([known.low, known.high], (2, -1)), "end", "component")
    for name, matrix in policy.weights.items():
        hdf5.put_array(group, f"weights/{name}", matrix, "output", "input")
    if policy.terms is not None:
        terms = group.create_group("terms")
        for index, term in enumerate(policy.terms):
            write_term(terms.create_group(str(index)), term)


def _read_known(group: h5py.Group) -> Known:
    facts = hdf5.get_json(group, "facts")
    low, high = group["range"][()].reshape(2, *facts["shape"])
    return Known(str(facts["name"]), low, high, float(facts["centre"]), float(facts["deviation"]))


def read_policy(group: h5py.Group, kinds: dict[str, Any] = NETWORKS) -> Policy:
    arrays, facts, terms = hdf5.get_arrays(group), hdf5.get_attributes(group), None
    if "terms" in group:
        components = {"x": facts["state_dim"], "u": len(arrays["maps"])}
        terms = [read_term(group["terms"][str(i)], components) for i in range(len(group["terms"]))]
    parts = tuple(map(set_from, hdf5.get_json(group, "control_set"))) if "control_set" in group else ()
    network, weights = network_from(hdf5.get_json(group, "network"), kinds), hdf5.get_arrays(group["weights"])
    inputs = Standardiser(arrays["centre"], arrays["spread"])
    outputs = OutputMap(**{name: arrays[name] for name in _CONTROL_ARRAYS})
    known = tuple(_read_known(group[f"known/{i}"]) for i in range(len(group.get("known", ()))))
    flags: dict[str, Any] = {name: bool(facts.get(name)) for name in _POLICY_FLAGS}
    policy = Policy(
        network=network, terms=terms, weights=weights, inputs=inputs, outputs=outputs, clock=arrays["clock"],
        past_controls=arrays["past_controls"], **{name: facts[name] for name in _POLICY_SIZES},
        control_set=parts, known=known, **flags,
    )  # fmt: skip
    # Kernels trust these sizes, so a file's word is not taken for them.
    fits = all(arrays[name].shape[-1] == policy.control_dim for name in ("past_controls", *_CONTROL_ARRAYS))
    fits &= inputs.centre.shape == inputs.inverse_scale.shape and inputs.centre.ndim == policy.clock.ndim == 1
    fits &= all(weights[matrix.name].shape == (matrix.rows, matrix.cols) for matrix in policy.layout.matrices)
    fits &= not parts or sum(part.size for part in parts) == policy.control_dim
    fits &= not any(term.reads_control for term in terms or [])
    if not (fits and policy.warm >= 0 and 0 <= policy.windowed <= policy.reading_size):
        raise ValueError("the policy's arrays do not fit together")
    return policy


def write_staged(group: h5py.Group, policy: StagedPolicy) -> None:
    hdf5.put_attributes(group, {"start_value": policy.start_value})
    hdf5.put_array(group, "residuals", policy.residuals, "step")
    if policy.quadratics is not None:
        hdf5.put_array(group, "quadratics", policy.quadratics, "step", "number")
    for name, first, weights in (
        ("actor", policy, policy.actor_weights),
        ("critic", policy.critic, policy.critic_weights),
    ):
        write_policy(group.create_group(name), first)
        hdf5.put_array(group, f"{name}_weights", weights, "step", "weight")


def read_staged(group: h5py.Group) -> StagedPolicy:
    actor, critic = read_policy(group["actor"], {"mlp": MLP}), read_policy(group["critic"])
    arrays = hdf5.get_arrays(group)
    shapes = {"actor_weights": (actor.steps, actor.parameter_count), "residuals": (actor.steps,)}
    shapes["critic_weights"] = actor.steps, critic.parameter_count
    if "quadratics" in arrays:
        shapes["quadratics"] = actor.steps, arrays["quadratics"].shape[-1]
    if {name: array.shape for name, array in arrays.items()} != shapes:
        raise ValueError("the steps' weights do not fit their networks")
    return StagedPolicy(**actor.fields(), critic=critic, **arrays, **hdf5.get_attributes(group))


def write_checkpoint(group: h5py.Group, state: dict[str, Any]) -> None:
    """Its values are numbers, None, arrays or tuples of them, lists of text, policies and such dictionaries."""
    for name, value in state.items():
        if isinstance(value, StagedPolicy):
            write_staged(group.create_group(name), value)
        elif isinstance(value, Policy):
            write_policy(group.create_group(name), value)
        elif isinstance(value, dict):
            write_checkpoint(group.create_group(name), value)
        elif isinstance(value, np.ndarray | tuple):
            hdf5.put_array(group, name, value, "element")
        elif isinstance(value, list):
            hdf5.put_json(group, name, value)
        else:
            hdf5.put_attributes(group, {name: value})


def read_checkpoint(group: h5py.Group, kinds: dict[str, Any] = NETWORKS) -> dict[str, Any]:
    state = hdf5.get_attributes(group)
    for name, item in group.items():
        if isinstance(item, h5py.Dataset):
            state[name] = hdf5.get_json(group, name) if item.dtype.kind == "S" else item[()]
        elif "start_value" in item.attrs:
            state[name] = read_staged(item)
        else:
            state[name] = read_policy(item, kinds) if "network" in item else read_checkpoint(item, kinds)
    return state
