"""Turning Ctrl-C and SIGTERM into a request that training honours between two iterations."""

from __future__ import annotations

import signal
import threading
from typing import Any


class Stop(BaseException):
    """Raised at a point where the run's state is whole."""


class Interrupts:
    """A second signal is not held back."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: Any) -> None:
        self.received = number
        self.__exit__()

    def poll(self) -> None:
        if self.received:
            raise Stop
