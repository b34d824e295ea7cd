"""From observed states and controls to the transitions that a fit scores."""

from __future__ import annotations

from typing import Any

import numpy as np

from sddenet.model.recorder import Recorder
from sddenet.model.step import flattened
from sddenet.model.traced import Model
from sddenet.model.trajectory import Trajectory
from sddenet.support import checks, limits
from sddenet.support.checks import Array
from sddenet.support.observations import read_observations

from .dynamics import Transitions


def _padded(paths: list[Array], rows: int) -> Array:
    return np.array([np.pad(path, ((0, rows - len(path)), (0, 0)), mode="edge") for path in paths])


def _require_same_times(data: Any, controls: Any) -> None:
    """If both have dates, the controls' must be among the data's, and reach its last step."""
    if not (hasattr(data, "iloc") and hasattr(controls, "iloc") and data.index.dtype.kind == "M"):
        return
    if controls.index.dtype.kind == "M" and not (
        controls.index.isin(data.index).all() and controls.index[-1] >= data.index[-2]
    ):
        raise ValueError(
            f"controls runs from {controls.index[0]} to {controls.index[-1]}, and data from {data.index[0]} to "
            f"{data.index[-1]}. Give them the same times, as with controls.reindex(data.index)."
        )


def _recorded_controls(model: Model, controls: Any, paths: int) -> list[Array] | None:
    """For each path, or None if they are constant."""
    if callable(controls) or hasattr(controls, "controller") or hasattr(controls, "policy"):
        raise TypeError("controls must be the values that were applied, such as sd.simulate(...).u, and not a policy.")
    listed = controls.tolist() if isinstance(controls, np.ndarray) and controls.ndim < 2 else controls
    is_one = isinstance(listed, list | tuple) and len(listed) == model.m and all(map(np.isscalar, listed))
    if controls is None or np.isscalar(listed) or is_one:
        return None
    if isinstance(controls, np.ndarray) and model.m == 1 < paths and controls.shape[:-1] == (paths,):
        controls = controls[..., None]
    given = read_observations("controls", controls, model.control_names).paths
    if len(given) not in (1, paths):
        raise ValueError(f"controls has {len(given)} paths, and data has {paths}.")
    return given * (paths // len(given))


def _origin(model: Model, lengths: list[int], recorded: list[Array] | None) -> int:
    """The row of time 0. Controls for just the problem's steps show how long a delayed problem's history is."""
    before = lengths[0] - 1 - model.steps
    for_its_steps = recorded and {len(own) for own in recorded} == {model.steps} and len(set(lengths)) == 1
    if for_its_steps and model.history_steps and 0 <= before <= model.steps:
        return before
    return model.history_steps


def _with_past(model: Model, own: Array, length: int, origin: int) -> Array:
    """One path's controls up to its last step. Those that are not given are the problem's `control_history`."""
    steps, past = length - 1 - origin, model.past_controls(max(model.control_steps, origin))
    if len(own) not in (length, length - 1, steps):
        from_zero = f", or {steps} for those from time 0 on" if origin else ""
        raise ValueError(
            f"controls has {len(own)} rows, and data has {length}. Give {length - 1}, one for each step{from_zero}."
        )
    own = own[: length - 1]
    return np.vstack([past[: len(past) + steps - len(own)], own])


def _until_stopped(transitions: Transitions) -> Transitions:
    model = transitions.model
    stop, recorder = model.members.stop, Recorder(model.n, model.m, model.noises, model.h, timeless=False)
    times = np.array(transitions.steps) * model.horizon / model.steps
    node = recorder.record(stop, lambda t, x, u, noise: flattened(stop(t, x, u)), times)
    stopped = np.logical_or.accumulate(transitions.path.over(node, transitions.steps)[..., 0] != 0, axis=1)
    return transitions.where(~stopped[transitions.used])


def observed_transitions(model: Model, data: Any, controls: Any) -> Transitions:
    """Time 0 is the last row of the history. Shorter paths are padded, and a path counts until it stops."""
    paths = read_observations("data", data, model.state_names).paths
    lengths, recorded = [len(path) for path in paths], _recorded_controls(model, controls, len(paths))
    origin = _origin(model, lengths, recorded)
    if min(lengths) < origin + 2:
        raise ValueError(
            f"data has {'a path of ' * (len(paths) > 1)}{min(lengths)} rows, which is too few: {model.name} needs "
            f"{origin + 1} of history, up to time 0, and then the states that followed."
        )
    if model.population > 1 and (len(paths) % model.population or min(lengths) < max(lengths)):
        raise ValueError(
            f"data has {len(paths)} paths, and {model.name} needs whole populations of {model.population}, side by "
            "side and of one length. Set `population` to the number of members that were observed together."
        )
    _require_same_times(data, controls)
    steps = max(lengths) - 1 - origin
    limits.require_memory(32 * len(paths) * max(lengths) * (model.n + model.m), "Holding the paths", "Use fewer.")
    if recorded is None:
        held = np.clip(0.0, model.low, model.high) if controls is None else checks.real_array("controls", controls)
        recorded = [np.broadcast_to(held, (length - 1 - origin, model.m)) for length in lengths]
    applied = [_with_past(model, own, length, origin) for own, length in zip(recorded, lengths, strict=True)]
    states, applied_rows = _padded(paths, max(lengths)), _padded(applied, max(map(len, applied)))
    path = Trajectory(model.h, steps, states[:, : origin + 1], applied_rows[:, :-steps])
    path.states[...], path.controls[...], path.population = states, applied_rows, model.population
    transitions = Transitions(model, path, np.arange(steps) < np.array(lengths)[:, None] - 1 - origin)
    return _until_stopped(transitions) if model.members.stop else transitions
