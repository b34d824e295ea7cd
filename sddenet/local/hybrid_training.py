"""`train(method="hybrid")`: a guide, then sweeps of Hybrid-Now until they agree, then the test."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import checks, provenance
from ..divergence import DivergenceError
from ..engine.cpu import single_threaded_blas
from ..engine.device import choose_device
from ..evaluation import Trial, as_policy, mean_and_error
from ..evidence import add_evidence
from ..files import claimed, destination
from ..model import Model
from ..networks import LSTM, MLP
from ..policy import new_policy
from ..problem import Problem
from ..progress import announcing, on_display, progress_bar
from ..ranks import ALONE
from ..result import Result
from ..risk import Entropic, Risk, as_risk
from ..run import CURVE, Run
from ..sampling import generator
from ..schedule import PEAK_RATE, Schedule
from ..settings import Record, require_room, resolve
from ..staged import StagedPolicy
from .fitting import Fitter
from .hybrid import FIRST_FIT, Sweep
from .mover import Mover
from .pool import explore
from .window import Window

log = logging.getLogger("sddenet")
DEFAULTS = {"iterations": 200, "batch_size": 256, "learning_rate": 0.01}
GUIDES = "global", "constant"
GUIDE_ITERATIONS = 500
SWEEPS, SETBACKS = 6, 1  # at most; a setback is a sweep that ends worse than the policy it explored with
SHAKE = 0.5  # of the first sweep, in the control's scales
FADE, RETREAT = 0.7, 0.35  # what is left of the shake after a gain, and after a setback
AGREEMENT, DOUBT = 1e-3, 0.05  # of the spread of the paths' costs
VALIDATION_PATHS = 16_384
WIDEST = 128  # default layer


def _refuse_risk(risk: Risk | None) -> None:
    if isinstance(risk, Entropic):
        raise ValueError(
            "Hybrid-Now adds up expected costs step by step, and entropic risk is not such a sum. "
            "Use the global method, or make the cost so far a state and put its exponential in `terminal`."
        )
    if risk is not None:
        raise ValueError(
            f"{type(risk).__name__} is not time-consistent: what is best from a later step on need not be part of the "
            "best policy from time 0, so Hybrid-Now cannot work backwards. Use the global method."
        )


def _network(model: Model, policy: Any) -> MLP:
    network = MLP() if policy is None or (isinstance(policy, str) and policy == "mlp") else policy
    if type(network) is not MLP:
        hint = " To learn around a trained policy, pass it as `guide`." if hasattr(policy, "controller") else ""
        raise TypeError(f"Hybrid-Now's actors are sd.MLP networks, not {policy!r}.{hint}")
    kept = MLP(network.hidden, None, network.activation, network.lipschitz, bounds=network.bounds)
    if network != kept or network.hidden == ():
        raise ValueError(
            "Hybrid-Now needs an sd.MLP with hidden layers, which reads the whole state. "
            "Only hidden, activation, lipschitz and bounds may be set."
        )
    width = min(32 * -(-(model.n + model.m + 12) // 16), WIDEST)
    return dataclasses.replace(network, hidden=network.hidden or (width, width), window=0.0)


class _Search:
    """Each sweep explores with the best policy so far. `run` is a global run, which supplies pilots and paths."""

    def __init__(self, run: Run, mover: Mover, network: MLP, guide: Any) -> None:
        self.run, self.model, self.mover, self.network = run, run.model, mover, network
        self.judge = Trial(self.model, run.watch.sampler, VALIDATION_PATHS, run.device)
        self.curve: dict[str, list[float]] = {name: [] for name in CURVE}
        self.guide, self.losses = guide, self._validate(guide, "the guide")
        self.agreed = False
        self.notes: list[str] = []

    @property
    def spread(self) -> float:
        """Of the paths' costs under the guide. Without noise, a share of their size stands in for it."""
        return max(self.run.spread(self.losses), 0.05 * abs(float(self.losses.mean()))) or 1.0

    def _validate(self, policy: Any, name: str) -> checks.Array:
        scores = self.judge.scores(as_policy(self.model, policy), name)
        objective, penalty = scores[:2, : self.run.watch.paths].mean(axis=1)
        for key, value in zip(CURVE, (self.mover.fitter.iteration, self.run.clock(), objective, penalty), strict=True):
            self.curve[key].append(value)
        return self.judge.capped_losses(scores)

    def _sweep(self, index: int, shake: float, iterations: int, peak: float) -> StagedPolicy:
        pilot, spread = self.run.pilot, self.spread
        controls = pilot.record(as_policy(self.model, self.guide)).u
        scales = np.maximum(self.run.scales, controls.std(axis=(0, 1)))
        fresh = new_policy(self.model, self.network, False, generator(0))
        aimed = pilot.aim(fresh, np.clip(controls.mean(axis=(0, 1)), fresh.low, fresh.high), scales)
        stages = explore(self.mover, self.guide, shake * scales, (aimed.low, aimed.high), spread, index)
        return Sweep(self.mover, stages, aimed, spread).run(iterations, peak)

    def best(self, iterations: int, peak: float) -> StagedPolicy:
        found: list[tuple[float, StagedPolicy]] = []
        shake, setbacks = SHAKE, 0
        while not self.agreed and len(found) < SWEEPS and setbacks <= SETBACKS:
            try:
                policy = self._sweep(len(found), shake, iterations, peak)
                losses = self._validate(policy, "a sweep's policy")
            except DivergenceError as error:
                if setbacks == SETBACKS and not found:
                    raise
                self.notes.append(f"A sweep diverged and was left out. {error}")
                shake, setbacks = shake * RETREAT, setbacks + 1
                continue
            found.append((losses.mean(), policy))
            gain, stderr = mean_and_error(self.losses - losses, self.judge.sampler.paired)
            self.agreed = abs(gain) <= AGREEMENT * self.spread
            if gain > 0:
                self.guide, self.losses = policy, losses
            shake, setbacks = shake * (FADE if gain > 0 else RETREAT), setbacks + (gain <= 0)
            log.debug("Sweep %d: gain %.3g ± %.3g, value %.5g", len(found), gain, stderr, policy.start_value)
        return min(found, key=lambda pair: pair[0])[1]


