"""Finding out what went wrong when a path or a gradient is not finite."""

from __future__ import annotations

import numpy as np

from sddenet.engine.base import Engine, Recording
from sddenet.model.reference import flat_values
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model
from sddenet.model.trajectory import Trajectory


def _first_fault(model: Model, paths: Recording, path: int) -> str:
    """Replays one path through the problem's own methods, to name the first that fails."""
    problem = model.problem
    replay = Trajectory(model.h, model.steps, paths.history[path], model.past_controls(model.control_steps))
    replay.states[replay.start :], replay.controls[replay.control_start :] = paths.x[path], paths.u[path]
    for k, t in enumerate(model.times):
        x = replay.x(k)
        values = {"the state": x}
        if k and problem.constraint is not None:
            values["the constraint"] = problem.constraint(t, x)
        if k < model.steps:
            u = replay.u(k)
            values.update({"the policy's input": paths.inputs[path, k], "the control": u})
            values.update({f"`{name}`": getattr(problem, name)(t, x, u) for name in ("running", "drift", "diffusion")})
        else:
            values["`terminal`"] = problem.terminal(x)
        for name, value in values.items():
            rounded = flat_values(value).astype(paths.x.dtype)
            if not np.isfinite(rounded).all():
                state = np.array2string(np.asarray(x), precision=4, threshold=6)
                bad = rounded[~np.isfinite(rounded)][0]
                return f"{name} first became {bad} at step {k} (t = {t:g}), where x = {state}"
    return "the objective overflowed as it was summed"


def explain(engine: Engine, sampler: Sampler, paths: range, iteration: int = 0, batch: int = 0) -> str | None:
    """What first went non-finite on these paths, or None if all their values are finite."""
    for part in engine.recordings(sampler, paths, iteration, batch):
        bad = np.flatnonzero(~np.isfinite(part.objective + part.penalty))
        if len(bad):
            with np.errstate(all="ignore"):
                return _first_fault(engine.plan.model, part, bad[0])
    return None
