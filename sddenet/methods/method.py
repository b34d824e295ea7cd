"""What the runner asks of a method, and what it gives it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from sddenet.engine.device import Device
from sddenet.engine.workload import Workload
from sddenet.model.parameters import constructor_arguments
from sddenet.model.problem import Statement
from sddenet.policies.policy import Policy
from sddenet.results.result import Result
from sddenet.results.solution import Solution
from sddenet.support.mpi import Ranks

CHECKPOINT_EVERY = 30.0
Outcome = TypeVar("Outcome", Result, Solution)
State = TypeVar("State")


@dataclass(frozen=True)
class Progress:
    """One point of a run's curve."""

    iteration: int
    planned: int  # the run's length, or if that is automatic, the end of this round or pass
    seconds: float
    objective: float  # on the validation paths; for a PDE, the network's u at x₀
    penalty: float
    policy: Policy


@dataclass(frozen=True)
class Options:
    """The keywords of `train` and `solve` that do not change the answer."""

    device: str = "auto"
    threads: int | None = None
    progress: bool | None = None
    callback: Callable[[Progress], Any] | None = None
    out: str | os.PathLike[str] | None = None
    overwrite: bool = False
    resume: bool = False
    checkpoint_every: float = CHECKPOINT_EVERY
    mpi: bool = False


class Context(NamedTuple):
    options: Options
    device: Device
    ranks: Ranks
    clock: Callable[[], float]  # seconds so far, over all resumptions
    poll: Callable[[], None]  # call it often; it may raise to stop the run
    pause: Callable[[], object]  # the same, where all ranks are at one point
    keep: Callable[[Any], None]  # saves an unfinished outcome


class Method(ABC, Generic[Outcome]):
    """A run, made from its settings. The runner calls `describe`, `start`, `advance` until `done`, and `finish`.

    All that happens depends on iteration counts and never on the clock, and an `advance` that `poll` cuts short
    leaves a whole `state`. So a run that is saved and restored at any time goes on to the same bits.
    """

    problem: Statement
    settings: dict[str, Any]  # as the file holds them
    small = False  # whether it makes many small fits, for which "auto" is the CPU

    def job(self) -> Workload | None:
        """About how much training there will be, if that is known before the problem is traced."""
        return None

    @abstractmethod
    def describe(self, device: Device) -> dict[str, Any]:
        """Trace the problem, refuse a run that cannot be made, and return what the file records of the problem."""

    @abstractmethod
    def start(self, context: Context, saved: Outcome | None) -> None:
        """Begin, or go on from a checkpoint."""

    @abstractmethod
    def advance(self) -> Progress | None:
        """Do a little of the work. Returns the new point of the curve, if there is one."""

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def status(self) -> tuple[int, int, str]:
        """Iterations done and planned, and a label for the progress bar."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The checkpoint."""

    @abstractmethod
    def result(self, problem: dict[str, Any]) -> Outcome:
        """The run so far, unfinished. `problem` is what `describe` returned."""

    def finish(self, outcome: Outcome) -> None:
        """Add what is measured once the work has ended, or a callback has stopped it."""

    def salvage(self, outcome: Outcome) -> None:
        """After a divergence, put the last good weights in the outcome."""


def with_saved(asked: dict[str, Any], saved: Result | Solution | None) -> dict[str, Any]:
    """Settings that were left out, and so are None, come from the run that is resumed."""
    then = saved.settings if saved else {}
    return {name: then.get(name) if value is None else value for name, value in asked.items()}


def restored(kind: type[State], checkpoint: dict[str, Any]) -> State:
    """A dataclass from its fields in a checkpoint, which leaves out those that are None."""
    return kind(**{name: checkpoint[name] for name in constructor_arguments(kind) if name in checkpoint})
