"""The global method, as the runner drives it."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from sddenet.engine.device import Device
from sddenet.engine.workload import Workload
from sddenet.evaluation.scoring import cover
from sddenet.methods.method import Context, Method, Progress, with_saved
from sddenet.methods.runner import run
from sddenet.model.problem import Problem
from sddenet.model.traced import Model
from sddenet.policies.networks import Network, as_network, network_from
from sddenet.policies.policy import Policy
from sddenet.results import provenance
from sddenet.results.result import Result, curve_arrays, curve_points
from sddenet.support.errors import DivergenceError, StoppedWarning
from sddenet.support.interrupts import Stop

from . import holdout
from .descent import Descent
from .evidence import add_evidence
from .halving import with_half_step
from .revival import dead_outputs
from .settings import ASKED, require_room, resolve, workload
from .smoothing import Smoother
from .stages import Stages
from .starts import name_of, network_of, read_start
from .verdict import doubts

WIDENED = "Training ran in float64, as float32 cannot resolve this problem."
HELD = "The best constant control beat the trained policy, and has taken its place."
DEAD_OUTPUT = "A ReLU output ended dead: its control is always at the bound. Use output='smooth'."


class GlobalMethod(Method[Result]):
    problem: Problem

    def __init__(
        self, problem: Problem, policy: Any, start: Any, asked: dict[str, Any], half_step: bool, saved: Result | None,
        held_out: Problem | None = None,
    ) -> None:  # fmt: skip
        default = network_from(saved.settings["network"]) if saved else network_of(problem, start, policy)
        self.problem, self.given, self.held_out, self.saved = problem, start, held_out, saved
        if saved and "optimiser" not in saved.settings:  # format 1 had only Adam
            asked = asked | {"optimiser": asked["optimiser"] or "adam"}
        self.first, self.resolved, self.settings = resolve(
            problem, as_network(policy, default), with_saved(asked, saved)
        )
        if start is not None and (isinstance(self.first, Policy) or self.first.plain):
            raise ValueError(
                "`start` cannot go with a preset, a plain network or a policy to go on from. Leave one out."
            )
        had_half_step = bool(saved and saved.settings["half_step"])
        if saved and saved.finished and half_step and not had_half_step:
            provenance.refuse_changes("the run", ["it finished without the half step"])
        self.settings |= {"method": "global", "half_step": bool(half_step or had_half_step)}
        if named := name_of(start) or (saved and saved.settings.get("start")):
            self.settings["start"] = named

    def job(self) -> Workload | None:
        return workload(self.problem, self.first, self.resolved)

    def describe(self, device: Device) -> dict[str, Any]:
        require_room(self.problem, self.first, self.resolved, device)
        self.model = Model(self.problem)
        (self.model if self.resolved.preset else Smoother(self.model)).require_control()
        if isinstance(self.first, Network):  # refuses a window that is off the grid
            self.first.resolved(self.model, own_terms=True, random_history=True)
        self.finer = with_half_step(self.model) if self.settings["half_step"] else None
        described = provenance.describe(self.model)
        cover(self.model, self.first, self.model.solution)
        self.origin = read_start(self.model, self.given)
        self._describe_holdout(described)
        return described

    def _describe_holdout(self, described: dict[str, Any]) -> None:
        self.held_model = self.finer_held_out = None
        if self.held_out is not None:
            self.held_model = holdout.holdout_model(self.held_out, self.model)
            self.finer_held_out = self.finer and with_half_step(self.held_model)
            described["holdout"] = holdout.described(self.held_model, described)
            cover(self.held_model, self.first)
        if self.saved:
            changes = holdout.changes(self.saved.problem.get("holdout"), described.get("holdout"))
            provenance.refuse_changes("the run", changes)

    def start(self, context: Context, saved: Result | None) -> None:
        self.stages = Stages(self.model, self.resolved, context, self.origin)
        if saved and saved.checkpoint:
            self.stages.restore(saved.checkpoint)
            self.descent.curve = curve_points(saved.curve)
        else:
            self.stages.start(self.first)
        checkpoint = saved.checkpoint.get("holdout") if saved and saved.checkpoint else None
        self.holdout = self.held_model and holdout.Holdout(self.held_model, self.stages, checkpoint)

    @property
    def descent(self) -> Descent:
        return self.stages.descent

    def advance(self) -> Progress | None:
        if self.holdout and self.holdout.due:
            self.holdout.advance()
            return None
        if not self.stages.advance():
            return None
        descent = self.descent
        return Progress(planned=descent.planned, policy=descent.policy, **descent.curve[-1]._asdict())

    @property
    def done(self) -> bool:
        return self.stages.done and not (self.holdout and self.holdout.due)

    def status(self) -> tuple[int, int, str]:
        descent = self.descent
        label = descent.search_state.stage if descent.searching else f"objective {descent.curve[-1].objective:.6g}"
        return descent.state.iteration, descent.planned, self.stages.label or label

    def state(self) -> dict[str, Any]:
        return self.stages.checkpoint() | {"holdout": self.holdout and vars(self.holdout.state)}

    def result(self, problem: dict[str, Any]) -> Result:
        descent, state, notes = self.descent, self.descent.state, []
        if state.widened:
            notes.append(WIDENED)
        if state.held:
            notes.append(HELD)
        if state.revived:
            notes.append(f"A ReLU output was dead and had its weights' signs flipped ({state.revived} times).")
        if state.retreats:
            notes.append(f"Training diverged, went back and cut its learning rate ({state.retreats} times).")
        curve = curve_arrays(descent.curve) | ({"holdout": self.holdout.curve()} if self.holdout else {})
        return Result(
            descent.policy, problem, self.settings, provenance.library_versions(), curve,
            state.iteration, skipped=state.skipped + int(descent.stepper.optimiser.skipped),
            levelled_off=state.levelled_off, notes=notes,
        )  # fmt: skip

    def salvage(self, outcome: Result) -> None:
        if not self.done:
            outcome.policy = replace(self.descent.state.good, problem=self.problem)

    def finish(self, outcome: Result) -> None:
        context, tested = self.descent.context, self.stages.tested(outcome.policy)
        scorer, scores = add_evidence(outcome, self.descent, tested)
        if self.done and (reasons := doubts(outcome, self.descent, scorer.losses(scores))):
            outcome.levelled_off = None
            outcome.notes += reasons
        self.stages.conclude(outcome)
        if self.holdout:
            self.holdout.add_evidence(outcome, tested)
        if dead_outputs(self.descent.pilot, outcome.policy).any():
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
        network: Network | None = self.descent.state.best.network
        asked = {name: self.settings[name] for name in ASKED}
        start = None
        if "start" in self.settings:  # which may be tied to this grid, or no longer at hand
            network, start = None, self.descent.policy
        options = replace(self.descent.context.options, callback=None, out=None, resume=False)
        with warnings.catch_warnings(action="ignore", category=StoppedWarning):
            method = partial(GlobalMethod, problem, network, start, asked, False, held_out=self.finer_held_out)
            result = run(Result, method, options)
        if not result.finished:
            raise Stop
        return result