def _guide(run: Run, guide: Any) -> Any:
    if not isinstance(guide, str):
        return guide
    while guide == "global" and not run.done:
        run.advance()
    return run.policy if guide == "global" else run.constant


def _reporter(stack: contextlib.ExitStack, length: int) -> Callable[[int], None]:
    """A bar that fills once in each sweep."""
    stack.enter_context(announcing())
    bar = stack.enter_context(progress_bar(0))
    return lambda done: bar.show(done, (done // length + 1) * length) if bar.due() else None


def _doubts(result: Result, policy: StagedPolicy, sign: float, spread: float) -> list[str]:
    assert result.test is not None
    assert result.guide is not None
    notes, achieved = [], result.test.mean + sign * result.test.penalty
    if abs(policy.start_value - achieved) > DOUBT * spread + 4 * result.test.stderr:
        notes.append("The critics' value is far from the simulated one, so they are not accurate. Try a larger batch.")
    if result.guide.difference > DOUBT * spread / 10 + 4 * result.guide.difference_stderr:
        notes.append("The guide's policy is better. If you need no value function, use the global method.")
    return notes


def train_hybrid(
    problem: Problem, policy: Any, guide: Any, asked: Record, device: str, threads: int | None,
    progress: bool | None, out: str | os.PathLike[str] | None, overwrite: bool,
) -> Result:  # fmt: skip
    began, model = time.perf_counter(), Model(problem)
    _refuse_risk(as_risk(asked["risk"]))
    model.require_control()
    window, network = Window(model), _network(model, policy)
    guide = "global" if guide is None else guide
    guide = checks.choice("guide", guide, GUIDES) if isinstance(guide, str) else as_policy(model, guide)
    asked = asked | {name: value for name, value in DEFAULTS.items() if asked[name] is None}
    _, settings, record = resolve(problem, network, asked)
    iterations, peak = record["iterations"], record["learning_rate"]
    with contextlib.ExitStack() as stack:
        target = None if out is None else stack.enter_context(claimed(destination(out, overwrite)))
        stack.enter_context(single_threaded_blas())
        show, length = on_display() if progress is None else progress, 2 * iterations * (model.steps + FIRST_FIT - 1)
        report = _reporter(stack, length) if show else lambda done: None
        chosen = choose_device(device, threads, small=True)
        require_room(problem, network, settings, chosen)
        brief = dataclasses.replace(settings, batch_size=128, schedule=Schedule(GUIDE_ITERATIONS, PEAK_RATE))
        run = Run(model, brief, chosen, ALONE, lambda: None, lambda: time.perf_counter() - began)
        run.start(LSTM(bounds=network.bounds))
        fitter = Fitter(chosen, settings.dtype, settings.batch_size, settings.seed, report)
        first = _guide(run, guide)
        search = _Search(run, Mover(window, fitter), network, first)
        best = search.best(iterations, peak)
        record |= {"method": "hybrid", "guide": guide if isinstance(guide, str) else "given"}
        record |= {"device": chosen.name, "threads": chosen.threads, "ranks": 1, "half_step": False}
        result = Result(
            best, provenance.describe(model), record, provenance.library_versions(),
            {name: np.array(values) for name, values in search.curve.items()}, fitter.iteration, 0.0, True,
            levelled_off=search.agreed or None, notes=search.notes,
        )  # fmt: skip
        add_evidence(result, run, lambda: None, first)
        result.notes += _doubts(result, best, model.sign, search.spread)
        result.seconds = run.clock()
        if target:
            result.save(target, overwrite=overwrite)
    return result
