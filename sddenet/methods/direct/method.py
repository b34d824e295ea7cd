"""The global method, as the runner drives it."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

from sddenet.engine.device import Device
from sddenet.methods.method import Context, Method, Progress, with_saved
from sddenet.methods.runner import run
from sddenet.model.parameters import rebuilt
from sddenet.model.problem import Problem
from sddenet.model.traced import Model
from sddenet.policies.networks import LSTM, Network, as_network, network_from
from sddenet.results import provenance
from sddenet.results.result import Result, curve_arrays, curve_points
from sddenet.support.errors import DivergenceError, StoppedWarning
from sddenet.support.interrupts import Stop

from .descent import Descent
from .evidence import add_evidence
from .settings import ASKED, require_room, resolve

WIDENED = "Training ran in float64, as float32 cannot resolve this problem."
DEAD_OUTPUT = "A ReLU output ended dead: its control is always at the bound. Use output='smooth'."


def with_half_step(problem: Problem) -> Problem:
    if isinstance(getattr(type(problem), "steps", None), property):
        name = type(problem).__name__
        raise ValueError(f"{name} derives `steps`, so it cannot be doubled. Train a finer problem yourself.")
    return rebuilt(problem, {"steps": 2 * problem.steps})


class GlobalMethod(Method[Result]):
    problem: Problem

    def __init__(
        self, problem: Problem, policy: Any, asked: dict[str, Any], half_step: bool, saved: Result | None
    ) -> None:
        default = network_from(saved.settings["network"]) if saved else LSTM()
        self.problem = problem
        self.first, self.resolved, self.settings = resolve(
            problem, as_network(policy, default), with_saved(asked, saved)
        )
        had_half_step = bool(saved and saved.settings["half_step"])
        if saved and saved.finished and half_step and not had_half_step:
            provenance.refuse_changes("the run", ["it finished without the half step"])
        self.settings |= {"method": "global", "half_step": bool(half_step or had_half_step)}

    def describe(self, device: Device) -> dict[str, Any]:
        require_room(self.problem, self.first, self.resolved, device)
        self.model = Model(self.problem)
        self.model.require_control()
        if isinstance(self.first, Network):  # refuses a window that is off the grid
            self.first.resolved(self.model, own_terms=True, random_history=True)
        self.finer = Model(with_half_step(self.problem)).problem if self.settings["half_step"] else None
        return provenance.describe(self.model)

    def start(self, context: Context, saved: Result | None) -> None:
        self.descent = Descent(self.model, self.resolved, context)
        if saved and saved.checkpoint:
            self.descent.restore(saved.checkpoint)
            self.descent.curve = curve_points(saved.curve)
        else:
            self.descent.start(self.first)

    def advance(self) -> Progress | None:
        descent = self.descent
        if not descent.advance():
            return None
        return Progress(planned=descent.planned, policy=descent.policy, **descent.curve[-1]._asdict())

    @property
    def done(self) -> bool:
        return self.descent.state.done

    def status(self) -> tuple[int, int, str]:
        return self.descent.state.iteration, self.descent.planned, f"objective {self.descent.curve[-1].objective:.6g}"

    def state(self) -> dict[str, Any]:
        return self.descent.checkpoint()

    def result(self, problem: dict[str, Any]) -> Result:
        descent, state, notes = self.descent, self.descent.state, []
        if state.widened:
            notes.append(WIDENED)
        if state.revived:
            notes.append(f"A ReLU output was dead and had its weights' signs flipped ({state.revived} times).")
        if state.retreats:
            notes.append(f"Training diverged, went back and cut its learning rate ({state.retreats} times).")
        return Result(
            descent.policy, problem, self.settings, provenance.library_versions(), curve_arrays(descent.curve),
            state.iteration, skipped=state.skipped + int(descent.stepper.optimiser.skipped),
            levelled_off=state.levelled_off, notes=notes,
        )  # fmt: skip

    def salvage(self, outcome: Result) -> None:
        if not self.done:
            outcome.policy = replace(self.descent.state.good, problem=self.problem)

    def finish(self, outcome: Result) -> None:
        context = self.descent.context
        add_evidence(outcome, self.descent)
        if self.descent.dead_outputs(outcome.policy).any():
            outcome.notes.append(DEAD_OUTPUT)
            if context.ranks.rank == 0:
                warnings.warn(DEAD_OUTPUT, RuntimeWarning, stacklevel=5)
        if self.done and self.finer is not None:
            context.keep(outcome)
            try:
                outcome.half_step = self._trained_again(self.finer).test
            except DivergenceError as error:
                outcome.notes.append(f"There is no result at half the step. {error}")

    def _trained_again(self, problem: Problem) -> Result:
        network, asked = self.descent.state.best.network, {name: self.settings[name] for name in ASKED}
        options = replace(self.descent.context.options, callback=None, out=None, resume=False)
        with warnings.catch_warnings(action="ignore", category=StoppedWarning):
            result = run(Result, lambda saved: GlobalMethod(problem, network, asked, False, saved), options)
        if not result.finished:
            raise Stop
        return result
