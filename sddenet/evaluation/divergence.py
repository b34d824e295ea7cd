"""Finding out what went wrong when a path or a gradient is not finite."""

from __future__ import annotations

import numpy as np

from sddenet.engine.base import Engine, Recording
from sddenet.model.events import STOPPED
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.model.trajectory import Trajectory
from sddenet.model.trials import Trial
from sddenet.support.checks import Array
from sddenet.support.errors import DivergenceError
from sddenet.tracing.interpret import values


class NoControlError(DivergenceError, ValueError):
    """The problem's bounds contradict each other on some path."""


def _shown(array: Array) -> str:
    return np.array2string(np.asarray(array), precision=4, threshold=6)


def _check_bounds(model: Model, at: Trial, paths: Recording, path: int) -> None:
    """The control is NaN where the bounds leave none. Otherwise it is so only if the policy's own numbers are."""
    if model.bounds is None or not np.isnan(at.u).any() or not np.isfinite(paths.inputs[path, at.k]).all():
        return
    low, high = np.split(values(model.bounds, at.k, at.leaves), 2)
    crossed = (low > high).any()
    if crossed or (model.members.control_set and not np.isnan([low, high]).any()):
        raise NoControlError(
            f"{model.name}.control_bounds {'puts low above high' if crossed else 'leaves nothing of `control_set`'} "
            f"on some path: it gave low = {_shown(low)} and high = {_shown(high)} at step {at.k} "
            f"(t = {model.times[at.k]:g}), where x = {_shown(at.x)}. The bounds must leave a control in every state "
            "that can be reached, as with low = np.minimum(low, high)."
        )


def _first_fault(model: Model, paths: Recording, path: int) -> str:
    """Replays one path through the problem's own methods, to name the first that fails."""
    stated = model.stated
    replay = Trajectory(model.h, model.steps, paths.history[path], model.past_controls(model.control_steps))
    replay.parameters = model.family.split(paths.parameters[path])
    replay.states[replay.start :], replay.controls[replay.control_start :] = paths.x[path], paths.u[path]
    for k, t in enumerate(model.times):
        last = k == model.steps
        at = Trial(k, replay.x(k), None if last else replay.u(k), paths.noise[path, min(k, model.steps - 1)])
        found = {"the state": at.x}
        if k:
            found["the constraint"] = values((stated.end if last else stated.step).shortfall, k, at.leaves)
        if not last:
            _check_bounds(model, at, paths, path)
            found["the policy's input"] = paths.inputs[path, k]
            if model.bounds is not None:
                found["`control_bounds`"] = np.clip(values(model.bounds, k, at.leaves), -1.0, 1.0)
            found["the control"] = at.u
        if last or (stated.stop and paths.extra[path, k + 1, STOPPED]):
            found["`terminal`"] = values(stated.end.cost, k, at.leaves)
        else:
            nodes = {"running": stated.step.cost, **model.motion}
            found |= {f"`{name}`": values(node, k, at.leaves) for name, node in nodes.items()}
        for name, value in found.items():
            rounded = np.asarray(value).astype(paths.x.dtype)
            if not np.isfinite(rounded).all():
                bad = rounded[~np.isfinite(rounded)][0]
                return f"{name} first became {bad} at step {k} (t = {t:g}), where x = {_shown(at.x)}"
    return "the objective overflowed as it was summed"


def explain(engine: Engine, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> str | None:
    """What first went non-finite on these paths, or None if all their values are finite.

    Bounds that leave no control are the problem's own mistake, and are raised.
    """
    for part in engine.recordings(sampler, paths, iteration, batch):
        bad = np.flatnonzero(~np.isfinite(part.objective + part.penalty))
        if len(bad):
            with np.errstate(all="ignore"):
                return _first_fault(engine.plan.model, part, bad[0])
    return None
