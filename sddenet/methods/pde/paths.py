"""The paths of a PDE's diffusion, on which its solution is learned."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from sddenet.engine.device import Device
from sddenet.evaluation.scoring import Simulation, trajectories
from sddenet.methods.fitting import Fitter
from sddenet.model.pde import Equation
from sddenet.model.problem import Problem
from sddenet.model.sampling import Sampler, generator
from sddenet.model.traced import Model
from sddenet.policies.policy import constant_policy
from sddenet.support.checks import Array
from sddenet.support.errors import DivergenceError

from .probing import widening

POOL_VALUES, FEWEST_PATHS = 2**26, 256
RARE = 50.0  # the kurtosis of the terminal condition beyond which a few paths hold most of its variation
SEARCH = 8  # times as many paths are then drawn, to choose from


class Forward(Problem):
    """The training diffusion, as an uncontrolled problem whose objective is the terminal condition."""

    def __init__(self, equation: Equation) -> None:
        self._equation = equation
        self.horizon, self.steps, self.state_dim = equation.horizon, equation.steps, equation.dim

    def history(self, t: Any, rng: Any, paths: int) -> Any:
        return self._equation.start[None, None]

    def drift(self, t: float, x: Any, u: Any) -> Any:
        return self._equation.drift(t, x.copy())

    def diffusion(self, t: float, x: Any, u: Any) -> Any:
        return self._equation.sigma(t, x.copy())

    def terminal(self, x: Any) -> Any:
        return self._equation.number("terminal", x.copy())


def forward_paths(equation: Equation, paths: int, seed: int, device: Device, dtype: str) -> Simulation:
    model = Model(Forward(equation))
    paths = max(min(paths, POOL_VALUES // (equation.steps * equation.dim)), FEWEST_PATHS)
    simulated = trajectories(
        model, constant_policy(model), Sampler(model, seed, "pool", dtype, paired=True), paths, device
    )
    if not np.isfinite(simulated.objective).all():
        raise DivergenceError(
            f"The paths or the terminal condition of {equation.name} are not finite. "
            "Check its equations, or use more steps."
        )
    return simulated


def pilot_paths(equation: Equation, device: Device) -> Simulation:
    """A few in float64, which depend on the equation alone."""
    return forward_paths(equation, FEWEST_PATHS, 0, device.host, "float64")


def training_paths(equation: Equation, paths: int, fitter: Fitter) -> Simulation:
    """With a Hamiltonian, this widens the equation's diffusion, unless the paths would then leave its domain."""
    draw = functools.partial(forward_paths, equation, seed=fitter.seed, device=fitter.device, dtype=fitter.dtype)
    if equation.pde.hamiltonian is not None:
        equation.widening = widening(equation, draw(FEWEST_PATHS).x)
        with contextlib.suppress(DivergenceError):
            return draw(paths)
        equation.widening = None
    return draw(paths)


def _distances(values: Array) -> Array:
    return np.asarray(abs(values.astype(float) - np.median(values)))


def is_rare(values: Array) -> bool:
    """Whether a few of the values hold most of their variation, or none has been seen."""
    far = _distances(values)
    return not far.any() or bool(np.mean((far / far.max()) ** 4) > RARE * np.mean((far / far.max()) ** 2) ** 2)


def with_rare_paths(equation: Equation, paths: Simulation, fitter: Fitter) -> Simulation:
    """The `paths`, or if few of them end where the terminal condition varies, as many of which half do.

    A fit to the next step's network is right for any choice of points, and accurate only where they are many.
    """
    if not is_rare(paths.objective):
        return paths
    many = forward_paths(equation, SEARCH * len(paths.x), fitter.seed, fitter.device, fitter.dtype)
    if not (far := _distances(many.objective)).any():
        return paths
    chosen = generator(fitter.seed, "rare").choice(len(far), len(paths.x), p=(1 / len(far) + far / far.sum()) / 2)
    by_path = {name: rows for name, rows in vars(many).items() if name != "t" and isinstance(rows, np.ndarray)}
    picked: dict[str, Any] = {name: rows[chosen] for name, rows in by_path.items()}
    return dataclasses.replace(many, **picked)
