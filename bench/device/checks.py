"""The parts of `python -m bench gpu` that check a device. Each prints a line per case, and raises if any fails."""

from __future__ import annotations

import dataclasses
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

import sddenet as sd
from bench.harness import commands, parity, report
from bench.harness.cases import Case
from bench.rivals.ours import Ours
from bench.speed import steps
from examples.local_control import NoisyControl
from sddenet.engine.cuda import tuning
from sddenet.engine.device import choose_device
from sddenet.problems import BUILT_IN

from .jobs import DIAGONAL, FEATURE_RUNS, cuda_cases, mean_field, parity_cases, watched_cases

FEATURE_TOLERANCE = {"float32": 2e-5, "float64": 1e-12}
GAP_TOLERANCE = 0.002  # of the reference's objective: this shows that training works, not how well
LOCAL_TOLERANCE = 0.02  # likewise, for the methods that make many small fits


def _all(checks: dict[str, Callable[[], str]]) -> None:
    failures = 0
    for name, check in checks.items():
        try:
            outcome = check()
        except Exception:
            outcome, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
        print(f"{name}: {outcome}", flush=True)
    if failures:
        raise AssertionError(f"Failed cases: {failures}")


def _each(cases: Iterable[Case], check: Callable[[Case], str]) -> None:
    _all({f"{case.name}, {case.dtype}, {case.batch} paths": partial(check, case) for case in cases})


def versions(device: str) -> None:
    for name, value in report.environment().items():
        print(f"{name}: {value}", flush=True)
    if device == "cuda":
        subprocess.run(["nvidia-smi"], check=True)
    print(f"device: {choose_device(device).name}")


def _against_cpu(case: Case) -> str:
    """On given noise, and then over training steps on the noise that each device makes for itself."""
    pair, inputs = [Ours(case), Ours(dataclasses.replace(case, device="cpu", threads=1))], case.parity_inputs()
    given = [rival.own_gradient(*inputs) for rival in pair]
    error = parity.require_same("given noise", given[0], given[1], case.dtype, parity.ON_A_CARD)
    outcomes = []
    for rival in pair:
        rival.run(4 * (case.dtype == "float64"))  # in float32, Adam would blow up the rounding of tiny gradients
        engine = rival.stepper.engine
        gradient, totals = map(engine.to_host, engine.gradient(rival.stepper.sampler, range(case.batch), 4, case.batch))
        outcomes.append((totals[0], {"the gradient": gradient}))
    own = parity.require_same("own noise", outcomes[0], outcomes[1], case.dtype, parity.ON_A_CARD)
    return f"error {error:.1e} on given noise, {own:.1e} on its own"


def cpu_parity(device: str, problem: str, dtype: str) -> None:
    _each(parity_cases(device, problem, dtype), _against_cpu)


def _within(dtype: str, mismatch: Callable[..., float], *arguments: object) -> str:
    if not (error := mismatch(*arguments)) < FEATURE_TOLERANCE[dtype]:
        raise AssertionError(f"The relative error is {error:.1e}, above {FEATURE_TOLERANCE[dtype]:g}.")
    return f"error {error:.1e}"


def features(device: str, *names: str) -> None:
    """Some of the tests' cases, against the CPU."""
    cases, chosen, checks = cuda_cases(), choose_device(device), {}
    for name, (dtype, paths) in itertools.product(names, FEATURE_RUNS):
        problem, network, risk = cases.CASES[name]
        checks[f"{name}, {dtype}"] = partial(
            _within, dtype, cases.mismatch, problem(), network, risk, chosen, paths, dtype
        )
    _all(checks)


def other_launches(device: str) -> None:
    cases, chosen, within = cuda_cases(), choose_device(device), partial(partial, _within, "float64")
    _all(
        {
            "many candidates": within(cases.many_mismatch, "lstm", chosen, 37),
            "the optimiser's products": within(cases.product_mismatch, chosen),
            "sensitivities": within(cases.sensitivity_mismatch, device, 602),
        }
    )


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
    _each(watched_cases(device, name), _launch)


def shaped_launches(device: str) -> None:
    """Likewise, in the last of tuning's shapes, which on a card with clusters is one that holds its weights."""
    case = Case("consumption-lstm", 128, device=device)
    engine = Ours(case).stepper.engine
    with tuning.trying(tuning.candidates(engine.plan, case.batch, engine.limits)[-1]):
        _each([case], _launch)


def training(device: str) -> None:
    problem, started = BUILT_IN["portfolio"](), time.perf_counter()
    policy = sd.train(problem, iterations=300, seed=0, device=device, progress=False).policy
    print(f"300 iterations in {time.perf_counter() - started:.1f} s, compiling included", flush=True)
    estimate = sd.evaluate(problem, policy, paths=16384, seed=1, device="cpu")
    print(f"Scored on the CPU:\n{estimate}")
    if estimate.gap is None or not abs(estimate.gap) < GAP_TOLERANCE:
        raise AssertionError(f"The trained policy is not within {GAP_TOLERANCE:.1%} of the closed form.")


def _require_near(what: str, started: float, gap: float | None) -> None:
    print(f"{what} took {time.perf_counter() - started:.1f} s, compiling included. Its gap is {gap}.", flush=True)
    if gap is None or not abs(gap) < LOCAL_TOLERANCE:
        raise AssertionError(f"That is not within {LOCAL_TOLERANCE:.0%} of the closed form.")


def dbdp2(device: str) -> None:
    pde, started = sd.problems.HJB(dim=10, steps=4), time.perf_counter()
    _require_near("dbdp2", started, sd.solve(pde, "dbdp2", device=device, progress=False).value / pde.exact - 1)


def hybrid_now(device: str) -> None:
    started = time.perf_counter()
    _require_near("Hybrid-Now", started, sd.train(NoisyControl(steps=5), method="hybrid", device=device).test.gap)


def cold_start(device: str, problem: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUPY_CACHE_DIR"] = str(Path(folder, "cupy"))
        options = f"--problem={problem}", f"--device={device}", f"--out={Path(folder, 'run.h5')}"
        finished = commands.sddenet("train", *options, cache=Path(folder, "kernels"))
    print(f"{finished.output}From empty caches, the whole command took {finished.seconds:.1f} s.")


def mean_field_steps(device: str, out: str) -> None:
    steps.beside_jax("A training step of one population", [mean_field(device)], 3, Path(out))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
