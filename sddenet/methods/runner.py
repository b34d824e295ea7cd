"""Running any method: its device, its file, signals, progress and checkpoints."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Generic, cast

from sddenet.engine.cpu import single_threaded_blas
from sddenet.engine.device import choose_device
from sddenet.results import provenance
from sddenet.support import checks
from sddenet.support.errors import DivergenceError, StoppedWarning
from sddenet.support.files import claimed, destination
from sddenet.support.interrupts import Interrupts, Stop, promptly
from sddenet.support.mpi import Ranks
from sddenet.support.progress import Bar, announcing, on_display, progress_bar

from .method import Context, Method, Options, Outcome

log = logging.getLogger("sddenet")


class Runner(Generic[Outcome]):
    def __init__(self, options: Options, ranks: Ranks, interrupts: Interrupts, out: Path | None) -> None:
        self.options, self.ranks, self.interrupts = options, ranks, interrupts
        self.out, self.replace = out if ranks.rank == 0 else None, options.overwrite or options.resume
        self.began, self.advancing = time.perf_counter(), False
        self.bar: Bar | None = None

    def clock(self) -> float:
        return time.perf_counter() - self.began

    def poll(self) -> None:
        self.interrupts.poll()
        if self.bar and self.bar.due():
            self.bar.show(*self.method.status())

    def pause(self, stop: bool = False) -> bool:
        """Raises Stop if any rank has had a signal, and returns whether any wants to `stop`."""
        anyone, received = self.ranks.largest(stop, self.interrupts.received)
        if received:
            self.interrupts.received = received
            raise Stop
        return bool(anyone)

    def start(self, method: Method[Outcome], saved: Outcome | None) -> None:
        """Refuses to resume if anything has changed. A finished run is only checked."""
        options = self.options
        self.method: Method[Outcome] = method
        if saved:
            provenance.refuse_changes(options.out, provenance.settings_differences(saved.settings, method.settings))
        device = choose_device(options.device, options.threads, self.ranks, small=method.small, job=method.job())
        device = device._replace(sparing=device.kind == "cuda" and not device.simulated)
        self.problem = method.describe(device)
        place = {"device": device.name, "threads": device.threads, "ranks": self.ranks.size}
        method.settings |= place
        if saved:
            provenance.refuse_changes(options.out, provenance.problem_differences(saved.problem, self.problem))
            if saved.finished:
                return
            self.began -= saved.seconds
            if moved := provenance.differences(saved.settings, place):
                log.info("Rounding will differ from an unbroken run's: %s.", "; ".join(moved))
        method.start(Context(options, device, self.ranks, self.clock, self.poll, self.pause, self.keep), saved)

    def outcome(self) -> Outcome:
        """The run so far, with what it takes to resume it."""
        outcome = self.method.result(self.problem)
        outcome.checkpoint, outcome.seconds = self.method.state(), self.clock()
        return outcome

    def save(self, outcome: Outcome) -> Outcome:
        """If the file cannot be written, the error carries the outcome as its `result`."""
        outcome.seconds = self.clock()
        if self.out:
            try:
                outcome.save(self.out, overwrite=self.replace)
            except (OSError, ValueError) as error:
                error.result = outcome  # type: ignore[union-attr]
                raise
            self.replace = True
        return outcome

    def keep(self, outcome: Outcome) -> None:
        try:
            self.save(outcome)
        except (OSError, ValueError) as error:  # the disk may have room again by the end
            warnings.warn(f"A checkpoint was not saved. {error}", RuntimeWarning, stacklevel=2)

    def _work(self) -> None:
        callback, every, stop = self.options.callback, self.options.checkpoint_every, False
        due = self.clock() + every
        while not (self.pause(stop) or self.method.done):
            self.advancing = True
            point = self.method.advance()
            self.advancing = False
            if point and callback:
                stop = bool(callback(point))
            if self.out and self.clock() >= due:
                self.keep(self.outcome())
                due = self.clock() + every

    def _stopped(self, interrupt: BaseException) -> Outcome:
        """Keep what was learned. A KeyboardInterrupt may have cut an update short, and then the file is left alone."""
        outcome = self.outcome()
        if isinstance(interrupt, Stop) or not self.advancing:
            self.save(outcome)
        how = "The result holds the policy so far."
        if self.out:
            how = f"To continue, repeat the command with --out {self.out} --resume (resume=True in Python)."
        if self.ranks.rank == 0:
            warnings.warn(f"Stopped at iteration {self.method.status()[0]:,}. {how}", StoppedWarning, stacklevel=5)
        return outcome

    def _diverged(self, error: DivergenceError) -> None:
        error.result = outcome = self.outcome()
        self.method.salvage(outcome)
        outcome.notes.append(str(error))
        self.save(outcome)
        if self.out:
            error.args = (f"{error} The last good weights are saved in {self.out}.",)

    def complete(self, show: bool) -> Outcome:
        self.ranks.on_first(lambda: self.save(self.outcome()).finished)
        try:
            with progress_bar(self.method.status()[0]) if show else nullcontext() as self.bar:
                self._work()
            self.bar, outcome = None, self.outcome()
            self.method.finish(outcome)
        except (Stop, KeyboardInterrupt) as interrupt:
            return self._stopped(interrupt)
        except DivergenceError as error:
            self._diverged(error)
            raise
        except Exception:
            self.keep(self.outcome())
            raise
        if self.method.done:
            outcome.finished, outcome.checkpoint = True, None
        return self.save(outcome)


def run(kind: type[Outcome], new_method: Callable[[Outcome | None], Method[Outcome]], options: Options) -> Outcome:
    """`new_method` gets the saved run, if there is one to resume."""
    ranks, out = Ranks(options.mpi), options.out
    show = ranks.rank == 0 and (on_display() if options.progress is None else options.progress)
    with ranks.together(), Interrupts(alone=ranks.size == 1) as interrupts, ExitStack() as stack:
        stack.enter_context(announcing() if show else nullcontext())
        stack.enter_context(single_threaded_blas())
        checks.number("checkpoint_every", options.checkpoint_every, 0)
        if options.callback is not None and not callable(options.callback):
            raise TypeError(f"callback must be a function of one argument, not {options.callback!r}.")
        target, saved = None, None
        if out is not None:
            from sddenet.results.storage import load_kind  # here, as a run without a file needs no HDF5

            replace = options.overwrite or options.resume
            target = ranks.on_first(lambda: stack.enter_context(claimed(destination(out, replace))))
            saved = ranks.on_first(lambda: cast(Outcome, load_kind(out, kind.kind))) if options.resume else None
        elif options.resume:
            raise ValueError("To resume, name the run's file with --out (out= in Python).")
        runner: Runner[Outcome] = Runner(options, ranks, interrupts, target)
        with promptly():  # until the run has started, there is nothing to keep
            runner.start(new_method(saved), saved)
        if saved and saved.finished:
            log.info("%s is already finished.", out)
            saved.attach(runner.method.problem)  # type: ignore[arg-type]
            return saved
        return runner.complete(show)
