"""Driving a `Run` against the clock: progress, checkpoints and requests to stop."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import provenance
from .divergence import DivergenceError
from .interrupts import Interrupts, Stop
from .progress import Bar, Progress
from .result import Result
from .run import Run
from .settings import Record


@dataclass
class Driver:
    run: Run
    record: Record
    problem: dict[str, Any]  # as `provenance.describe` gives it
    interrupts: Interrupts
    out: Path | None  # None on all ranks but the first
    replace: bool

    def result(self) -> Result:
        """The run so far, with what it takes to resume it."""
        run, notes = self.run, []
        if run.revived:
            notes.append(f"A ReLU output was dead and had its weights' signs flipped ({run.revived} times).")
        if run.retreats:
            notes.append(f"Training diverged, went back and cut its learning rate ({run.retreats} times).")
        return Result(
            policy=run.policy,
            problem=self.problem,
            settings=self.record,
            versions=provenance.library_versions(),
            curve={name: np.array(values, int if name == "iteration" else float) for name, values in run.curve.items()},
            iterations=run.iteration,
            seconds=run.clock(),
            finished=False,
            skipped=run.skipped + run.newly_skipped,
            levelled_off=run.levelled_off,
            notes=notes,
            checkpoint=run.checkpoint(),
        )

    def save(self, result: Result) -> Result:
        """If the file cannot be written, the error carries the `result`."""
        result.seconds = self.run.clock()
        if self.out:
            try:
                result.save(self.out, overwrite=self.replace)
            except (OSError, ValueError) as error:
                error.result = result  # type: ignore[union-attr]
                raise
            self.replace = True
        return result

    def save_checkpoint(self, result: Result) -> None:
        try:
            self.save(result)
        except (OSError, ValueError) as error:  # the disk may have room again by the end
            warnings.warn(f"A checkpoint was not saved. {error}", RuntimeWarning, stacklevel=2)

    def pause(self, stop: bool = False) -> bool:
        """Raises Stop if any rank has had a signal, and returns whether any wants to `stop`."""
        anyone, received = self.run.ranks.largest(stop, self.interrupts.received)
        if received:
            self.interrupts.received = received
            raise Stop
        return bool(anyone)

    def loop(self, bar: Bar | None, callback: Callable[[Progress], Any] | None, checkpoint_every: float) -> None:
        run, stop = self.run, False
        due = run.clock() + checkpoint_every
        while not (self.pause(stop) or run.done):
            if run.advance() and callback:
                objective, penalty = run.curve["objective"][-1], run.curve["penalty"][-1]
                stop = bool(callback(Progress(run.iteration, run.planned, run.clock(), objective, penalty, run.policy)))
            if bar and bar.due():
                bar.show(run.iteration, run.planned, run.curve["objective"][-1])
            if self.out and run.clock() >= due:
                self.save_checkpoint(self.result())
                due = run.clock() + checkpoint_every

    def stopped(self, interrupt: BaseException) -> Result:
        """Keep what was learned. A KeyboardInterrupt in mid-update leaves the file as it was last saved."""
        result = self.result()
        if isinstance(interrupt, Stop) or not self.run.updating:
            self.save(result)
        how = "The result holds the policy so far."
        if self.out:
            how = f"To continue, repeat the command with --out {self.out} --resume (resume=True in Python)."
        if self.run.ranks.rank == 0:
            warnings.warn(f"Stopped at iteration {self.run.iteration:,}. {how}", RuntimeWarning, stacklevel=4)
        return result

    def failed(self, error: Exception) -> None:
        result = self.result()
        if isinstance(error, DivergenceError):
            error.result, result.policy = result, self.run.last_good
            result.notes.append(str(error))
            self.save(result)
            if self.out:
                error.args = (f"{error} The last good weights are saved in {self.out}.",)
        else:
            self.save_checkpoint(result)
