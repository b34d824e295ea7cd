"""Turning Ctrl-C and SIGTERM into a request that training honours where its state is whole."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ECHO = 1.0  # seconds. Launchers often pass a signal on to a process that has had it already
_thread = threading.local()  # handlers run in the main thread, and see only its `prompt`


class Stop(BaseException):
    """Raised at a point where the run's state is whole."""


@contextmanager
def promptly() -> Iterator[None]:
    """Around long work that can be dropped at any point, such as compiling: a signal raises Stop at once."""
    before, _thread.prompt = getattr(_thread, "prompt", False), True
    try:
        yield
    finally:
        _thread.prompt = before


class Interrupts:
    """Holds back the first signal. Handlers that the program has set for itself are left alone.

    A process that is not `alone` only notes the signal, because ranks must stop together.
    On the way out, SIGTERM ends the process, and a Stop that nobody caught becomes KeyboardInterrupt.
    """

    def __init__(self, alone: bool = True) -> None:
        self.alone, self.received, self._since = alone, 0, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                handler = signal.getsignal(number)
                outer = getattr(handler, "__self__", None)
                if isinstance(outer, Interrupts):
                    self.received = outer.received
                if isinstance(outer, Interrupts) or handler in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _restore(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        outer = getattr(self._previous.get(signal.SIGTERM), "__self__", None)
        self._restore()
        if isinstance(outer, Interrupts):  # a run within a run: the outer one has its own state to save
            outer.received = self.received
        elif self.received == signal.SIGTERM and not isinstance(error, Exception):
            raise SystemExit(128 + signal.SIGTERM) from None
        elif isinstance(error, Stop):
            raise KeyboardInterrupt from None

    def _note(self, number: int, frame: Any) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
            if getattr(_thread, "prompt", False):
                self.poll()
        elif time.monotonic() - self._since > ECHO:
            self._restore()
            signal.raise_signal(number)

    def poll(self) -> None:
        if self.received and self.alone:
            raise Stop
