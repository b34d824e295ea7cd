"""The parts of `python -m bench gpu` that check a device. Each prints a line per case, and raises if any fails."""

from __future__ import annotations

import dataclasses
import itertools
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable

import numpy as np

import sddenet as sd
from bench.harness import parity, report
from bench.harness.cases import PAPER, SMALL, Case
from bench.rivals.ours import Ours
from sddenet.engine.device import choose_device
from sddenet.problems import BUILT_IN

NETWORKS = "lstm", "gru", "peephole", "mlp"  # those with kernels of their own
# Each network, and each problem, once: a gradient check and a sanitizer take many launches' time.
DIAGONAL = [f"{problem}-{network}" for problem, network in zip(SMALL, NETWORKS, strict=True)]
RAGGED = (37, 601, 1201)  # batches that an H100 runs at each width of tile, with the last tile part full
GAP_TOLERANCE = 0.002  # of the reference's objective: this shows that training works, not how well


def _each(cases: Iterable[Case], check: Callable[[Case], str]) -> None:
    failures = 0
    for case in cases:
        try:
            outcome = check(case)
        except Exception:
            outcome, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
        print(f"{case.name}, {case.dtype}, {case.batch} paths: {outcome}", flush=True)
    if failures:
        raise AssertionError(f"Failed cases: {failures}")


def versions(device: str) -> None:
    for name, value in report.environment().items():
        print(f"{name}: {value}", flush=True)
    if device == "cuda":
        subprocess.run(["nvidia-smi"], check=True)
    print(f"device: {choose_device(device).name}")


def _against_cpu(case: Case) -> str:
    """On given noise, and then over training steps on the noise that each device makes for itself."""
    pair, inputs = [Ours(case), Ours(dataclasses.replace(case, device="cpu", threads=1))], case.parity_inputs()
    error = parity.require_same("given noise", pair[0].own_gradient(*inputs), pair[1].own_gradient(*inputs), case.dtype)
    outcomes = []
    for rival in pair:
        rival.run(4 * (case.dtype == "float64"))  # in float32, Adam would blow up the rounding of tiny gradients
        engine = rival.stepper.engine
        gradient, totals = map(engine.to_host, engine.gradient(rival.stepper.sampler, range(case.batch), 4, case.batch))
        outcomes.append((totals[0], {"the gradient": gradient}))
    own = parity.require_same("own noise", outcomes[0], outcomes[1], case.dtype)
    return f"error {error:.1e} on given noise, {own:.1e} on its own"


def cpu_parity(device: str, problem: str, dtype: str) -> None:
    """Every network with a ragged batch, and in float32 the paper's sizes too."""
    names = [f"{problem}-{network}" for network in NETWORKS]
    batches = np.roll(RAGGED, list(SMALL).index(problem)).tolist()  # so that each network meets each width
    small = [Case(name, batch, dtype, device).small() for name, batch in zip(names, itertools.cycle(batches))]
    paper = [Case(name, batch, device=device) for name in names if name in PAPER for batch in (128, 2048)]
    _each([*small, *paper * (dtype == "float32")], _against_cpu)


def _gradient(case: Case) -> str:
    model, policy = case.build()
    check = sd.gradcheck(
        model.problem, type(policy.network)(policy.network.hidden), paths=case.batch, device=case.device
    )
    if not check.passed:
        raise AssertionError(str(check))
    return f"error {check.error:.1e}"


def gradients(device: str) -> None:
    _each((Case(name, 32, "float64", device).small() for name in DIAGONAL), _gradient)


def _launch(case: Case) -> str:
    rival = Ours(case)
    rival.run(3)
    recording = rival.stepper.engine.record(rival.stepper.sampler, range(case.batch))
    if not np.isfinite(recording.objective).all():
        raise AssertionError("The objective is not finite.")
    return "ran"


def launches(device: str, name: str) -> None:
    """Work for a sanitizer to watch."""
    _each((Case(name, batch, device=device).small() for batch in RAGGED), _launch)


def training(device: str) -> None:
    problem, started = BUILT_IN["portfolio"](), time.perf_counter()
    policy = sd.train(problem, iterations=300, seed=0, device=device, progress=False).policy
    print(f"300 iterations in {time.perf_counter() - started:.1f} s, compiling included", flush=True)
    estimate = sd.evaluate(problem, policy, paths=16384, seed=1, device="cpu")
    print(f"Scored on the CPU:\n{estimate}")
    if estimate.gap is None or not abs(estimate.gap) < GAP_TOLERANCE:
        raise AssertionError(f"The trained policy is not within {GAP_TOLERANCE:.0%} of the closed form.")


if __name__ == "__main__":
    parts: list[Callable[..., None]] = [versions, cpu_parity, gradients, launches, training]
    {part.__name__: part for part in parts}[sys.argv[1]](*sys.argv[2:])
