"""What traced arrays cannot record themselves: who asks for their type, and being stored in plain arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

LIBRARIES = "numpy", "scipy", "pandas", "sddenet"
COUNTING = "numpy._core.fromnumeric", "numpy._core._methods"  # sum, cumsum, mean and trace, on any array
# `plain += x` cannot store its result, so it leaves this NaN, which arithmetic hands on to any later reader.
STALE = np.array(0x7FF8_5DDE_0000_0000, np.uint64)
READ_AGAIN = (
    "a plain array was updated in place with a value that depends on x or u, which it cannot hold, "
    "and then read again. Write `a = a + b`, or start from np.zeros_like(x)."
)


@dataclass
class Recording:
    posing: bool = False  # whether `isinstance` takes traced arrays for real ones
    filler: float | None = None  # is left in an updated plain array, in place of STALE
    asked_type: bool = False
    updated_plain: bool = False
    refusing: bool = False  # whether to raise at such an update, which shows its line
    # The call's x and u fill in the next three.
    h: float = 0.0
    past_of: Callable[[Any], Any] | None = None  # gives a traced array the methods that read its past
    acting: bool = True  # whether the current control is known
    asked_control: bool = False  # for it, when it is not
    lending: bool = False  # whether it may then be used all the same, for expressions whose past is read
    unlimited: bool = False  # whether arrays may be larger than a kernel could hold, in a graph that is never compiled
    # For a method that draws random numbers; see `draws`.
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # that come before the usual ones
    room: float = math.inf  # for the values of all its arrays together


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def current() -> Recording:
    return _current.get() or Recording()


def make_room(size: int) -> None:
    """For a new array, which takes as long to record as some hundreds of values more."""
    if state := _current.get():
        state.room -= size + 512
        if state.room < 0:
            raise ValueError("it takes too many operations to trace.")


@contextmanager
def recording(state: Recording) -> Iterator[None]:
    token = _current.set(state)
    try:
        yield
    finally:
        _current.reset(token)


_alone: ContextVar[bool] = ContextVar("alone", default=False)


@contextmanager
def on_one_path() -> Iterator[None]:
    """While the library calls a method on real arrays, whose path is then a population of one."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def in_method() -> bool:
    return _alone.get() or _current.get() is not None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def in_library(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in LIBRARIES


def poses_to(frame: FrameType) -> bool:
    """Whether the code that asks for a traced array's class is the user's. A library would go on to read its memory."""
    while frame.f_back and (module_of(frame) == "abc" or frame.f_code is np.isscalar.__code__):
        frame = frame.f_back
    state = current()
    if not state.posing or in_library(frame):
        return False
    state.asked_type = True
    return True


def is_counting(frame: FrameType) -> bool:
    """Whether an addition is part of a NumPy reduction over an array of objects, where `True + True` is 2."""
    while frame.f_back and module_of(frame).startswith(("sddenet.tracing", "numpy.lib.mixins")):
        frame = frame.f_back
    return module_of(frame) in COUNTING
