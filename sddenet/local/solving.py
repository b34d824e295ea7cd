"""`solve`: from a PDE and a method's name to a solution."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import numpy as np

from .. import checks, limits
from ..divergence import DivergenceError
from ..engine.cpu import single_threaded_blas
from ..engine.device import Device, choose_device, dtype_name
from ..evaluation import Simulation, trajectories
from ..model import Model
from ..networks import MLP, SlopedMLP
from ..policy import constant_policy
from ..problem import PDE
from ..progress import announcing, on_display, progress_bar
from ..provenance import library_versions, plain_parameters
from ..sampling import Sampler
from .backward import Backward, schedule
from .deep_bsde import Shooting
from .equation import Equation, Forward
from .fitting import Fitter, Tracker
from .frozen import Frozen
from .probing import widening
from .solution import Solution

RULES = ("trapezoid", "euler")
METHODS = ("deep-bsde", "dbdp1", "dbdp2", "pwg", "multistep")
POOL_PATHS, POOL_VALUES = 2**14, 2**26  # of the training diffusion, which the backward schemes draw their points from


def _able(pde: PDE) -> tuple[list[str], str]:
    """The methods that apply, with the default first, and what rules out the others."""
    stops = getattr(pde, "obstacle", None) is not None
    if getattr(pde, "hamiltonian", None) is not None:
        return ["pwg"] if stops else ["pwg", "multistep"], "a Hessian"
    return list(METHODS[1:-1] if stops else METHODS), "an obstacle"


def _checked_method(equation: Equation, method: str | None) -> str:
    able, reason = _able(equation.pde)
    if checks.choice("method", method or able[0], METHODS) not in able:
        raise ValueError(f"{equation.name} has {reason}, which {method} cannot handle. Use {' or '.join(able)}.")
    return method or able[0]


def _checked_rule(equation: Equation, method: str, rule: str | None) -> str:
    explicit = method == "deep-bsde" or equation.pde.hamiltonian is not None
    rule = checks.choice("rule", ("euler" if explicit else "trapezoid") if rule is None else rule, RULES)
    if explicit and rule != "euler":
        raise ValueError("The trapezoid rule is for a backward scheme on a PDE without a `hamiltonian`. Use euler.")
    return rule


def default_activation(pde: PDE, method: str | None) -> str:
    """The backward schemes differentiate their networks, and so need smooth ones."""
    return "relu" if (method or _able(pde)[0][0]) == "deep-bsde" else "tanh"


def resolved_network(equation: Equation, method: str, network: MLP | None) -> MLP:
    plain = network or MLP(activation=default_activation(equation.pde, method))
    if (
        type(plain) is not MLP
        or plain != MLP(plain.hidden, None, plain.activation, plain.lipschitz)
        or plain.hidden == ()
    ):
        raise ValueError("A PDE needs an sd.MLP with hidden layers. Only hidden, activation and lipschitz may be set.")
    width = max(equation.dim + 10 + equation.dim % 2, 32)
    return (SlopedMLP if method == "dbdp2" else MLP)(
        plain.hidden or (width, width), 0.0, plain.activation, plain.lipschitz
    )


def forward_paths(equation: Equation, paths: int, seed: int, device: Device, dtype: str) -> Simulation:
    model = Model(Forward(equation))
    paths = 4 if device.simulated else max(min(paths, POOL_VALUES // (equation.steps * equation.dim)), 256)
    simulated = trajectories(
        model, constant_policy(model), Sampler(model, seed, "pool", dtype, paired=True), paths, device
    )
    if not np.isfinite(simulated.objective).all():
        raise DivergenceError(
            f"The paths or the terminal condition of {equation.name} are not finite. "
            "Check its equations, or use more steps."
        )
    return simulated


def training_paths(equation: Equation, paths: int, fitter: Fitter) -> Simulation:
    """With a Hamiltonian, this widens the equation's diffusion, unless the paths would then leave its domain."""
    draw = functools.partial(forward_paths, equation, seed=fitter.seed, device=fitter.device, dtype=fitter.dtype)
    if equation.pde.hamiltonian is not None:
        equation.widening = widening(equation, draw(256).x)
        with contextlib.suppress(DivergenceError):
            return draw(paths)
        equation.widening = None
    return draw(paths)


@contextlib.contextmanager
def _reporting(show: bool, total: int) -> Iterator[Callable[[int], None]]:
    """A `Fitter`'s report, which draws a bar if it is to `show`."""
    if not show:
        yield lambda done: None
        return
    with announcing(), progress_bar(0) as bar:
        yield lambda done: bar.show(done, total) if bar.due() else None


def solve(
    pde: PDE,
    method: str | None = None,
    network: MLP | None = None,
    *,
    rule: str | None = None,
    iterations: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = 0.01,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "float32",
    threads: int | None = None,
    progress: bool | None = None,
) -> Solution:
    """Learn u and its gradient along the PDE's forward diffusion. docs/pdes.md describes the methods.

    `iterations` counts all of Deep BSDE's, or those of each time step of a backward scheme.
    """
    began, equation = time.perf_counter(), Equation(pde)
    method = _checked_method(equation, method)
    rule = _checked_rule(equation, method, rule)
    network, shooting = resolved_network(equation, method, network), method == "deep-bsde"
    iterations = checks.whole(
        "iterations", (3000 if shooting else 100) if iterations is None else iterations, 1, limits.ITERATIONS
    )
    batch = checks.whole(
        "batch_size", (128 if shooting else 256) if batch_size is None else batch_size, 1, limits.PATHS
    )
    rate, seed = checks.number("learning_rate", learning_rate, 0, strict=True), checks.whole("seed", seed, 0)
    total = iterations if shooting else sum(schedule(equation.steps, iterations))
    with _reporting(on_display() if progress is None else progress, total) as report, single_threaded_blas():
        fitter = (Fitter if shooting else Tracker)(
            choose_device(device, threads, small=not shooting), dtype_name(dtype), batch, seed, report
        )
        paths = training_paths(equation, 1024 if shooting else POOL_PATHS, fitter)
        if shooting:
            problem = Shooting(equation)
            policy = fitter.network(problem, network, paths.x[:, -1], paths.objective)
            policy, loss = fitter.fit(problem, policy, iterations, rate, "the rollout")
            networks, losses = [policy], [loss]
        else:
            networks, losses = Backward(equation, method, rule, fitter, paths).run(network, iterations, rate)
    value = float(Frozen(networks[0]).value(equation.start))
    if pde.obstacle is not None:
        value = max(value, float(np.sum(pde.obstacle(0.0, equation.start))))
    facts = {"name": equation.name, "parameters": plain_parameters(pde), "obstacle": pde.obstacle is not None}
    facts |= {"horizon": equation.horizon, "steps": equation.steps, "start": equation.start.tolist()}
    facts["exact"] = None if pde.exact is None else checks.number("exact", pde.exact)
    settings = {"method": method, "iterations": iterations, "batch_size": batch, "learning_rate": rate, "seed": seed}
    settings |= {"rule": rule, "dtype": fitter.dtype, "device": fitter.device.name}
    if equation.widening is not None:
        settings["widening"] = equation.widening.tolist()
    return Solution(
        value, networks, np.sqrt(losses), facts, settings, library_versions(), time.perf_counter() - began, pde
    )
