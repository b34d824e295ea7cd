"""What a run was asked for: checked, and with its defaults."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from sddenet.engine.device import Device, dtype_name
from sddenet.engine.workload import Workload
from sddenet.evaluation.scoring import TEST_PATHS
from sddenet.kernels.targets.cpu.simd import host_simd
from sddenet.model.family import Family
from sddenet.model.problem import Problem
from sddenet.model.risk import CVaR, Risk, as_risk
from sddenet.optimisers import OPTIMISERS
from sddenet.optimisers.schedule import PEAK_RATE, Schedule
from sddenet.policies.networks.base import Network
from sddenet.policies.policy import Policy
from sddenet.support import checks, limits

from . import presets

BATCH, FAMILY = 128, 4  # the latter times as many paths where parameters are known
USUAL_ITERATIONS = 2000  # of a run whose length is automatic
ASKED = ("iterations", "batch_size", "seed", "dtype", "risk", "learning_rate", "optimiser", "preset", "test_paths")


@dataclass(frozen=True)
class Settings:
    seed: int
    batch_size: int
    dtype: str
    risk: Risk | None
    schedule: Schedule
    preset: str | None
    optimiser: str
    test_paths: int | None  # None leaves it to the test


def _start(problem: Problem, policy: Any, preset: str | None) -> Network | Policy:
    policy = getattr(policy, "policy", policy)
    if not isinstance(policy, Network | Policy):
        raise TypeError(f"train needs a network, such as sd.LSTM(), or a trained policy to go on from, not {policy!r}.")
    return presets.paper_network(problem, policy) if preset and isinstance(policy, Network) else policy


def _default_batch(problem: Problem, risk: Risk | None) -> int:
    """A tail needs enough paths in it, and so does the edge of a family."""
    of_tail = min(max(round(risk.slope / 2.5), 1), 64) if isinstance(risk, CVaR) else 1
    return BATCH * max(of_tail, FAMILY if isinstance(problem, Problem) and Family(problem).known else 1)


def resolve(problem: Problem, policy: Any, asked: dict[str, Any]) -> tuple[Network | Policy, Settings, dict[str, Any]]:
    """The starting point, the settings and those as a file holds them. None in `asked` stands for the default."""

    def given(name: str, default: Any) -> Any:
        return default if asked[name] is None else asked[name]

    preset, rate, iterations = asked["preset"], asked["learning_rate"], asked["iterations"]
    preset = preset if preset is None else checks.choice("preset", preset, presets.PRESETS)
    rate = rate if rate is None else checks.number("learning_rate", rate, 0, strict=True)
    iterations = iterations if iterations is None else checks.whole("iterations", iterations, 1, limits.ITERATIONS)
    start, risk = _start(problem, policy, preset), as_risk(asked["risk"])
    network = start if isinstance(start, Network) else start.network
    if not network.gives_controls:
        raise ValueError(f"{network!r} is a value network: give it to sd.solve, or as critic= with method='hybrid'.")
    schedule = Schedule(iterations, rate or PEAK_RATE)
    test_paths = asked["test_paths"]
    usual = "adam" if preset or network.slope_bound else "soap"  # keeping to a bound would undo SOAP's steps
    optimiser = checks.choice("optimiser", given("optimiser", usual), OPTIMISERS)
    if preset:
        if optimiser != "adam":
            raise ValueError(f"The preset trains with Adam, as the paper does. Leave out optimiser={optimiser!r}.")
        paper = presets.paper(problem)
        iterations = iterations or paper.training(network).iterations
        schedule = Schedule(iterations, 0.0, ((0, rate),) if rate else paper.rates)
    settings = Settings(
        seed=checks.whole("seed", given("seed", 0), 0),
        batch_size=checks.whole("batch_size", given("batch_size", _default_batch(problem, risk)), 1, limits.PATHS),
        dtype=dtype_name(given("dtype", "float32")),
        risk=risk,
        schedule=schedule,
        preset=preset,
        optimiser=optimiser,
        test_paths=test_paths if test_paths is None else checks.whole("test_paths", test_paths, 2, limits.PATHS),
    )
    as_they_are = "seed", "batch_size", "dtype", "optimiser", "preset", "test_paths"
    stored = {name: getattr(settings, name) for name in as_they_are}
    stored |= {"risk": str(risk or "mean"), "iterations": iterations, "learning_rate": rate}
    stored |= {"rates": schedule.steps or schedule.peak, "network": network.settings() | asdict(network)}
    return start, settings, stored


def workload(problem: Problem, start: Network | Policy, settings: Settings) -> Workload | None:
    """Of training, at least, from the sizes alone. None if they are wrong, as Model will say."""
    sizes = [getattr(problem, name, None) for name in ("steps", "state_dim", "control_dim")]
    largest = limits.STEPS, limits.DIMENSION, limits.DIMENSION
    if not all(isinstance(size, int) and 0 < size <= most for size, most in zip(sizes, largest, strict=True)):
        return None
    steps, n, m = (int(size or 0) for size in sizes)
    network, rows, weights = start if isinstance(start, Network) else start.network, 4 * (n + m), 0
    if network.hidden:
        cell = network.cell(2, 0)
        rows += cell.carry + cell.hidden + cell.extra + sum(matrix.rows for matrix in cell.matrices)
        weights = sum(matrix.rows * matrix.cols for matrix in cell.matrices)
    passes = (settings.schedule.iterations or USUAL_ITERATIONS) * (1 if settings.dtype == "float32" else 2)
    return Workload(steps, weights, rows, settings.batch_size, passes)


def require_room(problem: Problem, start: Network | Policy, settings: Settings, device: Device) -> None:
    """Refuse a run whose sizes alone rule it out, before anything is traced or compiled.

    This is a lower bound. The engine checks again once it knows the whole layout.
    """
    paths = settings.test_paths or TEST_PATHS
    limits.require_memory(limits.SCORE_BYTES * paths, f"A test on {paths:,} paths", "Use fewer test paths.")
    if (job := workload(problem, start, settings)) is None:
        return
    steps, weights, rows = job[:3]
    tile, batch_bytes = host_simd().tile, settings.batch_size * (4 if settings.dtype == "float32" else 8)
    tiles = min(device.threads, math.ceil(batch_bytes / tile)) if device.kind == "cpu" else 1
    limits.require_memory(
        steps * rows * min(tile * tiles, max(batch_bytes, tile)) + 64 * weights,
        f"Training this network over {steps:,} steps",
        "Use fewer steps, a smaller network or fewer threads.",
    )
